"""The graph preparation for GPUs, run on CPU tensors: lookups that do not wait, and CUDA graph capture."""

import copy
import itertools

import pytest
import torch

from gatbench import accelerate
from gatbench.interop import deferred_graph, graph_cache, prepared_graphs
from gatbench.ops.attention import op
from tests.support.stock_layers import (
    NO_FALLBACK,
    assert_matches_stock,
    make_features,
    make_ring_edges,
    make_stock_layer,
)

pytestmark = NO_FALLBACK


@pytest.fixture
def waits(monkeypatch):
    """Treat the CPU as an asynchronous device. Return a list with an element for each comparison that waits."""
    calls, has_edges = [], prepared_graphs._has_edges
    monkeypatch.setattr(prepared_graphs, "SYNCHRONOUS_DEVICE_TYPE", None)
    monkeypatch.setattr(prepared_graphs, "_has_edges", lambda *arguments: calls.append(1) or has_edges(*arguments))
    return calls


def prepare_edges(edges, call_site=0):
    return prepared_graphs.prepare_graph((edges,), *edges.unbind(), 7, 7, call_site)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_prepare_graph_waits_only_after_version_or_address_changes(dtype, waits):
    edges = make_ring_edges().to(dtype)
    graph = prepare_edges(edges)
    assert prepare_edges(edges) is graph and not waits
    edges.add_(0)
    assert prepare_edges(edges) is prepare_edges(edges) is graph and len(waits) == 1
    for modify in (lambda: edges[0].copy_(edges[0].roll(1)), lambda: setattr(edges, "data", edges.flip(0))):
        modify()
        assert torch.equal(torch.stack(prepare_edges(edges).edges()), edges.long())


@pytest.mark.parametrize("row", [0, 1])
def test_prepare_graph_asserts_after_write_that_bypasses_version_counter(row, waits):
    prepare_edges(edges := make_ring_edges())
    edges.data[row, 3] = 6
    with pytest.raises(RuntimeError, match="increment_version"):
        prepare_edges(edges)
    torch.autograd.graph.increment_version(edges)
    assert prepare_edges(edges).edges()[row][3] == 6


def test_prepare_graph_compares_reused_temporary_at_new_call_site(waits):
    prepare_edges(edges := make_ring_edges(), call_site=1)
    edges.data[0, 3] = 6
    assert prepare_edges(edges, call_site=2).src[3] == 6


def test_prepare_graph_always_compares_inference_tensors(waits):
    with torch.inference_mode():
        prepare_edges(edges := make_ring_edges())
        edges[0, 3] = 6
        assert prepare_edges(edges).src[3] == 6


@pytest.fixture
def captured_graph(monkeypatch):
    """Pretend that a capture is in progress, on the interpreted Triton kernels. Return the module `captured_graph`."""
    pytest.importorskip("triton", reason="Triton is not installed; it exists only for Linux")
    if torch.cuda.is_available():
        pytest.skip("test_cuda.py captures on the GPU")
    from gatbench.interop import captured_graph
    from gatbench.ops.attention.cuda import launch

    monkeypatch.setattr(op, "get_backend", lambda device_type: launch)
    monkeypatch.setattr(captured_graph, "get_capture_id", lambda: (1, 0))
    for module in (graph_cache, deferred_graph):
        monkeypatch.setattr(module, "is_capturing", lambda tensor: True)
    return captured_graph


@pytest.mark.parametrize(
    "name, options",
    [
        ("pyg-gat", {}),
        ("pyg-gat", {"add_self_loops": False}),
        ("pyg-gatv2", {}),
        ("pyg-gatv2", {"edge_dim": 2}),
    ],
)
def test_captured_layer_matches_stock_without_reading_tensors(name, options, captured_graph, monkeypatch):
    monkeypatch.setattr(captured_graph, "get_split_length", lambda edge_count: 2)  # so that there are hubs
    edges = torch.cat([make_ring_edges(5, 3), torch.tensor([[0, 1, 2, 2, 3, 6, 6], [2, 2, 2, 2, 2, 2, 6]])], 1)
    x, stock = make_features(8), make_stock_layer(name, **options)
    edge_attr = make_features(15, 2) if "edge_dim" in options else None
    accelerated = accelerate(copy.deepcopy(stock))
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: pytest.fail("a capture cannot wait for the device"))
    assert_matches_stock(stock, lambda conv: conv(x, edges, edge_attr), [x], accelerated)
    assert edges not in prepared_graphs._GRAPHS and edges in prepared_graphs._CAPTURED_GRAPHS


@pytest.mark.parametrize("self_loops", ["keep", "append", "replace"])
@pytest.mark.parametrize("edge_count, skew", [(0, 1), (300, 1), (3000, 6), (3000, 1000)])
def test_captured_segments_hold_each_edge_once_in_bounded_segments(self_loops, edge_count, skew, captured_graph):
    src, dst = (torch.rand(2, edge_count) ** skew * torch.tensor([[50], [40]])).long()
    pairs = [
        pair for pair in zip(src.tolist(), dst.tolist(), strict=True) if self_loops != "replace" or pair[0] != pair[1]
    ]
    pairs += [] if self_loops == "keep" else [(node, node) for node in range(40)]
    graph = captured_graph.CapturedGraph(src, dst, 50, 40)
    by_dst, by_src = graph.get_segments_by_destination(self_loops), graph.get_segments_by_source(self_loops)
    for segments, step, row_count in ((by_dst, 1, 40), (by_src, -1, 50)):
        table, neighbours = segments.table.tolist(), segments.neighbours.tolist()
        actual = [(neighbour, row)[::step] for row, start, end, _ in table for neighbour in neighbours[start:end]]
        assert sorted(actual) == sorted(pairs) and {row for row, *_ in table} == set(range(row_count))
        assert max(end - start for _, start, end, _ in table) <= 2 * 16 * captured_graph.SEGMENT_LENGTH_FACTOR


def test_captured_graph_is_shared_only_within_one_capture_and_version(captured_graph, monkeypatch):
    edges = make_ring_edges()

    def prepare():
        return prepared_graphs.prepare_captured_graph(edges, *edges.unbind(), 7, 7, 0)

    first = prepare()
    assert prepare() is first
    edges[0, 0] = 5
    assert prepare().src[0] == 5
    capture_ids = itertools.count(2)
    monkeypatch.setattr(captured_graph, "get_capture_id", lambda: (next(capture_ids), 0))
    assert prepare() is not prepare()
    edges[0, 0] = 7
    with pytest.raises(RuntimeError, match="out of range"):
        prepare()
