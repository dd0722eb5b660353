"""The optional whole-layer operator of a variant.

A variant offers one by setting the attribute `attend_layer` of its `attend` function:

    attend_layer(graph: Graph, inputs: LayerInputs) -> Tensor

The result is a new contiguous tensor with the dtype of `inputs.x`. If the caller changes it in place, the backward pass
must be correct or raise autograd's error. If the operator raises `Unsupported`, the layer calls `attend` instead.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class LayerInputs(NamedTuple):
    """The operands of a layer with the `gat` score, whose destinations are the first `graph.num_dst` sources.

        z           = x @ weight.T, as [num_src, heads, width]
        aggregate   = attend(graph, z · src_attention, z[:num_dst] · dst_attention, z, gat score, dropout)
        result      = activation(concatenation or mean of the heads of aggregate + bias + residual)

    The result is [num_dst, out_features], where out_features is heads * width with `concat`, and width without.
    """

    x: Tensor  # [num_src, in_features]
    weight: Tensor  # [heads * width, in_features]
    src_attention: Tensor  # [heads, width]
    dst_attention: Tensor  # [heads, width]
    bias: Tensor | None  # [out_features]
    residual: Tensor | None  # [num_dst, out_features]; it may be `x` itself
    negative_slope: float
    dropout: float  # of the attention weights
    concat: bool
    elu: bool  # whether the activation is ELU or the identity
