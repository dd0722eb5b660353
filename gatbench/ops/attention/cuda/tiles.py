"""Device functions that the attention kernels share.

A program processes ROWS segments for GROUP heads, and advances all segments by one edge in each iteration. Every
tensor has the axes CHUNKS, ROWS, GROUP, THREADS and a vector of 4, with size 1 along those that it does not depend on.
Each of THREADS adjacent threads holds CHUNKS vectors of 4 consecutive features of a head. With one shape for all
accesses, Triton gives them one layout, and the gather loops use no shared memory.
"""

import triton
import triton.language as tl
from triton.language import tensor as Tile

from gatbench.ops.triton_launch import TRITON_VERSION

# After the vector axis, Triton assigns threads to the last axis first; before 3.7 it starts with the first axis.
IS_REVERSED = tl.constexpr(TRITON_VERSION.release < (3, 7))
CHUNK_AXIS, ROW_AXIS, GROUP_AXIS, THREAD_AXIS = map(tl.constexpr, (3, 2, 1, 0) if IS_REVERSED else (0, 1, 2, 3))
VECTOR_AXIS = tl.constexpr(4)
LOWEST_LOGIT = tl.constexpr(-3.4e38)
# The fields of `stats` [num_dst, heads, 4], which a thread reads with one 16-byte load. The fourth is padding.
DST_TERM = tl.constexpr(0)  # the destination's term, if it is a scalar
ROW_MAX = tl.constexpr(1)  # the row's largest logit
INVERSE_ROW_SUM = tl.constexpr(2)  # 1 / Σ exp(logit - ROW_MAX)


@triton.jit
def get_axis_indices(SIZE: tl.constexpr, AXIS: tl.constexpr) -> Tile:
    """Return 0 to SIZE - 1 along one of the first four axes."""
    indices = tl.arange(0, SIZE)
    if AXIS == 0:
        indices = indices[:, None, None, None, None]
    elif AXIS == 1:
        indices = indices[None, :, None, None, None]
    elif AXIS == 2:
        indices = indices[None, None, :, None, None]
    else:
        indices = indices[None, None, None, :, None]
    return indices


@triton.jit
def get_row_indices(ROWS: tl.constexpr) -> Tile:
    """Return 0 to ROWS - 1 along the row axis."""
    return get_axis_indices(ROWS, ROW_AXIS)


@triton.jit
def get_heads(GROUP: tl.constexpr) -> Tile:
    """Return this program's head indices."""
    return tl.program_id(1) * GROUP + get_axis_indices(GROUP, GROUP_AXIS)


@triton.jit
def get_thread_indices(THREADS: tl.constexpr) -> Tile:
    """Return 0 to THREADS - 1 along the thread axis."""
    return get_axis_indices(THREADS, THREAD_AXIS)


@triton.jit
def get_vector_indices() -> Tile:
    """Return 0 to 3 along the vector axis."""
    return tl.arange(0, 4)[None, None, None, None, :]


@triton.jit
def make_accumulator(row: Tile, column: Tile, FLOAT: tl.constexpr) -> Tile:
    """Return zeros with the broadcast shape of `row` and `column`."""
    return tl.zeros((row + column).shape, FLOAT)


@triton.jit
def get_columns(
    head: Tile, HEADS: tl.constexpr, SIZE: tl.constexpr, CHUNKS: tl.constexpr, THREADS: tl.constexpr
) -> tuple:
    """Return the offsets of the heads' SIZE features in a row, and their mask. SIZE 0 selects one scalar a head."""
    if SIZE == 0:
        column, mask = head, head < HEADS
    else:
        chunk = get_axis_indices(CHUNKS, CHUNK_AXIS)
        if SIZE % 4 == 0:
            feature = (chunk * THREADS + get_thread_indices(THREADS)) * 4 + get_vector_indices()
        else:  # unaligned rows are loaded element by element, so adjacent threads take adjacent features
            feature = (chunk * 4 + get_vector_indices()) * THREADS + get_thread_indices(THREADS)
        column, mask = head * SIZE + feature, (head < HEADS) & (feature < SIZE)
    return column, mask


