"""Ranks the rows with status `ok` within each group: one workload in one environment."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from gatbench.report.grouping import (
    CONDITION_COLUMNS,
    assign_groups,
    encode_columns,
    get_name_sort_key,
    number_groups,
)
from gatbench.report.titles import Result
from gatbench.rows import BASELINE_NAMES, CASE_COLUMNS, STAGES, WORKLOAD_COLUMNS, Interval, estimate_ratio, to_frame
from gatbench.rows.intervals import Samples, estimate_ratios
from gatbench.variants.registry import VARIANTS


@dataclass(frozen=True)
class ResultGroup:
    """The rows of one workload in one environment, with the columns of `rank_rows`.

    Attributes:
        ranked: The timed rows other than ablations, fastest first.
        ablations: The timed ablations, fastest first.
        failed: The rows without a valid time.
    """

    ranked: tuple[Result, ...]
    ablations: tuple[Result, ...]
    failed: tuple[Result, ...]

    @property
    def rows(self) -> tuple[Result, ...]:
        """All rows of the group."""
        return (*self.ranked, *self.ablations, *self.failed)

    @property
    def workload(self) -> Result:
        """A row from which to read the columns that all rows share."""
        return self.rows[0]

    @cached_property
    def reference(self) -> Result | None:
        """The row that ratios refer to: the fastest baseline, else the most optimised variant, else the fastest row."""
        return next((row for row in self.ranked if row.is_reference), None)

    @cached_property
    def speedups(self) -> dict[str, Interval]:
        """The speedup over `reference` of each other timed row, by implementation name."""
        rows = [row for row in (*self.ranked, *self.ablations) if self.reference and row is not self.reference]
        return {row.variant: Interval(row.speedup, row.speedup_low, row.speedup_high) for row in rows}

    @cached_property
    def fastest(self) -> tuple[Result, ...]:
        """The row with the lowest time, and the rows that tie with it."""
        return tuple(row for row in self.ranked if row.is_fastest)

    @cached_property
    def undecided(self) -> tuple[Result, ...]:
        """The rows whose comparison with the row that has the lowest time is inconclusive."""
        return tuple(row for row in self.ranked if row.is_undecided)

    @cached_property
    def ranks(self) -> dict[str, str]:
        """The rank of each ranked row, by implementation name.

        Consecutive rows that tie with the first of them share its rank, as in "2=". Two rows have the suffix "?" if
        their comparison is inconclusive, and they are consecutive or one of them has the lowest time.
        """
        tiers: list[list[Result]] = []
        uncertain_names = {row.variant for row in (self.ranked[0], *self.undecided)} if self.undecided else set()
        for index, row in enumerate(self.ranked):
            if tiers and estimate_speedup(row, tiers[-1][0]).tie:
                tiers[-1].append(row)
                continue
            if tiers and estimate_speedup(row, self.ranked[index - 1]).inconclusive:
                uncertain_names |= {row.variant, self.ranked[index - 1].variant}
            tiers.append([row])
        ranks: dict[str, str] = {}
        for tier in tiers:
            rank = f"{len(ranks) + 1}{'=' * (len(tier) > 1)}"
            ranks |= {row.variant: rank + "?" * (row.variant in uncertain_names) for row in tier}
        return ranks


def estimate_speedup(row: Result, other: Result) -> Interval:
    """Estimate how many times as fast as `other` the timed `row` is. Rows of one run are compared round by round."""
    return estimate_ratio(get_samples(other), get_samples(row), paired=bool(row.run) and row.run == other.run)


def get_samples(row: Result) -> Samples:
    """Return the samples of the timed `row`, or its time as one sample if it stores none."""
    return row.samples if any(row.samples) else ((row.seconds,),)


def compute_memory_ratio(row: Result, other: Result) -> float:
    """Divide the peak memory of `row` by that of `other`. The result is NaN unless both are positive."""
    return row.peak_bytes / other.peak_bytes if row.peak_bytes > 0 and other.peak_bytes > 0 else math.nan


def is_timed(row: Result) -> bool:
    """Return whether `row` has status `ok` and a time. For a frame, the result has a value for each row."""
    return (row.status == "ok") & (row.seconds > 0)


def deduplicate_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Keep the last row of each case for each environment and data fingerprint.

    The `setup` column is not part of the key, so a row from changed kernel code supersedes the earlier row.

    Args:
        frame: Timing rows, oldest first.

    Returns:
        The current rows, in a sort order that does not depend on their order in `frame`.
    """
    frame = to_frame(frame)
    codes = encode_columns(frame, [*CASE_COLUMNS, *CONDITION_COLUMNS, "sweep_base"])
    is_current = ~number_groups(codes, "sweep_base").duplicated(keep="last")
    sort_keys = {
        "stage": lambda stage: (STAGES.index(stage) if stage in STAGES else -1, stage),
        "dtype": lambda dtype: (dtype != "float32", dtype),
        "variant": get_name_sort_key,
    }
    for name, get_sort_key in sort_keys.items():
        codes[name] = pd.Index(sorted(frame[name].unique(), key=get_sort_key)).get_indexer(frame[name])
    codes["size"] = frame["edges"].where(is_current).groupby(codes["dataset"]).transform("max")
    leading_columns = ("sweep_axis", "sweep_base", "sweep_value", "size", "dataset", "device", "fanout")
    order = dict.fromkeys([*leading_columns, *WORKLOAD_COLUMNS, *CONDITION_COLUMNS, "variant"])
    indices = codes[is_current].sort_values([name for name in order if codes[name].any()]).index
    current_rows = frame.take(indices).reset_index(drop=True)
    # Without the superseded rows, an integer column may have no missing value left.
    return current_rows if is_current.all() else to_frame(current_rows)


