"""The forward pass: one gather by destination, and the epilogue.

A segment takes three short loops over a buffer on the stack: its logits and their maximum, their exponentials, and the
weighted sum of the values. The last loop waits for memory, so it does nothing else.
"""

from typing import Any

from gatbench.ops.attention.cpu.edge_inputs import TERMS, VALUES, add_edge_input, apply_edge_mask, apply_edge_weight
from gatbench.ops.attention.cpu.edge_products import (
    BUFFER_ROWS,
    accumulate_edge_input,
    add_edge_product,
    add_projected_sums,
    begin_segment,
)
from gatbench.ops.attention.cpu.kernel_arguments import IS_DOT, load_arguments
from gatbench.ops.attention.cpu.simd import (
    allocate_stack,
    broadcast_lanes,
    exp,
    expm1,
    fma,
    if_positive,
    prefetch,
    read,
    reduce_lanes,
    repeat_lanes,
    write,
    zeros,
)
from gatbench.ops.attention.cpu.tiles import (
    MAX_SEGMENT_LENGTH,
    Kernel,
    apply_dropout,
    compute_score,
    get_block_range,
    get_chunk_range,
    get_stats_tiles,
    inline,
    make_tiles,
    read_parameter,
    read_segment,
    read_with_lookahead,
    shift_tile,
)

LOWEST_LOGIT = {32: -3.4e38, 64: -1.7e308}
PACKED_LANES = 8  # with fewer heads in a tile, one vector of exponentials serves several edges
TERMS_PHASE, GATHER_PHASE, MERGE_PHASE = range(3)


