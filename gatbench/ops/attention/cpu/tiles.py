"""Inline functions that the CPU kernels share.

A kernel factory fixes the float's `bits` and a tile: `group` heads of `term_size` terms and `width` values. A tile
stays in vector registers for a whole row. With `generic`, a tile is one head, and the two sizes are upper bounds.
The factory also fixes the `flags`, so that a kernel has no code for absent inputs. Generic kernels are of two kinds:
those without any flag, and those that read the flags from their arguments.
"""

from collections.abc import Callable
from typing import Any

from numba import njit

from gatbench.ops.attention.cpu.simd import (
    broadcast_lanes,
    if_positive,
    read,
    read_index,
    reduce_lanes,
    uniform,
    zeros,
)

Kernel = Callable[[int, int, int, int], None]
inline = njit(inline="always")

MAX_SEGMENT_LENGTH = 2048  # edges; this also bounds the rounding error of a float32 sum
PREFETCH_DISTANCE = 24  # edges between a prefetch and its read


@inline
def make_tiles(args: Any, first_head: int, bits: int, group: int, term_size: int, width: int, generic: int) -> Any:
    """Return the tiles of matrices that have 1, `term_size` and `width` columns for each head."""
    return (
        (zeros(bits, group, 1), first_head, group + 0),
        (zeros(bits, group, term_size), first_head * args.term_size, args.term_size if generic else group * term_size),
        (zeros(bits, group, width), first_head * args.width, args.width if generic else group * width),
    )


@inline
def shift_tile(tile: Any, columns: int) -> Any:
    """Return the tile that starts `columns` further along the row."""
    return tile[0], tile[1] + columns, tile[2]


@inline
def get_stats_tiles(args: Any, head: Any) -> Any:
    """Return the tiles of the fields of `stats` [num_dst, 4, heads]. The fourth field is padding.

    They are the destination's term if it is a scalar, the row's largest logit, and 1 / Σ exp(logit - largest logit).
    """
    return head, (head[0], head[1] + args.heads, head[2]), (head[0], head[1] + 2 * args.heads, head[2])


@inline
def read_parameter(tile: Any, matrix: Any, default: float) -> Any:
    """Load a tile of an optional parameter, which is `default` if the parameter is None."""
    return read(tile, matrix, 0) if matrix[0] else tile[0] + default


@inline
def get_chunk_range(chunks: Any, chunk: int) -> range:
    """Return the indices in the segment table of one chunk."""
    return range(read_index(chunks, chunk, 0), read_index(chunks, chunk + 1, 0))


@inline
def get_block_range(row_count: int, block: int, block_count: int) -> range:
    """Return the rows of one of `block_count` equal blocks."""
    return range(row_count * block // block_count, row_count * (block + 1) // block_count)


@inline
def read_segment(table: Any, index: int) -> tuple[int, int, int, int]:
    """Load one row of `Segments.table` or `Segments.hubs`."""
    row, start = read_index(table, index, 0), read_index(table, index, 1)
    return row, start, read_index(table, index, 2), read_index(table, index, 3)


@inline
def read_with_lookahead(args: Any, indices: Any, edge: int) -> tuple[int, int]:
    """Load an edge's entry of `indices`, and the later entry whose row is to be prefetched."""
    return read_index(indices, edge, 0), read_index(indices, min(edge + PREFETCH_DISTANCE, args.edge_count - 1), 0)


@inline
def compute_score(args: Any, t: Any, weight: Any, bias: Any, one: Any) -> Any:
    """Return the logit of an additive score, and its derivatives with respect to `t`, `weight` and `bias`."""
    hidden = if_positive(t, t, t * args.inner_slope)
    summed = reduce_lanes(hidden * weight, one) + bias
    slope = if_positive(summed, one, one * args.outer_slope)
    hidden_slope = broadcast_lanes(slope, t)
    t_slope = hidden_slope * if_positive(t, weight, weight * args.inner_slope)
    return summed * slope, t_slope, hidden_slope * hidden, slope


@inline
def apply_dropout(args: Any, alpha: Any, edge_ids: Any, edge: int, head: Any) -> Any:
    """Drop attention weights, as a function of the seed, the edge's id and the head."""
    if args.dropout == 0:
        return alpha
    draws = uniform(alpha, args.seed, read_index(edge_ids, edge, 0), head[1])
    return if_positive(draws - args.dropout, alpha * args.dropout_scale, head[0])


@inline
def sum_splits(tile: Any, partials: Any, first_split: int, end_split: int) -> Any:
    """Sum a tile over the partial results of one hub's splits."""
    split_sum = tile[0]
    for split in range(first_split, end_split):
        split_sum = split_sum + read(tile, partials, split)
    return split_sum
