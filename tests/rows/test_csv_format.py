"""Row files that a spreadsheet application has saved again."""

import pandas as pd
import pytest

from gatbench.errors import InputError
from gatbench.rows import append_row, read_rows, read_runs, to_frame, to_runs_frame, write_rows
from tests.support.row_factories import make_run, make_timed_row, make_untimed_row

ROWS = [
    make_timed_row("=fused", 0.0123, fanout="10,10", batch_size=1024, captured=True, commit="0012"),
    make_untimed_row("dense", "out_of_memory", "needs 427 GiB; 22 GiB,\n\tat most, is free"),
]


def save_as_spreadsheet(path, separator, decimal):
    """Save the CSV file again with upper-case booleans, a byte order mark, CRLF, and empty rows and columns."""
    table = pd.read_csv(path, dtype=str).replace({"True": "TRUE", "False": "FALSE"})
    table = table.replace(r"^(\d+)\.(\d+)$", rf"\1{decimal}\2", regex=True)
    table[""] = None
    text = table.to_csv(index=False, sep=separator, lineterminator="\r\n")
    empty_row = separator * (len(table.columns) - 1) + "\r\n"
    path.write_bytes((empty_row + text + empty_row + "\r\n").encode("utf-8-sig"))


@pytest.mark.parametrize("decimal", [".", ","])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_read_after_spreadsheet_save_returns_same_values(tmp_path, separator, decimal):
    path = tmp_path / "saved.csv"
    for frame, read_file in ((to_frame(ROWS), read_rows), (to_runs_frame([make_run(test=0.825)]), read_runs)):
        write_rows(path, frame)
        save_as_spreadsheet(path, separator, decimal)
        pd.testing.assert_frame_equal(read_file(path), frame, check_exact=True)


def test_append_row_to_semicolon_file_keeps_stored_rows(tmp_path):
    path = tmp_path / "rows.csv"
    write_rows(path, to_frame(ROWS))
    save_as_spreadsheet(path, ";", ",")
    append_row(path, ROWS[0])
    pd.testing.assert_frame_equal(read_rows(path), to_frame([*ROWS, ROWS[0]]), check_exact=True)


@pytest.mark.parametrize(
    ("names", "cells", "message"),
    [
        ("limit", "WAHR", "'limit' must be TRUE or FALSE, got 'WAHR' in row 1"),
        ("edges", "5.000", "'edges' must be an integer without thousands separators, got '5.000'"),
        ("seconds", "2.397.931", "'seconds' must be a number without thousands separators"),
        ("seconds;edges_per_second", "0.01;500,000", "the number '500,000' is ambiguous"),
        ("seconds;edges_per_second", "0,01;500.000", "the number '500.000' is ambiguous"),
        ("seconds; note", "1; a", "the column name ' note' has surrounding spaces"),
        ("seconds;seconds", "1;2", "more than one column named 'seconds'"),
        ("seconds", "1;2", "Expected 6 fields in line 2, saw 7"),
    ],
)
def test_read_rows_with_ambiguous_cell_raises(tmp_path, names, cells, message):
    path = tmp_path / "rows.csv"
    path.write_text(f"format_version;dataset;variant;stage;status;{names}\n1;a;b;train;ok;{cells}\n")
    with pytest.raises(InputError, match=message):
        read_rows(path)
