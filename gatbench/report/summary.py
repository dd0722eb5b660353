"""Summary sentences: the implementation to use for each data set, and the outcome over all workloads."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from gatbench.report.formatting import format_bytes, format_duration, format_factor, join_names
from gatbench.report.grouping import get_name_sort_key
from gatbench.report.ranking import ResultGroup, compute_memory_ratio, estimate_speedup, select_headline_groups
from gatbench.report.text_tables import INCONCLUSIVE_ADVICE
from gatbench.report.titles import Result, format_name, format_title, is_model

_BASELINE_LIBRARIES = {"dgl": "DGL", "pyg": "PyG", "pyg_compiled": "PyG"}
_MAX_NAMED_WORKLOADS = 3
_OUTCOMES = (
    "is fastest",
    "ties for fastest",
    "has an inconclusive result",
    "is slower than the fastest",
    "is the only implementation timed",
    "has no valid time",
)


def make_recommendations(groups: Sequence[ResultGroup]) -> list[str]:
    """Return a recommendation for each data set and setting in `groups`, from its most complete stage."""
    return [_make_recommendation(group) for group in select_headline_groups(groups)]


def describe_fastest(group: ResultGroup) -> str:
    """Name the fastest implementation of `group`: "a", "a and b (tie)", "a or b (inconclusive)" or "none"."""
    names = sorted((row.variant for row in (*group.fastest, *group.undecided)), key=get_name_sort_key)
    if group.undecided:
        return f"{join_names(names, 'or')} (inconclusive)"
    return join_names(names or ["none"]) + " (tie)" * (len(names) > 1)


def make_overview(rows: pd.DataFrame) -> str:
    """Summarise the implementation that most often has the lowest time.

    Args:
        rows: The result of `rank_rows`. Each group counts once, regardless of its stage.

    Returns:
        The count of each outcome in the groups that have a row of that implementation, and its mean and lowest speedup
        over the fastest baseline. It is empty if there is no comparison, or only one such group.
    """
    counts = rows[["is_ranked", "is_fastest", "is_undecided"]].assign(baselines=rows["is_ranked"] & rows["is_baseline"])
    counts = counts.groupby(rows["group"]).transform("sum")
    winner_names = rows["variant"][rows["is_first"] & (counts["is_ranked"] > 1)]
    if winner_names.empty:
        return ""
    name = winner_names.value_counts(sort=False).idxmax()
    own_rows, counts = rows[rows["variant"] == name], counts[rows["variant"] == name]
    if len(own_rows) < 2:
        return ""
    outcomes, clauses = _classify_outcomes(own_rows, counts), []
    for outcome in np.unique(outcomes):
        count = (outcomes == outcome).sum()
        is_listed = outcome != 0 and count <= _MAX_NAMED_WORKLOADS
        titles = f": {join_names(map(format_title, own_rows[outcomes == outcome].itertuples()))}" if is_listed else ""
        clauses.append(f"{_OUTCOMES[outcome]} in {count:,}{titles}")
    scope = f"{len(own_rows):,} workloads" + f" with {name}" * (len(own_rows) < rows["group"].nunique())
    overview = (
        f"Of {scope}, {name} {'. It '.join(clauses)}." if outcomes.any() else f"{name} is fastest in all {scope}."
    )

    compared_rows = own_rows[own_rows["is_ranked"] & ~own_rows["is_baseline"] & (counts["baselines"] > 0)]
    if len(compared_rows) < 2:
        return overview
    mean = np.exp(np.log(compared_rows["speedup"]).mean())
    (lowest,) = compared_rows.loc[[compared_rows["speedup"].idxmin()]].itertuples()
    opening = "Its" if len(compared_rows) == len(own_rows) else f"In the {len(compared_rows):,} with a baseline, its"
    return (
        f"{overview} {opening} speed is {format_factor(mean)}x that of the fastest baseline (geometric mean); "
        f"the lowest ratio is {format_factor(lowest.speedup)}x, on {format_title(lowest)}."
    )


def _classify_outcomes(rows: pd.DataFrame, counts: pd.DataFrame) -> np.ndarray:
    """Return the index into `_OUTCOMES` of each of `rows`. `counts` has the sums of its flags over its group."""
    fastest, tie, inconclusive, slower, only_one, not_timed = range(len(_OUTCOMES))
    conditions = {
        not_timed: ~rows["is_ranked"],
        only_one: counts["is_ranked"] == 1,
        slower: ~(rows["is_fastest"] | rows["is_undecided"]),
        inconclusive: counts["is_undecided"] > 0,
        tie: counts["is_fastest"] > 1,
    }
    return np.select(list(conditions.values()), list(conditions), fastest)


def _make_recommendation(group: ResultGroup) -> str:
    opening = f"For {format_title(group.workload)}"
    if not group.ranked:
        return f"{opening} nothing can be recommended: no implementation gave a correct, timed result."
    first = group.ranked[0]
    if len(group.ranked) == 1:
        return f"{opening} only {first.variant} was timed: {format_duration(first.seconds)} per step."
    if is_model(first):
        return f"{opening} {_describe_model_result(group)}."
    missing_libraries = set(_BASELINE_LIBRARIES.values()) - _get_measured_libraries(group)
    has_caveat = len(missing_libraries) == 1 and not all(row.is_baseline for row in group.ranked)
    caveat = f" {missing_libraries.pop()} was not measured." if has_caveat else ""
    return f"{opening} {_describe_result(group)}.{caveat}"


def _describe_model_result(group: ResultGroup) -> str:
    """Compare the accelerated form of a user's model with the faster stock form, and name any other fastest form."""
    accelerated = next((row for row in group.ranked if row.variant == "accelerated"), None)
    if accelerated is None or group.reference is None or not group.reference.is_baseline:
        return _describe_result(group)
    sentence = f"accelerated is {_describe_speedup(group, accelerated, group.reference)}"
    first = group.ranked[0]
    if first.is_baseline or accelerated.is_fastest or accelerated.is_undecided:
        return sentence
    speed = f"{format_factor(first.speedup)}x the speed of {group.reference.variant}"
    return f"{sentence}. {first.variant} has the lowest time, at {speed}"


