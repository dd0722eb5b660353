"""Validates a reader's output, and completes it to a Dataset."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatbench.datasets.dataset import Dataset, Split, hash_arrays
from gatbench.datasets.edges import orient_edge_features, orient_edges
from gatbench.datasets.labels import encode_labels
from gatbench.datasets.size_checks import check_load_size
from gatbench.errors import InputError
from gatbench.graph import Graph

RANDOM_FEATURE_COUNT, RANDOM_CLASS_COUNT = 128, 40  # as in ogbn-arxiv, whose recipe is the default
RANDOM_POOL_ROWS = 16_384
CHUNK_BYTES = 2**22
# These define `Dataset.sampled_fingerprint`, which stored checkpoints contain.
SAMPLED_ROW_COUNT, MAX_UNSAMPLED_BYTES = 64, 2**22
SPLIT_NAMES = ("train", "validation", "test")


@dataclass(frozen=True, eq=False)
class RawDataset:
    """The unvalidated contents of a source."""

    name: str
    graph: Graph
    features: Any = None  # [nodes, features], an array or a SciPy sparse matrix
    labels: np.ndarray | None = None  # [nodes] or [nodes, classes]; see `encode_labels`
    split: dict[str, np.ndarray] | None = None  # node indices or a mask for each of SPLIT_NAMES
    recipe: str = "arxiv"
    direction: str = "as-given"
    class_count: int | None = None  # if set, the labels are already class indices
    notes: tuple[str, ...] = ()
    node_ids: np.ndarray | None = None
    edge_features: Any = None  # [edges, edge_features] or [edges], in the order of `graph`


def build_dataset(raw: RawDataset, missing_labels: Collection[str] | None = None) -> Dataset:
    """Validate `raw`, orient its edges, and generate seeded features, labels and a split where it has none.

    Args:
        raw: A reader's output.
        missing_labels: The label values that mean "no label", as for `encode_labels`.
    Returns:
        The data set, with a fingerprint of all of its content.
    Raises:
        InputError: The graph, features, labels or split is invalid.
        InsufficientMemoryError: The data set would not fit in memory.
    """
    name, node_count, notes = raw.name, raw.graph.num_src, raw.notes
    if node_count == 0:
        raise InputError(f"{name} has no nodes.")
    if raw.graph.num_dst != node_count:
        raise InputError(
            f"{name} has {node_count:,} sources and {raw.graph.num_dst:,} destinations, but a data set has one node "
            "set. Number both in one range."
        )
    check_load_size(name, node_count, value_count=node_count * RANDOM_FEATURE_COUNT if raw.features is None else 0)
    graph = orient_edges(raw.graph.to("cpu"), raw.direction)
    edge_features = None
    if raw.edge_features is not None:
        edge_features = _validate_features(name, raw.edge_features, raw.graph.num_edges, "edge")
        edge_features, dropped_count = orient_edge_features(raw.graph.to("cpu"), edge_features, graph, raw.direction)
        if dropped_count:
            notes += (f"{dropped_count:,} repeated edges have other features than their first copy, which was kept",)
    if raw.features is None:
        features = _make_random_features(node_count)
    else:
        features = _validate_features(name, raw.features, node_count)
    if raw.labels is None:
        class_count, is_labelled = RANDOM_CLASS_COUNT, np.ones(node_count, bool)
        labels = np.random.default_rng(1).integers(class_count, size=node_count)
    else:
        labels, class_count, is_labelled = encode_labels(name, raw.labels, node_count, raw.class_count, missing_labels)
    if not is_labelled.all():
        notes += (f"{np.count_nonzero(~is_labelled):,} nodes have no label",)
    if raw.split is None:
        split = make_random_split(np.flatnonzero(is_labelled))
        notes += ("no split was given: 60, 20 and 20 % of the labelled nodes, sampled with a fixed seed",)
    else:
        split = _validate_split(name, raw.split, is_labelled)

    def compute_fingerprint(feature_rows: np.ndarray) -> str:
        topology = [graph.src.numpy(), graph.dst.numpy(), np.array(graph.sizes)]
        edge_data = [] if edge_features is None else [edge_features]
        return hash_arrays([*topology, feature_rows, labels, *split.values(), *edge_data])

    sampled_fingerprint = None
    if isinstance(features, np.memmap) and features.nbytes > MAX_UNSAMPLED_BYTES:
        sampled_rows = np.linspace(0, node_count - 1, SAMPLED_ROW_COUNT).astype(np.int64)
        sampled_fingerprint = compute_fingerprint(features[sampled_rows])
    return Dataset(
        name,
        raw.recipe,
        graph,
        _to_tensor(features),
        _to_tensor(labels),
        class_count,
        Split(*map(torch.from_numpy, split.values())),
        compute_fingerprint(np.empty(0) if raw.features is None else features),
        random_features=raw.features is None,
        random_labels=raw.labels is None,
        notes=tuple(dict.fromkeys(notes)),
        node_ids=raw.node_ids,
        is_labelled=None if is_labelled.all() else is_labelled,
        sampled_fingerprint=sampled_fingerprint,
        edge_features=None if edge_features is None else _to_tensor(edge_features),
    )


def make_random_split(nodes: np.ndarray) -> dict[str, np.ndarray]:
    """Return a seeded 60/20/20 % partition of the node indices `nodes`, sorted and keyed by SPLIT_NAMES."""
    shuffled = np.random.default_rng(2).permutation(nodes)
    holdout_count = (len(nodes) + 2) // 5
    subsets = np.split(shuffled, [len(nodes) - 2 * holdout_count, len(nodes) - holdout_count])
    return {name: np.sort(subset) for name, subset in zip(SPLIT_NAMES, subsets, strict=True)}


def is_mask(values: np.ndarray, node_count: int) -> bool:
    """Return whether `values` is a mask of `node_count` nodes (booleans, or 0 and 1) and not a list of ids."""
    return values.shape == (node_count,) and bool(
        values.dtype == bool or (node_count > 2 and np.isin(values, (0, 1)).all())
    )


def _to_tensor(array: np.ndarray) -> Tensor:
    """Return a tensor that shares the array's memory."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch warns about read-only mapped files
        return torch.from_numpy(array)


