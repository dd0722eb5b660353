"""Figures. They are drawn without pyplot, so they need no display, and equal rows give equal bytes."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from gatbench.errors import InputError
from gatbench.report.bar_chart import find_axis_limit, get_colour, truncate_name
from gatbench.report.formatting import format_bytes, format_duration, format_number, strip_control_characters
from gatbench.report.output import write_derived_files
from gatbench.report.ranking import ResultGroup, is_timed
from gatbench.report.titles import Result, format_name, format_sweep_setting

MIB = 2**20
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "grid.color": "#e6e6e6",
    "svg.fonttype": "none",
    "svg.hashsalt": "gatbench",
    "text.parse_math": False,  # a name may contain $
}


def _use_style() -> Any:
    """Return a context manager or decorator that applies `_STYLE` to Matplotlib's defaults, not the user's settings."""
    return matplotlib.style.context(["default", _STYLE])


def to_svg(figure: Figure) -> str:
    """Convert `figure` to SVG text without a timestamp."""
    return _encode_figure(figure, "svg").decode()


def save_figure(figure: Figure, path: str | Path) -> None:
    """Save `figure` to `path`. Raises InputError unless it ends in .svg, .png or .pdf, or if it holds measurements."""
    image_format = Path(path).suffix.lower().removeprefix(".")
    if image_format not in ("svg", "png", "pdf"):
        raise InputError(f"A figure's path must end in .svg, .png or .pdf, got {path}.")
    write_derived_files({Path(path): _encode_figure(figure, image_format)})


@_use_style()
def plot_time_against_memory(group: ResultGroup) -> Figure:
    """Plot each timed row of `group` as a point with the interval of its time. One row must have a peak memory.

    An outlier in time or memory is listed under the axes instead, so that it does not compress the other points.
    """
    figure = Figure(figsize=(4.6, 3.2))
    axes = figure.subplots()
    rows = [row for row in (*group.ranked, *group.ablations) if row.peak_bytes >= 0]
    assert group.reference is not None
    max_seconds, max_bytes = (
        find_axis_limit([getattr(row, name) for row in rows], getattr(group.reference, name))
        for name in ("seconds", "peak_bytes")
    )
    outliers = [
        f"{truncate_name(row.variant)}: {format_duration(row.seconds)}, {format_bytes(row.peak_bytes)}"
        for row in rows
        if row.seconds > max_seconds or row.peak_bytes > max_bytes
    ]
    if 0 < len(outliers) < len(rows):
        figure.supxlabel("\n".join(f"Beyond the axes, {text}" for text in outliers), fontsize=8, color="#666666")
        rows = [row for row in rows if row.seconds <= max_seconds and row.peak_bytes <= max_bytes]
    points = [
        axes.errorbar(
            row.seconds,
            row.peak_bytes / MIB,
            xerr=[[max(0, row.seconds - row.seconds_low)], [max(0, row.seconds_high - row.seconds)]],
            fmt="x" if row.limit else "s" if row.is_baseline else "o",
            color=get_colour(row.variant),
            capsize=2,
            clip_on=False,
        )[0]
        for row in rows
    ]
    axes.set(xscale="log", xlabel="time per step", ylabel="peak memory (MiB)")
    axes.set_ylim(0, 1.08 * max(row.peak_bytes / MIB for row in rows) or 1)
    axes.set_xlim(axes.get_xlim()[0] / 1.2, axes.get_xlim()[1] * 1.2)
    _set_log_ticks(axes.xaxis, _format_time_tick)
    axes.grid(True)
    names = [truncate_name(format_name(row)) for row in rows]
    figure.legend(points, names, loc="outside upper center", ncols=4 if max(map(len, names)) < 13 else 2, frameon=False)
    return figure


@_use_style()
def plot_curves(sweeps: Sequence[Sequence[Sequence[Result]]], stacked: bool = False) -> Figure:
    """Plot time and memory against the axis of each sweep.

    Args:
        sweeps: For each sweep, the rows of each implementation, sorted by `sweep_value`.
        stacked: Whether memory is plotted below time, for a narrow screen, instead of beside it.

    Returns:
        A figure with one subfigure for each sweep. A failed row leaves a gap in its curve.
    """
    figure = Figure(figsize=(4.6, 6 * len(sweeps)) if stacked else (9, 3.8 * len(sweeps)))
    for curves, panel in zip(sweeps, figure.subfigures(len(sweeps), squeeze=False).flat, strict=True):
        time_axes, memory_axes = panel.subplots(*((2, 1) if stacked else (1, 2)))
        lines = [_plot_curve(rows, time_axes, memory_axes) for rows in curves]
        values, first_row = sorted({row.sweep_value for rows in curves for row in rows}), curves[0][0]
        for axes, label, format_tick in (
            (time_axes, "time per step", _format_time_tick),
            (memory_axes, "peak memory (MiB)", format_number),
        ):
            axes.set(xlabel=strip_control_characters(first_row.sweep_axis), ylabel=label)
            axes.set_xscale("log" if values[0] > 0 and values[-1] >= 8 * values[0] else "linear")
            ticks = values[:: math.ceil(len(values) / 6)]
            axes.set_xticks(ticks, [format_number(value) for value in ticks])
            axes.set_xticks([], minor=True)
            axes.grid(True)
            if axes.dataLim.y1 > 0:
                axes.set_yscale("log")
                _set_log_ticks(axes.yaxis, format_tick)
        time_axes.set_title(
            strip_control_characters(format_sweep_setting(first_row)).replace("; ", "\n"), loc="left", fontsize=8
        )
        names = [truncate_name(format_name(rows[0])) for rows in curves]
        panel.legend(lines, names, loc="outside upper center", ncols=3 if stacked else 7, frameon=False)
    return figure


def _plot_curve(rows: Sequence[Result], time_axes: Axes, memory_axes: Axes) -> Any:
    """Plot one implementation along a sweep, and return its line for the legend."""
    values = [row.sweep_value for row in rows]
    seconds, low, high, peaks = (
        [getattr(row, name) if is_timed(row) else math.nan for row in rows]
        for name in ("seconds", "seconds_low", "seconds_high", "peak_bytes")
    )
    style: dict[str, Any] = {"color": get_colour(rows[0].variant), "marker": "o", "markersize": 3.5}
    style["linestyle"] = ":" if rows[0].limit else "--" if rows[0].is_baseline else "-"
    time_axes.fill_between(values, low, high, color=style["color"], alpha=0.15, linewidth=0)
    memory_axes.plot(values, [peak / MIB if peak > 0 else math.nan for peak in peaks], **style)
    return time_axes.plot(values, seconds, **style)[0]


def _encode_figure(figure: Figure, image_format: str) -> bytes:
    buffer = io.BytesIO()
    metadata = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}
    with _use_style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # SVG text is drawn with the viewer's fonts
        figure.savefig(buffer, format=image_format, dpi=150, metadata=metadata.get(image_format))
    return buffer.getvalue()


def _set_log_ticks(axis: Axis, format_tick: Callable[[float], str]) -> None:
    """Put ticks at round numbers, with more of them in each decade the smaller the axis range is."""
    low, high = axis.get_view_interval()
    steps = (1,) if high / low > 300 else (1, 3) if high / low > 30 else (1, 2, 5) if high / low > 4 else range(1, 10)
    axis.set_major_locator(LogLocator(subs=tuple(steps)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_tick(value)))
    axis.set_minor_formatter(NullFormatter())


def _format_time_tick(seconds: float) -> str:
    return f"{format_number(seconds)} s" if seconds >= 1 else f"{format_number(seconds * 1e3)} ms"
