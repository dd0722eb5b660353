from dataclasses import replace

import pytest

from gatbench.errors import InputError
from gatbench.report import describe_baseline_speedups, describe_crossovers, plot_sweep
from gatbench.rows import to_frame
from tests.support.row_factories import make_comparison_rows, make_sweep_rows, make_timed_row, make_untimed_row


def test_describe_crossovers_interpolates_crossover(tmp_path):
    frame = to_frame(make_sweep_rows())
    assert describe_crossovers(frame) == [
        "Fastest by nodes (train, cpu): dense from 10 to 100; dense and fused (tie) at 1,000; "
        "fused from 10,000 to 100,000.",
        "dense is faster than fused up to nodes 100 and slower from 10,000: they cross near 1,000.",
        "dense: out of memory at nodes 100,000.",
    ]
    plot_sweep(frame, tmp_path / "sweep.png")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="no sweep"):
        plot_sweep(to_frame(make_comparison_rows()), tmp_path / "none.png")


def test_describe_crossovers_separates_sweeps_on_same_axis():
    other = [
        replace(row, dataset="wide", sweep_base="width 256") for row in make_sweep_rows() if row.variant == "fused"
    ]
    assert describe_crossovers(to_frame([*other, *make_sweep_rows()])) == [
        *describe_crossovers(to_frame(make_sweep_rows())),
        "Fastest by nodes (train, cpu; width 256): fused from 10 to 100,000.",
    ]


def test_plot_sweep_without_timed_rows_writes_axes(tmp_path):
    plot_sweep(
        to_frame([make_untimed_row("a", "crashed", "", sweep_axis="skew", sweep_value=0)]), tmp_path / "sweep.svg"
    )
    assert ">skew<" in (tmp_path / "sweep.svg").read_text()


def test_describe_crossovers_separates_commits_only_if_points_repeat():
    rows = make_sweep_rows()
    resumed_rows = [replace(row, commit="a" if row.sweep_value < 1000 else "b") for row in rows]
    assert describe_crossovers(to_frame(resumed_rows)) == describe_crossovers(to_frame(rows))
    sentences = describe_crossovers(to_frame([replace(row, commit=commit) for commit in "ab" for row in rows]))
    assert [sentence.split(":")[0] for sentence in sentences[::3]] == [
        f"Fastest by nodes (train, cpu; commit {commit})" for commit in "ab"
    ]


def test_describe_baseline_speedups_counts_each_verdict():
    rows = [make_timed_row("dgl", 1, dataset=name) for name in "abcd"]
    rows += [make_timed_row("fused", seconds, dataset=name) for name, seconds in zip("abc", (0.5, 1, 2), strict=True)]
    rows += [make_timed_row("fused", 1, dataset="d", spread=2)]
    assert describe_baseline_speedups(to_frame(rows)) == [
        "fused against the fastest baseline, in 4 of 4 workloads: median 1.00x, lowest 0.50x; "
        "faster in 1, tied in 1, slower in 1, inconclusive in 1."
    ]