def _make_random_features(node_count: int) -> np.ndarray:
    """Sample feature rows from a pool, as generating every value would take longer than reading the graph."""
    rng = np.random.default_rng(0)
    pool = rng.standard_normal((min(node_count, RANDOM_POOL_ROWS), RANDOM_FEATURE_COUNT), np.float32)
    return pool if node_count == len(pool) else pool.take(rng.integers(len(pool), size=node_count), axis=0)


def _validate_features(name: str, features: Any, row_count: int, kind: str = "node") -> np.ndarray:
    """Return "node" or "edge" features as a finite, C-contiguous float32 matrix, without a copy if they are one."""
    subject = f"{'features' if kind == 'node' else 'edge features'} of {name}"
    if features.ndim == 1:
        features = features[:, None]
    if features.ndim != 2 or features.shape[0] != row_count or features.shape[1] == 0:
        raise InputError(
            f"The {subject} have shape {list(features.shape)}, but it has {row_count:,} {kind}s. "
            f"They must be [{row_count}, features]."
        )
    if features.dtype.kind not in "biuf":
        raise InputError(f"The {subject} must be real numbers, got {features.dtype}.")
    is_dense = isinstance(features, np.ndarray)
    if not is_dense or features.dtype != np.float32 or not features.flags.c_contiguous:
        check_load_size(f"The float32 copy of the {subject}", value_count=row_count * features.shape[1])
        with np.errstate(over="ignore"):
            features = (
                np.array(features, np.float32, order="C") if is_dense else features.astype(np.float32).toarray("C")
            )
    chunk_rows = max(
        CHUNK_BYTES // (features.shape[1] * features.itemsize), 1
    )  # a mapped file may be larger than memory
    for start in range(0, row_count, chunk_rows):
        if not (is_finite := np.isfinite(features[start : start + chunk_rows]).all(axis=1)).all():
            raise InputError(
                f"Row {start + is_finite.argmin():,} (from 0) of the {subject} has a value that is missing, "
                "infinite or too large for float32. Replace it."
            )
    return features


def _validate_split(name: str, raw_split: dict[str, np.ndarray], is_labelled: np.ndarray) -> dict[str, np.ndarray]:
    """Return the split as int64 node indices, in the order of SPLIT_NAMES. Subsets must be labelled and disjoint."""
    node_count, split = len(is_labelled), {}
    for subset in SPLIT_NAMES:
        ids, prefix = np.asarray(raw_split.get(subset, [])), f"The {subset} subset of {name}"
        if is_mask(ids, node_count):
            ids = np.flatnonzero(ids)
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise InputError(
                f"{prefix} must be node ids or a mask of {node_count:,} nodes, got {ids.dtype} {list(ids.shape)}."
            )
        split[subset] = ids = ids.astype(np.int64)
        if len(invalid_ids := ids[(ids < 0) | (ids >= node_count)]):
            raise InputError(f"{prefix} has node id {invalid_ids[0]}, out of range for {node_count:,} nodes.")
        if len(unlabelled := ids[~is_labelled[ids]]):
            raise InputError(f"{prefix} has {len(unlabelled):,} nodes with no label, such as row {unlabelled[0]}.")
    if not len(split["train"]):
        raise InputError(f"The split of {name} has no training nodes.")
    if len(duplicates := np.flatnonzero(np.bincount(np.concatenate(list(split.values()))) > 1)):
        raise InputError(f"The split of {name} lists row {duplicates[0]} twice. The subsets must be disjoint.")
    return split
