"""The DGL and PyG baselines compute the same model as the reference."""

from functools import cache

import pytest
import torch
import torch._inductor.config

from gatbench import GAT, Graph, Unsupported
from gatbench.implementations import baselines
from gatbench.implementations.baselines import BASELINES
from gatbench.scores import Score
from gatbench.variants import reference

EAGER_BASELINES = ["dgl", "pyg"]


def make_random_graph(num_src, num_dst, edges=60):
    graph = Graph(torch.randint(num_src, (edges,)), torch.randint(num_dst, (edges,)), num_src, num_dst)
    return graph.with_self_loops()


def make_random_gat(score="gat", heads=(2, 2, 3, 2), residual=True, **options):
    gat = GAT(6, 3, 4, heads, "reference", score, residual=residual, **options).double()
    for parameter in gat.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return gat


def assert_same_model(baseline, gat, graph, x):
    module = baseline.make_model(gat)
    prepared = (
        [baseline.prepare_graph(block) for block in graph] if isinstance(graph, list) else baseline.prepare_graph(graph)
    )
    actual, expected = module(prepared, x), gat(graph, x.to_dense())
    grad_output = torch.randn_like(expected)
    actual.backward(grad_output)
    expected.backward(grad_output)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)
    gradients = {name: parameter.grad for name, parameter in gat.named_parameters()}
    torch.testing.assert_close(baseline.get_gradients(module), gradients, rtol=0, atol=1e-9)
    assert sum(map(torch.numel, module.parameters())) == sum(map(torch.numel, gat.parameters()))


