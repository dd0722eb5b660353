"""The DGL baseline. Importing this module imports DGL."""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gatbench.errors import Unsupported
from gatbench.graph import Graph
from gatbench.implementations.baseline_model import BaselineLayer, PreparedGraph
from gatbench.nn.layer import GATLayer
from gatbench.runtime.imports import import_dgl
from gatbench.scores import Score

dgl = import_dgl()

EDGE_FEATURES_REASON = (
    "DGL's only attention layer with edge features is EdgeGATConv, which uses the gat score and also adds them to the "
    "messages, so it computes another function."
)


def convert_edges(src: Tensor, dst: Tensor, num_src: int, num_dst: int) -> Any:
    """Return a DGL graph with int32 ids and every sparse format that the forward and backward passes use."""
    dgl_graph = Graph(src, dst, num_src, num_dst).as_dgl()
    if num_src == num_dst:  # given a block, the stock layer slices its features, at a cost in backward
        dgl_graph = dgl.graph(dgl_graph.edges(), num_nodes=num_src)
    dgl_graph.create_formats_()
    return dgl_graph


class Layer(BaselineLayer):
    """DGL's `GATConv` or `GATv2Conv` with the options and weights of `layer`.

    Raises:
        Unsupported: No layer of DGL computes the function of `layer`.
    """

    def __init__(self, layer: GATLayer) -> None:
        if layer.sizes.edge_features:
            raise Unsupported(EDGE_FEATURES_REASON)
        if layer.score == "dot":
            raise Unsupported(
                "DGL's DotGatConv uses one projection as both keys and values, so it computes another function. "
                "Its kernels run in the attention stage."
            )
        conv = (dgl.nn.GATConv if layer.score == "gat" else dgl.nn.GATv2Conv)(
            layer.sizes.src_features,
            layer.sizes.width,
            layer.sizes.heads,
            attn_drop=layer.attention_dropout,
            negative_slope=layer.negative_slope,
            residual=layer.residual,
            allow_zero_in_degree=True,  # the check reads every degree, and waits for the device, in each call
            bias=False,
        )
        if layer.residual_map is not None:  # between equal widths, the stock layer only offers the identity
            conv.res_fc = deepcopy(layer.residual_map)
        super().__init__(layer, conv)
        # Add the bias here, at the stock layer's cost: GATv2Conv has no output bias, and averaged heads share one.
        self.bias = deepcopy(layer.bias)
        self.concat = layer.concat or layer.sizes.heads == 1
        self.copy_parameters(layer)

    def forward(self, graph: PreparedGraph, x: Tensor) -> Tensor:
        """Map `x`, [num_src, features], to [num_dst, output_width]."""
        can_conv_slice = graph.num_dst is None or x.layout == torch.strided
        out = self.conv(
            graph.edges, x if can_conv_slice else (x, graph.select_destinations(x))
        )  # [num_dst, heads, width]
        if not self.concat:
            out = out.mean(1)
        if self.bias is not None:
            out = out + self.bias.view(out.shape[1:])
        return self.apply_activation(out).flatten(1)  # in place on a flattened view, ELU would cost a copy in backward


make_layer = Layer


def attend(
    dgl_graph: Any,
    src_terms: Tensor,
    dst_terms: Tensor,
    values: Tensor,
    score: Score,
    dropout: float,
    edge_terms: Tensor | None,
    edge_values: Tensor | None,
) -> Tensor:
    """Implement `Baseline.attend` with the kernels that the stock layer calls, in the dtype of the inputs."""
    if edge_terms is not None or edge_values is not None:
        raise Unsupported(EDGE_FEATURES_REASON)
    if score.properties.is_dot_product:
        logits = dgl.ops.u_dot_v(dgl_graph, src_terms, dst_terms) * score.get_scale(src_terms.shape[-1])
    else:
        logits = score(dgl.ops.u_add_v(dgl_graph, src_terms, dst_terms)).unsqueeze(-1).contiguous()
    weights = dgl.ops.edge_softmax(dgl_graph, logits)
    del logits  # the stock layers do not keep them during the aggregation either
    return dgl.ops.u_mul_e_sum(dgl_graph, values, F.dropout(weights, dropout))
