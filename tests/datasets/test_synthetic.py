"""Synthetic data sets and graph selection."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gatbench.datasets import generate, load_dataset
from gatbench.errors import InputError, InsufficientMemoryError
from tests.datasets.support import get_edge_pairs


@pytest.mark.parametrize(
    ("name", "recipe", "nodes", "edges", "median", "max_degree"),
    [
        ("cora-like", "cora", 2708, 10_556, 3, 168),
        ("ppi-like", "ppi", 56_944, 1_587_264, 15, 720),
        ("arxiv-like", "arxiv", 169_343, 2_315_598, 6, 13_161),
    ],
)
def test_synthetic_datasets_match_published_size_and_skew(name, recipe, nodes, edges, median, max_degree):
    data = load_dataset(name)
    degrees = data.graph.dst.bincount()
    assert (data.name, data.recipe, data.graph.num_src) == (name, recipe, nodes)
    assert data.graph.num_edges == pytest.approx(edges, rel=0.01)
    assert (degrees.median(), degrees.max()) == pytest.approx((median, max_degree), rel=0.15)


def test_small_graphs_have_equal_sizes_and_split_by_graph():
    data = load_dataset("small-graphs")
    assert data.graph.sizes == (32,) * 512
    assert [graph for nodes in vars(data.split).values() for graph in data.find_graph_indices(nodes)] == list(
        range(512)
    )


@given(st.integers(1, 40), st.floats(0, 1), st.sampled_from(["power-law", "uniform", "star"]), st.integers(1, 4))
def test_generate_returns_simple_symmetric_graphs_of_requested_size(nodes, density, shape, graphs):
    degree = density * (nodes - 1)
    data = generate(nodes, degree, shape, graphs=graphs, features=3, classes=5)
    edges = get_edge_pairs(data)
    assert len(edges) == 2 * graphs * max(round(nodes * degree / 2), (nodes - 1) * (shape == "star"))
    assert sorted((v, u) for u, v in set(edges) if u != v) == edges
    assert shape != "star" or data.graph.dst.bincount(minlength=1).max() == nodes - 1


def test_generate_depends_on_seed_and_skew():
    first, repeated, other = (generate(500, 6, seed=seed) for seed in (1, 1, 2))
    assert first.fingerprint == repeated.fingerprint != other.fingerprint
    max_degrees = [int(generate(2000, 6, skew=skew, features=1).graph.dst.bincount().max()) for skew in (0, 0.5, 1)]
    assert 4 * max_degrees[0] < 2 * max_degrees[1] < max_degrees[2]


def test_generated_labels_are_more_predictable_with_neighbours():
    data = generate(2000, 10, features=16, classes=5)
    x, train, test = data.features, data.split.train, data.split.test

    def compute_nearest_centre_accuracy(x):
        centres = torch.stack([x[train][data.labels[train] == label].mean(0) for label in range(5)])
        return (torch.cdist(x[test], centres).argmin(1) == data.labels[test]).float().mean()

    mean = x.index_add(0, data.graph.dst, x[data.graph.src]) / (data.graph.dst.bincount(minlength=2000)[:, None] + 1)
    assert 0.4 < compute_nearest_centre_accuracy(x) < compute_nearest_centre_accuracy(mean)


@pytest.mark.parametrize(
    "arguments", [(0, 0), (10, 10), (10, float("nan")), (10, 2, "ring"), (10, 2, "star", 1.0), (10**9, 10)]
)
def test_generate_rejects_invalid_arguments(arguments):
    with pytest.raises(InputError):
        generate(*arguments)


def test_generate_rejects_features_larger_than_memory():
    with pytest.raises(InsufficientMemoryError, match="GiB is free"):
        generate(10**8, 1, features=10**5)


def test_select_renumbers_edges_node_data_and_split():
    data = generate(6, 2, graphs=5, features=2, classes=3)
    selected = data.select([4, 0])
    original_nodes = [*range(24, 30), *range(6)]
    assert {(original_nodes[u], original_nodes[v]) for u, v in get_edge_pairs(selected)} == {
        (u, v) for u, v in get_edge_pairs(data) if u in original_nodes
    }
    assert torch.equal(selected.features, data.features[original_nodes]) and torch.equal(
        selected.labels, data.labels[original_nodes]
    )
    assert [nodes.tolist() for nodes in vars(selected.split).values()] == [list(range(6, 12)), [], list(range(6))]
    assert len({data.fingerprint, selected.fingerprint, data.select([0, 4]).fingerprint}) == 3
    for invalid_indices in ([], [5], [-1], [1, 1]):
        with pytest.raises(InputError, match="from 0 to 4"):
            data.select(invalid_indices)


def test_replaced_features_add_modified_suffix():
    assert load_dataset("cora-like", features=np.ones((2708, 2))).name == "cora-like-modified"
