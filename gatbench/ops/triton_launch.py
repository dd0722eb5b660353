"""Launches Triton kernels with little host overhead.

`kernel[grid](...)` binds and specialises every argument in Python, which takes longer than a kernel runs on a small
graph. After the first launch of a specialisation, this module calls the compiled kernel's launcher directly.
"""

from typing import Any

import torch
import triton
from packaging.version import Version
from torch import Tensor
from triton.compiler import CompiledKernel

TRITON_VERSION = Version(triton.__version__)
# The releases whose launcher takes the arguments that `launch_kernel` passes. Others use Triton's own launch path.
HAS_DIRECT_LAUNCH = Version("3.6") <= TRITON_VERSION < Version("3.10")
POINTER_ALIGNMENT = 16  # bytes; Triton specialises a kernel on it

_compiled_kernels: dict[tuple[Any, ...], CompiledKernel] = {}


def launch_kernel(
    kernel: Any,
    grid: tuple[int, int],
    tensors: tuple[Tensor | None, ...],
    integers: tuple[int, ...],
    constants: tuple[Any, ...],
    num_warps: int = 4,
    num_stages: int = 1,
) -> None:
    """Launch `kernel` on the current stream of the device of `tensors[0]`. An empty grid launches nothing.

    Args:
        kernel: A `triton.jit` function whose parameters are `tensors`, `integers` and `constants`, in this order.
        grid: The program counts along two axes.
        tensors: The pointer arguments, all on one device. The first must not be None.
        integers: Arguments that the kernel annotates as `tl.int64` and lists in `do_not_specialize`.
        constants: The `tl.constexpr` arguments.
        num_warps: Warps in a program.
        num_stages: The software pipelining depth.
    """
    if not grid[0]:
        return
    device_index = tensors[0].get_device()  # type: ignore[union-attr]
    addresses, dtypes, address_bits = [], [], 0
    for tensor in tensors:
        address = dtype = None
        if tensor is not None:
            address, dtype = tensor.data_ptr(), tensor.dtype
            address_bits |= address
        addresses.append(address)
        dtypes.append(dtype)
    is_aligned = address_bits % POINTER_ALIGNMENT == 0
    key = (kernel.fn, device_index, num_warps, num_stages, constants, *dtypes)
    compiled = _compiled_kernels.get(key)
    if compiled is not None and is_aligned and device_index == torch._C._cuda_getDevice():
        stream = torch._C._cuda_getCurrentRawStream(device_index)
        target = (stream, compiled.function, compiled.packed_metadata, None, None, None)  # no launch hooks
        compiled.run(*grid, 1, *target, *addresses, *integers, *constants)
        return
    with torch.cuda.device(device_index):
        options = {"num_warps": num_warps, "num_stages": num_stages, "enable_fp_fusion": True}
        compiled = kernel[grid](*tensors, *integers, *constants, **options)
    if HAS_DIRECT_LAUNCH and is_aligned and isinstance(compiled, CompiledKernel):
        _compiled_kernels[key] = compiled


def divide_up(numerator: int, denominator: int) -> int:
    """Return the quotient, rounded up. `triton.cdiv` is several times slower on the host."""
    return -(-numerator // denominator)


def round_to_power_of_two(value: int) -> int:
    """Return the smallest power of two that is at least `value`."""
    return 1 << (max(value, 1) - 1).bit_length()
