"""`fused.attend` with edge inputs and the dot score, against the reference in float64."""

from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from gatbench import Graph
from gatbench.edge_inputs import EdgeInputs, EdgeProjection
from gatbench.ops.attention import op
from gatbench.ops.attention.cpu import launch, segments
from gatbench.scores import SCORES, Score
from gatbench.variants import fused, reference

pytestmark = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
SEED = 1


class Case(NamedTuple):
    """The options of one call. `terms` is None, "tensor" or "projection", and `values` may also be "shared"."""

    kind: str
    heads: int
    term_size: int
    width: int
    terms: str | None = None
    values: str | None = None
    has_weight: bool = False
    keep_probability: float | None = None  # of the mask
    dropout: float = 0.0
    feature_count: int = 3
    needs_feature_gradients: bool = True
    layout: str = "contiguous"  # of the edge tensors


LAYOUTS = {
    "contiguous": lambda tensor: tensor,
    "strided rows": lambda tensor: torch.stack([tensor, tensor], 1)[:, 1],
    "strided columns": lambda tensor: torch.stack([tensor, tensor], -1)[..., 1],
    "expanded rows": lambda tensor: tensor[:1].expand_as(tensor),
    "expanded columns": lambda tensor: tensor[:, :1].expand_as(tensor) if tensor.ndim > 1 else tensor,
}
# Each has several head groups in float32.
DOT_CASE = Case("dot", 4, 40, 40, "projection", "shared", True, 0.7, 0.25, 5)
GAT_CASE = Case("gat", 2, 1, 72, "tensor", "tensor", keep_probability=0.7)
CASES = st.builds(
    Case,
    kind=st.sampled_from(list(SCORES)),
    heads=st.integers(1, 3),
    term_size=st.sampled_from([2, 5, 16]),
    width=st.sampled_from([1, 5, 16]),
    terms=st.sampled_from(["projection", "tensor", None]),
    values=st.sampled_from(["projection", "tensor", "shared", None]),
    has_weight=st.booleans(),
    keep_probability=st.sampled_from([None, 0.0, 0.3, 0.8]),
    dropout=st.sampled_from([0.0, 0.4]),
    feature_count=st.sampled_from([1, 3, 16, 17]),
    needs_feature_gradients=st.booleans(),
    layout=st.sampled_from(list(LAYOUTS)),
)


def make_graph(device, src_count, dst_count, edge_count):
    """Return a graph in random edge order, with a hub in each direction."""
    src, dst = torch.randint(src_count, (edge_count,)), torch.randint(dst_count, (edge_count,))
    src[::3], dst[1::3] = 0, 0
    return Graph(src, dst, src_count, dst_count).to(device)


def make_inputs(graph, case, dtype, rounding_dtype):
    """Return the arguments of `attend` after the graph, the edge inputs, and the tensors that get a gradient."""
    generator, leaves, edge_count = torch.Generator().manual_seed(0), [], graph.num_edges

    def draw_tensor(*shape, requires_grad=True):
        tensor = (torch.randn(shape, generator=generator) / 2).to(rounding_dtype).to(graph.device, dtype)
        leaves.extend([tensor.requires_grad_()] if requires_grad else [])
        return tensor

    def draw_edge_input(form, *shape):
        if form == "projection" and len(shape) == 2:
            features = draw_tensor(edge_count, case.feature_count, requires_grad=case.needs_feature_gradients)
            return EdgeProjection(features, draw_tensor(*shape, case.feature_count))
        return draw_tensor(edge_count, *shape) if form else None

    properties, value_shape = SCORES[case.kind], (case.heads, case.width)
    is_shared = case.values == "shared" and properties.has_vector_terms
    term_shape = (case.heads, case.width if is_shared else case.term_size)[: 1 + properties.has_vector_terms]
    terms = draw_tensor(graph.num_src, *term_shape), draw_tensor(graph.num_dst, *term_shape)
    weight = draw_tensor(*term_shape) if properties.has_weight else None
    score = Score(case.kind, 0.2, weight, draw_tensor(case.heads) if properties.has_bias else None)
    edge_terms, keep_probability = draw_edge_input(case.terms, *term_shape), case.keep_probability
    edges = EdgeInputs(
        edge_terms,
        edge_terms if is_shared else draw_edge_input(case.values, *value_shape),
        draw_tensor(edge_count, case.heads) if case.has_weight else None,
        None if keep_probability is None else torch.rand(edge_count, generator=generator) < keep_probability,
    )
    edges = edges.map_edges(lambda tensor: LAYOUTS[case.layout](tensor.to(graph.device)))
    return (*terms, draw_tensor(graph.num_src, *value_shape), score), edges, leaves


