"""`GATLayer` and `GAT` with edge features and the `dot` score match DGL's and PyG's layers."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric import nn as pyg
from torch_geometric.utils import add_self_loops, remove_self_loops

from gatbench import GAT, GATLayer, Graph, Unsupported, import_dgl
from gatbench.errors import InputError
from gatbench.nn.self_loops import REDUCTIONS, fill_self_loops
from gatbench.variants import reference
from tests.nn.test_conversion import match_parameters
from tests.support.attention_loop import compute_gradients, sample_normal
from tests.support.stock_layers import HEADS, WIDTH, assert_close, randomize_parameters

dgl = import_dgl()
EDGE_FEATURES = 2
GAT_FLAGS = ("concat", "bias", "residual", "add_self_loops")
PYG_FLAGS = {"GATConv": GAT_FLAGS, "GATv2Conv": GAT_FLAGS, "TransformerConv": ("concat", "bias", "root_weight")}


@st.composite
def draw_inputs(draw):
    """Draw a graph with duplicates and self-loops, or without edges, and its `x`, `in_features` and `edge_attr`."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    form, edge_count = draw(st.sampled_from(["square", "block", "pair"])), draw(st.sampled_from([25, 4, 0]))
    num_dst = 6 if form == "square" else 4
    graph = Graph(torch.randint(6, (edge_count,)), torch.randint(num_dst, (edge_count,)), 6, num_dst)
    x = (sample_normal(6, 4), sample_normal(num_dst, 5)) if form == "pair" else sample_normal(6, 4)
    return graph, x, (4, 5) if form == "pair" else 4, sample_normal(edge_count, EDGE_FEATURES)


def assert_variants_match(convert, conv, expected, graph, x, edge_attr, variants=("udf", "edge_softmax")):
    """Compare the outputs and gradients of `convert(conv, variant)` with those of `expected`, the output of `conv`."""
    parameters = [p for name, p in conv.named_parameters() if "lin_skip" not in name or conv.root_weight]
    expected_gradients = compute_gradients(expected, [x, edge_attr, parameters])
    for variant in variants:
        layer = convert(conv, variant)
        actual = layer(graph, x, edge_attr=edge_attr)
        gradients = compute_gradients(actual, [x, edge_attr, match_parameters(layer, parameters)])
        assert_close(actual, expected.flatten(1))
        assert_close(*([gradient.flatten() for gradient in group] for group in (gradients, expected_gradients)))


@pytest.mark.parametrize("name", PYG_FLAGS)
@settings(max_examples=12)
@given(inputs=draw_inputs(), data=st.data())
def test_from_pyg_with_edge_features_matches_stock(name, inputs, data):
    graph, x, in_features, edge_attr = inputs
    options = {flag: data.draw(st.booleans()) for flag in PYG_FLAGS[name]}
    if name != "TransformerConv":
        fill_values = ["mean", "max", 0.5, None, torch.randn(EDGE_FEATURES), torch.nn.Parameter(torch.randn(2))]
        options["fill_value"] = data.draw(st.sampled_from(fill_values))
    elif data.draw(st.booleans()):
        edge_attr = None
    edge_dim = None if edge_attr is None else EDGE_FEATURES
    conv = randomize_parameters(getattr(pyg, name)(in_features, WIDTH, HEADS, edge_dim=edge_dim, **options))
    expected = conv(x if isinstance(x, tuple) else (x, x[: graph.num_dst]), torch.stack(graph.edges()), edge_attr)
    assert_variants_match(GATLayer.from_pyg, conv, expected, graph, x, edge_attr)


@settings(max_examples=12)
@given(inputs=draw_inputs(), residual=st.booleans(), bias=st.booleans())
def test_from_dgl_edge_gat_conv_matches_stock(inputs, residual, bias):
    graph, x, in_features, edge_attr = inputs
    options = {"residual": residual, "bias": bias, "activation": torch.nn.Softmax(-1), "allow_zero_in_degree": True}
    conv = randomize_parameters(dgl.nn.EdgeGATConv(in_features, EDGE_FEATURES, WIDTH, HEADS, **options))
    assert_variants_match(GATLayer.from_dgl, conv, conv(graph.as_dgl(), x, edge_attr), graph, x, edge_attr)


