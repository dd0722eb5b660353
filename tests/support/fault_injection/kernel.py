"""A correct `attend` in overridable steps, and the decorators that register a subclass with one injected fault."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from gatbench import Graph
from gatbench.scores import widen


class InjectedFault(NamedTuple):
    """A faulty kernel class, a substring of its expected cause, and the arguments of `verify` that expose it."""

    kernel_class: type
    cause: str
    score: str = "gat"
    quick: bool = True


FAULTS = {}


def sum_by_node(nodes, per_edge, node_count):
    return per_edge.new_zeros(node_count, *per_edge.shape[1:]).index_add(0, nodes, per_edge)


def compute_row_max(nodes, logits, node_count, from_zero=False):
    zeros = logits.new_zeros(node_count, logits.shape[1])
    return zeros.scatter_reduce(0, nodes[:, None].expand_as(logits), logits.detach(), "amax", include_self=from_zero)


class CorrectKernel:
    """Computes attention with one method per step, so that a subclass can override one step."""

    def __call__(self, graph, src_terms, dst_terms, values, score, dropout):
        self.dropout, graph = dropout, self.prepare_graph(graph)
        logits = self.compute_logits(graph, widen(src_terms), widen(dst_terms), score)
        weights = self.apply_dropout(graph, self.compute_softmax(graph, logits))
        return self.aggregate_values(graph, weights, widen(values)).to(values.dtype)

    def prepare_graph(self, graph):
        return graph

    def compute_logits(self, graph, src_terms, dst_terms, score):
        return score(src_terms[graph.src] + dst_terms[graph.dst])

    def compute_shift(self, graph, logits):
        return compute_row_max(graph.dst, logits, graph.num_dst)[graph.dst]

    def compute_denominator(self, graph, exps):
        return sum_by_node(graph.dst, exps, graph.num_dst)

    def compute_softmax(self, graph, logits):
        exps = (logits - self.compute_shift(graph, logits)).exp()
        return exps / self.compute_denominator(graph, exps)[graph.dst]

    def apply_dropout(self, graph, weights):
        return F.dropout(weights, self.dropout)

    def aggregate_values(self, graph, weights, values):
        return sum_by_node(graph.dst, weights[..., None] * values[graph.src], graph.num_dst)


attend_correctly = CorrectKernel.__call__


def inject_fault(step, cause, registry=FAULTS, base_class=CorrectKernel, **options):
    """Return a decorator that adds to `registry` a subclass of `base_class` whose method `step` is the function."""

    def register_fault(method):
        kernel_class = type(method.__name__, (base_class,), {step: method})
        registry[method.__name__] = InjectedFault(kernel_class, cause, **options)
        return method

    return register_fault


def make_graph_like(graph, src, dst):
    return Graph(src, dst, graph.num_src, graph.num_dst)


def hook_gradient(tensor, transform):
    """Return a view of `tensor` whose gradient passes through `transform`."""
    tensor = tensor.view_as(tensor)
    if tensor.requires_grad:
        tensor.register_hook(transform)
    return tensor


def read_as_contiguous(tensor):
    """Return the values that a kernel reads from the data pointer of `tensor` if it ignores the strides."""
    memory = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
    return memory[(tensor.storage_offset() + torch.arange(tensor.numel())) % len(memory)].view(tensor.shape)
