import os
import subprocess
from dataclasses import replace

import pandas as pd
import pytest

from gatbench.report import get_asv_rows_path
from gatbench.rows import to_frame, write_rows
from tests.support.row_factories import (
    make_timed_row,
    make_untimed_row,
)

DENSE_ROW = make_untimed_row("dense", "out_of_memory", "needs 427 GiB")
BASE_ROWS = [make_timed_row("fused", 1.0, 200), DENSE_ROW]


@pytest.fixture
def run_check(run_gatbench):
    """A function that saves two lists of rows and runs `gatbench check` on them."""

    def check_rows(base, new, *options):
        write_rows("base.jsonl", to_frame(base))
        write_rows("new.csv", to_frame(new))
        return run_gatbench("check", "base.jsonl", "new.csv", *options)

    return check_rows


@pytest.mark.parametrize(
    ("new", "expected_status", "message"),
    [
        (BASE_ROWS, 0, "No regressions in 2 cases"),
        ([make_timed_row("fused", 1.06, 210, versions="torch 3"), DENSE_ROW], 0, "No regressions"),
        (
            [make_timed_row("fused", 1.15, 200), DENSE_ROW],
            1,
            "slower fused on toy (train, cpu): 1.00 s to 1.15 s, 1.15x",
        ),
        ([make_timed_row("fused", 0.5, 100), make_timed_row("dense", 9.0)], 0, "faster fused"),
        ([make_timed_row("fused", 1.0, 240), DENSE_ROW], 1, "larger fused on toy (train, cpu): 200 MiB to 240 MiB"),
        ([make_timed_row("fused", 1.3, 200, samples=((0.9,), (1.9,))), DENSE_ROW], 0, "unsure fused"),
        (
            [make_timed_row("fused", 0.5, status="wrong", reason="off by 0.3"), DENSE_ROW],
            1,
            "was ok, now wrong: off by 0.3",
        ),
        ([make_untimed_row("fused", "unsupported", ""), DENSE_ROW], 1, "was ok, now unsupported"),
        ([BASE_ROWS[0], replace(DENSE_ROW, status="wrong")], 1, "was out of memory, now wrong"),
        ([DENSE_ROW], 1, "missing fused"),
        ([BASE_ROWS[0], make_timed_row("udf", 5.0)], 0, "No regressions in 1 case compared"),
        ([make_timed_row("fused", 1.0, hardware="Other")], 2, "different machines"),
        ([make_timed_row("fused", 1.0, threads=8)], 2, "threads was 2 and is now 8"),
        ([make_timed_row("fused", 1.0, fingerprint="beef")], 2, "different data"),
        ([make_timed_row("fused", 1.0, dataset="other")], 2, "no case in common"),
        ([], 2, "no case in common"),
    ],
)
def test_check_exit_status_and_message_match_change(run_check, new, expected_status, message):
    status, output = run_check(BASE_ROWS, new)
    assert status == expected_status and message in output, output


@pytest.mark.parametrize(
    ("fused_seconds", "dgl_seconds", "pyg_seconds", "expected_status", "message"),
    [
        (1.5, 1.5, 1.5, 0, "a baseline took 1.50x the time"),
        (1.5, 1.1, 1.45, 0, "a baseline took 1.45x the time"),
        (1.12, 1.08, 1.08, 0, "unsure fused"),
        (1.0, 1.5, 1.0, 0, "unsure dgl"),
        (0.5, 0.5, 0.5, 0, "unsure fused"),
        (1.5, 1.0, 1.0, 1, "slower fused"),
        (1.15, 1.02, 0.7, 1, "slower fused"),
        (3.0, 1.5, 1.5, 1, "1 regression in 3 cases"),
    ],
)
def test_check_fails_only_for_slowdown_beyond_baselines(
    run_check, fused_seconds, dgl_seconds, pyg_seconds, expected_status, message
):
    times = {"fused": fused_seconds, "dgl": dgl_seconds, "pyg": pyg_seconds}
    status, output = run_check(
        [make_timed_row(name, 1) for name in times], [make_timed_row(*item) for item in times.items()]
    )
    assert status == expected_status and message in output, output


def test_check_uses_baselines_of_same_workload(run_check):
    def make_rows(dgl_seconds, fused_seconds):
        rows = [make_timed_row("dgl", dgl_seconds), make_timed_row("fused", fused_seconds)]
        return [*rows, make_timed_row("dgl", 1, dataset="idle"), make_timed_row("fused", fused_seconds, dataset="idle")]

    status, output = run_check(make_rows(1, 1), make_rows(1.5, 1.5))
    assert status == 1 and "slower fused on idle" in output and "unsure fused on toy" in output


@pytest.mark.parametrize(
    ("versions", "expected_status"), [("torch 2.5.0", 1), ("gatbench 0.2.0, torch 2.4.0, numba 0.70", 0)]
)
def test_check_fails_for_shared_slowdown_only_if_baseline_libraries_changed(run_check, versions, expected_status):
    base = [make_timed_row(name, 1) for name in ("fused", "dgl")]
    new = [make_timed_row(name, 1.5, versions=versions) for name in ("fused", "dgl")]
    assert run_check(base, new)[0] == expected_status


def test_check_matches_sampled_case_regardless_of_other_rows(run_check):
    sampled_row = make_timed_row("fused", 1, fanout="10,10", batch_size=1024)
    assert run_check([sampled_row], [sampled_row, *BASE_ROWS]) == (0, "No regressions in 1 case compared.")


def test_check_options_suppress_regressions(run_check):
    assert run_check(BASE_ROWS, [make_timed_row("fused", 1.15, 200)], "--threshold", "0.2")[0] == 0
    assert run_check(BASE_ROWS, [DENSE_ROW], "--allow-missing")[0] == 0


def test_check_memory_noise_threshold_is_lower_on_cuda(run_check):
    assert run_check([make_timed_row("fused", 1, 4)], [make_timed_row("fused", 1, 8)])[0] == 0
    assert (
        run_check([make_timed_row("fused", 1, 4, device="cuda")], [make_timed_row("fused", 1, 8, device="cuda")])[0]
        == 1
    )


def test_revision_argument_selects_asv_rows(run_gatbench, tmp_path):
    def run_git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    def make_commit(seconds, modification_time=0):
        run_git("commit", "--allow-empty", "-qm", "A change")
        if seconds:
            path = get_asv_rows_path(tmp_path, run_git("rev-parse", "HEAD"))
            write_rows(path, to_frame([make_timed_row("fused", seconds)]))
            os.utime(path, (modification_time, modification_time))

    def get_table_seconds():
        assert run_gatbench("tables")[0] == 0
        return round(pd.read_csv("tables/time.csv")["fused"].item())

    assert "no asv results here" in run_gatbench("tables")[1]
    run_git("init", "-q")
    make_commit(1.0, modification_time=2000)  # asv continuous measures the parent last
    make_commit(2.0, modification_time=1000)
    assert run_gatbench("check", "HEAD~1")[0] == 1
    assert run_gatbench("check", "HEAD", "HEAD~1")[0] == 0
    assert get_table_seconds() == 2
    make_commit(None)
    assert get_table_seconds() == 1
    assert "no asv results for HEAD" in run_gatbench("check", "HEAD~1")[1]
    assert "neither a file of rows nor a git revision" in run_gatbench("check", "nonsense.jsonl")[1]
