"""The text output of `gatbench train`."""

import pandas as pd

from gatbench.report import formatting
from gatbench.rows import summarise_runs, to_csv, to_json

_COLUMN_FORMATS = {
    "seed": "{}",
    **dict.fromkeys(("validation", "test", "test_labelled"), "{:.4f}"),
    **dict.fromkeys(("epochs", "best_epoch"), "{}"),
    **dict.fromkeys(("seconds", "sampling_seconds", "prepare_seconds", "compute_seconds"), "{:.2f}"),
    "seeds_per_second": "{:,.0f}",
}


def render_runs(runs: pd.DataFrame, output_format: str = "table") -> str:
    """Format the result of one `train` call.

    Args:
        runs: One row for each seed.
        output_format: "json" or "csv" for all columns; "table" or "md" for the main columns and the mean test metric.
    Returns:
        The text, with a final newline.
    """
    if output_format in ("json", "csv"):
        return to_json(runs) if output_format == "json" else to_csv(runs)
    columns = runs[list(_COLUMN_FORMATS)].dropna(axis=1)
    cells = columns.apply(lambda column: column.map(_COLUMN_FORMATS[column.name].format))
    table = formatting.render_table(cells, (), "pipe" if output_format == "md" else "plain")
    summary = summarise_runs(runs).iloc[0]
    deviation = f" ± {summary.test_std:.4f} over {summary.runs} seeds" if summary.runs > 1 else ""
    metric_name = summary.metric.replace("_f", "-F")
    title = f"{summary.dataset}: recipe {summary.recipe}, score {summary.score}, {summary.variant} on {summary.device}"
    title = formatting.escape_markdown(title) if output_format == "md" else formatting.strip_control_characters(title)
    return f"{title}\n\n{table}\n\nTest {metric_name} {summary.test:.4f}{deviation}\n"
