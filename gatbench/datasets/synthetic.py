"""Seeded random graphs with community structure, so that their labels can be learned."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gatbench.datasets.builder import SPLIT_NAMES, RawDataset, build_dataset, make_random_split
from gatbench.datasets.dataset import Dataset
from gatbench.datasets.edges import pack_edges, sort_unique, unpack_edges
from gatbench.datasets.size_checks import check_load_size
from gatbench.errors import InputError
from gatbench.graph import Graph
from gatbench.runtime.validation import check_choice

SHAPES = ("power-law", "uniform", "star")
DEFAULT_SKEW = 0.7
HOMOPHILY = 0.8  # the fraction of edges that are redirected to stay inside a community
NOTES = ("generated: its accuracy does not predict accuracy on real data",)
PPI_SIZES = (
    *(1767, 1377, 2263, 2339, 1578, 1021, 1823, 2488, 591, 3312, 2401, 1878, 1819, 3480, 2794, 2326, 2650, 2815),
    *(3163, 3021, 3230, 3284, 3224, 2300),
)


@dataclass(frozen=True)
class DegreeSpec:
    """A degree distribution with mean `degree`: the node of rank r, from 0, has weight (r + offset) ** -skew."""

    degree: float
    skew: float
    offset: float = 1.0  # a larger offset lowers the maximum degree
    star: bool = False  # the first node is adjacent to every other


def generate(
    nodes: int,
    degree: float,
    shape: str = "power-law",
    skew: float | None = None,
    graphs: int = 1,
    features: int = 128,
    classes: int = 40,
    seed: int = 0,
) -> Dataset:
    """Generate a batch of symmetric random graphs without self-loops or duplicate edges.

    Args:
        nodes: Number of nodes in each graph.
        degree: Mean in-degree, from 0 to `nodes - 1`. A star's is at least 2 * (nodes - 1) / nodes.
        shape: "power-law", "uniform", or "star", a uniform graph with one node adjacent to all others.
        skew: For "power-law", the r-th largest degree is proportional to r ** -skew. From 0 to 10; None is 0.7.
        graphs: Number of graphs.
        features: Number of features per node.
        classes: Number of classes, one for each community.
        seed: The random seed.
    Returns:
        The data set, split by graph if there are at least 3 graphs, and otherwise by node.
    Raises:
        InputError: An argument is out of range.
        InsufficientMemoryError: The data set would not fit in memory.
    """
    check_choice("shape", shape, SHAPES)
    for parameter, count in {"nodes": nodes, "graphs": graphs, "features": features, "classes": classes}.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise InputError(f"{parameter} must be an integer of at least 1, got {count!r}.")
    if not 0 <= degree <= nodes - 1:
        raise InputError(f"With {nodes:,} nodes, degree must be from 0 to {nodes - 1:,}, got {degree}.")
    if skew is not None and (shape != "power-law" or not 0 <= skew <= 10):
        raise InputError(f"skew must be in [0, 10] and needs shape='power-law', got skew={skew} and shape={shape!r}.")
    name = f"{shape}-n{nodes}-d{degree:g}" + (f"-skew{skew:g}" if skew is not None else "")
    name += f"-x{graphs}" * (graphs > 1) + f"-seed{seed}" * (seed != 0)
    check_load_size(name, nodes * graphs, round(nodes * graphs * degree), (nodes * graphs + classes) * features)
    if skew is None:
        skew = DEFAULT_SKEW if shape == "power-law" else 0.0
    degree_spec = DegreeSpec(degree, skew, star=shape == "star")
    return build_dataset(_generate_clustered(name, (nodes,) * graphs, degree_spec, features, classes, seed))


def _generate_cora_like(name: str) -> RawDataset:
    """Generate a graph with Cora's sizes, split and row-normalised bag-of-words features."""
    rng = np.random.default_rng(0)
    nodes, vocabulary_size, classes, word_count = 2708, 1433, 7, 18
    graph, labels = _generate_batch(rng, (nodes,), DegreeSpec(10_556 / nodes, 0.62, 0.6), classes)
    word_indices = rng.integers(vocabulary_size, size=(nodes, word_count))
    word_indices[:, :4] = (
        rng.integers(50, size=(nodes, 4)) * classes + labels[:, None]
    )  # words that are specific to the class
    features = np.zeros((nodes, vocabulary_size), np.float32)
    np.put_along_axis(features, word_indices, 1, axis=1)
    features /= features.sum(axis=1, keepdims=True)
    split = {"train": np.arange(140), "validation": np.arange(140, 640), "test": np.arange(nodes - 1000, nodes)}
    return RawDataset(name, graph, features, labels, split, recipe="cora", class_count=classes, notes=NOTES)


def _generate_ppi_like(name: str) -> RawDataset:
    """Generate 24 graphs with PPI's sizes and 121 binary labels per node."""
    rng = np.random.default_rng(0)
    community_count = 12
    graph, community_indices = _generate_batch(rng, PPI_SIZES, DegreeSpec(27.9, 0.95, 6.0), community_count)
    labels = (rng.random((community_count, 121)) < 0.3)[community_indices]
    split = _split_graphs(PPI_SIZES, holdout_count=2)
    return RawDataset(
        name,
        graph,
        _sample_features(rng, community_indices, community_count, 50),
        labels,
        split,
        recipe="ppi",
        notes=NOTES,
    )


