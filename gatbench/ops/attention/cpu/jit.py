"""Compiles a CPU kernel once for each shape, caches it on disk, and runs it on torch's threads.

A kernel is a C function `kernel(address of its arguments, phase, first head, item)`. The runner calls it for every
work item of each phase, and finishes a phase before it starts the next. It finishes all phases of a group of heads
before the next group, so that the group's columns stay in the cache and its temporaries can be reused.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gatbench.ops.attention.cpu.kernel_arguments import MAX_PHASES, KernelArguments, pack_arguments
from gatbench.ops.numba_threads import acquire_threads, get_thread_count

# Numba's cache notices changes only in a kernel's own file.
SOURCE_HASH = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()[
    :10
]


@intrinsic
def _call_kernel(context: Any, kernel: Any, address: Any, phase: Any, first_head: Any, item: Any) -> Any:
    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 4)
        builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), arguments[1:])

    return types.void(*[types.int64] * 5), emit_code


@numba.njit(cache=True, nogil=True)
def _run_strided_items(kernel: int, packed: np.ndarray, first_head: int, phase: int, thread: int, threads: int) -> None:
    for item in range(thread, packed[phase - MAX_PHASES], threads):
        _call_kernel(kernel, packed.ctypes.data, phase, first_head, item)


@numba.njit(cache=True, nogil=True)
def _run_serially(kernel: int, packed: np.ndarray, group: int) -> None:
    for first_head in range(0, packed[0], group):
        for phase in range(MAX_PHASES):
            _run_strided_items(kernel, packed, first_head, phase, 0, 1)


@numba.njit(cache=True, nogil=True, parallel=True)
def _run_in_parallel(kernel: int, packed: np.ndarray, first_head: int, phase: int, threads: int) -> None:
    # Kernels are called by address, so that Numba's slow parallel compilation happens only here.
    for thread in numba.prange(threads):
        _run_strided_items(kernel, packed, first_head, phase, numba.int64(thread), threads)


@cache
def compile_kernel(factory: Callable[..., Any], *shape: int) -> Any:
    """Return `factory(*shape)` as a compiled C function."""
    kernel = factory(*shape)
    # The name selects the cache file. With one for each shape, processes that compile at once cannot mix them up.
    kernel.__name__ = kernel.__qualname__ = "_".join(map(str, (kernel.__name__, *shape, SOURCE_HASH)))
    return numba.cfunc(types.void(*[types.int64] * 4), cache=True, error_model="numpy")(kernel)


def run_kernel(kernel: Any, arguments: KernelArguments, group: int, item_counts: Sequence[int], parallel: bool) -> None:
    """Run all phases of a compiled kernel.

    Args:
        kernel: From `compile_kernel`.
        arguments: Numbers, and CPU tensors with contiguous rows.
        group: The heads that one call of the kernel processes.
        item_counts: The work items of each phase.
        parallel: Whether to use torch's thread count, or one thread.
    """
    packed = pack_arguments(arguments, item_counts)
    if not parallel or get_thread_count() == 1:
        _run_serially(kernel.address, packed, group)
        return
    with acquire_threads() as threads:
        for first_head in range(0, arguments.heads, group):
            for phase, item_count in enumerate(item_counts):
                if item_count:
                    _run_in_parallel(kernel.address, packed, first_head, phase, threads)
