"""The reference equals its formula written as loops over Python floats, and its gradients equal finite differences."""

import math
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gatbench.scores import SCORES
from gatbench.variants import reference
from gatbench.verify import graphs
from gatbench.verify.cases import Case
from gatbench.verify.inputs import get_attend_arguments, get_edge_inputs, list_differentiable_inputs, make_inputs


def compute_dot_product(first, second):
    return sum(a * b for a, b in zip(first, second, strict=True))


def apply_leaky_relu(value, slope):
    return value if value > 0 else slope * value


def add_edge_input(inputs, name, edge, head, node_value):
    """Add the edge input `name`, a tensor or a projection, to the float or list `node_value`."""
    if name in inputs:
        addend = inputs[name][edge][head]
    elif f"{name}.weight" in inputs:
        addend = [compute_dot_product(row, inputs[f"{name}.features"][edge]) for row in inputs[f"{name}.weight"][head]]
    else:
        return node_value
    return (
        node_value + addend if isinstance(addend, float) else [a + b for a, b in zip(node_value, addend, strict=True)]
    )


def compute_logit(case, inputs, head, key, query):
    slope = case.negative_slope
    match case.score:
        case "const":
            return 0.0
        case "gat":
            return apply_leaky_relu(key + query, slope)
        case "dot":
            return compute_dot_product(key, query) * (1 / math.sqrt(len(key)) if case.scale is None else case.scale)
    hidden = [apply_leaky_relu(a + b, slope if case.score == "gatv2" else 0) for a, b in zip(key, query, strict=True)]
    logit = compute_dot_product(inputs["score.weight"][head], hidden)
    return logit if case.score == "gatv2" else apply_leaky_relu(logit + inputs["score.bias"][head], slope)


def attend_with_loops(case, tensors):
    inputs = {name: tensor.tolist() for name, tensor in tensors.items()}
    src, dst = case.graph.src.tolist(), case.graph.dst.tolist()
    mask = inputs.get("edge_mask", [True] * len(src))
    out = torch.zeros(case.graph.num_dst, case.heads, case.width, dtype=torch.float64)
    for node, head in product(range(case.graph.num_dst), range(case.heads)):
        exponentials = {}
        for edge in (edge for edge in range(len(src)) if dst[edge] == node and mask[edge]):
            key = add_edge_input(inputs, "edge_terms", edge, head, inputs["src_terms"][src[edge]][head])
            exponentials[edge] = math.exp(compute_logit(case, inputs, head, key, inputs["dst_terms"][node][head]))
        for edge, exponential in exponentials.items():
            weight = exponential / sum(exponentials.values())
            weight *= inputs["edge_weight"][edge][head] if case.edge_weight else 1
            message = add_edge_input(inputs, "edge_values", edge, head, inputs["values"][src[edge]][head])
            out[node, head] += torch.tensor([weight * value for value in message], dtype=torch.float64)
    return out


def attend_with_reference(case, inputs):
    keywords = get_edge_inputs(case, inputs).to_keywords()
    return reference.attend(case.graph, *get_attend_arguments(case, inputs), 0.0, **keywords)


def make_case(score, form, **options):
    edge_terms = form if SCORES[score].has_vector_terms else "tensor"
    defaults = {"edge_terms": edge_terms, "edge_values": form, "edge_weight": True, "edge_mask": "rows"}
    return Case(graphs.make_irregular_graph(), score, torch.float64, shape=(2, 3), **defaults | options)


@pytest.mark.parametrize("score", SCORES)
@given(data=st.data())
def test_output_equals_loops(score, data):
    optional = {"edge_terms": "none", "edge_values": "none", "edge_weight": False, "edge_mask": "none", "scale": -0.7}
    options = {name: optional[name] for name in data.draw(st.sets(st.sampled_from(list(optional))))}
    case = make_case(score, data.draw(st.sampled_from(["tensor", "projection"])), **options)
    inputs = make_inputs(case, seed=data.draw(st.integers(0, 1000)))
    torch.testing.assert_close(attend_with_reference(case, inputs), attend_with_loops(case, inputs), rtol=0, atol=1e-12)


@pytest.mark.parametrize("form", ["tensor", "projection"])
@pytest.mark.parametrize("score", SCORES)
def test_gradients_equal_finite_differences(score, form):
    case = make_case(score, form)
    inputs = make_inputs(case)
    names = list_differentiable_inputs(case, inputs)

    def attend(*tensors):
        return attend_with_reference(case, inputs | dict(zip(names, tensors, strict=True)))

    assert torch.autograd.gradcheck(attend, [inputs[name].requires_grad_() for name in names], fast_mode=True)


@pytest.mark.parametrize("chunk_elements", [1, 30])
@pytest.mark.parametrize(
    "case",
    [
        make_case("gat", "tensor"),
        make_case("mlp", "projection", shared_edges="features"),
        make_case("dot", "projection", shared_edges="object"),
        make_case("gatv2", "tensor", shared_edges="object", edge_layout="expanded over heads"),
    ],
    ids=lambda case: case.score,
)
def test_chunked_path_equals_unchunked_path(case, chunk_elements, monkeypatch):
    inputs = make_inputs(case)
    leaves = [inputs[name].requires_grad_() for name in list_differentiable_inputs(case, inputs)]

    def compute_results():
        out = attend_with_reference(case, inputs)
        return out, *torch.autograd.grad(out, leaves, inputs["grad_output"])

    expected = compute_results()
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", chunk_elements)
    torch.testing.assert_close(compute_results(), expected, rtol=0, atol=1e-12)
