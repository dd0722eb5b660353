"""A `GATLayer` converted from a DGL or PyG layer computes the same function in every variant."""

import inspect
from itertools import combinations
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gatbench import GATLayer, Graph, Unsupported
from gatbench.errors import InputError
from gatbench.variants.registry import VARIANTS
from tests.support.stock_layers import (
    HEADS,
    LAYERS,
    WIDTH,
    assert_close,
    compute_gradients,
    draw_case,
    make_features,
    make_ring_edges,
    make_stock_layer,
    pyg,
)


def convert_layer(name, conv, variant="reference"):
    return (GATLayer.from_dgl if name.startswith("dgl") else GATLayer.from_pyg)(conv, variant=variant)


def match_parameters(layer, stock_parameters):
    """Return the parameters of `layer` in the order of `stock_parameters`, matched by value instead of by name."""
    by_value = {tuple(parameter.flatten().tolist()): parameter for parameter in layer.parameters()}
    matches = [by_value.pop(tuple(parameter.flatten().tolist())) for parameter in stock_parameters]
    assert not by_value
    return matches


@pytest.mark.parametrize("name", LAYERS)
@settings(max_examples=60)
@given(st.data())
def test_converted_layer_matches_stock_outputs_and_gradients(name, data):
    case = data.draw(draw_case(name))
    if case.num_dst > case.num_src and name.startswith("pyg"):
        case.options["add_self_loops"] = False  # GATLayer rejects self-loops for destinations that are not sources
    conv, x = make_stock_layer(name, case.in_features, **case.options), case.make_features()
    graph = Graph(*case.edge_index, case.num_src, case.num_dst)
    results = [compute_gradients(case.call_layer(name, conv, x).flatten(1), [*x, *conv.parameters()])]
    for variant in VARIANTS:
        layer = convert_layer(name, conv, variant)
        threshold = data.draw(st.sampled_from([0, 2**15]))  # 0 selects the projection for large graphs
        with patch("gatbench.ops.node_terms.MIN_FOLDED_ELEMENTS", threshold):
            out = layer(graph, tuple(x) if len(x) == 2 else x[0])
        results.append(compute_gradients(out, [*x, *match_parameters(layer, conv.parameters())]))
    results = [[out, *map(torch.flatten, gradients)] for out, gradients in results]
    for first, second in combinations(results, 2):
        assert_close(first, second)


@pytest.mark.parametrize("name", LAYERS)
def test_converted_layer_copies_dropouts_mode_and_weights(name):
    from_dgl = name.startswith("dgl")
    conv = make_stock_layer(name, **({"feat_drop": 0.25, "attn_drop": 0.5} if from_dgl else {"dropout": 0.5})).eval()
    layer = convert_layer(name, conv)
    assert (layer.input_dropout, layer.attention_dropout) == (0.25 if from_dgl else 0, 0.5)
    assert not layer.training
    assert not {p.data_ptr() for p in layer.parameters()} & {p.data_ptr() for p in conv.parameters()}


@pytest.mark.parametrize("name", LAYERS)
def test_stock_constructor_has_only_known_options(name):
    """Fails when a release of DGL or PyG adds a constructor parameter."""
    sizes = {"in_feats", "out_feats", "num_heads", "in_channels", "out_channels", "heads"}
    tested = {"negative_slope", "bias", "residual", "concat", "add_self_loops", "share_weights", "activation"}
    dropouts = {"feat_drop", "attn_drop", "dropout"}
    edge_options = {"edge_dim", "fill_value"}
    known = sizes | tested | dropouts | edge_options | {"allow_zero_in_degree", "kwargs"}
    assert set(inspect.signature(LAYERS[name]).parameters) <= known


@pytest.mark.parametrize("name", ["pyg-gat", "pyg-gatv2"])
@pytest.mark.parametrize("option", [{"aggr": "mean"}, {"aggr": "max"}, {"flow": "target_to_source"}])
def test_from_pyg_unsupported_option_raises_with_its_name(name, option):
    with pytest.raises(Unsupported, match=f"{next(iter(option))}="):
        convert_layer(name, make_stock_layer(name, **option))


def test_conversion_of_lazy_or_modified_layer_raises_with_reason():
    with pytest.raises(Unsupported, match="in_channels=-1"):
        GATLayer.from_pyg(pyg.GATConv(-1, WIDTH))
    with pytest.raises(Unsupported, match="share_weights"):
        GATLayer.from_dgl(make_stock_layer("dgl-gatv2", (4, 4), share_weights=True))
    conv = make_stock_layer("dgl-gat")
    conv.leaky_relu = torch.nn.Tanh()
    with pytest.raises(Unsupported, match=r"leaky_relu is a .*Tanh"):
        GATLayer.from_dgl(conv)
    conv = make_stock_layer("dgl-gat")
    torch.nn.utils.spectral_norm(conv.fc)
    with pytest.raises(Unsupported, match="fc has hooks"):
        GATLayer.from_dgl(conv)


@pytest.mark.parametrize("method", ["forward", "message", "edge_update", "aggregate", "update", "propagate"])
def test_from_pyg_subclass_with_overridden_method_raises(method):
    def compute_identity(self, inputs):
        return inputs

    compute_identity.__name__ = method
    with pytest.raises(Unsupported, match=method):
        GATLayer.from_pyg(type(f"Own_{method}", (pyg.GATConv,), {method: compute_identity})(4, WIDTH))


class PresetOptionsConv(pyg.GATConv):
    def __init__(self):
        super().__init__(4, WIDTH, HEADS, negative_slope=0.1)


def test_from_pyg_subclass_with_preset_options_matches_stock():
    conv, edges, x = PresetOptionsConv().double(), make_ring_edges(), make_features(7)
    assert_close(GATLayer.from_pyg(conv, "udf")(Graph.from_edge_index(edges), x), conv(x, edges))


def test_conversion_of_other_module_raises_with_its_type():
    with pytest.raises(InputError, match="from_pyg"):
        GATLayer.from_dgl(make_stock_layer("pyg-gat"))
    with pytest.raises(InputError, match="GCNConv"):
        GATLayer.from_pyg(pyg.GCNConv(4, 3))
