"""The relative error and its rounding bound."""

import math

import pytest
import torch

from gatbench.verify.tolerance import compute_relative_error, compute_tolerance


def test_relative_error_handles_zeros_empty_and_invalid_results():
    expected = torch.tensor([1.0, -4.0])
    assert compute_relative_error(torch.tensor([2.0, -4.0]), expected) == 0.25
    assert compute_relative_error(torch.tensor([0.5]), torch.zeros(1)) == 0.5
    assert compute_relative_error(torch.empty(0), torch.empty(0)) == 0
    for invalid in (torch.tensor([math.nan, -4.0]), torch.tensor([math.inf, -4.0]), expected[None], None):
        assert compute_relative_error(invalid, expected) == math.inf


@pytest.mark.parametrize("term_count", [10, 100_000])
def test_tolerance_covers_float32_running_sum(term_count):
    numbers = torch.rand(term_count)
    running_sum = torch.tensor(numbers.numpy().cumsum()[-1])
    assert (
        compute_relative_error(running_sum, numbers.double().sum())
        < compute_tolerance(torch.float32, term_count)
        < 1e-3
    )
