"""The conformance suite accepts correct whole-layer operators and diagnoses injected faults."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gatbench import Graph, Unsupported
from gatbench.runtime.devices import DTYPES
from gatbench.verify import graphs, shrink, suite, verify
from gatbench.verify.case_generation import generate_cases
from gatbench.verify.cases import Capabilities, Case
from gatbench.verify.checks import Candidate
from gatbench.verify.inputs import make_inputs
from gatbench.verify.oracle import OUTPUT, compute_expected
from tests.support.fault_injection.layer_faults import (
    LAYER_FAULTS,
    AggregateSavingLayer,
    CorrectLayer,
    OutputSavingLayer,
)
from tests.verify.skip_reasons import get_kernel_skips


def list_layer_cases(score, dtype, quick, is_primary_dtype=True, is_keyword_skipped=None):
    cases = generate_cases(score, dtype, Capabilities(has_layer_operator=True), quick, is_primary_dtype)
    return [case for case in cases if case.is_layer]


@pytest.fixture
def only_layer_cases(monkeypatch):
    monkeypatch.setattr(suite, "generate_cases", lambda score, dtype, _, *flags: list_layer_cases(score, dtype, *flags))
    monkeypatch.setattr(shrink, "TIMEOUT_SECONDS", 0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_correct_layer_passes_every_case(dtype, only_layer_cases):
    verdict = verify(OutputSavingLayer(), dtypes=dtype)
    assert verdict and not verdict.skipped


@given(st.integers(1, 30), st.integers(0, 10), st.integers(1, 200), st.data())
def test_correct_layer_passes_random_cases(num_dst, extra_sources, num_edges, data):
    dropout = data.draw(st.sampled_from([0.0, 0.0, 0.4]))
    case = Case(
        graphs.make_random_graph(num_dst + extra_sources, num_dst, num_edges),
        "gat",
        data.draw(st.sampled_from(list(DTYPES.values()))),
        is_layer=True,
        shape=data.draw(st.tuples(st.integers(1, 4), st.integers(5 if dropout else 1, 20))),
        dropout=dropout,
        residual=data.draw(st.sampled_from(["none", "separate"] + ["x"] * (not dropout and not extra_sources))),
        addends=data.draw(st.sampled_from(["normal", "large", "saturating"])),
        **{name: data.draw(st.booleans()) for name in ("bias", "concat", "elu", "changed_in_place")},
    )
    layer = data.draw(st.sampled_from([CorrectLayer, AggregateSavingLayer, OutputSavingLayer]))()
    assert Candidate(layer, "cpu").check(case) is None


@pytest.mark.parametrize("name", LAYER_FAULTS)
def test_injected_layer_fault_is_diagnosed(name, only_layer_cases):
    layer_class, cause, _, quick = LAYER_FAULTS[name]
    (fault,) = verify(layer_class(), dtypes="float32", quick=quick, max_faults=1).faults
    assert cause in fault.cause
    assert fault.case.describe_settings().startswith("attend_layer")


def test_layer_fault_shrinks_to_valid_block():
    layer = LAYER_FAULTS["use_last_sources_as_destinations"].kernel_class()
    graph = verify(layer, dtypes="float32", quick=True, max_faults=1).faults[0].case.graph
    assert graph.num_dst < graph.num_src and graph.num_edges <= 3


def test_unsupported_layer_cases_are_skipped():
    class UnsupportedLayer(CorrectLayer):
        def attend_layer(self, graph, inputs):
            raise Unsupported("Requires CUDA.")

    verdict = verify(UnsupportedLayer(), dtypes="float32", quick=True)
    assert verdict and get_kernel_skips(verdict) == {"Requires CUDA.": 6}


@pytest.mark.parametrize("score", ["const", "gatv2", "mlp"])
def test_layer_cases_exist_only_for_gat(score):
    assert not list_layer_cases(score, torch.float32, quick=False)


def test_expected_layer_output_matches_scalar_formula():
    graph = Graph([0, 1], [0, 0], 2, num_dst=1)
    case = Case(graph, "gat", torch.float64, True, (2, 1), bias=True, concat=False, residual="separate", elu=True)
    inputs = make_inputs(case)
    preactivation = inputs["bias"].item() + inputs["residual"].item()
    for head in range(2):
        z = [float(row @ inputs["weight"][head]) for row in inputs["x"]]
        terms = [
            value * inputs["src_attention"][head].item() + z[0] * inputs["dst_attention"][head].item() for value in z
        ]
        weights = [math.exp(max(t, 0.2 * t)) for t in terms]
        preactivation += (weights[0] * z[0] + weights[1] * z[1]) / sum(weights) / 2
    expected = preactivation if preactivation > 0 else math.expm1(preactivation)
    assert compute_expected(case, inputs)[OUTPUT].value.item() == pytest.approx(expected, rel=1e-13)
