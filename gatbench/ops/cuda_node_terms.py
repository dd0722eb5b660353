"""The `gat` score's terms, z · a for two attention vectors a, on CUDA: one launch each way, where torch needs many."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Tile

from gatbench.ops.autograd_modes import is_plain_backward_needed
from gatbench.ops.triton_launch import divide_up, launch_kernel, round_to_power_of_two

TILE_ELEMENTS = 1024  # of a node matrix, in one iteration of a program
MAX_REDUCTION_PROGRAMS = 1056  # each writes a partial sum of the parameters' gradients; 8 for each SM of an H100


@triton.jit
def _get_offsets(
    block: Tile, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    """Return, for this program's head, a block's rows [ROWS, 1] and its offsets in the terms and in z."""
    row = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    term_offset = row * HEADS + tl.program_id(1)
    return row, term_offset, term_offset * WIDTH + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _load_vector(attention: Tile, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, FLOAT: tl.constexpr) -> Tile:
    """Load the attention vector [1, COLUMNS] of this program's head."""
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(attention + tl.program_id(1) * WIDTH + column, column < WIDTH, 0).to(FLOAT)


# fmt: off
@triton.jit(do_not_specialize=["row_count"])
def node_terms_forward_kernel(
    values: Tile, src_attention: Tile, dst_attention: Tile, src_terms: Tile, dst_terms: Tile, row_count: tl.int64,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    # fmt: on
    """Write both terms of a block of rows and one head."""
    FLOAT: tl.constexpr = tl.float64 if values.dtype.element_ty == tl.float64 else tl.float32
    row, term_offset, offset = _get_offsets(tl.program_id(0), HEADS, WIDTH, ROWS, COLUMNS)
    z = tl.load(values + offset, (row < row_count) & (tl.arange(0, COLUMNS)[None, :] < WIDTH), 0).to(FLOAT)
    src_term = tl.sum(z * _load_vector(src_attention, WIDTH, COLUMNS, FLOAT), 1, keep_dims=True)
    dst_term = tl.sum(z * _load_vector(dst_attention, WIDTH, COLUMNS, FLOAT), 1, keep_dims=True)
    tl.store(src_terms + term_offset, src_term, row < row_count)
    tl.store(dst_terms + term_offset, dst_term, row < row_count)


# fmt: off
@triton.jit(do_not_specialize=["src_count", "dst_count"])
def node_terms_backward_kernel(
    values: Tile, src_attention: Tile, dst_attention: Tile, grad_src_terms: Tile, grad_dst_terms: Tile,
    grad_values: Tile, grad_total: Tile, partial_sums: Tile, src_count: tl.int64, dst_count: tl.int64,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PARTIAL_STRIDE: tl.constexpr,
) -> None:
    # fmt: on
    """Write the whole gradient of z, and partial sums of the gradients of the attention vectors."""
    FLOAT: tl.constexpr = partial_sums.dtype.element_ty
    column = tl.arange(0, COLUMNS)[None, :]
    src_vector = _load_vector(src_attention, WIDTH, COLUMNS, FLOAT)
    dst_vector = _load_vector(dst_attention, WIDTH, COLUMNS, FLOAT)
    grad_src_vector, grad_dst_vector = tl.zeros([ROWS, COLUMNS], FLOAT), tl.zeros([ROWS, COLUMNS], FLOAT)
    for block in range(tl.program_id(0), tl.cdiv(src_count, ROWS), tl.num_programs(0)):
        row, term_offset, offset = _get_offsets(block, HEADS, WIDTH, ROWS, COLUMNS)
        mask = (row < src_count) & (column < WIDTH)
        z, grad_value = tl.load(values + offset, mask, 0).to(FLOAT), tl.load(grad_values + offset, mask, 0).to(FLOAT)
        grad_src = tl.load(grad_src_terms + term_offset, row < src_count, 0).to(FLOAT)
        grad_dst = tl.load(grad_dst_terms + term_offset, row < dst_count, 0).to(FLOAT)
        tl.store(grad_total + offset, grad_value + grad_src * src_vector + grad_dst * dst_vector, mask)
        grad_src_vector += grad_src * z
        grad_dst_vector += grad_dst * z
    partial_sum = partial_sums + tl.program_id(0) * PARTIAL_STRIDE + tl.program_id(1) * WIDTH + column
    tl.store(partial_sum, tl.sum(grad_src_vector, 0, keep_dims=True), column < WIDTH)
    tl.store(partial_sum + HEADS * WIDTH, tl.sum(grad_dst_vector, 0, keep_dims=True), column < WIDTH)


@cache
def get_node_tile(width: int) -> tuple[int, int]:
    """Return the rows and columns of a tile that covers one head of `width` features."""
    columns = round_to_power_of_two(width)
    return max(1, TILE_ELEMENTS // max(columns, 8)), columns


def count_reduction_programs(row_count: int, heads: int, width: int) -> int:
    """Return how many programs, for each head, share a sum over `row_count` rows."""
    return max(1, min(divide_up(row_count, get_node_tile(width)[0]), MAX_REDUCTION_PROGRAMS // heads))


def add_term_gradients(
    values: Tensor,
    src_attention: Tensor | None,
    dst_attention: Tensor | None,
    grad_src_terms: Tensor,
    grad_dst_terms: Tensor,
    grad_values: Tensor,
    partial_sums: Tensor,
    grad_total: Tensor | None = None,
) -> None:
    """Backpropagate through the terms. All tensors are contiguous.

    Args:
        values: z, [num_src, heads, width].
        src_attention: [heads, width].
        dst_attention: [heads, width].
        grad_src_terms: [num_src, heads].
        grad_dst_terms: [num_dst, heads], of the first `num_dst` rows.
        grad_values: The gradient of z as the values.
        partial_sums: [programs, 2 or more, heads, width]. The sums of [:, 0] and [:, 1] are the vectors' gradients.
        grad_total: Receives the whole gradient of z. By default that replaces `grad_values`.
    """
    src_count, heads, width = values.shape
    gradients = (grad_src_terms, grad_dst_terms, grad_values, grad_values if grad_total is None else grad_total)
    launch_kernel(
        node_terms_backward_kernel,
        (partial_sums.shape[0], heads),
        (values, src_attention, dst_attention, *gradients, partial_sums),
        (src_count, grad_dst_terms.shape[0]),
        (heads, width, *get_node_tile(width), partial_sums.stride(0)),
    )


class NodeTermsFunction(torch.autograd.Function):
    """Maps z [nodes, heads * width] and two vectors [heads, width] to both terms [nodes, heads], and z by head."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, src_attention: Tensor, dst_attention: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(z, src_attention, dst_attention)
        row_count, (heads, width) = z.shape[0], src_attention.shape
        src_terms, dst_terms = z.new_empty(row_count, heads), z.new_empty(row_count, heads)
        tensors = (z.contiguous(), src_attention.contiguous(), dst_attention.contiguous(), src_terms, dst_terms)
        tile = get_node_tile(width)
        grid = (divide_up(row_count, tile[0]), heads)
        launch_kernel(node_terms_forward_kernel, grid, tensors, (row_count,), (heads, width, *tile))
        return src_terms, dst_terms, z.view(row_count, heads, width)

    @staticmethod
    def backward(ctx: Any, grad_src: Tensor, grad_dst: Tensor, grad_values: Tensor) -> tuple[Tensor, ...]:
        z, src_attention, dst_attention = ctx.saved_tensors
        values = z.view(grad_values.shape)
        if is_plain_backward_needed(grad_src, grad_dst, grad_values):
            grad_src, grad_dst = grad_src[..., None], grad_dst[..., None]
            grad_total = grad_values + grad_src * src_attention + grad_dst * dst_attention
            return grad_total.reshape(z.shape), (grad_src * values).sum(0), (grad_dst * values).sum(0)
        float_dtype, grad_total = torch.promote_types(z.dtype, torch.float32), z.new_empty(z.shape)
        partial_sums = z.new_empty(count_reduction_programs(*values.shape), 2, *values.shape[1:], dtype=float_dtype)
        inputs = (values, src_attention, dst_attention, grad_src, grad_dst, grad_values)
        add_term_gradients(*(tensor.contiguous() for tensor in inputs), partial_sums, grad_total)  # type: ignore[call-arg]
        return grad_total, *partial_sums.sum(0).unbind()
