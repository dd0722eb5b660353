"""The behaviour that is specific to `fused.attend`. The conformance suite covers what all variants share."""

import copy
import subprocess
import sys
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gatbench import GAT, Graph, Unsupported
from gatbench.errors import InputError
from gatbench.ops.attention import op
from gatbench.ops.attention.cpu import launch, segments
from gatbench.ops.attention.cuda import segments as cuda_segments
from gatbench.scores import Score
from gatbench.variants import fused, reference

GAT_SCORE = Score("gat", 0.2)


def make_random_graph(sources, destinations, edges, hubs=False):
    src, dst = torch.randint(sources, (edges,)), torch.randint(destinations, (edges,))
    if hubs:
        src[: edges // 3], dst[-edges // 3 :] = 1, 2
    return Graph(src, dst, sources, destinations)


def make_random_inputs(graph, kind, heads, width, dtype=torch.float64):
    """Return src_terms, dst_terms and values, then the score's parameters."""
    k = () if kind == "gat" else (width,)
    shapes = [(graph.num_src, heads, *k), (graph.num_dst, heads, *k), (graph.num_src, heads, width)]
    shapes += {"gat": [], "gatv2": [(heads, *k)], "mlp": [(heads, *k), (heads,)]}[kind]
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def compute_results(attend, graph, kind, inputs, dropout=0.0):
    torch.manual_seed(1)
    out = attend(graph, *inputs[:3], Score(kind, 0.2, *inputs[3:]), dropout)
    return [out, *torch.autograd.grad(out.sin().sum(), inputs)]


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("kind", ["gat", "gatv2", "mlp"])
@pytest.mark.parametrize("split_length", [2048, 3], ids=["whole rows", "splits"])
def test_attend_gradients_match_finite_differences(kind, dropout, split_length, monkeypatch):
    monkeypatch.setattr(segments, "SPLIT_LENGTH", split_length)
    graph = make_random_graph(6, 5, 24, hubs=True)

    def attend(bias, *inputs):
        torch.manual_seed(1)
        return fused.attend(graph, *inputs[:3], Score(kind, 0.2, *inputs[3:]), dropout, bias)

    bias = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(attend, [bias, *make_random_inputs(graph, kind, 2, 3)])


@pytest.mark.parametrize(
    ("kind", "heads", "width"), [("gat", 6, 7), ("gat", 3, 8), ("gat", 3, 121), ("gat", 16, 1), ("gatv2", 4, 24)]
)
def test_specialised_kernels_match_reference_and_generic_dropout_mask(kind, heads, width, monkeypatch):
    graph = make_random_graph(300, 200, 7000, hubs=True)
    inputs = make_random_inputs(graph, kind, heads, width)
    monkeypatch.setattr(launch, "MIN_SPECIALISED_WORK", 2**40)
    generic = compute_results(fused.attend, graph, kind, inputs, 0.4)
    monkeypatch.setattr(launch, "MIN_SPECIALISED_WORK", 0)
    expected = compute_results(reference.attend, graph, kind, inputs)
    torch.testing.assert_close(compute_results(fused.attend, graph, kind, inputs), expected, rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(compute_results(fused.attend, graph, kind, inputs, 0.4), generic, rtol=1e-9, atol=1e-9)


def test_attend_is_bit_identical_across_thread_counts():
    graph = make_random_graph(2000, 2000, 30_000, hubs=True)
    inputs = make_random_inputs(graph, "gatv2", 4, 16, torch.float32)
    before, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 2):
            torch.set_num_threads(threads)
            torch.manual_seed(1)
            out = fused.attend(graph, *inputs[:3], Score("gatv2", 0.2, inputs[3]), 0.3)
            runs.append([out, *torch.autograd.grad(out, inputs, inputs[2].detach())])
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(runs[0], run, strict=True))


