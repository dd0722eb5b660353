"""Pivot tables for programs, in base units: a line for each workload and a column for each implementation."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from gatbench.report.formatting import format_status
from gatbench.report.grouping import encode_columns, get_name_sort_key, number_groups
from gatbench.report.pivots import QUANTITIES
from gatbench.report.ranking import is_timed
from gatbench.rows import WORKLOAD_COLUMNS, Interval
from gatbench.rows.csv_format import format_column, join_columns

_TRAILING_COLUMNS = (
    *("hardware", "threads", "gpu", "versions", "commit", "environment"),
    *("version_differences", "baselines", "random_features", "random_edge_features"),
)
_SIGNIFICANT_DIGITS = 5


def render_numeric_pivots(rows: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """Yield the name and the CSV text of each of `QUANTITIES`, for the result `rows` of `rank_rows`."""
    workloads = rows.loc[
        ~rows["group"].duplicated(), rows.columns.intersection([*WORKLOAD_COLUMNS, *_TRAILING_COLUMNS])
    ]
    workloads = workloads.reset_index(drop=True)
    is_labelled = (rows["baseline"] != "") & (rows["baseline"] != rows["variant"])
    labels = rows["variant"][is_labelled] + "=" + rows["baseline"][is_labelled]
    workloads["baselines"] = _join_by_group(labels, rows["group"], "")
    # A column that is empty in every line, such as the fanout of full-batch steps, is omitted.
    leading_columns, trailing_columns = (
        {name: format_column(workloads[name]) for name in names if any(map(_is_set, workloads[name].unique()))}
        for names in (WORKLOAD_COLUMNS, _TRAILING_COLUMNS)
    )
    speedups = Interval(rows["speedup"], rows["speedup_low"], rows["speedup_high"])
    reference_column = {
        "against": format_column(_join_by_group(rows["variant"][rows["is_reference"]], rows["group"], "nothing"))
    }
    verdict_columns = {
        name: format_column(_join_by_group(rows["variant"][rows["is_ranked"] & has_verdict], rows["group"], "none"))
        for name, has_verdict in (("tied", speedups.tie), ("inconclusive", speedups.inconclusive))
    }

    column_names, column_indices = _index_implementations(rows)
    is_timed_row = is_timed(rows)
    statuses = rows["status"].map({status: format_status(status) for status in rows["status"].unique()})
    missing_cells = format_column(statuses.mask(is_timed_row, "not measured"))
    for name, quantity in QUANTITIES.items():
        values = rows[quantity.column].where(is_timed_row).to_numpy(float)
        values = _round_significant_digits(values) if quantity.is_speed else values
        cells = np.full((len(column_names), len(workloads)), "not run", dtype=object)
        cells[column_indices, rows["group"]] = [
            cell or missing for cell, missing in zip(format_column(pd.Series(values)), missing_cells, strict=True)
        ]
        leading = leading_columns | (reference_column if name == "ratio" else {})
        trailing = (verdict_columns if name == "ratio" else {}) | trailing_columns
        # A plug-in that has the name of another column, such as `stage`, gets a suffix.
        value_columns = {
            column_name + " (variant)" * (column_name in leading | trailing): column.tolist()
            for column_name, column in zip(column_names, cells, strict=True)
        }
        yield name, join_columns(leading | value_columns | trailing)


def _index_implementations(rows: pd.DataFrame) -> tuple[list[str], np.ndarray]:
    """Return the sorted column names of the implementations, and the index into them of each row."""
    numbers = number_groups(encode_columns(rows, ["limit", "variant"]))
    implementations = list(rows.loc[~numbers.duplicated(), ["limit", "variant"]].itertuples(index=False))
    ordered = sorted(implementations, key=lambda row: (row.limit, get_name_sort_key(row.variant)))
    indices = np.array([ordered.index(row) for row in implementations])
    return [row.variant + " (ablation)" * row.limit for row in ordered], indices[numbers]


def _join_by_group(names: pd.Series, groups: pd.Series, default: str) -> pd.Series:
    """Join the `names` of some rows for each of `groups`, which are those of all rows. Without any, use `default`."""
    texts = [""] * (groups.max() + 1)
    for group, name in zip(groups[names.index].tolist(), names.tolist(), strict=True):
        texts[group] += f", {name}" if texts[group] else name
    return pd.Series([text or default for text in texts], dtype=str)


def _round_significant_digits(values: np.ndarray) -> np.ndarray:
    rounded_values = values.copy()
    exponents = np.floor(np.log10(values, out=np.zeros_like(values), where=np.isfinite(values) & (values > 0)))
    for exponent in np.unique(exponents):
        has_exponent = exponents == exponent
        rounded_values[has_exponent] = values[has_exponent].round(_SIGNIFICANT_DIGITS - 1 - int(exponent))
    return rounded_values


def _is_set(value: object) -> bool:
    return bool(value) and not pd.isna(value)
