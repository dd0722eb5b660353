"""Functions for an edge input that enters only through products with a destination's row, as all do for `dot`.

They never project an edge's features a. With the projection P, row · P a = (Pᵀ row) · a and Σ w P a = P Σ w a, so P is
applied once for each segment. `buffer` is a matrix on the stack with one column for each head of the tile. Its row
2 d holds feature d of Pᵀ row, and its row 2 d + 1 that of Σ w a. `edge_inputs` describes the other arguments.
"""

from typing import Any

from gatbench.ops.attention.cpu.edge_inputs import compile_with_flags_only
from gatbench.ops.attention.cpu.kernel_arguments import HAS_PROJECTION, HAS_TENSOR
from gatbench.ops.attention.cpu.simd import broadcast_lanes, fma, make_scalar_tile, prefetch, read, reduce_lanes, write
from gatbench.ops.attention.cpu.tiles import read_with_lookahead

MAX_FEATURE_COUNT = 64
BUFFER_ROWS = 2 * MAX_FEATURE_COUNT


@compile_with_flags_only
def begin_segment(args: Any, tile: Any, row: Any, index: int, head: Any, buffer: Any, needs_products: bool) -> Any:
    """Clear the sums in `buffer`. With `needs_products`, also store Pᵀ `row` there, for `add_edge_product`."""
    if args.flags >> index & HAS_PROJECTION:
        operand, column = args.edge_inputs[index], (head[0], 0, head[2])
        for feature in range(operand.feature_count):
            write(column, buffer, 2 * feature + 1, head[0])
            if needs_products:
                write(column, buffer, 2 * feature, reduce_lanes(row * read(tile, operand.projection, feature), head[0]))
    return row


@compile_with_flags_only
def add_edge_product(
    args: Any, head: Any, total: Any, index: int, tile: Any, row: Any, buffer: Any, edge_ids: Any, edge: int
) -> Any:
    """Return `total` plus each head's dot product of `row` and the edge's input."""
    if not args.flags >> index & (HAS_TENSOR | HAS_PROJECTION):
        return total
    operand, (edge_id, prefetch_id) = args.edge_inputs[index], read_with_lookahead(args, edge_ids, edge)
    if args.flags >> index & HAS_TENSOR:
        prefetch(tile, operand.rows, prefetch_id)
        return total + reduce_lanes(row * read(tile, operand.rows, edge_id), total)
    prefetch(make_scalar_tile(tile, 0), operand.rows, prefetch_id)
    prefetch(make_scalar_tile(tile, operand.feature_count - 1), operand.rows, prefetch_id)
    product = head[0]
    for feature in range(operand.feature_count):
        factor = broadcast_lanes(read(make_scalar_tile(tile, feature), operand.rows, edge_id), total)
        product = fma(factor, read((head[0], 0, head[2]), buffer, 2 * feature), product)
    return total + product


@compile_with_flags_only
def accumulate_edge_input(
    args: Any, tile: Any, total: Any, index: int, head: Any, weight: Any, buffer: Any, edge_ids: Any, edge: int
) -> Any:
    """Return `total` plus `weight` times the edge's input. A projected one goes to the sums in `buffer` instead."""
    if not args.flags >> index & (HAS_TENSOR | HAS_PROJECTION):
        return total
    operand, (edge_id, prefetch_id) = args.edge_inputs[index], read_with_lookahead(args, edge_ids, edge)
    if args.flags >> index & HAS_TENSOR:
        prefetch(tile, operand.rows, prefetch_id)
        return fma(broadcast_lanes(weight, total), read(tile, operand.rows, edge_id), total)
    prefetch(make_scalar_tile(tile, 0), operand.rows, prefetch_id)
    prefetch(make_scalar_tile(tile, operand.feature_count - 1), operand.rows, prefetch_id)
    column = head[0], 0, head[2]
    for feature in range(operand.feature_count):
        factor = broadcast_lanes(read(make_scalar_tile(tile, feature), operand.rows, edge_id), weight)
        write(column, buffer, 2 * feature + 1, fma(factor, weight, read(column, buffer, 2 * feature + 1)))
    return total


@compile_with_flags_only
def add_projected_sums(args: Any, tile: Any, total: Any, index: int, head: Any, buffer: Any) -> Any:
    """Return `total` plus the projection of the sums in `buffer`."""
    if args.flags >> index & HAS_PROJECTION:
        operand = args.edge_inputs[index]
        for feature in range(operand.feature_count):
            factor = broadcast_lanes(read((head[0], 0, head[2]), buffer, 2 * feature + 1), total)
            total = fma(factor, read(tile, operand.projection, feature), total)
    return total


@compile_with_flags_only
def write_product_gradient(
    args: Any, head: Any, weight: Any, index: int, tile: Any, row: Any, buffer: Any, edge_ids: Any, edge: int
) -> Any:
    """Store `weight` times `row`, the gradient of the edge's input, or add its share to that of the edge's features."""
    operand = args.edge_inputs[index]
    if not args.flags >> index & (HAS_TENSOR | HAS_PROJECTION) or not operand.grad_rows[0]:
        return weight
    edge_id, prefetch_id = read_with_lookahead(args, edge_ids, edge)
    if args.flags >> index & HAS_TENSOR:
        prefetch(tile, operand.grad_rows, prefetch_id)
        write(tile, operand.grad_rows, edge_id, broadcast_lanes(weight, row) * row)
        return weight
    prefetch(make_scalar_tile(tile, 0), operand.grad_rows, prefetch_id)
    for feature in range(operand.feature_count):
        scalar = make_scalar_tile(tile, feature)
        gradient = reduce_lanes(weight * read((head[0], 0, head[2]), buffer, 2 * feature), scalar[0])
        write(scalar, operand.grad_rows, edge_id, read(scalar, operand.grad_rows, edge_id) + gradient)
    return weight


@compile_with_flags_only
def add_projection_gradient(args: Any, tile: Any, row: Any, index: int, head: Any, buffer: Any, chunk: int) -> Any:
    """Add the outer product of the sums in `buffer` and `row` to the chunk's gradient of the projection."""
    if args.flags >> index & HAS_PROJECTION:
        operand = args.edge_inputs[index]
        for feature in range(operand.feature_count):
            factor = broadcast_lanes(read((head[0], 0, head[2]), buffer, 2 * feature + 1), row)
            position = chunk * operand.feature_count + feature
            write(tile, operand.partial_sums, position, fma(factor, row, read(tile, operand.partial_sums, position)))
    return row
