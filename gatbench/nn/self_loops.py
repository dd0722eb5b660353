"""The edge features of a graph whose self-loops are replaced, as PyG's `remove_self_loops` and `add_self_loops` do."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gatbench.errors import InputError
from gatbench.graph import Graph
from gatbench.ops.linear import is_plain_cpu
from gatbench.runtime.huge_pages import allocate_tensor
from gatbench.scores import widen

type FillValue = float | Tensor | str

# PyG's names, and those of `scatter_reduce`.
REDUCTIONS = {
    "mean": "mean",
    "sum": "sum",
    "add": "sum",
    "min": "amin",
    "amin": "amin",
    "max": "amax",
    "amax": "amax",
    "mul": "prod",
}


def check_fill_value(fill_value: FillValue, feature_count: int) -> None:
    """Raise InputError unless `fill_value` is a number, a key of `REDUCTIONS`, or a tensor [feature_count]."""
    if isinstance(fill_value, Tensor):
        if fill_value.ndim > 2 or (fill_value.ndim and fill_value.shape[-1] not in (1, feature_count)):
            raise InputError(f"A tensor fill_value must be [{feature_count}], got {list(fill_value.shape)}.")
    elif not (fill_value in REDUCTIONS if isinstance(fill_value, str) else isinstance(fill_value, int | float)):
        raise InputError(
            f"fill_value must be a number, a tensor or one of {', '.join(REDUCTIONS)}, got {fill_value!r}."
        )


def fill_self_loops(
    graph: Graph, edge_attr: Tensor, fill_value: FillValue = "mean", loop_count: int | None = None
) -> Tensor:
    """Return the edge features of `graph.with_self_loops()`: those of the other edges in order, then one per loop.

    Args:
        graph: The edges, before the self-loops are replaced.
        edge_attr: [edges, edge_features].
        fill_value: The features of each new loop. A key of `REDUCTIONS` reduces those of the edges that enter the
            node, without its former loops. A node without such edges gets 0, or 1 for "mul".
        loop_count: The number of nodes that get a loop, by default `graph.num_dst`.

    Raises:
        InputError: If `fill_value` is invalid, or `edge_attr` does not have one row for each edge.
    """
    if edge_attr.ndim != 2 or edge_attr.shape[0] != graph.num_edges:
        raise InputError(f"edge_attr must be [{graph.num_edges}, edge_features], got {list(edge_attr.shape)}.")
    feature_count = edge_attr.shape[1]
    check_fill_value(fill_value, feature_count)
    loop_count = graph.num_dst if loop_count is None else loop_count
    reduction = REDUCTIONS[fill_value] if isinstance(fill_value, str) else None
    if reduction in ("sum", "mean") and is_plain_cpu(edge_attr) and edge_attr.numel():
        return _AppendSumsFunction.apply(edge_attr, graph, loop_count, reduction == "mean")
    dst = graph.dst
    if (edge_ids := graph.cached(_find_non_loop_edges)) is not None:
        edge_attr, dst = edge_attr.index_select(0, edge_ids), dst.index_select(0, edge_ids)
    if reduction is not None:
        loop_attr = _reduce_by_destination(edge_attr, dst, graph.num_dst, reduction)[:loop_count]
    elif isinstance(fill_value, int | float):
        loop_attr = edge_attr.new_full((loop_count, feature_count), fill_value)
    else:
        assert isinstance(fill_value, Tensor)
        loop_attr = fill_value.to(edge_attr).expand(loop_count, feature_count)
    return torch.cat([edge_attr, loop_attr.to(edge_attr.dtype)])


def _find_non_loop_edges(graph: Graph) -> Tensor | None:
    """Return the ids of the edges that are not self-loops, or None if the graph is known to have no self-loop."""
    return None if graph._loop_count == 0 else (graph.src != graph.dst).nonzero()[:, 0]


def _reduce_by_destination(edge_attr: Tensor, dst: Tensor, num_dst: int, reduction: str) -> Tensor:
    """Return the `reduction` [num_dst, edge_features] of `edge_attr` for each `dst`, in float32 or wider."""
    edge_attr = widen(edge_attr)
    initial = edge_attr.new_full((num_dst, edge_attr.shape[1]), float(reduction == "prod"))
    if reduction not in ("sum", "mean"):
        indices = dst[:, None].expand_as(edge_attr)
        return initial.scatter_reduce(0, indices, edge_attr, reduction, include_self=reduction == "prod")
    sums = initial.index_add(0, dst, edge_attr)
    if reduction == "sum":
        return sums
    return sums / dst.new_zeros(num_dst).index_add(0, dst, torch.ones_like(dst)).clamp(min=1)[:, None]


def _group_by_destination(graph: Graph) -> tuple[Tensor, Tensor]:
    """Return the int32 ids of the edges that are not self-loops, sorted by destination, and offsets [num_dst + 1]."""
    edge_ids = graph.cached(_find_non_loop_edges)
    dst = graph.dst if edge_ids is None else graph.dst[edge_ids]
    order, in_degrees = dst.int().argsort(stable=True), dst.bincount(minlength=graph.num_dst)
    return (order if edge_ids is None else edge_ids[order]).int(), F.pad(in_degrees.cumsum(0), (1, 0)).int()


class _AppendSumsFunction(torch.autograd.Function):
    """`fill_self_loops` for "sum" and "mean" on the CPU, where `embedding_bag` is much faster than `index_add`."""

    @staticmethod
    def forward(ctx: Any, edge_attr: Tensor, graph: Graph, loop_count: int, is_mean: bool) -> Tensor:
        edge_ids, (sorted_ids, offsets) = graph.cached(_find_non_loop_edges), graph.cached(_group_by_destination)
        edge_attr, kept_count = edge_attr.detach().contiguous(), len(sorted_ids)
        out = allocate_tensor(edge_attr, kept_count + loop_count, edge_attr.shape[1])
        if edge_ids is None:
            out[:kept_count] = edge_attr
        else:
            torch.index_select(edge_attr, 0, edge_ids, out=out[:kept_count])
        sums = F.embedding_bag(sorted_ids, edge_attr, offsets, mode="sum", include_last_offset=True)
        ctx.graph, ctx.kept_count = graph, kept_count
        ctx.divisors = offsets.diff()[:loop_count, None].clamp(min=1) if is_mean else 1
        torch.div(sums[:loop_count], ctx.divisors, out=out[kept_count:])
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        graph, grad_kept, grad_loops = ctx.graph, grad_output[: ctx.kept_count], grad_output[ctx.kept_count :]
        grad_sums = F.pad(grad_loops / ctx.divisors, (0, 0, 0, graph.num_dst - grad_loops.shape[0]))
        if (edge_ids := graph.cached(_find_non_loop_edges)) is None:
            return grad_kept + grad_sums.index_select(0, graph.dst), None, None, None
        grad_kept = grad_kept + grad_sums.index_select(0, graph.dst[edge_ids])
        grad_edges = grad_kept.new_zeros(graph.num_edges, grad_kept.shape[1])
        return grad_edges.index_put((edge_ids,), grad_kept), None, None, None
