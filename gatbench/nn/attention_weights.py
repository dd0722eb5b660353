"""The attention weights that a layer returns."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gatbench.graph import Graph


@dataclass(frozen=True, eq=False)
class Attention:
    """The attention weights that a layer used, after dropout.

    Attributes:
        graph: The edges, in the caller's order, with added self-loops last. `src` and `dst` are its node ids.
        weights: [edges, heads].
    """

    graph: Graph
    weights: Tensor

    @property
    def src(self) -> Tensor:
        """The source id [edges] of each edge."""
        return self.graph.src

    @property
    def dst(self) -> Tensor:
        """The destination id [edges] of each edge."""
        return self.graph.dst

    def to_dense(self) -> Tensor:
        """Return [graphs, heads, N, N], with the weight of u → v at [b, h, v, u]. Smaller graphs are zero-padded."""
        graph = self.graph
        sizes = torch.tensor(graph.sizes, dtype=torch.int64, device=graph.device)
        columns = max(graph.sizes, default=0)
        rows = graph.num_dst if len(sizes) == 1 else columns
        graph_index = torch.repeat_interleave(sizes)[self.src]
        start = (sizes.cumsum(0) - sizes)[graph_index]
        dense = self.weights.new_zeros(len(sizes), rows, columns, self.weights.shape[1])
        indices = graph_index, self.dst - start, self.src - start
        return dense.index_put(indices, self.weights, accumulate=True).movedim(3, 1)
