"""asv's modes, run on commits whose `compare` is a test double that returns the times in a committed file."""

import itertools
import json
import math

import pytest

from gatbench.errors import InputError
from gatbench.rows import read_rows, to_frame, write_rows

asv_results = pytest.importorskip("asv.results")

from gatbench.tracking.plugin.continuous import find_regressions  # noqa: E402 (requires asv)
from gatbench.tracking.plugin.results import prune_journal  # noqa: E402
from gatbench.tracking.plugin.session import Measurement  # noqa: E402

# Appended to gatbench/__init__.py. `compare` logs each call, and scales all times of call N by LOAD_FACTORS[N].
FAKE_FUNCTIONS = """
import json, os, time
from pathlib import Path

def load_dataset(source):
    return Path(source).read_text()

def compare(dataset, variants, stages, device, out, threads, **options):
    from gatbench.errors import InputError
    from gatbench.rows import to_frame, write_rows

    log_path = Path.home() / "calls.jsonl"
    call_index = len(log_path.read_text().splitlines()) if log_path.exists() else 0
    with log_path.open("a") as file:
        print(json.dumps({"variants": list(variants), "threads": threads, **options}), file=file)
    time.sleep(float(os.environ.get("DELAY_SECONDS", 0)))
    load_factor = json.loads(os.environ.get("LOAD_FACTORS", "{}")).get(str(call_index), 1)
    times = json.loads(Path(__file__).with_name("times.json").read_text())
    rows = []
    for name in variants:
        if name not in times:
            raise InputError(f"Unknown variant {name}.")
        row = {"dataset": dataset, "variant": name, "stage": stages[0], "threads": threads or 2 + call_index}
        if times[name] is None:
            rows.append(row | {"status": "wrong"})
            continue
        seconds = times[name] * load_factor
        samples = [[seconds * (1 + offset / 1000) for offset in range(-2, 3)]] * 3
        rows.append(row | {"seconds": seconds, "seconds_low": seconds, "seconds_high": seconds, "samples": samples,
                           "nodes": 1, "edges": 1, "peak_bytes": 2**20 * (1 + call_index)})
    frame = to_frame(rows)
    write_rows(out, frame)
    return frame
"""
TIME_BENCHMARK = "tracked.Step.track_time"


@pytest.fixture
def clone(make_clone):
    clone = make_clone(
        GATBENCH_DATASETS="graph.txt", GATBENCH_VARIANTS="a,b,c", GATBENCH_STAGES="train", GATBENCH_DEVICES="cpu"
    )
    clone.variables["ASV_PYTHONPATH"] = str(clone.directory.parent / "modules")
    (clone.directory.parent / "modules").mkdir()
    (clone.directory.parent / "modules/torch.py").write_text("")  # the runner imports it only to count GPUs
    with (clone.directory / "gatbench/__init__.py").open("a") as file:
        file.write(FAKE_FUNCTIONS)
    (clone.directory / "graph.txt").write_text("graph")
    commit_times(clone, a=1, b=2, c=None)
    return clone


def commit_times(clone, **seconds_by_variant):
    """Commit the time of each variant (None for status "wrong"), and return the commit hash."""
    return clone.commit_files({"gatbench/times.json": json.dumps(seconds_by_variant)})


def read_calls(clone):
    return [json.loads(line) for line in (clone.directory.parent / "calls.jsonl").read_text().splitlines()]


def read_asv_results(clone):
    (results,) = asv_results.iter_results(str(clone.directory / ".asv/results"))
    return results


def read_asv_times(clone):
    """Return asv's stored times by variant, without skipped or failed cases."""
    results = read_asv_results(clone)
    params = results.get_result_params(TIME_BENCHMARK)
    pairs = zip(itertools.product(*params), results.get_result_value(TIME_BENCHMARK, params), strict=True)
    return {key[1].strip("'"): value for key, value in pairs if value is not None and not math.isnan(value)}


def test_narrower_failed_and_unsaved_runs_keep_stored_results(clone):
    clone.run_asv("run")
    clone.run_asv("run", GATBENCH_VARIANTS="b", LOAD_FACTORS='{"1": 2}')
    clone.run_asv("run", GATBENCH_VARIANTS="unknown", expected_status=2)
    rows = read_rows(*clone.list_row_files()).fillna({"seconds": 0})
    assert dict(zip(rows["variant"], rows["seconds"], strict=True)) == {"a": 1, "b": 4, "c": 0}
    assert read_asv_times(clone) == {"a": 1, "b": 4}
    results = read_asv_results(clone)
    assert results.get_result_value("tracked.Health.track_cases_not_ok", []) == [1]
    assert results.get_result_stats(TIME_BENCHMARK, [["'graph'"], ["'a'"], ["'train'"], ["'cpu'"]])[0]["repeat"] == 15

    stored_files = clone.read_stored_files()
    for option in ("--quick", "--dry-run"):
        assert "not saved" in clone.run_asv("run", option, GATBENCH_VARIANTS="b")
    assert clone.read_stored_files() == stored_files
    assert [call.get("processes") for call in read_calls(clone)[-2:]] == [1, None]

    clone.run_asv("publish")
    index = json.loads((clone.directory / ".asv/html/index.json").read_text())
    assert index["benchmarks"][TIME_BENCHMARK]["params"][1] == ["'b'", "'a'"]


