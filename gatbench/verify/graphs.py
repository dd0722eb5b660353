"""The test graphs of the conformance suite. Every generator is seeded, and most shuffle their edges.

The large graphs have few sources or few destinations, so that a kernel with a dense adjacency matrix can run them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gatbench.graph import Graph

# Kernels use tiles, and split long rows, at powers of two.
BOUNDARY_DEGREES = (*range(4), *(2**power + offset for power in range(3, 11) for offset in (-1, 0, 1)), 2048, 4099)


def _sample_ids(count: int, node_count: int, seed: int) -> Tensor:
    return torch.randint(node_count, (count,), generator=torch.Generator().manual_seed(seed))


def _sample_permutation(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def _make_shuffled_graph(src: Tensor, dst: Tensor, num_src: int, num_dst: int) -> Graph:
    order = _sample_permutation(len(src), seed=0)
    return Graph(src[order], dst[order], num_src, num_dst)


def make_irregular_graph() -> Graph:
    """Return an 11-node graph with duplicate edges and some self-loops. Nodes 0, 4, 7 and 10 have in-degree 0."""
    sources_of = {1: [0, 2, 2, 5], 2: [2], 3: [1, 3, 3, 8, 9], 5: [0, 1, 2, 3, 5, 8, 10], 6: [10], 8: [5, 9], 9: [8, 9]}
    src, dst = torch.tensor([(u, v) for v, sources in sources_of.items() for u in sources]).T
    return _make_shuffled_graph(src, dst, 11, 11)


def make_random_graph(num_src: int, num_dst: int, num_edges: int) -> Graph:
    """Return a graph with `num_edges` uniform edges, one of them from node `num_src - 1` to node `num_dst - 1`."""
    src, dst = _sample_ids(num_edges, num_src, seed=1), _sample_ids(num_edges, num_dst, seed=2)
    src[0], dst[0] = num_src - 1, num_dst - 1
    return _make_shuffled_graph(src, dst, num_src, num_dst)


def make_edgeless_graph(num_src: int, num_dst: int) -> Graph:
    """Return a graph with `num_src` sources, `num_dst` destinations and no edges."""
    return Graph([], [], num_src, num_dst)


def make_batch(sizes: Sequence[int]) -> Graph:
    """Return a batch of random graphs with the node counts `sizes` and two edges per node."""
    return Graph.batch(
        [make_random_graph(size, size, 2 * size) if size else make_edgeless_graph(0, 0) for size in sizes]
    )


def make_complete_graph(num_src: int, num_dst: int, copies: int = 1) -> Graph:
    """Return `copies` edges from each of `num_src` sources to each of `num_dst` destinations.

    The edges are sorted, so that a dropout mask that is periodic in the edge index is detectable.
    """
    dst, src = torch.cartesian_prod(torch.arange(num_dst), torch.arange(num_src)).repeat_interleave(copies, 0).T
    return Graph(src, dst, num_src, num_dst)


def make_two_hub_graph(num_nodes: int = 24, degree: int = 4200) -> Graph:
    """Return a graph of `num_nodes` nodes with `degree` random edges into node 1 and as many out of node 2."""
    src = torch.cat([_sample_ids(degree, num_nodes, seed=3), torch.full((degree,), 2)])
    dst = torch.cat([torch.full((degree,), 1), _sample_ids(degree, num_nodes - 1, seed=4)])
    return _make_shuffled_graph(src, dst, num_nodes, num_nodes)


def make_in_hub_graph() -> Graph:
    """Return a graph with one destination for each in-degree of `BOUNDARY_DEGREES`."""
    num_src, num_dst = max(BOUNDARY_DEGREES), len(BOUNDARY_DEGREES)
    in_degrees = torch.tensor(BOUNDARY_DEGREES)[_sample_permutation(num_dst, seed=5)]
    src = torch.cat([_sample_permutation(num_src, seed=degree)[:degree] for degree in in_degrees.tolist()])
    return _make_shuffled_graph(src, torch.repeat_interleave(in_degrees), num_src, num_dst)


def make_power_law_graph(num_nodes: int = 301, num_edges: int = 11_000) -> Graph:
    """Return a graph of `num_edges` edges with skewed in- and out-degrees, and then one self-loop per node."""
    src, dst = (
        _sample_permutation(num_nodes, seed)[_sample_ids(num_edges, num_nodes, seed) ** 3 // num_nodes**2]
        for seed in (6, 7)
    )
    return Graph(src, dst, num_nodes).with_self_loops()


def make_edge_mask(graph: Graph, has_masked_rows: bool) -> Tensor:
    """Return a random mask [edges] whose structure survives the shrinking of `graph`.

    In each row the first quarter of the edges is masked, which covers whole splits of a long row, and the middle edge
    is kept. With `has_masked_rows`, every edge of the first of each four non-empty rows is masked.
    """
    in_degrees, rank = count_degrees(graph)[0], rank_edges(graph.dst)
    degree = in_degrees[graph.dst]
    mask = (rank == degree // 2) | ((4 * rank >= degree) & (_sample_ids(graph.num_edges, 4, seed=9) > 0))
    return mask & ((in_degrees > 0).cumsum(0) % 4 != 1)[graph.dst] if has_masked_rows else mask


def rank_edges(nodes: Tensor) -> Tensor:
    """Return the index [edges] of each edge among the edges that have the same id in `nodes` [edges]."""
    sorted_nodes, order = nodes.sort(stable=True)
    return (torch.arange(len(nodes)) - torch.searchsorted(sorted_nodes, sorted_nodes))[order.argsort()]


def shuffle_edges(graph: Graph) -> Graph:
    """Return `graph` with its edges in a random order."""
    return _make_shuffled_graph(graph.src, graph.dst, graph.num_src, graph.num_dst)


def reverse_edges(graph: Graph) -> Graph:
    """Return `graph` with its sources and destinations exchanged."""
    return Graph(graph.dst, graph.src, graph.num_dst, graph.num_src)


def pad_to_square(graph: Graph) -> Graph:
    """Return `graph` with isolated nodes added until `num_src` equals `num_dst`."""
    return Graph(graph.src, graph.dst, max(graph.num_src, graph.num_dst))


def rewire_edges(graph: Graph) -> Graph:
    """Return a graph with the node and edge counts of `graph`, whose edges are spread evenly over the destinations."""
    if graph.num_edges == 0:
        return graph
    dst = (graph.num_dst - 1 - torch.arange(graph.num_edges)) % graph.num_dst
    return Graph(_sample_ids(graph.num_edges, graph.num_src, seed=8), dst, graph.num_src, graph.num_dst)


def replace_edges(graph: Graph, src: Tensor, dst: Tensor) -> Graph:
    """Return a graph with the nodes of `graph`, the edges `src` to `dst` (each [edges]) and an empty cache."""
    return Graph(src, dst, graph.num_src, graph.num_dst, graph.sizes)


def select_edges(graph: Graph, index: Tensor) -> Graph:
    """Return `graph` with only the edges that `index` selects. It is a boolean mask [edges] or edge indices."""
    return replace_edges(graph, graph.src[index], graph.dst[index])


def remove_duplicate_edges(graph: Graph) -> Graph:
    """Return `graph` with only the first copy of each edge."""
    pairs = dict.fromkeys(zip(graph.src.tolist(), graph.dst.tolist(), strict=True))
    return replace_edges(graph, *torch.tensor(list(pairs), dtype=torch.int64).view(-1, 2).T)


def count_degrees(graph: Graph) -> tuple[Tensor, Tensor]:
    """Return the in-degrees [num_dst] and the out-degrees [num_src] of `graph`."""
    return graph.dst.bincount(minlength=graph.num_dst), graph.src.bincount(minlength=graph.num_src)


def get_max_degrees(graph: Graph) -> tuple[int, int]:
    """Return the maximum in-degree and the maximum out-degree of `graph`; 0 if it has no nodes."""
    in_degree, out_degree = (int(degrees.max()) if len(degrees) else 0 for degrees in count_degrees(graph))
    return in_degree, out_degree
