"""Attention computed edge by edge in plain torch. In float64 it is the reference for every other variant."""

from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gatbench.edge_inputs import NO_EDGE_INPUTS, EdgeInputs, EdgeProjection
from gatbench.graph import Graph
from gatbench.ops.autograd_modes import is_transform_active
from gatbench.scores import Score, widen

CHUNK_ELEMENTS = 2**25  # the element count of one chunk's [edges, heads, width] tensor


def compute_weights(
    graph: Graph, src_terms: Tensor, dst_terms: Tensor, score: Score, dropout: float, edges: EdgeInputs = NO_EDGE_INPUTS
) -> Tensor:
    """Return dropout(α) · edge_weight [edges, heads], in the graph's edge order and in float32 or wider.

    The arguments are those of `attend`. A masked edge has weight 0.
    """
    src, dst = graph.src, graph.dst
    node_terms = widen(src_terms).index_select(0, src), widen(dst_terms).index_select(0, dst)
    logits = score.compute_logits(*node_terms, _widen_edge_input(edges.edge_terms))
    zeros = logits.new_zeros(graph.num_dst, logits.shape[1])
    if edges.edge_mask is not None:
        logits = torch.where(edges.edge_mask[:, None], logits, -torch.inf)
    row_max = zeros.scatter_reduce(0, dst[:, None].expand_as(logits), logits.detach(), "amax", include_self=False)
    if edges.edge_mask is not None:  # a row whose edges are all masked has the maximum -inf and the sum 0
        row_max = torch.where(row_max == -torch.inf, 0, row_max)
    exponentials = (logits - row_max.index_select(0, dst)).exp()
    row_sum = zeros.index_add(0, dst, exponentials)
    weights = F.dropout(exponentials / torch.where(row_sum == 0, 1, row_sum).index_select(0, dst), dropout)
    return weights if edges.edge_weight is None else weights * edges.edge_weight


def sum_messages(
    graph: Graph, weights: Tensor, values: Tensor, edge_values: Tensor | EdgeProjection | None = None
) -> Tensor:
    """Compute `out[v] = Σ weights[e] · (values[u] + edge_values[e])` over the edges e: u → v.

    A large graph is processed in chunks of edges, whose messages are recomputed in the backward pass.

    Args:
        graph: The edges.
        weights: [edges, heads].
        values: [num_src, heads, width].
        edge_values: [edges, heads, width].

    Returns:
        [num_dst, heads, width], in float32 or wider.
    """
    weights, values = widen(weights), widen(values)

    def sum_chunk(src: Tensor, dst: Tensor, chunk_weights: Tensor, values: Tensor, chunk: EdgeInputs) -> Tensor:
        messages, addend = values.index_select(0, src), _widen_edge_input(chunk.edge_values)
        messages = chunk_weights[..., None] * (messages if addend is None else messages + addend)
        return messages.new_zeros(graph.num_dst, *values.shape[1:]).index_add(0, dst, messages)

    edges = EdgeInputs(edge_values=edge_values)
    if (chunk_size := _get_chunk_size(graph, values)) is None:
        return sum_chunk(graph.src, graph.dst, weights, values, edges)

    def sum_range(start: int) -> Tensor:
        indices = slice(start, start + chunk_size)
        tensors = graph.src[indices], graph.dst[indices], weights[indices], values
        return checkpoint(sum_chunk, *tensors, edges.map_edges(lambda tensor: tensor[indices]), use_reentrant=False)

    return sum(map(sum_range, range(chunk_size, graph.num_edges, chunk_size)), sum_range(0))


