"""Ablations: steps that leave out a part of attention. They are never ranked."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gatbench.graph import Graph
from gatbench.ops.linear import slice_rows
from gatbench.runtime.imports import import_dgl
from gatbench.variants.registry import Attend


def skip_attention(
    graph: Graph,
    src_terms: Tensor,
    dst_terms: Tensor,
    values: Tensor,
    *_: Any,
    edge_terms: Any = None,
    edge_values: Any = None,
) -> Tensor:
    """Return each destination's own values, [num_dst, heads, width], so that a step times all but attention."""
    return slice_rows(values, graph.num_dst)


def sum_neighbours(
    graph: Graph,
    src_terms: Tensor,
    dst_terms: Tensor,
    values: Tensor,
    *_: Any,
    edge_terms: Any = None,
    edge_values: Any = None,
) -> Tensor:
    """Return the sum of the neighbours' values, [num_dst, heads, width]: attention without scores or softmax."""
    return import_dgl().ops.copy_u_sum(graph.as_dgl(), values)


ABLATIONS: dict[str, Attend] = {"no_attention": skip_attention, "neighbour_sum": sum_neighbours}
for _ablation in ABLATIONS.values():  # they read neither the score nor the edge inputs, so they accept all of them
    _ablation.supports_dot = _ablation.supports_edge_projection = True  # type: ignore[attr-defined]
