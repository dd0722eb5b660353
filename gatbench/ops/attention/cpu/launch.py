"""The CPU backend: selects a kernel, allocates its memory and runs it. `cuda.launch` documents the functions."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gatbench.errors import Unsupported
from gatbench.ops.attention.arguments import (
    AttentionArguments,
    AttentionGradients,
    EdgeOperands,
    Epilogue,
    LayerGradients,
    get_float_dtype,
    pack_rows,
)
from gatbench.ops.attention.cpu.dot_backward_kernels import make_dot_backward_kernel
from gatbench.ops.attention.cpu.edge_inputs import TERMS, VALUES
from gatbench.ops.attention.cpu.edge_products import MAX_FEATURE_COUNT
from gatbench.ops.attention.cpu.forward_kernels import make_forward_kernel
from gatbench.ops.attention.cpu.jit import compile_kernel, run_kernel
from gatbench.ops.attention.cpu.kernel_arguments import (
    HAS_MASK,
    HAS_PROJECTION,
    HAS_TENSOR,
    HAS_WEIGHT,
    IS_DOT,
    RUNTIME_FLAGS,
    EdgeInputArguments,
    KernelArguments,
)
from gatbench.ops.attention.cpu.scalar_backward_kernels import (
    make_epilogue_backward_kernel,
    make_scalar_backward_kernel,
)
from gatbench.ops.attention.cpu.segments import build_segments, transpose_segments
from gatbench.ops.attention.cpu.vector_backward_kernels import make_vector_backward_kernel
from gatbench.ops.attention.segments import Segments
from gatbench.runtime.huge_pages import allocate_tensor, is_sole_owner

__all__ = [
    "build_segments",
    "run_backward",
    "run_epilogue_backward",
    "run_forward",
    "run_layer_backward",
    "transpose_segments",
]

MIN_SPECIALISED_WORK = 2**11  # edges × heads; less work uses a generic kernel, which is not compiled for the shape
MIN_PARALLEL_WORK = 2**17  # edges × heads × (width + 16)
MIN_FUSED_EPILOGUE_ELEMENTS = 2**20  # with fewer, the gradient stays in the cache between torch's two passes
TILE_BYTES = 512  # the accumulators that fit in registers with the operands
BLOCK_ROWS = 512  # of a work item that is a range of nodes
MAX_BLOCKS = 256


def run_forward(
    arguments: AttentionArguments, by_dst: Segments, epilogue: Epilogue, out: Tensor, stats: Tensor | None
) -> None:
    """Write attention and its epilogue to `out`, and the softmax statistics to `stats`."""
    arguments, dst_count = _widen_arguments(arguments), out.shape[0]
    values, block_count = arguments.values, 0
    src_count, heads, width = values.shape
    if arguments.src_attention is not None:
        terms = values.new_empty((src_count, heads)), values.new_empty((dst_count, heads))
        arguments, block_count = arguments._replace(src_terms=terms[0], dst_terms=terms[1]), _count_blocks(src_count)
    is_direct = out.dtype == values.dtype and not epilogue.mean
    target = out if is_direct else allocate_tensor(values, dst_count, heads * width)
    fields: dict[str, Any] = {"out": target, "stats": stats, "block_count": block_count}
    if not epilogue.mean:
        bias, residual = _widen_tensor(epilogue.bias, values.dtype), _widen_tensor(epilogue.residual, values.dtype)
        fields |= {"out_bias": bias, "residual": residual, "elu": epilogue.elu}
    if hub_count := by_dst.hubs.shape[0]:
        fields["partials"] = values.new_empty(by_dst.count_splits(dst_count), heads * (width + 2))
    item_counts = (block_count, by_dst.chunks.shape[0] - 1, hub_count)
    is_specialised = by_dst.neighbours.shape[0] * heads >= MIN_SPECIALISED_WORK
    shape = _select_tile(heads, arguments.term_size, width, values.itemsize, is_specialised)
    _run_attention_kernel(make_forward_kernel, shape, arguments, by_dst, None, item_counts, fields)
    if epilogue.mean:
        target = target.view(dst_count, heads, width).mean(1)
        for addend in (epilogue.bias, epilogue.residual):
            target = target if addend is None else target.add_(addend)
        target = F.elu_(target) if epilogue.elu else target
    if not is_direct:
        out.copy_(target.view(out.shape))


def run_backward(
    arguments: AttentionArguments, by_dst: Segments, by_src: Segments, grad_out: Tensor, stats: Tensor
) -> AttentionGradients:
    """Return the gradients of attention, without its epilogue."""
    operands = (*arguments[:5], *arguments.edges[:5])  # in the order of `AttentionGradients`
    arguments = _widen_arguments(arguments)
    # Of the gather that sums the parameters' gradients.
    chunk_count = (by_src if arguments.dot_scale is None else by_dst).chunks.shape[0] - 1
    grad_src_terms = allocate_tensor(stats, *arguments.src_terms.shape)
    grad_dst_terms = allocate_tensor(stats, *arguments.dst_terms.shape)
    fields: dict[str, Any] = {"grad_src_terms": grad_src_terms, "grad_dst_terms": grad_dst_terms}
    terms, values = fields["edge_inputs"] = [
        _allocate_edge_gradients(edge_input, chunk_count, arguments.needs_feature_gradients)
        for edge_input in _make_edge_inputs(arguments.edges)
    ]
    if arguments.edges.weight is not None:
        fields["grad_edge_weight"] = allocate_tensor(stats, *arguments.edges.weight.shape)
    if arguments.weight is not None:
        weight_size, heads = arguments.weight.numel(), arguments.values.shape[1]
        fields["partial_sums"] = stats.new_empty(chunk_count, weight_size + heads)
    fields["grad_values"] = allocate_tensor(stats, *arguments.values.shape)
    _run_backward_kernel(arguments, by_dst, by_src, grad_out, stats, fields)
    gradients = AttentionGradients(
        grad_src_terms,
        grad_dst_terms,
        fields["grad_values"],
        None if arguments.weight is None else fields["partial_sums"][:, :weight_size].sum(0).view_as(arguments.weight),
        None if arguments.bias is None else fields["partial_sums"][:, weight_size:].sum(0),
        terms.grad_rows,
        values.grad_rows,
        fields.get("grad_edge_weight"),
        _sum_projection_gradient(terms),
        _sum_projection_gradient(values),
    )
    pairs: Any = zip(gradients, operands, strict=True)
    converted: list[Any] = [None if grad is None else grad.to(operand) for grad, operand in pairs]
    return AttentionGradients(*converted)


def run_epilogue_backward(values: Tensor, grad_out: Tensor, elu_out: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the gradient before the activation, and the gradient of the bias.

    It overwrites `grad_out` if no other tensor shares its memory.
    """
    if elu_out is None:
        return grad_out, grad_out.sum(0)
    (dst_count, out_features), width = grad_out.shape, values.shape[2]
    if grad_out.numel() < MIN_FUSED_EPILOGUE_ELEMENTS or grad_out.dtype != get_float_dtype(values):
        grad_sum = torch.ops.aten.elu_backward.default(grad_out, 1.0, 1.0, 1.0, True, elu_out)
        return grad_sum, grad_sum.sum(0)
    heads, block_count = out_features // width, _count_blocks(dst_count)
    grad_sum = grad_out if is_sole_owner(grad_out) else allocate_tensor(grad_out, *grad_out.shape)
    partial_sums = grad_out.new_empty(block_count, out_features)
    tensors = {"grad_out": grad_out, "out": elu_out.contiguous(), "grad_sum": grad_sum, "partial_sums": partial_sums}
    kernel_arguments = KernelArguments(heads, 1, width, 0, dst_count, block_count=block_count, **tensors)  # type: ignore[arg-type]
    shape = _select_tile(heads, 1, width, grad_out.itemsize, True)
    run_kernel(compile_kernel(make_epilogue_backward_kernel, *shape), kernel_arguments, shape[1], (block_count,), True)
    return grad_sum, partial_sums.sum(0)


