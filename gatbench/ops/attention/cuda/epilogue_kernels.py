"""The epilogue of a layer, activation(aggregate + bias + residual), and its backward pass."""

import triton
import triton.language as tl
from triton.language import tensor as Tile

from gatbench.ops.attention.cuda.tiles import load_float


@triton.jit
def _compute_elu(x: Tile) -> Tile:
    """Return ELU(x). Near 0, exp(x) - 1 cancels, so a Taylor series takes over."""
    DEGREE: tl.constexpr = 13 if x.dtype == tl.float64 else 7
    negative = tl.where(x > 0, 0, x)
    series = tl.full(x.shape, 1, x.dtype)
    for step in tl.static_range(DEGREE - 1):
        series = 1 + series * negative * tl.full([], 1 / (DEGREE - step), x.dtype)
    return tl.where(x > 0, x, tl.where(x > -0.35, negative * series, tl.exp(negative) - 1))


# fmt: off
@triton.jit
def store_output(
    aggregate: Tile, row: Tile, row_mask: Tile, column: Tile, column_mask: Tile, out: Tile, bias: Tile, residual: Tile,
    OUT_STRIDE: tl.constexpr, RESIDUAL_STRIDE: tl.constexpr, ELU: tl.constexpr,
) -> None:
    # fmt: on
    """Apply the epilogue to `aggregate`, and store it in `out`."""
    if bias is not None:
        aggregate += load_float(bias + column, column_mask, aggregate.dtype)
    if residual is not None:
        aggregate += load_float(residual + row * RESIDUAL_STRIDE + column, row_mask & column_mask, aggregate.dtype)
    if ELU:
        aggregate = _compute_elu(aggregate)
    tl.store(out + row * OUT_STRIDE + column, aggregate, row_mask & column_mask)


# fmt: off
@triton.jit(do_not_specialize=["row_count"])
def average_heads_kernel(
    aggregates: Tile, out: Tile, bias: Tile, residual: Tile, row_count: tl.int64,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    RESIDUAL_STRIDE: tl.constexpr, ELU: tl.constexpr,
) -> None:
    # fmt: on
    """Apply the epilogue to the mean over the heads of `aggregates` [rows, HEADS, WIDTH]."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    head_sum = tl.zeros([ROWS, COLUMNS], aggregates.dtype.element_ty)
    for head in range(HEADS):
        head_sum += tl.load(aggregates + (row * HEADS + head) * WIDTH + column, (row < row_count) & (column < WIDTH), 0)
    mean = head_sum / HEADS
    store_output(mean, row, row < row_count, column, column < WIDTH, out, bias, residual, WIDTH, RESIDUAL_STRIDE, ELU)


# fmt: off
@triton.jit(do_not_specialize=["row_count"])
def epilogue_backward_kernel(
    grad_out: Tile, out: Tile, grad_sum: Tile, partial_sums: Tile, row_count: tl.int64,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PARTIAL_STRIDE: tl.constexpr,
    PARTIAL_OFFSET: tl.constexpr,
) -> None:
    # fmt: on
    """Write the gradient before ELU to `grad_sum`, if `out` is given, and partial sums of the bias gradient."""
    FLOAT: tl.constexpr = partial_sums.dtype.element_ty
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    grad_bias = tl.zeros([ROWS, COLUMNS], FLOAT)
    for block in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        row = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        offset, mask = row * WIDTH + column, (row < row_count) & (column < WIDTH)
        grad = load_float(grad_out + offset, mask, FLOAT)
        if out is not None:
            activation = load_float(out + offset, mask, FLOAT)
            grad *= tl.where(activation > 0, 1, activation + 1)
            tl.store(grad_sum + offset, grad, mask)
        grad_bias += grad
    partial_sum = partial_sums + tl.program_id(0) * PARTIAL_STRIDE + PARTIAL_OFFSET + column
    tl.store(partial_sum, tl.sum(grad_bias, 0, keep_dims=True), column < WIDTH)
