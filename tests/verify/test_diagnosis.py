"""Every injected fault is detected, diagnosed and reproduced on a small graph."""

import math

import pytest

from gatbench import Graph
from gatbench.verify import shrink, verify
from gatbench.verify.checks import Candidate
from gatbench.verify.graphs import get_max_degrees
from tests.support.fault_injection import attention_faults, dropout_faults  # noqa: F401 (they register the faults)
from tests.support.fault_injection.kernel import FAULTS, CorrectKernel
from tests.verify.skip_reasons import get_kernel_skips

LARGE_GRAPH_FAULTS = {
    "truncate_long_rows",
    "truncate_ids_to_16_bits",
    "accumulate_in_half_precision",
    "share_mask_across_duplicates",
}
STATE_DEPENDENT_FAULTS = {"leave_empty_rows_uninitialised", "keep_stale_output_in_empty_rows"}
STATISTICAL_SUBJECTS = {"seed", "rate", "correlation", "duplicates"}


def find_first_fault(name):
    kernel_class, _, score, quick = FAULTS[name]
    verdict = verify(kernel_class(), score, quick=quick, max_faults=1)
    assert not verdict
    return verdict.faults[0]


@pytest.fixture(autouse=True)
def no_shrink_timeout(monkeypatch):
    monkeypatch.setattr(shrink, "TIMEOUT_SECONDS", math.inf)


@pytest.mark.parametrize("score", ["gat", "const", "gatv2", "mlp"])
def test_kernel_without_fault_passes(score):
    verdict = verify(CorrectKernel(), score, quick=True)
    assert verdict and not get_kernel_skips(verdict)


@pytest.mark.parametrize("name", FAULTS)
def test_injected_fault_is_diagnosed_and_shrunk(name, monkeypatch):
    if name in LARGE_GRAPH_FAULTS:
        monkeypatch.setattr(shrink, "TIMEOUT_SECONDS", 0)
    fault = find_first_fault(name)
    kernel_class, cause, _, _ = FAULTS[name]
    assert cause in fault.cause
    mismatch = Candidate(kernel_class(), "cpu").check(fault.case)
    if name not in STATE_DEPENDENT_FAULTS:
        assert mismatch is not None
        max_edges = 4 if mismatch.subject not in STATISTICAL_SUBJECTS else 200
        assert fault.case.graph.num_edges <= max_edges or name in {*LARGE_GRAPH_FAULTS, "cache_graph_by_counts"}


@pytest.mark.parametrize("score", ["const", "gatv2", "mlp"])
@pytest.mark.parametrize("name", ["normalise_over_outgoing_edges", "add_self_loops_again", "share_mask_across_heads"])
def test_injected_fault_is_diagnosed_for_every_score(name, score):
    kernel_class, cause, _, _ = FAULTS[name]
    verdict = verify(kernel_class(), score, dtypes="float32", quick=True, max_faults=1)
    if (name, score) == ("share_mask_across_heads", "mlp"):  # mlp has one head
        assert verdict
    else:
        assert cause in verdict.faults[0].cause


@pytest.mark.parametrize("score", ["gatv2", "mlp"])
@pytest.mark.parametrize("name", ["omit_max_subtraction", "subtract_global_max", "initialise_max_to_zero"])
def test_unstable_softmax_is_diagnosed_for_vector_scores(name, score):
    verdict = verify(FAULTS[name].kernel_class(), score, dtypes="float32", quick=True, max_faults=1)
    assert "own maximum" in verdict.faults[0].cause


def test_shrink_finds_exact_degree_limit():
    assert get_max_degrees(find_first_fault("truncate_long_rows").case.graph)[0] == 1025


def test_describe_graph_returns_code_that_rebuilds_graph():
    case = find_first_fault("assume_equal_node_counts").case
    graph = eval(case.describe_graph(), {"Graph": Graph})
    assert graph.num_src != graph.num_dst
    assert (graph.src.tolist(), graph.dst.tolist()) == (case.graph.src.tolist(), case.graph.dst.tolist())
    assert (graph.num_src, graph.num_dst) == (case.graph.num_src, case.graph.num_dst)


def test_verify_reports_each_of_two_faults_once():
    class TwoFaultKernel(FAULTS["omit_max_subtraction"].kernel_class, FAULTS["omit_dropout_scale"].kernel_class):
        pass

    verdict = verify(TwoFaultKernel(), quick=True)
    first, second = verdict.faults
    assert "own maximum" in first.cause and "1 - p" in second.cause
    assert verdict.wrong > 2 and verdict.not_run == 0