def run_layer_backward(
    arguments: AttentionArguments,
    by_dst: Segments,
    by_src: Segments,
    grad_sum: Tensor,
    stats: Tensor,
    mean: bool,
    grad_bias: Tensor,
) -> LayerGradients:
    """Return a layer's gradients from the results of `run_epilogue_backward`."""
    dtype, (_, heads, width) = arguments.values.dtype, arguments.values.shape
    if mean:
        grad_sum = (grad_sum.to(stats.dtype) / heads).repeat(1, heads)
    partial_sums = stats.new_empty(by_src.chunks.shape[0] - 1, 2, heads, width)
    fields = {"grad_dst_terms": stats.new_empty(stats.shape[0], heads), "partial_sums": partial_sums}
    grad_values = fields["grad_values"] = allocate_tensor(stats, *arguments.values.shape)
    _run_backward_kernel(_widen_arguments(arguments), by_dst, by_src, grad_sum, stats, fields)
    grad_src_attention, grad_dst_attention = partial_sums.sum(0).unbind()
    return LayerGradients(_widen_tensor(grad_values, dtype), grad_src_attention, grad_dst_attention, grad_bias)


def _run_backward_kernel(
    arguments: AttentionArguments,
    by_dst: Segments,
    by_src: Segments,
    grad_out: Tensor,
    stats: Tensor,
    fields: dict[str, Any],
) -> None:
    """Run the backward kernel with the given outputs in `fields`."""
    (src_count, heads, width), term_size = arguments.values.shape, arguments.term_size
    fields = fields | {"grad_out": _widen_tensor(grad_out, stats.dtype), "stats": stats}
    fields["deltas"] = stats.new_empty(stats.shape[0], heads)
    dst_chunks, src_chunks = by_dst.chunks.shape[0] - 1, by_src.chunks.shape[0] - 1
    dst_hubs, src_hubs = by_dst.hubs.shape[0], by_src.hubs.shape[0]
    if dst_hubs or src_hubs:
        split_count = max(by_dst.count_splits(stats.shape[0]), by_src.count_splits(src_count))
        fields["partials"] = stats.new_empty(split_count, heads * (max(width, term_size) + term_size + 1))
    item_counts: tuple[int, ...]
    if arguments.weight is not None:
        factory, item_counts = make_vector_backward_kernel, (dst_chunks, dst_hubs, src_chunks, src_hubs)
    elif arguments.dot_scale is not None:
        factory = make_dot_backward_kernel
        item_counts = (dst_chunks if dst_hubs else 0, dst_hubs, dst_chunks, dst_hubs, src_chunks, src_hubs)
    else:
        factory, item_counts = make_scalar_backward_kernel, (src_chunks, src_hubs, dst_chunks, src_chunks)
    edge_count = by_src.neighbours.shape[0]
    shape = _select_tile(heads, term_size, width, stats.itemsize, edge_count * heads >= MIN_SPECIALISED_WORK)
    if arguments.weight is None:
        fields["edge_scalars"] = allocate_tensor(stats, edge_count, 2 * shape[1])
    _run_attention_kernel(factory, shape, arguments, by_dst, by_src, item_counts, fields)


