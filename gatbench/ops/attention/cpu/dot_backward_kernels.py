"""The backward pass of the dot score: a gather by destination, then one by source.

If dα is the gradient of a weight α, that of its logit is α (dα - delta[v]), and delta[v] = Σ α dα over the edges that
enter v. The first gather writes each edge's message factor and the gradient of its dot product to `edge_scalars`, so
the second only sums rows. As in the forward pass, a segment takes several short loops that each read one matrix.
"""

from typing import Any

from gatbench.ops.attention.cpu.edge_inputs import TERMS, VALUES, apply_edge_weight, write_weight_gradient
from gatbench.ops.attention.cpu.edge_products import (
    accumulate_edge_input,
    add_edge_product,
    add_projected_sums,
    add_projection_gradient,
    begin_segment,
    write_product_gradient,
)
from gatbench.ops.attention.cpu.forward_kernels import exponentiate_logits, get_buffer_sizes, write_logits
from gatbench.ops.attention.cpu.kernel_arguments import load_arguments
from gatbench.ops.attention.cpu.simd import (
    allocate_stack,
    broadcast_lanes,
    fma,
    prefetch,
    read,
    read_index,
    reduce_lanes,
    write,
    zeros,
)
from gatbench.ops.attention.cpu.tiles import (
    Kernel,
    apply_dropout,
    get_chunk_range,
    get_stats_tiles,
    inline,
    make_tiles,
    read_segment,
    read_with_lookahead,
    sum_splits,
)
from gatbench.ops.attention.cpu.vector_backward_kernels import merge_source_splits, write_source_gradients

# A split's gradients need the delta of its whole hub, so the first two phases compute that.
DELTA_PHASE, DELTA_MERGE_PHASE, DESTINATION_PHASE, DESTINATION_MERGE_PHASE, SOURCE_PHASE, SOURCE_MERGE_PHASE = range(6)


@inline
def _write_weight_products(args: Any, head: Any, value: Any, segment: Any, buffers: Any, inverse_row_sum: Any) -> Any:
    """Normalise a segment's exponentials, write its factors and α dα to `edge_scalars`, and return Σ α dα."""
    (zero, _, group), (v, start, end, _), (alphas, _, products) = head, segment, buffers
    delta, grad, edge_ids = zero, read(value, args.grad_out, v), args.dst_edge_ids
    begin_segment(args, value, grad, VALUES, head, products, True)
    for edge in range(start, end):
        u, prefetch_node = read_with_lookahead(args, args.dst_neighbours, edge)
        position, prefetch_position = read_with_lookahead(args, args.transposed_positions, edge)
        prefetch(value, args.values, prefetch_node)
        prefetch((zero, 0, group), args.edge_scalars, prefetch_position)
        alpha = read((zero, 0, group), alphas, edge - start) * inverse_row_sum
        kept_alpha = apply_dropout(args, alpha, edge_ids, edge, head)
        value_weight = apply_edge_weight(args, head, kept_alpha, edge_ids, edge)
        grad_factor = reduce_lanes(grad * read(value, args.values, u), zero)
        grad_factor = add_edge_product(args, head, grad_factor, VALUES, value, grad, products, edge_ids, edge)
        write_weight_gradient(args, head, kept_alpha * grad_factor, edge_ids, edge)
        write((zero, 0, group), alphas, edge - start, alpha)
        write((zero, 0, group), args.edge_scalars, position, value_weight)
        write((zero, group, group), args.edge_scalars, position, value_weight * grad_factor)
        delta = delta + value_weight * grad_factor
    return delta


@inline
def _sum_query_gradient(args: Any, tiles: Any, segment: Any, buffers: Any, delta: Any, chunk: int) -> Any:
    """Complete a segment's `edge_scalars`, write its edge inputs' gradients, and return that of its query."""
    (head, term, value), (v, start, end, _), (alphas, term_products, value_products) = tiles, segment, buffers
    (zero, _, group), edge_ids, grad_query = head, args.dst_edge_ids, term[0]
    query, grad = read(term, args.dst_terms, v), read(value, args.grad_out, v)
    for edge in range(start, end):
        position = read_index(args.transposed_positions, edge, 0)
        alpha, value_weight = (
            read((zero, 0, group), alphas, edge - start),
            read((zero, 0, group), args.edge_scalars, position),
        )
        grad_product = (read((zero, group, group), args.edge_scalars, position) - alpha * delta) * args.dot_scale
        write((zero, group, group), args.edge_scalars, position, grad_product)
        key = read(term, args.src_terms, read_index(args.dst_neighbours, edge, 0))
        grad_query = fma(broadcast_lanes(grad_product, key), key, grad_query)
        grad_query = accumulate_edge_input(
            args, term, grad_query, TERMS, head, grad_product, term_products, edge_ids, edge
        )
        accumulate_edge_input(args, value, grad, VALUES, head, value_weight, value_products, edge_ids, edge)
        write_product_gradient(args, head, grad_product, TERMS, term, query, term_products, edge_ids, edge)
        write_product_gradient(args, head, value_weight, VALUES, value, grad, value_products, edge_ids, edge)
    add_projection_gradient(args, term, query, TERMS, head, term_products, chunk)
    add_projection_gradient(args, value, grad, VALUES, head, value_products, chunk)
    return add_projected_sums(args, term, grad_query, TERMS, head, term_products)


