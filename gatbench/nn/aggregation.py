"""A layer's call of its variant: the whole-layer operator, or `attend` followed by the head reduction and the bias."""

from __future__ import annotations

import torch
from torch import Tensor

from gatbench.edge_inputs import NO_EDGE_INPUTS, EdgeInputs
from gatbench.errors import Unsupported
from gatbench.graph import Graph
from gatbench.nn.projections import Features, Operands
from gatbench.ops.linear import is_autocast_enabled
from gatbench.variants import reference
from gatbench.variants.kernel import Kernel
from gatbench.variants.layer_operator import LayerInputs


def is_layer_operator_usable(kernel: Kernel, features: Features) -> bool:
    """Return whether `kernel` has a layer operator, and `features` are one dense matrix in eager mode."""
    return (
        kernel.attend_layer is not None
        and features.dst is None
        and features.src.layout == torch.strided
        and not torch.compiler.is_compiling()
    )


def apply_layer_operator(kernel: Kernel, graph: Graph, inputs: LayerInputs) -> Tensor | None:
    """Return the result of the kernel's layer operator, or None if it does not support these inputs.

    Under autocast, `x` and `weight` are cast as `torch.nn.functional.linear` would cast them.
    """
    assert kernel.attend_layer is not None
    if is_autocast_enabled(inputs.x) and inputs.x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(inputs.x.device.type)
        inputs = inputs._replace(x=inputs.x.to(dtype), weight=inputs.weight.to(dtype))
    try:
        return kernel.attend_layer(graph, inputs)
    except Unsupported:
        return None


def aggregate_messages(
    kernel: Kernel,
    graph: Graph,
    operands: Operands,
    dropout: float,
    concat: bool,
    bias: Tensor | None,
    return_weights: bool = False,
    edges: EdgeInputs = NO_EDGE_INPUTS,
) -> tuple[Tensor, Tensor | None]:
    """Compute attention, concatenate or average the heads, and add the bias.

    Args:
        kernel: The variant.
        graph: The edges.
        operands: The terms, values and score.
        dropout: The probability of dropping an attention weight.
        concat: Whether the heads are concatenated, or averaged.
        bias: [out_features].
        return_weights: Whether to return the attention weights. The reference then computes the output from them.
        edges: The edge inputs, in the edge order of `graph`.

    Returns:
        A new tensor [num_dst, out_features], and the weights [edges, heads] or None.

    Raises:
        Unsupported: If `kernel` does not declare the score or one of `edges`.
    """
    _, heads, width = operands.values.shape
    weights = None
    if return_weights:
        out, weights = reference.attend_with_weights(graph, *operands, dropout, edges)
    elif kernel.adds_bias and (concat or heads == 1):
        out = kernel(graph, *operands, dropout, edges, None if bias is None else bias.view(heads, width))
        # Nothing else refers to `out`. If autograd tracked the view, an in-place change would copy the gradient.
        return torch.ops.aten._unsafe_view.default(out, (out.shape[0], heads * width)), None
    else:
        out = kernel(graph, *operands, dropout, edges)
    if not concat:
        out = out.sum(1).div_(heads)  # the gradient of `mean` would be a full-sized tensor
        return (out if bias is None else out.add_(bias)), weights
    out = out.flatten(1)
    return (out.clone() if bias is None else out + bias.to(out.dtype)), weights
