"""Attention as a Python loop over destinations and edges. It shares no arithmetic with the package."""

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves


def sample_normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def compute_gradients(output, inputs):
    """Return the gradient of a nonlinear loss for each differentiable tensor in the nested `inputs`; 0 if unused."""
    leaves = [leaf for leaf in tree_leaves(inputs) if leaf is not None and leaf.requires_grad]
    loss = (output + 1).square().sum() + 0 * leaves[0].sum()
    return torch.autograd.grad(loss, leaves, materialize_grads=True, retain_graph=True)


def compute_logit(score, src_term, dst_term):
    if score.kind == "dot":
        return (src_term * dst_term).sum(-1) * (src_term.shape[-1] ** -0.5 if score.scale is None else score.scale)
    total, slope = src_term + dst_term, score.negative_slope
    if score.kind == "mlp":
        return F.leaky_relu((total.relu() * score.weight).sum(-1) + score.bias, slope)
    if score.kind == "gatv2":
        return (F.leaky_relu(total, slope) * score.weight).sum(-1)
    return F.leaky_relu(total, slope) if score.kind == "gat" else 0 * total


def attend_in_loop(
    src, dst, src_terms, dst_terms, values, score, edge_terms=None, edge_values=None, edge_weight=None, edge_mask=None
):
    """Return the output [num_dst, heads, width] for the edges `src[e] → dst[e]`."""
    output = values.new_zeros(len(dst_terms), *values.shape[1:])
    for v in range(len(dst_terms)):
        ids = [e for e in range(len(src)) if dst[e] == v and (edge_mask is None or edge_mask[e])]
        keys = [src_terms[src[e]] + (0 if edge_terms is None else edge_terms[e]) for e in ids]
        exponentials = [compute_logit(score, key, dst_terms[v]).exp() for key in keys]
        for e, exponential in zip(ids, exponentials, strict=True):
            weight = exponential / sum(exponentials) * (1 if edge_weight is None else edge_weight[e])
            output[v] += weight[:, None] * (values[src[e]] + (0 if edge_values is None else edge_values[e]))
    return output
