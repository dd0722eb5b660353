"""The backward pass for scalar terms, with one gather, and that of a layer's epilogue.

If dα is the gradient of a weight α, that of its logit is α (dα - delta[v]), and delta[v] = Σ α dα over the edges
that enter v. The gather, by source, writes α dα and α of each edge to `edge_scalars`. Two passes over these scalars
then give delta and the gradients of the terms. Every sum has one owner, so the thread count does not affect it.
"""

from typing import Any

from gatbench.ops.attention.cpu.edge_inputs import (
    TERMS,
    add_edge_input,
    apply_edge_mask,
    differentiate_message,
    write_edge_gradient,
)
from gatbench.ops.attention.cpu.kernel_arguments import load_arguments
from gatbench.ops.attention.cpu.simd import (
    broadcast_lanes,
    exp,
    fma,
    if_positive,
    prefetch,
    read,
    read_index,
    reduce_lanes,
    write,
)
from gatbench.ops.attention.cpu.tiles import (
    MAX_SEGMENT_LENGTH,
    Kernel,
    get_block_range,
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

GATHER_PHASE, MERGE_PHASE, DESTINATION_PHASE, SOURCE_PHASE = range(4)


@inline
def _read_edge_scalars(args: Any, head: Any, position: int) -> Any:
    """Return α dα, α and the slope of LeakyReLU of one edge. The sign of the stored α is that of the edge's t."""
    zero, _, group = head
    signed_alpha = read((zero, group, group), args.edge_scalars, position)
    slope = if_positive(signed_alpha, zero + 1, zero + args.inner_slope)
    alpha = if_positive(signed_alpha, signed_alpha, zero - signed_alpha)
    return read((zero, 0, group), args.edge_scalars, position), alpha, slope


@inline
def _gather_by_source(args: Any, head: Any, value: Any, chunk: int) -> None:
    """Write the gradients of the values, edge values and edge weights, and `edge_scalars`."""
    (zero, _, group), edge_ids = head, args.src_edge_ids
    dst_term, row_max, inverse_row_sum = get_stats_tiles(args, head)
    src_vector = read_parameter(value, args.src_attention, 0)
    for index in get_chunk_range(args.src_chunks, chunk):
        u, start, end, slot = read_segment(args.src_table, index)
        src_values, grad_value = read(value, args.values, u), value[0]
        src_term = (
            reduce_lanes(src_values * src_vector, zero) if args.src_attention[0] else read(head, args.src_terms, u)
        )
        for edge in range(start, end):
            v, prefetch_node = read_with_lookahead(args, args.src_neighbours, edge)
            prefetch(dst_term, args.stats, prefetch_node)
            prefetch(inverse_row_sum, args.stats, prefetch_node)
            prefetch(value, args.grad_out, prefetch_node)
            t = add_edge_input(args, head, src_term, TERMS, edge_ids, edge) + read(dst_term, args.stats, v)
            logit = apply_edge_mask(args, head, if_positive(t, t, t * args.inner_slope), edge_ids, edge)
            alpha = exp(logit - read(row_max, args.stats, v)) * read(inverse_row_sum, args.stats, v)
            value_weight, grad, alpha_grad_product = differentiate_message(
                args, head, value, src_values, alpha, v, edge, chunk
            )
            grad_value = fma(broadcast_lanes(value_weight, grad), grad, grad_value)
            write((zero, 0, group), args.edge_scalars, edge, alpha_grad_product)
            write((zero, group, group), args.edge_scalars, edge, if_positive(t, alpha, zero - alpha))
        if slot == u:
            write(value, args.grad_values, u, grad_value)
        else:
            write(value, args.partials, slot - args.src_count, grad_value)


@inline
def _sum_by_destination(args: Any, head: Any, chunk: int) -> None:
    """Write delta and the gradient of the destination terms, for the rows that start in `chunk`."""
    for index in get_chunk_range(args.dst_chunks, chunk):
        v, start, _, _ = read_segment(args.dst_table, index)
        if start != read_index(args.dst_offsets, v, 0):
            continue
        end, delta, weighted_grad_sum, score_grad_mean = (
            read_index(args.dst_offsets, v + 1, 0),
            head[0],
            head[0],
            head[0],
        )
        for block_start in range(start, end, MAX_SEGMENT_LENGTH):  # two levels bound the rounding error
            block_delta, block_sum, block_mean = head[0], head[0], head[0]
            for edge in range(block_start, min(block_start + MAX_SEGMENT_LENGTH, end)):
                position, prefetch_position = read_with_lookahead(args, args.transposed_positions, edge)
                prefetch((head[0], 0, head[2]), args.edge_scalars, prefetch_position)
                alpha_grad_product, alpha, slope = _read_edge_scalars(args, head, position)
                block_delta = block_delta + alpha_grad_product
                block_sum, block_mean = fma(slope, alpha_grad_product, block_sum), fma(slope, alpha, block_mean)
            delta, weighted_grad_sum = delta + block_delta, weighted_grad_sum + block_sum
            score_grad_mean = score_grad_mean + block_mean
        write(head, args.deltas, v, delta)
        write(head, args.grad_dst_terms, v, weighted_grad_sum - delta * score_grad_mean)


@inline
def _sum_by_source(args: Any, head: Any, value: Any, chunk: int) -> None:
    """Write the gradients of the source terms and edge terms, for the rows that start in `chunk`.

    If the terms come from the values, add their gradients to that of the values instead, and write the chunk's partial
    sums of the attention vectors' gradients.
    """
    src_vector, dst_vector = read_parameter(value, args.src_attention, 0), read_parameter(value, args.dst_attention, 0)
    grad_src_vector, grad_dst_vector = value[0], value[0]
    for index in get_chunk_range(args.src_chunks, chunk):
        u, start, _, _ = read_segment(args.src_table, index)
        if start != read_index(args.src_offsets, u, 0):
            continue
        end, grad_src_term = read_index(args.src_offsets, u + 1, 0), head[0]
        for block_start in range(start, end, MAX_SEGMENT_LENGTH):
            block_sum = head[0]
            for edge in range(block_start, min(block_start + MAX_SEGMENT_LENGTH, end)):
                v, prefetch_node = read_with_lookahead(args, args.src_neighbours, edge)
                prefetch(head, args.deltas, prefetch_node)
                alpha_grad_product, alpha, slope = _read_edge_scalars(args, head, edge)
                grad_logit = alpha_grad_product - alpha * read(head, args.deltas, v)
                block_sum = fma(slope, grad_logit, block_sum)
                write_edge_gradient(args, head, slope * grad_logit, TERMS, args.src_edge_ids, edge, chunk)
            grad_src_term = grad_src_term + block_sum
        if not args.src_attention[0]:
            write(head, args.grad_src_terms, u, grad_src_term)
            continue
        grad_src = broadcast_lanes(grad_src_term, value[0])
        grad_dst = broadcast_lanes(read(head, args.grad_dst_terms, u) if u < args.dst_count else head[0], value[0])
        grad_value, src_values = read(value, args.grad_values, u), read(value, args.values, u)
        write(value, args.grad_values, u, fma(grad_src, src_vector, fma(grad_dst, dst_vector, grad_value)))
        grad_src_vector = fma(grad_src, src_values, grad_src_vector)
        grad_dst_vector = fma(grad_dst, src_values, grad_dst_vector)
    if args.src_attention[0]:
        write(value, args.partial_sums, chunk, grad_src_vector)
        write(shift_tile(value, args.heads * args.width), args.partial_sums, chunk, grad_dst_vector)


def make_scalar_backward_kernel(bits: int, group: int, term_size: int, width: int, generic: int, flags: int) -> Kernel:
    """Return the backward kernel. Its phases gather, merge the hubs' splits, and sum by destination and by source."""

    def attention_scalar_backward(address: int, phase: int, first_head: int, item: int) -> None:
        args = load_arguments(address, flags)
        head, _, value = make_tiles(args, first_head, bits, group, term_size, width, generic)
        if phase == GATHER_PHASE:
            _gather_by_source(args, head, value, item)
        elif phase == MERGE_PHASE:
            u, first_split, end_split, _ = read_segment(args.src_hubs, item)
            write(value, args.grad_values, u, sum_splits(value, args.partials, first_split, end_split))
        elif phase == DESTINATION_PHASE:
            _sum_by_destination(args, head, item)
        else:
            _sum_by_source(args, head, value, item)

    return attention_scalar_backward


def make_epilogue_backward_kernel(bits: int, group: int, term_size: int, width: int, generic: int) -> Kernel:
    """Return a kernel that writes the gradient before ELU, and each block's partial sum of the bias gradient."""

    def epilogue_backward(address: int, phase: int, first_head: int, block: int) -> None:
        args = load_arguments(address, 0)
        value = make_tiles(args, first_head, bits, group, term_size, width, generic)[2]
        grad_bias = value[0]
        for v in get_block_range(args.dst_count, block, args.block_count):
            grad, activation = read(value, args.grad_out, v), read(value, args.out, v)
            grad = if_positive(activation, grad, grad * (activation + 1))
            write(value, args.grad_sum, v, grad)
            grad_bias = grad_bias + grad
        write(value, args.partial_sums, block, grad_bias)

    return epilogue_backward
