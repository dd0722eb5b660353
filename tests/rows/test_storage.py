import csv
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gatbench.errors import InputError
from gatbench.report import render_rows
from gatbench.rows import (
    COLUMNS,
    append_row,
    append_run,
    read_rows,
    read_runs,
    storage,
    summarise_runs,
    to_frame,
    to_runs_frame,
    write_rows,
)
from gatbench.rows.storage import FORMAT_VERSION
from tests.support.row_factories import (
    make_run,
    make_timed_row,
    make_untimed_row,
)

# Written by release 0.1.0. Never regenerate these files: they represent the ones that users keep.
STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
SUFFIXES = ["jsonl", "json", "csv"]
ROWS = [
    make_timed_row("fused", 0.0123, operators=(("aten::mm", 0.004),), batch_size=1024, fanout="10,10", captured=True),
    make_untimed_row("dense", "out_of_memory", 'needs 427 GiB,\n"at least"'),
]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_append_row_round_trips_in_every_format(tmp_path, suffix):
    path = tmp_path / "new" / f"rows.{suffix}"
    for row in ROWS:
        append_row(path, row)
    pd.testing.assert_frame_equal(read_rows(path), to_frame(ROWS), check_exact=True)
    write_rows(tmp_path / path.name, to_frame(ROWS))
    assert path.read_bytes() == (tmp_path / path.name).read_bytes()
    assert os.listdir(path.parent) == [path.name]


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1))
@example("=1+1")
@example("'=1+1")
@example("NA")
@example("007")
@example("a\rb ")
def test_write_rows_round_trips_any_text(tmp_path_factory, name):
    frame = to_frame([make_timed_row(name, 1.0, dataset=name, commit=name)])
    for suffix in SUFFIXES:
        path = tmp_path_factory.getbasetemp() / f"names.{suffix}"
        write_rows(path, frame)
        pd.testing.assert_frame_equal(read_rows(path), frame)


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\t=1"])
def test_to_csv_escapes_spreadsheet_formulas(name):
    (cells,) = csv.DictReader(render_rows(to_frame([make_timed_row(name, 1.0)]), "csv").splitlines())
    assert cells["variant"] == f"'{name}"


def test_to_json_is_strict_and_keeps_integers():
    text = render_rows(to_frame([ROWS[0], replace(ROWS[1], error=float("inf"))]), "json")
    first, second = json.loads(text, parse_constant=pytest.fail)
    assert list(first) == list(COLUMNS)
    assert repr(first["peak_bytes"]) == "104857600"
    assert second["seconds"] is None and second["error"] is None


def test_append_row_from_concurrent_writers_loses_no_row(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: append_row(tmp_path / "rows", make_timed_row(name, 1.0)), "abcdefgh"))
    assert sorted(read_rows(tmp_path / "rows")["variant"]) == list("abcdefgh")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_append_row_on_full_disk_leaves_file_unchanged(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"rows.{suffix}"
    append_row(path, ROWS[0])
    before = path.read_bytes()

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        append_row(path, ROWS[1])
    assert path.read_bytes() == before
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"src,dst\n0,1\n", "does not hold gatbench rows"),
        (b"\x89PNG\r\n", "does not hold gatbench rows"),
        (b'{"format_version": 1, "data', "damaged"),
        (b"[1, 2]", "row 1 has no 'format_version'"),
        (b'{"format_version": 1, "dataset": "a", "variant": "b"}', "row 1 has no 'stage'"),
        (
            b'{"format_version": 1, "dataset": "a", "variant": "b", "stage": "c", "status": "ok", "seconds": "x"}\n',
            "column 'seconds' must have type float",
        ),
        (b'{"format_version": 99, "dataset": "a", "variant": "b", "stage": "c", "status": "ok"}', "row format 99"),
    ],
)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_append_row_to_invalid_file_raises_and_leaves_it_unchanged(tmp_path, content, message, suffix):
    path = tmp_path / f"other.{suffix}"
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        append_row(path, ROWS[0])
    assert path.read_bytes() == content


