"""The CUDA backend: allocates the kernels' memory and launches them. It never waits for the device."""

import struct
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gatbench.ops import cuda_node_terms
from gatbench.ops.attention.arguments import (
    NO_EDGE_OPERANDS,
    AttentionArguments,
    AttentionGradients,
    Epilogue,
    LayerGradients,
    get_float_dtype,
    pack_rows,
)
from gatbench.ops.attention.cuda import backward_kernels, config, epilogue_kernels, forward_kernels
from gatbench.ops.attention.cuda.edge_scalar_kernels import sum_edge_scalars_kernel
from gatbench.ops.attention.cuda.segments import build_segments, transpose_segments
from gatbench.ops.attention.segments import Segments
from gatbench.ops.triton_launch import divide_up, launch_kernel

__all__ = [
    "build_segments",
    "run_backward",
    "run_epilogue_backward",
    "run_forward",
    "run_layer_backward",
    "transpose_segments",
]


def run_forward(
    arguments: AttentionArguments, by_dst: Segments, epilogue: Epilogue, out: Tensor, stats: Tensor | None
) -> None:
    """Write attention and its epilogue to `out`, and the softmax statistics to `stats`.

    Args:
        arguments: The operands.
        by_dst: The segments by destination.
        epilogue: The operations after the aggregation.
        out: [num_dst, out_features] or [num_dst, heads, width], with contiguous rows.
        stats: From `allocate_stats`, or None if no backward pass follows.
    """
    plan = _LaunchPlan(arguments)
    row_count, tile = out.shape[0], plan.config.gather
    residual_stride = 0 if epilogue.residual is None else epilogue.residual.stride(0)
    if epilogue.mean:
        aggregates = out.new_empty((row_count, tile.heads * tile.width), dtype=plan.float_dtype)
        outputs, output_constants = (stats, aggregates, None, None), (tile.heads * tile.width, 0, False)
    else:
        outputs = (stats, out, epilogue.bias, epilogue.residual)  # type: ignore[assignment]
        output_constants = (out.stride(0), residual_stride, epilogue.elu)
    kernel, tensors = forward_kernels.attention_forward_kernel, (arguments.dst_attention, *outputs)
    partials = plan.launch_gather(kernel, by_dst, row_count, tensors, (), output_constants)
    plan.launch_merge(forward_kernels.merge_forward_splits_kernel, by_dst, (partials, *outputs), output_constants)
    if epilogue.mean:
        rows, columns = cuda_node_terms.get_node_tile(tile.width)
        launch_kernel(
            epilogue_kernels.average_heads_kernel,
            (divide_up(row_count, rows), divide_up(tile.width, columns)),
            (aggregates, out, epilogue.bias, epilogue.residual),
            (row_count,),
            (tile.heads, tile.width, rows, columns, residual_stride, epilogue.elu),
        )


