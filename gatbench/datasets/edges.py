"""Packs edges into single integers, which sort and compare quickly, to find edges and to change their direction."""

import numpy as np

from gatbench.datasets.size_checks import check_load_size
from gatbench.graph import Graph
from gatbench.runtime.validation import check_choice

DIRECTIONS = ("as-given", "reversed", "symmetric")


def pack_edges(src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """Return the int64 keys `src << 32 | dst` for the node indices `src` and `dst`, all [edges]."""
    keys = src.astype(np.int64)
    keys <<= 32
    keys |= dst
    return keys


def unpack_edges(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the source and destination indices in `keys`, the result of `pack_edges`."""
    return keys >> 32, keys & 0xFFFFFFFF


def sort_unique(keys: np.ndarray) -> np.ndarray:
    """Sort `keys` in place and return its distinct values. np.unique hashes instead, which is much slower here."""
    keys.sort()
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return keys[is_first]


class EdgeLookup:
    """Finds edges of `graph`, which is on the CPU, by their endpoints."""

    def __init__(self, graph: Graph) -> None:
        keys = pack_edges(graph.src.numpy(), graph.dst.numpy())
        self._order = keys.argsort(kind="stable")
        self._sorted_keys = keys[self._order]

    def find_first_indices(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """Return the index of the first edge `src[i] → dst[i]` for each i, or -1 if the graph has none."""
        keys = pack_edges(src, dst)
        positions = self._sorted_keys.searchsorted(keys).clip(max=len(self._order) - 1)
        return np.where(self._sorted_keys[positions] == keys, self._order[positions], -1)

    def find_distinct_indices(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """Return the index of each edge of a subgraph. The k-th copy of a duplicate edge gets the graph's k-th copy."""
        keys = pack_edges(src, dst)
        order = keys.argsort(kind="stable")
        keys, indices = keys[order], np.empty_like(order)
        copy_numbers = np.arange(len(keys)) - keys.searchsorted(keys)
        indices[order] = self._order[self._sorted_keys.searchsorted(keys) + copy_numbers]
        return indices


def orient_edges(graph: Graph, direction: str) -> Graph:
    """Apply an edge direction.

    Args:
        graph: A graph on the CPU.
        direction: One of DIRECTIONS.
    Returns:
        The graph. For "symmetric" it has each edge once in either direction, sorted by source.
    Raises:
        InputError: `direction` is unknown.
    """
    if check_choice("direction", direction, DIRECTIONS) == "as-given":
        return graph
    src, dst = graph.src.numpy(), graph.dst.numpy()
    if direction == "reversed":
        return Graph(dst, src, graph.num_src, sizes=graph.sizes)
    check_load_size("The symmetric graph", graph.num_src, 2 * graph.num_edges)
    keys = sort_unique(np.concatenate([pack_edges(src, dst), pack_edges(dst, src)]))
    return Graph(*unpack_edges(keys), graph.num_src, sizes=graph.sizes)


def orient_edge_features(graph: Graph, features: np.ndarray, oriented: Graph, direction: str) -> tuple[np.ndarray, int]:
    """Reorder edge features as `orient_edges` reordered the edges.

    In a symmetric graph, u → v has the features of the first edge u → v of `graph`, or else of the first edge v → u.

    Args:
        graph: A graph on the CPU.
        features: [edges, edge_features], in the order of `graph`.
        oriented: The result of `orient_edges(graph, direction)`.
        direction: One of DIRECTIONS.
    Returns:
        The features in the order of `oriented`, and the number of removed duplicates whose features were different.
    """
    if direction != "symmetric":
        return features, 0
    check_load_size("The symmetric graph's edge features", edge_count=oriented.num_edges, value_count=3 * features.size)
    lookup, src, dst = EdgeLookup(graph), oriented.src.numpy(), oriented.dst.numpy()
    indices = lookup.find_first_indices(src, dst)
    is_added = indices < 0
    indices[is_added] = lookup.find_first_indices(dst[is_added], src[is_added])
    first_copies = lookup.find_first_indices(graph.src.numpy(), graph.dst.numpy())
    return features[indices], int((features != features[first_copies]).any(axis=1).sum())