@settings(max_examples=12)
@given(inputs=draw_inputs())
def test_from_dgl_dot_gat_conv_matches_stock(inputs):
    graph, x, in_features, _ = inputs
    conv = randomize_parameters(dgl.nn.DotGatConv(in_features, WIDTH, HEADS, allow_zero_in_degree=True))
    assert_variants_match(GATLayer.from_dgl, conv, conv(graph.as_dgl(), x), graph, x, None)


@pytest.mark.parametrize("variant", ["dense", "fused"])
@pytest.mark.parametrize("name", PYG_FLAGS)
def test_from_pyg_with_edge_features_on_simple_graph_matches_stock(name, variant):
    conv = randomize_parameters(getattr(pyg, name)(4, WIDTH, HEADS, edge_dim=EDGE_FEATURES))
    graph, x = Graph.from_dense(torch.rand(6, 6) < 0.5), sample_normal(6, 4)
    edge_attr = sample_normal(graph.num_edges, EDGE_FEATURES)
    expected = conv(x, torch.stack(graph.edges()), edge_attr)
    assert_variants_match(GATLayer.from_pyg, conv, expected, graph, x, edge_attr, [variant])


def test_from_pyg_transformer_with_gated_residual_raises_unsupported():
    with pytest.raises(Unsupported, match="beta=True"):
        GATLayer.from_pyg(pyg.TransformerConv(4, WIDTH, beta=True))


def test_from_pyg_lazy_transformer_ignores_unused_skip_map():
    conv, x, edge_index = pyg.TransformerConv(-1, WIDTH, root_weight=False), torch.randn(3, 4), torch.eye(2).long()
    expected = conv(x, edge_index)
    torch.testing.assert_close(GATLayer.from_pyg(conv, "dense")(Graph(*edge_index, 3), x), expected)


@pytest.mark.parametrize("fill_value", [*REDUCTIONS, 2, torch.tensor(0.5), torch.tensor([[1.0, 2.0]])], ids=str)
@settings(max_examples=6)
@given(inputs=draw_inputs())
def test_fill_self_loops_matches_pyg(fill_value, inputs):
    graph, _, _, edge_attr = inputs
    edges = remove_self_loops(torch.stack(graph.edges()), edge_attr)
    edge_index, expected = add_self_loops(*edges, fill_value, graph.num_dst)
    actual = fill_self_loops(graph, edge_attr, fill_value)
    assert torch.equal(torch.stack(graph.with_self_loops().edges()), edge_index)
    assert_close(actual, expected)
    assert_close(compute_gradients(actual, [edge_attr]), compute_gradients(expected, [edge_attr]))


@pytest.mark.parametrize("fill_value", ["mean", "sum"])
def test_fill_self_loops_with_fewer_loops_than_destinations_has_all_derivatives(fill_value):
    graph, edge_attr = Graph([0, 1, 1, 0, 0], [1, 1, 0, 3, 1], 2, 4), sample_normal(5, 2)
    fill = partial(fill_self_loops, graph, fill_value=fill_value, loop_count=2)
    loops = torch.stack([edge_attr[2], (edge_attr[0] + edge_attr[4]) / (2 if fill_value == "mean" else 1)])
    expected = torch.cat([edge_attr[[0, 2, 3, 4]], loops])
    assert_close(fill(edge_attr), expected)
    assert_close(torch.vmap(fill)(edge_attr[None])[0], expected)  # in plain torch, as on a GPU
    assert torch.autograd.gradcheck(fill, edge_attr, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fill, edge_attr)


