"""Kernels with one injected fault each, registered with a substring of the cause that `verify` must report."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from gatbench import Graph
from gatbench.scores import widen
from tests.support.fault_injection.kernel import (
    CorrectKernel,
    attend_correctly,
    compute_row_max,
    hook_gradient,
    inject_fault,
    make_graph_like,
    read_as_contiguous,
    sum_by_node,
)

# The softmax


@inject_fault("compute_softmax", "outgoing edges")
def normalise_over_outgoing_edges(self, graph, logits):
    return CorrectKernel.compute_softmax(self, Graph(graph.dst, graph.src, graph.num_dst, graph.num_src), logits)


@inject_fault("compute_shift", "own maximum")
def omit_max_subtraction(self, graph, logits):
    return 0


@inject_fault("compute_shift", "own maximum")
def subtract_global_max(self, graph, logits):
    return logits.detach().max() if len(logits) else 0


@inject_fault("compute_shift", "own maximum")
def initialise_max_to_zero(self, graph, logits):
    return compute_row_max(graph.dst, logits, graph.num_dst, from_zero=True)[graph.dst]


@inject_fault("compute_softmax", "large or tied scores")
def clamp_logits(self, graph, logits):
    return CorrectKernel.compute_softmax(self, graph, logits.clamp(-30, 30))


@inject_fault("compute_denominator", "epsilon")
def add_epsilon_to_denominator(self, graph, exps):
    return CorrectKernel.compute_denominator(self, graph, exps) + 1e-9


@inject_fault("compute_denominator", "backward pass")
def detach_denominator(self, graph, exps):
    return CorrectKernel.compute_denominator(self, graph, exps).detach()


# The score


@inject_fault("compute_logits", "source term is used for both ends")
def use_source_term_twice(self, graph, src_terms, dst_terms, score):
    return score(src_terms[graph.src] + src_terms[graph.dst])


@inject_fault("compute_logits", "swapped")
def swap_terms(self, graph, src_terms, dst_terms, score):
    return score(dst_terms[graph.src] + src_terms[graph.dst])


@inject_fault("compute_logits", "slope is fixed at 0.2")
def hard_code_slope(self, graph, src_terms, dst_terms, score):
    return F.leaky_relu(src_terms[graph.src] + dst_terms[graph.dst], 0.2)


@inject_fault("compute_logits", "between 0 and 1", quick=False)
def compute_leaky_relu_as_max(self, graph, src_terms, dst_terms, score):
    t = src_terms[graph.src] + dst_terms[graph.dst]
    return torch.maximum(t, score.negative_slope * t)


@inject_fault("compute_logits", "score.weight.grad", score="gatv2")
def detach_score_weight(self, graph, src_terms, dst_terms, score):
    return CorrectKernel.compute_logits(self, graph, src_terms, dst_terms, replace(score, weight=score.weight.detach()))


@inject_fault("compute_logits", "score.bias.grad", score="mlp")
def detach_score_bias(self, graph, src_terms, dst_terms, score):
    return CorrectKernel.compute_logits(self, graph, src_terms, dst_terms, replace(score, bias=score.bias.detach()))


# The graph


@inject_fault("prepare_graph", "adds self-loops")
def add_self_loops_again(self, graph):
    loops = torch.arange(graph.num_dst)
    return make_graph_like(graph, torch.cat([graph.src, loops]), torch.cat([graph.dst, loops]))


@inject_fault("prepare_graph", "Duplicate edges are merged", score="const")
def merge_duplicate_edges(self, graph):
    return make_graph_like(graph, *torch.stack([graph.src, graph.dst]).unique(dim=1))


@inject_fault("prepare_graph", "edges are reversed")
def reverse_edges(self, graph):
    return make_graph_like(graph, graph.dst, graph.src)


@inject_fault("prepare_graph", "sorted")
def assume_sorted_edges(self, graph):
    return make_graph_like(graph, graph.src, graph.dst.sort().values)


@inject_fault("prepare_graph", "high in-degree")
def truncate_long_rows(self, graph):
    kept = torch.zeros(graph.num_edges, dtype=torch.bool)
    for node in graph.dst.unique():
        kept[(graph.dst == node).nonzero()[:1024]] = True
    return make_graph_like(graph, graph.src[kept], graph.dst[kept])


@inject_fault("prepare_graph", "many nodes", quick=False)
def truncate_ids_to_16_bits(self, graph):
    return make_graph_like(graph, graph.src % 2**16, graph.dst % 2**16)


@inject_fault("prepare_graph", "batch")
def assume_equal_graph_sizes(self, graph):
    size = max(graph.sizes[0], 1)
    kept = graph.src // size == graph.dst // size if len(graph.sizes) > 1 else slice(None)
    return make_graph_like(graph, graph.src[kept], graph.dst[kept])


@inject_fault("aggregate_values", "as many destinations as sources")
def assume_equal_node_counts(self, graph, weights, values):
    return torch.zeros_like(values).index_add(0, graph.dst, weights[..., None] * values[graph.src])


@inject_fault("__call__", "attends to every node")
def mask_with_large_negative_logit(self, graph, src_terms, dst_terms, values, score, dropout):
    counts = torch.zeros(graph.num_dst, graph.num_src, 1).index_put((graph.dst, graph.src), torch.ones(1), True)
    logits = torch.where(counts > 0, score(dst_terms[:, None] + src_terms) + counts.log(), -9e15)
    return torch.einsum("vuh,uhw->vhw", logits.softmax(1), values)


@inject_fault("aggregate_values", "in-degree 0")
def leave_empty_rows_uninitialised(self, graph, weights, values):
    out, nonempty_rows = CorrectKernel.aggregate_values(self, graph, weights, values), graph.dst.unique()
    return torch.empty_like(out).index_copy(0, nonempty_rows, out[nonempty_rows])


@inject_fault("aggregate_values", "in-degree 0")
def keep_stale_output_in_empty_rows(self, graph, weights, values):
    out, nonempty_rows = CorrectKernel.aggregate_values(self, graph, weights, values), graph.dst.unique()
    buffers = vars(self).setdefault("buffers", {})
    out = buffers.get((out.shape, out.dtype), torch.zeros_like(out)).index_copy(0, nonempty_rows, out[nonempty_rows])
    buffers[out.shape, out.dtype] = out.detach()
    return out


# State and memory


@inject_fault("prepare_graph", "earlier graph")
def cache_graph_by_counts(self, graph):
    return vars(self).setdefault("graphs", {}).setdefault((graph.num_src, graph.num_dst, graph.num_edges), graph)


def create_scratch_buffer(graph):
    return {}


@inject_fault("aggregate_values", "from one call to the next")
def save_weights_in_shared_buffer(self, graph, weights, values):
    scratch = graph.cached(create_scratch_buffer)
    scratch["weights"] = weights.detach()
    messages = values[graph.src]
    stale = hook_gradient(messages, lambda gradient: gradient * scratch["weights"][..., None]) - messages.detach()
    return sum_by_node(graph.dst, weights[..., None] * messages.detach() + stale, graph.num_dst)


@inject_fault("__call__", "writes to its inputs")
def overwrite_input(self, graph, src_terms, dst_terms, *other_arguments):
    out = attend_correctly(self, graph, src_terms, dst_terms.clone(), *other_arguments)
    dst_terms.data.zero_()
    return out


@inject_fault("__call__", "writes to its inputs")
def sort_graph_in_place(self, graph, *other_arguments):
    order = graph.dst.argsort(stable=True)
    graph.src.data[:], graph.dst.data[:] = graph.src[order], graph.dst[order]
    return attend_correctly(self, graph, *other_arguments)


@inject_fault("__call__", "strides or the alignment of its inputs")
def ignore_input_strides(self, graph, src_terms, dst_terms, values, *other_arguments):
    return attend_correctly(
        self,
        graph,
        src_terms,
        dst_terms,
        values + (read_as_contiguous(values.detach()) - values.detach()),
        *other_arguments,
    )


@inject_fault("__call__", "strides of the output gradient")
def ignore_gradient_strides(self, *arguments):
    return hook_gradient(attend_correctly(self, *arguments), read_as_contiguous)


@inject_fault("__call__", "only some inputs")
def skip_backward_unless_values_require_grad(self, graph, src_terms, dst_terms, values, *other_arguments):
    out = attend_correctly(self, graph, src_terms, dst_terms, values, *other_arguments)
    return out if values.requires_grad else out.detach()


@inject_fault("__call__", "share memory", score="gatv2")
def detach_aliased_values(self, graph, src_terms, dst_terms, values, *other_arguments):
    return attend_correctly(
        self, graph, src_terms, dst_terms, values.detach() if values is src_terms else values, *other_arguments
    )


@inject_fault("__call__", "second one")
def consume_buffer_in_backward(self, *arguments):
    factors = [0.5, 1]
    return hook_gradient(attend_correctly(self, *arguments), lambda gradient: gradient * factors.pop())


# Shapes and dtypes


@inject_fault("aggregate_values", "partial tile")
def omit_last_tile(self, graph, weights, values):
    return CorrectKernel.aggregate_values(self, graph, weights, values) * (
        torch.arange(values.shape[2]) < values.shape[2] // 4 * 4
    )


@inject_fault("__call__", "[num_dst, heads, width]")
def flatten_heads(self, *arguments):
    return attend_correctly(self, *arguments).flatten(1)


@inject_fault("__call__", "dtype and device of the values")
def return_half_as_float32(self, *arguments):
    return widen(attend_correctly(self, *arguments))


@inject_fault("compute_softmax", "float64's precision")
def compute_softmax_in_float32(self, graph, logits):
    return CorrectKernel.compute_softmax(self, graph, logits.float()).to(logits.dtype)


@inject_fault("__call__", "accumulate in float32")
def accumulate_in_half_precision(self, graph, src_terms, dst_terms, values, *other_arguments):
    out = attend_correctly(self, graph, src_terms, dst_terms, values, *other_arguments)
    # A running sum stops growing once it is 2 / eps times as large as each term.
    saturation_ratio = 2 / torch.finfo(values.dtype).eps / graph.dst.bincount(minlength=graph.num_dst)
    return out * saturation_ratio.clamp(max=1).to(out.dtype)[:, None, None]


# The bias keyword


@inject_fault("__call__", "including those of in-degree 0")
def omit_bias_in_empty_rows(self, graph, *other_arguments, bias=None):
    out = attend_correctly(self, graph, *other_arguments).clone()
    return out if bias is None else out + bias * (graph.dst.bincount(minlength=graph.num_dst) > 0)[:, None, None]


@inject_fault("__call__", "get its gradient")
def detach_bias(self, *arguments, bias=None):
    return attend_correctly(self, *arguments) + (0 if bias is None else bias.detach())


class OutputSavingIdentity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out):
        out = out.clone()
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient.view_as(*ctx.saved_tensors)


@inject_fault("__call__", "not saved for backward")
def save_output_for_backward(self, *arguments, bias=None):
    return OutputSavingIdentity.apply(attend_correctly(self, *arguments) + (0 if bias is None else bias))


@inject_fault("__call__", "contiguous result")
def return_head_major_output(self, *arguments, bias=None):
    return (
        (attend_correctly(self, *arguments) + (0 if bias is None else bias))
        .transpose(0, 1)
        .contiguous()
        .transpose(0, 1)
    )
