"""Attention on edge ids that are unknown while the call is recorded: in `torch.compile`, export or a CUDA graph.

The operators `gatbench::attend_edges` and `gatbench::attend_edges_backward` take the ids as tensors, and look up the
prepared graph when they run. Their output shapes do not depend on the ids.
"""

import itertools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from gatbench.errors import Unsupported
from gatbench.graph import Graph, build_self_loop_edges
from gatbench.interop.prepared_graphs import is_capturing, prepare_captured_graph, prepare_graph
from gatbench.ops.attention import op
from gatbench.variants import fused

_GRAPH_SCHEMA = "Tensor key, Tensor src, Tensor dst, str self_loops, int call_site"
# The operators keep tensors between calls, which the memory pools of mode="reduce-overhead" do not allow.
_TAGS = [torch.Tag.pt2_compliant_tag, *filter(None, [getattr(torch.Tag, "cudagraph_unsafe", None)])]
_CALL_SITES = itertools.count(1)


class DeferredGraph(Graph):
    """The caller's ids [edges] for one call. `fused` validates and prepares them when its operator runs.

    For other variants, reading `src` or `dst` records an assertion that the ids are valid, and `cached` breaks the
    compiled graph to reach the prepared graph.

    Args:
        key: The tensor under which the prepared graph is stored.
        src: Source ids [edges].
        dst: Destination ids [edges].
        num_src: The number of source nodes.
        num_dst: The number of destination nodes.
        self_loops: "keep" for the edges as given; "append" for those followed by a loop on each id that is both a
            source and a destination; "replace" to also remove the given loops, which rules out edge inputs.
    """

    def __init__(
        self, key: Tensor, src: Tensor, dst: Tensor, num_src: int, num_dst: int, self_loops: str = "keep"
    ) -> None:
        self.key, self.given_src, self.given_dst, self.self_loops = key, src, dst, self_loops
        self.num_src, self.num_dst, self.sizes, self._cache = num_src, num_dst, (num_src,), {}

    def edges(self) -> tuple[Tensor, Tensor]:
        src, dst = self.given_src.long(), self.given_dst.long()
        is_valid = (src >= 0) & (src < self.num_src) & (dst >= 0) & (dst < self.num_dst)
        torch._assert_async(is_valid.all(), "A node id is out of range for the row counts of the features.")
        if self.self_loops == "keep":
            return src, dst
        change_loops = _append_self_loops if self.self_loops == "append" else _replace_self_loops
        return change_loops(self._replace_edges(src, dst)).edges()

    @property
    def src(self) -> Tensor:  # type: ignore[override]
        return self.edges()[0]

    @property
    def dst(self) -> Tensor:  # type: ignore[override]
        return self.edges()[1]

    @property
    def num_edges(self) -> int:
        if self.self_loops == "replace":
            return self.src.shape[0]
        return self.given_src.shape[0] + (count_new_self_loops(self) if self.self_loops == "append" else 0)

    @property
    def device(self) -> torch.device:
        return self.given_src.device

    @torch.compiler.disable
    def cached[Result](self, build: Callable[[Graph], Result]) -> Result:
        if is_capturing(self.given_src):
            raise Unsupported('Only variant="fused" can prepare its graph inside a CUDA graph.')
        graph = prepare_graph((self.key,), self.given_src, self.given_dst, self.num_src, self.num_dst)
        return _apply_self_loops(graph, self.self_loops).cached(build)

    def with_self_loops(self, self_loops: str = "replace") -> "DeferredGraph":
        """Return the graph of the given ids with another value of `self_loops`."""
        return DeferredGraph(self.key, self.given_src, self.given_dst, self.num_src, self.num_dst, self_loops)

    def apply_attention(self, out_bias: Tensor | None, *fields: Any) -> Tensor:
        """Return attention plus `out_bias`, for the `fields` of `op.ARGUMENTS_SCHEMA`."""
        call_site = _allocate_call_site() if torch.compiler.is_compiling() else 0
        graph_arguments = self.key, self.given_src, self.given_dst, self.self_loops, call_site
        return torch.ops.gatbench.attend_edges.default(*graph_arguments, out_bias, *fields)[0]


