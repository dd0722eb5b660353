"""The arguments that the attention operators pass to a backend."""

from typing import NamedTuple

import torch
from torch import Tensor

from gatbench.runtime.huge_pages import allocate_tensor

STATS_SIZE = 4  # numbers for each destination and head: its term, largest logit, inverse row sum, and padding


class EdgeOperands(NamedTuple):
    """The edge inputs, in the graph's edge order. With any of them, the segments have `edge_ids`.

    With a projection, its operand holds the edge features [edges, feature_count], and the kernels multiply the two.
    """

    terms: Tensor | None = None  # [edges, heads] or [edges, heads, term_size]
    values: Tensor | None = None  # [edges, heads, width]
    weight: Tensor | None = None  # [edges, heads]
    term_projection: Tensor | None = None  # [feature_count, heads, term_size]
    value_projection: Tensor | None = None  # [feature_count, heads, width]
    mask: Tensor | None = None  # [edges] of bool


NO_EDGE_OPERANDS = EdgeOperands()


class AttentionArguments(NamedTuple):
    """The operands of attention. With t = src_terms[u] + dst_terms[v] + edges.terms[e], an additive score is a case of

        logit = LeakyReLU(weight · LeakyReLU(t, inner_slope) + bias, outer_slope)

    If `dot_scale` is set, logit = dot_scale · dst_terms[v] · (src_terms[u] + edges.terms[e]).

    If `src_attention` and `dst_attention` are set, `src_terms` is `values`, `dst_terms` is its first `num_dst` rows,
    and the kernels compute the scalar terms as their dot products with these vectors.
    """

    src_terms: Tensor  # [num_src, heads] or [num_src, heads, term_size]
    dst_terms: Tensor  # [num_dst, heads] or [num_dst, heads, term_size]
    values: Tensor  # [num_src, heads, width]
    weight: Tensor | None  # [heads, term_size]; None for scalar terms and for the dot product
    bias: Tensor | None  # [heads]; None is 0
    seed: Tensor | None  # one int64, if there is dropout
    inner_slope: float
    outer_slope: float
    dropout: float
    src_attention: Tensor | None = None  # [heads, width]
    dst_attention: Tensor | None = None  # [heads, width]
    dot_scale: float | None = None
    edges: EdgeOperands = NO_EDGE_OPERANDS
    needs_feature_gradients: bool = False  # whether the backward pass differentiates projected edge features

    @property
    def has_vector_terms(self) -> bool:
        """Whether a node has a vector of terms for each head, instead of one scalar."""
        return self.weight is not None or self.dot_scale is not None

    @property
    def term_size(self) -> int:
        """The number of terms for each node and head."""
        return self.src_terms.shape[2] if self.has_vector_terms else 1

    @property
    def dropout_scale(self) -> float:
        """The factor of the weights that dropout keeps: 1 / (1 - dropout), or 0 if it keeps none."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


class Epilogue(NamedTuple):
    """The operations after the aggregation: activation(concatenation or mean of the heads + bias + residual)."""

    bias: Tensor | None = None  # contiguous, out_features elements
    residual: Tensor | None = None  # [num_dst, out_features], with contiguous rows
    elu: bool = False
    mean: bool = False


class AttentionGradients(NamedTuple):
    """The gradients of the tensors of `AttentionArguments`, each contiguous and with its operand's dtype.

    The terms are the scalar ones, if the kernels made them. An absent operand has None, and so have projected edge
    features without `needs_feature_gradients`. The gradients of a masked edge are 0.
    """

    src_terms: Tensor
    dst_terms: Tensor
    values: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    edge_terms: Tensor | None = None
    edge_values: Tensor | None = None
    edge_weight: Tensor | None = None
    term_projection: Tensor | None = None
    value_projection: Tensor | None = None


class LayerGradients(NamedTuple):
    """The gradients of a whole layer, after its projection."""

    values: Tensor  # [num_src, heads, width], with the part that passes through the terms
    src_attention: Tensor  # [heads, width]
    dst_attention: Tensor  # [heads, width]
    bias: Tensor  # [out_features]


def get_float_dtype(values: Tensor) -> torch.dtype:
    """Return the dtype that the kernels accumulate in."""
    return torch.float64 if values.dtype == torch.float64 else torch.float32


def allocate_stats(values: Tensor, dst_count: int, heads: int) -> Tensor:
    """Return memory for the softmax statistics, which the forward pass writes in its backend's own layout."""
    return allocate_tensor(values, dst_count, STATS_SIZE * heads, dtype=get_float_dtype(values))


def pack_rows(tensor: Tensor) -> Tensor:
    """Return `tensor` with contiguous rows. The kernels accept any stride between rows."""
    return tensor if tensor.is_contiguous() or tensor[:1].is_contiguous() else tensor.contiguous()
