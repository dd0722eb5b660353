"""Compares the matmuls that skip zeros with torch's in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gatbench.ops import matmul, zero_skipping
from gatbench.ops.linear import apply_linear
from tests.support.derivatives import compute_two_derivatives


def make_features(rows, columns, density):
    return torch.randn(rows, columns) * (torch.rand(rows, columns) < density)


@pytest.fixture
def skipping_calls(monkeypatch):
    """Lets small products skip zeros, and records the `is_transposed` argument of each that does."""
    calls = []

    def record_call(x, factor, is_transposed=False):
        calls.append(is_transposed)
        return zero_skipping.multiply_skipping_zeros(x, factor, is_transposed)

    monkeypatch.setattr(matmul, "MIN_CPU_MULTIPLICATIONS", 0)
    monkeypatch.setattr(matmul, "multiply_skipping_zeros", record_call)
    return calls


@given(st.integers(1, 40), st.integers(1, 100), st.integers(1, 20), st.sampled_from([0, 0.03, 0.5, 1]), st.booleans())
def test_product_matches_torch_and_is_independent_of_thread_count(rows, columns, outputs, density, is_transposed):
    x = make_features(rows, columns, density)
    left = x.T if is_transposed else x
    factor, results, default_threads = torch.randn(outputs, left.shape[1]).T, [], torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append(zero_skipping.multiply_skipping_zeros(x, factor, is_transposed))
    finally:
        torch.set_num_threads(default_threads)
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], (left.double() @ factor.double()).float())


@pytest.mark.parametrize(("density", "is_skipped"), [(0.01, True), (0.2, False)])
def test_linear_map_skips_zeros_only_at_low_density(density, is_skipped, skipping_calls):
    inputs = [make_features(50, 200, density).requires_grad_(), (torch.randn(32, 200) / 4).requires_grad_()]
    actual = compute_two_derivatives([apply_linear(*inputs)], inputs)
    torch.testing.assert_close(actual, compute_two_derivatives([inputs[0] @ inputs[1].T], inputs), rtol=1e-4, atol=1e-4)
    assert set(skipping_calls) == ({False, True} if is_skipped else set())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("index", range(3), ids=["x", "weight", "grad_output"])
def test_non_finite_values_propagate_as_in_torch(index, value, skipping_calls):
    x, weight, grad_output = operands = make_features(50, 200, 0.01), torch.randn(32, 200), torch.randn(50, 32)
    operands[index][7, 9] = value
    torch.testing.assert_close(matmul.project_rows(x, weight), x @ weight.T, equal_nan=True)
    gradient = matmul.compute_weight_gradient(grad_output, x, weight)
    torch.testing.assert_close(gradient, grad_output.T @ x, equal_nan=True)
    assert skipping_calls == [[False, True], [True], [False]][index]