SYNTHETIC_LOADERS: dict[str, Callable[[str], RawDataset]] = {
    "cora-like": _generate_cora_like,
    "ppi-like": _generate_ppi_like,
    "arxiv-like": lambda name: _generate_clustered(
        name, (169_343,), DegreeSpec(2_315_598 / 169_343, 0.89, 1.8), 128, 40
    ),
    "small-graphs": lambda name: _generate_clustered(name, (32,) * 512, DegreeSpec(6, 0.3), 32, 4),
}


def _generate_clustered(
    name: str, sizes: tuple[int, ...], degree_spec: DegreeSpec, features: int, classes: int, seed: int = 0
) -> RawDataset:
    """Generate graphs whose labels are their community indices."""
    rng = np.random.default_rng(seed)
    graph, labels = _generate_batch(rng, sizes, degree_spec, classes)
    holdout_count = (len(sizes) + 2) // 5
    split = _split_graphs(sizes, holdout_count) if holdout_count else make_random_split(np.arange(sum(sizes)))
    return RawDataset(
        name, graph, _sample_features(rng, labels, classes, features), labels, split, class_count=classes, notes=NOTES
    )


def _split_graphs(sizes: tuple[int, ...], holdout_count: int) -> dict[str, np.ndarray]:
    """Assign the last `holdout_count` graphs to test, as many before them to validation, and the rest to train."""
    offsets = [sum(sizes[: -2 * holdout_count]), sum(sizes[:-holdout_count])]
    return dict(zip(SPLIT_NAMES, np.split(np.arange(sum(sizes)), offsets), strict=True))


def _sample_features(
    rng: np.random.Generator, community_indices: np.ndarray, community_count: int, width: int
) -> np.ndarray:
    """Sample Gaussian features around each community's centre. The clusters overlap, so neighbours add information."""
    centres = rng.standard_normal((community_count, width), np.float32) * np.float32(2 / width**0.5)
    features = rng.standard_normal((len(community_indices), width), np.float32)
    for start in range(0, len(community_indices), 4096):  # in chunks, to avoid a second matrix
        features[start : start + 4096] += centres[community_indices[start : start + 4096]]
    return features


def _generate_batch(
    rng: np.random.Generator, sizes: tuple[int, ...], degree_spec: DegreeSpec, community_count: int
) -> tuple[Graph, np.ndarray]:
    """Return the batch and each node's community. Ids are shuffled, as adjacent hubs would inflate cache locality."""
    keys, community_indices, start = [], np.empty(sum(sizes), np.int64), 0
    for size in sizes:
        ids = start + rng.permutation(size)
        community_indices[ids] = np.arange(size) % community_count
        src, dst = (ids[ranks] for ranks in unpack_edges(_sample_pairs(rng, size, degree_spec, community_count)))
        keys += [pack_edges(src, dst), pack_edges(dst, src)]
        start += size
    return Graph(*unpack_edges(np.sort(np.concatenate(keys))), start, sizes=sizes), community_indices


def _sample_pairs(rng: np.random.Generator, nodes: int, degree_spec: DegreeSpec, community_count: int) -> np.ndarray:
    """Sample unique packed pairs of ranks, the smaller first. A node's community is its rank % community_count."""
    max_pair_count, pair_count = nodes * (nodes - 1) // 2, round(nodes * degree_spec.degree / 2)
    pairs = np.arange(1, nodes if degree_spec.star else 1, dtype=np.int64)
    attempt = 0
    while (missing_count := pair_count - len(pairs)) > 0:
        # A hub or a community can exhaust its pairs, so later attempts sample uniformly.
        is_weighted = attempt < 3
        sample_count = (
            missing_count if is_weighted else missing_count * max_pair_count // (max_pair_count - len(pairs)) + 16
        )
        weights = (np.arange(nodes) + degree_spec.offset) ** (-degree_spec.skew * is_weighted)
        endpoints = np.repeat(np.arange(nodes), rng.multinomial(2 * sample_count, weights / weights.sum()))
        rng.shuffle(endpoints)
        if attempt == 0 and sample_count >= nodes:
            endpoints[:nodes] = np.arange(nodes)  # as in real graphs, almost no node is isolated
        lower, upper = (
            np.minimum(endpoints[:sample_count], endpoints[sample_count:]),
            np.maximum(endpoints[:sample_count], endpoints[sample_count:]),
        )
        if is_weighted:
            upper += (lower % community_count - upper % community_count) * (rng.random(sample_count) < HOMOPHILY)
        is_valid = (lower < upper) & (upper < nodes)
        new_pairs = sort_unique(pack_edges(lower[is_valid], upper[is_valid]))
        if len(pairs):
            new_pairs = new_pairs[pairs[np.searchsorted(pairs, new_pairs).clip(max=len(pairs) - 1)] != new_pairs]
        if len(new_pairs) > missing_count:
            new_pairs = rng.choice(new_pairs, missing_count, replace=False)
        pairs = np.sort(np.concatenate([pairs, new_pairs]))
        attempt += 1
    return pairs
