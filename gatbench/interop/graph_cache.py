"""The cache from a PyG `edge_index` or a DGL graph to its `Graph`. An entry is freed together with its key."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatbench.errors import InputError, Unsupported
from gatbench.graph import Graph
from gatbench.interop.deferred_graph import DeferredGraph
from gatbench.interop.prepared_graphs import is_capturing, prepare_graph


class UncheckedGraph(Graph):
    """The caller's ids [edges] for one call, neither copied nor validated.

    Use it only with torch's indexing operators, which check every id.
    """

    def __init__(self, src: Tensor, dst: Tensor, num_src: int, num_dst: int) -> None:
        self._set_fields(src.long(), dst.long(), num_src, num_dst, (num_src,))


def get_dgl_cache_keys(graph: Any) -> tuple[object, ...]:
    """Return the `keys` of `get_cached_graph` for the DGL `graph`."""
    # The DGLGraph object may be new in each call. `local_var` preserves the first key, and `g[etype]` the second.
    return graph._graph, graph._edge_frames[0]


def get_cached_graph(keys: Sequence[object], src: Tensor, dst: Tensor, num_src: int, num_dst: int) -> Graph:
    """Return a `Graph` with the given edges, from the cache if possible.

    A key only selects a candidate, whose ids are then compared with `src` and `dst`, because version counters
    miss writes through numpy, DLPack and `.data`. `prepared_graphs` describes the comparison.

    Args:
        keys: Objects of the caller. The graph stays cached while any of them is alive.
        src: Source ids [edges].
        dst: Destination ids [edges].
        num_src: The number of source nodes.
        num_dst: The number of destination nodes.

    Returns:
        The graph. Inside a torch.func transform, whose tensors cannot be cached, it is an `UncheckedGraph`.
        During CUDA graph capture, and under `torch.compile` or export if the first key is a tensor, it is a
        `DeferredGraph`.

    Raises:
        Unsupported: If the ids are invalid.
    """
    if torch._C._are_functorch_transforms_active():
        return UncheckedGraph(src, dst, num_src, num_dst)
    is_compiling = torch.compiler.is_compiling()
    if (is_compiling and isinstance(keys[0], Tensor)) or (not is_compiling and is_capturing(src)):
        return DeferredGraph(keys[0] if isinstance(keys[0], Tensor) else src, src, dst, num_src, num_dst)
    try:
        return (_prepare_graph_eagerly if is_compiling else prepare_graph)(keys, src, dst, num_src, num_dst)
    except InputError as error:
        raise Unsupported(str(error).rstrip(".")) from error


_prepare_graph_eagerly = torch.compiler.disable(prepare_graph)
