"""Result rows: their schemas, storage and confidence intervals. This package loads without torch."""

from gatbench.rows.csv_format import to_csv
from gatbench.rows.frames import to_records
from gatbench.rows.intervals import Interval, estimate_interval, estimate_ratio
from gatbench.rows.storage import to_json, write_rows
from gatbench.rows.timing import (
    BASELINE_NAMES,
    CASE_COLUMNS,
    COLUMNS,
    MODEL_RECIPE,
    STAGES,
    STATUSES,
    WORKLOAD_COLUMNS,
    Row,
    append_row,
    read_rows,
    to_frame,
)
from gatbench.rows.training import EXPERIMENT_COLUMNS, Run, append_run, read_runs, summarise_runs, to_runs_frame

__all__ = [
    "BASELINE_NAMES",
    "CASE_COLUMNS",
    "COLUMNS",
    "EXPERIMENT_COLUMNS",
    "MODEL_RECIPE",
    "STAGES",
    "STATUSES",
    "WORKLOAD_COLUMNS",
    "Interval",
    "Row",
    "Run",
    "append_row",
    "append_run",
    "estimate_interval",
    "estimate_ratio",
    "read_rows",
    "read_runs",
    "summarise_runs",
    "to_csv",
    "to_frame",
    "to_json",
    "to_records",
    "to_runs_frame",
    "write_rows",
]
