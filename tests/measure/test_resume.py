"""Resuming from stored rows: which rows are reused, and which are measured again."""

import os
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import torch

from gatbench.datasets import generate
from gatbench.measure.resume import StoredRows, compute_plugin_fingerprint
from gatbench.measure.runner import open_runner
from gatbench.rows import STATUSES, Row, append_row, read_rows, to_records
from gatbench.training.recipes import RECIPES

# No __main__ guard, and a kernel that no worker could import.
SCRIPT = """
import os, pathlib, time
from gatbench import compare
from gatbench.datasets import generate
from gatbench.variants import reference

def attend_or_stall(graph, src_terms, dst_terms, values, score, dropout):
    if os.environ.get("STALL") and values.requires_grad:
        pathlib.Path("stalled").touch()
        time.sleep(600)
    return reference.attend(graph, src_terms, dst_terms, values, score, dropout)

stages = ["attention_forward", "attention"]
variants = [attend_or_stall, "kernel.py:attend"]
frame = compare(generate(60, 4), variants, stages, out="rows.jsonl", processes=1, budget=0.01)
print(*frame.status)
"""
LAZY_KERNEL = """
from gatbench.variants import reference

def attend(*arguments):
    from kernel_constants import SCALE
    return reference.attend(*arguments) * SCALE
"""
LATE_IMPORT_KERNEL = """
import itertools
from gatbench.variants import reference

call_indices = itertools.count()

def attend(*arguments):
    if next(call_indices) == 2:  # after the warm-up and the checked call
        import kernel_constants
    return reference.attend(*arguments)
"""
ROW = Row(dataset="ring", variant="fused", stage="train", setup="first")


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_killed_run_leaves_no_process_and_resumes(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "kernel.py").write_text("from helper import attend\n")
    (tmp_path / "helper.py").write_text("from gatbench.variants.reference import attend\n")
    (temporary_directory := tmp_path / "temporary_directory").mkdir()
    command, environment = [sys.executable, "script.py"], {**os.environ, "TMPDIR": str(temporary_directory)}

    def run_script():
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.split()

    with subprocess.Popen(command, cwd=tmp_path, env={**environment, "STALL": "1"}) as parent:
        try:
            wait_until(lambda: (tmp_path / "stalled").exists() or parent.poll() is not None)
            descendants = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    assert len(descendants) >= 2
    wait_until(lambda: all(map(has_exited, descendants)))
    assert not any(path.is_dir() for path in temporary_directory.glob("gatbench-*"))
    partial_rows = read_rows(tmp_path / "rows.jsonl")
    assert partial_rows.stage.tolist() == ["attention_forward"] * 2

    assert run_script() == ["ok"] * 4
    complete_rows = read_rows(tmp_path / "rows.jsonl")
    assert len(complete_rows) == 4 and complete_rows[:2].equals(partial_rows)

    (tmp_path / "helper.py").write_text("def attend(graph, src_terms, dst_terms, values, *_):\n    return 1 * values\n")
    assert run_script() == ["ok", "wrong", "ok", "wrong"]
    assert to_records(read_rows(tmp_path / "rows.jsonl"))[:4] == to_records(complete_rows)


@pytest.fixture
def measure_row(tmp_path, monkeypatch):
    """Returns a function that resumes from rows.jsonl, with one fork server for all calls."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # bytecode misses an edit of equal size in the same second
    (tmp_path / "kernel.py").write_text(LAZY_KERNEL)
    (tmp_path / "kernel_constants.py").write_text("SCALE = 1.0")
    with open_runner("kernel.py", threads=1, out="rows.jsonl", processes=1, budget=0.01) as runner:

        def resume_measurement(recipe=RECIPES["arxiv"]):
            runner._stored_rows = StoredRows(runner.output_path)
            (row,) = runner.measure_workloads(
                runner.plan_workloads(generate(40, 3), recipe, ["attention"])
            ).itertuples()
            last_row = read_rows("rows.jsonl").iloc[-1]
            assert (last_row.status, last_row.run) == (row.status, row.run)
            return row

        yield resume_measurement


def test_resume_reuses_plugin_row_only_while_lazy_import_and_recipe_are_unchanged(measure_row, tmp_path):
    first_row = measure_row()
    assert first_row.status == "ok" and measure_row().run == first_row.run

    run_ids = [first_row.run]
    for source, expected_status in [("SCALE = 2.0", "wrong"), ("SCALE = 1.0", "ok"), ("SCALE = 3 / 3", "ok")]:
        (tmp_path / "kernel_constants.py").write_text(source)
        row = measure_row()
        assert row.status == expected_status and row.run not in run_ids
        run_ids.append(row.run)
    assert measure_row(replace(RECIPES["arxiv"], width=4)).run not in run_ids

    (tmp_path / "kernel.py").write_text(LATE_IMPORT_KERNEL)
    row = measure_row()
    assert row.status == "ok" and measure_row().run != row.run


def test_plugin_fingerprint_changes_with_results():
    first, same, changed = (
        compute_plugin_fingerprint("kernel.py", {"output": torch.tensor(x)}) for x in (1.0, 1.0, 2.0)
    )
    assert first == same != changed


@pytest.mark.parametrize("status", STATUSES)
def test_stored_rows_offers_last_row_only_if_ok(tmp_path, status):
    for row in (ROW, replace(ROW, status=status, setup="second")):
        append_row(tmp_path / "rows.csv", row)
    record = StoredRows(tmp_path / "rows.csv").find_candidate(ROW)
    assert (record and record["setup"]) == ("second" if status == "ok" else None)


@pytest.mark.parametrize("columns", [{"versions": "torch 1"}, {"commit": "abc"}, {"note": "Not profiled: killed"}])
def test_stored_rows_omits_row_with_other_software_or_failed_profile(tmp_path, columns):
    append_row(tmp_path / "rows.csv", replace(ROW, **columns))
    assert StoredRows(tmp_path / "rows.csv").find_candidate(ROW) is None
