"""Asserts that a direct launch passes the launcher the same arguments as Triton's own launch. It needs no GPU."""

from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

from gatbench.ops import cuda_node_terms, triton_launch

STREAM = 7
HOOK_ARGUMENTS = slice(6, 9)  # the launch metadata, and the hooks before and after a launch


def record_launches():
    """Replace the driver and the launcher, and return the list that receives the arguments of each launch."""
    launches = []

    def initialise_handles(kernel):
        kernel.function, kernel._run = 1234, lambda *arguments: launches.append(list(arguments))

    CompiledKernel._init_handles = initialise_handles
    target = GPUTarget("cuda", 90, 32)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: STREAM, get_current_target=lambda: target
        )
    )
    torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = lambda: -1, lambda _: STREAM
    return launches


def launch_terms_kernel(values, others):
    kernel = cuda_node_terms.node_terms_forward_kernel
    triton_launch.launch_kernel(kernel, (3, 2), (values, *others), (16,), (2, 4, 8, 4))


if __name__ == "__main__":
    launches, tensors = record_launches(), [torch.zeros(256) for _ in range(5)]
    for values in (tensors[0], tensors[0], tensors[0][1:], tensors[0].half()):
        launch_terms_kernel(values, tensors[1:])
    first, direct, misaligned, other_dtype = launches
    assert not any(isinstance(argument, torch.Tensor) for argument in direct)
    assert all(isinstance(launch[9], torch.Tensor) for launch in (first, misaligned, other_dtype))
    first[HOOK_ARGUMENTS] = [None] * 3
    assert direct == [argument.data_ptr() if isinstance(argument, torch.Tensor) else argument for argument in first]