def rank_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Group and rank timing rows.

    Args:
        frame: Timing rows from `deduplicate_rows`.

    Returns:
        The rows, with the columns of `assign_groups`, and with these:
        `is_baseline`; `is_ranked`, for a timed row that is no ablation; `is_reference`, as in `ResultGroup`;
        `speedup`, `speedup_low` and `speedup_high`, over the reference, or NaN;
        `is_first`, for the lowest time; `is_fastest` and `is_undecided`, for the members of `ResultGroup.fastest` and
        `ResultGroup.undecided`; and `is_headline`, for the most complete timed stage of a setting that is no sweep.
    """
    frame = assign_groups(frame)
    frame["is_baseline"] = (frame["baseline"] != "") | frame["variant"].isin(BASELINE_NAMES)
    frame["is_ranked"] = is_timed(frame) & ~frame["limit"]
    variant_priorities = frame["variant"].map({name: len(VARIANTS) - index for index, name in enumerate(VARIANTS)})
    candidates = frame[["group", "seconds"]].assign(priority=variant_priorities.mask(frame["is_baseline"], 0))
    references, firsts = (
        _select_first_rows(candidates[frame["is_ranked"]].sort_values(order, kind="stable"), frame["group"])
        for order in (["priority", "seconds"], ["seconds"])
    )
    frame["is_reference"], frame["is_first"] = frame.index == references, frame.index == firsts
    over_reference, over_first = _estimate_speedups(frame, np.array([references, firsts]))
    frame[["speedup", "speedup_low", "speedup_high"]] = over_reference.T
    frame.loc[frame["is_reference"], "speedup"] = 1
    frame["is_fastest"] = frame["is_first"] | (frame["is_ranked"] & Interval(*over_first).tie)
    frame["is_undecided"] = frame["is_ranked"] & Interval(*over_first).inconclusive

    # The groups of one setting are sorted by stage.
    last_timed_groups = frame["group"].where(frame["is_ranked"]).groupby(frame["setting_group"]).transform("max")
    headline_groups = last_timed_groups.fillna(frame.groupby("setting_group")["group"].transform("min"))
    frame["is_headline"] = (frame["group"] == headline_groups) & (frame["sweep_axis"] == "")
    return frame


def make_groups(ranked_rows: pd.DataFrame) -> list[ResultGroup]:
    """Convert `ranked_rows`, which are whole groups from `rank_rows`, to a `ResultGroup` for each."""
    grouped_rows: dict[int, list[Result]] = {}
    for row in ranked_rows.itertuples(index=False):
        grouped_rows.setdefault(row.group, []).append(row)
    return [_make_group(rows) for rows in grouped_rows.values()]


def group_results(frame: pd.DataFrame) -> list[ResultGroup]:
    """Group and rank the current rows of `frame`, which is sorted oldest first. The smallest data set comes first."""
    return make_groups(rank_rows(deduplicate_rows(frame)))


def select_last_groups(ranked_rows: pd.DataFrame, max_group_count: int) -> pd.DataFrame:
    """Select the last `max_group_count` groups of `ranked_rows` that are sweep points, and as many that are not."""
    positions = ranked_rows["group"].groupby(ranked_rows["sweep_axis"] != "").rank(method="dense", ascending=False)
    return ranked_rows[positions <= max_group_count]


def select_headline_groups(groups: Sequence[ResultGroup]) -> list[ResultGroup]:
    """Of the `groups` that differ only in stage, select the most complete stage with a timed row. Omit sweeps."""
    return [group for group in groups if group.workload.is_headline]


def _make_group(rows: list[Result]) -> ResultGroup:
    timed_rows = sorted(filter(is_timed, rows), key=lambda row: row.seconds)
    return ResultGroup(
        ranked=tuple(row for row in timed_rows if not row.limit),
        ablations=tuple(row for row in timed_rows if row.limit),
        failed=tuple(row for row in rows if not is_timed(row)),
    )


def _select_first_rows(candidates: pd.DataFrame, groups: pd.Series) -> np.ndarray:
    """Return, for each of `groups`, the index of the first row of `candidates` in that group, or -1."""
    first_groups = candidates["group"].drop_duplicates()
    indices = np.full(len(groups), -1)
    indices[first_groups] = first_groups.index
    return indices[groups]


def _estimate_speedups(frame: pd.DataFrame, other_indices: np.ndarray) -> np.ndarray:
    """Compute `estimate_speedup` for all rows at once.

    Args:
        frame: Timing rows, with the default index.
        other_indices: The index of the row to compare each row with, or -1, [comparisons, rows].

    Returns:
        The speedups and their bounds, [comparisons, 3, rows]. They are NaN for an untimed row, or a row and itself.
    """
    is_compared = np.asarray(is_timed(frame)) & (other_indices >= 0) & (other_indices != np.arange(len(frame)))
    comparisons, rows = np.nonzero(is_compared)
    speedups = np.full((len(other_indices), 3, len(frame)), np.nan)
    if len(rows):
        others, runs = other_indices[is_compared], frame["run"].to_numpy()
        is_used = np.isin(frame.index, [others, rows], kind="table")
        samples = list(map(get_samples, frame.loc[is_used, ["samples", "seconds"]].itertuples(index=False)))
        positions = np.cumsum(is_used) - 1
        is_paired = (runs[rows] != "") & (runs[rows] == runs[others])
        speedups[comparisons, :, rows] = estimate_ratios(samples, positions[others], positions[rows], is_paired).T
    return speedups