@pytest.mark.parametrize("score", ["gat", "gatv2", "mlp", "dot"])
def test_gat_with_edge_features_matches_its_layers(score):
    model = randomize_parameters(GAT(4, 3, WIDTH, (HEADS,) * 3, "dense", score, edge_features=EDGE_FEATURES))
    model.layers[2].fill_value = 3.0
    graph, x = Graph.from_dense(torch.rand(6, 6) < 0.5), sample_normal(6, 4)
    blocks = [graph, Graph([5, 0, 1], [0, 0, 2], 6, 3), Graph([2], [1], 3, 2)]
    edge_attrs = [sample_normal(block.num_edges, EDGE_FEATURES) for block in blocks]
    for graphs, edge_attr in (graph, edge_attrs[0]), (blocks, edge_attrs):
        expected = x
        for index in range(3):
            block, features = (graphs, edge_attr) if graphs is graph else (graphs[index], edge_attr[index])
            expected = model.apply_layer(index, block, expected, edge_attr=features)
        assert_close(model(graphs, x, edge_attr=edge_attr), expected)
        assert_close(model(graphs, x, True, edge_attr=edge_attr)[0], expected)
        assert compute_gradients(expected, edge_attr)[0].any()


def test_layer_with_one_edge_feature_accepts_vector():
    layer, graph = GATLayer(4, 2, variant="dense", edge_features=1), Graph([0, 2], [1, 1], 3)
    x, edge_attr = torch.randn(3, 4), torch.randn(2)
    assert torch.equal(layer(graph, x, edge_attr=edge_attr), layer(graph, x, edge_attr=edge_attr[:, None]))


def test_layer_with_plugin_that_lacks_declaration_raises_unsupported():
    def attend(graph, src_terms, dst_terms, values, score, dropout):
        return reference.attend(graph, src_terms, dst_terms, values, score, dropout)

    graph, x = Graph([0], [1], 2), torch.randn(2, 4)
    with pytest.raises(Unsupported, match="supports_dot"):
        GATLayer(4, 2, variant=attend, score="dot")(graph, x)
    with pytest.raises(Unsupported, match="edge_terms"):
        GATLayer(4, 2, variant=attend, edge_features=1)(graph, x, edge_attr=torch.ones(1))


@pytest.mark.parametrize(
    ("edge_features", "edge_attr", "message"),
    [
        (2, None, "edge_features=2 needs edge_attr"),
        (0, torch.ones(3, 2), "edge_attr was given to a layer without edge features"),
        (2, torch.ones(4, 2), r"edge_attr must be \[3, 2\] .* got \[4, 2\]"),
        (2, torch.ones(3), r"edge_attr must be \[3, 2\] .* got \[3\]"),
        (2, torch.ones(3, 2).long(), "edge_attr must be .* of floats, got .*int64"),
        (2, torch.ones(3, 2).double(), "edge_attr must be torch.float32 .* got torch.float64"),
        (2, torch.ones(3, 2, device="meta"), "edge_attr must be .* on cpu, .* on meta"),
        (2, [torch.ones(3, 2)], "edge_attr must list 2 tensors"),
    ],
)
def test_gat_invalid_edge_attr_raises_input_error(edge_features, edge_attr, message):
    with pytest.raises(InputError, match=message):
        GAT(4, 2, edge_features=edge_features)(Graph([0, 1, 1], [1, 1, 0], 2), torch.ones(2, 4), edge_attr=edge_attr)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edge_features": -1}, "edge_features must be"),
        ({"edge_features": 2, "score": "const"}, "const score reads no edge features"),
        ({"edge_features": 2, "fill_value": "median"}, "fill_value must be .* got 'median'"),
        ({"edge_features": 2, "fill_value": torch.ones(3)}, r"fill_value must be \[2\], got \[3\]"),
        ({"add_edge_values": True}, "add_edge_values needs edge_features"),
        ({"share_values": True}, "share_values is an option of the dot score"),
    ],
)
def test_layer_invalid_edge_option_raises_input_error(options, message):
    with pytest.raises(InputError, match=message):
        GATLayer(4, 2, **options)
