"""Maps node and edge features to the operands of `attend`: one projection module for each score.

The functions take their weights as arguments, so that they also run on the parameters of a DGL or PyG layer.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gatbench.edge_inputs import EdgeInputs, EdgeProjection
from gatbench.errors import InputError
from gatbench.ops.linear import apply_linear, apply_linears, slice_rows, to_dense
from gatbench.ops.node_terms import compute_gat_terms, fold_attention, project_with_terms
from gatbench.scores import Score


class Operands(NamedTuple):
    """The arguments of `attend` between the graph and the dropout probability."""

    src_terms: Tensor  # [num_src, heads] or [num_src, heads, term_size]
    dst_terms: Tensor  # [num_dst, heads] or [num_dst, heads, term_size]
    values: Tensor  # [num_src, heads, width]
    score: Score


class Features(NamedTuple):
    """A layer's input. Without `dst`, the destinations are the first `num_dst` sources."""

    src: Tensor  # [num_src, src_features]
    dst: Tensor | None  # [num_dst, dst_features]
    num_dst: int

    def get_destination_features(self) -> Tensor:
        """Return the features [num_dst, dst_features] of the destinations."""
        return slice_rows(self.src, self.num_dst) if self.dst is None else self.dst


class LayerSizes(NamedTuple):
    """The feature counts of a layer's input, and the number and width of its heads."""

    src_features: int
    dst_features: int
    heads: int
    width: int
    edge_features: int = 0


def make_gat_operands(
    x: Features, src_weight: Tensor, dst_weight: Tensor, src_attention: Tensor, dst_attention: Tensor, slope: float
) -> Operands:
    """Return the operands of the `gat` score: the values z = W x, and the terms a · z.

    The weights are [heads * width, in_features], and may be one tensor. The attention vectors are [heads, width].
    """
    if dst_weight is src_weight and x.dst is None:
        src_terms, dst_terms, values = compute_gat_terms(x.src, src_weight, src_attention, dst_attention)
        return Operands(src_terms, slice_rows(dst_terms, x.num_dst), values, Score("gat", slope))
    values, terms = project_with_terms(x.src, src_weight, src_attention[None])
    dst_terms = apply_linear(x.get_destination_features(), fold_attention(dst_weight, dst_attention[None]))
    return Operands(terms[:, 0], dst_terms, values, Score("gat", slope))


def make_gatv2_operands(
    x: Features, src_map: nn.Linear, dst_map: nn.Linear, attention: Tensor, slope: float
) -> Operands:
    """Return the operands of the `gatv2` score, whose source terms are also the values.

    The maps need only `weight` and `bias`, and may be one object. `attention` is [heads, width].
    """
    values = apply_linear(x.src, src_map.weight, src_map.bias).unflatten(1, attention.shape)
    if dst_map is src_map and x.dst is None:
        dst_terms = slice_rows(values, x.num_dst)
    else:
        dst_terms = apply_linear(x.get_destination_features(), dst_map.weight, dst_map.bias)
        dst_terms = dst_terms.unflatten(1, attention.shape)
    return Operands(values, dst_terms, values, Score("gatv2", slope, attention))


def make_dot_operands(
    x: Features, key_map: nn.Linear, query_map: nn.Linear, value_map: nn.Linear, heads: int
) -> Operands:
    """Return the operands of the `dot` score: the sources' keys, the destinations' queries and the sources' values.

    The maps need only `weight` [heads * width, in_features] and `bias`. The last two may be `key_map` itself.
    """
    is_query_of_sources = x.dst is None and (x.num_dst == x.src.shape[0] or query_map is key_map)
    has_query_map, has_value_map = is_query_of_sources and query_map is not key_map, value_map is not key_map
    maps = [key_map, *[query_map] * has_query_map, *[value_map] * has_value_map]
    outputs = [
        (out if mapping.bias is None else out + mapping.bias.to(out.dtype)).unflatten(1, (heads, -1))
        for mapping, out in zip(maps, apply_linears(x.src, *(mapping.weight for mapping in maps)), strict=True)
    ]
    keys, values = outputs[0], outputs[-1 if has_value_map else 0]
    if is_query_of_sources:
        queries = slice_rows(outputs[1 if has_query_map else 0], x.num_dst)
    else:
        queries = apply_linear(x.get_destination_features(), query_map.weight, query_map.bias).unflatten(1, (heads, -1))
    return Operands(keys, queries, values, Score("dot"))


