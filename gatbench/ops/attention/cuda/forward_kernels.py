"""The forward pass: one gather by destination with an online softmax, and a merge of the hubs' splits.

A split writes one row of `partials`: its stats [HEADS, 4], with the sum of exponentials instead of its inverse,
and then its unnormalised aggregate [HEADS, WIDTH]. `config.GatherTile` describes the constants.
"""

import triton
import triton.language as tl
from triton.language import tensor as Tile

from gatbench.ops.attention.cuda.edge_tiles import (
    add_edge_operand,
    apply_dropout,
    apply_edge_mask,
    apply_edge_weight,
    load_edge_id,
    load_projection,
    load_seed,
)
from gatbench.ops.attention.cuda.epilogue_kernels import store_output
from gatbench.ops.attention.cuda.tiles import (
    DST_TERM,
    INVERSE_ROW_SUM,
    LOWEST_LOGIT,
    ROW_AXIS,
    ROW_MAX,
    compute_score,
    decode_float,
    get_columns,
    get_field,
    get_heads,
    get_row_indices,
    get_stat_columns,
    get_thread_indices,
    load_float,
    load_hub,
    load_parameter,
    load_segments,
    make_accumulator,
    store_stats,
    sum_features,
)


@triton.jit
def _update_online_softmax(row_max: Tile, logit: Tile) -> tuple:
    """Return the new maximum, the factor of the earlier sums, and the weight of `logit`. One of the two is 1."""
    max_difference = logit - row_max
    decay = tl.exp(-tl.abs(max_difference))
    is_new_max = max_difference > 0
    return tl.where(is_new_max, logit, row_max), tl.where(is_new_max, decay, 1), tl.where(is_new_max, 1, decay)


@triton.jit
def _invert_row_sum(row_sum: Tile) -> Tile:
    """Return 1 / `row_sum`, or 0 for an empty row."""
    return 1 / tl.where(row_sum == 0, float("inf"), row_sum)


# fmt: off
@triton.jit(do_not_specialize=["segment_count", "row_count", "inner_bits", "outer_bits", "dropout_bits"])
def attention_forward_kernel(
    table: Tile, neighbours: Tile, edge_ids: Tile, partials: Tile,
    src_terms: Tile, dst_terms: Tile, values: Tile, weight: Tile, bias: Tile, seed: Tile, src_attention: Tile,
    edge_terms: Tile, edge_values: Tile, edge_weight: Tile, term_projection: Tile, value_projection: Tile,
    edge_mask: Tile,
    dst_attention: Tile, stats: Tile, out: Tile, out_bias: Tile, residual: Tile,
    segment_count: tl.int64, row_count: tl.int64, inner_bits: tl.int64, outer_bits: tl.int64, dropout_bits: tl.int64,
    SRC_STRIDE: tl.constexpr, DST_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    DOT: tl.constexpr, TERM_FEATURES: tl.constexpr, VALUE_FEATURES: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TERM_SIZE: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr,
    THREADS: tl.constexpr, CHUNKS: tl.constexpr, TERM_CHUNKS: tl.constexpr, PARTIAL_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr, RESIDUAL_STRIDE: tl.constexpr, ELU: tl.constexpr,
) -> None:
    # fmt: on
    """Write the output and statistics of whole rows, and the partial results of splits."""
    FLOAT: tl.constexpr = partials.dtype.element_ty
    v, start, length, slot = load_segments(table, segment_count, tl.program_id(0), ROWS)
    head = get_heads(GROUP)
    term_column, term_mask = get_columns(head, HEADS, TERM_SIZE, TERM_CHUNKS, THREADS)
    column, column_mask = get_columns(head, HEADS, WIDTH, CHUNKS, THREADS)
    score_weight = load_parameter(weight, term_column, term_mask, 1, FLOAT)
    score_bias = load_parameter(bias, head, head < HEADS, 0, FLOAT)
    inner_slope, outer_slope = decode_float(inner_bits, FLOAT), decode_float(outer_bits, FLOAT)
    dropout, seed_value = decode_float(dropout_bits, FLOAT), load_seed(seed)
    TERM_ROW: tl.constexpr = HEADS * (TERM_SIZE if TERM_SIZE > 0 else 1)
    term_map = load_projection(term_projection, term_column, term_mask, TERM_ROW, TERM_FEATURES, FLOAT)
    value_map = load_projection(value_projection, column, column_mask, HEADS * WIDTH, VALUE_FEATURES, FLOAT)
    if src_attention is None:
        row_terms = load_float(dst_terms + v * DST_STRIDE + term_column, term_mask, FLOAT)
    else:
        src_vector = load_float(src_attention + column, column_mask, FLOAT)
        dst_vector = load_float(dst_attention + column, column_mask, FLOAT)
        row_terms = sum_features(load_float(values + v * VALUE_STRIDE + column, column_mask, FLOAT) * dst_vector)
    row_sum, aggregate = make_accumulator(v, head, FLOAT), make_accumulator(v, column, FLOAT)
    row_max = row_sum + LOWEST_LOGIT
    next_neighbour, next_edge = tl.load(neighbours + start, length > 0, 0), load_edge_id(edge_ids, start, length > 0)
    for step in range(tl.max(length)):
        active, u, edge = step < length, next_neighbour.to(tl.int64), next_edge.to(tl.int64)
        next_neighbour = tl.load(neighbours + start + step + 1, step + 1 < length, 0)
        next_edge = load_edge_id(edge_ids, start + step + 1, step + 1 < length)
        message = load_float(values + u * VALUE_STRIDE + column, active & column_mask, FLOAT)
        if src_attention is None:
            term = load_float(src_terms + u * SRC_STRIDE + term_column, active & term_mask, FLOAT)
        else:  # cheaper than a second gather
            term = sum_features(message * src_vector)
        term = add_edge_operand(
            term, edge_terms, term_map, edge, active, term_column, term_mask, TERM_ROW, TERM_FEATURES
        )
        message = add_edge_operand(
            message, edge_values, value_map, edge, active, column, column_mask, HEADS * WIDTH, VALUE_FEATURES
        )
        logit, _, _, _, _ = compute_score(term, row_terms, score_weight, score_bias, inner_slope, outer_slope, DOT)
        logit = tl.where(apply_edge_mask(active, edge_mask, edge), logit, -float("inf"))
        row_max, rescale_factor, alpha = _update_online_softmax(row_max, logit)
        row_sum = row_sum * rescale_factor + alpha
        alpha = apply_dropout(alpha, seed, seed_value, edge * HEADS + head, dropout)
        alpha = apply_edge_weight(alpha, edge_weight, edge * HEADS + head, active & (head < HEADS))
        aggregate = aggregate * rescale_factor + alpha * message
    dst_term = row_terms if TERM_SIZE == 0 else row_max
    is_split, partial = (slot >= row_count) & (head < HEADS), partials + (slot - row_count) * PARTIAL_STRIDE
    store_stats(partial, head, is_split, dst_term, row_max, row_sum, THREADS)
    tl.store(partial + HEADS * 4 + column, aggregate, is_split & column_mask)
    mask, inverse_row_sum = (slot == v) & (head < HEADS), _invert_row_sum(row_sum)
    if stats is not None:
        store_stats(stats + v * (HEADS * 4), head, mask, dst_term, row_max, inverse_row_sum, THREADS)
    aggregate *= inverse_row_sum
    store_output(aggregate, v, mask, column, column_mask, out, out_bias, residual, OUT_STRIDE, RESIDUAL_STRIDE, ELU)


