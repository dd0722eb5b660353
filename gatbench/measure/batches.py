"""The data of a timed step. It is written to a file once, and every worker memory-maps that file."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gatbench.datasets import Dataset
from gatbench.datasets.edges import EdgeLookup
from gatbench.errors import InputError
from gatbench.graph import Graph
from gatbench.training.recipes import Recipe
from gatbench.training.sampling import Sampler

SAMPLED_BATCH_COUNT = 4
WARMUP_NODE_COUNT = 48


@dataclass(frozen=True, eq=False)
class Batch:
    """The inputs of one step.

    Attributes:
        graphs: One graph for the whole model, or one block for each layer.
        x: Input features, [num_src, features].
        targets: Indices of the outputs that the loss reads, [targets]. None selects all outputs.
        labels: Labels of those outputs, [targets] or [targets, classes].
        edge_attrs: For each of `graphs`, its edge features [edges, edge_features]. Empty without edge features.
    """

    graphs: list[Graph]
    x: Tensor
    targets: Tensor | None
    labels: Tensor
    edge_attrs: tuple[Tensor, ...] = ()

    def to_device(self, device: torch.device, dtype: torch.dtype, sparse: bool) -> Batch:
        """Return a copy on `device`, with features of `dtype` that are in CSR format if `sparse`.

        It copies on the CPU too. Otherwise a step would fault in the mapped pages, and they would count as its memory.
        """
        graphs = [
            Graph(g.src, g.dst, g.num_src, g.num_dst, g.sizes if len(g.sizes) > 1 else None).to(device)
            for g in self.graphs
        ]
        x = self.x.to(device, dtype, copy=True)
        targets = None if self.targets is None else self.targets.to(device, copy=True)
        labels = self.labels.to(device, copy=True)
        edge_attrs = tuple(edge_attr.to(device, dtype, copy=True) for edge_attr in self.edge_attrs)
        return Batch(graphs, x.to_sparse_csr() if sparse else x, targets, labels, edge_attrs)

    def make_warmup_batch(self) -> Batch:
        """Return a batch with the same feature widths on a ring with chords, of `WARMUP_NODE_COUNT` nodes."""
        nodes = torch.arange(WARMUP_NODE_COUNT)
        graph = Graph(torch.cat([nodes.roll(1), nodes // 7]), nodes.repeat(2), WARMUP_NODE_COUNT)
        labels = self.labels[nodes % len(self.labels)]
        edge_attrs = tuple(edge_attr.new_ones(graph.num_edges, edge_attr.shape[1]) for edge_attr in self.edge_attrs[:1])
        return Batch([graph], self.x[nodes % len(self.x)], None if self.targets is None else nodes, labels, edge_attrs)


def save_batches(batches: list[Batch], path: Path) -> None:
    """Write `batches` to `path`, for `load_batches`."""
    torch.save(batches, path)


def load_batches(path: Path) -> list[Batch]:
    """Memory-map the batches at `path`. It unpickles the file, which must be in the pool's private directory."""
    return torch.load(path, mmap=True, weights_only=False)


def count_nodes_and_edges(batches: list[Batch]) -> dict[str, int]:
    """Return the columns `nodes` and `edges`, as means over `batches`.

    The edges include one self-loop per destination and, for sampled batches, the blocks of all layers.
    """
    nodes = sum(batch.graphs[0].num_src for batch in batches)
    edges = sum(int((g.src != g.dst).sum()) + g.num_dst for batch in batches for g in batch.graphs)
    return {"nodes": round(nodes / len(batches)), "edges": round(edges / len(batches))}


def make_full_batch(dataset: Dataset, recipe: Recipe | None = None) -> Batch:
    """Return the whole of `dataset` as a batch, or its first `recipe.graphs_per_batch` training graphs.

    Raises:
        InputError: `dataset` has no training nodes.
    """
    if not len(dataset.split.train):
        raise InputError(f"{dataset.name} has no training nodes, so there is no step to time.")
    if recipe and recipe.graphs_per_batch and len(dataset.graph.sizes) > recipe.graphs_per_batch:
        dataset = dataset.select(dataset.find_graph_indices(dataset.split.train)[: recipe.graphs_per_batch])
    train_nodes = dataset.split.train
    edge_attrs = () if dataset.edge_features is None else (dataset.edge_features,)
    if len(train_nodes) == dataset.graph.num_dst:
        return Batch([dataset.graph], dataset.features, None, dataset.labels, edge_attrs)
    return Batch([dataset.graph], dataset.features, train_nodes, dataset.labels[train_nodes], edge_attrs)


def sample_batches(path: Path, fanouts: tuple[int, ...], batch_size: int | None) -> dict[str, Any]:
    """Replace the full batch in the file at `path` by `SAMPLED_BATCH_COUNT` sampled batches.

    Args:
        path: A file that holds the result of `make_full_batch`.
        fanouts: Neighbours sampled in each layer.
        batch_size: Maximum number of seed nodes. None selects all training nodes.

    Returns:
        The columns `nodes`, `edges`, `batch_size` and `sampling_seconds`, per batch.
    """
    (full_batch,) = load_batches(path)
    (graph,) = full_batch.graphs
    sampler, generator = Sampler(graph, fanouts, seed=0), torch.Generator().manual_seed(0)
    lookup = EdgeLookup(graph) if full_batch.edge_attrs else None

    def gather_edge_attrs(input_nodes: Tensor, blocks: list[Graph]) -> tuple[Tensor, ...]:
        if lookup is None:
            return ()
        # The sources and the destinations of every block are prefixes of `input_nodes`.
        endpoints = ((input_nodes[block.src].numpy(), input_nodes[block.dst].numpy()) for block in blocks)
        return tuple(
            full_batch.edge_attrs[0][torch.from_numpy(lookup.find_distinct_indices(*ids))] for ids in endpoints
        )

    def sample_batch() -> tuple[Batch, float]:
        indices = torch.randperm(len(full_batch.labels), generator=generator)[:batch_size]
        start_time = time.perf_counter()
        input_nodes, blocks = sampler.sample(indices if full_batch.targets is None else full_batch.targets[indices])
        edge_attrs = gather_edge_attrs(input_nodes, blocks)
        batch = Batch(blocks, full_batch.x[input_nodes], None, full_batch.labels[indices], edge_attrs)
        return batch, time.perf_counter() - start_time

    sample_batch()  # warm-up
    batches, seconds = zip(*(sample_batch() for _ in range(SAMPLED_BATCH_COUNT)), strict=True)
    path.unlink()  # the file is still mapped, so it must not be overwritten in place
    save_batches(list(batches), path)
    sizes = count_nodes_and_edges(list(batches))
    return {**sizes, "batch_size": len(batches[0].labels), "sampling_seconds": sum(seconds) / len(seconds)}
