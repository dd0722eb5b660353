"""Merges a run into the stored results of its commit.

asv replaces all cases of a benchmark, and the list of its parameter values, with those of the latest run. The
parameters here come from environment variables, so a run of fewer cases would otherwise delete the others.
"""

import copy
import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd
from asv.benchmarks import Benchmarks
from asv.results import Results, iter_results
from asv.util import is_na

from gatbench.rows import CASE_COLUMNS, read_rows, to_frame, to_records, write_rows
from gatbench.tracking.asv_suite.request import Case, Record

HEALTH_BENCHMARK = "tracked.Health.track_cases_not_ok"


class _Entry(NamedTuple):
    """asv's result for one case. `value` is NaN if the case was skipped, and None if the benchmark failed."""

    value: float | None = math.nan
    stats: dict[str, Any] | None = None
    samples: list[float] | None = None


def merge_rows(path: Path, records: Iterable[Record]) -> pd.DataFrame:
    """Add rows to a file, replacing only the stored rows of the same cases.

    Args:
        path: The rows file of a commit. It is created if it does not exist.
        records: The new rows.

    Returns:
        All rows of the file after the merge.
    """
    stored_records = to_records(read_rows(path)) if path.exists() else []
    rows = to_frame([*stored_records, *records]).drop_duplicates(list(CASE_COLUMNS), keep="last")
    write_rows(path, rows)
    return rows


def prune_journal(path: Path, records: Iterable[Record]) -> None:
    """Remove the finished cases from a journal, and delete it if it is then empty.

    Args:
        path: The journal. It may also contain other cases, from a run that was killed.
        records: The rows that were merged into the commit's file.
    """
    journal = read_rows(path)
    finished_cases = to_frame(records)[list(CASE_COLUMNS)].drop_duplicates()
    is_pending = journal.merge(finished_cases, how="left", indicator=True)["_merge"] == "left_only"
    if is_pending.any():
        write_rows(path, journal[is_pending])
    else:
        path.unlink()


class MergingResults(Results):
    """asv's results for one commit, whose `save` keeps every stored case that this run did not measure.

    Attributes:
        is_persistent: Whether this run is stored: False with `--quick`, `--dry-run` and `--skip-save`.
        failed_cases: The cases that this run measured with a status other than "ok".
        commit_failure_count: The number of stored rows of the commit that are not "ok", if this run added rows.
    """

    is_persistent = False
    failed_cases: frozenset[Case] = frozenset()
    commit_failure_count: int | None = None

    def load_data(self, result_dir: str) -> None:
        """Load the stored results from `result_dir`. asv calls this only for results that it will save."""
        super().load_data(result_dir)
        self.is_persistent = True

    def save(self, result_dir: str) -> None:
        """Write this run's cases and the remaining stored cases to `result_dir`, if `is_persistent`."""
        if not self.is_persistent:
            return
        merged, stored = copy.deepcopy(self), copy.deepcopy(self)
        stored.load_data(result_dir)
        failed_keys = {tuple(map(repr, case)) for case in self.failed_cases}
        for name in self.get_all_result_keys():
            if stored.benchmark_version.get(name) != self.benchmark_version[name]:
                continue
            entries = _read_entries(self, name)
            for key, entry in _read_entries(stored, name).items():
                if not is_na(entry.value) and is_na(entries.get(key, _Entry()).value) and key not in failed_keys:
                    entries[key] = entry
            _write_entries(merged, name, entries)
        if self.commit_failure_count is not None and HEALTH_BENCHMARK in merged.get_all_result_keys():
            _write_entries(merged, HEALTH_BENCHMARK, {(): _Entry(self.commit_failure_count)})
        Results.save(merged, result_dir)


class BisectionResults(MergingResults):
    """The results for `asv find`, which skips a commit whose values are None but would bisect on NaN."""

    def get_result_value(self, key: str, params: list[list[str]]) -> list[float | None]:
        """Return the values of benchmark `key` for the product of `params`, with None for each skipped case."""
        return [None if is_na(value) else value for value in super().get_result_value(key, params)]


class MergedBenchmarks(Benchmarks):
    """The benchmark list for `asv publish`, `compare` and `show`, with the parameter values of all stored results."""

    @classmethod
    def load(cls, conf: Any, regex: str | list[str] | None = None) -> Self:
        """Load the benchmarks that have a stored result, with the parameter values of every case that has one.

        Args:
            conf: asv's configuration.
            regex: The patterns of `--bench`.

        Returns:
            The benchmarks that match `regex`.
        """
        benchmarks = Benchmarks.load(conf)
        measured_keys: dict[str, list[Case]] = {name: [] for name in benchmarks}
        for results in iter_results(conf.results_dir):
            for name in results.get_result_keys(benchmarks):
                measured_keys[name] += [
                    key for key, entry in _read_entries(results, name).items() if not is_na(entry.value)
                ]
        for name, keys in measured_keys.items():
            # The latest run's values come first, so that the order is that of the configuration.
            all_values = _collect_params([*itertools.product(*benchmarks[name]["params"]), *keys])
            benchmarks[name]["params"] = [
                [value for value in values if any(key[index] == value for key in keys)]
                for index, values in enumerate(all_values)
            ]
        return cls(conf, [benchmarks[name] for name, keys in measured_keys.items() if keys], regex=regex)


def _collect_params(keys: Iterable[Case]) -> list[list[str]]:
    """Return the distinct values of each parameter in `keys`, in order of first occurrence."""
    return [list(dict.fromkeys(values)) for values in zip(*keys, strict=True)]


def _read_entries(results: Results, name: str) -> dict[Case, _Entry]:
    """Return the entries of benchmark `name`, keyed by the `repr` of each parameter value."""
    params = results.get_result_params(name)
    getters = (Results.get_result_value, Results.get_result_stats, Results.get_result_samples)
    entries = map(_Entry, *(getter(results, name, params) for getter in getters))
    return dict(zip(itertools.product(*params), entries, strict=True))


def _write_entries(results: Results, name: str, entries: dict[Case, _Entry]) -> None:
    """Replace the entries of benchmark `name`. Parameter combinations without an entry are recorded as skipped."""
    params = results._benchmark_params[name] = _collect_params(entries)
    columns = zip(*(entries.get(key, _Entry()) for key in itertools.product(*params)), strict=True)
    results._results[name], results._stats[name], results._samples[name] = map(list, columns)
