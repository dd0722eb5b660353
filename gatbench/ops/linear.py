"""Differentiable linear maps of node features, dense or sparse. Every variant uses these."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import njit
from torch import Tensor

from gatbench.ops.autograd_modes import is_plain_backward_needed, is_transform_active
from gatbench.ops.matmul import accumulate_projection, compute_weight_gradient, has_custom_matmul, project_rows


def is_plain_eager(x: Tensor) -> bool:
    """Return whether custom routines may replace torch's. A compiler, autocast or a transform must see torch's."""
    return not (torch.compiler.is_compiling() or is_autocast_enabled(x) or is_transform_active())


def is_autocast_enabled(x: Tensor) -> bool:
    """Return whether autocast is on for the device of `x`."""
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def is_plain_cpu(x: Tensor) -> bool:
    """Return whether the custom CPU routines may process `x`."""
    return x.is_cpu and x.dtype in (torch.float32, torch.float64) and is_plain_eager(x)


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, for dense or sparse x [rows, in_features], weight [out_features, in_features]."""
    (out,) = apply_linears(x, weight)
    return out if bias is None else out + bias.to(out.dtype)


def apply_linears(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """Return `x @ weight.T` for each weight. The gradient of a large `x` is accumulated in one tensor."""
    if x.layout != torch.strided:
        x = x.to_sparse_csr()
        is_custom = is_plain_cpu(x) and x.dtype == weights[0].dtype and not x.requires_grad
        return tuple((_SparseLinearFunction.apply if is_custom else _apply_sparse_linear)(x, w) for w in weights)
    if is_plain_eager(x) and x.ndim == 2 and x.dtype == weights[0].dtype and has_custom_matmul(x, len(weights[0])):
        return _LargeLinearsFunction.apply(x, *weights)
    return tuple(F.linear(x, weight) for weight in weights)


def to_dense(x: Tensor) -> Tensor:
    """Return `x.to_dense()`, which in torch 2.16 fails for a dense tensor under `vmap(grad(...))`."""
    return x if x.layout == torch.strided else x.to_dense()


def slice_rows(x: Tensor, count: int) -> Tensor:
    """Return `x[:count]`, for sparse features too."""
    if count == x.shape[0]:
        return x
    if x.layout == torch.strided:
        return x[:count]
    return x.to_sparse_coo().narrow_copy(0, 0, count).to_sparse_csr()


class _LargeLinearsFunction(torch.autograd.Function):
    """`apply_linears` through the routines of `ops.matmul`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *weights)
        return tuple(project_rows(x, weight) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Any, ...]:
        x, *weights = ctx.saved_tensors
        pairs = list(zip(grad_outputs, weights, strict=True))
        if is_plain_backward_needed(*grad_outputs):
            return sum(grad @ weight for grad, weight in pairs), *(grad.transpose(0, 1) @ x for grad in grad_outputs)
        grad_weights = [
            compute_weight_gradient(grad, x, weight) if is_needed else None
            for (grad, weight), is_needed in zip(pairs, ctx.needs_input_grad[1:], strict=True)
        ]
        if not ctx.needs_input_grad[0]:
            return None, *grad_weights
        grad_x = project_rows(grad_outputs[0], weights[0].T)
        for grad, weight in pairs[1:]:
            accumulate_projection(grad_x, grad, weight.T)
        return grad_x, *grad_weights


def _apply_sparse_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply in float32 or wider, as torch's sparse matmul has no half precision on the CPU."""
    float_dtype = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        return (x.to(float_dtype) @ weight.T.to(float_dtype)).to(x.dtype)


@njit(cache=True, nogil=True, fastmath={"contract"}, boundscheck=False)
def _accumulate_csr_product(
    offsets: np.ndarray, columns: np.ndarray, entries: np.ndarray, dense: np.ndarray, out: np.ndarray, transposed: bool
) -> None:
    for row in range(len(offsets) - 1):
        for index in range(offsets[row], offsets[row + 1]):
            dense_row, out_row = (row, columns[index]) if transposed else (columns[index], row)
            if not (0 <= dense_row < len(dense) and 0 <= out_row < len(out)):
                raise IndexError("The sparse features have an index outside their shape.")
            source, target, entry = dense[dense_row], out[out_row], entries[index]
            for feature in range(len(target)):
                target[feature] += entry * source[feature]


def _multiply_csr(x: Tensor, dense: Tensor, transposed: bool) -> Tensor:
    """Return `x @ dense`, or `x.T @ dense` if `transposed`."""
    out = dense.new_zeros(x.shape[transposed], dense.shape[1])
    tensors = (x.crow_indices(), x.col_indices(), x.values(), dense.detach().contiguous(), out)
    _accumulate_csr_product(*(tensor.numpy() for tensor in tensors), transposed)
    return out


class _SparseLinearFunction(torch.autograd.Function):
    """`x @ weight.T` for CSR features. torch's backward pass would sort x into its transpose in every step."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _multiply_csr(x, weight.T, transposed=False)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor]:
        (x,) = ctx.saved_tensors
        if is_plain_backward_needed(grad_output):
            return None, (x.t() @ grad_output).transpose(0, 1)
        return None, _multiply_csr(x, grad_output, transposed=True).T
