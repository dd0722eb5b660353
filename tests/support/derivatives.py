"""Compares the first and second derivatives of two computations."""

import torch


def compute_two_derivatives(outs, inputs):
    """Return the outputs, the gradients of a loss on them, and the gradients of a gradient penalty."""
    loss = sum(out.sin().sum() for out in outs)
    plain = torch.autograd.grad(loss, inputs, retain_graph=True)
    penalty = sum(grad.square().sum() for grad in torch.autograd.grad(loss, inputs, create_graph=True))
    return [*outs, *plain, *torch.autograd.grad(penalty, inputs)]
