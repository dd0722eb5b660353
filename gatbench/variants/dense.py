"""Attention computed as a masked N×N score matrix, in plain torch."""

from dataclasses import dataclass
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from gatbench.edge_inputs import EdgeInputs, EdgeProjection
from gatbench.errors import InsufficientMemoryError, Unsupported
from gatbench.graph import Graph
from gatbench.runtime.devices import get_free_bytes
from gatbench.scores import Score, widen
from gatbench.variants.edge_projection import prepare_edge_inputs, project_feature_sums, project_queries

MIN_CHECKED_BYTES = 2**26  # for smaller allocations, querying the free memory would be a significant overhead


@dataclass(frozen=True)
class _GroupMask:
    """The adjacency of one group: consecutive graphs of a batch that have the same node count."""

    log_count: Tensor  # [graphs, 1, dst, src]: log of the edge multiplicity; 0 in a row without edges
    has_incoming_edges: Tensor  # [graphs, 1, dst, 1]
    has_duplicates: bool


@dataclass(frozen=True)
class _GroupEdges:
    """The positions of one group's edges in its matrices."""

    shape: tuple[int, int, int]  # graphs, dst, src
    ids: Tensor  # [group edges]
    indices: tuple[Tensor, Tensor, Tensor]  # each [group edges]: along the axes of `shape`

    def scatter_edges(self, edge_tensor: Tensor) -> Tensor:
        """Return [graphs, heads, dst, src, ...], the sum of `edge_tensor` [edges, heads, ...] for each node pair."""
        graph_count, num_dst, num_src = self.shape
        matrices = edge_tensor.new_zeros(graph_count, edge_tensor.shape[1], num_dst, num_src, *edge_tensor.shape[2:])
        return matrices.movedim(1, 3).index_put_(self.indices, edge_tensor[self.ids], accumulate=True).movedim(3, 1)


def _get_group_shapes(graph: Graph) -> list[tuple[int, int, int]]:
    """Return `(graph_count, num_dst, num_src)` for each group."""
    if len(graph.sizes) <= 1:
        return [(1, graph.num_dst, graph.num_src)]
    return [(len(list(group)), size, size) for size, group in groupby(graph.sizes)]


def _locate_edges(graph: Graph) -> list[_GroupEdges]:
    groups, start = [], 0
    for shape in graph.cached(_get_group_shapes):
        graph_count, num_dst, num_src = shape
        ids = ((graph.dst >= start) & (graph.dst < start + graph_count * num_dst)).nonzero()[:, 0]
        src, dst = graph.src[ids] - start, graph.dst[ids] - start
        indices = dst // max(num_dst, 1), dst % max(num_dst, 1), src % max(num_src, 1)
        groups.append(_GroupEdges(shape, ids, indices))
        start += graph_count * num_dst
    return groups


def _build_masks(graph: Graph) -> list[_GroupMask]:
    masks = []
    for group in graph.cached(_locate_edges):
        # Use float64: log 2 in float32 would limit a float64 model to seven digits.
        count = group.scatter_edges(torch.ones(graph.num_edges, 1, dtype=torch.float64, device=graph.device))
        has_duplicates = bool((count > 1).any())
        masks.append(_make_mask(count if has_duplicates else count.float(), has_duplicates))
    return masks


def _make_mask(count: Tensor, has_duplicates: bool) -> _GroupMask:
    """Return the mask for the edge multiplicities `count` [graphs, 1, dst, src], which it overwrites."""
    has_incoming_edges = count.any(-1, keepdim=True)
    return _GroupMask(count.log_().masked_fill_(~has_incoming_edges, 0), has_incoming_edges, has_duplicates)


def _check_memory_available(graph: Graph, terms: Tensor, score: Score, edges: EdgeInputs) -> None:
    pair_count = sum(count * num_dst * num_src for count, num_dst, num_src in graph.cached(_get_group_shapes))
    # The summed terms and their activation, or the logits and their softmax, are allocated at the same time.
    pair_size = 2 * (terms.shape[1] if score.properties.is_dot_product else terms.shape[1:].numel())
    for value in edges.to_keywords().values():
        pair_size += (value.features if isinstance(value, EdgeProjection) else value).shape[1:].numel()
    required_bytes = pair_count * pair_size * max(terms.element_size(), 4)
    if required_bytes > MIN_CHECKED_BYTES and required_bytes > (free_bytes := get_free_bytes(graph.device)):
        raise InsufficientMemoryError(
            f"dense needs at least {required_bytes / 2**30:,.0f} GiB for {graph.num_src:,} nodes and "
            f"{terms.shape[1]} heads; {free_bytes / 2**30:,.0f} GiB is free. Use edge_softmax or fused."
        )


