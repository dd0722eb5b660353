"""The behaviour of the whole-layer operator that the conformance suite does not cover."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gatbench import GAT, GATLayer, Graph
from gatbench.errors import InputError
from gatbench.ops.attention import layer_op
from gatbench.ops.attention.cpu import launch
from gatbench.runtime import huge_pages
from gatbench.variants import fused
from gatbench.variants.layer_operator import LayerInputs
from tests.support.derivatives import compute_two_derivatives

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def make_case(device="cpu", dtype=torch.float64, **options):
    """Return a model, its copy on the reference, a graph with a hub in each direction, and features."""
    src, dst = torch.randint(60, (2, 500))
    src[:100], dst[100:200] = 1, 2
    model = GAT(8, 3, 4, (2, 2, 2), residual=True, **options).to(device, dtype)
    for layer in model.layers:
        nn.init.normal_(layer.bias)
    reference_model = copy.deepcopy(model)
    for layer in reference_model.layers:
        layer.variant = "reference"
    x = torch.randn(60, 8, dtype=dtype, device=device, requires_grad=True)
    return model, reference_model, Graph(src, dst, 60).to(device), x


@pytest.mark.parametrize("device", DEVICES)
def test_model_matches_reference_in_two_derivatives(device, monkeypatch):
    monkeypatch.setattr(launch, "MIN_FUSED_EPILOGUE_ELEMENTS", 0)
    model, reference_model, graph, x = make_case(device)
    actual, expected = (compute_two_derivatives([m(graph, x)], [x, *m.parameters()]) for m in (model, reference_model))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("device", DEVICES)
def test_recomputed_gradients_use_the_kernel_dropout_mask(device):
    model, _, graph, x = make_case(device, attention_dropout=0.5)
    loss, inputs = model(graph, x).sin().sum(), [x, *model.parameters()]
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs, create_graph=True), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("device", DEVICES)
def test_inference_by_halves_matches_reference(device, monkeypatch):
    monkeypatch.setattr(layer_op, "MIN_HALVED_BYTES", 0)
    model, reference_model, graph, x = make_case(device)
    with torch.no_grad():
        torch.testing.assert_close(model(graph, x), reference_model(graph, x), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("device", DEVICES)
def test_elu_is_accurate_near_zero_and_in_saturation(device):
    bias = -torch.logspace(-12, 2.5, 64, device=device)
    x, zeros = torch.zeros(1, 1, device=device), torch.zeros(1, 64, device=device)
    inputs = LayerInputs(x, zeros.T, zeros, zeros, bias, None, 0.2, 0.0, True, True)
    out = fused.attend_layer(Graph([0], [0], 1).to(device), inputs)
    torch.testing.assert_close(out[0].double(), bias.double().expm1(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("keep_gradient", [None, lambda grad: grad, lambda grad: grad[1:], torch.Tensor.numpy])
def test_elu_backward_overwrites_only_an_unshared_gradient(keep_gradient, monkeypatch):
    monkeypatch.setattr(launch, "MIN_FUSED_EPILOGUE_ELEMENTS", 0)
    monkeypatch.setattr(huge_pages, "MIN_HUGE_PAGE_BYTES", 1)
    (model, reference_model, graph, x), kept = make_case(), []

    def move_to_pool(grad):
        grad = huge_pages.allocate_tensor(grad, *grad.shape).copy_(grad)
        if keep_gradient is not None:
            kept.append((keep_gradient(grad), keep_gradient(grad.clone())))
        return grad

    out = model.layers[0](graph, x)
    out.register_hook(move_to_pool)
    actual = torch.autograd.grad(out.sin().sum(), x)
    torch.testing.assert_close(actual, torch.autograd.grad(reference_model.layers[0](graph, x).sin().sum(), x))
    assert len(kept) == (keep_gradient is not None)
    assert all((tensor == original).all() for tensor, original in kept)


def test_first_hidden_layer_recomputes_a_large_projection(monkeypatch):
    (model, _, graph, x), results, saved_counts = make_case(), [], []
    for min_bytes in (2**40, 0):
        monkeypatch.setattr(layer_op, "MIN_RECOMPUTED_BYTES", min_bytes)
        out = model.layers[0](graph, x.detach())
        saved_counts.append(sum(tensor is not None for tensor in out.grad_fn.saved_tensors))
        results.append(torch.autograd.grad(out.sin().sum(), list(model.layers[0].parameters())))
    assert saved_counts[1] == saved_counts[0] - 1
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


def test_layer_is_one_autograd_node():
    layer, x = GATLayer(8, 4, 2, residual=True, activation=F.elu), torch.randn(3, 8, requires_grad=True)
    node = layer(Graph([0], [1], 3), x).grad_fn
    assert {type(parent).__name__ for parent, _ in node.next_functions} == {"AccumulateGrad"}


@pytest.mark.parametrize("activation", [nn.ELU(alpha=2.0), torch.tanh, None])
def test_layer_applies_other_activations_after_the_operator(activation):
    layer, graph, x = GATLayer(8, 4, 2, activation=activation), Graph([0, 2], [1, 1], 3), torch.randn(3, 8)
    actual, layer.variant = layer(graph, x), "reference"
    torch.testing.assert_close(actual, layer(graph, x))


@pytest.mark.parametrize("name", ["activation", "project"])
def test_layer_runs_hooks_of_its_submodules(name):
    layer, calls = GATLayer(8, 4, 2, activation=nn.ELU()), []
    getattr(layer, name).register_forward_hook(lambda *_: calls.append(name))
    layer(Graph([0], [1], 3), torch.randn(3, 8))
    assert calls == [name]


def test_layer_operator_rejects_wrong_shapes():
    vector = torch.zeros(2, 4)
    inputs = LayerInputs(torch.zeros(3, 5), torch.zeros(8, 5), vector, vector, None, None, 0.2, 0.0, True, False)
    with pytest.raises(InputError, match=r"residual must be \[3, 8\] on cpu, of floats, got \[2, 8\]"):
        fused.attend_layer(Graph([0], [1], 3), inputs._replace(residual=torch.zeros(2, 8)))
    with pytest.raises(InputError, match=r"x must be \[4, 5\]"):
        fused.attend_layer(Graph([0], [1], 4), inputs)
