"""The HTML report: one page that needs no other file, no script and no network."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from gatbench.errors import InputError
from gatbench.report import accuracy, notes, pivots, sweeps, text_tables
from gatbench.report.bar_chart import OUTLIER_FACTOR, render_bar_chart
from gatbench.report.definitions import define_implementations, define_workload_terms
from gatbench.report.environments import describe_environments, is_cuda
from gatbench.report.formatting import BoldText, format_count, format_number, join_names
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
from gatbench.report.titles import format_subject, format_title
from gatbench.rows import to_runs_frame
from gatbench.rows.intervals import MIN_RATIO_HALF_WIDTH

MAX_WORKLOADS = 200  # for each type of device
_MAX_CHARTS = 12
_MAX_RECOMMENDATIONS = 4  # for each type of device; the others are in a collapsed list


def write_report(frame: pd.DataFrame, path: str | Path, runs: pd.DataFrame | None = None) -> None:
    """Write the HTML report.

    Args:
        frame: Timing rows, oldest first.
        path: The file to write, with the suffix .html or .htm.
        runs: Training runs, oldest first.

    Raises:
        InputError: `path` has another suffix, or holds measurements.
    """
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report's path (--out) must end in .html or .htm, got {path}.")
    write_derived_files({Path(path): render_html(frame, runs)})


def render_html(frame: pd.DataFrame, runs: pd.DataFrame | None = None) -> str:
    """Render the page for the timing rows `frame` and the training runs `runs`."""
    # Imported here, so that a GPU machine without Jinja and Matplotlib can load this package.
    from jinja2 import Environment, PackageLoader, StrictUndefined

    frame, runs = deduplicate_rows(frame), to_runs_frame([] if runs is None else runs)
    sections = [
        _make_device_section("GPU" if is_gpu else "CPU", rank_rows(rows.reset_index(drop=True)))
        for is_gpu, rows in frame.groupby(is_cuda(frame))
    ]
    groups = [group for section in sections for group in section["groups"]]
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.tests["bold"] = lambda cell: isinstance(cell, BoldText)
    implementations = define_implementations(groups)
    return environment.get_template("page.html").render(
        name=", ".join(list(dict.fromkeys(group.workload.dataset for group in select_headline_groups(groups)))[:3]),
        scope=_describe_scope(sections, len(implementations)),
        sections=sections,
        implementations=implementations,
        workload_terms=define_workload_terms(groups),
        datasets=_make_dataset_table(groups),
        environments=[line for section in sections for line in section["environments"]],
        failures=[
            f"On the {section['device']}, {line}"
            for section in sections
            for line in notes.describe_failures(section["groups"])
        ],
        accuracy=accuracy.make_accuracy_table(runs) if len(runs) else None,
        accuracy_caption=accuracy.CAPTION,
        training_environments=describe_environments(runs),
        left_columns=(*text_tables.LEFT_COLUMNS, *pivots.LEFT_COLUMNS, *accuracy.LEFT_COLUMNS, "data", "node features"),
        max_recommendations=_MAX_RECOMMENDATIONS,
        outlier_factor=OUTLIER_FACTOR,
        min_half_width=f"{100 * MIN_RATIO_HALF_WIDTH:g}",
        tie_definition=text_tables.TIE_DEFINITION,
    )


def _make_device_section(device_name: str, ranked_rows: pd.DataFrame) -> dict[str, Any]:
    """Return the template's values for the `ranked_rows` of one type of device."""
    from gatbench.report import figures  # imports Matplotlib

    shown_rows = select_last_groups(ranked_rows, MAX_WORKLOADS)
    groups = make_groups(shown_rows)
    unswept_groups = [group for group in groups if not group.workload.sweep_axis]
    # The default dtype without capture comes first, so that it is never the one that is collapsed or omitted.
    headline_groups = sorted(
        select_headline_groups(groups), key=lambda group: (group.workload.dtype != "float32", group.workload.captured)
    )
    charted_groups = [group for group in headline_groups if group.ranked][:_MAX_CHARTS]
    scatter_plots = {
        group.workload.group: _to_data_url(figures.to_svg(figures.plot_time_against_memory(group)))
        for group in charted_groups
        if sum(row.peak_bytes >= 0 for row in group.ranked) > 1
    }
    sweep_blocks = [
        {
            "wide": _to_data_url(figures.to_svg(figures.plot_curves([sweeps.get_curves(sweep)]))),
            "narrow": _to_data_url(figures.to_svg(figures.plot_curves([sweeps.get_curves(sweep)], stacked=True))),
            "sentences": sweeps.describe_sweep(sweep),
        }
        for sweep in sweeps.find_sweeps(groups)[-_MAX_CHARTS:]
    ]
    quantity_tables = [
        (
            quantity.title,
            pivots.describe_pivot(unswept_groups, quantity),
            pivots.make_text_pivots(unswept_groups, quantity),
        )
        for name, quantity in pivots.QUANTITIES.items()
        if name != "ratio" and unswept_groups
    ]
    return {
        "device": device_name,
        "groups": groups,
        "workload_count": ranked_rows["group"].nunique(),
        "omission": notes.describe_omitted_groups(ranked_rows, groups),
        "environments": describe_environments(shown_rows),
        "overview": make_overview(ranked_rows),
        "recommendations": make_recommendations(headline_groups) or [block["sentences"][0] for block in sweep_blocks],
        "charts": [
            (format_title(group.workload), _to_data_url(render_bar_chart([[group]]))) for group in charted_groups
        ],
        "tables": [*quantity_tables, *pivots.make_setting_pivots(unswept_groups)],
        "notes": notes.describe_table_notes(unswept_groups),
        "sweeps": sweep_blocks,
        "details": [
            {
                "heading": text_tables.format_heading(group),
                "tables": [
                    text_tables.make_ranking_table(group),
                    text_tables.make_memory_table(group),
                    text_tables.make_operator_table(group),
                ],
                "notes": notes.describe_group_notes(group),
                "scatter_plot": scatter_plots.get(group.workload.group),
            }
            for group in unswept_groups
            if group.ranked
        ],
        "rank_legend": " ".join(text_tables.describe_rank_marks(unswept_groups)),
    }


def _describe_scope(sections: Sequence[dict[str, Any]], implementation_count: int) -> str:
    """State in one sentence how much was measured, and on which types of device. It is empty without `sections`."""
    counts = [f"{format_count(item['workload_count'], 'workload')} on the {item['device']}" for item in sections]
    if not counts:
        return ""
    implementations = format_count(implementation_count, "implementation")
    return f"The time and memory of {implementations} of a graph attention network, in {join_names(counts)}."


def _make_dataset_table(groups: Sequence[ResultGroup]) -> pd.DataFrame:
    """Tabulate the size of each data set or model in `groups`, from its largest workload. Sweep points are omitted."""
    rows = [group.workload for group in groups if not group.workload.sweep_axis and group.workload.edges >= 0]
    rows.sort(key=lambda row: row.edges)
    lines = [
        {
            "data": subject,
            "nodes": format_number(row.nodes) if row.nodes >= 0 else "",
            "edges": format_number(row.edges),
            "node features": "random" if row.random_features else "its own",
        }
        for subject, row in sorted({format_subject(row): row for row in rows}.items(), key=lambda item: item[1].edges)
    ]
    return pd.DataFrame(lines)


def _to_data_url(svg: str) -> str:
    """Embed an SVG as an image, in which it cannot run a script or collide with the ids of another SVG."""
    return f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