@inline
def _sum_weighted_rows(args: Any, tile: Any, matrix: Any, factors: Any, start: int, end: int) -> Any:
    """Sum the rows of `matrix` at a source segment's destinations, times the tile `factors` of `edge_scalars`."""
    total = tile[0]
    for edge in range(start, end):
        v, prefetch_node = read_with_lookahead(args, args.src_neighbours, edge)
        prefetch(tile, matrix, prefetch_node)
        factor = broadcast_lanes(read(factors, args.edge_scalars, edge), total)
        total = fma(factor, read(tile, matrix, v), total)
    return total


def make_dot_backward_kernel(bits: int, group: int, term_size: int, width: int, generic: int, flags: int) -> Kernel:
    """Return the backward kernel. Its phases are three gathers, each followed by a merge of its hubs' splits."""
    packed_edges, logit_bytes, product_bytes = get_buffer_sizes(bits, group)

    def attention_dot_backward(address: int, phase: int, first_head: int, item: int) -> None:
        args = load_arguments(address, flags)
        head, term, value = tiles = make_tiles(args, first_head, bits, group, term_size, width, generic)
        if phase in (DELTA_PHASE, DESTINATION_PHASE):
            logits, term_products = (allocate_stack(logit_bytes), group + 0), (allocate_stack(product_bytes), group + 0)
            buffers = logits, term_products, (allocate_stack(product_bytes), group + 0)
            packed = zeros(bits, packed_edges, group), 0, packed_edges * group
            _, max_tile, sum_tile = get_stats_tiles(args, head)
            for index in get_chunk_range(args.dst_chunks, item):
                v, start, end, slot = segment = read_segment(args.dst_table, index)
                if phase == DELTA_PHASE and slot == v:
                    continue
                row_max, inverse_row_sum = read(max_tile, args.stats, v), read(sum_tile, args.stats, v)
                write_logits(
                    args, head, term, read(term, args.dst_terms, v), start, end, logits, term_products, row_max
                )
                exponentiate_logits(packed, packed_edges, logits, end - start, row_max)
                delta = _write_weight_products(args, head, value, segment, buffers, inverse_row_sum)
                if phase == DELTA_PHASE:
                    write(head, args.partials, slot - args.dst_count, delta)
                    continue
                delta = delta if slot == v else read(head, args.deltas, v)
                grad_query = _sum_query_gradient(args, tiles, segment, buffers, delta, item)
                if slot == v:
                    write(term, args.grad_dst_terms, v, grad_query)
                else:
                    write(term, args.partials, slot - args.dst_count, grad_query)
        elif phase == DELTA_MERGE_PHASE:
            v, first_split, end_split, _ = read_segment(args.dst_hubs, item)
            write(head, args.deltas, v, sum_splits(head, args.partials, first_split, end_split))
        elif phase == DESTINATION_MERGE_PHASE:
            v, first_split, end_split, _ = read_segment(args.dst_hubs, item)
            write(term, args.grad_dst_terms, v, sum_splits(term, args.partials, first_split, end_split))
        elif phase == SOURCE_PHASE:
            value_factors, term_factors = (head[0], 0, head[2]), (head[0], head[2], head[2])
            for index in get_chunk_range(args.src_chunks, item):
                u, start, end, slot = read_segment(args.src_table, index)
                grad_value = _sum_weighted_rows(args, value, args.grad_out, value_factors, start, end)
                grad_key = _sum_weighted_rows(args, term, args.dst_terms, term_factors, start, end)
                write_source_gradients(args, term, value, u, slot, grad_key, grad_value)
        else:
            merge_source_splits(args, term, value, item)

    return attention_dot_backward
