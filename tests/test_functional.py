"""`compute_attention` matches a loop over the edges for every form of its arguments, and names an invalid one."""

import runpy
from pathlib import Path

import pytest
import torch
from torch_geometric import EdgeIndex

from gatbench import Graph, compute_attention, import_dgl
from gatbench.edge_inputs import EdgeProjection
from gatbench.errors import InputError
from gatbench.scores import Score
from gatbench.variants import reference
from gatbench.variants.registry import VARIANTS
from tests.support.attention_loop import attend_in_loop, compute_gradients, sample_normal
from tests.support.stock_layers import HEADS, WIDTH, assert_close, randomize_parameters

dgl = import_dgl()
# Destination 2 has no edge, and the only edge of destination 3 is masked.
EDGE_INDEX = torch.tensor([[4, 0, 1, 2, 3, 0, 1], [1, 0, 3, 1, 0, 1, 0]])
EDGE_MASK = torch.tensor([True, True, False, True, False, True, True])
NUM_SRC, NUM_DST, NUM_EDGES = 5, 4, 7
GRAPH_FORMS = {
    "graph": lambda: Graph(*EDGE_INDEX, NUM_SRC, NUM_DST),
    "edge_index": lambda: EDGE_INDEX.clone(),
    "int32": lambda: EDGE_INDEX.int(),
    "pyg_edge_index": lambda: EdgeIndex(EDGE_INDEX),
    "block": lambda: dgl.create_block(tuple(EDGE_INDEX), NUM_SRC, NUM_DST),
    "csc_block": lambda: GRAPH_FORMS["block"]().formats("csc"),
    "bipartite": lambda: dgl.heterograph({("u", "to", "v"): tuple(EDGE_INDEX)}, {"u": NUM_SRC, "v": NUM_DST}),
}


def make_arguments(*term_shape):
    """Return every tensor argument, with terms [rows, *term_shape]."""
    return {
        "src_terms": sample_normal(NUM_SRC, *term_shape),
        "dst_terms": sample_normal(NUM_DST, *term_shape),
        "values": sample_normal(NUM_SRC, HEADS, WIDTH),
        "edge_terms": sample_normal(NUM_EDGES, *term_shape),
        "edge_values": sample_normal(NUM_EDGES, HEADS, WIDTH),
        "edge_weight": sample_normal(NUM_EDGES, HEADS),
        "edge_mask": EDGE_MASK,
    }


def assert_same_function(actual, expected, inputs):
    assert_close(actual, expected)
    assert_close(compute_gradients(actual, inputs), compute_gradients(expected, inputs))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", ["gat", "dot"])
def test_compute_attention_matches_loop(kind, variant):
    arguments = make_arguments(HEADS) if kind == "gat" else make_arguments(HEADS, WIDTH)
    actual = compute_attention(EDGE_INDEX, **arguments, score=kind, variant=variant)
    assert_same_function(actual, attend_in_loop(*EDGE_INDEX, **arguments, score=Score(kind)), arguments)
    assert not actual[2:].any()


@pytest.mark.parametrize("form", GRAPH_FORMS)
def test_compute_attention_converts_each_graph_form_once(form):
    graph, arguments, converted_graphs = GRAPH_FORMS[form](), make_arguments(HEADS), []

    def attend(converted_graph, *operands):
        converted_graphs.append(converted_graph)
        return reference.attend(converted_graph, *operands)

    expected = attend_in_loop(*EDGE_INDEX, **arguments, score=Score("gat"))
    assert_close(compute_attention(graph, **arguments), expected)
    for _ in range(2):
        view = graph.local_var() if isinstance(graph, dgl.DGLGraph) else graph
        compute_attention(view, *list(arguments.values())[:3], variant=attend)
    assert converted_graphs[0] is converted_graphs[1]


def test_compute_attention_uses_edges_modified_in_place():
    edge_index, arguments = EDGE_INDEX.clone(), make_arguments(HEADS)
    compute_attention(edge_index, **arguments)
    edge_index.numpy()[1, 0] = 2
    assert_close(
        compute_attention(edge_index, **arguments), attend_in_loop(*edge_index, **arguments, score=Score("gat"))
    )


@pytest.mark.parametrize("variant", ["edge_softmax", "fused"])
@pytest.mark.parametrize("weight_shape", [(), (1,), (1, 1), (HEADS, 1)], ids=str)
def test_compute_attention_accepts_trailing_axes_and_shared_edge_weight(weight_shape, variant):
    arguments = make_arguments(HEADS, 1) | {"edge_weight": sample_normal(NUM_EDGES, *weight_shape)}
    plain = arguments | {name: arguments[name][..., 0] for name in ("src_terms", "dst_terms", "edge_terms")}
    plain["edge_weight"] = arguments["edge_weight"].view(NUM_EDGES, -1)
    expected = attend_in_loop(*EDGE_INDEX, **plain, score=Score("gat"))
    assert_same_function(compute_attention(EDGE_INDEX, **arguments, variant=variant), expected, arguments)


@pytest.mark.parametrize("kind", ["gatv2", "dot"])
def test_compute_attention_keeps_vector_terms_of_size_one_and_score_parameters(kind):
    arguments, weight = make_arguments(HEADS, 1), sample_normal(1, HEADS, 1)
    score = Score("gatv2", 0.5, weight) if kind == "gatv2" else Score("dot", scale=0.3)
    plain_score = Score("gatv2", 0.5, weight[0]) if kind == "gatv2" else score
    actual = compute_attention(EDGE_INDEX, **arguments, score=score, variant="edge_softmax")
    assert_same_function(actual, attend_in_loop(*EDGE_INDEX, **arguments, score=plain_score), [arguments, weight])