def test_attend_is_thread_safe():
    graph = make_random_graph(2000, 2000, 30_000)
    inputs = make_random_inputs(graph, "gat", 4, 16, torch.float32)
    expected, outs = fused.attend(graph, *inputs, GAT_SCORE, 0.0), []
    threads = [
        threading.Thread(target=lambda: outs.append(fused.attend(graph, *inputs, GAT_SCORE, 0.0))) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(outs) == 4 and all(torch.equal(out, expected) for out in outs)


@given(st.lists(st.integers(0, 7), max_size=60), st.integers(1, 9))
def test_segments_cover_every_edge_once(rows, split_length):
    rows = torch.tensor(rows, dtype=torch.int64)
    neighbours = torch.arange(len(rows)) ** 2 % 5
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "SPLIT_LENGTH", split_length)
        patch.setattr(cuda_segments, "get_split_length", lambda edge_count: split_length)
        for backend in (segments, cuda_segments):
            by_dst = backend.build_segments(rows, neighbours, 8, True)
            by_src = backend.transpose_segments(by_dst, 5)
            assert torch.equal(by_src.edge_ids[by_src.transposed_positions], by_dst.edge_ids)
            assert_segments_match(by_dst, rows, neighbours, 8, split_length)
            assert_segments_match(by_src, neighbours, rows, 5, split_length)


def assert_segments_match(actual, rows, neighbours, row_count, split_length):
    table = actual.table.tolist()
    pairs = [(row, int(edge)) for row, start, end, _ in table for edge in actual.edge_ids[start:end]]
    assert sorted(pairs) == sorted((int(row), edge) for edge, row in enumerate(rows))
    assert actual.neighbours.tolist() == neighbours[actual.edge_ids].tolist()
    assert actual.offsets.diff().tolist() == rows.bincount(minlength=row_count).tolist()
    assert all(end - start <= split_length for _, start, end, _ in table)
    slots = [slot for *_, slot in table] + actual.hubs[:, 0].tolist()
    assert sorted(slots) == list(range(row_count + actual.count_splits(row_count)))


def test_attend_saves_no_per_edge_tensor():
    graph = make_random_graph(10, 10, 5000)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        fused.attend(graph, *make_random_inputs(graph, "gat", 2, 3), GAT_SCORE, 0.5)
    assert 0 < sum(saved) < 200


@pytest.mark.parametrize("split_length", [2048, 2])
def test_attend_confines_nan_to_neighbours_and_masks_minus_infinity(split_length, monkeypatch):
    monkeypatch.setattr(segments, "SPLIT_LENGTH", split_length)
    graph = Graph([0, 2, 1, 1, 2, 2], [0, 0, 1, 1, 1, 1], 3, 2)
    src_terms, values = torch.tensor([[torch.nan], [-torch.inf], [0.0]]), torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1)
    out = fused.attend(graph, src_terms, torch.zeros(2, 1), values, GAT_SCORE, 0.0)
    assert out[0].isnan() and out[1] == 3


def test_attend_rejects_wrong_shapes():
    graph = make_random_graph(6, 5, 20)
    src_terms, dst_terms, values = make_random_inputs(graph, "gat", 2, 3)
    with pytest.raises(InputError, match=r"values must be \[6, 2, 3\]"):
        fused.attend(graph, src_terms, dst_terms, values[:4], GAT_SCORE, 0.0)
    with pytest.raises(InputError, match=r"dst_terms must be \[5, 2\]"):
        fused.attend(graph, src_terms, src_terms, values, GAT_SCORE, 0.0)
    with pytest.raises(Unsupported, match="8,192 wide"):
        fused.attend(graph, src_terms, dst_terms, torch.zeros(6, 2, 8193), GAT_SCORE, 0.0)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("kind", ["gat", "mlp"])
def test_attend_second_derivatives_match_finite_differences(kind, dropout):
    graph = make_random_graph(4, 3, 10)
    inputs = make_random_inputs(graph, kind, 2, 2)

    def attend(*inputs):
        torch.manual_seed(1)
        return fused.attend(graph, *inputs[:3], Score(kind, 0.2, *inputs[3:]), dropout)

    recomputed = torch.autograd.grad(attend(*inputs).sin().sum(), inputs, create_graph=True)
    torch.testing.assert_close(list(recomputed), compute_results(fused.attend, graph, kind, inputs, dropout)[1:])
    assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True)


