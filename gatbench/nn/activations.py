"""The activation of hidden layers, and the test for activations that a layer operator can apply."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from gatbench.ops.elu import apply_elu_in_place


class InPlaceELU(nn.ELU):
    """ELU in place. The gradient of a large CPU tensor is allocated on huge pages."""

    def __init__(self) -> None:
        super().__init__(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return apply_elu_in_place(x)


def is_plain_elu(activation: Any) -> bool:
    """Return whether calling `activation` computes ELU with alpha=1, and runs no hook of the module."""
    if type(activation) in (InPlaceELU, nn.ELU):
        return activation.alpha == 1 and not has_hooks(activation)
    return activation is F.elu or activation is F.elu_


def has_hooks(module: nn.Module) -> bool:
    """Return whether `module` has forward or backward hooks, which run only if it is called."""
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )
