"""Converts a hand-written DGL layer, in the style of the OGB leaderboard's GAT models, to `compute_attention`.

The layer has edge features, symmetric degree normalization, a residual connection and edge dropping. Only its
attention step changes. Run `python examples/ogb_gat_layer.py` to compare the two versions on a random graph.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gatbench import compute_attention, import_dgl
from gatbench.scores import Score

dgl = import_dgl()


class DglLayer(nn.Module):
    """The original layer, which computes attention with DGL's message passing.

    Args:
        in_features: The number of node features.
        edge_features: The number of edge features.
        width: The width of one head.
        heads: The number of heads.
        edge_dropout: The fraction of the edges that a training step removes before the softmax.
        attention_dropout: The dropout probability of the attention weights.
        negative_slope: The slope of the score's LeakyReLU.
    """

    def __init__(
        self,
        in_features: int,
        edge_features: int,
        width: int,
        heads: int,
        edge_dropout: float = 0.1,
        attention_dropout: float = 0.0,
        negative_slope: float = 0.2,
    ) -> None:
        super().__init__()
        self.head_shape, self.negative_slope = (heads, width), negative_slope
        self.edge_dropout, self.attention_dropout = edge_dropout, attention_dropout
        self.value_map = nn.Linear(in_features, heads * width, bias=False)
        self.residual_map = nn.Linear(in_features, heads * width)
        self.src_map = nn.Linear(in_features, heads, bias=False)
        self.dst_map = nn.Linear(in_features, heads, bias=False)
        self.edge_map = nn.Linear(edge_features, heads, bias=False)

    def forward(self, graph: Any, x: Tensor, edge_attr: Tensor) -> Tensor:
        """Return [num_dst, heads, width] for a DGL graph or block, x [num_src, in_features] and the edge features."""
        x_dst = x[: graph.num_dst_nodes()]
        out_degrees, in_degrees = (
            degrees.to(x.dtype).clamp(min=1)[:, None, None] for degrees in (graph.out_degrees(), graph.in_degrees())
        )
        values = self.value_map(x).unflatten(1, self.head_shape) * out_degrees.rsqrt()
        terms = self.src_map(x)[..., None], self.dst_map(x_dst)[..., None], self.edge_map(edge_attr)[..., None]
        kept_ids = None
        if self.training and self.edge_dropout:
            edge_count = graph.num_edges()
            kept_ids = torch.randperm(edge_count, device=x.device)[int(edge_count * self.edge_dropout) :]
        out = self.aggregate_values(graph, *terms, values, kept_ids)
        return out * in_degrees.sqrt() + self.residual_map(x_dst).unflatten(1, self.head_shape)

    def aggregate_values(
        self,
        graph: Any,
        src_terms: Tensor,
        dst_terms: Tensor,
        edge_terms: Tensor,
        values: Tensor,
        kept_ids: Tensor | None,
    ) -> Tensor:
        """Compute attention over the edges `kept_ids`, or over all edges. The terms are [rows, heads, 1]."""
        with graph.local_scope():
            graph.srcdata.update(src_term=src_terms, value=values)
            graph.dstdata.update(dst_term=dst_terms)
            graph.apply_edges(dgl.function.u_add_v("src_term", "dst_term", "term"))
            logits = F.leaky_relu(graph.edata["term"] + edge_terms, self.negative_slope)
            if kept_ids is None:
                weights = dgl.ops.edge_softmax(graph, logits)
            else:  # DGL builds a subgraph of the kept edges in each call
                weights = torch.zeros_like(logits)
                weights[kept_ids] = dgl.ops.edge_softmax(graph, logits[kept_ids], eids=kept_ids.to(graph.idtype))
            graph.edata["weight"] = F.dropout(weights, self.attention_dropout, self.training)
            graph.update_all(dgl.function.u_mul_e("value", "weight", "message"), dgl.function.sum("message", "out"))
            return graph.dstdata["out"]


class ConvertedLayer(DglLayer):
    """The same layer and parameters, with `compute_attention` as its attention step."""

    def aggregate_values(
        self,
        graph: Any,
        src_terms: Tensor,
        dst_terms: Tensor,
        edge_terms: Tensor,
        values: Tensor,
        kept_ids: Tensor | None,
    ) -> Tensor:
        edge_mask = None
        if kept_ids is not None:  # a mask leaves the graph unchanged, so it is prepared only once
            edge_mask = torch.zeros(graph.num_edges(), dtype=torch.bool, device=values.device)
            edge_mask[kept_ids] = True
        return compute_attention(
            graph,
            src_terms,
            dst_terms,
            values,
            Score("gat", self.negative_slope),
            edge_terms=edge_terms,
            edge_mask=edge_mask,
            dropout=self.attention_dropout if self.training else 0.0,
        )


def compare_layers() -> None:
    """Print the largest difference between the outputs of both layers in training mode."""
    graph, x, edge_attr = dgl.rand_graph(1000, 20_000), torch.randn(1000, 32), torch.randn(20_000, 8)
    outputs = []
    for layer_class in (DglLayer, ConvertedLayer):
        torch.manual_seed(0)  # the same weights and the same dropped edges
        outputs.append(layer_class(32, 8, width=16, heads=4)(graph, x, edge_attr))
    print(f"Largest absolute difference: {(outputs[0] - outputs[1]).abs().max():.1e}")


if __name__ == "__main__":
    compare_layers()