def _apply_edge_dropout(weights: Tensor, mask: _GroupMask, dropout: float) -> Tensor:
    """Apply dropout to `weights` [graphs, heads, dst, src], independently for each copy of a duplicate edge."""
    if not (mask.has_duplicates and 0 < dropout < 1):
        return F.dropout(weights, dropout)
    count = mask.log_count.exp().round().clamp(min=1).to(weights.dtype).expand(weights.shape)
    return weights * torch.binomial(count, torch.full_like(count, 1 - dropout)) / (count * (1 - dropout))


def _compute_logits(
    src: Tensor, dst: Tensor, edge_terms: Tensor | EdgeProjection | None, score: Score, group: _GroupEdges
) -> Tensor:
    """Return the logits [graphs, heads, dst, src] for the terms `src` and `dst`, each [graphs, nodes, heads, ...]."""
    if not score.properties.is_dot_product:
        terms = src[:, None] + dst[:, :, None]
        if isinstance(edge_terms, Tensor):
            terms = terms + group.scatter_edges(edge_terms).movedim(1, 3)
        return score(terms).movedim(3, 1)
    queries = dst * score.get_scale(src.shape[-1])
    logits = widen(queries.movedim(2, 1) @ src.permute(0, 2, 3, 1))
    if isinstance(edge_terms, EdgeProjection):
        features = group.scatter_edges(edge_terms.features[:, None]).squeeze(1)
        return logits + torch.einsum("gvhf,gvuf->ghvu", project_queries(queries, edge_terms), features)
    if edge_terms is not None:
        return logits + torch.einsum("gvhk,ghvuk->ghvu", queries, group.scatter_edges(edge_terms))
    return logits


def _sum_edge_values(weights: Tensor, edge_values: Tensor | EdgeProjection, group: _GroupEdges) -> Tensor:
    """Return the sums [graphs, heads, dst, width] of `edge_values` with the `weights` [graphs, heads, dst, src]."""
    if isinstance(edge_values, Tensor):
        return torch.einsum("ghvu,ghvuk->ghvk", weights, group.scatter_edges(edge_values))
    sums = torch.einsum("ghvu,gvuf->gvhf", weights, group.scatter_edges(edge_values.features[:, None]).squeeze(1))
    return project_feature_sums(sums, edge_values).movedim(2, 1)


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
    """Compute attention with dense matrices. The arguments and the result are those of `reference.attend`.

    It stores several [heads, N, N] tensors for each graph of a batch.

    Raises:
        InsufficientMemoryError: If the score matrices would exceed the device's free memory.
        Unsupported: For `edge_terms`, `edge_values` or `edge_weight` on a graph with duplicate edges.
    """
    edges = prepare_edge_inputs(EdgeInputs(edge_terms, edge_values, edge_weight, edge_mask), score)
    _check_memory_available(graph, src_terms, score, edges)
    shapes, masks = graph.cached(_get_group_shapes), graph.cached(_build_masks)
    if (names := list(edges._replace(edge_mask=None).to_keywords())) and any(mask.has_duplicates for mask in masks):
        raise Unsupported(
            f'variant="dense" stores one entry for each pair of nodes, so it cannot apply {names[0]} to duplicate '
            'edges. Use "edge_softmax" or "fused".'
        )

    def split_groups(node_tensor: Tensor, axis: int) -> list[Tensor]:
        """Split [nodes, heads, ...] into one [graphs, shape[axis], heads, ...] for each group."""
        groups = widen(node_tensor).split([shape[0] * shape[axis] for shape in shapes])
        # Store heads before nodes. The sums inherit this layout, so softmax and matmul read contiguous rows.
        return [
            group.unflatten(0, (shape[0], shape[axis])).movedim(2, 1).contiguous().movedim(1, 2)
            for group, shape in zip(groups, shapes, strict=True)
        ]

    outputs = []
    operands = split_groups(src_terms, 2), split_groups(dst_terms, 1), split_groups(values, 2)
    for mask, group, src, dst, group_values in zip(masks, graph.cached(_locate_edges), *operands, strict=True):
        logits = _compute_logits(src, dst, edges.edge_terms, score, group)
        if edge_mask is not None:
            mask = _make_mask(group.scatter_edges(edge_mask[:, None].to(logits.dtype)), mask.has_duplicates)
        weights = _apply_edge_dropout((logits + mask.log_count.to(logits.dtype)).softmax(-1), mask, dropout)
        if edges.edge_weight is not None:
            weights = weights * group.scatter_edges(edges.edge_weight)
        output = weights @ group_values.movedim(2, 1)
        if edges.edge_values is not None:
            output = output + _sum_edge_values(weights, edges.edge_values, group)
        outputs.append((output * mask.has_incoming_edges).movedim(1, 2).flatten(0, 1))
    return torch.cat(outputs).to(values.dtype)


attend.supports_dot = attend.supports_edge_projection = True  # type: ignore[attr-defined]
