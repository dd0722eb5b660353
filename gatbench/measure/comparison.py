"""`compare`: from the caller's options to rows."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from gatbench.datasets import Dataset, Unavailable, load_dataset
from gatbench.errors import InputError
from gatbench.implementations import Variants
from gatbench.measure.runner import BenchmarkRunner, open_runner
from gatbench.measure.workload import StepOptions, Workload, check_stages
from gatbench.rows import STAGES, to_frame
from gatbench.runtime.validation import check_positive
from gatbench.training.recipes import Recipe, find_recipe
from gatbench.training.sampling import check_fanouts

logger = logging.getLogger(__name__)

DEFAULT_BATCH_SIZE = 1024


def compare(
    dataset: Any,
    variants: Variants | None = None,
    stages: str | Sequence[str] | None = None,
    recipe: str | Recipe | None = None,
    score: str = "gat",
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float32",
    features: str = "dense",
    threads: int | None = None,
    out: str | Path | None = None,
    *,
    edge_features: int | None = None,
    layers: int | None = None,
    heads: int | None = None,
    width: int | None = None,
    fanout: Sequence[int] | None = None,
    batch_size: int | None = None,
    captured: bool = False,
    limits: bool = False,
    profile: str | Path | None = None,
    read_options: Mapping[str, Any] | None = None,
    on_dataset_finished: Callable[[pd.DataFrame], None] | None = None,
    **config_options: Any,
) -> pd.DataFrame:
    """Check each implementation against the float64 reference and time it. docs/measuring.md has the method.

    Progress is logged to the `gatbench` logger at level INFO.

    Args:
        dataset: A source that `load_dataset` accepts, or a list of them.
        variants: Names, `file.py:function` strings or callables; a dict also gives their names in the rows. None
            selects the four variants and the three baselines.
        stages: Any of "attention", "inference", "train", "attention_forward" and "layer". None selects the first
            three, or "train" with `fanout`.
        recipe: The model and its optimizer. None selects each data set's own recipe.
        score: "gat", "const", "gatv2", "mlp" or "dot".
        device: "cpu", "cuda" or "cuda:N".
        dtype: float32, float64, float16 or bfloat16.
        features: Storage format of the input features: "dense" or "sparse".
        threads: CPU thread count. None uses torch's count, less the cores that other programs keep busy.
        out: File to which each row is appended when it is finished. A repeated call resumes from it.
        edge_features: Number of features of each edge, which every layer reads: the data set's own, or random ones if
            it has none. None uses those that `edge_columns` or `load_dataset` read, if any. 0 uses none.
        layers: Replaces the recipe's number of layers.
        heads: Replaces the number of heads in the hidden layers.
        width: Replaces the width of a hidden head.
        fanout: Neighbours sampled in each layer, -1 for all. Selects a sampled step.
        batch_size: Seed nodes of a sampled step; 1024 by default.
        captured: Whether to add the training step replayed from a CUDA graph.
        limits: Whether to add the ablations `no_attention` and `neighbour_sum`.
        profile: Directory for traces and memory timelines. Implies `limits`.
        read_options: Keywords for `load_dataset`.
        on_dataset_finished: Called with the rows of each data set as soon as they are complete.
        config_options: `budget`, `precision`, `processes`, `timeout`, `memory_limit` and `jobs`, as in
            `MeasurementConfig`.

    Returns:
        One row for each data set, stage and implementation, in that order. An implementation that fails has a row
        with its `status` and `reason`.

    Raises:
        InputError: An argument is invalid, a plug-in cannot be found, or `out` does not hold rows.
        InsufficientMemoryError: A data set would not fit in memory.
        Unavailable: A data set cannot be downloaded.
    """
    fanouts = () if fanout is None else check_fanouts(fanout)
    stages = check_stages(stages or (["train"] if fanouts else STAGES))
    options = StepOptions(
        score=score,
        edge_features=edge_features,
        dtype=str(dtype).removeprefix("torch."),
        features=features,
        fanouts=fanouts,
        batch_size=DEFAULT_BATCH_SIZE if fanouts and batch_size is None else batch_size,
    )
    for name, size in {"layers": layers, "heads": heads, "width": width}.items():
        check_positive(name, size)
    _check_option_combination(stages, options, layers, captured, str(device))
    requested_recipe = find_recipe(recipe) if isinstance(recipe, str) else recipe
    sources = dataset if isinstance(dataset, list | tuple) else [dataset]
    with open_runner(variants, limits, device, threads, out, profile, **config_options) as runner:
        workloads_by_dataset: list[list[Workload]] = []
        for data in load_distinct_datasets(sources, edge_features, **(read_options or {})):
            base_recipe = requested_recipe or find_recipe(data.recipe)
            depth = len(fanouts) if fanouts and len(fanouts) != len(base_recipe.heads) else layers
            workloads = plan_workloads(runner, data, base_recipe.resize_model(depth, heads, width), stages, options)
            workloads_by_dataset.append([*workloads, workloads[0].to_captured()] if captured else workloads)
        runner.compile_ahead([workload for workloads in workloads_by_dataset for workload in workloads])
        frames = []
        for workloads in workloads_by_dataset:
            frames.append(runner.measure_workloads(workloads))
            if on_dataset_finished is not None:
                on_dataset_finished(frames[-1])
    return pd.concat(frames, ignore_index=True) if frames else to_frame([])


def plan_workloads(
    runner: BenchmarkRunner,
    dataset: Dataset,
    recipe: Recipe,
    stages: Sequence[str],
    options: StepOptions,
    **metadata: Any,
) -> list[Workload]:
    """Call `runner.plan_workloads` on `dataset` with `options.edge_features` features on each edge."""
    dataset = dataset.with_edge_features(options.edge_features)
    options = replace(options, edge_features=dataset.edge_feature_count)
    return runner.plan_workloads(
        dataset, recipe, stages, options, random_edge_features=dataset.random_edge_features, **metadata
    )


def load_distinct_datasets(
    sources: Iterable[Any], edge_features: int | None = None, **read_options: Any
) -> Iterator[Dataset]:
    """Yield `load_dataset(source, **read_options)` for each source, without repeats, and log its description.

    Each data set has `edge_features` features on each edge, as from `Dataset.with_edge_features`.

    Raises:
        InputError: Two different data sets have the same name, or one has another number of edge features.
    """
    read_options = {"read_edge_features": bool(edge_features), **read_options}
    fingerprints: dict[str, str] = {}
    for source in sources:
        dataset = load_dataset(source, **read_options).with_edge_features(edge_features)
        if dataset.name not in fingerprints:
            fingerprints[dataset.name] = dataset.fingerprint
            logger.info(dataset.describe())
            yield dataset
        elif fingerprints[dataset.name] != dataset.fingerprint:
            raise InputError(f"Two data sets are called {dataset.name!r}, so their rows would mix. Rename one.")


def load_default_dataset(name: str) -> Dataset:
    """Load data set `name`, or its synthetic counterpart if it cannot be downloaded.

    Use it only for a command's default data sets. One that the user named must never be replaced.
    """
    try:
        return load_dataset(name)
    except Unavailable as error:
        synthetic_name = f"{name.removeprefix('ogbn-')}-like"
        logger.warning(f"{error}\nComparing the generated {synthetic_name} instead, under its own name.")
        return load_dataset(synthetic_name)


def check_capture_device(captured: bool, device: str) -> None:
    """Raise InputError if `captured` is set and `device` is not a CUDA device."""
    if captured and not device.startswith("cuda"):
        raise InputError(f"captured needs a CUDA device, got device={device!r}.")


def _check_option_combination(
    stages: list[str], options: StepOptions, layers: int | None, captured: bool, device: str
) -> None:
    """Raise InputError if the options of a sampled or captured step conflict with the others."""
    fanouts = options.fanouts
    if options.batch_size is not None and not fanouts:
        raise InputError(f"batch_size={options.batch_size} applies only to a sampled step. Also pass fanout.")
    if fanouts and set(stages) - {"train", "inference"}:
        raise InputError(f"With fanout, stages must be train or inference, got {', '.join(stages)}.")
    if fanouts and layers not in (None, len(fanouts)):
        raise InputError(f"fanout must have one entry for each layer, got {len(fanouts)} entries and layers={layers}.")
    check_capture_device(captured, device)
    if captured and fanouts:
        raise InputError(f"captured needs fixed shapes, so it cannot be combined with fanout={list(fanouts)}.")
