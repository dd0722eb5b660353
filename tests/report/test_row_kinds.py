"""Edge features, labelled baselines, other interpreters, users' models and tracked kernels, in every output format."""

import html
import re

import pandas as pd
import pytest

from gatbench.report import render_rows, write_tables
from gatbench.report.html import render_html
from gatbench.report.ranking import group_results
from gatbench.report.summary import make_recommendations
from gatbench.rows import read_rows, to_frame
from tests.support.row_factories import make_timed_row, make_untimed_row

NEW, OLD = "torch 2.4.0, torch_geometric 2.8.1, numba 0.68", "torch 2.4.0, torch_geometric 2.6.1"


@pytest.fixture
def render_outputs(tmp_path):
    """A function that returns the text of the terminal, Markdown, time.md and HTML output, and ratio.csv."""

    def render(rows):
        frame = to_frame(rows).assign(peak_bytes=None)  # without memory, no scatter plot is drawn
        write_tables(frame, tmp_path)
        page = html.unescape(re.sub(r"<[^>]*>", " ", render_html(frame).partition("</style>")[2]))
        texts = [render_rows(frame), render_rows(frame, "md"), (tmp_path / "time.md").read_text(), page]
        return [" ".join(text.split()) for text in texts], pd.read_csv(tmp_path / "ratio.csv")

    return render


def make_interleaved_rows(run="a", old_versions=OLD):
    return [
        make_timed_row("fused", 1, run=run, versions=NEW),
        make_timed_row("pyg", 4, run=run, versions=NEW),
        make_timed_row("old", 2, run=run, versions=old_versions, baseline="pyg"),
    ]


def list_groups(rows):
    return [[row.variant for row in group.rows] for group in group_results(to_frame(rows))]


def test_outputs_mark_random_edge_features(render_outputs):
    settings = [{}, {"edge_features": 8}, {"edge_features": 8, "random_edge_features": True, "score": "dot"}]
    texts, ratios = render_outputs(make_timed_row("fused", 1, **setting) for setting in settings)
    for text in texts:
        assert "(train, cpu, 8 edge features)" in text and "(train, cpu, dot score, 8 random edge features)" in text
    columns = ["score", "edge_features", "random_edge_features"]
    assert ratios[columns].to_numpy().tolist() == [["dot", 8, True], ["gat", 0, False], ["gat", 8, False]]


def test_outputs_rank_two_interpreters_in_one_table(render_outputs, tmp_path):
    texts, ratios = render_outputs(make_interleaved_rows())
    differences = "torch_geometric 2.8.1 for fused and pyg; torch_geometric 2.6.1 for old"
    for text in texts:
        assert f"Versions differ: {differences}." in text and "old (pyg)" in text and "toy (train, cpu;" not in text
    columns = ["against", "fused", "pyg", "baselines", "version_differences"]
    assert ratios[columns].to_numpy().tolist() == [["old", 2, 0.5, "old=pyg", differences]]
    assert read_rows(tmp_path / "rows.csv").set_index("variant").loc["old", "versions"] == OLD


def test_group_results_keeps_failed_row_of_other_interpreter_in_table():
    failure = make_untimed_row("broken", "crashed", "no such interpreter", versions="")
    assert list_groups([*make_interleaved_rows(), failure]) == [["fused", "old", "pyg", "broken"]]


def test_group_results_keeps_labelled_baseline_after_others_are_measured_again():
    assert list_groups([*make_interleaved_rows(), *make_interleaved_rows("b")[:2]]) == [["fused", "old", "pyg"]]


def test_group_results_distinguishes_one_label_for_two_interpreters():
    rows = make_interleaved_rows()[1:] + make_interleaved_rows("b", "torch 2.4.0, torch_geometric 2.7.0")[::2]
    (group,) = group_results(to_frame(rows))
    assert group.workload.version_differences.endswith("2.6.1 for old; torch_geometric 2.7.0 for old#2")


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ((4, 2, 1, 1), "2.00x as fast as the faster stock form, compiled, with 1.00x the memory."),
        ((1, 2, 4, 3), "0.25x as fast as the faster stock form, stock, with 1.00x the memory."),
        (
            (4, 2, 1, 0.5),
            "2.00x as fast as the faster stock form, compiled, with 1.00x the memory. accelerated_compiled has the "
            "lowest time, at 4.00x the speed of compiled.",
        ),
    ],
)
def test_model_headline_compares_accelerated_with_faster_stock_form(times, expected):
    baselines = {"stock": "stock", "compiled": "compiled", "accelerated": "", "accelerated_compiled": ""}
    rows = [
        make_timed_row(name, seconds, dataset="Net", recipe="model", baseline=baseline)
        for (name, baseline), seconds in zip(baselines.items(), times, strict=True)
    ]
    assert make_recommendations(group_results(to_frame(rows))) == [
        f"For model Net (train, cpu) accelerated is {expected}"
    ]


def test_write_tables_gives_models_their_own_table(tmp_path):
    write_tables(to_frame([make_timed_row("fused", 1), make_timed_row("stock", 1, recipe="model")]), tmp_path)
    time_table = (tmp_path / "time.md").read_text()
    assert time_table.count("| workload") == 2 and "not run" not in time_table


def test_outputs_keep_note_on_model(render_outputs):
    columns = {"dataset": "Net", "recipe": "model"}
    note = "conv2 stayed on stock code."
    texts, _ = render_outputs(
        [
            make_timed_row("stock", 2, baseline="pyg", **columns),
            make_timed_row("accelerated", 1, note=f"{note} Sampling stopped short of ±3%.", **columns),
        ]
    )
    for text in texts:
        assert f"accelerated: {note}" in text and "Sampling stopped" not in text and "DGL was not" not in text


def test_outputs_of_single_tracked_kernel_show_commits_and_no_ratio(render_outputs):
    texts, ratios = render_outputs(make_timed_row("mine", 1, commit=letter * 40) for letter in "ab")
    for text in texts:
        assert "(train, cpu; commit aaaaaaaaaa)" in text and "commits aaaaaaaaaa and bbbbbbbbbb" in text
        assert "1x" not in text and "compared with" not in text
    assert list(ratios["commit"]) == ["a" * 40, "b" * 40]
