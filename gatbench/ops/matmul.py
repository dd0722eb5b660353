"""The dense matmuls of a layer, without autograd. Large float32 products take the fastest routine of their device."""

from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gatbench.ops.zero_skipping import is_zero_skipping_faster, multiply_skipping_zeros
from gatbench.runtime.huge_pages import allocate_tensor

HAS_TRITON = find_spec("triton") is not None
# torch's float32 matmul is MKL's, which leaves AVX-512 unused on AMD. Its convolutions are oneDNN's, which does not.
USES_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_CPU_MULTIPLICATIONS = 2**26
MIN_CUDA_MULTIPLICATIONS = 2**29


def has_custom_matmul(x: Tensor, out_features: int) -> bool:
    """Return whether the product of `x` [rows, in_features] and a weight uses a routine other than torch's default."""
    multiplications = x.numel() * out_features
    if multiplications < MIN_CPU_MULTIPLICATIONS or x.dtype != torch.float32:
        return False
    if x.is_cuda and HAS_TRITON and multiplications >= MIN_CUDA_MULTIPLICATIONS:
        return _import_cuda_matmul().is_enabled(x)
    return x.is_cpu


def project_rows(x: Tensor, weight: Tensor, addend: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + addend`, for x [rows, in_features], weight [out_features, in_features]."""
    if not has_custom_matmul(x, weight.shape[0]):
        return torch.mm(x, weight.T) if addend is None else torch.addmm(addend, x, weight.T)
    if x.is_cuda:
        return _import_cuda_matmul().multiply_matrices(x, weight.T, addend)
    if addend is None and is_zero_skipping_faster(x, weight, weight.shape[0]):
        return multiply_skipping_zeros(x, weight.T)
    out = allocate_tensor(x, x.shape[0], weight.shape[0])
    if addend is None and not USES_ONEDNN:
        return torch.mm(x, weight.T, out=out)
    return accumulate_projection(out.zero_() if addend is None else out.copy_(addend), x, weight)


def accumulate_projection(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Add `x @ weight.T` to `out` in place, and return `out`."""
    if not (USES_ONEDNN and x.is_cpu):
        return out.addmm_(x, weight.T)
    rows = _count_onednn_rows(x)
    options: tuple[Any, ...] = (None, [0, 0], [1, 1], [1, 1], 1, "add", 1.0, None, [], None)
    operands = _view_as_image(out[:rows]), _view_as_image(x[:rows]), weight[..., None, None]
    torch.ops.mkldnn._convolution_pointwise_.binary(*operands, *options)
    out[rows:].addmm_(x[rows:], weight.T)
    return out


def compute_weight_gradient(grad_output: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Return `grad_output.T @ x`, the gradient of `weight` in `project_rows(x, weight)`."""
    if not has_custom_matmul(x, weight.shape[0]):
        return torch.mm(grad_output.T, x)
    if x.is_cuda:
        return _import_cuda_matmul().multiply_matrices(grad_output, x, is_transposed=True)
    if is_zero_skipping_faster(x, grad_output, weight.shape[0]):
        return multiply_skipping_zeros(x, grad_output, is_transposed=True).T.contiguous()
    if not USES_ONEDNN:
        return torch.mm(grad_output.T, x)
    rows, options = _count_onednn_rows(x), (None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, False])
    operands = _view_as_image(grad_output[:rows]), _view_as_image(x[:rows]), weight[..., None, None]
    gradient = torch.ops.aten.convolution_backward(*operands, *options)[1].flatten(1)
    return gradient.addmm_(grad_output[rows:].T, x[rows:])


@cache
def _import_cuda_matmul() -> ModuleType:
    """Import the Triton kernel on first use, as importing Triton is slow."""
    from gatbench.ops import cuda_matmul

    return cuda_matmul


def _view_as_image(matrix: Tensor) -> Tensor:
    """Return [rows, features] as a channels-last image of height 1, on which a 1×1 convolution is a matmul."""
    return matrix.contiguous()[None, None].permute(0, 3, 1, 2)


def _count_onednn_rows(x: Tensor) -> int:
    """Return the row count rounded down to 4 significant bits. torch's matmul takes the remaining rows.

    oneDNN caches code for each shape. With a new node count in every step, the cache would grow by gigabytes.
    """
    ignored_bits = max(0, x.shape[0].bit_length() - 4)
    return x.shape[0] >> ignored_bits << ignored_bits
