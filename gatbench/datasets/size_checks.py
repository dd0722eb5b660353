"""Rejects data that is too large, before it is allocated."""

import torch

from gatbench.errors import InputError, InsufficientMemoryError
from gatbench.graph import MAX_SIZE
from gatbench.runtime.devices import get_free_bytes

BYTES_PER_EDGE = 48  # two int64 ids: as parsed, as renumbered and as stored in the graph
BYTES_PER_NODE = 32  # id, label, split index and degree


def check_load_size(name: str, node_count: int = 0, edge_count: int = 0, value_count: int = 0) -> None:
    """Check that data of the given size can be loaded.

    Args:
        name: The subject of the error message.
        node_count: Number of nodes.
        edge_count: Number of edges.
        value_count: Number of float32 values, such as features.
    Raises:
        InputError: `node_count + edge_count` exceeds MAX_SIZE.
        InsufficientMemoryError: The estimated size exceeds the free host memory.
    """
    if node_count + edge_count > MAX_SIZE:
        raise InputError(
            f"{name} has {node_count + edge_count:,} nodes and edges, and the limit is {MAX_SIZE:,}. Use a subgraph."
        )
    required_bytes = BYTES_PER_NODE * node_count + BYTES_PER_EDGE * edge_count + 4 * value_count
    if required_bytes > (free_bytes := get_free_bytes(torch.device("cpu"))):
        raise InsufficientMemoryError(
            f"{name} needs about {required_bytes / 2**30:,.1f} GiB to load; {free_bytes / 2**30:,.1f} GiB is free. "
            "Use a subgraph, or store the features in a float32 .npy file, which is memory-mapped."
        )
