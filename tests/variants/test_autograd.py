"""In every autograd mode, a variant either matches the reference or raises `Unsupported`."""

import copy

import pytest
import torch

from gatbench import GATLayer, Graph, Unsupported
from gatbench.scores import SCORES, Score
from gatbench.variants import reference
from gatbench.variants.registry import VARIANTS
from tests.support.autograd_modes import MODES, differentiate_module
from tests.support.stock_layers import HEADS, WIDTH, assert_close, make_features, randomize_parameters

DGL_VARIANTS = ("udf", "edge_softmax")


def make_graph(node_count):
    """Return a random graph with duplicate edges, whose last node has in-degree 0."""
    edges = torch.randint(node_count - 1, (2, 3 * node_count))
    return Graph.from_edge_index(torch.cat([edges, edges[:, :2]], 1), node_count)


def make_layer(variant, score="gat", **options):
    heads = HEADS if SCORES[score].projects_values else 1
    return randomize_parameters(GATLayer(WIDTH, WIDTH, heads, variant=variant, score=score, **options))


def assert_matches_reference(layer, graph, mode):
    x, expected_layer = make_features(graph.num_src, WIDTH), copy.deepcopy(layer)
    expected_layer.variant = "reference"
    assert_close(*(differentiate_module(mode, module, lambda x: (graph, x), x) for module in (layer, expected_layer)))
    assert_close(layer(graph, x), expected_layer(graph, x))  # the mode has left the graph's cache usable


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    "variant, mode",
    [
        (variant, mode)
        for variant in VARIANTS
        for mode in MODES
        if variant not in DGL_VARIANTS or mode == "create_graph"
    ],
)
def test_variant_derivatives_match_reference(variant, mode, score):
    assert_matches_reference(make_layer(variant, score, self_loops=False), make_graph(7), mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{"residual": "linear"}, {"residual": True, "concat": False}])
def test_fused_derivatives_on_large_graph_match_reference(options, mode):
    layer = make_layer("fused", **options, activation=torch.nn.ELU())
    assert_matches_reference(layer, make_graph(6000), mode)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "create_graph"])
@pytest.mark.parametrize("variant", DGL_VARIANTS)
def test_dgl_variant_in_unsupported_mode_raises_with_remedy(variant, mode):
    graph = make_graph(7)
    with pytest.raises(Unsupported, match=rf'variant="{variant}" does not support .* Use variant="fused"'):
        differentiate_module(mode, make_layer(variant), lambda x: (graph, x), make_features(7, WIDTH))


@pytest.mark.parametrize("variant", ["reference", *VARIANTS])
def test_variant_with_dropout_passes_gradgradcheck(variant):
    layer, graph = make_layer(variant, input_dropout=0.2, attention_dropout=0.3, value_dropout=0.2), make_graph(7)

    def run_seeded(x):
        torch.manual_seed(1)
        return layer(graph, x)

    assert torch.autograd.gradgradcheck(run_seeded, make_features(7, WIDTH), fast_mode=True)


def test_reference_derivatives_match_finite_differences():
    graph, terms_shape = make_graph(5), (5, HEADS)
    shapes = terms_shape, terms_shape, (*terms_shape, WIDTH)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def run_reference(*operands):
        return reference.attend(graph, *operands, Score("gat", 0.2), 0.0)

    assert torch.autograd.gradcheck(run_reference, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run_reference, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("mode", MODES)
def test_reference_in_chunks_matches_unchunked_reference(mode, monkeypatch):
    layer, x = make_layer("reference", "gatv2"), make_features(30, WIDTH)
    graph = Graph(torch.randint(30, (200,)), torch.randint(25, (200,)), 30)
    expected = differentiate_module(mode, layer, lambda x: (graph, x), x)
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 300)
    assert_close(differentiate_module(mode, layer, lambda x: (graph, x), x), expected)
