"""Neighbour sampling and layer-wise inference."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gatbench import GAT, Graph
from gatbench.errors import InputError
from gatbench.training import layerwise
from gatbench.training.sampling import Sampler
from gatbench.variants.registry import VARIANTS


def make_irregular_graph(num_nodes=40, num_edges=160, seed=0):
    """Return a graph with duplicate edges, self-loops, a high-degree node, and three last nodes of in-degree 0."""
    rng = np.random.default_rng(seed)
    dst = rng.integers(num_nodes - 3, size=num_edges)
    dst[: num_edges // 4] = 1
    return Graph(rng.integers(num_nodes, size=num_edges), dst, num_nodes)


def count_edges(src, dst):
    return Counter(zip(src.tolist(), dst.tolist(), strict=True))


@pytest.mark.parametrize("self_loops", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_unlimited_fanout_matches_full_graph_output(variant, self_loops):
    graph, x, seed_nodes = make_irregular_graph(), torch.randn(40, 5).double(), torch.tensor([39, 7, 1, 20])
    model = GAT(5, 4, 4, (2, 2, 2), "reference", self_loops=self_loops, residual=True).double()
    expected = model(graph, x)[seed_nodes]
    for layer in model.layers:
        layer.variant = variant
    inputs, blocks = Sampler(graph, [-1, 1000, -1]).sample(seed_nodes)
    torch.testing.assert_close(model(blocks, x[inputs]), expected, rtol=1e-9, atol=1e-9)


@given(
    seed=st.integers(0, 1000),
    fanouts=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    seed_nodes=st.lists(st.integers(0, 39), min_size=1, max_size=8, unique=True),
)
def test_blocks_contain_graph_edges_up_to_fanout(seed, fanouts, seed_nodes):
    graph = make_irregular_graph(seed=seed)
    inputs, blocks = Sampler(graph, fanouts, seed).sample(seed_nodes)
    assert len(inputs.unique()) == len(inputs) == blocks[0].num_src
    assert inputs[: blocks[-1].num_dst].tolist() == seed_nodes
    assert [block.num_dst for block in blocks[:-1]] == [block.num_src for block in blocks[1:]]
    degrees = graph.dst.bincount(minlength=40)
    for block, fanout in zip(blocks, fanouts, strict=True):
        assert count_edges(inputs[block.src], inputs[block.dst]) <= count_edges(graph.src, graph.dst)
        assert block.dst.bincount(minlength=block.num_dst).equal(degrees[inputs[: block.num_dst]].clamp(max=fanout))


def test_samples_are_reproducible_and_uniform():
    star = Graph(range(1, 11), [0] * 10, 11)

    def sample_neighbours(seed, count):
        sampler = Sampler(star, [3], seed)
        return [node for _ in range(count) for node in sampler.sample([0])[0][1:].tolist()]

    assert sample_neighbours(1, 5) == sample_neighbours(1, 5) != sample_neighbours(2, 5)
    counts = Counter(sample_neighbours(0, 300))  # each is binomial: 90 ± 8
    assert len(counts) == 10 and all(55 < count < 125 for count in counts.values())


@pytest.mark.parametrize(
    ("fanouts", "seed_nodes"), [([], [0]), ([0], [0]), ([-2], [0]), ([2], []), ([2], [40]), ([2], [-1]), ([2], [3, 3])]
)
def test_sampler_rejects_invalid_fanouts_and_seed_nodes(fanouts, seed_nodes):
    with pytest.raises(InputError):
        Sampler(make_irregular_graph(), fanouts).sample(seed_nodes)


@pytest.mark.parametrize("score", ["gat", "const", "gatv2", "mlp"])
def test_infer_matches_full_graph_output_within_chunk_limits(score, monkeypatch, tmp_path):
    monkeypatch.setattr(layerwise, "MAX_CHUNK_NODES", 4)
    monkeypatch.setattr(layerwise, "MAX_CHUNK_EDGES", 10)
    graph, nodes = make_irregular_graph(), torch.tensor([39, 7, 1, 20, 2])
    np.save(tmp_path / "x.npy", torch.randn(40, 5).double())
    x = torch.from_numpy(np.load(tmp_path / "x.npy", mmap_mode="c"))
    model = GAT(5, 3, 4, (2, 2, 2), "reference", score, residual=True, input_dropout=0.5).double()
    expected = model.eval()(graph, x)[nodes]
    blocks = []
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda _, arguments: blocks.append(arguments[0]))
    torch.testing.assert_close(layerwise.infer(model.train(), graph, x, nodes), expected, rtol=1e-12, atol=1e-12)
    assert model.training
    assert all(block.num_dst <= 4 and (block.num_edges <= 10 or block.num_dst == 1) for block in blocks)


def test_infer_skips_nodes_outside_receptive_field():
    path = Graph(range(999), range(1, 1000), 1000)
    model, destinations = GAT(2, 2, 2, (1, 1, 1), "reference"), []
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda _, arguments: destinations.append(arguments[0].num_dst))
    layerwise.infer(model, path, torch.randn(1000, 2), torch.tensor([500]))
    assert destinations == [3, 2, 1]


def test_infer_with_repeated_nodes_counts_each_self_loop_once():
    graph, x, nodes = Graph([0, 1, 2, 1], [0, 0, 0, 1], 3), torch.randn(3, 5), torch.tensor([0, 2, 0, 0])
    model = GAT(5, 3, 4, (2, 2), "reference")
    torch.testing.assert_close(layerwise.infer(model, graph, x, nodes), model(graph, x)[nodes])


@pytest.mark.parametrize("nodes", [[], [40], [-2], [True, False], [0.5]], ids=str)
def test_infer_rejects_invalid_nodes(nodes):
    with pytest.raises(InputError, match="nodes must"):
        layerwise.infer(GAT(5, 3, variant="reference"), make_irregular_graph(), torch.randn(40, 5), torch.tensor(nodes))