def _describe_result(group: ResultGroup) -> str:
    """Describe a win, a tie or an inconclusive result in a group with at least two ranked rows."""
    candidates = {row.variant for row in (*group.fastest, *group.undecided)}
    slower_rows = [row for row in group.ranked if row.variant not in candidates]
    has_baseline_candidate = any(row.is_baseline for row in (*group.fastest, *group.undecided))
    slower_baselines = [row for row in slower_rows if row.is_baseline and not has_baseline_candidate]
    comparand = next(iter([*slower_baselines, *slower_rows]), None)
    first = group.ranked[0]
    if len(candidates) == 1:
        return f"use {first.variant}: {_describe_speedup(group, first, comparand)}"
    if group.undecided:
        times = join_names(f"{row.variant} ({format_duration(row.seconds)})" for row in group.undecided)
        sentence = (
            f"{first.variant} has the lowest time ({format_duration(first.seconds)}), but the comparison with {times} "
            f"is inconclusive; {INCONCLUSIVE_ADVICE}"
        )
        return sentence + (f". It is {_describe_speedup(group, first, comparand)}" if slower_baselines else "")
    sentence = f"{join_names(row.variant for row in group.fastest)} tie for fastest"
    if comparand and not has_baseline_candidate:
        smallest = min(group.fastest, key=lambda row: row.peak_bytes if row.peak_bytes >= 0 else math.inf)
        return f"{sentence}; {smallest.variant} is {_describe_speedup(group, smallest, comparand)}"
    peaks = [f"{row.variant} {format_bytes(row.peak_bytes)}" for row in group.fastest if row.peak_bytes >= 0]
    return sentence + (f" (memory: {', '.join(peaks)})" if peaks else "")


def _get_measured_libraries(group: ResultGroup) -> set[str]:
    names = {row.baseline or row.variant for row in group.ranked}
    return {library for name, library in _BASELINE_LIBRARIES.items() if name in names}


def _describe_speedup(group: ResultGroup, row: Result, comparand: Result) -> str:
    """Compare the speed and memory of two rows. "The fastest baseline" requires that both libraries were measured."""
    speedup, memory_ratio = estimate_speedup(row, comparand), compute_memory_ratio(row, comparand)
    fastest_baseline_name = next((other.variant for other in group.ranked if other.is_baseline), None)
    if comparand.variant != fastest_baseline_name:
        name = f"the next fastest, {format_name(comparand)}"
    elif is_model(row) and sum(other.is_baseline for other in group.ranked) > 1:
        name = f"the faster stock form, {comparand.variant}"
    elif len(_get_measured_libraries(group)) > 1:
        name = f"the fastest baseline, {format_name(comparand)}"
    else:
        name = format_name(comparand)
    if speedup.significant:
        speed = f"{format_factor(speedup.value)}x as fast as {name}"
    else:
        speed = f"tied with {name}" if speedup.tie else f"inconclusive against {name}"
    return speed + (f", with {format_factor(memory_ratio)}x the memory" if memory_ratio > 0 else "")
