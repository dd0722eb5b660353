"""The projection z = W x with the `gat` score's terms a · z, for layers that do not run as one operator."""

import torch
from torch import Tensor

from gatbench.ops.autograd_modes import is_transform_active
from gatbench.ops.linear import apply_linear, apply_linears, is_plain_cpu
from gatbench.ops.matmul import HAS_TRITON

MIN_FOLDED_ELEMENTS = 2**15  # of z; with fewer, reading z again is faster than the calls that avoid it


def compute_gat_terms(x: Tensor, weight: Tensor, src_attention: Tensor, dst_attention: Tensor) -> tuple[Tensor, ...]:
    """Return the source terms and the destination terms [nodes, heads], and z [nodes, heads, width].

    Args:
        x: [nodes, in_features], dense or sparse.
        weight: [heads * width, in_features].
        src_attention: [heads, width].
        dst_attention: [heads, width].
    """
    if is_plain_cpu(x) and x.shape[0] * weight.shape[0] < MIN_FOLDED_ELEMENTS:
        values = apply_linear(x, weight).unflatten(1, src_attention.shape)
        return (values * src_attention).sum(-1), (values * dst_attention).sum(-1), values
    if x.is_cuda and HAS_TRITON and not torch.compiler.is_compiling() and not is_transform_active():
        from gatbench.ops.cuda_node_terms import NodeTermsFunction

        return NodeTermsFunction.apply(apply_linear(x, weight), src_attention, dst_attention)
    values, terms = project_with_terms(x, weight, torch.stack([src_attention, dst_attention]))
    return *terms.unbind(1), values


def project_with_terms(x: Tensor, weight: Tensor, attention: Tensor) -> tuple[Tensor, Tensor]:
    """Return z [nodes, heads, width] and a · z [nodes, sides, heads], for `attention` [sides, heads, width]."""
    sides, heads, width = attention.shape
    if x.layout == torch.strided:
        values, terms = apply_linears(x, weight, fold_attention(weight, attention))
    else:  # a second sparse product would cost more than reading z
        values = apply_linear(x, weight)
        by_head = torch.eye(heads, dtype=attention.dtype, device=attention.device)[..., None] * attention[:, None]
        terms = apply_linear(values, by_head.view(sides * heads, heads * width))
    return values.unflatten(1, (heads, width)), terms.unflatten(1, (sides, heads))


def fold_attention(weight: Tensor, attention: Tensor) -> Tensor:
    """Return a W [sides * heads, in_features], which maps x directly to the terms: a · (W x) = (a W) · x."""
    by_head = torch.bmm(attention.transpose(0, 1), weight.unflatten(0, attention.shape[1:]))
    return by_head.transpose(0, 1).flatten(0, 1)
