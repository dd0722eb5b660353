"""Derivatives of a module's output in each of torch's autograd modes.

Each function takes `run(x, parameters)`, an input `x` and a dict `parameters`, and returns a tree of tensors.
"""

import torch
from torch.autograd import forward_ad


def make_direction(tensor):
    """Return a deterministic, non-constant tensor with the shape and dtype of `tensor`."""
    return torch.arange(1, tensor.numel() + 1, dtype=tensor.dtype).sin().view(tensor.shape)


def compute_loss(output):
    return (output.tanh() * make_direction(output)).sum()


def compute_second_derivatives(run, x, parameters):
    leaves = [x, *parameters.values()]
    gradients = torch.autograd.grad(compute_loss(run(x, parameters)), leaves, create_graph=True)
    penalty = sum((gradient * make_direction(gradient)).sum() for gradient in gradients)
    return gradients, torch.autograd.grad(penalty, leaves, materialize_grads=True)


def compute_input_tangent(run, x, parameters):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(run(forward_ad.make_dual(x, make_direction(x)), parameters)))


def compute_parameter_tangent(run, x, parameters):
    with torch.no_grad(), forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(value, make_direction(value)) for name, value in parameters.items()}
        return tuple(forward_ad.unpack_dual(run(x, duals)))


def compute_vectorized_jacobian(run, x, parameters):
    return torch.autograd.functional.jacobian(lambda x: run(x, parameters)[:2].flatten()[::5], x, vectorize=True)


def compute_func_gradients(run, x, parameters):
    return torch.func.grad(lambda *inputs: compute_loss(run(*inputs)), argnums=(0, 1))(x, parameters)


def compute_func_hessian_product(run, x, parameters):
    return torch.func.jvp(torch.func.grad(lambda x: compute_loss(run(x, parameters))), (x,), (make_direction(x),))


def compute_per_sample_gradients(run, x, parameters):
    compute_gradients = torch.func.grad(lambda x, parameters: compute_loss(run(x, parameters)), argnums=1)
    return torch.func.vmap(compute_gradients, in_dims=(0, None))(torch.stack([x, x.cos()]), parameters)


MODES = {
    "create_graph": compute_second_derivatives,
    "forward_input": compute_input_tangent,
    "forward_parameters": compute_parameter_tangent,
    "batched_gradients": compute_vectorized_jacobian,
    "func_grad": compute_func_gradients,
    "func_hvp": compute_func_hessian_product,
    "func_vmap": compute_per_sample_gradients,
}


def differentiate_module(mode, module, make_arguments, x):
    """Return the derivatives of `module(*make_arguments(x))` in the autograd mode named `mode`."""

    def call_module(x, parameters):
        return torch.func.functional_call(module, parameters, make_arguments(x))

    return MODES[mode](call_module, x, dict(module.named_parameters()))
