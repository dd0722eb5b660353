"""The conformance suite accepts correct kernels with edge inputs and `dot`, and diagnoses injected faults."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gatbench import Unsupported
from gatbench.edge_inputs import EdgeInputs, EdgeProjection
from gatbench.runtime.devices import DTYPES
from gatbench.scores import SCORES
from gatbench.variants import reference
from gatbench.verify import graphs, shrink, suite, verify
from gatbench.verify.case_generation import generate_cases
from gatbench.verify.cases import Case
from gatbench.verify.checks import Candidate
from tests.support.fault_injection.edge_faults import EDGE_FAULTS, CorrectEdgeKernel
from tests.support.fault_injection.kernel import CorrectKernel


def restrict_cases(monkeypatch, max_edges):
    """Run only the cases with an edge input or an option of `dot`, on graphs of at most `max_edges` edges."""

    def generate_selected_cases(*arguments):
        cases = (case for case in generate_cases(*arguments) if case.edge_keywords or case.scale or case.term_size)
        return (case for case in cases if case.graph.num_edges <= max_edges)

    monkeypatch.setattr(suite, "generate_cases", generate_selected_cases)


@pytest.fixture
def only_edge_cases(monkeypatch):
    restrict_cases(monkeypatch, max_edges=math.inf)


@pytest.fixture
def only_small_edge_cases(monkeypatch):
    restrict_cases(monkeypatch, max_edges=1000)
    monkeypatch.setattr(shrink, "TIMEOUT_SECONDS", math.inf)


def find_first_fault(name):
    kernel_class, _, score, quick = EDGE_FAULTS[name]
    (fault,) = verify(kernel_class(), score, dtypes="float32", quick=quick, max_faults=1).faults
    return fault


@pytest.mark.parametrize("score", SCORES)
def test_correct_kernel_passes_every_edge_case(score, only_edge_cases):
    verdict = verify(CorrectEdgeKernel(), score, quick=True)
    assert verdict and not verdict.skipped


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 200), st.sampled_from(list(SCORES)), st.data())
def test_correct_kernel_passes_random_cases(num_src, num_dst, num_edges, score, data):
    def draw_choice(*choices):
        return data.draw(st.sampled_from(choices))

    graph, dropout = graphs.make_random_graph(num_src, num_dst, num_edges), draw_choice(0.0, 0.0, 0.4)
    case = Case(
        graphs.remove_duplicate_edges(graph) if dropout else graph,
        score,
        draw_choice(*DTYPES.values()),
        shape=data.draw(st.tuples(st.integers(1, 4), st.integers(2, 20))),
        terms="normal" if dropout else draw_choice("normal", "large spread", "large offset", "equal"),
        dropout=dropout,
        edge_terms=draw_choice("tensor", "none", "projection" if SCORES[score].has_vector_terms else "tensor"),
        edge_values=draw_choice("tensor", "none", "projection"),
        edge_weight=draw_choice(True, False),
        edge_mask=draw_choice("rows", "edges", "none"),
        edge_features=data.draw(st.integers(1, 20)),
    )
    assert Candidate(CorrectEdgeKernel(), "cpu").check(case) is None


@pytest.mark.parametrize("name", EDGE_FAULTS)
def test_injected_edge_fault_is_diagnosed(name, monkeypatch):
    restrict_cases(monkeypatch, max_edges=math.inf if EDGE_FAULTS[name].cause == "high in-degree" else 1000)
    monkeypatch.setattr(shrink, "TIMEOUT_SECONDS", 0)
    assert EDGE_FAULTS[name].cause in find_first_fault(name).cause


@pytest.mark.parametrize(
    ("name", "max_edges"),
    [
        ("read_in_sorted_order-edge_mask", 4),
        ("write_gradient_in_sorted_order-edge_terms", 3),
        ("divide_by_zero_in_masked_rows", 1),
        ("omit_feature_gradient", 1),
    ],
)
def test_edge_fault_shrinks_to_reproducible_case(name, max_edges, only_small_edge_cases):
    case = find_first_fault(name).case
    assert case.graph.num_edges <= max_edges
    assert Candidate(EDGE_FAULTS[name].kernel_class(), "cpu").check(case) is not None


def test_report_shows_edge_mask_and_only_necessary_inputs(only_small_edge_cases):
    report = str(find_first_fault("include_masked_edges_in_max"))
    assert "edge_mask:      [False, True]\n" in report
    assert report.splitlines()[3].endswith("terms='large spread', edge_mask='edges'")


def test_undeclared_keywords_are_skipped():
    verdict = verify(CorrectKernel(), dtypes="float32", quick=True)
    assert verdict and not verdict.wrong
    assert verdict.skipped == {f"The kernel has no keyword parameter {name}.": 1 for name in EdgeInputs._fields}


def test_undeclared_dot_is_not_available():
    verdict = verify(CorrectKernel(), "dot")
    assert not verdict and not verdict.wrong
    assert str(verdict).startswith("SKIP") and "supports_dot" in verdict.load_error


def test_one_supported_keyword_is_checked_with_dropout_and_hubs(only_edge_cases):
    calls = []

    def attend(graph, src_terms, dst_terms, values, score, dropout, edge_values=None, edge_mask=None):
        if edge_mask is not None or values.dtype == torch.float16:
            raise Unsupported("Supports neither edge_mask nor float16.")
        calls.append((dropout > 0, graph.num_edges > 1000, type(edge_values)))
        return reference.attend(graph, src_terms, dst_terms, values, score, dropout, edge_values=edge_values)

    verdict = verify(attend, dtypes=["float16", "float32"], quick=True)
    assert verdict and verdict.skipped.total() == 4 + 3  # the first case of each keyword, in each dtype
    assert set(calls) == {(False, False, torch.Tensor), (True, False, torch.Tensor), (False, True, torch.Tensor)}
    attend.supports_edge_projection = True
    assert verify(attend, dtypes="float32", quick=True)
    assert (False, False, EdgeProjection) in calls


@given(st.integers(1, 20), st.integers(1, 200))
def test_edge_mask_empties_rows_only_on_request(num_nodes, num_edges):
    graph = graphs.make_random_graph(num_nodes, num_nodes, num_edges)
    partial_mask, row_mask = (graphs.make_edge_mask(graph, has_masked_rows) for has_masked_rows in (False, True))
    assert set(graph.dst[row_mask].tolist()) < set(graph.dst[partial_mask].tolist()) == set(graph.dst.tolist())
    assert set(graph.dst[~partial_mask].tolist()) == set((graph.dst.bincount() > 1).nonzero()[:, 0].tolist())
