"""Compares the custom matmul, dropout and ELU with torch's."""

import pytest
import torch
import torch.nn.functional as F

from gatbench.nn.activations import InPlaceELU
from gatbench.ops import linear, matmul
from gatbench.ops.dropout import apply_dropout
from gatbench.runtime import huge_pages
from tests.support.derivatives import compute_two_derivatives


@pytest.mark.parametrize(("nodes", "features", "outputs"), [(70, 33, 20), (1, 5, 1), (9, 1, 4)])
@pytest.mark.parametrize("onednn", sorted({False, torch.backends.cpu.get_cpu_capability().startswith("AVX")}))
def test_large_linear_maps_match_torch(nodes, features, outputs, onednn, monkeypatch):
    monkeypatch.setattr(matmul, "MIN_CPU_MULTIPLICATIONS", 0)
    monkeypatch.setattr(matmul, "USES_ONEDNN", onednn)
    monkeypatch.setattr(matmul, "allocate_tensor", lambda template, *shape: template.new_full(shape, torch.nan))
    inputs = [torch.randn(features, rows).T.div(4).requires_grad_() for rows in (nodes, outputs, 3)]
    expected = compute_two_derivatives([inputs[0] @ weight.T for weight in inputs[1:]], inputs)
    torch.testing.assert_close(
        compute_two_derivatives(linear.apply_linears(*inputs), inputs), expected, rtol=1e-4, atol=1e-4
    )


def test_sparse_linear_map_matches_dense():
    x, weight = F.relu(torch.randn(20, 9).double()), torch.randn(4, 9, dtype=torch.float64, requires_grad=True)
    actual = compute_two_derivatives(linear.apply_linears(x.to_sparse_csr(), weight), [weight])
    torch.testing.assert_close(actual, compute_two_derivatives([x @ weight.T], [weight]))


def test_large_elu_matches_torch():
    x = torch.randn(huge_pages.MIN_HUGE_PAGE_BYTES // 4, requires_grad=True)
    torch.testing.assert_close(
        compute_two_derivatives([InPlaceELU()(x + 0)], [x]), compute_two_derivatives([F.elu(x)], [x])
    )


@pytest.mark.parametrize("probability", [0.1, 0.6])
def test_dropout_matches_torch_in_rate_scale_and_gradient(probability):
    x = torch.ones(300, 1000, requires_grad=True)
    out, second_out = apply_dropout(x, probability), apply_dropout(x, probability)
    dropped = (out == 0).double()
    assert dropped.mean() == pytest.approx(probability, abs=0.004)
    for other in (dropped.roll(1, 0), dropped.roll(1, 1), second_out == 0):
        assert (dropped * other).mean() == pytest.approx(probability**2, abs=0.004)
    assert out.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    torch.manual_seed(0)
    assert torch.equal(apply_dropout(x, probability), out)
