"""Pivot tables for reading, in Markdown and HTML: a line for each workload and a column for each implementation."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import pandas as pd

from gatbench.report.formatting import (
    BoldText,
    format_bytes,
    format_duration,
    format_factor,
    format_rate,
    format_status,
)
from gatbench.report.grouping import DATA_COLUMNS, get_name_sort_key
from gatbench.report.ranking import ResultGroup, compute_memory_ratio, estimate_speedup, is_timed
from gatbench.report.summary import describe_fastest
from gatbench.report.text_tables import INCONCLUSIVE_ADVICE, format_comparison, format_interval, format_verdict
from gatbench.report.titles import Result, format_name, format_title, is_model
from gatbench.rows import WORKLOAD_COLUMNS
from gatbench.rows.intervals import TIE_MARGIN

LEFT_COLUMNS = ("workload", "fastest", "compared with")


@dataclass(frozen=True)
class Quantity:
    """How one quantity is tabulated.

    Attributes:
        title: The heading of the table.
        description: The first sentence of its caption.
        column: The column of `rank_rows` that holds the value, in base units.
        format_cell: Returns the cell of a timed row with a value.
        is_speed: Whether the best row is the fastest. Otherwise it has the lowest peak memory.
    """

    title: str
    description: str
    column: str
    format_cell: Callable[[ResultGroup, Result], str]
    is_speed: bool = True


def _format_speedup_suffix(group: ResultGroup, row: Result) -> str:
    if group.reference is None or not group.speedups:
        return ""
    if row is group.reference:
        return " (1x)"
    return f" ({format_comparison(group.speedups[row.variant], group.reference.variant)})"


def _format_memory(group: ResultGroup, row: Result) -> str:
    ratio = compute_memory_ratio(row, group.reference) if group.speedups else math.nan
    suffix = "" if math.isnan(ratio) else " (1x)" if row is group.reference else f" ({format_factor(ratio)}x)"
    return format_bytes(row.peak_bytes) + suffix


def _format_ratio(group: ResultGroup, row: Result) -> str:
    if group.reference is None or row is group.reference:
        return "1x"
    speedup = group.speedups[row.variant]
    return format_interval(speedup) + f", {format_verdict(speedup, group.reference.variant)}" * (
        not speedup.significant
    )


QUANTITIES = {
    "time": Quantity(
        "Time",
        "The time of one step; lower is better.",
        "seconds",
        lambda group, row: format_duration(row.seconds) + _format_speedup_suffix(group, row),
    ),
    "throughput": Quantity(
        "Throughput",
        "Edges per second, self-loops included; higher is better. k, M and G are thousands, millions and billions.",
        "edges_per_second",
        lambda group, row: format_rate(row.edges_per_second) + _format_speedup_suffix(group, row),
    ),
    "memory": Quantity(
        "Memory",
        "Peak memory during a step, less that in use after imports and loading the raw data; lower is better.",
        "peak_bytes",
        _format_memory,
        is_speed=False,
    ),
    "ratio": Quantity(
        "Speed ratio", "Relative speed, with its 95 % interval; higher is better.", "speedup", _format_ratio
    ),
}


def make_text_pivots(groups: Sequence[ResultGroup], quantity: Quantity) -> list[pd.DataFrame]:
    """Tabulate `quantity` for `groups` as formatted strings. Users' models have other columns, so a separate table."""
    partitions = ([group for group in groups if is_model(group.workload) == flag] for flag in (False, True))
    return [_make_text_pivot(partition, quantity) for partition in partitions if partition]


def _make_text_pivot(groups: Sequence[ResultGroup], quantity: Quantity) -> pd.DataFrame:
    column_names, has_comparison = _list_implementations(groups), any(group.speedups for group in groups)
    lines = []
    for group in groups:
        leading_cells = {"workload": format_title(group.workload)}
        if has_comparison and quantity.is_speed:
            leading_cells["fastest"] = describe_fastest(group) if len(group.ranked) > 1 else "-"
        if has_comparison:
            leading_cells["compared with"] = group.reference.variant if group.reference and group.speedups else "-"
        cells = dict.fromkeys(column_names, "not run")
        cells |= {format_name(row): _format_cell(group, row, quantity) for row in group.rows}
        cells |= {format_name(row): BoldText(cells[format_name(row)]) for row in _select_best_rows(group, quantity)}
        lines.append(_join_cells(leading_cells, cells))
    return pd.DataFrame(lines, dtype=object)


def describe_pivot(groups: Sequence[ResultGroup], quantity: Quantity) -> str:
    """Return the caption of `make_text_pivots(groups, quantity)`. It explains only what the table contains."""
    sentences = [quantity.description]
    if any(len(group.ranked) > 1 for group in groups):
        sentences.append(f"The {'fastest' if quantity.is_speed else 'smallest'} in each line is in bold.")
    if references := [group.reference for group in groups if group.reference and group.speedups]:
        baseline_count = sum(row.is_baseline for row in references)
        role = ", the fastest baseline" + " if one ran" * (baseline_count < len(references)) if baseline_count else ""
        sentences.append(f'Each ratio is to the implementation under "compared with"{role}.')
    return " ".join(sentences + (describe_verdicts(groups) if quantity.is_speed else []))


