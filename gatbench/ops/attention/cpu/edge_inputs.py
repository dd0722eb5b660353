"""Functions that read the edge inputs and write their gradients.

Edge tensors are in the caller's order: the edge at index `edge` of a `Segments` has the row `edge_ids[edge]`. Each
function prefetches the row of a later edge. LLVM inlines it, and removes the branches that the flags exclude.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.compiler import Flags
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from gatbench.ops.attention.cpu.kernel_arguments import (
    HAS_MASK,
    HAS_PROJECTION,
    HAS_TENSOR,
    HAS_WEIGHT,
    ArgumentsPointer,
)
from gatbench.ops.attention.cpu.simd import (
    broadcast_lanes,
    fma,
    if_positive,
    make_scalar_tile,
    prefetch,
    read,
    reduce_lanes,
    write,
)
from gatbench.ops.attention.cpu.tiles import (
    apply_dropout,
    inline,
    read_with_lookahead,
)

TERMS, VALUES = range(2)  # the indices of `KernelArguments.edge_inputs`


def compile_with_flags_only[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function(args, tile, vector, ...)` callable in kernels. It returns a vector of the same type.

    In a kernel without flags, a call evaluates to `vector`, and `function` is not compiled.
    """

    class Template(AbstractTemplate):
        key = function

        def generic(self, argument_types: Any, keywords: Any) -> Any:
            return argument_types[2](*argument_types)

    infer_global(function, types.Function(Template))

    @lower_builtin(function, ArgumentsPointer, types.VarArg(types.Any))
    def lower_call(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        if not signature.args[0].has_flags:
            return arguments[2]
        options = Flags()
        options.forceinline, options.error_model = True, "numpy"
        compiled = context.compile_subroutine(builder, function, signature, flags=options)
        return context.call_internal_no_propagate(builder, compiled.fndesc, signature, arguments)[1]

    return function


@compile_with_flags_only
def add_edge_input(args: Any, tile: Any, node_row: Any, index: int, edge_ids: Any, edge: int) -> Any:
    """Return `node_row` plus the edge's terms or values, as `index` selects."""
    if not args.flags >> index & (HAS_TENSOR | HAS_PROJECTION):
        return node_row
    operand, (edge_id, prefetch_id) = args.edge_inputs[index], read_with_lookahead(args, edge_ids, edge)
    if args.flags >> index & HAS_TENSOR:
        prefetch(tile, operand.rows, prefetch_id)
        return node_row + read(tile, operand.rows, edge_id)
    prefetch(make_scalar_tile(tile, 0), operand.rows, prefetch_id)
    prefetch(make_scalar_tile(tile, operand.feature_count - 1), operand.rows, prefetch_id)
    for feature in range(operand.feature_count):
        factor = broadcast_lanes(read(make_scalar_tile(tile, feature), operand.rows, edge_id), tile[0])
        node_row = fma(factor, read(tile, operand.projection, feature), node_row)
    return node_row


@compile_with_flags_only
def write_edge_gradient(args: Any, tile: Any, gradient: Any, index: int, edge_ids: Any, edge: int, chunk: int) -> Any:
    """Store `gradient`, that of the edge's terms or values, or add its share to the gradients of their projection.

    The head groups run one after another, so the sum over them in the features' gradient has a fixed order.
    """
    if not args.flags >> index & (HAS_TENSOR | HAS_PROJECTION):
        return gradient
    operand, (edge_id, prefetch_id) = args.edge_inputs[index], read_with_lookahead(args, edge_ids, edge)
    if args.flags >> index & HAS_TENSOR:
        prefetch(tile, operand.grad_rows, prefetch_id)
        write(tile, operand.grad_rows, edge_id, gradient)
        return gradient
    for feature in range(operand.feature_count):
        scalar, row = make_scalar_tile(tile, feature), chunk * operand.feature_count + feature
        factor = broadcast_lanes(read(scalar, operand.rows, edge_id), gradient)
        write(tile, operand.partial_sums, row, fma(factor, gradient, read(tile, operand.partial_sums, row)))
        if operand.grad_rows[0]:
            prefetch(scalar, operand.grad_rows, prefetch_id)
            grad_feature = reduce_lanes(gradient * read(tile, operand.projection, feature), scalar[0])
            write(scalar, operand.grad_rows, edge_id, read(scalar, operand.grad_rows, edge_id) + grad_feature)
    return gradient


@compile_with_flags_only
def apply_edge_mask(args: Any, head: Any, logit: Any, edge_ids: Any, edge: int) -> Any:
    """Return `logit`, or -inf for a masked edge. It does not branch on the mask, which is unpredictable."""
    if not args.flags & HAS_MASK:
        return logit
    scalar, (edge_id, prefetch_id) = make_scalar_tile(head, 0), read_with_lookahead(args, edge_ids, edge)
    prefetch(scalar, args.edge_mask, prefetch_id)
    return if_positive(broadcast_lanes(read(scalar, args.edge_mask, edge_id), logit), logit, head[0] - math.inf)


@compile_with_flags_only
def apply_edge_weight(args: Any, head: Any, alpha: Any, edge_ids: Any, edge: int) -> Any:
    """Return `alpha` times the edge's weight."""
    if not args.flags & HAS_WEIGHT:
        return alpha
    edge_id, prefetch_id = read_with_lookahead(args, edge_ids, edge)
    prefetch(head, args.edge_weight, prefetch_id)
    return alpha * read(head, args.edge_weight, edge_id)


@compile_with_flags_only
def write_weight_gradient(args: Any, head: Any, gradient: Any, edge_ids: Any, edge: int) -> Any:
    """Store `gradient`, that of the edge's weight."""
    if args.flags & HAS_WEIGHT:
        edge_id, prefetch_id = read_with_lookahead(args, edge_ids, edge)
        prefetch(head, args.grad_edge_weight, prefetch_id)
        write(head, args.grad_edge_weight, edge_id, gradient)
    return gradient


@inline
def differentiate_message(
    args: Any, head: Any, value: Any, src_values: Any, alpha: Any, v: int, edge: int, chunk: int
) -> Any:
    """In a gather by source, write the gradients of the edge's values and weight.

    Returns:
        The factor of the edge's message, the row of `grad_out`, and α dα.
    """
    edge_ids, grad = args.src_edge_ids, read(value, args.grad_out, v)
    kept_alpha = apply_dropout(args, alpha, edge_ids, edge, head)
    value_weight = apply_edge_weight(args, head, kept_alpha, edge_ids, edge)
    grad_factor = reduce_lanes(grad * add_edge_input(args, value, src_values, VALUES, edge_ids, edge), alpha)
    write_edge_gradient(args, value, broadcast_lanes(value_weight, grad) * grad, VALUES, edge_ids, edge, chunk)
    write_weight_gradient(args, head, kept_alpha * grad_factor, edge_ids, edge)
    return value_weight, grad, value_weight * grad_factor
