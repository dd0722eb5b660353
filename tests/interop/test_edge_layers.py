"""Accelerated layers with edge inputs or the dot score have the outputs and gradients of the stock layers."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.utils import to_torch_csr_tensor

from gatbench import accelerate
from gatbench.edge_inputs import EdgeProjection
from tests.support.autograd_modes import MODES, differentiate_module
from tests.support.stock_layers import (
    ALL_LAYERS,
    EDGE_FEATURES,
    HEADS,
    NO_FALLBACK,
    WIDTH,
    assert_close,
    assert_matches_stock,
    dgl,
    draw_edge_case,
    make_features,
    make_ring_edges,
    make_stock_layer,
    pyg,
    randomize_parameters,
)

pytestmark = NO_FALLBACK
PYG_LAYERS = ["pyg-gat", "pyg-gatv2", "pyg-transformer"]


@pytest.mark.parametrize("name", [name for name in ALL_LAYERS if name != "dgl-gatv2"])
@settings(max_examples=40)
@given(st.data(), st.sampled_from([None, None, True, False]))
def test_accelerate_random_edge_case_preserves_outputs_gradients_and_attention(name, data, attention):
    case, edge_tensors = data.draw(draw_edge_case(name))
    arguments = edge_tensors | {"get_attention" if name.startswith("dgl") else "return_attention_weights": attention}
    conv, x = make_stock_layer(name, case.in_features, **case.options), case.make_features()
    assert_matches_stock(conv, lambda layer: case.call_layer(name, layer, x, **arguments), [*x, *edge_tensors.values()])
    if attention:  # without autograd, the output comes from `fused`
        with torch.no_grad():
            layers = accelerate(copy.deepcopy(conv)), conv
            assert_close(*(case.call_layer(name, layer, x, **arguments) for layer in layers))


@pytest.mark.parametrize("name", [*PYG_LAYERS, "dgl-edge"])
def test_accelerate_does_not_materialize_projected_edge_features(name, monkeypatch):
    monkeypatch.setattr(EdgeProjection, "to_tensor", lambda self: pytest.fail("[edges, heads, width] was allocated"))
    received = []

    def attend(graph, src_terms, dst_terms, values, score, dropout, edge_terms=None, edge_values=None):
        received.extend(value for value in (edge_terms, edge_values) if value is not None)
        return values.clone()

    attend.supports_dot = attend.supports_edge_projection = True
    x, edges, edge_attr = make_features(7), make_ring_edges(), make_features(16, EDGE_FEATURES)
    if name == "dgl-edge":
        accelerate(make_stock_layer(name), attend)(dgl.graph(tuple(edges)), x, edge_attr)
    else:
        accelerate(make_stock_layer(name, edge_dim=EDGE_FEATURES), attend)(x, edges, edge_attr)
    assert received and all(isinstance(value, EdgeProjection) or value.ndim == 2 for value in received)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", PYG_LAYERS)
def test_accelerate_derivatives_with_edge_features_match_stock(name, mode):
    stock, x, edges = make_stock_layer(name, edge_dim=EDGE_FEATURES), make_features(7), make_ring_edges()
    edges[:, -1] = 3

    def make_arguments(x):
        return x, edges, x[edges[0], :EDGE_FEATURES].sin()

    layers = accelerate(copy.deepcopy(stock)), stock
    assert_close(*(differentiate_module(mode, conv, make_arguments, x) for conv in layers))


@pytest.mark.parametrize("name", PYG_LAYERS)
def test_accelerate_sparse_adjacency_with_edge_features_matches_stock(name):
    options = {} if name == "pyg-transformer" else {"add_self_loops": False}
    x, adjacency = make_features(7), to_torch_csr_tensor(make_ring_edges().flip(0))
    edge_attr, stock = make_features(adjacency._nnz(), 2), make_stock_layer(name, edge_dim=2, **options)
    assert_matches_stock(stock, lambda conv: conv(x, adjacency, edge_attr), [x, edge_attr])


def test_accelerate_learned_fill_value_receives_stock_gradient():
    stock = make_stock_layer("pyg-gatv2", edge_dim=2, fill_value=torch.nn.Parameter(torch.ones(2)))
    x, edges, edge_attr = make_features(7), make_ring_edges(), make_features(16, 2)
    assert "fill_value" in dict(stock.named_parameters())
    assert_matches_stock(stock, lambda conv: conv(x, edges, edge_attr))


@pytest.mark.parametrize("name", ["pyg-gat", "pyg-gatv2"])
def test_accelerate_edge_dim_without_edge_attr_matches_stock(name):
    x, edges = make_features(7), make_ring_edges()
    assert_matches_stock(make_stock_layer(name, edge_dim=2), lambda conv: conv(x, edges), [x])


@pytest.mark.parametrize("root_weight", [False, True])
def test_accelerate_lazy_transformer_runs_on_variant_after_first_call(root_weight):
    conv = accelerate(pyg.TransformerConv(-1, WIDTH, HEADS, edge_dim=-1, root_weight=root_weight).double())
    arguments = make_features(7), make_ring_edges(), make_features(16, 2)
    expected = conv(*arguments)
    conv.propagate = None  # only the stock code calls it
    assert_close(conv(*arguments), expected)


def test_accelerate_transformer_returns_weights_before_dropout():
    stock, x, edges = make_stock_layer("pyg-transformer", dropout=0.5), make_features(7), make_ring_edges()
    conv = accelerate(copy.deepcopy(stock))
    first, second, expected = (layer(x, edges, return_attention_weights=True) for layer in (conv, conv, stock))
    assert_close(first[1], expected[1])
    assert not torch.allclose(first[0], second[0])


@pytest.mark.parametrize("name", PYG_LAYERS)
def test_accelerate_edge_features_under_autocast_keep_stock_dtype(name):
    stock = make_stock_layer(name, edge_dim=2).float()
    arguments = make_features(7).float() / 2, make_ring_edges(), make_features(16, 2).float() / 2
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = accelerate(copy.deepcopy(stock))(*arguments), stock(*arguments)
    torch.testing.assert_close(actual, expected, rtol=2**-5, atol=2**-5)


def test_accelerate_pyg_gat_model_with_edge_features_matches_stock():
    model = randomize_parameters(pyg.GAT(4, HEADS * WIDTH, 2, heads=HEADS, edge_dim=2))
    x, edges, edge_attr = make_features(7), make_ring_edges(), make_features(16, 2)
    assert_matches_stock(model, lambda gat: gat(x, edges, edge_attr=edge_attr), [x, edge_attr])
