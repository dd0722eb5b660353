"""The Dataset type, which every reader and generator returns."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatbench.datasets.edges import pack_edges, sort_unique
from gatbench.datasets.size_checks import check_load_size
from gatbench.errors import InputError
from gatbench.graph import Graph


@dataclass(frozen=True, eq=False)
class Split:
    """The disjoint int64 node indices of the training, validation and test subsets."""

    train: Tensor
    validation: Tensor
    test: Tensor


@dataclass(frozen=True, eq=False)
class Dataset:
    """A graph with features, labels and a split, before any self-loops are added.

    A node without a label is in no subset of the split, and has zeros in `labels`.
    """

    name: str
    recipe: str  # the name of its default recipe
    graph: Graph  # PPI's 24 graphs are one batch, in the order train, validation, test
    features: Tensor  # float32 [nodes, features], dense; may be mapped from a file, so never write to it
    labels: Tensor  # int64 [nodes], or float32 [nodes, classes] with several labels per node
    classes: int
    split: Split
    fingerprint: str  # a hash of the edges, features, labels, split and real edge features
    random_features: bool = False  # generated, so valid only for measuring time and memory
    random_labels: bool = False  # generated, like `random_features`
    notes: tuple[str, ...] = ()  # how the source was read, for `describe`
    node_ids: np.ndarray | None = None  # [nodes], each node's id in the source file
    is_labelled: np.ndarray | None = None  # bool [nodes]; None if every node has a label
    # Older checkpoints and rows store this hash, which covers 64 rows of a mapped feature file above 4 MiB.
    sampled_fingerprint: str | None = None
    edge_features: Tensor | None = None  # float32 [edges, edge_features], in the order of `graph`
    random_edge_features: bool = False  # generated, like `random_features`

    @property
    def edge_feature_count(self) -> int:
        """The number of features of each edge, which is 0 without `edge_features`."""
        return 0 if self.edge_features is None else self.edge_features.shape[1]

    def with_edge_features(self, count: int | None) -> Dataset:
        """Return this data set with `count` features on each edge: its own, or seeded random ones if it has none.

        Args:
            count: None keeps the data set as it is, and 0 removes its edge features.
        Raises:
            InputError: The data set has real edge features, and `count` is not their number.
            InsufficientMemoryError: The random features would not fit in memory.
        """
        if count is None or count == self.edge_feature_count:
            return self
        if count == 0:
            return replace(self, edge_features=None, random_edge_features=False)
        if self.edge_features is not None and not self.random_edge_features:
            raise InputError(
                f"edge_features must be {self.edge_feature_count}, the number that {self.name} has, or 0, got {count}."
            )
        check_load_size(f"The random edge features of {self.name}", value_count=self.graph.num_edges * count)
        features = torch.randn(
            self.graph.num_edges, count, generator=torch.Generator().manual_seed(3), dtype=torch.float32
        )
        return replace(self, edge_features=features, random_edge_features=True)

    def find_graph_indices(self, node_ids: Any) -> list[int]:
        """Return the ascending indices of the batch's graphs that contain any of the node indices `node_ids`."""
        ends = torch.tensor(self.graph.sizes).cumsum(0)
        nodes = torch.as_tensor(node_ids, dtype=torch.int64).cpu().contiguous()
        return torch.bucketize(nodes, ends, right=True).unique().tolist()

    def select(self, graph_indices: Iterable[int]) -> Dataset:
        """Select graphs of the batch.

        Args:
            graph_indices: Distinct indices of graphs, in the order that the result has them.
        Returns:
            A data set of those graphs, with nodes renumbered from 0.
        Raises:
            InputError: `graph_indices` is empty, has a duplicate or is out of range.
        """
        indices, sizes = [int(index) for index in graph_indices], self.graph.sizes
        if not indices or len(set(indices)) < len(indices) or not all(0 <= index < len(sizes) for index in indices):
            raise InputError(
                f"graph_indices must be distinct and from 0 to {len(sizes) - 1} for {self.name}, got {indices}."
            )
        if indices == list(range(len(sizes))):
            return self
        graph_nodes = torch.arange(self.graph.num_src).split(sizes)
        nodes = torch.cat([graph_nodes[index] for index in indices])
        new_indices = torch.full((self.graph.num_src,), -1)
        new_indices[nodes] = torch.arange(len(nodes))

        def renumber_nodes(ids: Tensor) -> Tensor:
            ids = new_indices.index_select(0, ids)
            return ids[ids >= 0]

        return replace(
            self,
            graph=Graph(
                renumber_nodes(self.graph.src),
                renumber_nodes(self.graph.dst),
                len(nodes),
                sizes=[sizes[i] for i in indices],
            ),
            features=self.features[nodes],
            labels=self.labels[nodes],
            split=Split(*map(renumber_nodes, vars(self.split).values())),
            fingerprint=hash_arrays([np.array(self.fingerprint), np.array(indices)]),
            node_ids=None if self.node_ids is None else self.node_ids[nodes.numpy()],
            is_labelled=None if self.is_labelled is None else self.is_labelled[nodes.numpy()],
            sampled_fingerprint=None,
            edge_features=None if self.edge_features is None else self.edge_features[new_indices[self.graph.src] >= 0],
        )

    def describe(self) -> str:
        """Return a multi-line summary of the sizes, the degrees and how the source was read."""
        graph = self.graph
        src, dst = graph.src.numpy(), graph.dst.numpy()
        edges = sort_unique(pack_edges(src, dst))
        is_symmetric = np.array_equal(edges, sort_unique(pack_edges(dst, src)))
        degrees = np.bincount(dst, minlength=graph.num_dst)
        batch = f"{len(graph.sizes):,} graphs, " if len(graph.sizes) > 1 else ""
        classes = f"{self.classes:,} {'classes' if self.labels.ndim == 1 else 'labels per node'}"
        edge_features = f"{self.edge_feature_count:,} edge features{' (random)' * self.random_edge_features}, "
        lines = [
            f"{self.name}: {batch}{graph.num_src:,} nodes, {graph.num_edges:,} edges "
            f"({'symmetric' if is_symmetric else 'directed'}), {np.count_nonzero(src == dst):,} loops, "
            f"{graph.num_edges - len(edges):,} duplicates",
            f"in-degree: median {np.median(degrees):,g}, mean {degrees.mean():,.1f}, largest {degrees.max():,}; "
            f"{np.count_nonzero(degrees == 0):,} nodes with none",
            f"{self.features.shape[1]:,} features{' (random)' * self.random_features}, "
            f"{edge_features if self.edge_feature_count else ''}"
            f"{classes}{' (random)' * self.random_labels}; "
            + ", ".join(f"{len(nodes):,} {subset}" for subset, nodes in vars(self.split).items()),
            *self.notes,
        ]
        return "\n  ".join(lines)


def hash_arrays(arrays: Sequence[np.ndarray]) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of the shapes and bytes of `arrays`."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(str(array.shape).encode())
        hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()[:16]
