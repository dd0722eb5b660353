"""The suite accepts correct kernels despite rounding, and the verdict reports what was not checked."""

import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gatbench import Graph, Unsupported
from gatbench.edge_inputs import EdgeInputs
from gatbench.errors import InputError
from gatbench.runtime.devices import DTYPES
from gatbench.scores import Score
from gatbench.variants import reference
from gatbench.verify import graphs, invocation, verify
from gatbench.verify.case_generation import generate_cases
from gatbench.verify.cases import Capabilities, Case
from gatbench.verify.checks import Candidate
from gatbench.verify.inputs import make_inputs
from gatbench.verify.oracle import OUTPUT, compute_expected
from tests.verify.skip_reasons import get_kernel_skips

SCORES = ["gat", "const", "gatv2", "mlp"]
EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "mailbox_udf.py"


@pytest.mark.parametrize("variant", ["dense", "udf", "edge_softmax"])
@pytest.mark.parametrize("score", [*SCORES, "dot"])
def test_torch_and_dgl_variants_pass(variant, score):
    verdict = verify(variant, score, quick=score != "gat")
    assert verdict
    assert all(variant == "dense" and "duplicate edges" in reason for reason in verdict.skipped)


@pytest.mark.parametrize("score", SCORES)
def test_mailbox_example_passes(score):
    verdict = verify(f"{EXAMPLE_PATH}:attend", score, quick=True)
    assert verdict
    assert list(get_kernel_skips(verdict)) == ["DGL calls no reduce function on a graph without edges."]


@pytest.mark.parametrize("baseline", ["dgl", "pyg"])
@pytest.mark.parametrize("score", ["gat", "gatv2"])
def test_baselines_pass_in_float32_and_float64(baseline, score):
    assert verify(baseline, score, dtypes=[torch.float32, "float64"], quick=True)


def test_dgl_baseline_fails_on_bfloat16_accumulation():
    verdict = verify("dgl", dtypes="bfloat16", quick=True, max_faults=1)
    assert "accumulate in float32" in verdict.faults[0].cause


def test_dgl_baseline_returns_nan_for_low_bfloat16_logits():
    case = Case(Graph([0], [1], 2), "gat", torch.bfloat16, terms="large offset")
    assert "is nan" in Candidate("dgl", "cpu").check(case).symptom


def test_verify_passes_bias_if_keyword_is_declared():
    bias_shapes = set()

    def attend(*arguments, bias=None):
        bias_shapes.add(None if bias is None else tuple(bias.shape))
        return reference.attend(*arguments) + (0 if bias is None else bias)

    assert verify(attend, quick=True)
    assert bias_shapes == {None, (4, 16)}


class RightDerivativeScore(Score):
    """LeakyReLU with derivative 1 at t = 0, where torch uses the negative slope."""

    def __call__(self, t):
        return torch.where(t >= 0, t, self.negative_slope * t)


def test_check_accepts_either_derivative_at_zero():
    def attend(graph, src_terms, dst_terms, values, score, dropout):
        score = RightDerivativeScore("gat", score.negative_slope)
        return reference.attend(graph, src_terms, dst_terms, values, score, dropout)

    case = Case(graphs.make_complete_graph(30, 30), "gat", torch.bfloat16)
    inputs = make_inputs(case)
    assert (inputs["src_terms"][:, None] + inputs["dst_terms"] == 0).any()
    assert Candidate(attend, "cpu").check(case) is None


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-3), ("float64", 1e-11)])
@pytest.mark.parametrize("score", SCORES)
def test_verify_detects_small_gradient_error(score, dtype, error):
    def attend(*arguments):
        out = reference.attend(*arguments)
        return out + error * (out - out.detach())

    assert verify(attend, score, dtypes=dtype, quick=True, max_faults=1).faults[0].symptom.count(".grad")


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 300), st.sampled_from(SCORES), st.data())
def test_reference_passes_in_every_dtype(num_src, num_dst, edges, score, data):
    case = Case(
        graphs.make_random_graph(num_src, num_dst, edges),
        score,
        data.draw(st.sampled_from(list(DTYPES.values()))),
        shape=data.draw(st.tuples(st.integers(1, 5), st.integers(2, 20))),
        terms=data.draw(st.sampled_from(["normal", "large spread", "large offset", "equal"])),
    )
    assert Candidate("reference", "cpu").check(case) is None


