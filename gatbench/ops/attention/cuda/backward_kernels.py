"""The backward pass. With dα = grad_out[v] · values[u], the gradient of a logit is α (dα - delta[v]), and
delta[v] = Σ α dα over the edges that enter v. Every sum has one owner, so there are no atomics.

Scalar terms take one gather, by source, which writes α and α dα of each edge to `edge_scalars`. Two passes over these
scalars then give delta and the gradients of the terms. Vector terms take a gather by destination first, for delta and
the destinations' gradients. `config.GatherTile` describes the constants.
"""

import triton
import triton.language as tl
from triton.language import tensor as Tile

from gatbench.ops.attention.cuda.edge_tiles import (
    add_edge_operand,
    apply_dropout,
    apply_edge_mask,
    apply_edge_weight,
    backpropagate_edge_operand,
    load_edge_id,
    load_projection,
    load_seed,
    store_projection_gradient,
)
from gatbench.ops.attention.cuda.tiles import (
    DST_TERM,
    INVERSE_ROW_SUM,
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
    sum_features,
)

gather_kernel = triton.jit(
    do_not_specialize=["segment_count", "row_count", "inner_bits", "outer_bits", "dropout_bits", "edge_count"]
)


@triton.jit
def _recompute_alpha(logit: Tile, row_max: Tile, inverse_row_sum: Tile, is_kept: Tile) -> Tile:
    """Return α. The clamp keeps it finite if this kernel rounds a huge logit differently from the forward kernel."""
    return tl.where(is_kept, tl.exp(tl.minimum(logit - row_max, 0)) * inverse_row_sum, 0)