def get_buffer_sizes(bits: int, group: int) -> tuple[int, int, int]:
    """Return the edges in one vector of exponentials, and the bytes of the buffers of logits and of `edge_products`."""
    packed_edges, row_bytes = max(1, PACKED_LANES // group), group * bits // 8
    return packed_edges, (MAX_SEGMENT_LENGTH + packed_edges) * row_bytes, BUFFER_ROWS * row_bytes


@inline
def write_logits(
    args: Any, head: Any, term: Any, row_terms: Any, start: int, end: int, buffer: Any, products: Any, row_max: Any
) -> Any:
    """Write the logits of a segment's edges to the rows of `buffer`, and return their maximum with `row_max`."""
    weight, bias = read_parameter(term, args.weight, 1), read_parameter(head, args.bias, 0)
    is_dot, edge_ids = args.flags & IS_DOT != 0, args.dst_edge_ids
    begin_segment(args, term, row_terms, TERMS, head, products, is_dot)
    for edge in range(start, end):
        u, prefetch_node = read_with_lookahead(args, args.dst_neighbours, edge)
        prefetch(term, args.src_terms, prefetch_node)
        src_term = read(term, args.src_terms, u)
        if is_dot:
            logit = reduce_lanes(src_term * row_terms, bias)
            logit = (
                add_edge_product(args, head, logit, TERMS, term, row_terms, products, edge_ids, edge) * args.dot_scale
            )
        else:
            t = add_edge_input(args, term, src_term, TERMS, edge_ids, edge) + row_terms
            logit = compute_score(args, t, weight, bias, head[0] + 1)[0]
        logit = apply_edge_mask(args, head, logit, edge_ids, edge)
        write((head[0], 0, head[2]), buffer, edge - start, logit)
        row_max = if_positive(logit - row_max, logit, row_max)
    return row_max


@inline
def exponentiate_logits(packed: Any, packed_edges: int, buffer: Any, edge_count: int, row_max: Any) -> None:
    """Replace each logit in `buffer` by exp(logit - row_max). The tile `packed` spans `packed_edges` rows."""
    for offset in range(0, edge_count, packed_edges):
        write(packed, buffer, offset, exp(read(packed, buffer, offset) - repeat_lanes(row_max, packed[0])))


@inline
def _sum_messages(args: Any, head: Any, value: Any, start: int, end: int, buffer: Any, sums: Any) -> Any:
    """Return the sum of a segment's weights in `buffer`, and the sum of its messages times these weights."""
    row_sum, aggregate, edge_ids = head[0], value[0], args.dst_edge_ids
    begin_segment(args, value, aggregate, VALUES, head, sums, False)
    for edge in range(start, end):
        u, prefetch_node = read_with_lookahead(args, args.dst_neighbours, edge)
        prefetch(value, args.values, prefetch_node)
        alpha = read((head[0], 0, head[2]), buffer, edge - start)
        row_sum = row_sum + alpha
        value_weight = apply_edge_weight(args, head, apply_dropout(args, alpha, edge_ids, edge, head), edge_ids, edge)
        aggregate = fma(broadcast_lanes(value_weight, aggregate), read(value, args.values, u), aggregate)
        aggregate = accumulate_edge_input(args, value, aggregate, VALUES, head, value_weight, sums, edge_ids, edge)
    return row_sum, add_projected_sums(args, value, aggregate, VALUES, head, sums)


@inline
def _finish_row(args: Any, head: Any, value: Any, v: int, row_max: Any, row_sum: Any, aggregate: Any) -> None:
    """Normalise a row's aggregate, apply the epilogue, and store the output and the statistics."""
    inverse_row_sum = if_positive(row_sum, (head[0] + 1) / row_sum, head[0])
    out = fma(aggregate, broadcast_lanes(inverse_row_sum, aggregate), read_parameter(value, args.out_bias, 0))
    if args.residual[0]:
        out = out + read(value, args.residual, v)
    if args.elu:
        out = if_positive(out, out, expm1(out))
    write(value, args.out, v, out)
    if args.stats[0]:
        _, max_tile, sum_tile = get_stats_tiles(args, head)
        write(max_tile, args.stats, v, row_max)
        write(sum_tile, args.stats, v, inverse_row_sum)


def make_forward_kernel(bits: int, group: int, term_size: int, width: int, generic: int, flags: int) -> Kernel:
    """Return the forward kernel. Its phases compute the terms from the values, gather, and merge the hubs' splits.

    A split's row of `partials` holds its unnormalised aggregate, its largest logit and its sum of exponentials.
    """
    lowest_logit = LOWEST_LOGIT[bits]
    packed_edges, logit_bytes, product_bytes = get_buffer_sizes(bits, group)

    def attention_forward(address: int, phase: int, first_head: int, item: int) -> None:
        args = load_arguments(address, flags)
        head, term, value = make_tiles(args, first_head, bits, group, term_size, width, generic)
        split_max, split_sum = (
            shift_tile(head, args.heads * args.width),
            shift_tile(head, args.heads * (args.width + 1)),
        )
        zero = head[0]
        if phase == TERMS_PHASE:
            src_vector, dst_vector = read(value, args.src_attention, 0), read(value, args.dst_attention, 0)
            for u in get_block_range(args.src_count, item, args.block_count):
                src_values = read(value, args.values, u)
                write(head, args.src_terms, u, reduce_lanes(src_values * src_vector, zero))
                if u < args.dst_count:
                    write(head, args.dst_terms, u, reduce_lanes(src_values * dst_vector, zero))
        elif phase == GATHER_PHASE:
            buffer, products = (allocate_stack(logit_bytes), group + 0), (allocate_stack(product_bytes), group + 0)
            packed = zeros(bits, packed_edges, group), 0, packed_edges * group
            for index in get_chunk_range(args.dst_chunks, item):
                v, start, end, slot = read_segment(args.dst_table, index)
                row_terms = read(term, args.dst_terms, v)
                row_max = write_logits(args, head, term, row_terms, start, end, buffer, products, zero + lowest_logit)
                exponentiate_logits(packed, packed_edges, buffer, end - start, row_max)
                row_sum, aggregate = _sum_messages(args, head, value, start, end, buffer, products)
                if term_size == 1 and args.stats[0]:
                    write(head, args.stats, v, reduce_lanes(row_terms, zero))
                if slot == v:
                    _finish_row(args, head, value, v, row_max, row_sum, aggregate)
                else:
                    write(value, args.partials, slot - args.dst_count, aggregate)
                    write(split_max, args.partials, slot - args.dst_count, row_max)
                    write(split_sum, args.partials, slot - args.dst_count, row_sum)
        else:
            v, first_split, end_split, _ = read_segment(args.dst_hubs, item)
            row_max, row_sum, aggregate = zero + lowest_logit, zero, value[0]
            for split in range(first_split, end_split):
                logit = read(split_max, args.partials, split)
                row_max = if_positive(logit - row_max, logit, row_max)
            for split in range(first_split, end_split):
                factor = exp(read(split_max, args.partials, split) - row_max)
                row_sum = fma(factor, read(split_sum, args.partials, split), row_sum)
                aggregate = fma(broadcast_lanes(factor, aggregate), read(value, args.partials, split), aggregate)
            _finish_row(args, head, value, v, row_max, row_sum, aggregate)

    return attention_forward
