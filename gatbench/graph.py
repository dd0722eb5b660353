"""The immutable graph that every variant receives."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatbench.errors import InputError, Unsupported
from gatbench.runtime.imports import CUDA_DGL, import_dgl

MAX_SIZE = 2**31 - 1  # kernels index nodes and edges, including added self-loops, with int32
# From this edge count on, `with_self_loops` rebuilds its edge list on demand instead of storing a second copy.
MIN_LAZY_SELF_LOOP_EDGES = 2**20


class Graph:
    """Directed edges `src[i] → dst[i]`. A graph is immutable, so formats derived from it are computed once.

    The constructor copies and validates the ids. On CUDA it synchronizes with the device once.

    Args:
        src: The source id of each edge: a list, array or tensor [edges] of integers.
        dst: The destination id of each edge, with the length and device of `src`.
        num_nodes: The number of source nodes.
        num_dst: The number of destination nodes, by default `num_nodes`. Self-loops and a single feature matrix
            identify the destinations with the first `num_dst` sources.
        sizes: The node count of each graph in a batch.

    Raises:
        InputError: If an id is not an integer or is out of range, a count exceeds `MAX_SIZE`, or `sizes` does not
            partition the graph.
    """

    src: Tensor  # int64 [edges]
    dst: Tensor  # int64 [edges]
    num_src: int
    num_dst: int
    sizes: tuple[int, ...]
    _loop_count: int | None = None  # the number of edges with src == dst, if it is known
    _cache: dict[Callable[[Graph], Any], Any]

    def __init__(
        self, src: Any, dst: Any, num_nodes: int, num_dst: int | None = None, sizes: Sequence[int] | None = None
    ) -> None:
        num_src = _check_count("num_nodes", num_nodes)
        num_dst = num_src if num_dst is None else _check_count("num_dst", num_dst)
        src, dst = _copy_integers("src", src), _copy_integers("dst", dst)
        if src.shape != dst.shape or src.device != dst.device:
            raise InputError(
                f"src and dst must have the same length and device, got {len(src):,} ids on {src.device} "
                f"and {len(dst):,} ids on {dst.device}."
            )
        _check_count("The number of edges and self-loops", src.numel() + num_dst)
        sizes = (num_src,) if sizes is None else _check_sizes(sizes, num_src, num_dst)
        self._set_fields(src, dst, num_src, num_dst, sizes)
        self._loop_count = self._check_edges() if src.numel() else 0

    def _set_fields(self, src: Tensor, dst: Tensor, num_src: int, num_dst: int, sizes: tuple[int, ...]) -> None:
        self.src, self.dst, self.num_src, self.num_dst, self.sizes = src, dst, num_src, num_dst, sizes
        self._cache = {}

    def _replace_edges(self, src: Tensor, dst: Tensor, loop_count: int | None = None) -> Graph:
        """Return a graph with the same nodes and the given edges, which are neither copied nor validated."""
        graph = object.__new__(Graph)
        graph._set_fields(src, dst, self.num_src, self.num_dst, self.sizes)
        graph._loop_count = loop_count
        return graph

    def _check_edges(self) -> int:
        """Validate the ids and return the self-loop count, with one transfer from the device."""
        statistics = [*self.src.aminmax(), *self.dst.aminmax(), (self.src == self.dst).sum()]
        if len(self.sizes) > 1 and self.num_src:
            sizes = torch.tensor(self.sizes).to(self.device, non_blocking=True)
            graph_indices = torch.repeat_interleave(sizes, output_size=self.num_src)
            # The ids are clamped because their range is checked only after the transfer.
            src_graphs, dst_graphs = (graph_indices[ids.clamp(0, self.num_src - 1)] for ids in self.edges())
            statistics.append((src_graphs != dst_graphs).sum())
        src_min, src_max, dst_min, dst_max, loop_count, *crossing_counts = torch.stack(statistics).tolist()
        for name, bounds, count in ("src", (src_min, src_max), self.num_src), ("dst", (dst_min, dst_max), self.num_dst):
            for bound in bounds:
                if not 0 <= bound < count:
                    raise InputError(f"{name} has node id {bound:,}, out of range for {count:,} nodes numbered from 0.")
        if any(crossing_counts):
            raise InputError(f"{crossing_counts[0]:,} edges connect two graphs of the batch. Correct or omit sizes.")
        return loop_count

    @classmethod
    def from_edge_index(cls, edge_index: Any, num_nodes: int | None = None, num_dst: int | None = None) -> Graph:
        """Return the graph of PyG's `edge_index`.

        Args:
            edge_index: [2, edges], with the source ids in row 0 and the destination ids in row 1.
            num_nodes: The number of source nodes, by default the largest id plus 1.
            num_dst: The number of destination nodes, by default `num_nodes`.

        Raises:
            InputError: If `edge_index` has another shape, or for the reasons that `Graph` lists.
        """
        edge_index = _to_tensor("edge_index", edge_index)
        if edge_index.ndim != 2 or len(edge_index) != 2:
            raise InputError(f"edge_index must have shape [2, edges], got {list(edge_index.shape)}.")
        if num_nodes is None:
            num_nodes = max(int(edge_index.long().max()) + 1, 0) if edge_index.numel() else 0
        return cls(edge_index[0], edge_index[1], num_nodes, num_dst)

    @classmethod
    def from_dgl(cls, g: Any) -> Graph:
        """Return the graph of the DGL graph, batch or block `g`, with its edges in the same order.

        Raises:
            InputError: If `g` is not a DGL graph with exactly one edge type.
        """
        if not hasattr(g, "canonical_etypes"):
            raise InputError(f"g must be a DGL graph, got {type(g).__name__}.")
        if len(g.canonical_etypes) != 1:
            raise InputError(f"g must have 1 edge type, got {len(g.canonical_etypes)}. Select one with g[etype].")
        sizes = g.batch_num_nodes().tolist() if g.is_homogeneous and g.batch_size > 1 else None
        src, dst = g.formats("coo").edges()  # a graph restricted to CSR cannot list its edges
        return cls(src, dst, g.num_src_nodes(), g.num_dst_nodes(), sizes)

    @classmethod
    def from_scipy(cls, matrix: Any) -> Graph:
        """Return the graph with an edge u → v for each non-zero entry [u, v] of `matrix` [num_src, num_dst].

        Raises:
            InputError: If `matrix` is not a 2-dimensional SciPy sparse matrix or numpy array.
        """
        if not (hasattr(matrix, "tocoo") or isinstance(matrix, np.ndarray)) or matrix.ndim != 2:
            raise InputError(f"matrix must be a 2-dimensional SciPy sparse matrix, got {type(matrix).__name__}.")
        src, dst = matrix.nonzero()
        return cls(src, dst, *matrix.shape)

    @classmethod
    def from_dense(cls, adj: Any) -> Graph:
        """Return the graph of the mask `adj` [N, N] or [B, N, N], where `adj[b, v, u] > 0` is an edge u → v.

        Raises:
            InputError: If `adj` is not a dense array of such a shape.
        """
        adj = _to_tensor("adj", adj)
        if adj.ndim not in (2, 3) or adj.shape[-1] != adj.shape[-2]:
            raise InputError(f"adj must have shape [N, N] or [B, N, N], got {list(adj.shape)}.")
        masks = adj if adj.ndim == 3 else adj[None]
        graph_count, size, _ = masks.shape
        graph_indices, dst, src = (masks > 0).nonzero(as_tuple=True)
        offsets = graph_indices * size
        return cls(offsets + src, offsets + dst, graph_count * size, sizes=[size] * graph_count)

    @classmethod
    def batch(cls, graphs: Sequence[Graph]) -> Graph:
        """Return the disjoint union of `graphs`, with their nodes numbered consecutively.

        Raises:
            InputError: Unless `graphs` holds at least one `Graph`, all on one device and with `num_src == num_dst`.
        """
        if not isinstance(graphs, Sequence) or not graphs:
            raise InputError(f"graphs must be a non-empty list of Graph objects, got {graphs!r}.")
        for index, graph in enumerate(graphs):
            if not isinstance(graph, Graph) or graph.num_src != graph.num_dst:
                raise InputError(f"graphs[{index}] must be a Graph with num_src == num_dst, got {graph!r}.")
            if graph.device != graphs[0].device:
                raise InputError(f"graphs[{index}] must be on {graphs[0].device} like graphs[0], got {graph.device}.")
        *offsets, node_count = accumulate((graph.num_src for graph in graphs), initial=0)
        src = torch.cat([graph.src + offset for graph, offset in zip(graphs, offsets, strict=True)])
        dst = torch.cat([graph.dst + offset for graph, offset in zip(graphs, offsets, strict=True)])
        return cls(src, dst, node_count, sizes=[size for graph in graphs for size in graph.sizes])

    def edges(self) -> tuple[Tensor, Tensor]:
        """Return `(src, dst)`. Unlike reading the attributes, this stores no edge list in a large self-loop graph."""
        return self.src, self.dst

    @property
    def num_edges(self) -> int:
        """The number of edges, counting duplicates."""
        return self.src.shape[0]

    @property
    def device(self) -> torch.device:
        """The device of the ids."""
        return self.src.device

    def to(self, device: torch.device | str) -> Graph:
        """Return a copy on `device`, or this graph if it is already there."""
        with torch.inference_mode(False):
            src = self.src.to(device)
            return self if src is self.src else self._replace_edges(src, self.dst.to(device), self._loop_count)

    def cached[Result](self, build: Callable[[Graph], Result]) -> Result:
        """Return `build(self)`, computed once. `build` is the cache key, so pass a module-level function."""
        if build in self._cache:
            return self._cache[build]
        if torch.compiler.is_compiling():
            result = build(self)
        elif torch._C._are_functorch_transforms_active():
            return build(self)  # tensors created inside a torch.func transform must not outlive it
        else:
            with torch.inference_mode(False):  # a later training step could not use inference tensors
                result = build(self)
        self._cache[build] = result
        return result

    def prepare_like(self, template: Graph) -> None:
        """Build every format that is cached on `template`, so that preparation can be timed separately."""
        for build, template_result in list(template._cache.items()):
            result = self.cached(build)
            if isinstance(template_result, Graph) and template_result is not template:
                result.prepare_like(template_result)

    def with_self_loops(self) -> Graph:
        """Return the graph of the edges that are not self-loops, in order, followed by one loop per destination.

        Raises:
            InputError: If `num_dst > num_src`.
        """
        return self.cached(_replace_self_loops)

    def as_dgl(self) -> Any:
        """Return the edges, in the same order, as a DGL block with int32 ids.

        Raises:
            Unsupported: If DGL is not installed, or was built without support for the graph's device.
        """
        return self.cached(_create_dgl_block)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": {}}

    def __repr__(self) -> str:
        return f"Graph(num_src={self.num_src}, num_dst={self.num_dst}, num_edges={self.num_edges})"


class _LazySelfLoopGraph(Graph):
    """The result of `with_self_loops` for a large graph. It stores its edges only once `src` or `dst` is read."""

    def __init__(self, base: Graph) -> None:
        self.num_src, self.num_dst, self.sizes, self._cache = base.num_src, base.num_dst, base.sizes, {}
        loop_count = int((base.src == base.dst).sum()) if base._loop_count is None else base._loop_count
        # A shallow copy: `base` caches this graph, so a reference to it would form a cycle.
        self._base = base._replace_edges(base.src, base.dst, loop_count)
        self._num_edges, self._loop_count = base.num_edges - loop_count + base.num_dst, base.num_dst

    def edges(self) -> tuple[Tensor, Tensor]:
        return self._cache.get(_get_edges) or build_self_loop_edges(self._base, self.num_dst)

    src = property(lambda self: self.cached(_get_edges)[0])  # type: ignore[assignment]
    dst = property(lambda self: self.cached(_get_edges)[1])  # type: ignore[assignment]
    num_edges = property(lambda self: self._num_edges)
    device = property(lambda self: self._base.device)


def build_self_loop_edges(graph: Graph, loop_count: int) -> tuple[Tensor, Tensor]:
    """Return `(src, dst)` of the edges that are not self-loops, then of a loop on each node below `loop_count`."""
    src, dst = graph.src, graph.dst
    if graph._loop_count != 0:
        mask = src != dst
        if graph._loop_count is None or mask.is_cpu:
            indices = mask.nonzero()[:, 0]
        else:
            indices = _find_true_indices(mask, graph.num_edges - graph._loop_count)
        src, dst = src.index_select(0, indices), dst.index_select(0, indices)
    loops = torch.arange(loop_count, device=graph.device)
    return torch.cat([src, loops]), torch.cat([dst, loops])


def _find_true_indices(mask: Tensor, true_count: int) -> Tensor:
    """Return the indices of the `true_count` true entries of `mask`, without the synchronization of `nonzero`."""
    return torch.searchsorted(mask.cumsum(0), torch.arange(1, true_count + 1, device=mask.device))


def _replace_self_loops(graph: Graph) -> Graph:
    if graph.num_dst > graph.num_src:
        raise InputError(
            f"Self-loops require num_dst <= num_src, got {graph.num_dst:,} destinations and {graph.num_src:,} "
            "sources. Pass self_loops=False."
        )
    if not torch.compiler.is_compiling() and graph.num_edges >= MIN_LAZY_SELF_LOOP_EDGES:
        return _LazySelfLoopGraph(graph)
    return graph._replace_edges(*build_self_loop_edges(graph, graph.num_dst), graph.num_dst)


def _get_edges(graph: Graph) -> tuple[Tensor, Tensor]:
    return graph.edges()


def _check_count(name: str, value: Any) -> int:
    """Return `value` as an int, or raise InputError unless it is an integer in [0, MAX_SIZE]."""
    try:
        if 0 <= (count := operator.index(value)) <= MAX_SIZE:
            return count
    except TypeError:
        pass
    raise InputError(f"{name} must be an integer from 0 to {MAX_SIZE:,}, got {value!r}.")


def _check_sizes(sizes: Any, num_src: int, num_dst: int) -> tuple[int, ...]:
    """Return `sizes` as a tuple, or raise InputError unless it partitions the nodes."""
    counts = tuple(_copy_integers("sizes", sizes).tolist())
    if min(counts, default=0) < 0:
        raise InputError(f"sizes must not be negative, got {min(counts):,}.")
    if sum(counts) != num_src:
        raise InputError(f"sizes must add up to num_nodes={num_src:,}, got a sum of {sum(counts):,}.")
    if len(counts) > 1 and num_dst != num_src:
        raise InputError(f"A batch requires num_dst == num_nodes, got {num_dst:,} and {num_src:,}. Omit num_dst.")
    return counts


def _to_tensor(name: str, value: Any) -> Tensor:
    """Return `value` as a strided real tensor, or raise InputError that names the parameter `name`."""
    try:
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.require(value, None, ["C", "W", "E"]))
    except (TypeError, ValueError) as error:
        received = "None" if value is None else f"a {type(value).__name__} that cannot be converted to one"
        raise InputError(f"{name} must be a rectangular numeric list, array or tensor, got {received}.") from error
    if tensor.layout != torch.strided or tensor.is_complex():
        raise InputError(f"{name} must be dense and real, got layout {tensor.layout} and dtype {tensor.dtype}.")
    return tensor


def _copy_integers(name: str, value: Any) -> Tensor:
    """Return an int64 copy of the vector `value`. Kernels do not check ids, so the caller must not share them."""
    with torch.inference_mode(False):
        tensor = _to_tensor(name, value)
        if tensor.ndim != 1 or (tensor.numel() and (tensor.is_floating_point() or tensor.dtype == torch.bool)):
            raise InputError(f"{name} must be a vector of integers, got {tensor.dtype} of shape {list(tensor.shape)}.")
        return tensor.to(torch.int64, copy=True)


def _create_dgl_block(graph: Graph) -> Any:
    dgl = import_dgl()
    try:
        block = dgl.create_block(tuple(ids.int() for ids in graph.edges()), graph.num_src, graph.num_dst)
    except dgl.DGLError as error:
        if graph.device.type == "cpu":
            raise
        raise Unsupported(f"The installed DGL does not support {graph.device.type}. For CUDA: {CUDA_DGL}") from error
    block.create_formats_()  # eagerly, so that it is timed as preparation
    return block
