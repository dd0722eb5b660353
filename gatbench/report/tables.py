"""Writes the directory of `gatbench tables`: CSV and Markdown tables, charts, and the rows that they are made from."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from gatbench.report import accuracy, pivots, sweeps
from gatbench.report.bar_chart import render_summary_chart
from gatbench.report.csv_tables import render_numeric_pivots
from gatbench.report.definitions import define_implementations, define_workload_terms
from gatbench.report.environments import describe_environments, is_cuda
from gatbench.report.formatting import escape_markdown, format_count, render_table
from gatbench.report.notes import describe_omitted_groups, describe_random_features, describe_table_notes
from gatbench.report.output import write_derived_files
from gatbench.report.ranking import (
    ResultGroup,
    deduplicate_rows,
    make_groups,
    rank_rows,
    select_headline_groups,
    select_last_groups,
)
from gatbench.report.summary import make_overview, make_recommendations
from gatbench.rows import Row, Run, to_csv, to_runs_frame
from gatbench.rows.storage import merge_into_file

logger = logging.getLogger(__name__)

MAX_MARKDOWN_WORKLOADS = 300  # GitHub does not render a Markdown file of more than a few hundred kilobytes.
_MAX_PLOTTED_SWEEPS = 12
_RATIO_NOTE = (
    "Ratios are taken between interleaved rounds, so they can differ slightly from the quotient of two times. "
    "[ratio{suffix}.md](ratio{suffix}.md) has their 95 % intervals."
)
_CPU_NOTE = "All these figures were measured on the CPU. GPU results, if any, are in the files that end in `-cuda`."


def write_tables(
    frame: pd.DataFrame,
    output_directory: str | Path,
    runs: pd.DataFrame | None = None,
    *,
    is_deduplicated: bool = False,
) -> list[Path]:
    """Write the tables and charts of timing rows and training runs. The names of a GPU's files end in `-cuda`.

    Tables and charts are replaced, and show only `frame` and `runs`. Measurements are never removed: `rows.csv` and
    `runs.csv` keep the rows that they already hold.

    Args:
        frame: Timing rows, oldest first.
        output_directory: The directory, which is created if necessary.
        runs: Training runs, oldest first.
        is_deduplicated: Whether `frame` is a result of `load_results`, which saves a pass over the rows.

    Returns:
        The paths written.

    Raises:
        InputError: An existing `rows.csv` or `runs.csv` holds other data, or a file with a table's name holds
            measurements.
    """
    measurements: dict[Path, tuple[type, pd.DataFrame]] = {}
    contents: dict[str, str] = {}
    for suffix, device_rows in _split_by_device_type(frame if is_deduplicated else deduplicate_rows(frame)):
        measurements[Path(output_directory, f"rows{suffix}.csv")] = Row, device_rows
        contents |= _render_timing_files(device_rows, suffix)
    for suffix, device_runs in _split_by_device_type(
        accuracy.deduplicate_runs(to_runs_frame([] if runs is None else runs))
    ):
        measurements[Path(output_directory, f"runs{suffix}.csv")] = Run, device_runs
        contents |= _render_accuracy_files(device_runs, suffix)

    # The measurements are saved first: after `gatbench gpu`, they may exist nowhere else.
    for path, (row_type, rows) in measurements.items():
        if kept_count := merge_into_file(path, row_type, rows):
            logger.info("%s also keeps %s that the tables do not show.", path, format_count(kept_count, "earlier row"))
    derived_files = {Path(output_directory, name): content for name, content in contents.items()}
    write_derived_files(derived_files)
    return [*measurements, *derived_files]


def _split_by_device_type(frame: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the file name suffix and the rows, for the CPU and for CUDA, if there are any."""
    is_gpu_row = is_cuda(frame)
    for suffix, is_selected in (("", ~is_gpu_row), ("-cuda", is_gpu_row)):
        if is_selected.any():
            yield suffix, frame[is_selected].reset_index(drop=True)