# fmt: off
@gather_kernel
def attention_backward_by_source_kernel(
    table: Tile, neighbours: Tile, edge_ids: Tile, partials: Tile,
    src_terms: Tile, dst_terms: Tile, values: Tile, weight: Tile, bias: Tile, seed: Tile, src_attention: Tile,
    edge_terms: Tile, edge_values: Tile, edge_weight: Tile, term_projection: Tile, value_projection: Tile,
    edge_mask: Tile,
    stats: Tile, grad_out: Tile, grad_values: Tile, edge_scalars: Tile, deltas: Tile, grad_terms: Tile,
    grad_weights: Tile, grad_biases: Tile, grad_edge_terms: Tile, grad_edge_values: Tile, grad_edge_weight: Tile,
    grad_term_projections: Tile, grad_value_projections: Tile,
    segment_count: tl.int64, row_count: tl.int64, inner_bits: tl.int64, outer_bits: tl.int64, dropout_bits: tl.int64,
    edge_count: tl.int64,
    SRC_STRIDE: tl.constexpr, DST_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    DOT: tl.constexpr, TERM_FEATURES: tl.constexpr, VALUE_FEATURES: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TERM_SIZE: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr,
    THREADS: tl.constexpr, CHUNKS: tl.constexpr, TERM_CHUNKS: tl.constexpr, PARTIAL_STRIDE: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    # fmt: on
    """Write the gradients of the values and edge inputs; and `edge_scalars`, or the gradients of vector terms.

    A program writes one partial sum of each parameter's gradient, and then processes several blocks of segments.
    With MEAN, `grad_out` [num_dst, WIDTH] is the gradient of the mean over the heads.
    """
    FLOAT: tl.constexpr = partials.dtype.element_ty
    head, thread = get_heads(GROUP), get_thread_indices(THREADS)
    term_column, term_mask = get_columns(head, HEADS, TERM_SIZE, TERM_CHUNKS, THREADS)
    column, column_mask = get_columns(head, HEADS, WIDTH, CHUNKS, THREADS)
    grad_column, _grad_mask = get_columns(head * (0 if MEAN else 1), HEADS, WIDTH, CHUNKS, THREADS)
    GRAD_STRIDE: tl.constexpr = WIDTH if MEAN else HEADS * WIDTH
    score_weight = load_parameter(weight, term_column, term_mask, 1, FLOAT)
    score_bias = load_parameter(bias, head, head < HEADS, 0, FLOAT)
    inner_slope, outer_slope = decode_float(inner_bits, FLOAT), decode_float(outer_bits, FLOAT)
    dropout, seed_value = decode_float(dropout_bits, FLOAT), load_seed(seed)
    TERM_ROW: tl.constexpr = HEADS * (TERM_SIZE if TERM_SIZE > 0 else 1)
    term_map = load_projection(term_projection, term_column, term_mask, TERM_ROW, TERM_FEATURES, FLOAT)
    value_map = load_projection(value_projection, column, column_mask, HEADS * WIDTH, VALUE_FEATURES, FLOAT)
    stat_column, row = get_stat_columns(head, THREADS), get_row_indices(ROWS)
    grad_weight, grad_bias = make_accumulator(row, term_column, FLOAT), make_accumulator(row, head + thread, FLOAT)
    grad_term_map, grad_value_map = make_accumulator(row, term_map, FLOAT), make_accumulator(row, value_map, FLOAT)
    HAS_PARAMETERS: tl.constexpr = weight is not None or TERM_FEATURES + VALUE_FEATURES > 0
    for iteration in range(tl.cdiv(segment_count, ROWS * tl.num_programs(0)) if HAS_PARAMETERS else 1):
        block = tl.program_id(0) + iteration * tl.num_programs(0)
        u, start, length, slot = load_segments(table, segment_count, block, ROWS)
        src_values = load_float(values + u * VALUE_STRIDE + column, column_mask, FLOAT)
        if src_attention is None:
            row_terms = load_float(src_terms + u * SRC_STRIDE + term_column, term_mask, FLOAT)
        else:
            row_terms = sum_features(src_values * load_float(src_attention + column, column_mask, FLOAT))
        grad_value, grad_term = make_accumulator(u, column, FLOAT), make_accumulator(u, term_column, FLOAT)
        pairs = (tl.program_id(1) * edge_count + start) * (GROUP * 2) + head % GROUP * 2 + thread * 0
        next_neighbour = tl.load(neighbours + start, length > 0, 0)
        next_edge = load_edge_id(edge_ids, start, length > 0)
        for step in range(tl.max(length)):
            active, v, edge = step < length, next_neighbour.to(tl.int64), next_edge.to(tl.int64)
            next_neighbour = tl.load(neighbours + start + step + 1, step + 1 < length, 0)
            next_edge = load_edge_id(edge_ids, start + step + 1, step + 1 < length)
            grad = load_float(grad_out + v * GRAD_STRIDE + grad_column, active & column_mask, FLOAT)
            edge_head, head_mask = edge * HEADS + head, active & (head < HEADS)
            stat = tl.load(stats + v * (HEADS * 4) + stat_column, head_mask, 0)
            if TERM_SIZE == 0:
                dst_term = get_field(stat, DST_TERM)
            else:
                dst_term = load_float(dst_terms + v * DST_STRIDE + term_column, active & term_mask, FLOAT)
            term = add_edge_operand(
                row_terms, edge_terms, term_map, edge, active, term_column, term_mask, TERM_ROW, TERM_FEATURES
            )
            message = add_edge_operand(
                src_values, edge_values, value_map, edge, active, column, column_mask, HEADS * WIDTH, VALUE_FEATURES
            )
            logit, term_slope, _, weight_slope, bias_slope = compute_score(
                term, dst_term, score_weight, score_bias, inner_slope, outer_slope, DOT
            )
            is_kept = apply_edge_mask(active, edge_mask, edge)
            alpha = _recompute_alpha(logit, get_field(stat, ROW_MAX), get_field(stat, INVERSE_ROW_SUM), is_kept)
            value_weight = apply_dropout(alpha, seed, seed_value, edge_head, dropout)
            if MEAN:
                value_weight *= tl.full([], 1 / HEADS, FLOAT)
            grad_message_weight = sum_features(grad * message)
            if edge_weight is not None:
                pointers = grad_edge_weight + edge_head + thread * 0
                tl.store(pointers, value_weight * grad_message_weight, head_mask & (thread == 0))
            value_weight = apply_edge_weight(value_weight, edge_weight, edge_head, head_mask)
            grad_value += value_weight * grad
            grad_value_map = backpropagate_edge_operand(
                value_weight * grad, grad_value_map, grad_edge_values, edge_values, value_map, edge, active,
                column, column_mask, edge_count, HEADS * WIDTH, VALUE_FEATURES,
            )  # fmt: skip
            alpha_grad_product = value_weight * grad_message_weight
            if TERM_SIZE == 0:
                # [head groups, edges, GROUP, 2]: α dα, and α with the sign of t
                scalars = tl.join(alpha_grad_product, tl.where(term + dst_term > 0, alpha, -alpha))
                pair = tl.expand_dims(edge_scalars + pairs + step * (GROUP * 2), 5) + tl.arange(0, 2)
                tl.store(pair, scalars, tl.expand_dims(active & (thread == 0), 5))
            else:
                grad_logit = alpha_grad_product - alpha * tl.load(deltas + v * HEADS + head, head_mask, 0)
                grad_term += grad_logit * term_slope
                grad_term_map = backpropagate_edge_operand(
                    grad_logit * term_slope, grad_term_map, grad_edge_terms, edge_terms, term_map, edge, active,
                    term_column, term_mask, edge_count, TERM_ROW, TERM_FEATURES,
                )  # fmt: skip
                if weight is not None:
                    grad_weight += grad_logit * weight_slope
                    grad_bias += grad_logit * bias_slope
        is_split, partial = slot >= row_count, partials + (slot - row_count) * PARTIAL_STRIDE
        tl.store(partial + column, grad_value, is_split & column_mask)
        tl.store(grad_values + u * (HEADS * WIDTH) + column, grad_value, (slot == u) & column_mask)
        if TERM_SIZE > 0:
            tl.store(partial + HEADS * WIDTH + term_column, grad_term, is_split & term_mask)
            tl.store(grad_terms + u * TERM_ROW + term_column, grad_term, (slot == u) & term_mask)
    program = tl.program_id(0).to(tl.int64)
    if weight is not None:
        grad_weight = tl.sum(grad_weight, ROW_AXIS, keep_dims=True)
        tl.store(grad_weights + program * TERM_ROW + term_column, grad_weight, term_mask)
    if bias is not None:
        grad_bias = tl.sum(grad_bias, ROW_AXIS, keep_dims=True)
        tl.store(grad_biases + program * HEADS + head + thread, grad_bias, (head < HEADS) & (thread == 0))
    store_projection_gradient(grad_term_projections, grad_term_map, term_column, term_mask, TERM_ROW, TERM_FEATURES)
    store_projection_gradient(
        grad_value_projections, grad_value_map, column, column_mask, HEADS * WIDTH, VALUE_FEATURES
    )


# fmt: off
@gather_kernel
def attention_backward_by_destination_kernel(
    table: Tile, neighbours: Tile, edge_ids: Tile, partials: Tile,
    src_terms: Tile, dst_terms: Tile, values: Tile, weight: Tile, bias: Tile, seed: Tile, src_attention: Tile,
    edge_terms: Tile, edge_values: Tile, edge_weight: Tile, term_projection: Tile, value_projection: Tile,
    edge_mask: Tile,
    stats: Tile, grad_out: Tile, deltas: Tile, grad_terms: Tile,
    segment_count: tl.int64, row_count: tl.int64, inner_bits: tl.int64, outer_bits: tl.int64, dropout_bits: tl.int64,
    SRC_STRIDE: tl.constexpr, DST_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    DOT: tl.constexpr, TERM_FEATURES: tl.constexpr, VALUE_FEATURES: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TERM_SIZE: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr,
    THREADS: tl.constexpr, CHUNKS: tl.constexpr, TERM_CHUNKS: tl.constexpr, PARTIAL_STRIDE: tl.constexpr,
) -> None:
    # fmt: on
    """For vector terms, write delta and the gradient of `dst_terms`: Σ α dα dlogit/dt - delta Σ α dlogit/dt."""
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
    row_terms = load_float(dst_terms + v * DST_STRIDE + term_column, term_mask, FLOAT)
    grad = load_float(grad_out + v * (HEADS * WIDTH) + column, column_mask, FLOAT)
    stat = stats + (v * HEADS + head) * 4
    row_max = tl.load(stat + ROW_MAX, head < HEADS, 0)
    inverse_row_sum = tl.load(stat + INVERSE_ROW_SUM, head < HEADS, 0)
    delta, weighted_grad_sum = make_accumulator(v, head, FLOAT), make_accumulator(v, term_column, FLOAT)
    score_grad_mean = make_accumulator(v, term_column, FLOAT)
    next_neighbour, next_edge = tl.load(neighbours + start, length > 0, 0), load_edge_id(edge_ids, start, length > 0)
    for step in range(tl.max(length)):
        active, u, edge = step < length, next_neighbour.to(tl.int64), next_edge.to(tl.int64)
        next_neighbour = tl.load(neighbours + start + step + 1, step + 1 < length, 0)
        next_edge = load_edge_id(edge_ids, start + step + 1, step + 1 < length)
        message = load_float(values + u * VALUE_STRIDE + column, active & column_mask, FLOAT)
        term = load_float(src_terms + u * SRC_STRIDE + term_column, active & term_mask, FLOAT)
        term = add_edge_operand(
            term, edge_terms, term_map, edge, active, term_column, term_mask, TERM_ROW, TERM_FEATURES
        )
        message = add_edge_operand(
            message, edge_values, value_map, edge, active, column, column_mask, HEADS * WIDTH, VALUE_FEATURES
        )
        logit, _, term_slope, _, _ = compute_score(
            term, row_terms, score_weight, score_bias, inner_slope, outer_slope, DOT
        )
        alpha = _recompute_alpha(logit, row_max, inverse_row_sum, apply_edge_mask(active, edge_mask, edge))
        value_weight = apply_dropout(alpha, seed, seed_value, edge * HEADS + head, dropout)
        value_weight = apply_edge_weight(value_weight, edge_weight, edge * HEADS + head, active & (head < HEADS))
        alpha_grad_product = value_weight * sum_features(grad * message)
        delta += alpha_grad_product
        weighted_grad_sum += alpha_grad_product * term_slope
        score_grad_mean += alpha * term_slope
    is_split, partial = slot >= row_count, partials + (slot - row_count) * PARTIAL_STRIDE
    tl.store(partial + term_column, score_grad_mean, is_split & term_mask)
    tl.store(partial + HEADS * TERM_SIZE + term_column, weighted_grad_sum, is_split & term_mask)
    tl.store(partial + HEADS * TERM_SIZE * 2 + head, delta, is_split & (head < HEADS))
    tl.store(deltas + v * HEADS + head, delta, (slot == v) & (head < HEADS))
    grad_term = weighted_grad_sum - delta * score_grad_mean
    tl.store(grad_terms + v * (HEADS * TERM_SIZE) + term_column, grad_term, (slot == v) & term_mask)


@triton.jit
def _sum_splits(pointers: Tile, mask: Tile, first: Tile, end: Tile, ROWS: tl.constexpr, STRIDE: tl.constexpr) -> Tile:
    """Sum the entries at `pointers` of the rows `first` to `end` of the partial results."""
    split = first + get_row_indices(ROWS).to(tl.int64)
    sums = tl.load(pointers + split * STRIDE, (split < end) & mask, 0)
    for block_start in range(first + ROWS, end, ROWS):
        split = block_start + get_row_indices(ROWS).to(tl.int64)
        sums += tl.load(pointers + split * STRIDE, (split < end) & mask, 0)
    return tl.sum(sums, ROW_AXIS, keep_dims=True)


# fmt: off
@triton.jit
def merge_backward_splits_kernel(
    hubs: Tile, partials: Tile, grad_values: Tile, grad_terms: Tile, deltas: Tile,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TERM_SIZE: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr,
    THREADS: tl.constexpr, CHUNKS: tl.constexpr, TERM_CHUNKS: tl.constexpr, PARTIAL_STRIDE: tl.constexpr,
) -> None:
    # fmt: on
    """Write one hub's gradients: after the gather by source if `grad_values` is given, and by destination if not."""
    row, first, end = load_hub(hubs)
    head = get_heads(GROUP)
    term_column, term_mask = get_columns(head, HEADS, TERM_SIZE, TERM_CHUNKS, THREADS)
    TERM_OFFSET: tl.constexpr = HEADS * (TERM_SIZE if grad_values is None else WIDTH)
    if grad_values is not None:
        column, column_mask = get_columns(head, HEADS, WIDTH, CHUNKS, THREADS)
        grad_value = _sum_splits(partials + column, column_mask, first, end, ROWS, PARTIAL_STRIDE)
        tl.store(grad_values + row * (HEADS * WIDTH) + column, grad_value, column_mask)
    if grad_terms is not None:
        grad_term = _sum_splits(partials + TERM_OFFSET + term_column, term_mask, first, end, ROWS, PARTIAL_STRIDE)
        if grad_values is None:
            delta = _sum_splits(partials + 2 * TERM_OFFSET + head, head < HEADS, first, end, ROWS, PARTIAL_STRIDE)
            tl.store(deltas + row * HEADS + head, delta, head < HEADS)
            grad_term -= delta * _sum_splits(partials + term_column, term_mask, first, end, ROWS, PARTIAL_STRIDE)
        tl.store(grad_terms + row * (HEADS * TERM_SIZE) + term_column, grad_term, term_mask)
