"""The plots of a trained model."""

from dataclasses import replace

import matplotlib.image
import numpy as np
import pytest
import scipy.stats
import torch

from gatbench import GATLayer, Graph
from gatbench.datasets import generate
from gatbench.errors import InputError
from gatbench.training import plots, train

GRAPH = Graph([1, 2, 3, 0], [0, 0, 0, 1], 4)


@pytest.fixture
@torch.no_grad()
def attention():
    return GATLayer(3, 2, heads=2, variant="reference")(GRAPH, 3 * torch.randn(4, 3), return_attention=True)[1]


def test_compute_entropies_matches_scipy(attention):
    learned, uniform = plots.compute_entropies(attention)
    expected = [scipy.stats.entropy(attention.weights[attention.dst == node], base=2) for node in range(4)]
    np.testing.assert_allclose(learned, np.array(expected), atol=1e-6)
    assert uniform.tolist() == [2, 1, 0, 0]


def test_plot_neighbourhood_labels_edges_with_weights(attention):
    figure = plots.plot_neighbourhood(attention, torch.tensor([10, 11, 12, 13]), np.ones((4, 4)))
    for axes, weights in zip(figure.axes, attention.to_dense()[0, :, 0].tolist(), strict=True):
        texts = [text.get_text() for text in axes.texts]
        expected = {name: f"{weight:.3g}" for name, weight in zip(("itself", "11", "12", "13"), weights, strict=True)}
        assert dict(zip(texts[1::2], texts[::2], strict=True)) == expected


def test_train_writes_four_plots_from_node_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "MAX_NODES", 25)
    dataset = replace(generate(100, 6, "star", features=4, classes=3), name=r"$\nonsense{$")
    max_degree_node = int(dataset.graph.dst.bincount().argmax())
    train(dataset, "reference", layers=2, heads=1, width=4, epochs=3, pictures=tmp_path / "new", node=max_degree_node)
    for name in ("learning_curves", "neighbourhood", "entropy", "embedding"):
        assert matplotlib.image.imread(tmp_path / "new" / f"{name}.png")[..., :3].std() > 0.02
    with pytest.raises(InputError, match=r"node must be from 0 to 99 .* got 100"):
        train(dataset, pictures=tmp_path, node=100)
