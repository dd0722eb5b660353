"""`GATLayer` matches independent formulas and validates its arguments."""

import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from gatbench import GAT, GATLayer, Graph
from gatbench.errors import InputError, InsufficientMemoryError
from gatbench.scores import SCORES
from gatbench.variants.registry import VARIANTS

edge_lists = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=25)


def make_graph(edges, node_count=6):
    return Graph([u for u, _ in edges], [v for _, v in edges], node_count)


def make_layer(score, variant="fused", **options):
    torch.manual_seed(0)
    layer = GATLayer(4, 4, 1 if score == "mlp" else 3, variant=variant, score=score, **options).double()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("variant", VARIANTS)
@given(edges=edge_lists)
def test_layer_mlp_score_matches_network_on_concatenated_pairs(variant, edges):
    layer, x = make_layer("mlp", variant), torch.randn(6, 4, dtype=torch.float64)
    mask = torch.eye(6, dtype=torch.bool)
    for u, v in edges:
        mask[v, u] = True
    projection = layer.project
    pairs = torch.stack([torch.cat([x[v], x[u]]) for v, u in itertools.product(range(6), repeat=2)])
    hidden = F.relu(F.linear(pairs, torch.cat([projection.dst.weight, projection.src.weight], 1), projection.dst.bias))
    logits = F.leaky_relu(projection.output(hidden), 0.04).view(6, 6)
    expected = logits.masked_fill(~mask, -torch.inf).softmax(1) @ x + layer.bias
    actual = layer(Graph.from_dense(mask), x)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(out.square().sum(), list(layer.parameters())) for out in (actual, expected)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_layer_const_score_averages_neighbours(variant):
    layer, x = make_layer("const", variant, bias=False, self_loops=False), torch.randn(3, 4, dtype=torch.float64)
    z = layer.project.src(x)
    assert_close(layer(Graph([0, 1, 1], [2, 2, 2], 3), x), torch.stack([z[0] * 0, z[0] * 0, (z[0] + 2 * z[1]) / 3]))


@pytest.mark.parametrize("score", SCORES)
@given(edges=edge_lists)
def test_layer_returned_attention_keeps_edge_order_and_reproduces_output(score, edges):
    layer, x = make_layer(score, bias=False), torch.randn(6, 4, dtype=torch.float64)
    out, attention = layer(make_graph(edges), x, return_attention=True)
    returned_edges = list(zip(attention.src.tolist(), attention.dst.tolist(), strict=True))
    assert returned_edges == [(u, v) for u, v in edges if u != v] + [(v, v) for v in range(6)]
    values = (x if score == "mlp" else getattr(layer.project, "value", layer.project.src)(x)).view(6, -1, 4)
    assert_close(torch.einsum("hvu,uhd->vhd", attention.to_dense()[0], values).flatten(1), out)
    assert_close(out, layer(make_graph(edges[::-1]), x))


def test_layer_returned_attention_includes_dropout_and_is_differentiable():
    layer = make_layer("gat", attention_dropout=0.5)
    _, attention = layer(Graph.from_dense(torch.ones(9, 9)), torch.randn(9, 4).double(), return_attention=True)
    assert 0.35 < (attention.weights == 0).double().mean() < 0.65
    assert torch.autograd.grad(attention.weights.square().sum(), layer.project.src_attention)[0].any()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_layer_output_is_differentiable_with_respect_to_returned_attention(dtype):
    layer, x = make_layer("gat", bias=False).to(dtype), torch.randn(6, 4, dtype=dtype)
    out, attention = layer(make_graph([(0, 1), (2, 1)]), x, return_attention=True)
    expected = layer.project.src(x).view(6, 3, 4).sum(-1)[attention.src]
    torch.testing.assert_close(torch.autograd.grad(out.sum(), attention.weights)[0], expected)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("score", SCORES)
def test_layer_dense_batch_matches_separate_graphs(variant, score):
    layer, adj, x = make_layer(score, variant), torch.rand(3, 5, 5) - 0.6, torch.randn(3, 5, 4, dtype=torch.float64)
    expected = torch.stack([layer(Graph.from_dense(a), features) for a, features in zip(adj, x, strict=True)])
    assert_close(layer(Graph.from_dense(adj), x), expected)
    weights = layer(Graph.from_dense(adj), x, return_attention=True)[1].to_dense()
    assert weights.shape == (3, layer.sizes.heads, 5, 5)
    assert torch.equal(weights[:, 0] > 0, (adj > 0) | torch.eye(5, dtype=torch.bool))


