"""Converts the `edge_index` of a PyG layer to a `Graph`, and adds the layer's self-loops to it and to `edge_attr`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatbench.errors import InputError, Unsupported
from gatbench.graph import Graph, build_self_loop_edges
from gatbench.interop.deferred_graph import DeferredGraph, count_new_self_loops, replace_self_loops
from gatbench.interop.graph_cache import UncheckedGraph, get_cached_graph
from gatbench.nn.self_loops import FillValue, fill_self_loops


class AttributedGraph(NamedTuple):
    """A graph and its per-edge tensors, in its edge order."""

    graph: Graph
    edge_attr: Tensor | None  # [edges, edge_features]
    edge_mask: Tensor | None = None  # [edges]; False for each removed edge that is still in `graph`


def convert_edge_index(edge_index: Any, num_src: int, num_dst: int, device: torch.device) -> Graph:
    """Return the graph of a dense `edge_index`, an `EdgeIndex` or a sparse adjacency matrix [num_dst, num_src].

    Raises:
        Unsupported: If `edge_index` has another form, is not on `device`, or does not fit the node counts.
    """
    return get_cached_graph((edge_index,), *_get_edge_ids(edge_index, num_src, num_dst, device), num_src, num_dst)


def add_self_loops(
    graph: Graph, edge_attr: Tensor | None, fill_value: FillValue | None, returns_weights: bool
) -> AttributedGraph:
    """Replace the self-loops as PyG does, with one for each id that is both a source and a destination.

    Args:
        graph: The result of `convert_edge_index`.
        edge_attr: [edges, edge_features].
        fill_value: The features of the new loops, as in PyG.
        returns_weights: Whether the caller will compute a weight for each edge.

    Raises:
        Unsupported: If `fill_value` is invalid.
    """
    edge_mask, loop_count = None, count_new_self_loops(graph)
    if isinstance(graph, UncheckedGraph):
        looped_graph: Graph = UncheckedGraph(*build_self_loop_edges(graph, loop_count), graph.num_src, graph.num_dst)
    elif not isinstance(graph, DeferredGraph):
        looped_graph = replace_self_loops(graph)
    elif edge_attr is None and not returns_weights:
        looped_graph = graph.with_self_loops()
    else:
        # The shapes must not depend on the ids, so the given loops stay and are masked. For `fill_value` they enter
        # an additional destination, which gets no loop.
        looped_graph, src, dst = graph.with_self_loops("append"), graph.given_src, graph.given_dst
        is_kept = src != dst
        edge_mask = torch.cat([is_kept, is_kept.new_ones(loop_count)])
        graph = UncheckedGraph(src, torch.where(is_kept, dst, graph.num_dst), graph.num_src, graph.num_dst + 1)
        graph._loop_count = 0
    if edge_attr is not None:
        try:
            edge_attr = fill_self_loops(graph, edge_attr, 1.0 if fill_value is None else fill_value, loop_count)
        except InputError as error:
            raise Unsupported(str(error)) from error
    return AttributedGraph(looped_graph, edge_attr, edge_mask)


def _get_edge_ids(edge_index: Any, num_src: int, num_dst: int, device: torch.device) -> tuple[Tensor, Tensor]:
    if not isinstance(edge_index, Tensor):
        raise Unsupported(f"its edge_index is a {type(edge_index).__name__}, not a torch tensor")
    if edge_index.device != device:
        raise Unsupported(f"its edge_index is on {edge_index.device} and its features are on {device}")
    if edge_index.layout != torch.strided:
        is_supported = edge_index.layout == torch.sparse_csr or (edge_index.is_sparse and edge_index.is_coalesced())
        if not is_supported or edge_index.shape != (num_dst, num_src):
            raise Unsupported(f"its sparse adjacency is not a CSR or coalesced COO matrix [{num_dst}, {num_src}]")
        dst, src = edge_index.to_sparse_coo().indices()
        return src, dst
    ids = edge_index
    if hasattr(edge_index, "as_tensor"):  # PyG's EdgeIndex, which can store its own size
        ids, (row_count, column_count) = edge_index.as_tensor(), edge_index.sparse_size()  # type: ignore[attr-defined]
        if row_count not in (None, num_src) or column_count not in (None, num_dst):
            raise Unsupported("the size of its EdgeIndex differs from the row counts of its features")
    if ids.ndim != 2 or ids.shape[0] != 2 or ids.dtype not in (torch.int64, torch.int32):
        raise Unsupported("its edge_index is not [2, edges] of int64 or int32")
    src, dst = ids.unbind()
    return src, dst
