"""The Triton kernels without a GPU: interpreted on CPU tensors, and compiled for GPUs."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gatbench import GATLayer, Graph
from gatbench.ops.attention import op
from gatbench.verify import verify
from tests.support.derivatives import compute_two_derivatives

pytest.importorskip("triton", reason="Triton is not installed; it exists only for Linux")

from gatbench.ops import cuda_matmul, cuda_node_terms, triton_launch
from gatbench.ops.attention.cuda import config, launch

GATHER_SHAPES = ("4x32", "8x8", "4x256")
CASES = {
    80: [
        "layer-4x32",
        "gat-4x24-float32-0.5-dense",
        "mlp-1x24-float16",
        "dot-2x8-float32-0-projected",
        "terms-3x7",
        "matmul-128x128",
    ],
    90: [
        *(f"{kind}-{shape}" for kind in ("layer", "gat") for shape in GATHER_SHAPES),
        "mean-3x7",
        "gatv2-3x24-bfloat16-0-projected",
        "dot-2x8-float32-0-dense",
        "matmul-128x40",
    ],
}


def run_without_interpreter(support_module, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", f"tests.support.{support_module}", *arguments]
    return subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)


@pytest.fixture
def cuda_backend(monkeypatch):
    monkeypatch.setattr(op, "get_backend", lambda device_type: launch)


@pytest.fixture(scope="module")
def compiled_directories(tmp_path_factory):
    """For each compute capability, a directory with the IR of every kernel of its cases."""
    directories = {capability: tmp_path_factory.mktemp(f"sm_{capability}") for capability in CASES}
    for capability, directory in directories.items():
        run_without_interpreter("compile_triton", str(capability), directory, *CASES[capability])
    return directories


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda.py runs the kernels on the GPU")
@pytest.mark.parametrize("score", ["gat", "mlp", "dot"])  # `const` runs the code of `gat`, and `gatv2` that of `mlp`
def test_kernels_pass_conformance_suite_under_interpreter(score, cuda_backend, monkeypatch, request):
    # The interpreter's time is per program, so the programs get more rows.
    monkeypatch.setattr(config, "GATHER_WARPS", 16)
    monkeypatch.setattr(config, "SCALAR_ELEMENTS", 2048)
    config.get_kernel_config.cache_clear()
    request.addfinalizer(config.get_kernel_config.cache_clear)
    verdict = verify("fused", score, dtypes=["float32", "bfloat16"] if score == "gat" else "float32", quick=True)
    assert verdict and not verdict.skipped


@pytest.mark.parametrize(("nodes", "heads", "width"), [(700, 3, 7), (40, 2, 300), (1, 1, 1), (0, 2, 4)])
def test_node_terms_match_torch(nodes, heads, width, monkeypatch):
    monkeypatch.setattr(cuda_node_terms, "MAX_REDUCTION_PROGRAMS", 6)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shapes = (nodes, heads * width), (heads, width), (heads, width)
    inputs = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    z = inputs[0].view(nodes, heads, width)
    expected = compute_two_derivatives([(z * inputs[1]).sum(2), (z * inputs[2]).sum(2), z], inputs)
    actual = compute_two_derivatives(cuda_node_terms.NodeTermsFunction.apply(*inputs), inputs)
    torch.testing.assert_close(actual, expected)


def test_compiled_kernels_have_no_atomics_and_vectorised_gather_loops(compiled_directories):
    for capability, directory in compiled_directories.items():
        listings = list(directory.glob("*.ptx"))
        assert {path.name.partition(".")[0] for path in listings} == {
            case.partition(".")[0] for case in CASES[capability]
        }
        for ptx in map(Path.read_text, listings):
            assert f"sm_{capability}" in ptx and not re.search(r"\b(atom|red)\.", ptx)
    for kind in ("layer", "gat"):
        for shape in GATHER_SHAPES:
            paths = list(compiled_directories[90].glob(f"{kind}-{shape}.attention_*.ttgir"))
            assert len(paths) == 2  # one gather forward, and one backward
            for path in paths:
                assert_gather_loop_is_efficient(path)


def assert_gather_loop_is_efficient(ttgir_path):
    """Assert that the loop loads 16-byte vectors, and that no layout conversion moves data between threads."""
    ttgir, ptx = ttgir_path.read_text(), ttgir_path.with_suffix(".ptx").read_text()
    ((_, ttgir_loop),) = re.findall(r"^( +)[^\n]*scf\.for[^\n]*\n(.*?)^\1\}", ttgir, re.DOTALL | re.MULTILINE)
    ptx_loop = re.search(r"(\$L__BB\w+):[^$]*Inner Loop Header.*?bra\s+\1;", ptx, re.DOTALL)[0]
    assert "ld.global.v4" in ptx_loop
    assert not re.search(r"\.shared|bar\.|stmatrix|ldmatrix|shfl\.sync\.idx", ptx_loop)
    # Triton relabels the registers of single elements, and of the stored pair of edge scalars, with no instruction.
    shapes = re.findall(r"convert_layout \S+ : tensor<([\dx]+)x", ttgir_loop)
    assert all(re.fullmatch(r"1(x1)*|.*x1x2", shape) for shape in shapes), shapes


@pytest.mark.skipif(not triton_launch.HAS_DIRECT_LAUNCH, reason="this Triton is launched through its own path")
def test_direct_launch_passes_same_arguments_as_triton():
    assert run_without_interpreter("record_triton_launches").returncode == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda.py runs the kernel on the GPU")
@pytest.mark.skipif(triton_launch.TRITON_VERSION.release < (3, 6), reason="needs Triton 3.6")
def test_tensor_core_matmul_indexes_correctly_under_interpreter(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder

    # The interpreter multiplies in float32 for every precision, but does not list this one.
    options = replace(interpreter_builder.options, allowed_dot_input_precisions=("bf16x6",))
    monkeypatch.setattr(interpreter_builder, "options", options)
    x, weight, grad = torch.randn(600, 70), torch.randn(131, 70), torch.randn(600, 131)
    for actual, expected in (
        (cuda_matmul.multiply_matrices(x, weight.T), x @ weight.T),
        (cuda_matmul.multiply_matrices(grad, weight, x), grad @ weight + x),
        (cuda_matmul.multiply_matrices(grad, x, is_transposed=True), grad.T @ x),
    ):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


class LaunchRecorder(TorchDispatchMode):
    """Records Triton launches without running them, and torch operators other than views, allocations and matmuls."""

    def __init__(self):
        super().__init__()
        self.names = []

    def record_launch(self, kernel, grid, *arguments):
        self.names += [kernel.fn.__name__] * bool(grid[0])

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and not re.search("empty|mm", operator.__name__):
            self.names.append(operator.__name__)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(("concat", "dropout"), [(True, 0.0), (True, 0.5), (False, 0.0)])
def test_layer_launches_at_most_3_kernels_forward_and_7_backward(concat, dropout, cuda_backend, monkeypatch):
    recorder, graph = LaunchRecorder(), Graph([0] * 50, [1] * 50, 2)  # with hubs in both directions
    for module in (launch, cuda_node_terms):
        monkeypatch.setattr(module, "launch_kernel", recorder.record_launch)
    layer = GATLayer(8, 4, 2, concat, residual=True, attention_dropout=dropout, activation=torch.nn.ELU())
    x = torch.randn(2, 8, requires_grad=True)
    grad_output = torch.ones_like(layer(graph, x))  # this call prepares the graph
    recorder.names.clear()
    with recorder:
        out = layer(graph, x)
        forward_count = len(recorder.names)
        torch.autograd.grad(out, [x, *layer.parameters()], grad_output)
    backward_names = recorder.names[forward_count:]
    assert 2 <= forward_count <= 3, recorder.names
    # Without `concat` the residual has a linear map, whose gradient autograd adds to that of x.
    assert 4 <= len(backward_names) - (not concat) <= 7, backward_names
