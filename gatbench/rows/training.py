"""The schema of training results: one flat row for each run, which is one experiment with one seed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from gatbench.rows.frames import build_frame
from gatbench.rows.storage import FORMAT_VERSION, append_to_file, read_frame


@dataclass(frozen=True, kw_only=True)
class Run:
    """One training result. Metrics are fractions. A number that does not apply is None, and such text is empty.

    docs/rows.md describes each field.
    """

    format_version: int = FORMAT_VERSION

    # The experiment.
    dataset: str
    recipe: str = ""
    score: str = "gat"
    variant: str
    device: str = "cpu"
    features: str = "dense"
    fanout: str = ""  # such as "10,10"
    batch_size: int | None = None  # seed nodes or graphs in a step, over all processes
    processes: int = 1
    max_epochs: int | None = None  # an upper limit set by the user
    fingerprint: str = ""
    seed: int = 0

    # The metrics, with the weights of `best_epoch`.
    metric: str = "accuracy"  # or "micro_f1"
    validation: float
    test: float
    test_labelled: float | None = None  # micro-F1 without the test nodes that have no label at all, if there are any
    epochs: int
    best_epoch: int | None = None

    # Time.
    seconds: float  # all epochs, with their validation and any compilation; not loading, saving or testing
    sampling_seconds: float | None = None  # the three phases of sampled steps; sampling includes feature gathering
    prepare_seconds: float | None = None
    compute_seconds: float | None = None
    seeds_per_second: float | None = None  # over all three phases

    # The environment.
    hardware: str = ""
    threads: int | None = None
    gpu: str = ""
    versions: str = ""


# Runs that are equal in these columns differ only in their seed, and are averaged.
EXPERIMENT_COLUMNS = (
    *("dataset", "recipe", "score", "variant", "device", "features"),
    *("fanout", "batch_size", "processes", "max_epochs", "fingerprint", "metric"),
)


def to_runs_frame(runs: Iterable[Run | Mapping[str, Any]] | pd.DataFrame) -> pd.DataFrame:
    """Convert `runs` to a frame with every column of `Run`. A missing number is NaN."""
    return build_frame(Run, runs)


def read_runs(path: str | Path) -> pd.DataFrame:
    """Read the training runs that this release or an earlier one wrote.

    Args:
        path: A file in JSON Lines, JSON array or CSV format.

    Returns:
        A frame with every column of `Run`, in file order.

    Raises:
        InputError: The file does not exist, is damaged, holds other data or has a newer format version.
    """
    return read_frame(path, Run)


def append_run(path: str | Path, run: Run) -> None:
    """Append `run` to the file `path`, or create it. Raises InputError if the file holds anything but training runs."""
    append_to_file(path, run)


def summarise_runs(runs: pd.DataFrame, key_columns: Sequence[str] = EXPERIMENT_COLUMNS) -> pd.DataFrame:
    """Average the runs of each experiment over their seeds. Of several runs with one seed, only the last counts.

    Args:
        runs: A frame with the columns of `Run`.
        key_columns: The columns that identify an experiment.

    Returns:
        One row for each experiment: the key columns, the count `runs`, the means of `validation`, `test`,
        `test_labelled`, `epochs` and `seconds`, and the standard deviation `test_std`.
    """
    latest_runs = runs.drop_duplicates([*key_columns, "seed"], keep="last")
    experiments = latest_runs.groupby(list(key_columns), dropna=False, sort=False)
    means = {name: (name, "mean") for name in ("validation", "test", "test_labelled", "epochs", "seconds")}
    return experiments.agg(runs=("seed", "size"), **means, test_std=("test", "std")).reset_index()
