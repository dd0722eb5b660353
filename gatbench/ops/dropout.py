"""Dropout with a counter-based generator on the CPU, where torch's dropout of the input is most of a Cora step."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import njit
from torch import Tensor

from gatbench.ops.autograd_modes import is_plain_backward_needed
from gatbench.ops.linear import is_plain_cpu
from gatbench.runtime.huge_pages import allocate_tensor


def apply_dropout(x: Tensor, probability: float) -> Tensor:
    """Return `x` after dropout, seeded from torch's generator. For sparse features it drops stored entries."""
    if probability == 0:
        return x
    if x.layout != torch.strided:
        x = x.to_sparse_csr()
        entries = apply_dropout(x.values(), probability)
        return torch.sparse_csr_tensor(x.crow_indices(), x.col_indices(), entries, x.shape, check_invariants=False)
    if probability == 1 or not is_plain_cpu(x):
        return F.dropout(x, probability)
    return _DropoutFunction.apply(x, probability, int(torch.randint(2**62, ())))


@njit(cache=True, nogil=True)
def _write_masked(x: np.ndarray, out: np.ndarray, probability: float, seed: int) -> None:
    threshold, scale, zero = np.uint64(probability * 2.0**64), x.dtype.type(1 / (1 - probability)), x.dtype.type(0)
    for index in range(len(x)):
        # SplitMix64's output at this index.
        bits = np.uint64(seed) + np.uint64(index) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        out[index] = x[index] * (scale if bits >= threshold else zero)


def _apply_mask(x: Tensor, probability: float, seed: int) -> Tensor:
    """Return `x` times the scaled mask that `seed` determines."""
    out = allocate_tensor(x, *x.shape)
    _write_masked(x.detach().contiguous().numpy().ravel(), out.numpy().ravel(), probability, seed)
    return out


class _DropoutFunction(torch.autograd.Function):
    """The mask is a function of the seed, so the backward pass draws it again and nothing is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, probability: float, seed: int) -> Tensor:
        ctx.settings = probability, seed
        return _apply_mask(x, probability, seed)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        if is_plain_backward_needed(grad_output):
            mask = _apply_mask(torch.ones(grad_output.shape, dtype=grad_output.dtype, device="cpu"), *ctx.settings)
            return grad_output * mask, None, None
        return _apply_mask(grad_output, *ctx.settings), None, None