@triton.jit
def load_segments(table: Tile, segment_count: Tile, block: Tile, ROWS: tl.constexpr) -> tuple:
    """Return the row, first edge, length and slot of a block's segments. Indices past the table have slot -1."""
    index = block.to(tl.int64) * ROWS + get_row_indices(ROWS)
    in_range = index < segment_count
    row = tl.load(table + 4 * index, in_range, 0).to(tl.int64)
    start = tl.load(table + 4 * index + 1, in_range, 0)
    length = tl.load(table + 4 * index + 2, in_range, 0) - start
    return row, start, length, tl.load(table + 4 * index + 3, in_range, -1).to(tl.int64)


@triton.jit
def load_hub(hubs: Tile) -> tuple:
    """Return the row of this program's hub, and the range of its splits."""
    hub = hubs + 4 * tl.program_id(0).to(tl.int64)
    return tl.load(hub).to(tl.int64), tl.load(hub + 1), tl.load(hub + 2)


@triton.jit
def load_float(pointers: Tile, mask: Tile, FLOAT: tl.constexpr) -> Tile:
    """Load as the accumulator type FLOAT, with 0 outside `mask`."""
    return tl.load(pointers, mask, 0).to(FLOAT)


@triton.jit
def load_parameter(pointer: Tile, column: Tile, mask: Tile, DEFAULT: tl.constexpr, FLOAT: tl.constexpr) -> Tile:
    """Load an optional parameter, which is DEFAULT if `pointer` is None."""
    if pointer is None:  # noqa: SIM108
        value = tl.full([1, 1, 1, 1, 1], DEFAULT, FLOAT)
    else:
        value = load_float(pointer + column, mask, FLOAT)
    return value


@triton.jit
def decode_float(bits: Tile, FLOAT: tl.constexpr) -> Tile:
    """Return the float64 with these bits. Triton would round a float argument to 32 bits."""
    return bits.to(tl.int64).to(tl.float64, bitcast=True).to(FLOAT)


@triton.jit
def sum_features(tile: Tile) -> Tile:
    """Sum over each head's features."""
    thread_sums = tl.sum(tl.sum(tile, CHUNK_AXIS, keep_dims=True), VECTOR_AXIS, keep_dims=True)
    return tl.sum(thread_sums, THREAD_AXIS, keep_dims=True)


@triton.jit
def get_field(stat: Tile, FIELD: tl.constexpr) -> Tile:
    """Select one field of loaded stats. Adding -0.0 is the identity, so this compiles to no instruction."""
    negative_zero = tl.full([1, 1, 1, 1, 1], -1, stat.dtype) * 0
    return tl.sum(tl.where(get_vector_indices() == FIELD, stat, negative_zero), VECTOR_AXIS, keep_dims=True)


@triton.jit
def get_stat_columns(head: Tile, THREADS: tl.constexpr) -> Tile:
    """Return the offsets of the heads' four fields in a row of stats, for each thread."""
    return head * 4 + get_thread_indices(THREADS) * 0 + get_vector_indices()


@triton.jit
def store_stats(
    row: Tile, head: Tile, mask: Tile, term: Tile, row_max: Tile, row_sum: Tile, THREADS: tl.constexpr
) -> None:
    """Store the first three fields of the heads' stats at the pointers `row`, from one thread of each head."""
    field = get_vector_indices()
    stat = tl.where(field == DST_TERM, term, tl.where(field == ROW_MAX, row_max, row_sum))
    tl.store(row + get_stat_columns(head, THREADS), stat, mask & (get_thread_indices(THREADS) == 0))


@triton.jit
def compute_score(
    src_term: Tile, dst_term: Tile, weight: Tile, bias: Tile, inner_slope: Tile, outer_slope: Tile, DOT: tl.constexpr
) -> tuple:
    """Return the logit, and its derivatives with respect to the first four arguments. DOT's scale is `outer_slope`."""
    if DOT:
        logit, src_slope, dst_slope = sum_features(src_term * dst_term), dst_term * outer_slope, src_term * outer_slope
        logit, weight_slope, slope = logit * outer_slope, weight, weight
    else:
        t = src_term + dst_term
        hidden = tl.where(t > 0, t, t * inner_slope)
        if t.shape[4] == 1:
            logit, src_slope, slope = hidden, tl.where(t > 0, 1, inner_slope), weight
        else:
            summed = sum_features(hidden * weight) + bias
            slope = tl.where(summed > 0, 1, outer_slope)
            logit, src_slope = summed * slope, slope * tl.where(t > 0, weight, weight * inner_slope)
        dst_slope, weight_slope = src_slope, slope * hidden
    return logit, src_slope, dst_slope, weight_slope, slope
