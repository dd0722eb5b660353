"""Accuracy tables of training runs, with the published results."""

from typing import Any

import pandas as pd

from gatbench.report.environments import label_environments
from gatbench.report.formatting import format_duration, format_number
from gatbench.report.grouping import get_name_sort_key
from gatbench.rows import EXPERIMENT_COLUMNS, summarise_runs

PUBLICATION = "Veličković et al., Graph Attention Networks, ICLR 2018"
# By (data set, score): the mean and standard deviation of the test accuracy, or for PPI of the micro-F1.
PUBLISHED_RESULTS = {
    ("cora", "gat"): (0.830, 0.007),
    ("citeseer", "gat"): (0.725, 0.007),
    ("pubmed", "gat"): (0.790, 0.003),
    ("ppi", "gat"): (0.973, 0.002),
    ("ppi", "const"): (0.934, 0.006),
}
LEFT_COLUMNS = ("data set", "score", "variant", "setting", "environment")
CAPTION = f"Mean ± standard deviation over seeds, and the mean time of one run. Published: {PUBLICATION}."
_KEY_COLUMNS = (*EXPERIMENT_COLUMNS, "hardware", "gpu", "versions")


def deduplicate_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Keep the last of the `runs` for each experiment, machine, set of library versions and seed, and sort them."""
    key_columns = [*_KEY_COLUMNS, "seed"]
    return runs.drop_duplicates(key_columns, keep="last").sort_values(key_columns)


def summarise_accuracy(runs: pd.DataFrame) -> pd.DataFrame:
    """Average training runs over their seeds, separately for each machine and set of library versions.

    Args:
        runs: Training runs, oldest first.

    Returns:
        The columns of `summarise_runs`, and `published` and `published_std`, which are NaN if no result was published
        for the data set and score.
    """
    table = summarise_runs(runs, _KEY_COLUMNS)
    published = [_get_published_result(row) for row in table.itertuples()]
    table[["published", "published_std"]] = pd.DataFrame(published, index=table.index, dtype=float)
    sort_keys = table.assign(variant=table["variant"].map(get_name_sort_key))
    return table.loc[sort_keys.sort_values(list(_KEY_COLUMNS)).index].reset_index(drop=True)


def make_accuracy_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Format `summarise_accuracy(runs)` as strings, and omit the columns that are empty in every row."""
    summary = summarise_accuracy(runs)
    lines = [
        {
            "data set": row.dataset,
            "score": row.score,
            "variant": row.variant,
            "setting": _format_setting(row),
            "environment": environment,
            "runs": str(row.runs),
            "test": _format_metric(row.metric, row.test, row.test_std),
            "test, labelled nodes": _format_metric(row.metric, row.test_labelled),
            "published": _format_published_result(row),
            "validation": _format_metric(row.metric, row.validation),
            "epochs": f"{row.epochs:,.0f}",
            "time": format_duration(row.seconds),
        }
        for row, environment in zip(summary.itertuples(), label_environments(summary), strict=True)
    ]
    table = pd.DataFrame(lines)
    return table.loc[:, table.any()].replace("", "-")


def _get_recipe_dataset(row: Any) -> str:
    """Return the name of the data set for which the recipe of `row` was published."""
    return row.recipe.removesuffix("-paper")


def _get_published_result(row: Any) -> tuple[float | None, float | None]:
    """Look up the result for the recipe's data set or a copy such as ppi-rebuilt, but not for a generated graph."""
    dataset = _get_recipe_dataset(row)
    is_same_data = row.dataset.split("-")[0] == dataset and not row.dataset.endswith("-like")
    return PUBLISHED_RESULTS.get((dataset, row.score), (None, None)) if is_same_data else (None, None)


def _format_published_result(row: Any) -> str:
    if pd.isna(row.published):
        return "none"
    dataset = _get_recipe_dataset(row)
    return _format_metric(row.metric, row.published, row.published_std) + f" (on {dataset})" * (row.dataset != dataset)


def _format_setting(row: Any) -> str:
    """List the training options of `row` that differ from their defaults."""
    parts = [f"recipe {row.recipe}"] * (row.recipe not in row.dataset) + [row.device] * (row.device != "cpu")
    if row.fanout:
        parts.append(f"fanout {row.fanout}, batch {format_number(row.batch_size)}")
    if row.processes > 1:
        parts.append(f"{row.processes:.0f} processes")
    if row.max_epochs > 0:
        parts.append(f"at most {row.max_epochs:.0f} epochs")
    return ", ".join(parts)


def _format_metric(metric: str, mean: float, deviation: float = float("nan")) -> str:
    """Format an accuracy as "83.0 ± 0.7 %" and a micro-F1 as "F1 0.973 ± 0.002". NaN values are omitted."""
    if pd.isna(mean):
        return ""
    scale, digits, template = (100, 1, "{} %") if metric == "accuracy" else (1, 3, "F1 {}")
    return template.format(" ± ".join(f"{scale * value:.{digits}f}" for value in (mean, deviation) if pd.notna(value)))
