"""float32 matmuls on the CPU that skip the zeros of a dense matrix, such as bag-of-words or one-hot features.

Each element of a result is summed by one thread in a fixed order, so results do not depend on the thread count.
"""

import numba
import numpy as np
from torch import Tensor

from gatbench.ops.numba_threads import acquire_threads, get_thread_count
from gatbench.runtime.huge_pages import allocate_tensor

MAX_DENSITY = 0.03  # the fraction of non-zero elements up to which skipping is faster than a dense matmul
MIN_IN_FEATURES, MIN_OUT_FEATURES = 128, 32  # below these, the search for non-zero elements costs more than it saves
SAMPLED_ROWS = 16
CHUNK_SIZE = 16  # elements that one test for zeros covers
MAGNITUDE_MASK = 0x7FFFFFFF  # the bits of a float32 without its sign, so that -0.0 is skipped too


def is_zero_skipping_faster(x: Tensor, factor: Tensor, out_features: int) -> bool:
    """Return whether `multiply_skipping_zeros` should replace the dense product of `x` and `factor`.

    The density of `x` is estimated from evenly spaced rows. `factor` must be finite, as 0 times infinity is NaN.
    """
    if x.shape[1] < MIN_IN_FEATURES or out_features < MIN_OUT_FEATURES or not x.is_contiguous():
        return False
    sample = x[:: max(1, x.shape[0] // SAMPLED_ROWS)]
    return int(sample.count_nonzero()) <= MAX_DENSITY * sample.numel() and bool(factor.sum().isfinite())


def multiply_skipping_zeros(x: Tensor, factor: Tensor, is_transposed: bool = False) -> Tensor:
    """Return `x @ factor`, or `x.T @ factor` if `is_transposed`, for a contiguous `x`."""
    out = allocate_tensor(x, x.shape[is_transposed], factor.shape[1])
    arguments = x.detach().numpy(), factor.detach().contiguous().numpy(), out.numpy(), is_transposed
    if get_thread_count() == 1:
        _multiply_block(*arguments, 0, 1)
    else:
        with acquire_threads() as threads:
            _multiply_in_parallel(*arguments, threads)
    return out


@numba.njit(cache=True, nogil=True, inline="always")
def _find_nonzeros(bits: np.ndarray, chunk_starts: np.ndarray, indices: np.ndarray) -> int:
    """Write the indices of the non-zero elements of `bits` to `indices`, and return their count.

    It has no data-dependent branch, and its indices are unsigned, for which Numba emits no check of the sign.
    """
    chunk_count = count = 0
    tail_start = len(bits) - len(bits) % CHUNK_SIZE
    for start in range(0, tail_start, CHUNK_SIZE):
        union = np.int32(0)
        for offset in range(CHUNK_SIZE):
            union = np.int32(union | bits[np.uint64(start + offset)])
        chunk_starts[np.uint64(chunk_count)] = start
        chunk_count += union & MAGNITUDE_MASK != 0
    for start in chunk_starts[:chunk_count]:
        for offset in range(CHUNK_SIZE):
            indices[np.uint64(count)] = start + offset
            count += bits[np.uint64(start + offset)] & MAGNITUDE_MASK != 0
    for index in range(tail_start, len(bits)):
        indices[count] = index
        count += bits[index] & MAGNITUDE_MASK != 0
    return count


@numba.njit(cache=True, nogil=True, fastmath={"contract"})
def _multiply_block(
    x: np.ndarray, factor: np.ndarray, out: np.ndarray, is_transposed: bool, block: int, block_count: int
) -> None:
    """Write the rows of `out` in block `block` of `block_count`."""
    start, end = len(out) * block // block_count, len(out) * (block + 1) // block_count
    first_row, end_row, first_column, end_column = (
        (0, len(x), start, end) if is_transposed else (start, end, 0, x.shape[1])
    )
    chunk_starts, indices = np.empty(x.shape[1], np.int64), np.empty(x.shape[1], np.int64)
    bits = x.view(np.int32)
    out[start:end] = 0
    for row in range(first_row, end_row):
        for index in indices[: _find_nonzeros(bits[row, first_column:end_column], chunk_starts, indices)]:
            column = first_column + index
            source, target = (factor[row], out[column]) if is_transposed else (factor[column], out[row])
            entry = x[row, column]
            for feature in range(len(target)):
                target[feature] += entry * source[feature]


@numba.njit(cache=True, nogil=True, parallel=True)
def _multiply_in_parallel(
    x: np.ndarray, factor: np.ndarray, out: np.ndarray, is_transposed: bool, threads: int
) -> None:
    for thread in numba.prange(threads):
        _multiply_block(x, factor, out, is_transposed, numba.int64(thread), threads)