def run_backward(
    arguments: AttentionArguments,
    by_dst: Segments,
    by_src: Segments,
    grad_out: Tensor,
    stats: Tensor,
    mean: bool = False,
) -> AttentionGradients:
    """Return the gradients of attention, without its epilogue.

    Args:
        arguments: The operands of the forward pass.
        by_dst: The segments by destination.
        by_src: The segments by source.
        grad_out: The gradient of the aggregate [num_dst, heads, width], or with `mean` of its mean [num_dst, width].
        stats: The statistics that `run_forward` wrote.
        mean: Whether the heads were averaged.
    """
    plan, values, edges, grad_out = _LaunchPlan(arguments), arguments.values, arguments.edges, grad_out.contiguous()
    tile, group_count, edge_count = plan.config.gather, plan.config.group_count, by_src.neighbours.shape[0]
    grad_values, deltas = values.new_empty(values.shape), stats.new_empty((stats.shape[0], tile.heads))
    merge_kernel, edge_scalars = backward_kernels.merge_backward_splits_kernel, None
    grad_src: Any = None  # scalar terms get theirs last
    if arguments.has_vector_terms:
        grad_src, grad_dst = (terms.new_empty(terms.shape) for terms in (arguments.src_terms, arguments.dst_terms))
        kernel = backward_kernels.attention_backward_by_destination_kernel
        partials = plan.launch_gather(kernel, by_dst, stats.shape[0], (stats, grad_out, deltas, grad_dst), (), ())
        plan.launch_merge(merge_kernel, by_dst, (partials, None, grad_dst, deltas), ())
    else:
        edge_scalars = stats.new_empty(group_count * edge_count * tile.group * 2)

    # The gradients of the parameters, and of projected features, have a leading axis of partial sums.
    program_count = divide_up(by_src.table.shape[0], tile.rows)
    parameters = (arguments.weight, arguments.bias, edges.term_projection, edges.value_projection)
    partial_sums: list[Any] = [None] * 4
    for index, parameter in enumerate(parameters):
        if parameter is not None:
            program_count = min(program_count, config.MAX_SUMMING_PROGRAMS)
            partial_sums[index] = stats.new_empty(program_count, *parameter.shape)
    edge_gradients: list[Any] = [None] * 3
    for index, (operand, projection) in enumerate(zip(edges[:3], (*parameters[2:], None), strict=True)):
        if operand is not None and projection is None:
            edge_gradients[index] = operand.new_empty(operand.shape)
        elif operand is not None and arguments.needs_feature_gradients:
            edge_gradients[index] = stats.new_empty(group_count, *operand.shape)

    outputs = (grad_values, edge_scalars, deltas, grad_src, *partial_sums[:2], *edge_gradients, *partial_sums[2:])
    kernel, tensors = backward_kernels.attention_backward_by_source_kernel, (stats, grad_out, *outputs)
    partials = plan.launch_gather(kernel, by_src, values.shape[0], tensors, (edge_count,), (mean,), program_count)
    plan.launch_merge(merge_kernel, by_src, (partials, grad_values, grad_src, None), ())
    if edge_scalars is not None:
        dtype = (arguments.dst_terms if arguments.src_attention is None else stats).dtype
        grad_dst = deltas.new_empty(deltas.shape, dtype=dtype)
        plan.launch_scalar_sums(by_dst, by_src.transposed_positions, False, edge_scalars, deltas, grad_dst, None)
        dtype = (arguments.src_terms if arguments.src_attention is None else stats).dtype
        grad_src = deltas.new_empty(values.shape[:2], dtype=dtype)
        plan.launch_scalar_sums(by_src, by_src.neighbours, True, edge_scalars, deltas, grad_src, edge_gradients[0])
    grad_parameters = list(map(_add_partial_sums, partial_sums, parameters))
    grad_edges = map(_add_partial_sums, edge_gradients, edges)
    return AttentionGradients(grad_src, grad_dst, grad_values, *grad_parameters[:2], *grad_edges, *grad_parameters[2:])


def _add_partial_sums(gradient: Any, operand: Any) -> Any:
    """Return the optional gradient of `operand`, summed over its leading axis of partial sums if it has one."""
    return gradient if gradient is None or gradient.ndim == operand.ndim else gradient.sum(0).to(operand)