def describe_verdicts(groups: Sequence[ResultGroup]) -> list[str]:
    """Define "tie" and "inconclusive", each only if it occurs in `groups`."""
    speedups = [speedup for group in groups for speedup in group.speedups.values()]
    sentences = []
    if any(speedup.tie for speedup in speedups) or any(len(group.fastest) > 1 for group in groups):
        sentences.append(f"In a tie, no difference was found, and one above {100 * TIE_MARGIN:g} % is ruled out.")
    if any(speedup.inconclusive for speedup in speedups) or any(group.undecided for group in groups):
        sentences.append(f"Inconclusive means too noisy to tell which is faster: {INCONCLUSIVE_ADVICE}.")
    return sentences


def make_setting_pivots(groups: Sequence[ResultGroup]) -> list[tuple[str, str, list[pd.DataFrame]]]:
    """Tabulate what capture and other dtypes gain, for the `groups` that were also measured without them.

    Returns:
        The title, the caption and the tables of each setting that occurs.
    """
    settings = (
        ("Captured steps", "captured", False, "uncaptured", "replayed from a CUDA graph"),
        ("Other dtypes", "dtype", "float32", "float32", "in another dtype"),
    )
    pivots = []
    for title, column, default, default_name, description in settings:
        if len(table := _make_setting_pivot(groups, column, default, default_name)):
            ratio_description = f"Each ratio is to the {default_name} step of the same implementation."
            pivots.append((title, f"The time of one step {description}. {ratio_description}", [table]))
    return pivots


def _make_setting_pivot(groups: Sequence[ResultGroup], column: str, default: object, default_name: str) -> pd.DataFrame:
    """Compare each implementation in `groups` with itself in the group whose `column` has the value `default`."""
    key_columns = [name for name in (*WORKLOAD_COLUMNS, *DATA_COLUMNS, "environment") if name != column]
    keys = [repr([getattr(group.workload, name) for name in key_columns]) for group in groups]
    default_rows = {
        key: {row.variant: row for row in group.ranked}
        for key, group in zip(keys, groups, strict=True)
        if getattr(group.workload, column) == default
    }
    pairs = [
        (group, default_rows[key])
        for key, group in zip(keys, groups, strict=True)
        if getattr(group.workload, column) != default and group.ranked and default_rows.get(key)
    ]
    column_names, lines = _list_implementations([group for group, _ in pairs]), []
    for group, other_rows in pairs:
        cells = dict.fromkeys(column_names, "not run")
        for row in group.rows:
            cells[format_name(row)] = format_duration(row.seconds) if is_timed(row) else format_status(row.status)
            if row.is_ranked and row.variant in other_rows:
                speedup = estimate_speedup(row, other_rows[row.variant])
                cells[format_name(row)] += f" ({format_comparison(speedup, default_name)})"
        lines.append(_join_cells({"workload": format_title(group.workload)}, cells))
    return pd.DataFrame(lines, dtype=object)


def _list_implementations(groups: Sequence[ResultGroup]) -> list[str]:
    """List the display names in `groups` by mean speedup, fastest first, and the ablations last."""
    rows = {format_name(row): row for group in groups for row in group.rows}
    log_speedups = defaultdict(list)
    for row in (row for group in groups for row in group.ranked):
        log_speedups[format_name(row)].append(math.log(row.speedup))
    return sorted(
        rows,
        key=lambda name: (
            rows[name].limit,
            -fmean(log_speedups[name] or [-math.inf]),
            get_name_sort_key(rows[name].variant),
        ),
    )


def _format_cell(group: ResultGroup, row: Result, quantity: Quantity) -> str:
    if not is_timed(row):
        return format_status(row.status)
    return quantity.format_cell(group, row) if math.isfinite(getattr(row, quantity.column)) else "not measured"


def _select_best_rows(group: ResultGroup, quantity: Quantity) -> Sequence[Result]:
    """Select the rows to print in bold: none if there is nothing to compare, or the comparison is inconclusive."""
    if len(group.ranked) < 2:
        return ()
    if quantity.is_speed:
        return () if group.undecided else group.fastest
    lowest_peak = min((row.peak_bytes for row in group.ranked if row.peak_bytes >= 0), default=math.nan)
    return [row for row in group.ranked if row.peak_bytes == lowest_peak]


def _join_cells(leading_cells: Mapping[str, str], cells: Mapping[str, str]) -> dict[str, str]:
    """Join the cells of a line. A plug-in that has the name of another column, such as `workload`, gets a suffix."""
    return {**leading_cells, **{name + " (variant)" * (name in LEFT_COLUMNS): cell for name, cell in cells.items()}}