@pytest.mark.parametrize("name", EAGER_BASELINES)
@pytest.mark.parametrize("score", ["gat", "gatv2"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("blocks", [False, True])
def test_baseline_model_matches_reference(name, score, sparse, blocks):
    counts = [20, 14, 14, 9, 4]
    graph = [make_random_graph(*counts[i : i + 2]) for i in range(4)] if blocks else make_random_graph(20, 20)
    x = torch.randn(20, 6, dtype=torch.float64).relu()
    assert_same_model(BASELINES[name], make_random_gat(score), graph, x.to_sparse_csr() if sparse else x)


@pytest.mark.parametrize("name", EAGER_BASELINES)
@pytest.mark.parametrize("score", ["gat", "gatv2"])
def test_baseline_with_linear_residual_matches_reference(name, score):
    gat = make_random_gat(score, (2, 2, 1), "linear")
    assert [layer.residual_map is not None for layer in gat.layers] == [False, True, False]
    assert_same_model(BASELINES[name], gat, make_random_graph(20, 20), torch.randn(20, 6, dtype=torch.float64))


@pytest.mark.parametrize("name", EAGER_BASELINES)
@pytest.mark.parametrize("kind", ["gat", "gatv2"])
@pytest.mark.parametrize("num_dst", [12, 5])
def test_baseline_attend_matches_reference(name, kind, num_dst):
    graph, k = make_random_graph(12, num_dst), (4,) if kind == "gatv2" else ()
    shapes = [(12, 2, *k), (num_dst, 2, *k), (12, 2, 3)] + [(2, 4)] * len(k)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    results = []
    for attend in (BASELINES[name].attend, reference.attend):
        out = attend(graph, *leaves[:3], Score(kind, 0.2, *leaves[3:]), 0.0)
        results.append([out, *torch.autograd.grad(out.square().sum(), leaves)])
    torch.testing.assert_close(*results, rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", EAGER_BASELINES)
@pytest.mark.parametrize("dropout", ["input_dropout", "attention_dropout"])
@pytest.mark.parametrize("sparse", [False, True])
def test_baseline_applies_dropout_only_in_training(name, dropout, sparse):
    baseline, graph, x = BASELINES[name], make_random_graph(20, 20), torch.randn(20, 6, dtype=torch.float64)
    gat = make_random_gat(heads=(2,), **{dropout: 1.0})
    module, features = baseline.make_model(gat), x.to_sparse_csr() if sparse else x
    torch.testing.assert_close(module(baseline.prepare_graph(graph), features), gat.layers[0].bias.expand(20, 3))
    torch.testing.assert_close(module.eval()(baseline.prepare_graph(graph), features), gat.eval()(graph, x))


def test_dgl_graph_is_cached_with_int32_ids_and_every_format():
    graph = make_random_graph(20, 20)
    prepared = BASELINES["dgl"].prepare_graph(graph)
    assert prepared is BASELINES["dgl"].prepare_graph(graph)
    assert prepared.edges.idtype == torch.int32
    assert prepared.edges.formats()["not created"] == []


@pytest.mark.parametrize("name", EAGER_BASELINES)
def test_baseline_step_has_no_host_synchronisation(name):
    baseline = BASELINES[name]
    module, prepared = (
        baseline.make_model(make_random_gat(input_dropout=0.5)),
        baseline.prepare_graph(make_random_graph(20, 20)),
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module(prepared, torch.randn(20, 6, dtype=torch.float64)).sum().backward()
    assert not {event.name for event in profile.events()} & {"aten::item", "aten::nonzero"}


@pytest.mark.parametrize("name", BASELINES)
def test_baseline_with_mlp_score_or_value_dropout_is_unsupported(name):
    with pytest.raises(Unsupported, match="mlp"):
        BASELINES[name].make_model(make_random_gat("mlp"))
    with pytest.raises(Unsupported, match="value_dropout"):
        BASELINES[name].make_model(make_random_gat(value_dropout=0.5))


@pytest.mark.parametrize("name", BASELINES)
def test_baseline_with_sparse_half_precision_on_cpu_is_unsupported(name):
    module, x = BASELINES[name].make_model(make_random_gat().bfloat16()), torch.randn(20, 6).bfloat16().to_sparse_csr()
    with pytest.raises(Unsupported, match="sparse"):
        module(BASELINES[name].prepare_graph(make_random_graph(20, 20)), x)


def test_dgl_with_float16_on_cpu_is_unsupported():
    with pytest.raises(Unsupported, match="float16"):
        BASELINES["dgl"].make_model(make_random_gat().half())


@pytest.fixture
def compiled_graphs(monkeypatch):
    """The graphs that torch.compile captures for `pyg_compiled`. They run uncompiled, because building C++ is slow."""
    captured, original_compile = [], torch.compile

    def record_graph(graph, inputs):
        captured.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: original_compile(function, backend=record_graph, **options)
    )
    monkeypatch.setattr(baselines, "compile_function", cache(baselines.compile_function.__wrapped__))
    return captured


@pytest.mark.parametrize("score, sparse", [("gat", False), ("gat", True), ("gatv2", True), ("dot", True)])
def test_pyg_compiled_captures_one_graph(score, sparse, compiled_graphs):
    x = torch.randn(20, 6, dtype=torch.float64).relu()
    gat = make_random_gat(score, heads=(2, 2))
    assert_same_model(BASELINES["pyg_compiled"], gat, make_random_graph(20, 20), x.to_sparse_csr() if sparse else x)
    assert len(compiled_graphs) == 1


def test_pyg_compiled_with_new_block_sizes_does_not_recompile(compiled_graphs):
    for sources, destinations in [(20, 9), (25, 11)]:
        x = torch.randn(sources, 6, dtype=torch.float64)
        assert_same_model(
            BASELINES["pyg_compiled"], make_random_gat(heads=(2,)), [make_random_graph(sources, destinations)], x
        )
    assert len(compiled_graphs) == 1


def test_pyg_compiled_without_compiler_is_unsupported():
    terms = torch.randn(5, 2)
    options = {"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}
    with torch._inductor.config.patch(options), pytest.raises(Unsupported, match="compiler"):
        BASELINES["pyg_compiled"].attend(
            make_random_graph(5, 5), terms, terms, torch.randn(5, 2, 3), Score("gat", 0.2), 0.0
        )
