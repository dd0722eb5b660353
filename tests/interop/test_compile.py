"""Accelerated models under `torch.compile` and `torch.export`, and the operators that make this possible."""

import copy
import io

import pytest
import torch

from gatbench import Graph, accelerate, compute_attention
from gatbench.errors import InputError
from gatbench.interop import StockLayerWarning, prepared_graphs
from gatbench.ops.attention import op
from gatbench.variants import reference
from tests.support.stock_layers import (
    HEADS,
    NO_FALLBACK,
    WIDTH,
    assert_close,
    assert_matches_stock,
    make_features,
    make_ring_edges,
    make_runner,
    make_stock_layer,
    pyg,
    randomize_parameters,
)

pytestmark = NO_FALLBACK


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


@pytest.fixture
def preparations(monkeypatch):
    """A list with an element for each graph that is prepared."""
    calls = []
    monkeypatch.setattr(prepared_graphs, "Graph", lambda *arguments: calls.append(1) or Graph(*arguments))
    return calls


def make_inputs(node_count, random_edge_count):
    """Return features, edges with a self-loop and a duplicate, and edge features."""
    edges = make_ring_edges(node_count, random_edge_count)
    edges[:, -1], edges[:, -2] = 3, edges[:, 0]
    return make_features(node_count), edges, make_features(edges.shape[1], 2)


def test_compiled_model_prepares_each_graph_once_and_does_not_recompile(preparations):
    model = randomize_parameters(pyg.GAT(4, HEADS * WIDTH, 2, heads=HEADS))
    compiled = torch.compile(accelerate(copy.deepcopy(model)), fullgraph=True, dynamic=True, backend="aot_eager")
    for index, sizes in enumerate([(7, 9), (11, 20)]):
        x, edges, _ = make_inputs(*sizes)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for is_modified in (False, False, True):
                edges.numpy()[0, 0] += is_modified
                assert_matches_stock(model, make_runner("pyg", edges, x), [x], compiled)
                assert len(preparations) == 2 * index + 1 + is_modified
    with pytest.raises(InputError, match="out of range"):
        compiled(x, edges + 1)


def test_compiled_layer_with_edge_features_returns_stock_weights():
    stock, (x, edges, edge_attr) = make_stock_layer("pyg-gat", edge_dim=2), make_inputs(7, 9)
    compiled = torch.compile(accelerate(copy.deepcopy(stock)), fullgraph=True, backend="eager")
    assert_matches_stock(stock, lambda conv: conv(x, edges, edge_attr, None, True), [x, edge_attr], compiled)


def test_exported_layer_with_dropout_computes_output_from_returned_weights():
    conv, (x, edges, _) = accelerate(make_stock_layer("pyg-gat", dropout=0.5, bias=False)), make_inputs(7, 9)
    flag = {"return_attention_weights": True}
    output, ((src, dst), weights) = torch.export.export(conv, (x, edges), flag, strict=False).module()(x, edges, **flag)
    values = conv.lin(x).view(7, HEADS, WIDTH)
    assert (weights == 0).any()
    assert_close(output, torch.zeros_like(values).index_add(0, dst, weights[..., None] * values[src]).flatten(1))


@pytest.mark.parametrize(
    "name, options",
    [("pyg-gat", {}), ("pyg-gatv2", {"fill_value": "max", "concat": False}), ("pyg-transformer", {"beta": True})],
)
def test_exported_layer_runs_operator_on_new_sizes_and_trains(name, options):
    stock = make_stock_layer(name, edge_dim=2, **options)
    nodes, edges = torch.export.Dim("nodes"), torch.export.Dim("edges")
    shapes = ({0: nodes}, {1: edges}, {0: edges})
    program = torch.export.export(
        accelerate(copy.deepcopy(stock)), make_inputs(7, 9), dynamic_shapes=shapes, strict=False
    )
    assert "gatbench.attend_edges" in str(program.graph)
    inputs, module = make_inputs(12, 30), program.module()
    for model in (stock, module):
        model(*inputs).sin().sum().backward()
    assert_close(module(*inputs), stock(*inputs))
    assert_close(*({key: value.grad for key, value in model.named_parameters()} for model in (module, stock)))