def make_edge_projection(edge_attr: Tensor, weight: Tensor, heads: int) -> EdgeProjection:
    """Return W e [edges, heads, size], unevaluated. `weight` is [heads * size, edge_features]."""
    return EdgeProjection(edge_attr, weight.unflatten(0, (heads, -1)))


def make_gat_edge_inputs(edge_attr: Tensor, weight: Tensor, attention: Tensor) -> EdgeInputs:
    """Return the `gat` score's `edge_terms` a · (W e) [edges, heads], without allocating W e.

    `edge_attr` is [edges, edge_features], `weight` [heads * width, edge_features] and `attention` [heads, width].
    """
    return EdgeInputs(edge_terms=apply_linear(edge_attr, fold_attention(weight, attention[None])))


def make_gatv2_edge_inputs(edge_attr: Tensor, weight: Tensor, heads: int) -> EdgeInputs:
    """Return the `edge_terms` W e of an additive score with vector terms. `weight` is [heads * size, edge_features]."""
    return EdgeInputs(edge_terms=make_edge_projection(edge_attr, weight, heads))


def make_dot_edge_inputs(edge_attr: Tensor, weight: Tensor, heads: int) -> EdgeInputs:
    """Return W e as both `edge_terms` and `edge_values`. `weight` is [heads * width, edge_features]."""
    projection = make_edge_projection(edge_attr, weight, heads)
    return EdgeInputs(edge_terms=projection, edge_values=projection)


def make_projection(in_features: int, heads: int, width: int, bias: bool = False) -> nn.Linear:
    """Return a linear map to `heads * width` features, with Glorot initialisation for each head and a zero bias."""
    mapping = nn.Linear(in_features, heads * width, bias)
    mapping.weight = _make_glorot_parameter(heads * width, in_features, fan_sum=in_features + width)
    if bias:
        nn.init.zeros_(mapping.bias)
    return mapping


def _make_glorot_parameter(*shape: int, fan_sum: int) -> nn.Parameter:
    """Return uniform weights. `fan_sum` is one head's inputs plus outputs, as the paper's code has a map per head."""
    bound = math.sqrt(6 / fan_sum)
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class GatProjection(nn.Module):
    """The values are z = W x, and the terms are a_src · z and a_dst · z. The edge terms are a_edge · (W_edge e)."""

    def __init__(self, sizes: LayerSizes, slope: float, share_weights: bool, bias: bool) -> None:
        super().__init__()
        self.slope = slope
        self.src = make_projection(sizes.src_features, sizes.heads, sizes.width)
        self.dst = self.src if share_weights else make_projection(sizes.dst_features, sizes.heads, sizes.width)
        self.src_attention = _make_glorot_parameter(sizes.heads, sizes.width, fan_sum=sizes.width + 1)
        self.dst_attention = _make_glorot_parameter(sizes.heads, sizes.width, fan_sum=sizes.width + 1)
        if sizes.edge_features:
            self.edge = make_projection(sizes.edge_features, sizes.heads, sizes.width)
            self.edge_attention = _make_glorot_parameter(sizes.heads, sizes.width, fan_sum=sizes.width + 1)

    def make_edge_inputs(self, edge_attr: Tensor) -> EdgeInputs:
        return make_gat_edge_inputs(edge_attr, self.edge.weight, self.edge_attention)

    def forward(self, x: Features) -> Operands:
        src_weight = self.src.weight
        dst_weight = src_weight if self.dst is self.src else self.dst.weight
        return make_gat_operands(x, src_weight, dst_weight, self.src_attention, self.dst_attention, self.slope)


class ConstProjection(nn.Module):
    """The values are z = W x, and the terms are zero."""

    def __init__(self, sizes: LayerSizes, slope: float, share_weights: bool, bias: bool) -> None:
        super().__init__()
        if sizes.edge_features:
            raise InputError(f"The const score reads no edge features, got edge_features={sizes.edge_features}.")
        self.heads = sizes.heads
        self.src = make_projection(sizes.src_features, sizes.heads, sizes.width)

    def forward(self, x: Features) -> Operands:
        values = apply_linear(x.src, self.src.weight).unflatten(1, (self.heads, -1))
        terms = values.new_zeros(values.shape[:2]), values.new_zeros(x.num_dst, self.heads)
        return Operands(*terms, values, Score("const", 0.0))


