"""The check before an implementation is timed: it must accept rounding errors, and no other errors."""

from dataclasses import replace

import pytest
import torch

from gatbench import Graph
from gatbench.datasets import generate
from gatbench.measure import batches
from gatbench.measure.correctness import CorrectnessChecker
from gatbench.measure.steps import make_deterministic, make_inputs, make_step
from gatbench.measure.workload import StepOptions, Workload
from gatbench.training.recipes import RECIPES
from gatbench.variants import reference
from gatbench.verify.tolerance import compute_relative_error


@pytest.fixture
def check_kernel(tmp_path):
    def check_kernel(attend, batch, recipe="arxiv", stage="train", **options):
        workload = Workload(
            dataset="",
            recipe=replace(RECIPES[recipe], width=8),
            classes=3,
            batches_path=tmp_path / "batches.pt",
            stage=stage,
            options=StepOptions(**options),
            device=torch.device("cpu"),
            threads=torch.get_num_threads(),
        )
        batches.save_batches([batch], workload.batches_path)
        results = make_step(make_deterministic(workload), make_inputs(workload, [batch]), attend).compute_results()
        torch.save(results, tmp_path / "results.pt")
        checker = CorrectnessChecker(workload)
        return *checker.check_results(tmp_path / "results.pt"), checker, results

    return check_kernel


@pytest.fixture(scope="module")
def batch():
    return batches.make_full_batch(generate(80, 5, features=6, classes=3))


@pytest.mark.parametrize("score", ["gat", "const", "gatv2", "mlp"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("stage", ["attention", "layer", "train"])
def test_checker_accepts_reference_in_every_dtype(check_kernel, batch, score, dtype, stage):
    assert check_kernel(reference.attend, batch, "ppi", score=score, dtype=dtype, stage=stage)[1] == ""


@pytest.mark.parametrize("recipe", ["cora", "arxiv"])
@pytest.mark.parametrize("detached_index", [0, 1, 2])
def test_checker_rejects_missing_gradient_in_train_stage(check_kernel, batch, recipe, detached_index):
    def attend(graph, *arguments):
        return reference.attend(
            graph, *(arg.detach() if index == detached_index else arg for index, arg in enumerate(arguments))
        )

    assert check_kernel(attend, batch, recipe)[1].startswith("The gradient of layers.")


def test_checker_accepts_rounding_error_in_zero_gradient(check_kernel, batch):
    # Features along one line give a head's scores one sign, so the destination's term cancels in softmax.
    aligned = replace(batch, x=torch.rand(80, 1).add(1) * torch.randn(6))
    _, mismatch, checker, results = check_kernel(reference.attend, aligned, stage="layer")
    name = "layers.0.project.dst_attention"
    assert compute_relative_error(results[name], checker.expected[name]) > 1 and mismatch == ""


def test_checker_accepts_either_slope_at_zero_logit(check_kernel):
    # Move node 0 until the first head gives the edge 0 → 1 a logit of 0.
    graph, x, labels = Graph([0, 2], [1, 1], 3), torch.randn(3, 6), torch.zeros(3, dtype=torch.int64)
    torch.manual_seed(0)
    project = replace(RECIPES["arxiv"], width=8).make_model(6, 3, "reference").layers[0].project.double()
    weight = project.src.weight.detach()[:8]
    src, dst = (attention.detach()[0] @ weight for attention in (project.src_attention, project.dst_attention))
    x[0] = x[0] - src * (src @ x[0].double() + dst @ x[1].double()) / (src @ src)

    def check_shifted_kernel(shift):
        def attend(graph, src_terms, *arguments):
            return reference.attend(graph, src_terms + shift, *arguments)

        return check_kernel(attend, batches.Batch([graph], x, None, labels), stage="layer")

    (error_above, mismatch_above, checker, _), (error_below, mismatch_below, *_) = (
        check_shifted_kernel(1e-6),
        check_shifted_kernel(-1e-6),
    )
    assert max(error_above, error_below) > 10 * checker.tolerance and mismatch_above == mismatch_below == ""


def test_checker_accepts_cancellation_in_bias_gradient(check_kernel, batch):
    # Tiny features give uniform predictions, whose errors sum to zero over balanced classes.
    balanced = batches.Batch(batch.graphs, batch.x * 1e-5, torch.arange(78), torch.arange(78) % 3)
    _, mismatch, checker, results = check_kernel(reference.attend, balanced, "cora")
    assert compute_relative_error(results["layers.1.bias"], checker.expected["layers.1.bias"]) > checker.tolerance
    assert mismatch == ""