def count_new_self_loops(graph: Graph) -> int:
    """Return the number of ids that are both a source and a destination, without a guard on symbolic sizes."""
    return cast("int", torch.sym_min(graph.num_src, graph.num_dst))


def replace_self_loops(graph: Graph) -> Graph:
    """Return the cached `graph.with_self_loops()`. With more destinations than sources, each source gets a loop."""
    return graph.with_self_loops() if graph.num_dst <= graph.num_src else graph.cached(_replace_self_loops)


def _apply_self_loops(graph: Graph, self_loops: str) -> Graph:
    if self_loops == "keep":
        return graph
    return graph.cached(_append_self_loops) if self_loops == "append" else replace_self_loops(graph)


def _replace_self_loops(graph: Graph) -> Graph:
    return graph._replace_edges(*build_self_loop_edges(graph, count_new_self_loops(graph)))


def _append_self_loops(graph: Graph) -> Graph:
    loops = torch.arange(count_new_self_loops(graph), device=graph.device)
    return graph._replace_edges(torch.cat([graph.src, loops]), torch.cat([graph.dst, loops]))


@torch.compiler.assume_constant_result
def _allocate_call_site() -> int:
    return next(_CALL_SITES)


def _prepare_segments(graph_arguments: tuple[Any, ...], fields: tuple[Any, ...], is_backward: bool) -> list[Any]:
    """Return the segments by destination, and with `is_backward` also those by source."""
    (key, src, dst, self_loops, call_site), arguments = graph_arguments, op.parse_arguments(*fields)
    num_src, num_dst = arguments.values.shape[0], arguments.dst_terms.shape[0]
    if is_capturing(src):
        captured = prepare_captured_graph(key, src, dst, num_src, num_dst, call_site)
        by_dst = captured.get_segments_by_destination(self_loops)
        return [by_dst, captured.get_segments_by_source(self_loops)] if is_backward else [by_dst]
    graph = _apply_self_loops(prepare_graph((key,), src, dst, num_src, num_dst, call_site), self_loops)
    with_ids = any(tensor is not None for tensor in (arguments.seed, *arguments.edges))
    segments = [fused.get_segments_by_destination(graph, with_ids)]
    return [*segments, fused.get_segments_by_source(graph, with_ids)] if is_backward else segments


def _run_forward(*operator_arguments: Any) -> tuple[Tensor, Tensor]:
    (*graph_arguments, out_bias), fields = operator_arguments[: -op.FIELD_COUNT], operator_arguments[-op.FIELD_COUNT :]
    (by_dst,) = _prepare_segments(tuple(graph_arguments), fields, is_backward=False)
    return op.run_forward(by_dst, out_bias, *fields, clears_stats=True)


def _run_backward(*operator_arguments: Any) -> list[Tensor]:
    *graph_arguments, grad, stats = operator_arguments[: -op.FIELD_COUNT]
    fields = operator_arguments[-op.FIELD_COUNT :]
    by_dst, by_src = _prepare_segments(tuple(graph_arguments), fields, is_backward=True)
    return op.run_backward(by_dst, by_src, grad, stats, *fields)


def _register_operator(name: str, parameters: str, result: str, function: Any, fake: Any) -> None:
    """Register an operator. `torch.library.custom_op` accepts no tags in torch 2.4."""
    schema = f"({_GRAPH_SCHEMA}, {parameters}, {op.ARGUMENTS_SCHEMA}) -> {result}"
    torch.library.define(f"gatbench::{name}", schema, tags=_TAGS)
    torch.library.impl(f"gatbench::{name}", "default", torch.compiler.disable(function))
    torch.library.register_fake(f"gatbench::{name}", fake)


_register_operator("attend_edges", "Tensor? out_bias", "(Tensor, Tensor)", _run_forward, op.trace_forward)
_register_operator("attend_edges_backward", "Tensor grad, Tensor stats", "Tensor[]", _run_backward, op.trace_backward)
op.register_gradients("attend_edges", torch.ops.gatbench.attend_edges_backward.default)
