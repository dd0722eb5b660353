"""Neighbour sampling. A block is a bipartite graph from the nodes that a layer reads to the nodes that it computes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gatbench.errors import InputError
from gatbench.graph import MAX_SIZE, Graph
from gatbench.runtime.imports import import_dgl

ALL_NEIGHBOURS = -1


class InEdgeIndex(NamedTuple):
    """A graph in CSC format on the CPU: node v's incoming edges have the sources `src[offsets[v] : offsets[v + 1]]`."""

    offsets: Tensor  # int64 [num_dst + 1]
    src: Tensor  # int64 [edges]

    def get_degrees(self, nodes: Tensor) -> Tensor:
        """Return the in-degrees [count] of `nodes` [count]."""
        return self.offsets[nodes + 1] - self.offsets[nodes]

    def get_edges(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the edges into `nodes`: source ids [edges], and destination indices [edges] into `nodes`."""
        degrees = self.get_degrees(nodes)
        dst_indices = torch.repeat_interleave(degrees)
        offset_differences = self.offsets[nodes] - (degrees.cumsum(0) - degrees)
        return self.src[torch.arange(len(dst_indices)) + offset_differences[dst_indices]], dst_indices


def build_in_edge_index(graph: Graph) -> InEdgeIndex:
    """Return the CSC index of `graph`. Call it through `graph.cached`, so that it is built once."""
    src, dst = graph.src.cpu(), graph.dst.cpu()
    offsets = torch.bincount(dst + 1, minlength=graph.num_dst + 1).cumsum(0)
    return InEdgeIndex(offsets, src[dst.argsort(stable=True)])


def make_block(destinations: Tensor, src: Tensor, dst_indices: Tensor) -> tuple[Tensor, Graph]:
    """Build the block of the edges `src[i] → destinations[dst_indices[i]]`.

    Args:
        destinations: Distinct node ids [num_dst].
        src: Source node ids [edges].
        dst_indices: Indices [edges] into `destinations`.
    Returns:
        The node ids [num_src] of the block's sources, which start with `destinations`, and the block.
    """
    num_dst = len(destinations)
    unique_nodes, inverse = torch.cat([destinations, src]).unique(return_inverse=True)
    is_source_only = torch.ones(len(unique_nodes), dtype=torch.bool).index_fill_(0, inverse[:num_dst], False)
    local_ids = is_source_only.cumsum(0) + (num_dst - 1)
    local_ids[inverse[:num_dst]] = torch.arange(num_dst)
    sources = torch.cat([destinations, unique_nodes[is_source_only]])
    return sources, Graph(local_ids[inverse[num_dst:]], dst_indices, len(sources), num_dst)


def check_fanouts(fanouts: Sequence[int]) -> tuple[int, ...]:
    """Return `fanouts` as a tuple, or raise InputError unless it has one or more entries, each positive or -1."""
    if not fanouts or not all(0 < fanout <= MAX_SIZE or fanout == ALL_NEIGHBOURS for fanout in fanouts):
        raise InputError(
            f"fanout must give each layer a neighbour count from 1 to {MAX_SIZE:,}, or -1 for all neighbours, "
            f"got {list(fanouts)}."
        )
    return tuple(fanouts)


def check_node_ids(name: str, node_ids: Any, num_nodes: int) -> Tensor:
    """Validate a list of node ids.

    Args:
        name: The parameter's name, for the error message.
        node_ids: A tensor, array or list [count].
        num_nodes: The number of nodes in the graph.
    Returns:
        The ids as a contiguous int64 tensor on the CPU.
    Raises:
        InputError: Unless `node_ids` has one or more integers, all in [0, num_nodes).
    """
    nodes = torch.as_tensor(node_ids).cpu()
    if nodes.ndim != 1 or not len(nodes) or nodes.is_floating_point() or nodes.dtype == torch.bool:
        raise InputError(f"{name} must list one or more integer node ids, got {nodes.dtype} {list(nodes.shape)}.")
    min_id, max_id = int(nodes.min()), int(nodes.max())
    if min_id < 0 or max_id >= num_nodes:
        raise InputError(f"{name} must be node ids from 0 to {num_nodes - 1:,}, got ids from {min_id:,} to {max_id:,}.")
    return nodes.long().contiguous()


class Sampler:
    """Samples incoming edges uniformly without replacement, with DGL's sampler on the CPU.

    The graph is indexed once. After that, the time and memory of a sample are proportional to its size.

    Args:
        graph: A graph whose sources are its destinations.
        fanouts: For each layer, the maximum number of incoming edges of a node, or -1 for all.
        seed: Determines the sequence of samples.
    Raises:
        InputError: If `graph` is bipartite, or `fanouts` is invalid.
        Unsupported: If DGL is missing or cannot be loaded.
    """

    def __init__(self, graph: Graph, fanouts: Sequence[int], seed: int = 0) -> None:
        if graph.num_src != graph.num_dst:
            raise InputError(f"graph must have num_src equal to num_dst for sampling, got {graph}.")
        self.fanouts, self.device, self.num_nodes = check_fanouts(fanouts), graph.device, graph.num_src
        self._dgl_graph = graph.cached(_build_dgl_graph)
        self.set_seed(seed)

    def set_seed(self, seed: int) -> None:
        """Restart the sequence of samples from `seed`."""
        self._rng = np.random.default_rng(seed)

    def sample(self, seed_nodes: Any) -> tuple[Tensor, list[Graph]]:
        """Sample the blocks that compute the outputs of `seed_nodes`.

        Args:
            seed_nodes: Distinct node ids [count], as a tensor, array or list.
        Returns:
            The ids of the nodes whose features the first layer reads, and a new block for each layer, on the graph's
            device. A block's destinations are its first sources. Those of the last block are `seed_nodes`, in order.
        Raises:
            InputError: If `seed_nodes` is empty, or has an invalid or repeated id.
        """
        nodes = check_node_ids("seed_nodes", seed_nodes, self.num_nodes)
        if duplicate_count := len(nodes) - len(nodes.unique()):
            raise InputError(f"seed_nodes must be distinct, got {duplicate_count:,} repeated ids.")
        dgl, blocks = import_dgl(), []
        with _use_single_thread(dgl):
            dgl.seed(int(self._rng.integers(2**31)))
            for fanout in reversed(self.fanouts):
                frontier = dgl.sampling.sample_neighbors(
                    self._dgl_graph, nodes, fanout, copy_ndata=False, copy_edata=False
                )
                src, dst = frontier.edges()
                sorted_nodes, sort_indices = nodes.sort()
                nodes, block = make_block(nodes, src, sort_indices[torch.searchsorted(sorted_nodes, dst)])
                blocks.append(block.to(self.device))
        return nodes.to(self.device), blocks[::-1]


def _build_dgl_graph(graph: Graph) -> Any:
    """Return a DGL graph that shares the arrays of the CSC index of `graph`."""
    offsets, src = graph.cached(build_in_edge_index)
    return import_dgl().graph(("csc", (offsets, src, src[:0])), num_nodes=graph.num_src)


@contextmanager
def _use_single_thread(dgl: Any) -> Iterator[None]:
    """Limit DGL to one thread. It offsets each thread's seed by its start order, so more are not reproducible."""
    thread_count = dgl.utils.get_num_threads()
    dgl.utils.set_num_threads(1)
    try:
        yield
    finally:
        dgl.utils.set_num_threads(thread_count)
