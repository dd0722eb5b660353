"""Finds the likely cause of a failure: removes one feature of the case at a time, and tests whether it still fails."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gatbench.graph import Graph
from gatbench.verify import graphs
from gatbench.verify.cases import Case, format_dtype
from gatbench.verify.results import COUNTS_ASSUMED_EQUAL, WRONG_EDGE_ORDER, Mismatch, Outcome

type CheckCase = Callable[[Case], Outcome]
type Simplification = Callable[[Case], Case | None]

MAX_SHORT_DEGREE = 16
MAX_SMALL_NODE_COUNT = 2048

# For each field of a case, in the order of removal: the cause if the case passes when that field has its default.
CAUSES_BY_FIELD = {
    "dropout": "It fails only with dropout. The backward pass must use the forward pass's mask and its 1 / (1 - p).",
    "interleaved_calls": "It keeps state from one call to the next: a cached result, or a buffer that calls share.",
    "backward_twice": "The backward pass overwrites its saved tensors, so a second one (retain_graph=True) is wrong.",
    "changed_in_place": "With a bias keyword it must return a new tensor: not a view, and not saved for backward.",
    "addends": "It fails with a large bias or residual, or a saturated ELU. The output has lost the precision of the "
    "aggregate, so the backward pass must not recover the aggregate from it. exp must not overflow in ELU.",
    "residual": "It fails with a residual, which is added before the activation, needs a gradient, and may be x.",
    "elu": "It fails with ELU, which is applied last and scales every gradient.",
    "concat": "It fails when heads are averaged. The mean precedes the bias, and divides the gradient by heads.",
    "bias": "The bias must be added to every destination, including those of in-degree 0, and get its gradient.",
    "gradients": "It fails when only some inputs, or none, require gradients.",
    "shared": "It fails when inputs share memory. The gradient of each use must be added exactly once.",
    "shared_edges": "It fails when edge_terms and edge_values are one object, or share their features. The gradient "
    "of each use must be added exactly once.",
    "constant_edge_features": "It fails when the features of an EdgeProjection require no gradient.",
    "edge_features": "It fails at this number of edge features.",
    "edge_layout": "It ignores the strides or the alignment of its edge inputs, which may be expanded views.",
    "layout": "It ignores the strides or the alignment of its inputs.",
    "gradient_layout": "It ignores the strides of the output gradient, which is expanded after sum() and mean().",
    "slope": "It assumes a fixed negative_slope, or one between 0 and 1.",
    "scale": "It assumes a fixed or a positive scale. Call score.get_scale(term_size).",
    "term_size": "It assumes that term_size equals the width of the values.",
    "terms": "It fails on large or tied scores. Subtract each row's own maximum before exp. A global maximum, or a "
    "running maximum that starts from 0, is not enough.",
    "shape": "It fails at this number of heads or this width. Check the last, partial tile.",
    "poison_memory": "It reads or returns uninitialised memory.",
}
LAYER_CAUSES_BY_FIELD = CAUSES_BY_FIELD | {
    "changed_in_place": "After an in-place change of the output, the backward pass must be correct or raise "
    "autograd's error. Keep the output only through ctx.save_for_backward, and do not return a view."
}
PROJECTION_CAUSE = "It fails when {} is an EdgeProjection, which stands for features @ weight[head].T."
# (field, value, simpler value, cause if the case passes with the simpler value), in the order of removal.
EDGE_SIMPLIFICATIONS = (
    ("edge_mask", "rows", "edges", "A node whose edges are all masked must aggregate zeros and get finite gradients."),
    ("edge_mask", "edges", "none", "It fails with edge_mask, which excludes edges from the softmax and its maximum."),
    ("edge_weight", True, False, "It fails with edge_weight, which multiplies α after the softmax, and may be 0."),
    ("edge_values", "projection", "tensor", PROJECTION_CAUSE.format("edge_values")),
    ("edge_values", "tensor", "none", "It fails with edge_values, which is added to the values of the source."),
    ("edge_terms", "projection", "tensor", PROJECTION_CAUSE.format("edge_terms")),
    ("edge_terms", "tensor", "none", "It fails with edge_terms, which is added to the terms of the source."),
)
UNSORTED_EDGES = "It assumes that edges are sorted by destination. They may have any order."
CAUSES_BY_DTYPE = {
    torch.float64: "It has less than float64's precision: a float32 constant or buffer, or an epsilon in the "
    "denominator of the softmax.",
    torch.float16: "It fails in float16 but not in float32. Softmax and sums must accumulate in float32.",
    torch.bfloat16: "It fails in bfloat16 but not in float32. Softmax and sums must accumulate in float32.",
}


def find_cause(check_case: CheckCase, case: Case, mismatch: Mismatch) -> tuple[Case, Mismatch]:
    """Find the features of a failing case that its failure depends on.

    Args:
        check_case: Runs the kernel on a case.
        case: The failing case.
        mismatch: Its outcome.
    Returns:
        The simplest case that still fails, and its mismatch with `cause` set.
    """
    if not isinstance(check_case(case), Mismatch):
        cause = "It passed on a rerun: a race between threads, uninitialised memory, or state from earlier calls."
        return case, replace(mismatch, cause=cause, is_fatal=True)
    causes = []
    for simplify_case, cause in _generate_simplifications(case):
        if (simpler_case := simplify_case(case)) is None:
            continue
        outcome = check_case(simpler_case)
        if outcome is None:
            causes.append(cause)
        elif isinstance(outcome, Mismatch):
            case, mismatch = simpler_case, outcome
            if mismatch.is_fatal:
                break
    if case.edge_keywords and mismatch.subject.endswith(".grad"):  # the causes of edge inputs describe the output
        causes.insert(0, _get_generic_cause(case, mismatch))
    return case, replace(mismatch, cause=mismatch.cause or " ".join(causes) or _get_generic_cause(case, mismatch))


def _get_generic_cause(case: Case, mismatch: Mismatch) -> str:
    """Return the cause of a failure that depends on no feature of the case."""
    if mismatch.kills_worker:
        return "It crashes its process on basic input, most likely by reading or writing out of bounds."
    if mismatch.subject.endswith(".grad"):
        return f"The output is correct, but the backward pass omits or miscomputes {mismatch.subject}."
    return f"It fails on basic {format_dtype(case.dtype)} input, and the failure matches no known bug."


def _generate_simplifications(case: Case) -> Iterator[tuple[Simplification, str]]:
    """Generate functions that remove one feature, each with its cause. They return None if the feature is absent."""
    for name, cause in (LAYER_CAUSES_BY_FIELD if case.is_layer else CAUSES_BY_FIELD).items():
        yield partial(_reset_field, name, getattr(case.reset_options(), name)), cause
    for name, value, simpler_value, cause in EDGE_SIMPLIFICATIONS:
        yield partial(_simplify_edge_input, name, value, simpler_value), cause
    yield partial(_reset_field, "dtype", torch.float32), CAUSES_BY_DTYPE.get(case.dtype, "")
    causes_by_transform = {
        _remove_batch_sizes: "It fails on a batch. graph.sizes may be unequal, and may be 0.",
        _reduce_node_count: "It fails only with many nodes: a narrow index type, or a grid or buffer of fixed size.",
        _cap_in_degrees: "It fails only at a high in-degree.",
        _cap_out_degrees: "It fails only at a high out-degree.",
        _equalise_node_counts: COUNTS_ASSUMED_EQUAL,
        _remove_duplicate_edges: "It fails on duplicate edges. Each copy must count.",
        _remove_self_loops: "It fails on self-loops.",
        _connect_empty_destinations: "A node of in-degree 0 must aggregate zeros and get finite gradients, "
        "not 0 / 0 or stale output.",
        _connect_unused_sources: "A node of out-degree 0 must get a zero gradient from the aggregation.",
        _sort_edges: WRONG_EDGE_ORDER if case.edge_keywords else UNSORTED_EDGES,
    }
    for transform, cause in causes_by_transform.items():
        yield partial(_transform_graph, transform), cause


def _reset_field(name: str, default: Any, case: Case) -> Case | None:
    # If the failure needs extreme addends, removing an addend would pass for that reason and add a false cause.
    if getattr(case, name) == default or (case.addends != "normal" and name in ("bias", "residual")):
        return None
    return replace(case, **{name: default})


def _simplify_edge_input(name: str, value: Any, simpler_value: Any, case: Case) -> Case | None:
    is_shared = case.shared_edges != "nothing" and name in ("edge_terms", "edge_values")
    return None if is_shared or getattr(case, name) != value else replace(case, **{name: simpler_value})


def _transform_graph(transform: Callable[[Graph], Graph], case: Case) -> Case | None:
    graph = transform(case.graph)
    return None if _is_same_graph(graph, case.graph) else replace(case, graph=graph)


def _is_same_graph(graph: Graph, other: Graph) -> bool:
    has_same_counts = (graph.sizes, graph.num_dst) == (other.sizes, other.num_dst)
    return has_same_counts and torch.equal(graph.src, other.src) and torch.equal(graph.dst, other.dst)


def _remove_batch_sizes(graph: Graph) -> Graph:
    return Graph(graph.src, graph.dst, graph.num_src, graph.num_dst)


def _has_many_nodes(graph: Graph) -> bool:
    return max(graph.num_src, graph.num_dst) > MAX_SMALL_NODE_COUNT


def _reduce_node_count(graph: Graph) -> Graph:
    """Take the node ids modulo `MAX_SMALL_NODE_COUNT`, which preserves high degrees."""
    if not _has_many_nodes(graph):
        return graph
    num_src, num_dst = min(graph.num_src, MAX_SMALL_NODE_COUNT), min(graph.num_dst, MAX_SMALL_NODE_COUNT)
    return Graph(graph.src % num_src, graph.dst % num_dst, num_src, num_dst)


def _find_excess_edges(nodes: Tensor) -> Tensor:
    """Return a mask [edges] of the edges after the first `MAX_SHORT_DEGREE` of each node in `nodes` [edges]."""
    return graphs.rank_edges(nodes) >= MAX_SHORT_DEGREE


def _cap_in_degrees(graph: Graph) -> Graph:
    """Redirect the excess edges of each destination to new destinations, which preserves the out-degrees."""
    is_excess = _find_excess_edges(graph.dst)
    excess_count = int(is_excess.sum())
    if excess_count == 0 or len(graph.sizes) > 1 or _has_many_nodes(graph):
        return graph
    dst = graph.dst.masked_scatter(is_excess, graph.num_dst + torch.arange(excess_count) // MAX_SHORT_DEGREE)
    num_dst = int(dst.max()) + 1
    return Graph(graph.src, dst, num_dst if graph.num_src == graph.num_dst else graph.num_src, num_dst)


def _cap_out_degrees(graph: Graph) -> Graph:
    if not _find_excess_edges(graph.src).any():
        return graph
    return graphs.reverse_edges(_cap_in_degrees(graphs.reverse_edges(graph)))


def _equalise_node_counts(graph: Graph) -> Graph:
    return graph if graph.num_src == graph.num_dst or _has_many_nodes(graph) else graphs.pad_to_square(graph)


def _has_hubs(graph: Graph) -> bool:
    """Return whether a high degree remains. The failure then needs it, so removing edges would add a false cause."""
    return max(graphs.get_max_degrees(graph)) > MAX_SHORT_DEGREE


def _remove_duplicate_edges(graph: Graph) -> Graph:
    return graph if _has_hubs(graph) else graphs.remove_duplicate_edges(graph)


def _remove_self_loops(graph: Graph) -> Graph:
    return graph if _has_hubs(graph) else graphs.select_edges(graph, graph.src != graph.dst)


def _connect_empty_destinations(graph: Graph) -> Graph:
    if graph.num_src == 0 or len(graph.sizes) > 1 or _has_many_nodes(graph):
        return graph
    empty_rows = (graphs.count_degrees(graph)[0] == 0).nonzero()[:, 0]
    src, dst = torch.cat([graph.src, (empty_rows + 1) % graph.num_src]), torch.cat([graph.dst, empty_rows])
    return Graph(src, dst, graph.num_src, graph.num_dst)


def _connect_unused_sources(graph: Graph) -> Graph:
    if len(graph.sizes) > 1:
        return graph
    return graphs.reverse_edges(_connect_empty_destinations(graphs.reverse_edges(graph)))


def _sort_edges(graph: Graph) -> Graph:
    return graphs.select_edges(graph, (graph.dst * graph.num_src + graph.src).argsort())