def run_epilogue_backward(values: Tensor, grad_out: Tensor, elu_out: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the gradient before the activation, and the `partial_sums` that `run_layer_backward` completes.

    Args:
        values: [num_src, heads, width].
        grad_out: [num_dst, out_features], contiguous.
        elu_out: The layer's output if it ends in ELU, and otherwise None.
    """
    (src_count, heads, width), (dst_count, out_features) = values.shape, grad_out.shape
    # For both attention vectors and the bias, so that one launch adds them all up.
    shape = (cuda_node_terms.count_reduction_programs(src_count, heads, width), 3, heads, width)
    partial_sums = values.new_empty(shape, dtype=get_float_dtype(values))
    grad_sum = grad_out if elu_out is None else torch.empty_like(grad_out)
    rows, columns = cuda_node_terms.get_node_tile(width)
    launch_kernel(
        epilogue_kernels.epilogue_backward_kernel,
        (shape[0], divide_up(out_features, columns)),
        (grad_out, elu_out, grad_sum, partial_sums),
        (dst_count,),
        (out_features, rows, columns, 3 * heads * width, 2 * heads * width),
    )
    return grad_sum, partial_sums


def run_layer_backward(
    arguments: AttentionArguments,
    by_dst: Segments,
    by_src: Segments,
    grad_sum: Tensor,
    stats: Tensor,
    mean: bool,
    partial_sums: Tensor,
) -> LayerGradients:
    """Return a layer's gradients from the results of `run_epilogue_backward`. See `run_backward` for the others."""
    grads = run_backward(arguments, by_dst, by_src, grad_sum, stats, mean)
    operands = arguments.values, arguments.src_attention, arguments.dst_attention
    cuda_node_terms.add_term_gradients(*operands, grads.src_terms, grads.dst_terms, grads.values, partial_sums)
    grad_src_attention, grad_dst_attention, grad_bias = partial_sums.sum(0).unbind()
    grad_bias = grad_bias[0] if mean else grad_bias.view(-1)
    return LayerGradients(grads.values, grad_src_attention, grad_dst_attention, grad_bias)


@lru_cache
def _encode_floats(*numbers: float) -> tuple[int, ...]:
    """Return the bits of each number as a float64, for `tiles.decode_float`."""
    return struct.unpack(f"{len(numbers)}q", struct.pack(f"{len(numbers)}d", *numbers))


class _LaunchPlan:
    """The arguments that the gather kernels of one call share."""

    def __init__(self, arguments: AttentionArguments) -> None:
        src_terms, dst_terms = pack_rows(arguments.src_terms), pack_rows(arguments.dst_terms)
        values, weight, bias = pack_rows(arguments.values), arguments.weight, arguments.bias
        _, heads, width = values.shape
        edges: tuple[Any, ...] = arguments.edges
        self._has_edge_ids, feature_counts = arguments.seed is not None, (0, 0)
        if edges is not NO_EDGE_OPERANDS and any(tensor is not None for tensor in edges):
            self._has_edge_ids = True
            edges = tuple(None if tensor is None else tensor.contiguous() for tensor in edges)
            feature_counts = (0 if edges[3] is None else len(edges[3]), 0 if edges[4] is None else len(edges[4]))
        term_size, is_dot = arguments.term_size if arguments.has_vector_terms else 0, arguments.dot_scale is not None
        self.config = config.get_kernel_config(heads, width, term_size, feature_counts != (0, 0))
        self.float_dtype = get_float_dtype(values)
        outer_slope = arguments.dot_scale if is_dot else arguments.outer_slope
        self.float_bits = _encode_floats(arguments.inner_slope, outer_slope, arguments.dropout)
        parameters = (None if weight is None else weight.contiguous(), None if bias is None else bias.contiguous())
        self._operands = (src_terms, dst_terms, values, *parameters, arguments.seed, arguments.src_attention, *edges)
        strides = (src_terms.stride(0), dst_terms.stride(0), values.stride(0))
        self._constants = (*strides, is_dot, *feature_counts, *self.config.gather)

    def launch_gather(
        self,
        kernel: object,
        segments: Segments,
        row_count: int,
        tensors: tuple,
        integers: tuple,
        constants: tuple,
        program_count: int | None = None,
    ) -> Tensor:
        """Launch a gather kernel with its own trailing arguments, and return the partial results of the splits."""
        table, tile = segments.table, self.config.gather
        partials = table.new_empty(segments.count_splits(row_count) * tile.partial_stride, dtype=self.float_dtype)
        edge_ids = segments.edge_ids if self._has_edge_ids else None
        launch_kernel(
            kernel,
            (program_count or divide_up(table.shape[0], tile.rows), self.config.group_count),
            (table, segments.neighbours, edge_ids, partials, *self._operands, *tensors),
            (table.shape[0], row_count, *self.float_bits, *integers),
            self._constants + constants,
            self.config.gather_warps,
        )
        return partials

    def launch_scalar_sums(
        self,
        segments: Segments,
        indices: Tensor,
        is_by_source: bool,
        edge_scalars: Tensor,
        deltas: Tensor,
        grad_terms: Tensor,
        grad_edge_terms: Tensor | None,
    ) -> None:
        """Launch `sum_edge_scalars_kernel`."""
        row_count, hub_count, tile = grad_terms.shape[0], segments.hubs.shape[0], self.config.scalar
        edge_ids = None if grad_edge_terms is None else segments.edge_ids
        launch_kernel(
            sum_edge_scalars_kernel,
            (hub_count + divide_up(row_count - hub_count, tile.rows), self.config.scalar_group_count),
            (segments.table, segments.hubs, indices, edge_scalars, deltas, grad_terms, edge_ids, grad_edge_terms),
            (
                segments.table.shape[0],
                hub_count,
                segments.count_splits(row_count),
                indices.shape[0],
                self.float_bits[0],
            ),
            (is_by_source, *tile),
            config.SCALAR_WARPS,
        )

    def launch_merge(self, kernel: object, segments: Segments, tensors: tuple, constants: tuple) -> None:
        """Launch a merge kernel, with one program for each hub and group of heads."""
        grid, warps = (segments.hubs.shape[0], self.config.group_count), self.config.gather_warps
        constants = self.config.merge + constants
        launch_kernel(kernel, grid, (segments.hubs, *tensors), (), constants, max(warps, config.MERGE_WARPS))