def _render_timing_files(frame: pd.DataFrame, suffix: str) -> dict[str, str]:
    """Return the content of each timing table and chart, by file name."""
    rows = rank_rows(frame)
    contents = {f"{name}{suffix}.csv": text for name, text in render_numeric_pivots(rows)}
    shown_rows = select_last_groups(rows, MAX_MARKDOWN_WORKLOADS)
    groups = make_groups(shown_rows)
    omission = describe_omitted_groups(rows, groups)
    footer = [describe_random_features(groups), *(f"Measured on {line}." for line in describe_environments(shown_rows))]
    footer = [*_render_terms(groups), *map(escape_markdown, footer)]

    notes = _render_list(describe_table_notes(groups))
    for name, quantity in pivots.QUANTITIES.items():
        table = _render_pivots(pivots.make_text_pivots(groups, quantity))
        caption = pivots.describe_pivot(groups, quantity)
        has_ratio_note = name in ("time", "throughput") and any(group.speedups for group in groups)
        blocks = [caption, omission, table, notes, _RATIO_NOTE.format(suffix=suffix) * has_ratio_note]
        contents[f"{name}{suffix}.md"] = _render_page(quantity.title, *blocks, *footer)

    summary = [escape_markdown(make_overview(rows)), omission, _render_list(make_recommendations(groups))]
    if any(group.ranked for group in select_headline_groups(groups)):
        contents[f"chart{suffix}.svg"] = render_summary_chart(groups)
        summary.insert(0, f"![Time and memory of each implementation](chart{suffix}.svg)")
    summary.append(notes and f"Notes:\n\n{notes}")
    for title, caption, tables in pivots.make_setting_pivots(groups):
        summary += [f"## {title}", caption, _render_pivots(tables)]
    if all_sweeps := sweeps.find_sweeps(groups):
        summary.append("## Sweeps")
        if find_spec("matplotlib"):  # a GPU machine with only torch and pandas still gets its tables
            from gatbench.report import figures

            curves = list(map(sweeps.get_curves, all_sweeps[-_MAX_PLOTTED_SWEEPS:]))
            contents[f"sweep{suffix}.svg"] = figures.to_svg(figures.plot_curves(curves))
            summary.append(f"![Sweep](sweep{suffix}.svg)")
        summary.append(_render_list([sentence for sweep in all_sweeps for sentence in sweeps.describe_sweep(sweep)]))
    contents[f"summary{suffix}.md"] = _render_page("Summary", *summary, *footer, "" if suffix else _CPU_NOTE)
    return contents


def _render_pivots(tables: list[pd.DataFrame]) -> str:
    return "\n\n".join(render_table(table, pivots.LEFT_COLUMNS, "pipe") for table in tables)


def _render_terms(groups: list[ResultGroup]) -> list[str]:
    """Return the blocks that define the implementations and the workload terms in `groups`."""
    definitions = define_implementations(groups) | define_workload_terms(groups)
    return [
        "## What was measured",
        "\n".join(f"- {escape_markdown(f'{term} – {text}')}" for term, text in definitions.items()),
    ]


def _render_accuracy_files(runs: pd.DataFrame, suffix: str) -> dict[str, str]:
    """Return the content of each accuracy table, by file name."""
    table = render_table(accuracy.make_accuracy_table(runs), accuracy.LEFT_COLUMNS, "pipe")
    footer = [f"Trained on {escape_markdown(line)}." for line in describe_environments(runs)]
    return {
        f"accuracy{suffix}.csv": to_csv(accuracy.summarise_accuracy(runs).round(5)),
        f"accuracy{suffix}.md": _render_page("Accuracy", accuracy.CAPTION, table, *footer),
    }


def _render_list(lines: list[str]) -> str:
    return "\n".join(f"- {escape_markdown(line)}" for line in lines)


def _render_page(heading: str, *blocks: str) -> str:
    return "\n\n".join([f"# {heading}", *filter(None, blocks)]) + "\n"
