"""Tables of strings for one result group, shared by the terminal, Markdown and HTML output."""

import math
from collections.abc import Callable, Sequence

import pandas as pd

from gatbench.report.formatting import format_bytes, format_duration, format_factor, format_rate
from gatbench.report.ranking import ResultGroup
from gatbench.report.titles import Result, format_name, format_title
from gatbench.rows.intervals import TIE_MARGIN, Interval

LEFT_COLUMNS = ("rank", "name", "operator")
TIE_DEFINITION = f"the 95 % interval of the time ratio contains 1 and lies within ±{100 * TIE_MARGIN:g} %"
INCONCLUSIVE_ADVICE = "raise --budget or --processes"
_RANK_LEGENDS = {
    "=": f"= marks a tie between the lines with that rank: {TIE_DEFINITION}.",
    "?": f"? marks an inconclusive order: the interval contains 1 and is too wide for a tie; {INCONCLUSIVE_ADVICE}.",
}

type ColumnFormatters = dict[str, Callable[[Result], str]]


def format_heading(group: ResultGroup) -> str:
    """Return the title of `group` with the size of its graph."""
    row = group.workload
    sizes = f": {row.nodes:,.0f} nodes, {row.edges:,.0f} edges" if row.nodes >= 0 and row.edges >= 0 else ""
    return format_title(row) + sizes + ", random features" * row.random_features


def format_verdict(speedup: Interval, other_name: str = "") -> str:
    """Name the verdict on a `speedup` that is not significant: "tie with dgl", or without `other_name` "tie"."""
    verdict, preposition = ("tie", "with") if speedup.tie else ("inconclusive", "vs")
    return f"{verdict} {preposition} {other_name}" if other_name else verdict


def format_comparison(speedup: Interval, other_name: str = "") -> str:
    """Format `speedup` in words: "4.00x faster", "1.50x slower", "0.99x, tie with dgl", or "tie" without a name."""
    if not speedup.significant:
        return f"{format_factor(speedup.value)}x, " * bool(other_name) + format_verdict(speedup, other_name)
    return (
        f"{format_factor(speedup.value)}x faster"
        if speedup.value > 1
        else f"{format_factor(1 / speedup.value)}x slower"
    )


def format_interval(speedup: Interval) -> str:
    """Format `speedup` with its interval: "4.00x (3.88-4.12)"."""
    return f"{format_factor(speedup.value)}x ({format_factor(speedup.low)}-{format_factor(speedup.high)})"


def format_speedup(group: ResultGroup, row: Result) -> str:
    """Format the speedup of the timed `row` over the reference of `group`, after its verdict if it has one."""
    if (speedup := group.speedups.get(row.variant)) is None:
        return "1x" if group.reference else ""
    return f"{format_verdict(speedup)}: " * (not speedup.significant) + format_interval(speedup)


def format_precision(row: Result) -> str:
    """Format the relative half-width of the time interval of `row`, such as "3%". It is empty if there is none."""
    return f"{row.seconds_high / row.seconds - 1:.0%}" if math.isfinite(row.seconds_high) else ""


def describe_rank_marks(groups: Sequence[ResultGroup]) -> list[str]:
    """Return a sentence that explains each mark that occurs in the ranks of `groups`."""
    marks = {mark for group in groups for rank in group.ranks.values() for mark in rank}
    return [legend for mark, legend in _RANK_LEGENDS.items() if mark in marks]


def make_ranking_table(group: ResultGroup) -> pd.DataFrame:
    """Tabulate the timed rows of `group`, fastest first. The columns are in order of importance."""
    columns: ColumnFormatters = {
        "rank": lambda row: group.ranks.get(row.variant, ""),
        "name": format_name,
        "time": lambda row: format_duration(row.seconds),
        "±": format_precision,
    }
    if group.reference and group.speedups:
        columns[f"speed vs {group.reference.variant}"] = lambda row: format_speedup(group, row)
    columns["memory"] = lambda row: format_bytes(row.peak_bytes)
    if group.workload.fanout:
        columns |= {
            "seeds/s": lambda row: format_rate(row.seeds_per_second),
            "sample": lambda row: format_duration(row.sampling_seconds),
            "prepare": lambda row: format_duration(row.prepare_seconds),
            "compute": lambda row: format_duration(row.compute_seconds),
        }
    else:
        columns |= {
            "edges/s": lambda row: format_rate(row.edges_per_second),
            "prepare": lambda row: format_duration(row.prepare_seconds),
        }
    columns |= {
        "1st call": lambda row: format_duration(row.first_call_seconds),
        "error": lambda row: f"{row.error:.0e}" if row.error >= 0 else "",
    }
    return _make_table(group, columns)


def make_memory_table(group: ResultGroup) -> pd.DataFrame:
    """Tabulate the memory figures of `group` other than the peak. The table has no rows if none was measured."""
    columns: ColumnFormatters = {
        "name": format_name,
        "allocated": lambda row: format_bytes(row.allocated_bytes),
        "saved for backward": lambda row: format_bytes(row.saved_bytes),
        "reserved": lambda row: format_bytes(row.reserved_bytes),
        "NVML": lambda row: format_bytes(row.nvml_bytes),
        "bandwidth": lambda row: f"{format_bytes(row.bytes_per_second)}/s" if row.bytes_per_second > 0 else "",
        "vs copy": lambda row: (
            f"{row.bytes_per_second / row.copy_bytes_per_second:.0%}"
            if row.bytes_per_second > 0 and row.copy_bytes_per_second > 0
            else ""
        ),
    }
    table = _make_table(group, columns)
    return table if len(table.columns) > 1 else table.iloc[:0]


def make_operator_table(group: ResultGroup, max_operators: int | None = None) -> pd.DataFrame:
    """Tabulate the slowest operators of each profiled row of `group`, at most `max_operators` for each."""
    cells = [
        (format_name(row) if index == 0 else "", format_duration(seconds), name)
        for row in (*group.ranked, *group.ablations)
        for index, (name, seconds) in enumerate(row.operators[:max_operators])
    ]
    return pd.DataFrame(cells, columns=["name", "time", "operator"])


def _make_table(group: ResultGroup, columns: ColumnFormatters) -> pd.DataFrame:
    """Format each timed row with `columns`, and omit the columns that are empty in every row."""
    rows = (*group.ranked, *group.ablations)
    cells = {name: [format_cell(row) for row in rows] for name, format_cell in columns.items()}
    return pd.DataFrame({name: column for name, column in cells.items() if any(column)})
