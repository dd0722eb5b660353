"""The PyG baseline. Importing this module imports PyG."""

from copy import copy, deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import GATConv, GATv2Conv, MessagePassing, TransformerConv
from torch_geometric.typing import OptTensor  # PyG 2.6 cannot inspect a parameter that is annotated as Any
from torch_geometric.utils import softmax

from gatbench.implementations.baseline_model import BaselineLayer, PreparedGraph
from gatbench.nn.layer import GATLayer
from gatbench.scores import Score


def convert_edges(src: Tensor, dst: Tensor, num_src: int, num_dst: int) -> Tensor:
    """Return a plain edge_index. GATConv has no fused path, so EdgeIndex and sparse adjacencies are no faster."""
    return torch.stack((src, dst))


def make_layer(layer: GATLayer) -> BaselineLayer:
    """Return the stock layer for the score of `layer`, with its options and weights."""
    return TransformerLayer(layer) if layer.score == "dot" else AdditiveLayer(layer)


class _PygLayer(BaselineLayer):
    """A stock `conv` that can also run on inputs that `project_features` has projected.

    `replacements` has the modules that then take the place of its projections, by name.
    """

    def __init__(self, layer: GATLayer, conv: nn.Module, replacements: dict[str, nn.Module]) -> None:
        super().__init__(layer, conv)
        self.adds_input = layer.residual and layer.residual_map is None  # the stock residual always has a map
        self.conv_without_projections = copy(conv)
        self.conv_without_projections._modules = {
            name: replacements.get(name, module) for name, module in conv._modules.items()
        }

    def apply_conv(self, graph: PreparedGraph, x: Tensor | tuple[Any, Tensor]) -> Tensor:
        """Map `x`, [num_src, features], or the result of `project_features`, to [num_dst, output_width]."""
        if isinstance(x, tuple):
            return self.conv_without_projections(x, graph.edges, graph.edge_attr)
        destinations = graph.select_destinations(x)
        out = self.conv(x if graph.num_dst is None else (x, destinations), graph.edges, graph.edge_attr)
        return out.add_(destinations) if self.adds_input else out


class AdditiveLayer(_PygLayer):
    """PyG's `GATConv` or `GATv2Conv` with the options and weights of `layer`."""

    def __init__(self, layer: GATLayer) -> None:
        conv = (GATConv if layer.score == "gat" else GATv2Conv)(
            layer.sizes.src_features,
            layer.sizes.width,
            layer.sizes.heads,
            concat=layer.concat or layer.sizes.heads == 1,  # the mean of one head would be a copy
            negative_slope=layer.negative_slope,
            dropout=layer.attention_dropout,
            add_self_loops=False,  # done in each call, it also waits for the device and splits a compiled graph
            edge_dim=layer.sizes.edge_features or None,
            residual=layer.residual_map is not None,
            bias=False,
        )
        conv.bias = deepcopy(layer.bias)  # bias=True would give GATv2Conv's projections one too
        super().__init__(layer, conv, dict.fromkeys(("lin", "lin_l", "lin_r"), nn.Identity()))
        self.copy_parameters(layer)

    def project_features(self, graph: PreparedGraph, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the source and destination projections of `x`, for `forward` in a layer without a residual."""
        parameters = self.get_conv_parameters()
        src = parameters.src(x)
        if parameters.dst is parameters.src:
            return src, graph.select_destinations(src)
        return src, parameters.dst(graph.select_destinations(x))

    def forward(self, graph: PreparedGraph, x: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        """Return the activation of `apply_conv`."""
        return self.apply_activation(self.apply_conv(graph, x))


class TransformerLayer(_PygLayer):
    """PyG's `TransformerConv` with the options and weights of `layer`."""

    def __init__(self, layer: GATLayer) -> None:
        conv = TransformerConv(
            layer.sizes.src_features,
            layer.sizes.width,
            layer.sizes.heads,
            concat=layer.concat or layer.sizes.heads == 1,
            dropout=layer.attention_dropout,
            edge_dim=layer.sizes.edge_features or None,
            bias=False,
            root_weight=layer.residual_map is not None,
        )
        if not conv.root_weight:
            conv.lin_skip = None  # it is allocated even if it is unused
        replacements = {"lin_key": _SelectItem(0), "lin_value": _SelectItem(1), "lin_query": nn.Identity()}
        super().__init__(layer, conv, replacements)
        self.bias = deepcopy(layer.bias)  # the stock layer has an output bias only as a part of lin_skip
        self.copy_parameters(layer)

    def project_features(self, graph: PreparedGraph, x: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """Return `((keys, values), queries)` of `x`, for `forward` in a layer without a residual."""
        conv: Any = self.conv
        return (conv.lin_key(x), conv.lin_value(x)), conv.lin_query(graph.select_destinations(x))

    def forward(self, graph: PreparedGraph, x: Tensor | tuple[Any, Tensor]) -> Tensor:
        """Return the activation of `apply_conv` plus the bias."""
        out = self.apply_conv(graph, x)
        return self.apply_activation(out if self.bias is None else out + self.bias)


class _SelectItem(nn.Module):
    """Returns item `index` of its input."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, items: tuple[Tensor, ...]) -> Tensor:
        return items[self.index]


class Attention(MessagePassing):
    """The stock layers' `edge_update` and `message`, on terms that are already projected."""

    def forward(
        self,
        edge_index: Tensor,
        src_terms: Tensor,
        dst_terms: Tensor,
        values: Tensor,
        score: Score,
        dropout: float,
        edge_terms: Tensor | None,
        edge_values: Tensor | None,
    ) -> Tensor:
        """Implement `Baseline.attend` on `edge_index`, [2, edges]."""
        size, terms = (src_terms.shape[0], dst_terms.shape[0]), (src_terms, dst_terms)
        # PyG generates fast code for these two calls from the comments.
        # edge_updater_type: (terms: tuple[Tensor, Tensor], edge_terms: OptTensor, score: Score, dropout: float)
        weights = self.edge_updater(
            edge_index, terms=terms, edge_terms=edge_terms, score=score, dropout=dropout, size=size
        )
        # propagate_type: (values: Tensor, weights: Tensor, edge_values: OptTensor)
        return self.propagate(edge_index, values=values, weights=weights, edge_values=edge_values, size=size)

    def edge_update(
        self,
        terms_j: Tensor,
        terms_i: Tensor,
        edge_terms: OptTensor,
        score: Score,
        dropout: float,
        index: Tensor,
        dim_size: int,
    ) -> Tensor:
        """Return the attention weights after dropout, [edges, heads]."""
        logits = score.compute_logits(terms_j, terms_i, edge_terms)
        return F.dropout(softmax(logits, index, num_nodes=dim_size), dropout)

    def message(self, values_j: Tensor, weights: Tensor, edge_values: OptTensor) -> Tensor:
        """Return the weighted values, [edges, heads, width]."""
        return weights.unsqueeze(-1) * (values_j if edge_values is None else values_j + edge_values)


attend = Attention(node_dim=0).forward