@given(st.integers(0, 1000), st.sampled_from(SCORES), st.sampled_from(list(DTYPES.values())), st.floats(0.01, 0.99))
def test_independent_dropout_mask_passes(rng_offset, score, dtype, dropout):
    def attend(*arguments, bias=None):
        torch.rand(rng_offset)
        return reference.attend(*arguments) + bias

    case = Case(graphs.make_complete_graph(15, 24, copies=1 + rng_offset % 4), score, dtype, dropout=dropout, bias=True)
    assert Candidate(attend, "cpu").check(case) is None


def test_expected_output_matches_scalar_formula():
    case = Case(Graph([0, 1, 1], [2, 2, 2], 3), "gat", torch.float64, shape=(1, 1))
    inputs = make_inputs(case)
    src_terms, dst_terms, values = (inputs[name].flatten().tolist() for name in ("src_terms", "dst_terms", "values"))
    first, second = (math.exp(max(t, 0.2 * t)) for t in (src_terms[0] + dst_terms[2], src_terms[1] + dst_terms[2]))
    mean = (first * values[0] + 2 * second * values[1]) / (first + 2 * second)
    assert compute_expected(case, inputs)[OUTPUT].value.flatten().tolist() == pytest.approx([0, 0, mean], rel=1e-14)


def test_verify_fails_if_every_case_with_edges_is_skipped():
    def attend(graph, src_terms, dst_terms, values, score, dropout):
        if graph.num_edges:
            raise Unsupported("Requires an edgeless graph.")
        return values.new_zeros(graph.num_dst, *values.shape[1:])

    verdict = verify(attend, quick=True)
    assert not verdict and verdict.right and not verdict.faults
    assert "Requires an edgeless graph." in str(verdict) and "nothing was checked" in str(verdict)


def test_shapes_vary_in_first_supported_dtype():
    def attend(graph, src_terms, dst_terms, values, score, dropout):
        if values.dtype != torch.bfloat16:
            raise Unsupported("Only bfloat16.")
        return reference.attend(graph, src_terms, dst_terms, values, score, dropout) * (values.shape[2] % 2 == 0)

    assert "this width" in verify(attend, quick=True).faults[0].cause


def test_kernel_exception_is_reported_with_its_line():
    def attend(graph, src_terms, dst_terms, values, score, dropout):
        graph.dst.max()
        return reference.attend(graph, src_terms, dst_terms, values, score, dropout)

    (fault,) = verify(attend, dtypes="float32", quick=True).faults
    assert fault.case.graph.num_edges == 0
    assert fault.symptom.startswith("RuntimeError")
    assert fault.symptom.endswith(f"(at test_suite.py:{attend.__code__.co_firstlineno + 1})")


def test_intermittent_failure_is_reported_as_race():
    call_log = []

    def attend(*arguments):
        call_log.append(None)
        return reference.attend(*arguments) + (len(call_log) == 6)

    assert "race" in verify(attend, quick=True).faults[0].cause


def test_illegal_gpu_access_ends_run(monkeypatch):
    def fail_synchronization(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nCompile with ...")

    capture_errors = invocation._capture_kernel_errors
    monkeypatch.setattr(torch.cuda, "synchronize", fail_synchronization)
    monkeypatch.setattr(invocation, "_capture_kernel_errors", lambda device: capture_errors(torch.device("cuda")))
    verdict = verify("reference", quick=True)
    (fault,) = verdict.faults
    assert fault.symptom.endswith("was encountered") and "out of bounds" in fault.cause
    assert verdict.wrong == 1 and verdict.not_run


def test_verify_restores_generator_and_deterministic_mode():
    before = torch.get_rng_state()
    with torch.no_grad():
        assert verify("reference", quick=True)
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("score", [*SCORES, "dot"])
def test_quick_cases_vary_same_fields_as_full_cases(score):
    capabilities = Capabilities(True, True, EdgeInputs._fields, True)

    def list_varied_fields(quick):
        cases = list(generate_cases(score, torch.float32, capabilities, quick, is_primary_dtype=True))
        return {
            name for case in cases for name, value in vars(case).items() if value != vars(case.reset_options())[name]
        }

    assert list_varied_fields(quick=True) == list_varied_fields(quick=False)


@pytest.mark.parametrize("options", [{"score": "gat3"}, {"dtypes": ["int8"]}, {"device": "tpu"}, {"max_faults": 0}])
def test_verify_rejects_invalid_argument(options):
    with pytest.raises(InputError):
        verify("reference", **options)


def test_verify_returns_false_verdict_if_library_fails_to_load(tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text("from gatbench import Unsupported\nraise Unsupported('libkernel.so is missing.')\n")
    verdict = verify(str(path))
    assert not verdict and not verdict.faults
    assert str(verdict).endswith("is not available: libkernel.so is missing.")
