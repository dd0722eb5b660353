"""Attention computed with DGL's built-in sparse kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gatbench.edge_inputs import EdgeInputs, EdgeProjection
from gatbench.graph import Graph
from gatbench.runtime.imports import import_dgl
from gatbench.scores import Score, widen
from gatbench.variants.dgl_autograd import check_reverse_mode, reject_batched_gradients
from gatbench.variants.edge_projection import prepare_edge_inputs, project_feature_sums, project_queries


def attend(
    graph: Graph,
    src_terms: Tensor,
    dst_terms: Tensor,
    values: Tensor,
    score: Score,
    dropout: float,
    *,
    edge_terms: Tensor | EdgeProjection | None = None,
    edge_values: Tensor | EdgeProjection | None = None,
    edge_weight: Tensor | None = None,
    edge_mask: Tensor | None = None,
) -> Tensor:
    """Compute attention with DGL's kernels. The arguments and the result are those of `reference.attend`.

    It stores several [edges, heads] tensors, or [edges, heads, term_size] for an additive score with vector terms.

    Raises:
        Unsupported: Under forward-mode AD or torch.func, or in a backward pass with batched gradients.
    """
    edges = EdgeInputs(edge_terms, edge_values, edge_weight, edge_mask)
    check_reverse_mode("edge_softmax", src_terms, dst_terms, values, score.weight, score.bias, *edges)
    block, ops, edges = graph.as_dgl(), import_dgl().ops, prepare_edge_inputs(edges, score)
    # Use float32: DGL's half-precision softmax is inaccurate above in-degree 256.
    logits = _compute_logits(block, widen(src_terms), widen(dst_terms), edges.edge_terms, score)  # [edges, heads]
    if edge_mask is not None:  # -inf would give NaN in a row whose edges are all masked
        logits = torch.where(edge_mask[:, None], logits, torch.finfo(logits.dtype).min)
    weights = ops.edge_softmax(block, logits.contiguous())
    if weights.requires_grad:
        weights = _TwiceDifferentiableSoftmax.apply(block, logits, weights)
    weights = F.dropout(weights, dropout)
    if edges.edge_weight is not None:
        weights = weights * edges.edge_weight
    if edge_mask is not None:
        weights = torch.where(edge_mask[:, None], weights, 0)
    weights = weights.unsqueeze(-1)
    output = ops.u_mul_e_sum(block, widen(values), weights)
    if isinstance(addend := edges.edge_values, EdgeProjection):
        output = output + project_feature_sums(ops.copy_e_sum(block, weights * addend.features[:, None]), addend)
    elif addend is not None:
        output = output + ops.copy_e_sum(block, weights * addend)
    return reject_batched_gradients("edge_softmax", output.to(values.dtype))


attend.supports_dot = attend.supports_edge_projection = True  # type: ignore[attr-defined]


def _compute_logits(
    block: Any, src_terms: Tensor, dst_terms: Tensor, edge_terms: Tensor | EdgeProjection | None, score: Score
) -> Tensor:
    ops = import_dgl().ops
    if not score.properties.is_dot_product:
        terms = ops.u_add_v(block, src_terms, dst_terms)
        return score(terms if edge_terms is None else terms + edge_terms)
    products = ops.u_dot_v(block, src_terms, dst_terms)  # [edges, heads, 1]
    if isinstance(edge_terms, EdgeProjection):
        products = products + ops.e_dot_v(block, edge_terms.features[:, None], project_queries(dst_terms, edge_terms))
    elif edge_terms is not None:
        products = products + ops.e_dot_v(block, edge_terms, dst_terms)
    return products.squeeze(-1) * score.get_scale(src_terms.shape[-1])


class _TwiceDifferentiableSoftmax(torch.autograd.Function):
    """The identity on `weights = edge_softmax(logits)`, with a differentiable gradient under `create_graph=True`.

    DGL's CPU kernel for that gradient is not recorded by autograd, so second derivatives would silently omit it.
    """

    @staticmethod
    def forward(ctx: Any, block: Any, logits: Tensor, weights: Tensor) -> Tensor:
        output = weights.view_as(weights)
        ctx.block = block
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_weights: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        if not torch.is_grad_enabled():
            return None, None, grad_weights  # continues to DGL's kernel
        (weights,), ops = ctx.saved_tensors, import_dgl().ops
        products = weights * grad_weights
        return None, products - ops.e_mul_v(ctx.block, weights, ops.copy_e_sum(ctx.block, products)), None
