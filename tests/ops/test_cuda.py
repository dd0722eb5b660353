"""The tests of the Triton kernels that need a GPU."""

import pytest
import torch

from gatbench import GAT, Graph
from gatbench.scores import SCORES, Score
from gatbench.variants import fused, reference
from gatbench.verify import verify

pytest.importorskip("triton", reason="Triton is not installed; it exists only for Linux")

from gatbench.ops import cuda_matmul

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
@pytest.mark.parametrize("score", SCORES)
def test_kernels_pass_conformance_suite(score, dtype):
    verdict = verify("fused", score, "cuda", dtype, quick=dtype != "float32")
    assert verdict and not verdict.skipped, str(verdict)


def make_gradient_step(dropout):
    graph = Graph(torch.randint(500, (9000,)), torch.randint(500, (9000,)) ** 2 // 500, 500).to("cuda")
    model, x = GAT(16, 5, attention_dropout=dropout).cuda(), torch.randn(500, 16, device="cuda")
    return model, lambda module=model: torch.autograd.grad(module(graph, x).square().sum(), list(model.parameters()))


def test_direct_launches_repeat_first_launch_bit_for_bit():
    _, step = make_gradient_step(0.0)
    first = step()
    assert all(torch.equal(a, b) for _ in range(3) for a, b in zip(first, step(), strict=True))


def test_misaligned_input_after_aligned_input_matches_reference():
    graph = Graph(*torch.randint(50, (2, 400)), 50).to("cuda")
    terms, storage = torch.randn(50, 2, device="cuda"), torch.randn(1601, device="cuda")
    for offset in (0, 0, 1, 0):
        arguments = (graph, terms, terms, storage[offset : offset + 1600].view(50, 2, 16), Score("gat", 0.2), 0.0)
        torch.testing.assert_close(fused.attend(*arguments), reference.attend(*arguments))


def test_captured_step_draws_new_mask_in_each_replay():
    _, step = make_gradient_step(0.5)
    step()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        gradients = step()
    replays = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        captured.replay()
        replays.append(gradients[1].clone())
    assert torch.equal(replays[0], replays[1]) and not torch.equal(replays[0], replays[2])


def test_model_compiles_fullgraph():
    model, step = make_gradient_step(0.0)
    torch.testing.assert_close(step(torch.compile(model, fullgraph=True)), step(), rtol=1e-3, atol=1e-3)


def test_attend_addresses_offsets_above_32_bits():
    nodes = 2**23 + 8
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    graph = Graph([nodes - 1], [nodes - 2], nodes).to("cuda")
    values = torch.randn(nodes, 1, 256, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    terms = values.new_zeros(nodes, 1)
    out = fused.attend(graph, terms, terms, values, Score("gat", 0.2), 0.0)
    (gradient,) = torch.autograd.grad(out, values, values.detach())
    assert torch.equal(out[-2], values[-1]) and torch.equal(gradient[-1], values[-2])


@pytest.mark.skipif(not cuda_matmul.is_available(), reason="needs Triton 3.6 and compute capability 8.0")
@pytest.mark.parametrize("shape", [(5001, 128, 128), (5001, 128, 40), (3144, 1024, 726)])
def test_tensor_core_matmul_has_float32_accuracy(shape):
    rows, in_features, out_features = shape
    shapes = (rows, in_features), (out_features, in_features), (rows, out_features)
    x, weight, grad = (torch.randn(shape, device="cuda") for shape in shapes)
    for actual, expected in (
        (cuda_matmul.multiply_matrices(x, weight.T), x.double() @ weight.T.double()),
        (cuda_matmul.multiply_matrices(grad, weight, x), grad.double() @ weight.double() + x),
        (cuda_matmul.multiply_matrices(grad, x, is_transposed=True), grad.T.double() @ x.double()),
    ):
        assert (actual - expected).norm() <= 1e-6 * expected.norm()  # TF32 gives 3e-4
