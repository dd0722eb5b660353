"""`accelerate(variant=)`, `describe_acceleration` and `restore_model`."""

import copy
import pickle

import pytest
import torch
from torch import nn

from gatbench import accelerate
from gatbench.errors import InputError
from gatbench.interop import StockLayerWarning, describe_acceleration, restore_model
from gatbench.variants import reference
from tests.support.stock_layers import (
    ALL_LAYERS,
    NO_FALLBACK,
    assert_matches_stock,
    dgl,
    make_features,
    make_ring_edges,
    make_runner,
    make_stock_layer,
    pyg,
    record_fused_graphs,
)

pytestmark = NO_FALLBACK
fused_graphs = pytest.fixture(record_fused_graphs, name="fused_graphs")


def attend_doubled(graph, src_terms, dst_terms, values, score, dropout):
    """A plug-in with neither edge inputs nor the dot score, whose output shows that it ran."""
    return 2 * reference.attend(graph, src_terms, dst_terms, values, score, dropout)


@pytest.mark.parametrize("variant", ["udf", "edge_softmax", "reference"])
@pytest.mark.parametrize("name", ["pyg-gat", "pyg-gatv2", "pyg-transformer"])
def test_accelerate_with_variant_matches_stock(name, variant, fused_graphs):
    stock, x, edges, edge_attr = (
        make_stock_layer(name, edge_dim=2),
        make_features(7),
        make_ring_edges(),
        make_features(16, 2),
    )
    accelerated = accelerate(copy.deepcopy(stock), variant=variant)
    assert_matches_stock(stock, lambda conv: conv(x, edges, edge_attr), [x, edge_attr], accelerated)
    assert not fused_graphs


@pytest.mark.parametrize("form", ["function", "file"])
def test_accelerate_with_plugin_survives_copies_until_replaced(form, tmp_path):
    (path := tmp_path / "kernel.py").write_text(f"from {__name__} import attend_doubled as attend")
    stock, run = make_stock_layer("pyg-gat", bias=False), make_runner("pyg", make_ring_edges(), make_features(7))
    conv = accelerate(copy.deepcopy(stock), attend_doubled if form == "function" else str(path))
    for layer in (conv, copy.deepcopy(conv), pickle.loads(pickle.dumps(conv))):
        torch.testing.assert_close(run(layer), 2 * run(stock))
    assert_matches_stock(stock, run, accelerated=accelerate(conv))


def test_accelerate_with_unknown_variant_raises_and_changes_nothing():
    with pytest.raises(InputError, match="Unknown variant 'fast'"):
        accelerate(conv := make_stock_layer("pyg-gat"), "fast")
    assert type(conv) is pyg.GATConv


def test_plugin_without_edge_weight_runs_that_call_on_stock_code():
    stock, graph, x = make_stock_layer("dgl-gat"), dgl.graph(tuple(make_ring_edges())), make_features(7)
    edge_weight, accelerated = torch.rand(16).double(), accelerate(copy.deepcopy(stock), attend_doubled)
    with pytest.warns(StockLayerWarning, match="no keyword parameter edge_weight"):
        assert_matches_stock(stock, lambda conv: conv(graph, x, edge_weight), accelerated=accelerated)


def test_describe_acceleration_lists_each_attention_layer_with_reason():
    layers = {
        "plain": make_stock_layer("pyg-gat"),
        "edges": make_stock_layer("pyg-gatv2", edge_dim=2),
        "dot": make_stock_layer("dgl-dot"),
        "lazy": pyg.GATConv(-1, 3),
        "max": make_stock_layer("pyg-gat", aggr="max"),
        "other": pyg.SuperGATConv(4, 3),
    }
    model = nn.ModuleDict(layers | {"gcn": pyg.GCNConv(4, 3)})
    frame = describe_acceleration(model)
    assert list(frame.columns) == ["name", "layer_type", "accelerated", "reason"] and list(frame.name) == list(layers)
    assert list(frame.layer_type) == [type(layer).__name__ for layer in layers.values()]
    assert not frame.accelerated.any() and frame.reason[0] == "accelerate has not been called on it"
    for variant, expected in (("fused", ["plain", "edges", "dot", "lazy"]), (attend_doubled, ["plain", "lazy"])):
        with pytest.warns(StockLayerWarning) as caught:
            frame = describe_acceleration(accelerate(model, variant))
        assert list(frame.name[frame.accelerated]) == expected and not frame.reason[frame.accelerated].any()
        reasons = [str(warning.message).partition("code: ")[2][:-1] for warning in caught]
        assert list(frame.reason[~frame.accelerated]) == reasons
    model["plain"].explain = True
    assert describe_acceleration(model).reason[0] == "explain=True masks its messages"
    assert describe_acceleration(nn.Linear(2, 2)).empty


@pytest.mark.parametrize("name", ALL_LAYERS)
def test_restore_model_returns_stock_class_and_state(name):
    conv = make_stock_layer(name)
    stock_class, attributes, parameters = type(conv), set(vars(conv)), list(conv.parameters())
    model = nn.Sequential(conv)
    assert restore_model(restore_model(accelerate(model))) is model
    assert type(conv) is stock_class and set(vars(conv)) == attributes and b"gatbench" not in pickle.dumps(model)
    assert all(new is old for new, old in zip(conv.parameters(), parameters, strict=True))
    assert describe_acceleration(accelerate(model)).accelerated.all()


def test_restore_model_disables_layer_whose_class_was_subclassed(fused_graphs):
    conv, run = accelerate(make_stock_layer("pyg-gat")), make_runner("pyg", make_ring_edges(), make_features(7))
    nn.utils.parametrize.register_parametrization(conv, "att_src", nn.Tanh())
    expected = run(conv)
    torch.testing.assert_close(run(restore_model(conv)), expected)
    assert len(fused_graphs) == 1 and not describe_acceleration(conv).accelerated.any()


@pytest.mark.parametrize("function", [describe_acceleration, restore_model])
def test_non_module_raises_input_error(function):
    with pytest.raises(InputError, match="got dict"):
        function({})
