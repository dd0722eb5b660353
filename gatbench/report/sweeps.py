"""Sweeps, which vary one parameter of a generated graph or layer: the fastest implementations, crossovers and plot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import combinations, groupby, pairwise
from pathlib import Path
from statistics import median

import pandas as pd

from gatbench.errors import InputError
from gatbench.report.formatting import format_number, format_status, join_names
from gatbench.report.grouping import get_name_sort_key
from gatbench.report.ranking import ResultGroup, estimate_speedup, group_results
from gatbench.report.summary import describe_fastest
from gatbench.report.titles import Result, format_sweep_setting
from gatbench.rows import Interval

type Sweep = list[ResultGroup]  # sorted by `sweep_value`


def find_sweeps(groups: Sequence[ResultGroup]) -> list[Sweep]:
    """Collect the `groups` that are sweep points into one sweep for each axis, setting and environment."""
    sweeps: dict[tuple[str, str], Sweep] = {}
    for group in groups:
        if (row := group.workload).sweep_axis:
            sweeps.setdefault((row.sweep_axis, format_sweep_setting(row)), []).append(group)
    return list(sweeps.values())


def get_curves(sweep: Sweep) -> list[list[Result]]:
    """Return the rows of each implementation in `sweep`, failed rows included."""
    rows = [row for group in sweep for row in group.rows]
    names = sorted({row.variant for row in rows}, key=get_name_sort_key)
    return [[row for row in rows if row.variant == name] for name in names]


def describe_sweep(sweep: Sweep) -> list[str]:
    """Describe `sweep` in sentences: the fastest implementation in each range, each crossover, and the failures."""
    names = sorted({row.variant for group in sweep for row in group.rows if not row.limit}, key=get_name_sort_key)
    sentences = [_describe_fastest_ranges(sweep)]
    sentences += [sentence for pair in combinations(names, 2) for sentence in _describe_pair_crossovers(sweep, *pair)]
    for name in names:
        failures = [row for group in sweep for row in group.failed if row.variant == name]
        for status in dict.fromkeys(row.status for row in failures):
            values = [format_number(row.sweep_value) for row in failures if row.status == status]
            sentences.append(f"{name}: {format_status(status)} at {failures[0].sweep_axis} {join_names(values)}.")
    return sentences


def describe_crossovers(frame: pd.DataFrame) -> list[str]:
    """Return the sentences of `describe_sweep` for every sweep in the timing rows `frame`."""
    return [sentence for sweep in find_sweeps(group_results(frame)) for sentence in describe_sweep(sweep)]


def describe_baseline_speedups(frame: pd.DataFrame) -> list[str]:
    """Summarise the speedups over the fastest baseline across all workloads.

    Args:
        frame: Timing rows.

    Returns:
        One sentence for each variant or plug-in that was timed together with a baseline.
    """
    groups = group_results(frame)
    speedups_by_name: dict[str, list[Interval]] = {}
    for group in groups:
        if group.reference and group.reference.is_baseline:
            for row in group.ranked:
                if not row.is_baseline:
                    speedups_by_name.setdefault(row.variant, []).append(group.speedups[row.variant])
    return [
        f"{name} against the fastest baseline, in {len(speedups)} of {len(groups)} workloads: "
        f"median {median(speedup.value for speedup in speedups):.2f}x, "
        f"lowest {min(speedup.value for speedup in speedups):.2f}x; "
        f"faster in {sum(speedup.low > 1 for speedup in speedups)}, "
        f"tied in {sum(speedup.tie for speedup in speedups)}, "
        f"slower in {sum(speedup.high < 1 for speedup in speedups)}, "
        f"inconclusive in {sum(speedup.inconclusive for speedup in speedups)}."
        for name, speedups in speedups_by_name.items()
    ]


def plot_sweep(frame: pd.DataFrame, path: str | Path) -> None:
    """Plot time and memory against the axis of each sweep.

    Args:
        frame: Timing rows.
        path: The file to write, with the suffix .svg, .png or .pdf.

    Raises:
        InputError: `frame` holds no sweep, the suffix is unknown, or `path` holds measurements.
    """
    from gatbench.report import figures  # imports Matplotlib

    if not (sweeps := find_sweeps(group_results(frame))):
        raise InputError("The rows hold no sweep: sweep_axis is empty in all of them. `gatbench sweep` measures one.")
    figures.save_figure(figures.plot_curves([get_curves(sweep) for sweep in sweeps]), path)


def _describe_fastest_ranges(sweep: Sweep) -> str:
    ranges = []
    for fastest, groups in groupby(sweep, describe_fastest):
        first, *others = (format_number(group.workload.sweep_value) for group in groups)
        ranges.append(f"{fastest} from {first} to {others[-1]}" if others else f"{fastest} at {first}")
    row = sweep[0].workload
    return f"Fastest by {row.sweep_axis} ({format_sweep_setting(row)}): {'; '.join(ranges)}."


def _describe_pair_crossovers(sweep: Sweep, name: str, other_name: str) -> list[str]:
    """Interpolate a crossover between each two consecutive significant ratios that lie on opposite sides of 1."""
    significant_points = []
    for group in sweep:
        rows = {row.variant: row for row in group.ranked}
        if (
            name in rows
            and other_name in rows
            and (speedup := estimate_speedup(rows[name], rows[other_name])).significant
        ):
            significant_points.append((group.workload.sweep_value, math.log(speedup.value)))
    sentences = []
    for (start, start_log_ratio), (end, end_log_ratio) in pairwise(significant_points):
        if start_log_ratio * end_log_ratio < 0:
            fraction = start_log_ratio / (start_log_ratio - end_log_ratio)
            crossover = start * (end / start) ** fraction if start > 0 else start + fraction * (end - start)
            faster, slower = (name, other_name) if start_log_ratio > 0 else (other_name, name)
            sentences.append(
                f"{faster} is faster than {slower} up to {sweep[0].workload.sweep_axis} {format_number(start)} and "
                f"slower from {format_number(end)}: they cross near {format_number(float(f'{crossover:.2g}'))}."
            )
    return sentences
