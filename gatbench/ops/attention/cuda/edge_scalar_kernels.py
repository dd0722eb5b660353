"""The gradients of scalar terms, from the two scalars that the gather by source leaves for each edge and head.

The gradient of an edge's t is slope (α dα - α delta[v]), where slope is the derivative of LeakyReLU. The pass by
destination computes delta and sums these gradients; the pass by source then sums them with delta known. Tiles are
[ROWS, EDGES, HEAD_LANES], flattened, so that every access has the same layout.
"""

import triton
import triton.language as tl
from triton.language import tensor as Tile

from gatbench.ops.attention.cuda.tiles import decode_float


@triton.jit
def _sum_edges(tile: Tile, ROWS: tl.constexpr, EDGES: tl.constexpr, HEAD_LANES: tl.constexpr) -> Tile:
    """Return the sums [ROWS, HEAD_LANES] of a flattened tile."""
    return tl.sum(tl.reshape(tile, [ROWS, EDGES, HEAD_LANES]), 1)


# fmt: off
@triton.jit
def _sum_rows(
    row: Tile, is_row: Tile, start: Tile, end: Tile, indices: Tile, edge_scalars: Tile, deltas: Tile, grad_terms: Tile,
    edge_ids: Tile, grad_edge_terms: Tile, edge_count: Tile, inner_bits: Tile,
    BY_SOURCE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    HEAD_LANES: tl.constexpr, ROWS: tl.constexpr, EDGES: tl.constexpr,
) -> None:
    # fmt: on
    """Write the term gradients of `row` [ROWS, 1]. `start` and `end` are the edge range of each tile element."""
    FLOAT: tl.constexpr = edge_scalars.dtype.element_ty
    element = tl.arange(0, ROWS * EDGES * HEAD_LANES)
    # The hint keeps one head in each thread; a vector load of the deltas would get a layout of its own.
    head = tl.max_contiguous(tl.program_id(1) * HEAD_LANES + element % HEAD_LANES, 1)
    pairs = edge_scalars + (head // GROUP * edge_count * GROUP + head % GROUP) * 2
    first_edge = start + element // HEAD_LANES % EDGES
    remaining = tl.where(head < HEADS, end - first_edge, 0)
    inner_slope = decode_float(inner_bits, FLOAT)
    delta, weighted_grad_sum = tl.zeros(element.shape, FLOAT), tl.zeros(element.shape, FLOAT)
    score_grad_mean = tl.zeros(element.shape, FLOAT)
    next_index = tl.load(indices + first_edge, remaining > 0, 0)
    for step in range(0, tl.max(remaining), EDGES):
        active, edge, index = step < remaining, first_edge.to(tl.int64) + step, next_index.to(tl.int64)
        next_index = tl.load(indices + edge + EDGES, step + EDGES < remaining, 0)
        pair = pairs + (edge if BY_SOURCE else index) * (GROUP * 2)
        alpha_grad_product, signed_alpha = tl.split(tl.load(pair[:, None] + tl.arange(0, 2), active[:, None], 0))
        slope, alpha = tl.where(signed_alpha > 0, 1, inner_slope), tl.abs(signed_alpha)
        if BY_SOURCE:
            alpha_grad_product -= alpha * tl.load(deltas + index * HEADS + head, active, 0)
            if grad_edge_terms is not None:
                edge_id = tl.load(edge_ids + edge, active, 0).to(tl.int64)
                tl.store(grad_edge_terms + edge_id * HEADS + head, slope * alpha_grad_product, active)
        else:
            delta += alpha_grad_product
            score_grad_mean += slope * alpha
        weighted_grad_sum += slope * alpha_grad_product
    row_head = tl.program_id(1) * HEAD_LANES + tl.arange(0, HEAD_LANES)[None, :]
    offset, mask = row.to(tl.int64) * HEADS + row_head, is_row & (row_head < HEADS)
    grad_term = _sum_edges(weighted_grad_sum, ROWS, EDGES, HEAD_LANES)
    if not BY_SOURCE:
        row_delta = _sum_edges(delta, ROWS, EDGES, HEAD_LANES)
        tl.store(deltas + offset, row_delta, mask)
        grad_term -= row_delta * _sum_edges(score_grad_mean, ROWS, EDGES, HEAD_LANES)
    tl.store(grad_terms + offset, grad_term, mask)


# fmt: off
@triton.jit(do_not_specialize=["segment_count", "hub_count", "split_count", "edge_count", "inner_bits"])
def sum_edge_scalars_kernel(
    table: Tile, hubs: Tile, indices: Tile, edge_scalars: Tile, deltas: Tile, grad_terms: Tile,
    edge_ids: Tile, grad_edge_terms: Tile,
    segment_count: tl.int64, hub_count: tl.int64, split_count: tl.int64, edge_count: tl.int64, inner_bits: tl.int64,
    BY_SOURCE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_LANES: tl.constexpr, ROWS: tl.constexpr,
    EDGES: tl.constexpr, HUB_EDGES: tl.constexpr,
) -> None:
    # fmt: on
    """Sum one whole hub in each of the first `hub_count` programs, and ROWS other rows in each of the rest.

    `indices` holds each edge's destination with BY_SOURCE, and its position in the order by source without.
    """
    program = tl.program_id(0).to(tl.int64)
    if program < hub_count:
        hub = hubs + 4 * program
        hub_row = tl.load(hub + tl.zeros([1, 1], tl.int32))
        hub_start = tl.load(table + 4 * tl.load(hub + 1).to(tl.int64) + 1)
        hub_end = tl.load(table + 4 * (tl.load(hub + 2).to(tl.int64) - 1) + 2)
        _sum_rows(
            hub_row, hub_row >= 0, hub_start, hub_end, indices, edge_scalars, deltas, grad_terms, edge_ids,
            grad_edge_terms, edge_count, inner_bits, BY_SOURCE, HEADS, GROUP, HEAD_LANES, 1, HUB_EDGES,
        )  # fmt: skip
    else:
        first_segment = split_count + (program - hub_count) * ROWS
        row_segment = first_segment + tl.arange(0, ROWS)[:, None]
        row = tl.load(table + 4 * row_segment, row_segment < segment_count, -1)
        segment = first_segment + tl.arange(0, ROWS * EDGES * HEAD_LANES) // (EDGES * HEAD_LANES)
        start = tl.load(table + 4 * segment + 1, segment < segment_count, 0)
        end = tl.load(table + 4 * segment + 2, segment < segment_count, 0)
        _sum_rows(
            row, row >= 0, start, end, indices, edge_scalars, deltas, grad_terms, edge_ids,
            grad_edge_terms, edge_count, inner_bits, BY_SOURCE, HEADS, GROUP, HEAD_LANES, ROWS, EDGES,
        )  # fmt: skip