def test_registered_operators_pass_opcheck():
    graph = make_random_graph(6, 5, 20)
    operands = [tensor.detach() for tensor in make_random_inputs(graph, "gat", 2, 3)]
    fields = (*operands, *[None] * 9, 0.2, 1.0, 0.0, None, False)
    by_dst = op.build_segments(graph.dst, graph.src, 5, False)
    out, stats = torch.ops.gatbench.attend(by_dst, None, *fields)
    for operator, arguments in (
        (torch.ops.gatbench.segments, (graph.dst, graph.src, 5, True)),
        (torch.ops.gatbench.transpose_segments, (by_dst, 6)),
        (torch.ops.gatbench.attend, (by_dst, None, *fields)),
        (torch.ops.gatbench.attend_backward, (by_dst, op.transpose_segments(by_dst, 6), out, stats, *fields)),
    ):
        results = torch.library.opcheck(operator.default, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}


def compute_model_results(model, graph, x):
    out = model(graph, x)
    return [out, *torch.autograd.grad(out.square().sum(), list(model.parameters()))]


@pytest.mark.parametrize(("score", "backend"), [("gat", "inductor"), ("gatv2", "aot_eager"), ("mlp", "aot_eager")])
def test_model_compiles_fullgraph_with_unprepared_prepared_and_new_graphs(score, backend):
    torch.compiler.reset()
    model, x = GAT(5, 3, 4, (2, 2), score=score), torch.randn(12, 5)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    first, second = make_random_graph(12, 12, 40), make_random_graph(12, 12, 40)
    for graph in (first, first, second):
        actual = compute_model_results(compiled, graph, x)
        torch.testing.assert_close(actual, compute_model_results(model, Graph(graph.src, graph.dst, 12), x))


@pytest.mark.parametrize("compiled", [False, True])
def test_large_graph_self_loops_are_lazy(compiled, monkeypatch):
    model, x, small = GAT(5, 3, 4, (2, 2)), torch.randn(12, 5), make_random_graph(12, 12, 90)
    expected, eager = compute_model_results(model, small, x), small.with_self_loops()
    monkeypatch.setattr("gatbench.graph.MIN_LAZY_SELF_LOOP_EDGES", 0)
    large = Graph(small.src, small.dst, 12)
    lazy = large.with_self_loops()
    torch.compiler.reset()
    model = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    torch.testing.assert_close(compute_model_results(model, large, x), expected)
    assert lazy.num_edges == eager.num_edges < 90 + 12
    assert lazy.edges()[0] is not lazy.edges()[0]
    assert torch.equal(lazy.src, eager.src) and torch.equal(lazy.dst, eager.dst)
    assert lazy.edges()[0] is lazy.src
    assert torch.equal(copy.deepcopy(lazy).dst, eager.dst)


@pytest.mark.parametrize("score", ["gat", "const", "gatv2", "mlp"])
def test_model_under_autocast_matches_float32(score):
    model, graph, x = (
        GAT(5, 3, 4, (2, 2, 2), score=score, residual=True),
        make_random_graph(30, 30, 90),
        torch.randn(30, 5),
    )
    with torch.autocast("cpu", torch.bfloat16):
        out = model(graph, x)
    out.float().sum().backward()
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.float(), model(graph, x), rtol=0.05, atol=0.05)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_second_process_loads_kernels_from_disk_cache():
    script = """
import torch
from gatbench import GATLayer, Graph
from gatbench.ops.attention.cpu import forward_kernels, jit
GATLayer(3, 4)(Graph([0], [1], 2), torch.ones(2, 3))
print(jit.compile_kernel(forward_kernels.make_forward_kernel, 32, 1, 1, 16, 1, 0).cache_hits)
"""
    exec(script)
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "1\n"