def attend_with_weights(
    graph: Graph,
    src_terms: Tensor,
    dst_terms: Tensor,
    values: Tensor,
    score: Score,
    dropout: float,
    edges: EdgeInputs = NO_EDGE_INPUTS,
) -> tuple[Tensor, Tensor]:
    """Compute `attend`, with its edge keywords in `edges`, and also return the result of `compute_weights`.

    Returns:
        The output [num_dst, heads, width] and the weights [edges, heads], both with the dtype of `values`. The output
        is computed from the returned weights, so it can be differentiated with respect to them.
    """
    weights = compute_weights(graph, src_terms, dst_terms, score, dropout, edges).to(values.dtype)
    return sum_messages(graph, weights, values, edges.edge_values).to(values.dtype), weights


def attend(
    graph: Graph,
    src_terms: Tensor,
    dst_terms: Tensor,
    values: Tensor,
    score: Score,
    dropout: float,
    *,
    edge_terms: Tensor | EdgeProjection | None = None,
    edge_values: Tensor | EdgeProjection | None = None,
    edge_weight: Tensor | None = None,
    edge_mask: Tensor | None = None,
) -> Tensor:
    """Compute the formula of `gatbench.edge_inputs`.

    A large graph is processed in chunks of destinations, each of which is recomputed in the backward pass.

    Args:
        graph: The edges. No self-loops are added.
        src_terms: [num_src, heads], or [num_src, heads, term_size] for a score with vector terms.
        dst_terms: [num_dst, heads], or [num_dst, heads, term_size].
        values: [num_src, heads, width].
        score: The function from terms to logits.
        dropout: The probability of dropping an attention weight.
        edge_terms: [edges, heads] or [edges, heads, term_size], as the nodes' terms.
        edge_values: [edges, heads, width].
        edge_weight: [edges, heads].
        edge_mask: [edges] of bool. True keeps the edge.

    Returns:
        [num_dst, heads, width], with the dtype of `values`. A destination without unmasked edges gets zeros.
    """

    def attend_chunk(chunk: Graph, src_terms: Tensor, dst_terms: Tensor, values: Tensor, edges: EdgeInputs) -> Tensor:
        weights = compute_weights(chunk, src_terms, dst_terms, score, dropout, edges)
        return sum_messages(chunk, weights, values, edges.edge_values).to(values.dtype)

    edges = EdgeInputs(edge_terms, edge_values, edge_weight, edge_mask)
    if (chunk_size := _get_chunk_size(graph, values, src_terms)) is None:
        return attend_chunk(graph, src_terms, dst_terms, values, edges)
    chunk_indices = torch.bincount(graph.dst, minlength=graph.num_dst).cumsum(0) // chunk_size
    outputs, start = [], 0
    for node_count in chunk_indices.unique_consecutive(return_counts=True)[1].tolist():
        end = start + node_count
        mask = (graph.dst >= start) & (graph.dst < end)
        chunk = Graph(graph.src[mask], graph.dst[mask] - start, graph.num_src, node_count)
        operands = src_terms, dst_terms[start:end], values, edges.map_edges(itemgetter(mask))
        outputs.append(checkpoint(attend_chunk, chunk, *operands, use_reentrant=False))
        start = end
    return torch.cat(outputs)


attend.supports_dot = attend.supports_edge_projection = True  # type: ignore[attr-defined]


def _widen_edge_input(value: Tensor | EdgeProjection | None) -> Tensor | None:
    """Return an optional edge input as a tensor in float32 or wider."""
    if isinstance(value, EdgeProjection):
        value = EdgeProjection(widen(value.features), widen(value.weight)).to_tensor()
    return None if value is None else widen(value)


def _get_chunk_size(graph: Graph, *node_tensors: Tensor) -> int | None:
    """Return the edge count of a chunk that gathers rows of `node_tensors`, or None to process all edges at once."""
    row_size = max(1, *(tensor.shape[1:].numel() for tensor in node_tensors))
    chunk_size = max(1, CHUNK_ELEMENTS // row_size)
    # `checkpoint` supports neither torch.func transforms nor forward-mode AD.
    if graph.num_edges <= chunk_size or is_transform_active():
        return None
    return chunk_size
