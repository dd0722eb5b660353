"""Compares two runs on the same machine and data, and finds the cases that became slower, larger or incorrect."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pandas as pd

from gatbench.errors import InputError
from gatbench.report.environments import MACHINE_COLUMNS, parse_versions
from gatbench.report.formatting import (
    format_bytes,
    format_count,
    format_duration,
    format_number,
    format_status,
    join_names,
    strip_control_characters,
)
from gatbench.report.ranking import deduplicate_rows, get_samples, is_timed
from gatbench.report.terminal import wrap_text
from gatbench.report.titles import Result, format_title
from gatbench.rows import CASE_COLUMNS, WORKLOAD_COLUMNS, Interval, estimate_ratio
from gatbench.rows.interleaved import estimate_change

# Smaller changes are allocator noise: the peak of a process varies by several MiB between runs, that of a GPU does not.
MEMORY_NOISE_BYTES = {"cpu": 8 * 2**20, "cuda": 2**20}
# A baseline measures the load on the machine only if the libraries that it runs on are unchanged.
_BASELINE_DEPENDENCIES = {
    "dgl": ("python", "torch", "dgl"),
    "pyg": ("python", "torch", "torch_geometric"),
    "pyg_compiled": ("python", "torch", "torch_geometric", "triton"),
}


@dataclass(frozen=True)
class Change:
    """One difference between two runs.

    Attributes:
        case: The implementation and the workload.
        kind: "slower", "larger", "broken" or "missing"; "faster", "smaller" or "repaired"; or "unsure".
            Interleaved runs also have "same" and "skipped".
        detail: The values before and after.
        is_regression: Whether the change fails the check.
    """

    case: str
    kind: str
    detail: str
    is_regression: bool


@dataclass(frozen=True)
class CheckResult:
    """The result of `check_regressions`.

    Attributes:
        case_count: The number of cases that are in both runs.
        changes: The differences, regressions first.
    """

    case_count: int
    changes: tuple[Change, ...]

    @property
    def regression_count(self) -> int:
        """The number of changes that fail the check."""
        return sum(change.is_regression for change in self.changes)

    def __str__(self) -> str:
        lines = [wrap_text(f"{change.kind:<8} {change.case}: {change.detail}") for change in self.changes]
        if any(change.kind == "unsure" for change in self.changes):
            lines.append(
                "To decide an unsure case, measure both runs again on an idle machine or with a larger --budget."
            )
        verdict = format_count(self.regression_count, "regression") if self.regression_count else "No regressions"
        return "\n".join([*lines, f"{verdict} in {format_count(self.case_count, 'case')} compared."])


def check_regressions(
    base: pd.DataFrame,
    new: pd.DataFrame,
    threshold: float = 0.1,
    allow_missing: bool = False,
    *,
    is_interleaved: bool = False,
) -> CheckResult:
    """Compare the last row of each case in two runs. Ablations are ignored.

    A change in time that the baselines share is attributed to the load on the machine, and has the kind "unsure".

    Args:
        base: The timing rows before a change.
        new: The timing rows after it.
        threshold: The smallest relative change in time or memory to report: 0.1 is 10 %.
        allow_missing: Whether a case that was `ok` in `base` may be absent from `new`.
        is_interleaved: Whether the two rows of each case were measured in alternating rounds. They are then compared
            round by round, without the baselines, and every case is reported.

    Returns:
        The changes and the number of cases compared.

    Raises:
        InputError: The runs share no case, or a shared case differs in machine, settings or data.
    """
    base_rows, new_rows = _index_by_case(base), _index_by_case(new)
    pairs = [(row, new_rows[key]) for key, row in base_rows.items() if key in new_rows]
    if not pairs:
        base_names, new_names = (join_names(sorted(set(frame["dataset"])) or ["nothing"]) for frame in (base, new))
        raise InputError(f"The two runs have no case in common: BASE measured {base_names}, and NEW {new_names}.")
    baseline_ratios: dict[str, list[float]] = {}
    for base_row, new_row in pairs:
        _check_comparable(base_row, new_row)
        if is_timed(base_row) and is_timed(new_row) and _is_unchanged_baseline(base_row, new_row):
            ratios = baseline_ratios.setdefault(_make_key(base_row, WORKLOAD_COLUMNS), [])
            ratios.append(new_row.seconds / base_row.seconds)

    regression_kinds = {"slower", "larger", "broken"} | (set() if allow_missing else {"missing"})
    changes = [
        Change(_format_case(row), kind, detail, kind in regression_kinds)
        for key, row in base_rows.items()
        for kind, detail in _compare_rows(
            row, new_rows.get(key), threshold, None if is_interleaved else baseline_ratios
        )
    ]
    return CheckResult(len(pairs), tuple(sorted(changes, key=lambda change: not change.is_regression)))


def _format_case(row: Result) -> str:
    return f"{row.variant} on {format_title(row)}"


def _make_key(row: Result, columns: tuple[str, ...]) -> str:
    """Make a dict key of `columns`. NaN equals NaN in it, and an integer equals the same float."""
    return repr([value if isinstance(value := getattr(row, name), str) else float(value) for name in columns])


def _index_by_case(frame: pd.DataFrame) -> dict[str, Result]:
    latest_rows = deduplicate_rows(frame[~frame["limit"]].drop_duplicates(list(CASE_COLUMNS), keep="last"))
    return {_make_key(row, CASE_COLUMNS): row for row in latest_rows.assign(environment="").itertuples(index=False)}


def _check_comparable(base_row: Result, new_row: Result) -> None:
    """Raise InputError if the two rows differ in machine, settings or data."""
    for name in (*MACHINE_COLUMNS, "fingerprint"):
        values = getattr(base_row, name), getattr(new_row, name)
        if values[0] != values[1] and not all(map(pd.isna, values)):
            subject = "data" if name == "fingerprint" else "machines or settings"
            before, after = (format_number(value) if isinstance(value, float) else repr(value) for value in values)
            case = strip_control_characters(_format_case(base_row))
            raise InputError(
                f"Cannot compare runs on different {subject}: for {case}, {name} was {before} "
                f"and is now {after}. Measure both on one machine, with the same data."
            )


def _is_unchanged_baseline(base_row: Result, new_row: Result) -> bool:
    base_versions, new_versions = parse_versions(base_row.versions), parse_versions(new_row.versions)
    libraries = _BASELINE_DEPENDENCIES.get(base_row.baseline or base_row.variant)
    is_same_baseline = libraries is not None and base_row.baseline == new_row.baseline
    return is_same_baseline and all(base_versions.get(name) == new_versions.get(name) for name in libraries or ())


def _compare_rows(
    base_row: Result, new_row: Result | None, threshold: float, baseline_ratios: Mapping[str, list[float]] | None
) -> Iterator[tuple[str, str]]:
    """Yield the kind and the detail of each change in one case. `baseline_ratios` is None for interleaved rows."""
    if new_row is None:
        if is_timed(base_row):
            yield "missing", "it was ok, and the new run has no row for it"
    elif is_timed(base_row) and is_timed(new_row):
        if baseline_ratios is None:
            yield _compare_interleaved_times(base_row, new_row, threshold)
        else:
            # The baselines of the same workload were interleaved with this case. Without any, all of the run's serve.
            ratios = baseline_ratios.get(_make_key(base_row, WORKLOAD_COLUMNS))
            ratios = ratios or [ratio for workload_ratios in baseline_ratios.values() for ratio in workload_ratios]
            yield from _compare_times(base_row, new_row, threshold, ratios)
        yield from _compare_memory(base_row, new_row, threshold)
    elif is_timed(new_row):
        yield "repaired", f"was {format_status(base_row.status)}, now ok"
    elif is_timed(base_row) or (new_row.status == "wrong" and base_row.status != "wrong"):
        statuses = f"was {format_status(base_row.status)}, now {format_status(new_row.status)}"
        yield "broken", f"{statuses}: {new_row.reason}" if new_row.reason else statuses
    elif baseline_ratios is None:
        yield "skipped", f"neither commit was timed; now {format_status(new_row.status)}: {new_row.reason}"


def _compare_interleaved_times(base_row: Result, new_row: Result, threshold: float) -> tuple[str, str]:
    """Return the kind and the detail of the change in time. It is "same" only if it excludes a regression."""
    ratio = estimate_change(base_row.samples, new_row.samples)
    detail = _format_times(base_row, new_row, ratio)
    if ratio.significant and abs(math.log(ratio.value)) > math.log1p(threshold):
        return "slower" if ratio.value > 1 else "faster", detail
    return "same" if ratio.high <= 1 + threshold else "unsure", detail


def _format_times(base_row: Result, new_row: Result, ratio: Interval) -> str:
    times = f"{format_duration(base_row.seconds)} to {format_duration(new_row.seconds)}"
    return f"{times}, {ratio.value:.2f}x the time ({ratio.low:.2f}-{ratio.high:.2f})"


def _compare_times(
    base_row: Result, new_row: Result, threshold: float, baseline_ratios: list[float]
) -> Iterator[tuple[str, str]]:
    """Yield a change in time. It is "unsure" unless it remains after division by the largest change in a baseline."""
    ratio, log_threshold = estimate_ratio(get_samples(new_row), get_samples(base_row)), math.log1p(threshold)
    if abs(math.log(ratio.value)) <= log_threshold:
        return
    detail = _format_times(base_row, new_row, ratio)
    is_slower = ratio.value > 1
    load_ratio = (max if is_slower else min)([1, *baseline_ratios])
    excess = math.log(ratio.value / load_ratio) * (1 if is_slower else -1)
    if not ratio.significant:
        yield "unsure", detail
    elif _is_unchanged_baseline(base_row, new_row):
        yield "unsure", f"{detail}; this baseline's libraries are unchanged, so the machine's load probably differed"
    elif excess <= log_threshold or ratio.low <= load_ratio <= ratio.high:
        yield "unsure", f"{detail}; a baseline took {load_ratio:.2f}x the time, so the machine's load probably differed"
    else:
        yield "slower" if is_slower else "faster", detail


def _compare_memory(base_row: Result, new_row: Result, threshold: float) -> Iterator[tuple[str, str]]:
    """Yield a change in peak memory that exceeds both `threshold` and the allocator noise."""
    growth = new_row.peak_bytes - base_row.peak_bytes
    noise = MEMORY_NOISE_BYTES["cpu" if new_row.device == "cpu" else "cuda"]
    if abs(growth) > max(noise, threshold * min(base_row.peak_bytes, new_row.peak_bytes)):
        detail = f"{format_bytes(base_row.peak_bytes)} to {format_bytes(new_row.peak_bytes)}"
        yield "larger" if growth > 0 else "smaller", detail
