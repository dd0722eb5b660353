"""The graph cache is never stale and does not leak, and unsupported layers and calls fall back to the stock code."""

import copy
import gc
import warnings

import pytest
import torch
from torch import nn

from gatbench import accelerate
from gatbench.errors import InputError
from gatbench.interop import StockLayerWarning, prepared_graphs
from tests.support.stock_layers import (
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
fused_graphs = pytest.fixture(record_fused_graphs, autouse=True, name="fused_graphs")


EDITS = {
    "in place": lambda edges: edges[0].copy_(edges[0].roll(1)),
    "numpy": lambda edges: edges.numpy().__setitem__((1, 3), (edges[1, 3] + 1) % 7),
    "data": lambda edges: edges.data[0, -1:].add_(1).remainder_(7),
    "swap": lambda edges: setattr(edges, "data", make_ring_edges(random_edge_count=4)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_graph_cache_detects_modified_edge_index(edit):
    stock, edges = make_stock_layer("pyg-gat", add_self_loops=False), make_ring_edges()
    accelerated, run = accelerate(copy.deepcopy(stock)), make_runner("pyg", edges, make_features(7))
    before = run(accelerated)
    EDITS[edit](edges)
    assert_matches_stock(stock, run, accelerated=accelerated)
    assert not torch.allclose(run(accelerated), before)


def test_graph_cache_detects_changed_node_count():
    stock, edges = make_stock_layer("pyg-gat"), make_ring_edges()
    for nodes in (7, 9):
        assert_matches_stock(stock, make_runner("pyg", edges, make_features(nodes)))


def test_graph_cache_detects_mutated_dgl_graph():
    stock, g = make_stock_layer("dgl-gat", allow_zero_in_degree=True), dgl.graph(tuple(make_ring_edges()))
    for mutate in (lambda: None, lambda: g.add_edges([1], [5]), lambda: g.remove_edges([0]), lambda: g.add_nodes(2)):
        mutate()
        x = make_features(g.num_nodes())
        assert_matches_stock(stock, lambda conv, x=x: conv(g, x))
    assert not g.ndata and not g.edata


def test_graph_cache_detects_write_to_ids_that_dgl_graph_shares():
    edges, x, conv = make_ring_edges(), make_features(7), accelerate(make_stock_layer("dgl-gat"))
    g = dgl.graph(tuple(edges))
    before = conv(g, x)
    edges[0] = edges[0].roll(1)
    assert torch.equal(conv(g, x), conv(dgl.graph(tuple(edges.clone())), x)) and not torch.allclose(conv(g, x), before)


@pytest.mark.parametrize("name", ["dgl-gat", "pyg-gat"])
def test_graph_cache_shares_entry_and_frees_it_with_its_key(name, fused_graphs):
    gc.collect()
    entry_count = len(prepared_graphs._GRAPHS)
    conv, run = accelerate(make_stock_layer(name)), make_runner(name, make_ring_edges(), make_features(7))
    for layer in (conv, conv, accelerate(make_stock_layer(name))):
        run(layer).sum().backward()
    assert fused_graphs[0]() is fused_graphs[1]() is fused_graphs[2]() is not None
    del run
    assert fused_graphs[0]() is None and len(prepared_graphs._GRAPHS) == entry_count


def generate_invalid_calls():
    x, g = make_features(7), dgl.graph(tuple(make_ring_edges()))
    yield "dgl-gat", lambda conv: conv(dgl.graph(([0], [1]), num_nodes=7), x)
    yield "dgl-gatv2", lambda conv: conv(dgl.graph(([0], [1]), num_nodes=7), x)
    yield "dgl-gat", lambda conv: conv(g, make_features(8))
    yield "dgl-gat", lambda conv: conv(g, make_features(7, 5))
    yield "dgl-gat", lambda conv: conv(x, g)
    yield "dgl-gat", lambda conv: conv(g.formats("csc"), x)
    yield "dgl-gat", lambda conv: conv(g, (x, None))
    yield "dgl-gat", lambda conv: conv(dgl.heterograph({("a", key, "a"): ([0], [0]) for key in "xy"}), x)
    yield "pyg-gat", lambda conv: conv(x, make_ring_edges(8))
    yield "pyg-gat", lambda conv: conv(x, -make_ring_edges())
    yield "pyg-gat", lambda conv: conv(x, make_ring_edges().t())
    yield "pyg-gat", lambda conv: conv(x, make_ring_edges().float())
    yield "pyg-gat", lambda conv: conv(x.float(), make_ring_edges())
    yield "pyg-gat", lambda conv: conv(x[None], make_ring_edges())
    yield "pyg-gat", lambda conv: conv(x, make_ring_edges(), size=(7, 9))
    yield "pyg-gat", lambda conv: conv(x, make_ring_edges(), weights=None)
    yield "pyg-gatv2", lambda conv: conv((x, None), make_ring_edges())
    yield "pyg-gatv2", lambda conv: conv(x, make_ring_edges(), torch.ones(16, 2))
    yield "pyg-transformer", lambda conv: conv((x, None), make_ring_edges())
    yield "pyg-transformer", lambda conv: conv(x, make_ring_edges(8))
    yield "pyg-transformer", lambda conv: conv(x, make_ring_edges(), make_features(16, 5))
    yield "dgl-gat", lambda conv: conv(g, x, torch.ones(15, dtype=torch.float64))
    yield "dgl-edge", lambda conv: conv(g, x, make_features(15, 2))
    yield "dgl-edge", lambda conv: conv(g, x, make_features(16, 3))
    yield "dgl-edge", lambda conv: conv(g, x, torch.ones(16, 2))
    yield "dgl-edge", lambda conv: conv(g, x)
    yield "dgl-dot", lambda conv: conv(g, (x, x))
    yield "dgl-dot", lambda conv: conv(dgl.graph(([0], [1]), num_nodes=7), x)


@pytest.mark.parametrize("name, run", list(generate_invalid_calls()))
def test_accelerate_invalid_call_raises_stock_error(name, run):
    errors = []
    for conv in (make_stock_layer(name), accelerate(make_stock_layer(name))):
        torch.manual_seed(0)
        with pytest.raises(Exception) as caught:
            run(conv)
        message = str(caught.value).partition("Stack trace")[0].rpartition(".cc:")[2]  # without DGL's timestamp
        errors.append((caught.type, message))
    assert errors[0] == errors[1]


class HalvedMessageConv(pyg.GATConv):
    def message(self, x_j, alpha):
        return alpha.unsqueeze(-1) * x_j / 2


def test_accelerate_unsupported_layer_warns_with_name_and_reason(fused_graphs):
    model = nn.ModuleDict(
        {
            "max": make_stock_layer("pyg-gat", aggr="max"),
            "own": HalvedMessageConv(4, 3),
            "ok": make_stock_layer("pyg-gat"),
        }
    )
    with pytest.warns(StockLayerWarning) as caught:
        accelerate(model)
    assert [str(warning.message) for warning in caught] == [
        "max (GATConv) stays on PyG's code: aggr='max' is not a sum.",
        "own (HalvedMessageConv) stays on PyG's code: it has its own message().",
    ]
    for conv in model.double().values():
        conv(make_features(7), make_ring_edges())
    assert len(fused_graphs) == 1


class CustomSuperGATConv(pyg.SuperGATConv):
    pass


@pytest.mark.parametrize(
    "library, make_layer",
    [
        ("PyG", lambda: CustomSuperGATConv(4, 3)),
        ("PyG", lambda: pyg.SuperGATConv(4, 3)),
        ("PyG", lambda: pyg.DenseGATConv(4, 3)),
        ("PyG", lambda: pyg.GeneralConv(4, 3, attention=True)),
        ("PyG", lambda: pyg.HypergraphConv(4, 3, use_attention=True)),
        ("DGL", lambda: dgl.nn.EGATConv(4, 2, 3, 2, 2)),
        ("DGL", lambda: dgl.nn.AGNNConv()),
    ],
)
def test_accelerate_other_attention_layer_beside_gat_warns(library, make_layer):
    model = nn.ModuleDict({"gat": make_stock_layer("pyg-gat"), "other": make_layer()})
    other_class = type(model["other"])
    with pytest.warns(StockLayerWarning) as caught:
        accelerate(model)
    assert [str(warning.message) for warning in caught] == [
        f"other ({other_class.__name__}) stays on {library}'s code: only GATConv, GATv2Conv, EdgeGATConv, "
        "DotGatConv and TransformerConv can be accelerated."
    ]
    assert type(model["other"]) is other_class and type(model["gat"]) is not pyg.GATConv


def test_accelerate_layers_without_attention_do_not_warn():
    others = [pyg.GCNConv(4, 3), pyg.GeneralConv(4, 3), pyg.HypergraphConv(4, 3), dgl.nn.GraphConv(4, 3)]
    model = nn.ModuleList([make_stock_layer("pyg-gat"), *others])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", StockLayerWarning)
        accelerate(model)
    assert not caught


def generate_fallback_calls():
    x, batched_x, edges, weights = (
        make_features(7),
        make_features(14).view(7, 2, 4),
        make_ring_edges(),
        torch.rand(16).double(),
    )
    g = dgl.graph(tuple(edges))

    def run_with_hook(conv):
        with conv.register_message_forward_hook(lambda module, inputs, out: out * 2):
            return conv(x, edges)

    yield "dgl-gat", "edge_weight is not", lambda conv: conv(g, x, weights[:1])
    yield "dgl-gat", "features are not", lambda conv: conv(g, batched_x.detach())
    yield "pyg-gat", "hooks", run_with_hook


@pytest.mark.parametrize("name, reason, run", list(generate_fallback_calls()))
def test_accelerate_unsupported_call_warns_once_with_reason(name, reason, run):
    stock = make_stock_layer(name)
    accelerated = accelerate(nn.Sequential(copy.deepcopy(stock)))[0]
    with pytest.warns(StockLayerWarning, match=rf"^0 \(GATConv\) ran on .*{reason}"):
        assert_matches_stock(stock, run, accelerated=accelerated)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", StockLayerWarning)
        run(accelerated), run(accelerated)
    assert [warning.category for warning in caught].count(StockLayerWarning) == 1


def test_accelerate_without_gat_layer_warns_or_raises():
    with pytest.warns(StockLayerWarning, match="holds no GATConv"):
        accelerate(nn.Linear(2, 2))
    with pytest.raises(InputError, match="got dict"):
        accelerate({})