def test_dense_memory_check_accepts_batch_and_rejects_large_graph():
    layer, nodes = GATLayer(1, 1, variant="dense"), 1_000_000
    assert layer(Graph([], [], nodes, sizes=[4] * (nodes // 4)), torch.ones(nodes, 1)).shape == (nodes, 1)
    with pytest.raises(InsufficientMemoryError, match=r"dense needs at least 7,451 GiB .* Use edge_softmax or fused"):
        layer(Graph([], [], nodes), torch.ones(nodes, 1))


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_layer_sparse_features_match_dense_features(score, layout):
    layer, x = make_layer(score, residual="linear"), F.relu(torch.randn(6, 4, dtype=torch.float64))
    graph = Graph([0, 5, 4, 3], [1, 1, 2, 0], 6, num_dst=3)
    outputs = [layer(graph, features) for features in (x, x.to_sparse(layout=layout))]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(out.square().sum(), list(layer.parameters())) for out in outputs))


@pytest.mark.parametrize("dropout", ["input_dropout", "attention_dropout", "value_dropout"])
def test_layer_dropout_is_unbiased_and_disabled_in_evaluation(dropout):
    layer, graph = make_layer("const", **{dropout: 0.4}), Graph.from_dense(torch.ones(5, 5))
    x = torch.randn(5, 4, dtype=torch.float64)
    samples = torch.stack([layer(graph, x) for _ in range(400)])
    expected = layer.eval()(graph, x)
    assert_close(expected, make_layer("const")(graph, x))
    assert (samples.std(0) > 0).all() and ((samples.mean(0) - expected).abs() < 5 * samples.std(0) / 20).all()


def test_layer_value_dropout_does_not_change_attention():
    graph, x = Graph.from_dense(torch.ones(5, 5)), torch.randn(5, 4, dtype=torch.float64)
    assert_close(
        *(make_layer("gatv2", value_dropout=p)(graph, x, return_attention=True)[1].weights for p in (0.0, 0.5))
    )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"concat": False}, {"residual": True}])
def test_layer_output_modified_in_place_has_correct_gradients(variant, options):
    layer, graph, x = make_layer("gat", variant, **options), make_graph([(0, 1), (2, 1)]), torch.randn(6, 4).double()
    outputs = layer(graph, x).relu_(), layer(graph, x).relu()
    assert_close(*(torch.autograd.grad(out.sum(), list(layer.parameters())) for out in outputs))


def test_layer_trains_on_graph_prepared_in_inference_mode():
    for variant in VARIANTS:
        layer, x = make_layer("gat", variant), torch.randn(6, 4, dtype=torch.float64)
        with torch.inference_mode():
            graph = make_graph([(0, 1), (2, 1)])
            layer(graph, x)
        layer(graph, x).sum().backward()
        assert layer.project.src.weight.grad.any()


def test_gat_output_is_unchanged_after_copy_save_and_variant_change():
    model, graph, x = GAT(4, 3).double(), make_graph([(0, 1), (2, 1)]), torch.randn(6, 4, dtype=torch.float64)
    expected = model(graph, x)
    torch.save((model, graph), file := io.BytesIO())
    loaded, loaded_graph = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close(loaded(loaded_graph, x), expected)
    other = copy.deepcopy(model)
    other.layers[0].variant = "udf"
    assert_close(other(graph, x), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GATLayer(4, 2)(make_graph([]), torch.zeros(6, 5)), r"shape \[6, 5\], but .* need \[6, 4\]"),
        (lambda: GATLayer(4, 2)(torch.zeros(6, 4), make_graph([])), r"takes \(graph, x\)"),
        (lambda: GATLayer(4, 2, variant="fast"), "Unknown variant 'fast'. Choose from dense, udf"),
        (lambda: GATLayer(4, 2, variant="missing.py:attend"), "Cannot load the variant"),
        (lambda: GATLayer(4, 2, score="cosine"), "Unknown score"),
        (lambda: GATLayer(4, 2, score="mlp"), "out_features=4"),
    ],
)
def test_layer_invalid_argument_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
