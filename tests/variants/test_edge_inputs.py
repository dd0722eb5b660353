"""The variants compute the formula of `gatbench.edge_inputs`, as a loop over the destinations does."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gatbench import Graph, Unsupported
from gatbench.edge_inputs import EdgeInputs, EdgeProjection
from gatbench.scores import SCORES, Score
from gatbench.variants.kernel import Kernel
from tests.support.attention_loop import attend_in_loop, compute_gradients, sample_normal

VARIANTS = ("dense", "udf", "edge_softmax")
HEADS, WIDTH = 2, 3


def make_operands(graph, kind):
    """Return random `(src_terms, dst_terms, values, score)`."""
    properties = SCORES[kind]
    shape = properties.get_term_shape(HEADS, WIDTH)
    weight = sample_normal(*shape) if properties.has_weight else None
    score = Score(kind, weight=weight, bias=sample_normal(HEADS) if properties.has_bias else None)
    terms = sample_normal(graph.num_src, *shape), sample_normal(graph.num_dst, *shape)
    return *terms, sample_normal(graph.num_src, HEADS, WIDTH), score


def make_edge_input(form, edge_count, shape):
    """Return None, a tensor [edge_count, *shape], or for an int `form` a projection of that many features."""
    if isinstance(form, int) and len(shape) == 2:
        return EdgeProjection(sample_normal(edge_count, form), sample_normal(*shape, form))
    return None if form is None else sample_normal(edge_count, *shape)


@st.composite
def draw_graph(draw, has_duplicates):
    """Draw a bipartite graph, or a batch with its edges in random order."""
    if draw(st.booleans()):
        num_src, num_dst, sizes = 4, 5, None
        pairs = [(u, v) for u in range(4) for v in range(5)]
    else:
        num_src, num_dst, sizes = 7, 7, (2, 2, 3)
        pairs = [(u, v) for nodes in (range(2), range(2, 4), range(4, 7)) for u in nodes for v in nodes]
    edges = draw(st.permutations(pairs * (1 + has_duplicates)))[: draw(st.sampled_from([14, 6, 0]))]
    return Graph([u for u, _ in edges], [v for _, v in edges], num_src, num_dst, sizes)


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("variant", VARIANTS)
@settings(max_examples=15)
@given(data=st.data())
def test_variant_with_edge_inputs_matches_loop(variant, kind, data):
    graph = data.draw(draw_graph(has_duplicates=variant != "dense"))
    src_terms, dst_terms, values, score = operands = make_operands(graph, kind)
    forms = st.sampled_from([2, "tensor", 7, None])
    edges = EdgeInputs(
        make_edge_input(data.draw(forms), graph.num_edges, src_terms.shape[1:]),
        make_edge_input(data.draw(forms), graph.num_edges, (HEADS, WIDTH)),
        make_edge_input(data.draw(forms), graph.num_edges, (HEADS,)),
        None if data.draw(st.booleans()) else torch.rand(graph.num_edges) < 0.6,
    )
    actual = Kernel.from_variant(variant)(graph, *operands, 0.0, edges)
    expected = attend_in_loop(*graph.edges(), *operands, **edges.materialize_projections().to_keywords())
    inputs = src_terms, dst_terms, values, score.weight, score.bias, edges
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(compute_gradients(actual, inputs), compute_gradients(expected, inputs))


def test_dense_with_duplicate_edges_applies_edge_mask():
    graph, mask = Graph([0, 0, 0, 1, 1], [1, 1, 1, 1, 0], 2), torch.tensor([True, False, True, True, False])
    operands = make_operands(graph, "dot")
    actual = Kernel.from_variant("dense")(graph, *operands, 0.0, EdgeInputs(edge_mask=mask))
    torch.testing.assert_close(actual, attend_in_loop(*graph.edges(), *operands, edge_mask=mask))


@pytest.mark.parametrize("name", ["edge_terms", "edge_values", "edge_weight"])
def test_dense_with_duplicate_edges_rejects_other_edge_inputs(name):
    graph = Graph([0, 0], [1, 1], 2)
    edges = EdgeInputs(**{name: sample_normal(2, HEADS, WIDTH) if name == "edge_values" else sample_normal(2, HEADS)})
    with pytest.raises(Unsupported, match=f"cannot apply {name} to duplicate edges"):
        Kernel.from_variant("dense")(graph, *make_operands(graph, "gat"), 0.0, edges)
