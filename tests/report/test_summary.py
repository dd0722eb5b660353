import pytest

from gatbench.report.ranking import deduplicate_rows, group_results, rank_rows
from gatbench.report.summary import make_overview, make_recommendations
from gatbench.rows import to_frame
from tests.support.row_factories import make_timed_row, make_untimed_row


def get_recommendations(*rows):
    return make_recommendations(group_results(to_frame(rows)))


@pytest.mark.parametrize(
    ("rows", "expected_ending"),
    [
        (
            [
                make_timed_row("fused", 1, 25),
                make_timed_row("pyg", 5),
                make_timed_row("pyg_compiled", 3),
                make_untimed_row("dgl", "unsupported", "CPU only"),
            ],
            "use fused: 3.00x as fast as pyg_compiled, with 0.25x the memory. DGL was not measured.",
        ),
        (
            [make_timed_row("fused", 2, 50), make_timed_row("dgl", 1), make_timed_row("pyg", 3)],
            "use dgl: 2.00x as fast as the next fastest, fused, with 2.00x the memory.",
        ),
        (
            [make_timed_row("fused", 1, 50), make_timed_row("dgl", 1.01), make_timed_row("pyg", 3)],
            "fused and dgl tie for fastest (memory: fused 50.0 MiB, dgl 100 MiB).",
        ),
        (
            [
                make_timed_row("fused", 1),
                make_timed_row("mine", 1.01, 50),
                make_timed_row("dgl", 2.02),
                make_timed_row("pyg", 3),
            ],
            "fused and mine tie for fastest; mine is 2.00x as fast as the fastest baseline, dgl, "
            "with 0.50x the memory.",
        ),
        (
            [make_timed_row("fused", 2), make_timed_row("mine", 1, 0)],
            "use mine: 2.00x as fast as the next fastest, fused.",
        ),
        (
            [make_timed_row("fused", 2), make_timed_row("mine", 1, status="wrong")],
            "only fused was timed: 2.00 s per step.",
        ),
        (
            [make_untimed_row("fused", "crashed", "")],
            "nothing can be recommended: no implementation gave a correct, timed result.",
        ),
    ],
)
def test_recommendation_names_compared_implementation(rows, expected_ending):
    assert get_recommendations(*rows) == [f"For toy (train, cpu) {expected_ending}"]


def test_recommendation_uses_most_complete_timed_stage():
    rows = [
        make_timed_row("fused", 1, stage="inference"),
        make_timed_row("fused", 2, stage="attention"),
        make_untimed_row("fused", "timeout", ""),
    ]
    assert get_recommendations(*rows) == ["For toy (inference, cpu) only fused was timed: 1.00 s per step."]


def test_recommendation_with_noisy_row_is_inconclusive():
    rows = [make_timed_row("fused", 1), make_timed_row("udf", 2, spread=2), make_timed_row("dgl", 1.5)]
    assert get_recommendations(*rows) == [
        "For toy (train, cpu) fused has the lowest time (1.00 s), but the comparison with udf (2.00 s) is "
        "inconclusive; raise --budget or --processes. It is 1.50x as fast as dgl, with 1.00x the memory. "
        "PyG was not measured."
    ]


def test_overview_counts_every_stage_and_outcome():
    rows = [make_timed_row("fused", 1, dataset=name) for name in "abcde"]
    rows += [make_timed_row("dgl", seconds, dataset=name) for name, seconds in zip("abc", (4, 0.5, 4), strict=True)]
    rows += [make_timed_row("dgl", 4, dataset="d", spread=3), make_untimed_row("fused", "crashed", "", dataset="f")]
    rows += [make_timed_row(name, 1, dataset="a", stage="inference") for name in ("fused", "dgl")]
    assert make_overview(rank_rows(deduplicate_rows(to_frame(rows)))) == (
        "Of 7 workloads, fused is fastest in 2. It ties for fastest in 1: a (inference, cpu). "
        "It has an inconclusive result in 1: d (train, cpu). It is slower than the fastest in 1: b (train, cpu). "
        "It is the only implementation timed in 1: e (train, cpu). It has no valid time in 1: f (train, cpu). "
        "In the 5 with a baseline, its speed is 2.00x that of the fastest baseline (geometric mean); "
        "the lowest ratio is 0.50x, on b (train, cpu)."
    )
