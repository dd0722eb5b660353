"""Kernels with one injected fault each that appears only with dropout."""

import torch
import torch.nn.functional as F

from tests.support.fault_injection.kernel import (
    CorrectKernel,
    attend_correctly,
    hook_gradient,
    inject_fault,
    sum_by_node,
)


def apply_mask(weights, uniforms, dropout):
    return weights * (uniforms >= dropout) / (1 - dropout) if dropout else weights


@inject_fault("compute_softmax", "before the softmax")
def apply_dropout_before_softmax(self, graph, logits):
    logits, self.dropout = F.dropout(logits, self.dropout), 0.0
    return CorrectKernel.compute_softmax(self, graph, logits)


@inject_fault("apply_dropout", "normalised again")
def renormalise_after_dropout(self, graph, weights):
    kept = F.dropout(weights, self.dropout)
    return kept / sum_by_node(graph.dst, kept, graph.num_dst).clamp(min=1e-20)[graph.dst] if self.dropout else weights


@inject_fault("apply_dropout", "Dropout is ignored")
def ignore_dropout(self, graph, weights):
    return weights


@inject_fault("apply_dropout", "not divided by 1 - p")
def omit_dropout_scale(self, graph, weights):
    return F.dropout(weights, self.dropout) * (1 - self.dropout)


@inject_fault("apply_dropout", "wrong rate")
def keep_with_probability_p(self, graph, weights):
    return weights * (torch.rand_like(weights) < self.dropout) / (1 - self.dropout) if self.dropout else weights


@inject_fault("__call__", "to the values or the output")
def apply_dropout_to_output(self, graph, src_terms, dst_terms, values, score, dropout):
    return F.dropout(attend_correctly(self, graph, src_terms, dst_terms, values, score, 0.0), dropout)


@inject_fault("apply_dropout", "repeats across heads")
def share_mask_across_heads(self, graph, weights):
    return apply_mask(weights, torch.rand(len(weights), 1), self.dropout)


@inject_fault("apply_dropout", "repeats across calls")
def share_mask_across_calls(self, graph, weights):
    return apply_mask(weights, torch.rand(weights.shape, generator=torch.Generator().manual_seed(1)), self.dropout)


@inject_fault("apply_dropout", "repeats across destinations")
def sample_mask_by_source(self, graph, weights):
    return apply_mask(weights, torch.rand(graph.num_src, weights.shape[1])[graph.src], self.dropout)


@inject_fault("apply_dropout", "repeats across")
def use_edge_plus_head_as_counter(self, graph, weights):
    edges, heads = weights.shape
    return apply_mask(
        weights, torch.rand(edges + heads)[torch.arange(edges)[:, None] + torch.arange(heads)], self.dropout
    )


@inject_fault("apply_dropout", "dropped together")
def share_mask_across_duplicates(self, graph, weights):
    return apply_mask(
        weights, torch.rand(graph.num_src, graph.num_dst, weights.shape[1])[graph.src, graph.dst], self.dropout
    )


@inject_fault("apply_dropout", "torch's generator")
def use_private_generator(self, graph, weights):
    generator = vars(self).setdefault("generator", torch.Generator())
    return apply_mask(weights, torch.rand(weights.shape, generator=generator), self.dropout)


@inject_fault("apply_dropout", "forward pass's mask")
def resample_mask_in_backward(self, graph, weights):
    gradient_path = hook_gradient(weights, lambda gradient: F.dropout(gradient, self.dropout)) - weights.detach()
    return F.dropout(weights.detach(), self.dropout) + gradient_path
