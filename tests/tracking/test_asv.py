"""`asv run` with real measurements on a clone of the project, and the commands that read its results."""

import ast
import json
import math
import sys

import numpy as np
import pytest

from gatbench.rows import BASELINE_NAMES, STAGES, read_rows
from gatbench.tracking import read_tracking_config
from gatbench.variants.registry import VARIANTS

from .conftest import PROJECT_DIRECTORY

asv_results = pytest.importorskip("asv.results")

CORRECT_KERNEL = "from gatbench.variants.dense import attend\n"
WRONG_KERNEL = """from gatbench.variants import dense

def attend(*arguments):
    return 2 * dense.attend(*arguments)
"""
PLUGINS = ["correct.py:attend", "wrong.py"]


@pytest.fixture(scope="module")
def asv_run(make_clone):
    """Return the clone, the commit hash and the output of `asv run`."""
    clone = make_clone(
        GATBENCH_DATA="downloads",
        GATBENCH_DATASETS="ring.csv,cora",
        GATBENCH_VARIANTS=",".join(PLUGINS),
        GATBENCH_STAGES="attention,accuracy",
        GATBENCH_BUDGET="1",
        GATBENCH_THREADS="1",
    )
    commit_hash = clone.commit_files({"correct.py": CORRECT_KERNEL})
    # asv must use the committed versions of these files, and find the untracked files next to asv.conf.json.
    for name in ("correct.py", "gatbench/variants/dense.py"):
        (clone.directory / name).write_text("raise RuntimeError('not committed')")
    (clone.directory / "wrong.py").write_text(WRONG_KERNEL)
    (clone.directory / "ring.csv").write_text("".join(f"{node},{(node + 1) % 50}\n" for node in range(50)))
    return clone, commit_hash, clone.run_asv("run")


def test_run_measures_commit_and_stores_rows(asv_run):
    clone, commit_hash, _ = asv_run
    (path,) = clone.list_row_files()
    rows = read_rows(path)
    assert path.name == f"{commit_hash}.jsonl"
    assert list(zip(rows["variant"], rows["status"], strict=True)) == [(PLUGINS[0], "ok"), (PLUGINS[1], "wrong")]
    assert set(rows["commit"]) == {commit_hash}


def test_run_prints_progress_and_skip_reasons(asv_run):
    _, _, output = asv_run
    assert "50 nodes" in output
    assert "Skipping cuda" in output
    assert "Skipping cora: cora is not in " in output


def test_asv_statistics_match_row_samples(asv_run):
    clone, _, _ = asv_run
    row = read_rows(*clone.list_row_files()).iloc[0]
    samples = np.concatenate(row["samples"])
    (results,) = asv_results.iter_results(str(clone.directory / ".asv/results"))

    def get_first_result(name):
        """Return the value and statistics of the first case, which is the only one with status "ok"."""
        params = results.get_result_params(name)
        first_value, *other_values = results.get_result_value(name, params)
        assert all(map(math.isnan, other_values))
        return first_value, results.get_result_stats(name, params)[0]

    seconds, statistics = get_first_result("tracked.Step.track_time")
    assert seconds == pytest.approx(np.median(samples))
    assert [statistics["q_25"], statistics["q_75"]] == pytest.approx(np.quantile(samples, [0.25, 0.75]), rel=1e-3)
    assert get_first_result("tracked.Step.track_time_per_million_edges")[0] == pytest.approx(seconds / 100 * 1e6)
    assert get_first_result("tracked.Step.track_peak_memory")[0] == row["peak_bytes"]
    assert get_first_result("tracked.Health.track_cases_not_ok")[0] == 1
    assert math.isnan(get_first_result("tracked.CoraTraining.track_error_rate")[0])


def test_publish_tables_and_check_read_run_results(asv_run):
    clone, _, _ = asv_run
    clone.run_asv("publish")
    benchmarks = json.loads((clone.directory / ".asv/html/index.json").read_text())["benchmarks"]
    assert {benchmark["pretty_name"]: benchmark["unit"] for benchmark in benchmarks.values()} == {
        "Step time": "seconds",
        "Step time per million edges": "seconds",
        "Step peak memory": "bytes",
        "Failed cases": "cases",
    }
    clone.run_command(sys.executable, "-m", "gatbench", "tables")
    assert "wrong.py: wrong" in (clone.directory / "tables/time.md").read_text()
    assert "No regressions in 2 cases" in clone.run_command(sys.executable, "-m", "gatbench", "check", "HEAD")


def test_own_config_tracks_all_default_cases():
    config = read_tracking_config(PROJECT_DIRECTORY)
    assert (*VARIANTS, *BASELINE_NAMES) == config.variants
    assert config.full_batch_stages == STAGES


def test_discovered_modules_import_only_names_of_first_release():
    stable_names = {
        "gatbench",
        "gatbench.errors.GatbenchError",
        "gatbench.errors.InputError",
        "gatbench.training.train",
    }
    directory = PROJECT_DIRECTORY / "gatbench/tracking/asv_suite"
    imported_names = set()
    for path in directory.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported_names |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                imported_names |= {alias.name for alias in node.names}
    assert {name for name in imported_names if name.startswith("gatbench")} == stable_names