class Gatv2Projection(nn.Module):
    """The terms are W_src x, W_dst x and W_edge e, and the source terms are also the values."""

    def __init__(self, sizes: LayerSizes, slope: float, share_weights: bool, bias: bool) -> None:
        super().__init__()
        self.slope = slope
        self.src = make_projection(sizes.src_features, sizes.heads, sizes.width, bias)
        self.dst = self.src if share_weights else make_projection(sizes.dst_features, sizes.heads, sizes.width, bias)
        self.attention = _make_glorot_parameter(sizes.heads, sizes.width, fan_sum=sizes.width + 1)
        if sizes.edge_features:
            self.edge = make_projection(sizes.edge_features, sizes.heads, sizes.width)

    def make_edge_inputs(self, edge_attr: Tensor) -> EdgeInputs:
        return make_gatv2_edge_inputs(edge_attr, self.edge.weight, self.attention.shape[0])

    def forward(self, x: Features) -> Operands:
        return make_gatv2_operands(x, self.src, self.dst, self.attention, self.slope)


class MlpProjection(nn.Module):
    """The terms are the parts of a hidden layer on [x_v ‖ x_u ‖ e], and the values are x itself."""

    def __init__(self, sizes: LayerSizes, slope: float, share_weights: bool, bias: bool) -> None:
        super().__init__()
        if sizes.heads != 1 or sizes.width != sizes.src_features:
            raise InputError(
                f"An mlp layer has one head and keeps its input's width: pass heads=1 and "
                f"out_features={sizes.src_features}, not heads={sizes.heads} and out_features={sizes.width}."
            )
        hidden_features = sizes.src_features + sizes.dst_features
        self.slope = slope
        self.src = make_projection(sizes.src_features, 1, hidden_features)
        self.dst = make_projection(sizes.dst_features, 1, hidden_features, bias=True)
        self.output = make_projection(hidden_features, 1, 1, bias=True)
        if sizes.edge_features:
            self.edge = make_projection(sizes.edge_features, 1, hidden_features)

    def make_edge_inputs(self, edge_attr: Tensor) -> EdgeInputs:
        return make_gatv2_edge_inputs(edge_attr, self.edge.weight, 1)

    def forward(self, x: Features) -> Operands:
        src_terms = apply_linear(x.src, self.src.weight)
        dst_terms = apply_linear(x.get_destination_features(), self.dst.weight, self.dst.bias)
        score = Score("mlp", self.slope, self.output.weight, self.output.bias)
        return Operands(src_terms[:, None], dst_terms[:, None], to_dense(x.src)[:, None], score)


class DotProjection(nn.Module):
    """The keys are W_src x, the queries W_dst x and the values W_value x. W_edge e is added to keys and values."""

    def __init__(self, sizes: LayerSizes, slope: float, share_weights: bool, bias: bool) -> None:
        super().__init__()
        self.heads = sizes.heads
        self.src = make_projection(sizes.src_features, sizes.heads, sizes.width, bias)
        self.dst = self.src if share_weights else make_projection(sizes.dst_features, sizes.heads, sizes.width, bias)
        self.value = make_projection(sizes.src_features, sizes.heads, sizes.width, bias)
        if sizes.edge_features:
            self.edge = make_projection(sizes.edge_features, sizes.heads, sizes.width)

    def make_edge_inputs(self, edge_attr: Tensor) -> EdgeInputs:
        return make_dot_edge_inputs(edge_attr, self.edge.weight, self.heads)

    def forward(self, x: Features) -> Operands:
        return make_dot_operands(x, self.src, self.dst, self.value, self.heads)


# Each module maps `Features` to `Operands`. With edge features, `make_edge_inputs` maps those to `EdgeInputs`.
PROJECTIONS = {
    "gat": GatProjection,
    "const": ConstProjection,
    "gatv2": Gatv2Projection,
    "mlp": MlpProjection,
    "dot": DotProjection,
}
