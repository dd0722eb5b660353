"""Exact inference in bounded memory: one layer at a time, over chunks of destinations with all of their edges."""

import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from gatbench.graph import Graph
from gatbench.nn.model import GAT
from gatbench.runtime.huge_pages import trim_heap
from gatbench.training.sampling import InEdgeIndex, build_in_edge_index, check_node_ids, make_block

MAX_CHUNK_NODES = 1024
MAX_CHUNK_EDGES = 2**15  # a node with a larger in-degree forms a chunk by itself


@torch.no_grad()
def infer(model: GAT, graph: Graph, features: Tensor, nodes: Tensor, depth: int | None = None) -> Tensor:
    """Compute `model(graph, features)[nodes]` in evaluation mode.

    Each layer is computed only for the nodes that the next layer reads. Hidden outputs are stored in temporary files,
    so memory holds one chunk and a few integers for each node.

    Args:
        model: The model, on any device. Its training mode is restored afterwards.
        graph: The whole graph, on the CPU.
        features: [num_nodes, in_features], on the CPU. It may be memory-mapped.
        nodes: The ids [count] of the output nodes, in any order. They may repeat.
        depth: The number of layers to apply, or None for all.
    Returns:
        The output [count, out_features] of the last applied layer, on the CPU.
    Raises:
        InputError: If `nodes` is empty, or is not a list of node ids of `graph`.
    """
    in_edges = graph.cached(build_in_edge_index)
    # A block needs distinct destinations, or it would not recognise their self-loops.
    unique_nodes, inverse = check_node_ids("nodes", nodes, graph.num_dst).unique(return_inverse=True)
    layer_destinations = [unique_nodes]
    for _ in range((len(model.layers) if depth is None else depth) - 1):
        layer_destinations.insert(0, _add_neighbours(in_edges, layer_destinations[0]))
    was_training = model.training
    model.eval()
    try:
        inputs, input_nodes = features, None
        for layer_index, destinations in enumerate(layer_destinations[:-1]):
            chunks = _apply_layer(model, layer_index, in_edges, destinations, inputs, input_nodes)
            inputs, input_nodes = _spill_chunks(chunks), destinations
        chunks = _apply_layer(model, len(layer_destinations) - 1, in_edges, unique_nodes, inputs, input_nodes)
        return torch.cat(list(chunks))[inverse]
    finally:
        model.train(was_training)


def _split_nodes(in_edges: InEdgeIndex, nodes: Tensor) -> Iterator[Tensor]:
    """Yield consecutive slices of `nodes` within `MAX_CHUNK_NODES` and `MAX_CHUNK_EDGES`."""
    start = 0
    while start < len(nodes):
        chunk = nodes[start : start + MAX_CHUNK_NODES]
        node_count = max(1, int((in_edges.get_degrees(chunk).cumsum(0) <= MAX_CHUNK_EDGES).sum()))
        yield chunk[:node_count]
        start += node_count


def _add_neighbours(in_edges: InEdgeIndex, nodes: Tensor) -> Tensor:
    """Return the sorted union of `nodes` and the sources of their incoming edges."""
    mask = torch.zeros(len(in_edges.offsets) - 1, dtype=torch.bool).index_fill_(0, nodes, True)
    for chunk in _split_nodes(in_edges, nodes):
        mask[in_edges.get_edges(chunk)[0]] = True
    return mask.nonzero()[:, 0]


def _apply_layer(
    model: GAT,
    layer_index: int,
    in_edges: InEdgeIndex,
    destinations: Tensor,
    inputs: Tensor,
    input_nodes: Tensor | None,
) -> Iterator[Tensor]:
    """Yield a layer's output in chunks. `inputs` has a row for each of the sorted `input_nodes` (None: all nodes)."""
    device = next(model.parameters()).device
    for chunk in _split_nodes(in_edges, destinations):
        sources, block = make_block(chunk, *in_edges.get_edges(chunk))
        x = inputs.index_select(0, sources if input_nodes is None else torch.searchsorted(input_nodes, sources))
        yield model.apply_layer(layer_index, block.to(device), x.to(device)).cpu()
        del x, block
        trim_heap()  # allocation sizes differ in every chunk, which fragments the heap


def _spill_chunks(chunks: Iterable[Tensor]) -> Tensor:
    """Concatenate `chunks` in a memory-mapped temporary file, which is deleted with the returned tensor."""
    with tempfile.TemporaryFile() as file:
        # Use write(), not the mapping: on a full disk it raises OSError, whereas the mapping would raise SIGBUS.
        for chunk in chunks:
            file.write(chunk.contiguous().view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_numpy(np.memmap(file, mode="r+")).view(chunk.dtype).view(-1, chunk.shape[1])