def test_failed_case_replaces_stored_value(clone):
    options = {"ASV_PYTHONPATH": f"{clone.directory}:{clone.variables['ASV_PYTHONPATH']}"}
    arguments = ("run", "--python=same", "--set-commit-hash", "HEAD", "--bench", r"\.Step.track_time\(")
    clone.run_asv(*arguments, **options)
    (clone.directory / "gatbench/times.json").write_text('{"a": null}')
    clone.run_asv(*arguments, GATBENCH_VARIANTS="a", **options)
    assert read_asv_times(clone) == {"b": 2}


def test_existing_environment_ignores_timeout_and_saves_rows(clone):
    options = {"ASV_PYTHONPATH": f"{clone.directory}:{clone.variables['ASV_PYTHONPATH']}", "DELAY_SECONDS": "4"}
    clone.run_asv("run", "--python=same", "--bench", "Health", "--attribute", "timeout=3", **options)
    (path,) = clone.list_row_files()
    assert path.match("uncommitted-*.jsonl")
    assert list(read_rows(path)["variant"]) == ["a", "b", "c"]


def test_range_with_bench_measures_selected_cases_with_one_thread_count(clone):
    commit_hashes = [commit_times(clone, a=1, b=seconds, c=1) for seconds in (3, 4)]
    clone.run_asv("run", "HEAD~2..HEAD", "--bench", r"track_time\('graph', 'b'")
    assert read_calls(clone) == [{"variants": ["b"], "threads": None}, {"variants": ["b"], "threads": 2}]
    seconds_by_commit = {path.stem: list(read_rows(path)["seconds"]) for path in clone.list_row_files()}
    assert seconds_by_commit == {commit_hashes[0]: [3], commit_hashes[1]: [4]}


def test_find_skips_failed_commit_and_reports_slow_commit(clone):
    commit_hashes = [commit_times(clone, a=seconds) for seconds in (1, None, 1, 3)]
    output = clone.run_asv("find", "HEAD~4..HEAD", TIME_BENCHMARK, GATBENCH_VARIANTS="a")
    assert f"Greatest regression found: {commit_hashes[3][:8]}" in output


@pytest.mark.parametrize(
    ("new_seconds", "load_factors", "expected_status"),
    [pytest.param(1, '{"0": 2}', 0, id="transient_load"), pytest.param(2, "{}", 1, id="regression")],
)
def test_continuous_fails_only_if_slowdown_recurs(clone, new_seconds, load_factors, expected_status):
    commit_times(clone, a=new_seconds)
    variables = {"GATBENCH_VARIANTS": "a", "LOAD_FACTORS": load_factors}
    output = clone.run_asv("continuous", "HEAD", "--bench", r"\.Step", expected_status=expected_status, **variables)
    assert "slower" in output
    assert len(read_calls(clone)) == 4


def test_prune_journal_keeps_other_cases_of_killed_run(tmp_path):
    path = tmp_path / "commit.unfinished"
    records = [{"dataset": "graph", "variant": name, "stage": "train"} for name in "ab"]
    write_rows(path, to_frame(records))
    prune_journal(path, records[:1])
    assert list(read_rows(path)["variant"]) == ["b"]
    prune_journal(path, records[1:])
    assert not path.exists()


@pytest.mark.parametrize(("new_accuracy", "expected_count"), [(0.79, 0), (0.7, 1)])
def test_find_regressions_compares_error_rates(new_accuracy, expected_count):
    base, new = (Measurement(runs=[{"test": accuracy}]) for accuracy in (0.8, new_accuracy))
    assert len(find_regressions(base, new, factor=1.1)) == expected_count


def test_find_regressions_ignores_slowdown_shared_by_baseline():
    def make_measurement(**seconds_by_variant):
        columns = {"dataset": "graph", "stage": "train", "peak_bytes": 1}
        rows = {
            (name,): columns | {"variant": name, "seconds": seconds, "samples": [[seconds]] * 3}
            for name, seconds in seconds_by_variant.items()
        }
        return Measurement(rows=rows)

    base = make_measurement(fused=1, dgl=3)
    assert not find_regressions(base, make_measurement(fused=2, dgl=6), factor=1.1)
    (regression,) = find_regressions(base, make_measurement(fused=2, dgl=3), factor=1.1)
    assert regression.startswith("slower: fused")


def test_find_regressions_without_cases_raises():
    with pytest.raises(InputError, match="No case was measured"):
        find_regressions(Measurement(), Measurement(), factor=1.1)
