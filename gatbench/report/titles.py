"""Display names of implementations and workloads."""

from __future__ import annotations

from typing import Any

from gatbench.report.formatting import format_count, format_number
from gatbench.rows import MODEL_RECIPE

type Result = Any  # a named tuple with the fields of `Row`, and the label `environment`


def is_model(row: Result) -> bool:
    """Return whether `row` measured a user's model, and not one of gatbench's recipes."""
    return row.recipe == MODEL_RECIPE


def format_name(row: Result) -> str:
    """Return the name of the implementation in `row`, with a suffix for an ablation or a labelled baseline."""
    if row.limit:
        return f"{row.variant} (ablation)"
    is_labelled = row.baseline not in ("", row.variant) and not is_model(row)
    return f"{row.variant} ({row.baseline})" if is_labelled else row.variant


def format_setting(row: Result) -> str:
    """List the stage, the device and each other workload parameter of `row` that differs from its default."""
    parts = [row.stage, row.device]
    parts += [f"{row.score} score"] * (row.score != "gat" and not is_model(row)) + [row.dtype] * (
        row.dtype != "float32"
    )
    parts += [f"{row.features} features"] * (row.features != "dense")
    if row.edge_features:
        parts.append(format_count(row.edge_features, "random " * row.random_edge_features + "edge feature"))
    parts += ["captured"] * row.captured
    if row.fanout:
        parts.append(f"fanout {row.fanout}, batch {format_number(row.batch_size)}")
    return ", ".join(parts)


def format_subject(row: Result) -> str:
    """Name the data set, sweep point or user's model that `row` measured."""
    if row.sweep_axis:
        return f"{row.dataset}, {row.sweep_axis} {format_number(row.sweep_value)}"
    return f"model {row.dataset}" if is_model(row) else row.dataset


def format_conditions(row: Result) -> str:
    """Join the setting of `row`, its recipe unless that is the data set's own, and its environment label."""
    recipe = f", recipe {row.recipe}" if row.recipe not in row.dataset and not is_model(row) else ""
    return format_setting(row) + recipe + (f"; {row.environment}" if row.environment else "")


def format_title(row: Result) -> str:
    """Name the workload of `row` and its environment label, if any: "cora (train, cpu; torch 2.4.0)"."""
    return f"{format_subject(row)} ({format_conditions(row)})"


def format_sweep_setting(row: Result) -> str:
    """Join the setting, the fixed parameters and the environment label of the sweep point `row`."""
    return "; ".join(filter(None, [format_setting(row), row.sweep_base, row.environment]))