def _run_attention_kernel(
    factory: Callable[..., Any],
    shape: tuple[int, ...],
    arguments: AttentionArguments,
    by_dst: Segments,
    by_src: Segments | None,
    item_counts: tuple[int, ...],
    fields: dict[str, Any],
) -> None:
    """Run the kernel of `factory` for the tile `shape` on widened `arguments`, with further arguments in `fields`."""
    values, term_size, edge_count = arguments.values, arguments.term_size, by_dst.neighbours.shape[0]
    src_count, heads, width = values.shape
    if by_src is not None:
        fields |= {"src_neighbours": by_src.neighbours, "src_edge_ids": by_src.edge_ids, "src_offsets": by_src.offsets}
        fields |= {"src_table": by_src.table, "src_hubs": by_src.hubs, "src_chunks": by_src.chunks}
        fields["transposed_positions"] = by_src.transposed_positions
    if flags := _get_flags(arguments):
        fields |= {"edge_weight": arguments.edges.weight, "edge_mask": arguments.edges.mask}
        fields |= {"flags": flags, "dot_scale": arguments.dot_scale or 0.0}
        fields.setdefault("edge_inputs", _make_edge_inputs(arguments.edges))
    kernel_arguments = KernelArguments(
        heads,
        term_size,
        width,
        src_count,
        arguments.dst_terms.shape[0],
        edge_count,
        seed=0 if arguments.seed is None else int(arguments.seed),
        inner_slope=arguments.inner_slope,
        outer_slope=arguments.outer_slope,
        dropout=arguments.dropout,
        dropout_scale=arguments.dropout_scale,
        dst_neighbours=by_dst.neighbours,
        dst_edge_ids=by_dst.edge_ids,
        dst_offsets=by_dst.offsets,
        dst_table=by_dst.table,
        dst_hubs=by_dst.hubs,
        dst_chunks=by_dst.chunks,
        src_terms=arguments.src_terms,
        dst_terms=arguments.dst_terms,
        values=values,
        weight=arguments.weight,
        bias=arguments.bias,
        src_attention=arguments.src_attention,
        dst_attention=arguments.dst_attention,
        **fields,
    )
    kernel = compile_kernel(factory, *shape, RUNTIME_FLAGS if flags and shape[-1] else flags)
    is_parallel = edge_count * heads * (width + 16) >= MIN_PARALLEL_WORK
    run_kernel(kernel, kernel_arguments, shape[1], item_counts, is_parallel)


