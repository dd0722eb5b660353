"""ELU in place, with the gradient of a large CPU tensor on huge pages."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gatbench.ops.autograd_modes import is_plain_backward_needed
from gatbench.ops.linear import is_plain_cpu
from gatbench.runtime.huge_pages import MIN_HUGE_PAGE_BYTES, allocate_tensor


def apply_elu_in_place(x: Tensor) -> Tensor:
    """Replace `x` by ELU(x), and return it."""
    return _LargeELUFunction.apply(x) if is_plain_cpu(x) and x.nbytes >= MIN_HUGE_PAGE_BYTES else F.elu_(x)


class _LargeELUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(F.elu_(x))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        is_plain = is_plain_backward_needed(grad_output)
        target = {} if is_plain else {"grad_input": allocate_tensor(grad_output, *grad_output.shape)}
        return torch.ops.aten.elu_backward(grad_output, 1.0, 1.0, 1.0, True, *ctx.saved_tensors, **target)