def test_compute_attention_returns_the_weights_that_it_used():
    arguments = make_arguments(HEADS)
    output, weights = compute_attention(EDGE_INDEX, **arguments, dropout=0.3, return_attention=True)
    messages = weights[..., None] * (arguments["values"][EDGE_INDEX[0]] + arguments["edge_values"])
    assert_close(output, torch.zeros_like(output).index_add(0, EDGE_INDEX[1], messages))
    assert not weights[~EDGE_MASK].any() and weights[EDGE_MASK].any() and not weights[EDGE_MASK].all()


@pytest.mark.parametrize("variant", VARIANTS)
def test_compute_attention_without_edges_returns_zeros(variant):
    arguments = {name: value[:0] if "edge" in name else value for name, value in make_arguments(HEADS).items()}
    output = compute_attention(EDGE_INDEX[:, :0], **arguments, variant=variant)
    assert_same_function(output, torch.zeros(NUM_DST, HEADS, WIDTH, dtype=torch.float64), arguments)


def test_compute_attention_under_torch_func_matches_autograd():
    arguments = make_arguments(HEADS)

    def compute_loss(values):
        return compute_attention(EDGE_INDEX, **arguments | {"values": values}).square().sum()

    values = arguments["values"]
    assert_close(torch.func.grad(compute_loss)(values), torch.autograd.grad(compute_loss(values), values)[0])


def test_compute_attention_compiles_as_one_graph_for_new_edges():
    compiled, arguments = torch.compile(compute_attention, fullgraph=True, backend="aot_eager"), make_arguments(HEADS)
    for edge_index in EDGE_INDEX, EDGE_INDEX.flip(1):
        expected = attend_in_loop(*edge_index, **arguments, score=Score("gat"))
        assert_same_function(compiled(edge_index, **arguments), expected, arguments)


CORRUPTIONS = {
    "row_count": lambda tensor: tensor[:-1],
    "shape": lambda tensor: torch.stack([tensor] * 3, -1),
    "integers": lambda tensor: tensor.long(),
    "precision": lambda tensor: tensor.float(),
    "device": lambda tensor: tensor.to("meta"),
    "type": lambda tensor: tensor.tolist(),
    "layout": lambda tensor: tensor.to_sparse(),
}


@pytest.mark.parametrize("variant", [*VARIANTS, "reference"])
@pytest.mark.parametrize("form", ["edge_index", "block"])
def test_compute_attention_invalid_tensor_raises_with_its_name(form, variant):
    graph, arguments = GRAPH_FORMS[form](), make_arguments(HEADS)
    for name, tensor in arguments.items():
        for corrupt in CORRUPTIONS.values():
            with pytest.raises(InputError, match=name):
                compute_attention(graph, **arguments | {name: corrupt(tensor)}, variant=variant)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"graph": EDGE_INDEX.T}, r"graph must be a dense edge_index \[2, edges\] .* got \[7, 2\]"),
        ({"graph": EDGE_INDEX.float()}, "graph must be .* of int64 or int32, got .*float32"),
        ({"graph": -EDGE_INDEX}, "graph is invalid for 5 rows of values .* node id -4"),
        ({"graph": EDGE_INDEX.tolist()}, "graph must be a Graph, .* got list"),
        ({"graph": dgl.heterograph({("u", name, "u"): ([0], [0]) for name in "ab"})}, "graph must have 1 edge type"),
        ({"score": "cosine"}, "Unknown score 'cosine'"),
        ({"score": "gatv2"}, r"Pass gatbench.scores.Score\('gatv2', weight=...\)"),
        ({"score": torch.relu}, "score must be a name or a Score"),
        ({"score": "dot"}, r"src_terms must be \[nodes, heads, term_size\] for the dot score"),
        ({"edge_values": EdgeProjection(torch.ones(6, 2).double(), torch.ones(2, 3, 2).double())}, "values.features"),
        ({"edge_weight": EdgeProjection(torch.ones(7, 2), torch.ones(2, 1, 2))}, "edge_weight must be"),
        ({"dropout": 1.5}, "dropout must be in"),
        ({"variant": "fast"}, "Unknown variant 'fast'"),
        ({"variant": None}, "variant must be a name"),
    ],
)
def test_compute_attention_invalid_argument_raises_input_error(changes, message):
    with pytest.raises(InputError, match=message):
        compute_attention(**{"graph": EDGE_INDEX} | make_arguments(HEADS) | changes)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("is_block", [True, False])
def test_ogb_example_converted_layer_matches_dgl_layer(is_block, is_training):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "ogb_gat_layer.py"))
    edges = torch.randint(12, (30,)), torch.randint(9, (30,))
    graph = dgl.create_block(edges, 12, 10) if is_block else dgl.graph(edges, num_nodes=12)
    inputs, results = (sample_normal(12, 4), sample_normal(30, 2)), []
    for name in ("DglLayer", "ConvertedLayer"):
        torch.manual_seed(1)
        layer = randomize_parameters(example[name](4, 2, WIDTH, HEADS, edge_dropout=0.5, negative_slope=0.3))
        output = layer.train(is_training)(graph, *inputs)
        results.append([output, *compute_gradients(output, [*inputs, *layer.parameters()])])
    assert_close(*results)
    assert torch.allclose(output, layer.eval()(graph, *inputs)) != is_training