def _get_flags(arguments: AttentionArguments) -> int:
    """Return the bits that tell a kernel its score and its edge inputs."""
    edges, flags = arguments.edges, 0 if arguments.dot_scale is None else IS_DOT
    if edges.terms is not None:
        flags |= (HAS_TENSOR if edges.term_projection is None else HAS_PROJECTION) << TERMS
    if edges.values is not None:
        flags |= (HAS_TENSOR if edges.value_projection is None else HAS_PROJECTION) << VALUES
    return flags | HAS_WEIGHT * (edges.weight is not None) | HAS_MASK * (edges.mask is not None)


def _make_edge_inputs(edges: EdgeOperands) -> list[EdgeInputArguments]:
    """Return the kernel's arguments for the edge terms and the edge values."""
    for projection in (edges.term_projection, edges.value_projection):
        if projection is not None and not 0 < (count := projection.shape[0]) <= MAX_FEATURE_COUNT:
            raise Unsupported(f"The CPU kernels project from 1 to {MAX_FEATURE_COUNT} edge features, got {count}.")
    return [
        EdgeInputArguments(0 if projection is None else projection.shape[0], rows, projection)
        for rows, projection in ((edges.terms, edges.term_projection), (edges.values, edges.value_projection))
    ]


def _allocate_edge_gradients(
    edge_input: EdgeInputArguments, chunk_count: int, needs_feature_gradients: bool
) -> EdgeInputArguments:
    """Return `edge_input` with the memory that the backward kernel writes."""
    rows, projection = edge_input.rows, edge_input.projection
    if projection is None:
        return edge_input if rows is None else edge_input._replace(grad_rows=allocate_tensor(rows, *rows.shape))
    return edge_input._replace(
        grad_rows=allocate_tensor(rows, *rows.shape).zero_() if needs_feature_gradients else None,
        partial_sums=rows.new_zeros(chunk_count * edge_input.feature_count, *projection.shape[1:]),
    )


def _sum_projection_gradient(edge_input: EdgeInputArguments) -> Tensor | None:
    projection = edge_input.projection
    return None if projection is None else edge_input.partial_sums.view(-1, *projection.shape).sum(0)


@cache
def _select_tile(heads: int, term_size: int, width: int, itemsize: int, is_specialised: bool) -> tuple[int, ...]:
    """Return the arguments of a kernel factory: bits, group, term_size, width and generic."""
    if is_specialised:
        max_group = max(1, TILE_BYTES // (itemsize * max(width, term_size, 4)))
        return 8 * itemsize, max(group for group in range(1, max_group + 1) if heads % group == 0), term_size, width, 0
    lanes = 16
    while lanes < max(width, term_size):
        lanes *= 4 if lanes < 1024 else 2
    return 8 * itemsize, 1, 1 if term_size == 1 else lanes, lanes, 1


def _count_blocks(row_count: int) -> int:
    return min(MAX_BLOCKS, row_count // BLOCK_ROWS + 1)


def _widen_tensor(tensor: Any, dtype: torch.dtype) -> Any:
    """Return an optional tensor in `dtype`, with contiguous rows."""
    return None if tensor is None else pack_rows(tensor if tensor.dtype == dtype else tensor.to(dtype))


def _widen_arguments(arguments: AttentionArguments) -> AttentionArguments:
    """Return `arguments` in the accumulator dtype, and in the layout that the kernels read."""
    dtype, changes = get_float_dtype(arguments.values), {}
    nodes = ("values",) if arguments.src_attention is not None else ("values", "src_terms", "dst_terms")
    for name in (*nodes, "weight", "bias", "src_attention", "dst_attention"):
        tensor = getattr(arguments, name)
        if tensor is not None and (tensor.dtype != dtype or not tensor.is_contiguous()):
            changes[name] = _widen_tensor(tensor, dtype) if name in nodes else tensor.to(dtype).contiguous()
    if any(tensor is not None for tensor in arguments.edges):
        changes["edges"] = EdgeOperands(*(_widen_tensor(tensor, dtype) for tensor in arguments.edges))
    return arguments._replace(**changes) if changes else arguments