def test_append_row_defaults_missing_columns_and_keeps_unknown_ones(tmp_path):
    path = tmp_path / "rows.jsonl"
    record = {"format_version": FORMAT_VERSION, "dataset": "a", "variant": "b", "stage": "train", "status": "ok"}
    path.write_text(json.dumps(record | {"watts": 70}))
    append_row(path, ROWS[0])
    first = read_rows(path).iloc[0]
    assert (first["score"], first["samples"], first["watts"]) == ("gat", (), 70)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_read_rows_opens_stored_format_1(suffix):
    frame = read_rows(STORED_DIRECTORY / f"rows-format-1.{suffix}")
    assert frame["format_version"].eq(1).all()
    assert list(frame["variant"]) == ["fused", "dgl", "dense"]
    assert list(frame["status"]) == ["ok", "ok", "out_of_memory"]
    assert list(frame["samples"][0][1]) == [0.0099, 0.01, 0.0102]
    assert "use fused: 4.00x as fast as dgl, with 0.50x" in render_rows(frame)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_read_runs_opens_stored_format_1(tmp_path, suffix):
    path = tmp_path / f"runs.{suffix}"
    path.write_bytes((STORED_DIRECTORY / f"runs-format-1.{suffix}").read_bytes())
    append_run(path, make_run("pubmed"))
    runs = read_runs(path)
    assert list(runs["test"]) == [0.82, 0.84, 0.6, 0.8]
    assert list(runs.loc[2, ["fanout", "batch_size", "max_epochs", "seeds_per_second"]]) == ["10,10", 1024, 3, 10011.9]
    assert list(runs["best_epoch"].isna()) == [False, False, True, True]
    assert list(summarise_runs(runs).loc[0, ["runs", "test", "seconds"]]) == pytest.approx([2, 0.83, 9.25])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_append_to_file_of_other_schema_raises(tmp_path, suffix):
    row_path, run_path = tmp_path / f"rows.{suffix}", tmp_path / f"runs.{suffix}"
    append_row(row_path, ROWS[0])
    append_run(run_path, make_run())
    with pytest.raises(InputError, match="row 1 has no 'stage'"):
        append_row(run_path, ROWS[0])
    with pytest.raises(InputError, match="row 1 has no 'validation'"):
        append_run(row_path, make_run())
    pd.testing.assert_frame_equal(read_runs(run_path), to_runs_frame([make_run()]))


@pytest.mark.parametrize("other_columns", [{}, {"power, watts": "high"}])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_append_row_neither_reads_nor_rewrites_whole_file(tmp_path, monkeypatch, suffix, other_columns):
    path = tmp_path / f"rows.{suffix}"
    write_rows(path, to_frame(ROWS).assign(**other_columns))
    with monkeypatch.context() as patch:
        for name in ("read_frame", "write_atomically"):
            patch.setattr(storage, name, lambda *_: pytest.fail("The cost of appending depends on the file size."))
        append_row(path, ROWS[0])
    pd.testing.assert_frame_equal(read_rows(path).drop(columns=list(other_columns)), to_frame([*ROWS, ROWS[0]]))


def test_read_rows_with_differing_keys_across_batches_keeps_each_value(tmp_path, monkeypatch):
    monkeypatch.setattr("gatbench.rows.json_format._BATCH_SIZE", 2)
    record = {"format_version": 1, "dataset": "a", "variant": "b", "stage": "train", "status": "ok"}
    records = [record, record, record | {"watts": 70}, {"seconds": 0.5} | record, record | {"baseline": "pyg"}]
    (tmp_path / "rows").write_text("\n\n".join(map(json.dumps, records)))
    pd.testing.assert_frame_equal(read_rows(tmp_path / "rows")[list(COLUMNS)], to_frame(records)[list(COLUMNS)])
    assert list(read_rows(tmp_path / "rows")["watts"].dropna().items()) == [(2, 70)]


def test_read_rows_with_invalid_json_names_line(tmp_path):
    (tmp_path / "rows").write_text("{}\n\n{}, {}\n")
    with pytest.raises(InputError, match="line 3 is not valid JSON"):
        read_rows(tmp_path / "rows")


def test_append_row_after_truncated_line_raises(tmp_path):
    path = tmp_path / "rows.jsonl"
    write_rows(path, to_frame(ROWS))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="damaged"):
        append_row(path, ROWS[0])