# fmt: off
@triton.jit
def merge_forward_splits_kernel(
    hubs: Tile, partials: Tile, stats: Tile, out: Tile, out_bias: Tile, residual: Tile,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TERM_SIZE: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr,
    THREADS: tl.constexpr, CHUNKS: tl.constexpr, TERM_CHUNKS: tl.constexpr, PARTIAL_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr, RESIDUAL_STRIDE: tl.constexpr, ELU: tl.constexpr,
) -> None:
    # fmt: on
    """Write the output and statistics of one hub, from ROWS of its splits at a time."""
    FLOAT: tl.constexpr = partials.dtype.element_ty
    v, first_split, end_split = load_hub(hubs)
    head = get_heads(GROUP)
    column, column_mask = get_columns(head, HEADS, WIDTH, CHUNKS, THREADS)
    mask, stat_column, split_offset = head < HEADS, get_stat_columns(head, THREADS), get_row_indices(ROWS)
    sums = make_accumulator(split_offset, head + get_thread_indices(THREADS), FLOAT)
    maxima, aggregates = sums + LOWEST_LOGIT, make_accumulator(split_offset, column, FLOAT)
    for block_start in range(first_split, end_split, ROWS):
        split = block_start + split_offset.to(tl.int64)
        active, partial = split < end_split, partials + split * PARTIAL_STRIDE
        stat = tl.load(partial + stat_column, active & mask, 0)
        split_aggregate = tl.load(partial + HEADS * 4 + column, active & column_mask, 0)
        split_max = tl.where(active, get_field(stat, ROW_MAX), -float("inf"))
        maxima, rescale_factor, split_factor = _update_online_softmax(maxima, split_max)
        sums = sums * rescale_factor + split_factor * get_field(stat, INVERSE_ROW_SUM)
        aggregates = aggregates * rescale_factor + split_factor * split_aggregate
    row_max = tl.max(maxima, ROW_AXIS, keep_dims=True)
    factors = tl.exp(maxima - row_max)
    inverse_row_sum = _invert_row_sum(tl.sum(sums * factors, ROW_AXIS, keep_dims=True))
    if stats is not None:
        dst_term = tl.load(partials + first_split.to(tl.int64) * PARTIAL_STRIDE + head * 4 + DST_TERM, mask, 0)
        store_stats(stats + v * (HEADS * 4), head, mask, dst_term, row_max, inverse_row_sum, THREADS)
    aggregate = tl.sum(aggregates * factors, ROW_AXIS, keep_dims=True) * inverse_row_sum
    store_output(aggregate, v, mask, column, column_mask, out, out_bias, residual, OUT_STRIDE, RESIDUAL_STRIDE, ELU)
