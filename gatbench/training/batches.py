"""Batch loaders for whole graphs and for sampled blocks. Every rank receives one shard of each step."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from gatbench.datasets import Dataset
from gatbench.graph import Graph
from gatbench.nn.model import GAT
from gatbench.runtime.huge_pages import trim_heap
from gatbench.training.distributed import DistributedContext
from gatbench.training.layerwise import infer
from gatbench.training.recipes import compute_loss
from gatbench.training.sampling import Sampler

type SplitName = Literal["train", "validation", "test"]


@dataclass(frozen=True, eq=False)
class Batch:
    """One rank's inputs for one step, on its device.

    Attributes:
        graph: One graph for all layers, or one sampled block for each layer.
        x: The input features [num_src, in_features], dense or sparse CSR.
        output_rows: The indices [targets] of the output rows that `labels` describes, or None for all rows.
        labels: [targets], or [targets, classes] for multi-label data.
        loss_weight: Scales the loss so that the mean gradient over the ranks is the mean over the step's nodes. A rank
            with an empty shard must still join the all-reduce, so it repeats another rank's work with weight 0.
    """

    graph: Graph | list[Graph]
    x: Tensor
    output_rows: Tensor | None
    labels: Tensor
    loss_weight: float = 1.0

    def compute_logits(self, model: torch.nn.Module) -> Tensor:
        """Return the logits [targets, classes] that `model` gives for the labelled rows."""
        logits = model(self.graph, self.x)
        return logits if self.output_rows is None else logits.index_select(0, self.output_rows)

    def compute_weighted_loss(self, model: torch.nn.Module) -> Tensor:
        """Return the scalar mean loss of `model`, multiplied by `loss_weight`."""
        loss = compute_loss(self.compute_logits(model), self.labels)
        return loss if self.loss_weight == 1 else loss * self.loss_weight


def _move_features(features: Tensor, sparse: bool, device: torch.device) -> Tensor:
    """Return `features` on `device`, in CSR format if `sparse` is set."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return (features.to_sparse_csr() if sparse else features).to(device)


class WholeGraphLoader:
    """Loads fixed batches of whole graphs, in shuffled order.

    As in the paper's code, the same graphs always form a batch. Each batch is therefore moved and prepared only once.

    Args:
        dataset: The data set, on the CPU.
        batch_size: The number of graphs in a step over all ranks, or None for the whole data set.
        sparse: Whether to convert the features to CSR format.
        context: This process's rank and device.
    """

    def __init__(self, dataset: Dataset, batch_size: int | None, sparse: bool, context: DistributedContext) -> None:
        self.dataset, self.batch_size, self.sparse, self.context = dataset, batch_size, sparse, context
        self._device_inputs: dict[tuple[int, ...] | None, tuple[Graph, Tensor]] = {}
        self._evaluation_batches: dict[SplitName, Batch] = {}
        if batch_size is None:
            self._training_batches = [self._make_batch(None, "train")]
            return
        self._training_batches = []
        graph_ends = torch.tensor(dataset.graph.sizes).cumsum(0)
        train_node_counts = torch.bucketize(dataset.split.train, graph_ends, right=True).bincount()  # for each graph
        for step_graphs in train_node_counts.nonzero()[:, 0].split(batch_size):
            shard = context.get_shard(step_graphs)
            weight = (
                context.world_size * int(train_node_counts[shard].sum()) / int(train_node_counts[step_graphs].sum())
            )
            graph_indices = tuple((shard if len(shard) else step_graphs[:1]).tolist())
            self._training_batches.append(self._make_batch(graph_indices, "train", weight))

    def _make_batch(self, graph_indices: tuple[int, ...] | None, split: SplitName, loss_weight: float = 1.0) -> Batch:
        """Return the batch of the graphs `graph_indices` (None: all graphs), with the labels of `split`."""
        subset = self.dataset if graph_indices is None else self.dataset.select(list(graph_indices))
        device = self.context.device
        if graph_indices not in self._device_inputs:
            features = _move_features(subset.features, self.sparse, device)
            self._device_inputs[graph_indices] = subset.graph.to(device), features
        nodes = getattr(subset.split, split)
        output_rows = None if nodes.equal(torch.arange(subset.graph.num_dst)) else nodes.to(device)
        return Batch(*self._device_inputs[graph_indices], output_rows, subset.labels[nodes].to(device), loss_weight)

    def iterate_batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield one epoch's batches in an order drawn from `rng`. Every epoch yields the same objects."""
        return (self._training_batches[index] for index in rng.permutation(len(self._training_batches)))

    def predict_split(self, model: GAT, split: SplitName) -> tuple[Tensor, Tensor]:
        """Return the logits [nodes, classes] of `model` and the labels for the nodes of `split`, on the device."""
        if split not in self._evaluation_batches:
            nodes = getattr(self.dataset.split, split)
            graph_indices = None if self.batch_size is None else tuple(self.dataset.find_graph_indices(nodes))
            self._evaluation_batches[split] = self._make_batch(graph_indices, split)
        batch = self._evaluation_batches[split]
        return batch.compute_logits(model), batch.labels


class SampledBlockLoader:
    """Loads sampled blocks for batches of seed nodes. The graph and the features stay in host memory or on disk.

    Args:
        dataset: The data set, on the CPU. Its features may be memory-mapped.
        fanouts: The number of incoming edges to sample for each node, for each layer.
        batch_size: The number of seed nodes in a step over all ranks.
        sparse: Whether to convert each step's features to CSR format.
        context: This process's rank and device.
    """

    def __init__(
        self, dataset: Dataset, fanouts: tuple[int, ...], batch_size: int, sparse: bool, context: DistributedContext
    ) -> None:
        self.dataset, self.batch_size, self.sparse, self.context = dataset, batch_size, sparse, context
        self.sampler = Sampler(dataset.graph, fanouts)

    def iterate_batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield one epoch's batches. `rng` must have the same state on every rank; it determines order and samples."""
        dataset, context = self.dataset, self.context
        shuffled_nodes = torch.from_numpy(rng.permutation(dataset.split.train.numpy()))
        self.sampler.set_seed(int(rng.integers(2**62)) + context.rank)
        for step_nodes in shuffled_nodes.split(self.batch_size):
            trim_heap()  # allocation sizes differ in every step, which fragments the heap
            shard = context.get_shard(step_nodes)
            seed_nodes = shard if len(shard) else step_nodes[:1]
            input_nodes, blocks = self.sampler.sample(seed_nodes)
            yield Batch(
                graph=[block.to(context.device) for block in blocks],
                x=_move_features(dataset.features.index_select(0, input_nodes), self.sparse, context.device),
                output_rows=None,
                labels=dataset.labels[seed_nodes].to(context.device),
                loss_weight=context.world_size * len(shard) / len(step_nodes),
            )

    def predict_split(self, model: GAT, split: SplitName) -> tuple[Tensor, Tensor]:
        """Return the logits [nodes, classes] of `model` without sampling, and the labels, for the nodes of `split`."""
        dataset, context = self.dataset, self.context
        nodes = getattr(dataset.split, split)
        shard = context.get_shard(nodes)
        logits = infer(model, dataset.graph, dataset.features, shard if len(shard) else nodes[:1])[: len(shard)]
        return context.gather_shards(logits.to(context.device), len(nodes)), dataset.labels[nodes].to(context.device)


type BatchLoader = WholeGraphLoader | SampledBlockLoader
