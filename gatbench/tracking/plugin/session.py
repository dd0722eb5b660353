"""Runs the benchmarks of each commit in one asv command, and stores the rows."""

import ast
import itertools
import pickle
import subprocess
import tempfile
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from asv import runner
from asv.benchmarks import Benchmarks
from asv.console import log
from asv.environment import Environment, ExistingEnvironment

from gatbench.report import get_asv_rows_path, render_rows
from gatbench.rows import to_frame, to_runs_frame, write_rows
from gatbench.tracking.asv_suite.request import REQUEST_FILE, Case, Record, Request, RowsByCase
from gatbench.tracking.plan import CommitPlan
from gatbench.tracking.plugin.discovery import load_config
from gatbench.tracking.plugin.results import HEALTH_BENCHMARK, MergingResults, merge_rows, prune_journal
from gatbench.tracking.sources import is_gatbench_repository

TRAINING_BENCHMARK_PREFIX = "tracked.CoraTraining."
WORKING_TREE_NAME = "uncommitted"  # replaces the commit hash in file names under `--python=same`


@dataclass
class Measurement:
    """The timing rows and training runs that one asv command measured for one commit."""

    rows: RowsByCase = field(default_factory=dict)
    runs: list[Record] = field(default_factory=list)


@dataclass
class Session:
    """The state of one asv command.

    Attributes:
        measurements: The latest measurement of each commit, by hash. The key is None for the working tree.
        threads: The thread count of the first commit. `compare` derives its default from the system load, so later
            commits reuse this count to remain comparable.
    """

    measurements: dict[str | None, Measurement] = field(default_factory=dict)
    threads: int | None = None

    def run_benchmarks(
        self, benchmarks: Benchmarks, env: Environment, results: MergingResults | None = None, **options: Any
    ) -> MergingResults:
        """Run `benchmarks` on one commit. Replaces `asv.runner.run_benchmarks`.

        Args:
            benchmarks: The benchmarks and cases that `--bench` selects.
            env: The environment in which the commit is checked out.
            results: The commit's results, which are updated in place. None under `asv profile`.
            **options: The remaining options of `asv.runner.run_benchmarks`.

        Returns:
            The updated results.
        """
        results = results or MergingResults.unnamed()
        is_quick, is_existing = options.get("quick", False), isinstance(env, ExistingEnvironment)
        is_working_tree = is_existing and results.commit_hash is None
        results.is_persistent = (results.is_persistent or is_working_tree) and not is_quick
        if not options.get("append_samples"):
            # Otherwise `asv find` would also bisect on stored cases that `--bench` excludes. `save` restores them.
            for name in results.get_result_keys(benchmarks):
                results.remove_result(name)
        rows_path = get_asv_rows_path(Path.cwd(), results.commit_hash or WORKING_TREE_NAME)
        config = load_config()
        plan = CommitPlan(
            config=replace(config, threads=config.threads or self.threads),
            repository=Path.cwd(),
            checkout=Path.cwd() if is_existing else Path(env._build_root),
            warn=log.warning,
            selected_cases=_get_selected_cases(benchmarks),
            is_quick=is_quick,
        )
        with tempfile.TemporaryDirectory() as temporary_directory:
            journal_directory = rows_path.parent if results.is_persistent else Path(temporary_directory)
            request = Request(
                repository=str(plan.repository),
                checkout=str(plan.checkout),
                journal_path=str(journal_directory / f"{rows_path.stem}.unfinished"),
                calls=plan.list_calls(),
            )
            if is_working_tree:
                # The code can differ between runs, so each run has its own file.
                rows_path = rows_path.with_stem(f"{WORKING_TREE_NAME}-{datetime.now(UTC):%Y%m%dT%H%M%SZ}")
            proxy = _EnvironmentProxy(env, request, results, rows_path)
            runner.run_benchmarks(benchmarks, proxy, results=results, **options)
        self.measurements[results.commit_hash] = proxy.measurement
        self.threads = next((int(row["threads"]) for row in proxy.measurement.rows.values()), self.threads)
        return results


@dataclass
class _EnvironmentProxy:
    """Delegates to an asv environment, except that it runs `setup_cache` itself and stores the returned rows."""

    environment: Environment
    request: Request
    results: MergingResults
    rows_path: Path
    measurement: Measurement = field(default_factory=Measurement)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.environment, name)

    def run(self, args: list[str], **kwargs: Any) -> Any:
        """Run asv's benchmark script with `args`. `setup_cache` runs without a timeout, and its output is visible."""
        if args[1] != "setup_cache":
            return self.environment.run(args, **kwargs)
        cache_directory, benchmark_name = Path(kwargs["cwd"]), args[3]
        (cache_directory / REQUEST_FILE).write_text(self.request.to_json())
        variables = kwargs["env"] | self.environment._global_env_vars
        variables.pop("PYTHONPATH", None)  # asv excludes it from the import path, so the workers must too
        is_existing = isinstance(self.environment, ExistingEnvironment)
        python = self.environment._executable if is_existing else self.environment.find_executable("python")
        log.flush()
        exit_status = subprocess.run([python, *args], cwd=cache_directory, env=variables, check=False).returncode
        if exit_status == 0 and (cache := pickle.loads((cache_directory / "cache.pickle").read_bytes())):
            store = self._store_runs if benchmark_name.startswith(TRAINING_BENCHMARK_PREFIX) else self._store_rows
            store(cache)
        return "", "", exit_status

    def _store_rows(self, rows: RowsByCase) -> None:
        """Print `rows` and, if the run is persistent, merge them into the commit's file and prune the journal."""
        if not is_gatbench_repository(Path(self.request.repository)):
            # `compare` records the commit of gatbench.
            rows = {case: row | {"commit": self.results.commit_hash or ""} for case, row in rows.items()}
        self.measurement.rows = rows
        self.results.failed_cases = frozenset(case for case, row in rows.items() if row["status"] != "ok")
        if self.results.is_persistent:
            commit_rows = merge_rows(self.rows_path, rows.values())
            self.results.commit_failure_count = int((commit_rows["status"] != "ok").sum())
            prune_journal(Path(self.request.journal_path), rows.values())
        location = f"The rows are in {self.rows_path}." if self.results.is_persistent else "The rows are not saved."
        print(f"\n{render_rows(to_frame(rows.values()))}\n\n{location}", flush=True)

    def _store_runs(self, runs: list[Record]) -> None:
        """Save `runs` if the run is persistent, under a suffix that the search for timing rows does not match."""
        self.measurement.runs = runs
        if self.results.is_persistent:
            write_rows(self.rows_path.with_suffix(".accuracy.json"), to_runs_frame(runs))


def _get_selected_cases(benchmarks: Benchmarks) -> frozenset[Case] | None:
    """Return the cases that the selected benchmarks read, or None if `Health`, which reads all cases, is selected."""
    if HEALTH_BENCHMARK in benchmarks:
        return None
    return frozenset(
        tuple(map(ast.literal_eval, key))
        for name, benchmark in benchmarks.items()
        for index, key in enumerate(itertools.product(*benchmark["params"]))
        if index in (benchmarks.benchmark_selection[name] or ())
    )
