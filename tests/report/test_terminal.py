import re

import pytest

from gatbench.report import render_rows
from gatbench.report.formatting import format_bytes, format_duration, format_rate
from gatbench.rows import to_frame
from tests.support.row_factories import make_comparison_rows, make_timed_row, make_untimed_row


def test_render_rows_ranks_only_ok_rows_and_marks_ties():
    text = render_rows(to_frame(make_comparison_rows()))
    lines = [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()[2:7]]
    assert [line[:3] for line in lines[:4]] == [
        ["1", "fused", "10.0 ms"],
        ["2=", "dgl", "40.0 ms"],
        ["2=", "edge_softmax", "40.4 ms"],
        ["4", "pyg", "80.0 ms"],
    ]
    assert [line[4].split()[0] for line in lines[:4]] == ["4.00x", "1x", "tie:", "0.50x"]
    assert lines[4][0] == "no_attention (ablation)"
    for note in ("udf: wrong: the output is off", "dense: out of memory: needs 427 GiB", "pyg: 3 samples only"):
        assert note in text
    assert text.endswith(
        "For toy (train, cpu) use fused: 4.00x as fast as the fastest baseline, dgl, with 0.60x the memory."
    )


@pytest.mark.parametrize(("spread", "is_expected"), [(1.01, False), (2, True)])
def test_render_rows_keeps_sampling_remark_only_if_result_is_inconclusive(spread, is_expected):
    note = "Not profiled: no trace. The budget allowed only 3 of 15 samples. Sampling stopped short of ±3%."
    rows = [make_timed_row("fused", 1), make_timed_row("dgl", 2, spread=spread, note=note)]
    text = " ".join(render_rows(to_frame(rows)).split())
    assert "dgl: Not profiled: no trace." in text
    assert ("3 of 15 samples" in text) == ("stopped short" in text) == is_expected


def test_render_rows_with_long_names_fits_100_columns():
    rows = [
        *make_comparison_rows(),
        make_timed_row("kernels/my_very_own_attention.py:attend", 1234.0),
        make_untimed_row("x", "crashed", "word " * 99),
    ]
    assert max(map(len, render_rows(to_frame(rows)).splitlines())) <= 100


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (format_duration(0.99996), "1.00 s"),
        (format_duration(0.09996), "100 ms"),
        (format_duration(2.5e-5), "25.0 µs"),
        (format_bytes(0), "0 KiB"),
        (format_bytes(1.5 * 2**30), "1.50 GiB"),
        (format_rate(1234567), "1.23 M"),
    ],
)
def test_formatted_values_have_three_significant_digits(text, expected):
    assert text == expected


def test_render_rows_with_wide_interval_reports_inconclusive():
    rows = [make_timed_row("pyg", 0.00574), make_timed_row("dense", 0.378, samples=((0.1,), (1.43,)))]
    text = " ".join(render_rows(to_frame(rows)).split())
    assert (
        "1? pyg" in text
        and "2? dense" in text
        and "inconclusive: 0.015x (" in text
        and "? marks an inconclusive" in text
    )
    assert "tie:" not in text and "use pyg" not in text
