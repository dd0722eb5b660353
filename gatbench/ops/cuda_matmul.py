"""A float32 matmul on tensor cores. Each operand is the sum of three bfloat16 parts, and six products are added."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Tile

from gatbench.ops.triton_launch import TRITON_VERSION, divide_up, launch_kernel

# The compute capabilities on which it replaces cuBLAS. Add one only after `benchmarks/studies/cuda_matmul.py` has shown
# on such a GPU that it is faster than cuBLAS in float32, and no less accurate.
MEASURED_CAPABILITIES: tuple[tuple[int, int], ...] = ()
MAX_SPLIT_PROGRAMS = 264  # a product with few output tiles is split along k until it has this many programs
MIN_SPLIT_LENGTH = 256  # of k


class MatmulTile(NamedTuple):
    """The block sizes and launch options of `matmul_kernel`."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


# fmt: off
@triton.jit(do_not_specialize=["row_count", "split_blocks"])
def matmul_kernel(
    a: Tile, b: Tile, addend: Tile, c: Tile, row_count: tl.int64, split_blocks: tl.int64,
    IS_TRANSPOSED: tl.constexpr, A_COLUMNS: tl.constexpr, N: tl.constexpr,
    B_STRIDE_K: tl.constexpr, B_STRIDE_N: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    # fmt: on
    """Write one tile of `a @ b + addend` or `a.T @ b`, summed over one split of k. `a` is [row_count, A_COLUMNS]."""
    if IS_TRANSPOSED:
        m, k = A_COLUMNS, row_count
    else:
        m, k = row_count, A_COLUMNS
    A_STRIDE_M: tl.constexpr = 1 if IS_TRANSPOSED else A_COLUMNS
    A_STRIDE_K: tl.constexpr = A_COLUMNS if IS_TRANSPOSED else 1
    rows = tl.program_id(0).to(tl.int64) // tl.cdiv(N, BLOCK_N) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    first_block = tl.program_id(1) * split_blocks
    accumulator = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for block in range(first_block, tl.minimum(first_block + split_blocks, tl.cdiv(k, BLOCK_K))):
        inner = block * BLOCK_K + tl.arange(0, BLOCK_K)
        a_tile = tl.load(a + rows * A_STRIDE_M + inner[None, :] * A_STRIDE_K, (rows < m) & (inner[None, :] < k), 0)
        b_pointers = b + inner[:, None] * B_STRIDE_K + columns * B_STRIDE_N
        b_tile = tl.load(b_pointers, (inner[:, None] < k) & (columns < N), 0)
        accumulator = tl.dot(a_tile, b_tile, accumulator, input_precision="bf16x6")
    mask = (rows < m) & (columns < N)
    if addend is not None:
        accumulator += tl.load(addend + rows * N + columns, mask, 0)
    tl.store(c + (tl.program_id(1).to(tl.int64) * m + rows) * N + columns, accumulator, mask)


def is_enabled(x: Tensor) -> bool:
    """Return whether this matmul replaces cuBLAS on the device of `x`. If the caller allows TF32, cuBLAS is faster."""
    return _is_device_measured(x.get_device()) and torch.backends.cuda.matmul.fp32_precision != "tf32"


def is_available() -> bool:
    """Return whether the kernel can run: it needs Triton 3.6, and an NVIDIA GPU with bfloat16 tensor cores."""
    if TRITON_VERSION.release < (3, 6) or torch.version.hip or not torch.cuda.is_available():
        return False
    return torch.cuda.get_device_capability() >= (8, 0)


@cache
def _is_device_measured(device_index: int) -> bool:
    return is_available() and torch.cuda.get_device_capability(device_index) in MEASURED_CAPABILITIES


def multiply_matrices(a: Tensor, b: Tensor, addend: Tensor | None = None, is_transposed: bool = False) -> Tensor:
    """Return `a @ b + addend`, or `a.T @ b + addend` if `is_transposed`, for float32 matrices on one GPU.

    The kernel is compiled for the column counts of `a` and `b`. The row count of `a` may change from call to call.
    """
    a, b = a.contiguous(), b.contiguous() if is_transposed else b
    (m, k), n = a.shape[::-1] if is_transposed else a.shape, b.shape[1]
    tile = _select_tile(min(m, 128), n)
    tile_count, block_count = divide_up(m, tile.block_m) * divide_up(n, tile.block_n), divide_up(k, tile.block_k)
    max_splits = min(MAX_SPLIT_PROGRAMS // tile_count, k // MIN_SPLIT_LENGTH) if addend is None else 1
    split_blocks = divide_up(block_count, max(1, max_splits))
    split_count = divide_up(block_count, split_blocks)
    c = a.new_empty((split_count, m, n) if split_count > 1 else (m, n))
    launch_kernel(
        matmul_kernel,
        (tile_count, split_count),
        (a, b, None if addend is None else addend.to(a.dtype).contiguous(), c),
        (a.shape[0], split_blocks),
        (is_transposed, a.shape[1], n, *b.stride(), tile.block_m, tile.block_n, tile.block_k),
        tile.num_warps,
        tile.num_stages,
    )
    return c.sum(0) if split_count > 1 else c


@cache
def _select_tile(m: int, n: int) -> MatmulTile:
    block_m, block_n = 128 if m > 64 else 64, 128 if n > 64 else 64
    return MatmulTile(block_m, block_n, 32, 8 if block_m == block_n == 128 else 4, 3)
