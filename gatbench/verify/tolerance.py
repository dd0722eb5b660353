"""The relative error of a result, and the bound that rounding puts on it."""

import math

import torch
from torch import Tensor


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Compute max |actual - expected| / max |expected|. The maximum exposes one wrong node among millions.

    Args:
        actual: The result under test.
        expected: The reference result, of any shape.
    Returns:
        The relative error; the absolute error if `expected` is all zeros; infinity if `actual` contains NaN or is not
        a tensor of the same shape.
    """
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return math.inf
    if expected.numel() == 0:
        return 0.0
    expected = expected.detach().double()
    difference = (actual.detach().to(expected.device, torch.float64) - expected).abs_().max().item()
    error = difference / (expected.abs().max().item() or 1.0)
    return math.inf if math.isnan(error) else error


def get_accumulator_epsilon(dtype: torch.dtype) -> float:
    """Return the machine epsilon of the accumulator for `dtype`, which is float32 or wider."""
    return min(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)


def compute_tolerance(dtype: torch.dtype, max_degree: int) -> float:
    """Bound the relative error of a correct kernel: a few roundings to `dtype`, plus a random walk in the accumulator.

    Args:
        dtype: The dtype of the inputs and the results.
        max_degree: The maximum number of terms in a sum.
    Returns:
        4 ε + (256 + 16 √max_degree) ε′, where ε is the machine epsilon of `dtype` and ε′ that of its accumulator.
    """
    return 4 * torch.finfo(dtype).eps + (256 + 16 * math.sqrt(max_degree)) * get_accumulator_epsilon(dtype)