def differentiate_output(out, leaves):
    """Return `out`, and the gradients of a fixed linear function of it."""
    grad_out = torch.randint(-4, 5, out.shape, generator=torch.Generator().manual_seed(0)).to(out) / 4
    return [out, *torch.autograd.grad(out, leaves, grad_out, materialize_grads=True)]


def compute_fused_results(graph, case, dtype):
    arguments, edges, leaves = make_inputs(graph, case, dtype, dtype)
    torch.manual_seed(SEED)
    return differentiate_output(fused.attend(graph, *arguments, case.dropout, **edges.to_keywords()), leaves)


def compute_reference_results(graph, case, rounding_dtype):
    """The dropout mask comes from the kernel without edge inputs, and becomes a factor of `edge_weight`."""
    arguments, edges, leaves = make_inputs(graph, case, torch.float64, rounding_dtype)
    if case.dropout and graph.num_edges:
        torch.manual_seed(SEED)
        seed = torch.randint(2**62, (1,), device=graph.device)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(launch, "MIN_SPECIALISED_WORK", 2**40)
            factors = op.compute_dropout_mask(seed, case.dropout, graph.num_edges, arguments[2])
        edges = edges._replace(edge_weight=factors if edges.edge_weight is None else factors * edges.edge_weight)
    return differentiate_output(reference.attend(graph, *arguments, 0.0, **edges.to_keywords()), leaves)


@settings(max_examples=80)
@given(CASES, st.integers(1, 9), st.integers(1, 9), st.sampled_from([40, 7, 1, 0]), st.sampled_from([3, 2048]))
def test_generic_kernels_match_reference(device, case, src_count, dst_count, edge_count, split_length):
    torch.manual_seed(edge_count)
    graph = make_graph(device, src_count, dst_count, edge_count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "SPLIT_LENGTH", split_length)
        actual = compute_fused_results(graph, case, torch.float64)
    torch.testing.assert_close(actual, compute_reference_results(graph, case, torch.float64), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", [DOT_CASE, GAT_CASE], ids=lambda case: case.kind)
def test_specialised_kernels_match_reference(device, case, dtype):
    graph = make_graph(device, 300, 200, 7000)
    results = compute_fused_results(graph, case, dtype), compute_reference_results(graph, case, dtype)
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == dtype
        tolerance = max(1e-5, 2 * torch.finfo(dtype).eps) * float(expected.detach().abs().max())
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("case", [DOT_CASE, GAT_CASE], ids=lambda case: case.kind)
def test_results_are_bit_identical_across_thread_counts(device, case):
    graph, thread_count, runs = make_graph(device, 300, 200, 7000), torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            runs.append(compute_fused_results(graph, case, torch.float32))
    finally:
        torch.set_num_threads(thread_count)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["gat", "gatv2", "dot"])
def test_fully_masked_rows_have_zero_output_and_gradients(device, kind, monkeypatch):
    monkeypatch.setattr(segments, "SPLIT_LENGTH", 3)
    case = Case(kind, 2, 5, 5, "tensor", "projection", True, keep_probability=0.0)
    assert not any(result.any() for result in compute_fused_results(make_graph(device, 5, 4, 30), case, torch.float64))


def test_projections_allocate_no_message_tensor(device):
    graph, sizes = make_graph(device, 30, 20, 1000), []

    class SizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with SizeRecorder():
        compute_fused_results(graph, DOT_CASE, torch.float32)
    assert 0 < max(sizes) < graph.num_edges * DOT_CASE.heads * DOT_CASE.width / 4
