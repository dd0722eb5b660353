"""The modes of autograd that the custom kernels do not implement. In these, the operators run in plain torch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad


def is_transform_active() -> bool:
    """Return whether forward-mode AD or a `torch.func` transform is active."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_plain_backward_needed(*grad_outputs: Tensor) -> bool:
    """Return whether a backward pass is itself differentiated (`create_graph=True`), or has batched gradients."""
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() or is_transform_active() or any(map(is_legacy_batchedtensor, grad_outputs))


def recompute_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad_output: Tensor
) -> list[Tensor | None]:
    """Return the gradients of `function(*inputs)` by autograd, with None for an input that requires none.

    The results are differentiable if grad mode is on.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view for each argument, so that a tensor that is passed twice gets two separate gradients.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        out = function(*views)
    leaves = [view for view in views if view is not None and view.requires_grad]
    if not out.requires_grad:
        return [None] * len(views)
    gradients = iter(torch.autograd.grad(out, leaves, grad_output, create_graph=create_graph, allow_unused=True))
    return [next(gradients) if view is not None and view.requires_grad else None for view in views]
