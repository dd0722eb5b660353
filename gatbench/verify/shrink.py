"""Minimises the graph of a failing case, by removing ever shorter ranges of nodes and edges (delta debugging)."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gatbench.graph import Graph
from gatbench.verify.cases import Case
from gatbench.verify.diagnosis import CheckCase
from gatbench.verify.graphs import select_edges
from gatbench.verify.results import Mismatch

TIMEOUT_SECONDS = 6.0
RANGES_PER_LENGTH = 8  # in a long list most ranges give the same outcome, so only a sample is tested


def shrink_graph(check_case: CheckCase, case: Case, mismatch: Mismatch) -> tuple[Case, Mismatch]:
    """Remove nodes and edges while the case still fails in the same way, for at most `TIMEOUT_SECONDS`.

    Args:
        check_case: Runs the kernel on a case.
        case: The failing case.
        mismatch: Its outcome.
    Returns:
        The smallest failing case found, and `mismatch` with the symptom of that case.
    """
    deadline = time.monotonic() + TIMEOUT_SECONDS

    def accept_if_failing(graph: Graph) -> bool:
        nonlocal case, mismatch
        # Many kernels fail on an edgeless graph for an unrelated reason, which would mask this failure.
        if time.monotonic() > deadline or (case.graph.num_edges and not graph.num_edges):
            return False
        outcome = check_case(smaller_case := replace(case, graph=graph))
        if not isinstance(outcome, Mismatch) or outcome.subject != mismatch.subject:
            return False
        case, mismatch = smaller_case, replace(mismatch, symptom=outcome.symptom)
        return True

    def remove_ranges(count_attribute: str, select_items: Callable[[Graph, Tensor], Graph]) -> None:
        length = getattr(case.graph, count_attribute)
        while length and time.monotonic() < deadline:
            item_count = getattr(case.graph, count_attribute)
            starts = range(0, item_count, length)
            if item_count > 4 * RANGES_PER_LENGTH:
                starts = starts[:: max(1, len(starts) // RANGES_PER_LENGTH)]
            masks = ((torch.arange(item_count) - start) // length != 0 for start in starts)
            if not any(accept_if_failing(select_items(case.graph, mask)) for mask in masks):
                length //= 2

    previous_case = None
    while case is not previous_case:
        previous_case = case
        if case.graph.num_src == case.graph.num_dst:
            remove_ranges("num_src", lambda graph, mask: _select_nodes(graph, mask, mask))
        else:
            remove_ranges("num_dst", lambda graph, mask: _select_nodes(graph, mask.new_ones(graph.num_src), mask))
            remove_ranges("num_src", lambda graph, mask: _select_nodes(graph, mask, mask.new_ones(graph.num_dst)))
        remove_ranges("num_edges", select_edges)
    return case, mismatch


def _select_nodes(graph: Graph, src_mask: Tensor, dst_mask: Tensor) -> Graph:
    """Return the subgraph induced by `src_mask` [num_src] and `dst_mask` [num_dst], renumbered from 0."""
    edge_mask = src_mask[graph.src] & dst_mask[graph.dst]
    src, dst = (src_mask.cumsum(0) - 1)[graph.src[edge_mask]], (dst_mask.cumsum(0) - 1)[graph.dst[edge_mask]]
    sizes = [int(graph_mask.sum()) for graph_mask in src_mask.split(list(graph.sizes))]
    return Graph(src, dst, int(src_mask.sum()), int(dst_mask.sum()), sizes)
