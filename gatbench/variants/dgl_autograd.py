"""Guards for the autograd modes that DGL's sparse kernels do not implement."""

from functools import partial

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from gatbench.edge_inputs import EdgeProjection
from gatbench.errors import Unsupported

_REMEDY = 'Use variant="fused" or variant="dense".'


def check_reverse_mode(variant: str, *operands: Tensor | EdgeProjection | None) -> None:
    """Raise `Unsupported`, naming `variant`, inside a torch.func transform or if one of `operands` has a tangent."""
    if torch._C._are_functorch_transforms_active():
        raise Unsupported(f'variant="{variant}" does not support torch.func transforms. {_REMEDY}')
    tensors = (part for operand in operands for part in (operand if isinstance(operand, tuple) else (operand,)))
    if any(tensor is not None and unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise Unsupported(f'variant="{variant}" does not support forward-mode AD. {_REMEDY}')


def reject_batched_gradients(variant: str, output: Tensor) -> Tensor:
    """Return `output`, with a hook that raises `Unsupported`, naming `variant`, if its gradient is batched."""
    if output.requires_grad:
        output.register_hook(partial(_check_unbatched, variant))
    return output


def _check_unbatched(variant: str, gradient: Tensor | None) -> None:
    if gradient is not None and not torch._C._has_storage(gradient):
        raise Unsupported(
            f'variant="{variant}" does not support batched gradients (vectorize=True, is_grads_batched=True). {_REMEDY}'
        )
