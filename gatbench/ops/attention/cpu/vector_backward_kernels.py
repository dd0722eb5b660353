"""The backward pass for additive vector terms: a gather by destination, then one by source. Both recompute the weights.

If dα is the gradient of a weight α, that of its logit is α (dα - delta[v]), and delta[v] = Σ α dα over the edges
that enter v. Every sum has one owner, so the thread count does not affect it.
"""

from typing import Any

from gatbench.ops.attention.cpu.edge_inputs import (
    TERMS,
    VALUES,
    add_edge_input,
    apply_edge_mask,
    apply_edge_weight,
    differentiate_message,
    write_edge_gradient,
)
from gatbench.ops.attention.cpu.kernel_arguments import load_arguments
from gatbench.ops.attention.cpu.simd import broadcast_lanes, exp, fma, prefetch, read, reduce_lanes, write
from gatbench.ops.attention.cpu.tiles import (
    Kernel,
    apply_dropout,
    compute_score,
    get_chunk_range,
    get_stats_tiles,
    inline,
    make_tiles,
    read_parameter,
    read_segment,
    read_with_lookahead,
    shift_tile,
    sum_splits,
)

DESTINATION_PHASE, DESTINATION_MERGE_PHASE, SOURCE_PHASE, SOURCE_MERGE_PHASE = range(4)


@inline
def _finish_destination(args: Any, head: Any, term: Any, v: int, delta: Any, grad_sum: Any, grad_mean: Any) -> None:
    """Write delta, and the gradient of the destination's terms: Σ α dα dlogit/dt - delta Σ α dlogit/dt."""
    write(head, args.deltas, v, delta)
    write(term, args.grad_dst_terms, v, grad_sum - broadcast_lanes(delta, grad_sum) * grad_mean)


@inline
def _gather_by_destination(args: Any, head: Any, term: Any, value: Any, chunk: int) -> None:
    weight, bias, one = read(term, args.weight, 0), read_parameter(head, args.bias, 0), head[0] + 1
    (_, max_tile, sum_tile), edge_ids = get_stats_tiles(args, head), args.dst_edge_ids
    for index in get_chunk_range(args.dst_chunks, chunk):
        v, start, end, slot = read_segment(args.dst_table, index)
        row_terms, grad = read(term, args.dst_terms, v), read(value, args.grad_out, v)
        row_max, inverse_row_sum = read(max_tile, args.stats, v), read(sum_tile, args.stats, v)
        delta, weighted_grad_sum, score_grad_mean = head[0], term[0], term[0]
        for edge in range(start, end):
            u, prefetch_node = read_with_lookahead(args, args.dst_neighbours, edge)
            prefetch(term, args.src_terms, prefetch_node)
            prefetch(value, args.values, prefetch_node)
            src_term = add_edge_input(args, term, read(term, args.src_terms, u), TERMS, edge_ids, edge)
            logit, t_slope, _, _ = compute_score(args, src_term + row_terms, weight, bias, one)
            alpha = exp(apply_edge_mask(args, head, logit, edge_ids, edge) - row_max) * inverse_row_sum
            kept_alpha = apply_dropout(args, alpha, edge_ids, edge, head)
            value_weight = apply_edge_weight(args, head, kept_alpha, edge_ids, edge)
            message = add_edge_input(args, value, read(value, args.values, u), VALUES, edge_ids, edge)
            alpha_grad_product = value_weight * reduce_lanes(grad * message, one)
            delta = delta + alpha_grad_product
            weighted_grad_sum = fma(broadcast_lanes(alpha_grad_product, row_terms), t_slope, weighted_grad_sum)
            score_grad_mean = fma(broadcast_lanes(alpha, row_terms), t_slope, score_grad_mean)
        if slot == v:
            _finish_destination(args, head, term, v, delta, weighted_grad_sum, score_grad_mean)
        else:
            split, term_count = slot - args.dst_count, args.heads * args.term_size
            write(term, args.partials, split, weighted_grad_sum)
            write(shift_tile(term, term_count), args.partials, split, score_grad_mean)
            write(shift_tile(head, 2 * term_count), args.partials, split, delta)


@inline
def write_source_gradients(
    args: Any, term: Any, value: Any, u: int, slot: int, grad_term: Any, grad_value: Any
) -> None:
    """Store a segment's gradients of the source terms and the values, in `partials` if it is a split."""
    if slot == u:
        write(value, args.grad_values, u, grad_value)
        write(term, args.grad_src_terms, u, grad_term)
    else:
        write(value, args.partials, slot - args.src_count, grad_value)
        write(shift_tile(term, args.heads * args.width), args.partials, slot - args.src_count, grad_term)


@inline
def merge_source_splits(args: Any, term: Any, value: Any, hub: int) -> None:
    """Sum the results of `write_source_gradients` over one hub's splits."""
    u, first, end, _ = read_segment(args.src_hubs, hub)
    write(value, args.grad_values, u, sum_splits(value, args.partials, first, end))
    grad_term = sum_splits(shift_tile(term, args.heads * args.width), args.partials, first, end)
    write(term, args.grad_src_terms, u, grad_term)


@inline
def _gather_by_source(args: Any, head: Any, term: Any, value: Any, chunk: int) -> None:
    """Write the gradients of the values, source terms and edge inputs, and the chunk's sums for the parameters."""
    weight, bias, one = read(term, args.weight, 0), read_parameter(head, args.bias, 0), head[0] + 1
    (_, max_tile, sum_tile), edge_ids = get_stats_tiles(args, head), args.src_edge_ids
    grad_weight, grad_bias = term[0], head[0]
    for index in get_chunk_range(args.src_chunks, chunk):
        u, start, end, slot = read_segment(args.src_table, index)
        row_terms, src_values = read(term, args.src_terms, u), read(value, args.values, u)
        grad_term, grad_value = term[0], value[0]
        for edge in range(start, end):
            v, prefetch_node = read_with_lookahead(args, args.src_neighbours, edge)
            prefetch(term, args.dst_terms, prefetch_node)
            prefetch(max_tile, args.stats, prefetch_node)
            prefetch(head, args.deltas, prefetch_node)
            prefetch(value, args.grad_out, prefetch_node)
            t = add_edge_input(args, term, row_terms, TERMS, edge_ids, edge) + read(term, args.dst_terms, v)
            logit, t_slope, weight_slope, bias_slope = compute_score(args, t, weight, bias, one)
            logit = apply_edge_mask(args, head, logit, edge_ids, edge)
            alpha = exp(logit - read(max_tile, args.stats, v)) * read(sum_tile, args.stats, v)
            value_weight, grad, alpha_grad_product = differentiate_message(
                args, head, value, src_values, alpha, v, edge, chunk
            )
            grad_logit = alpha_grad_product - alpha * read(head, args.deltas, v)
            long_grad_logit = broadcast_lanes(grad_logit, row_terms)
            grad_value = fma(broadcast_lanes(value_weight, grad), grad, grad_value)
            grad_term = fma(long_grad_logit, t_slope, grad_term)
            grad_weight = fma(long_grad_logit, weight_slope, grad_weight)
            grad_bias = fma(grad_logit, bias_slope, grad_bias)
            write_edge_gradient(args, term, long_grad_logit * t_slope, TERMS, edge_ids, edge, chunk)
        write_source_gradients(args, term, value, u, slot, grad_term, grad_value)
    write(term, args.partial_sums, chunk, grad_weight)
    write(shift_tile(head, args.heads * args.term_size), args.partial_sums, chunk, grad_bias)


def make_vector_backward_kernel(bits: int, group: int, term_size: int, width: int, generic: int, flags: int) -> Kernel:
    """Return the backward kernel. Its phases are the two gathers, each followed by a merge of its hubs' splits."""

    def attention_vector_backward(address: int, phase: int, first_head: int, item: int) -> None:
        args = load_arguments(address, flags)
        head, term, value = make_tiles(args, first_head, bits, group, term_size, width, generic)
        if phase == DESTINATION_PHASE:
            _gather_by_destination(args, head, term, value, item)
        elif phase == DESTINATION_MERGE_PHASE:
            (v, first, end, _), term_count = read_segment(args.dst_hubs, item), args.heads * args.term_size
            delta = sum_splits(shift_tile(head, 2 * term_count), args.partials, first, end)
            score_grad_mean = sum_splits(shift_tile(term, term_count), args.partials, first, end)
            _finish_destination(
                args, head, term, v, delta, sum_splits(term, args.partials, first, end), score_grad_mean
            )
        elif phase == SOURCE_PHASE:
            _gather_by_source(args, head, term, value, item)
        else:
            merge_source_splits(args, term, value, item)

    return attention_vector_backward