def test_exported_program_can_be_saved_and_loaded():
    stock, (x, edges, _) = make_stock_layer("pyg-gat"), make_inputs(7, 9)
    torch.export.save(torch.export.export(accelerate(copy.deepcopy(stock)), (x, edges)), file := io.BytesIO())
    edges = edges.flip(0)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x, edges), stock(x, edges))


@pytest.mark.parametrize("name, variant", [("dgl-gat", "fused"), ("pyg-gat", "dense")])
def test_untraceable_layer_runs_eagerly_in_compiled_model(name, variant, preparations):
    stock, run = make_stock_layer(name), make_runner(name, make_ring_edges(7, 0), make_features(7))
    compiled = torch.compile(accelerate(copy.deepcopy(stock), variant), backend="eager")
    for _ in range(2):
        assert_matches_stock(stock, run, accelerated=compiled)
    assert len(preparations) == 1


def attend_on_cached_graph(graph, *arguments):
    """A plug-in that derives a format from the graph."""
    return reference.attend(graph.cached(copy.copy), *arguments)


@pytest.mark.parametrize("variant, fullgraph", [("fused", True), (attend_on_cached_graph, False)])
def test_compiled_compute_attention_prepares_graph_once_and_rejects_invalid_ids(variant, fullgraph, preparations):
    edges, terms, values = (
        make_ring_edges(),
        make_features(7, HEADS),
        make_features(7 * HEADS, WIDTH).view(7, HEADS, WIDTH),
    )

    def attend(edges):
        return compute_attention(edges, terms, terms, values, variant=variant)

    compiled = torch.compile(attend, fullgraph=fullgraph, backend="eager")
    assert_close([compiled(edges), compiled(edges)], [attend(edges)] * 2)
    assert len(preparations) == 1
    with pytest.raises(InputError, match="out of range"):
        compiled(edges + 1)


def test_compiled_layer_that_falls_back_warns_and_stays_one_graph():
    stock, (x, edges, _) = make_stock_layer("pyg-transformer"), make_inputs(7, 9)
    compiled = torch.compile(accelerate(copy.deepcopy(stock)), fullgraph=True, backend="eager")
    broadcast_values = torch.randn(WIDTH, dtype=torch.float64)
    with pytest.warns(StockLayerWarning, match="without edge_dim"):
        assert_close(compiled(x, edges, broadcast_values), stock(x, edges, broadcast_values))


def make_operator_calls():
    """Return the arguments of every registered operator, by name."""
    (src, dst), edge_count = (edges := make_ring_edges()).unbind(), 16
    vectors = [make_features(7, HEADS * WIDTH).view(7, HEADS, WIDTH).detach() for _ in range(3)]
    edge_weight, out_bias = torch.rand(edge_count, HEADS).double(), torch.randn(HEADS, WIDTH).double()
    # The dot score with edge weights and dropout.
    fields = (*vectors, *[None] * 4, edge_weight, None, None, None, torch.tensor([5]), 0.0, 1.0, 0.3, 0.5, False)
    by_dst = op.build_segments(dst, src, 7, True)
    out, stats = torch.ops.gatbench.attend(by_dst, None, *fields)
    differentiable = [
        value.clone().requires_grad_() if torch.is_tensor(value) and value.is_floating_point() else value
        for value in (out_bias, *fields)
    ]
    graph_arguments = edges, src.clone(), dst.clone(), "keep", 1
    return {
        "segments": (dst, src, 7, True),
        "transpose_segments": (by_dst, 7),
        "attend": (by_dst, *differentiable),
        "attend_backward": (by_dst, op.transpose_segments(by_dst, 7), out, stats, *fields),
        "attend_edges": (*graph_arguments, *differentiable),
        "attend_edges_backward": (*graph_arguments, out, stats, *fields),
    }


def test_every_registered_operator_passes_opcheck():
    calls = make_operator_calls()
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("gatbench::")}
    assert registered == {f"gatbench::{name}" for name in calls}
    for name, arguments in calls.items():
        results = torch.library.opcheck(getattr(torch.ops.gatbench, name).default, arguments)
        assert len(results) >= 4 and set(results.values()) == {"SUCCESS"}


def test_attend_operator_gradients_match_finite_differences():
    by_dst, *arguments = make_operator_calls()["attend"]
    assert torch.autograd.gradcheck(
        lambda *rest: torch.ops.gatbench.attend(by_dst, *rest)[0], arguments, fast_mode=True
    )
