"""Accelerated models on a GPU: results, device synchronization, CUDA graphs and compilation."""

import copy
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from torch_geometric import nn as pyg

from gatbench import accelerate

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.filterwarnings("error::gatbench.interop.StockLayerWarning"),
]
NODES, EDGES, FEATURES, EDGE_FEATURES = 300, 4000, 16, 3
LAYERS = {
    "gat": lambda: pyg.GATConv(FEATURES, 8, 2),
    "gat-no-loops": lambda: pyg.GATConv(FEATURES, 8, 2, add_self_loops=False),
    "gat-edges": lambda: pyg.GATConv(FEATURES, 8, 2, edge_dim=EDGE_FEATURES),
    "gatv2": lambda: pyg.GATv2Conv(FEATURES, 8, 2),
    "gatv2-edges": lambda: pyg.GATv2Conv(FEATURES, 8, 2, edge_dim=EDGE_FEATURES),
    "transformer-edges": lambda: pyg.TransformerConv(FEATURES, 8, 2, edge_dim=EDGE_FEATURES),
}


class TwoLayerModel(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.first, self.second = LAYERS[name](), LAYERS[name]()

    def forward(self, x, edge_index, edge_attr):
        edge_attr = edge_attr if self.first.edge_dim else None
        return self.second(self.first(x, edge_index, edge_attr).tanh(), edge_index, edge_attr)


def make_models(name):
    stock = TwoLayerModel(name).to("cuda", torch.float64)
    return stock, accelerate(copy.deepcopy(stock))


def make_inputs(node_count=NODES, edge_count=EDGES):
    """Return features, and edges with hubs in both directions, duplicates and self-loops."""
    edge_index = (torch.rand(2, edge_count, device="cuda") ** 4 * node_count).long().clamp(max=node_count - 1)
    options = {"device": "cuda", "dtype": torch.float64}
    return torch.randn(node_count, FEATURES, **options), edge_index, torch.randn(edge_count, EDGE_FEATURES, **options)


def run_step(model, inputs):
    out = model(*inputs)
    return [out.detach(), *torch.autograd.grad(out.sin().sum(), list(model.parameters()))]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture_step(model, inputs):
    """Return a CUDA graph of a training step, and the tensors that it writes."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            run_step(model, inputs)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run_step(model, inputs)
    return graph, results


@pytest.mark.parametrize("name", LAYERS)
def test_unchanged_edges_need_no_synchronization_and_changed_edges_are_prepared_again(name):
    (stock, accelerated), inputs = make_models(name), make_inputs()
    for _ in range(2):
        run_step(accelerated, inputs)
        with forbid_synchronization():
            actual = run_step(accelerated, inputs)
        assert_close(actual, run_step(stock, inputs))
        inputs[1].copy_(make_inputs()[1])


def test_edges_changed_in_inference_mode_are_prepared_again():
    stock, accelerated = make_models("gat")
    with torch.inference_mode():
        inputs = make_inputs()
        for _ in range(2):
            assert_close(accelerated(*inputs), stock(*inputs))
            inputs[1].copy_(make_inputs()[1])


def test_write_that_bypasses_version_counter_fails_device_assertion():
    script = """
import torch, gatbench
conv = gatbench.accelerate(gatbench.import_pyg().nn.GATConv(4, 4).cuda())
x, edge_index = torch.randn(9, 4).cuda(), torch.randint(8, (2, 30)).cuda()
conv(x, edge_index).sum().item()
print("first call", flush=True)
edge_index.data[0, 0] += 1
conv(x, edge_index).sum().item()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode and "first call" in result.stdout and "assert" in result.stderr.lower(), result.stderr


@pytest.mark.parametrize("name", LAYERS)
def test_cuda_graph_replay_matches_stock_with_new_features_and_edges(name):
    (stock, accelerated), inputs = make_models(name), make_inputs()
    graph, results = capture_step(accelerated, inputs)
    for _ in range(3):
        graph.replay()
        assert_close(results, run_step(stock, inputs))
        assert_close(run_step(accelerated, inputs), run_step(stock, inputs))
        for tensor, replacement in zip(inputs, make_inputs(), strict=True):
            tensor.copy_(replacement)


def test_second_capture_does_not_depend_on_first():
    (stock, accelerated), inputs = make_models("gat"), make_inputs()
    captures = []
    run_step(accelerated, inputs)
    for _ in range(2):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), torch.no_grad():
            captures.append((graph, accelerated(*inputs)))
    inputs[1].copy_(make_inputs()[1])
    graph, out = captures[1]
    graph.replay()
    assert_close(out, stock(*inputs))


def test_cuda_graph_replays_draw_new_dropout_masks():
    conv, inputs = accelerate(pyg.GATConv(FEATURES, 8, 2, dropout=0.5).to("cuda", torch.float64)), make_inputs()[:2]
    graph, results = capture_step(conv, inputs)
    graph.replay()
    first = results[0].clone()
    graph.replay()
    assert first.isfinite().all() and not torch.equal(first, results[0])


@pytest.mark.parametrize("name", ["gat", "transformer-edges"])
def test_compiled_model_matches_stock_without_synchronization(name):
    torch.compiler.reset()
    stock, accelerated = make_models(name)
    compiled = torch.compile(accelerated, fullgraph=True, dynamic=True)
    for inputs in (make_inputs(), make_inputs(NODES + 11, EDGES + 7)):
        for _ in range(2):
            run_step(compiled, inputs)
            with forbid_synchronization():
                actual = run_step(compiled, inputs)
            assert_close(actual, run_step(stock, inputs))
            inputs[1].copy_(inputs[1].flip(0))


def test_model_compiled_with_reduce_overhead_matches_stock():
    torch.compiler.reset()
    stock, accelerated = make_models("gat")
    compiled = torch.compile(accelerated, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = make_inputs()
        assert_close(run_step(compiled, inputs), run_step(stock, inputs))


def test_captured_compiled_model_matches_stock_with_new_edges():
    torch.compiler.reset()
    (stock, accelerated), inputs = make_models("gat"), make_inputs()
    graph, results = capture_step(torch.compile(accelerated, fullgraph=True), inputs)
    inputs[1].copy_(make_inputs()[1])
    graph.replay()
    assert_close(results, run_step(stock, inputs))


@pytest.mark.parametrize("name", ["gat", "transformer-edges"])
def test_autocast_output_has_stock_dtype(name):
    stock, accelerated = (model.float() for model in make_models(name))
    x, edge_index, edge_attr = make_inputs()
    with torch.autocast("cuda", torch.float16):
        actual, expected = (model(x.float(), edge_index, edge_attr.float()) for model in (accelerated, stock))
    torch.testing.assert_close(actual, expected, rtol=2**-6, atol=2**-6)
