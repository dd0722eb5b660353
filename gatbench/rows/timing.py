"""The schema of timing results: one flat row for each case, which is one implementation on one workload."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd

from gatbench.rows.frames import build_frame
from gatbench.rows.storage import FORMAT_VERSION, append_to_file, read_frame

STATUSES = ("ok", "wrong", "unsupported", "out_of_memory", "timeout", "crashed")
STAGES = ("attention", "inference", "train")
BASELINE_NAMES = ("dgl", "pyg", "pyg_compiled")
MODEL_RECIPE = "model"  # the `recipe` of rows that measure a user's model, whose name is in `dataset`

# Rows that are equal in these columns measured the same workload, and are ranked against each other.
WORKLOAD_COLUMNS = (
    *("dataset", "recipe", "score", "stage", "device", "dtype", "features", "edge_features"),
    *("captured", "fanout", "batch_size", "sweep_axis", "sweep_value"),
)
CASE_COLUMNS = (*WORKLOAD_COLUMNS, "variant")


@dataclass(frozen=True, kw_only=True)
class Row:
    """One timing result. A number that was not measured is None, and text that does not apply is empty.

    docs/rows.md describes each field.
    """

    format_version: int = FORMAT_VERSION

    # The case.
    dataset: str
    recipe: str = ""
    score: str = "gat"
    variant: str
    baseline: str = ""  # the baseline that `variant` is another name for, such as "pyg" in another interpreter
    stage: str
    device: str = "cpu"
    dtype: str = "float32"
    features: str = "dense"
    edge_features: int = 0  # the number of features of each edge that the model reads
    limit: bool = False  # an ablation, such as the step without attention; never ranked
    captured: bool = False  # replayed from a CUDA graph
    fanout: str = ""  # of a sampled step, such as "10,10"
    batch_size: int | None = None  # seed nodes in a sampled step
    sweep_axis: str = ""  # nodes, degree, skew, heads or width
    sweep_value: float | None = None
    sweep_base: str = ""  # the fixed parameters, which distinguish two sweeps along one axis

    status: str = "ok"
    reason: str = ""
    error: float | None = None  # relative, against the float64 reference, with dropout off

    # The data.
    nodes: int | None = None
    edges: int | None = None  # self-loops included
    random_features: bool = False
    random_edge_features: bool = False
    fingerprint: str = ""

    # Time. `estimate_interval(samples)` gives the first three.
    seconds: float | None = None
    seconds_low: float | None = None
    seconds_high: float | None = None
    edges_per_second: float | None = None
    prepare_seconds: float | None = None
    first_call_seconds: float | None = None
    sampling_seconds: float | None = None  # a sampled step's `seconds` is preparation plus compute, without sampling
    compute_seconds: float | None = None
    seeds_per_second: float | None = None
    samples: tuple[tuple[float, ...], ...] = ()  # seconds per step: a tuple for each process, a value for each round
    sample_count: int | None = None
    note: str = ""  # such as why there are few samples
    run: str = ""  # shared by rows whose rounds were interleaved, so that their samples pair up by position

    # Memory.
    peak_bytes: int | None = None
    allocated_bytes: int | None = None  # all tensors that one step allocates
    saved_bytes: int | None = None  # tensors saved for backward
    reserved_bytes: int | None = None  # the CUDA allocator's peak reservation
    nvml_bytes: int | None = None  # the process's device memory, DGL's own allocations included
    bytes_per_second: float | None = None  # achieved bandwidth
    copy_bytes_per_second: float | None = None  # the bandwidth of a tensor copy on the same device
    operators: tuple[tuple[str, float], ...] = ()  # a profile's slowest operators: (name, seconds per step)

    # The environment.
    hardware: str = ""  # the CPU, its cores and the memory
    threads: int | None = None
    gpu: str = ""
    driver: str = ""
    tf32: bool = False
    autocast: str = ""
    versions: str = ""  # such as "gatbench 0.1.0, torch 2.13.0, dgl 1.1.3"
    commit: str = ""
    setup: str = ""  # a hash of the code and the sampling options, which decides whether a run may reuse the row


COLUMNS = tuple(field.name for field in fields(Row))


def to_frame(rows: Iterable[Row | Mapping[str, Any]] | pd.DataFrame) -> pd.DataFrame:
    """Convert `rows` to a frame with every column of `Row`. A missing number is NaN."""
    return build_frame(Row, rows)


def read_rows(path: str | Path) -> pd.DataFrame:
    """Read the timing rows that this release or an earlier one wrote.

    Args:
        path: A file in JSON Lines, JSON array or CSV format.

    Returns:
        A frame with every column of `Row`, in file order. Columns added since the file was written take their defaults.

    Raises:
        InputError: The file does not exist, is damaged, holds other data or has a newer format version.
    """
    return read_frame(path, Row)


def append_row(path: str | Path, row: Row) -> None:
    """Append `row` to the file `path`, or create it. Raises InputError if the file holds anything but timing rows."""
    append_to_file(path, row)
