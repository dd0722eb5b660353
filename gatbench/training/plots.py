"""Four plots of a trained model: learning curves, one node's attention weights, attention entropy and an embedding."""

import math
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor

from gatbench.datasets import Dataset
from gatbench.errors import InputError
from gatbench.nn.attention_weights import Attention
from gatbench.nn.model import GAT
from gatbench.training.early_stopping import History
from gatbench.training.layerwise import infer
from gatbench.training.metrics import get_metric_name
from gatbench.training.sampling import build_in_edge_index, make_block

MAX_NODES = 3000  # larger graphs are represented by a random sample of this many nodes
MAX_HEADS = 8
MAX_NEIGHBOURS = 12
PREFERRED_DEGREE = 7  # of the default node: few enough edges for legible labels
SUBPLOT_COLUMNS = 4
PRIMARY_COLOUR, ACCENT_COLOUR, MUTED_COLOUR = "#1f5fa8", "#d9730d", "#9a9a9a"


class ModelPlotter:
    """Writes the four plots. Construct it before training, so that invalid arguments fail early.

    Args:
        output_directory: The directory for the PNG files. It is created if necessary.
        dataset: The data set that the model is trained on.
        node: The index of the node whose neighbourhood is plotted. By default, one with about 7 incoming edges.
    Raises:
        InputError: If `node` is not a node of `dataset`.
    """

    def __init__(self, output_directory: Path, dataset: Dataset, node: int | None = None) -> None:
        num_nodes = dataset.graph.num_src
        if node is not None and not 0 <= node < num_nodes:
            raise InputError(f"node must be from 0 to {num_nodes - 1:,} for {dataset.name}, got {node}.")
        output_directory.mkdir(parents=True, exist_ok=True)
        self.output_directory, self.dataset = output_directory, dataset
        self.in_edges = dataset.graph.cached(build_in_edge_index)
        nodes = torch.from_numpy(np.random.default_rng(0).choice(num_nodes, min(num_nodes, MAX_NODES), replace=False))
        if node is None:
            node = int(nodes[(self.in_edges.get_degrees(nodes) - PREFERRED_DEGREE).abs().argmin()])
        self.nodes = torch.cat([torch.tensor([node]), nodes[nodes != node]])

    @torch.no_grad()
    def write_plots(self, model: GAT, history: History) -> None:
        """Write `learning_curves.png`, `neighbourhood.png`, `entropy.png` and `embedding.png`.

        Args:
            model: The trained model, in evaluation mode. It is moved to the CPU.
            history: The epochs of its run.
        """
        dataset, model = self.dataset, model.cpu()
        sources, block = make_block(self.nodes, *self.in_edges.get_edges(self.nodes))
        inputs = [dataset.features.index_select(0, sources)]
        inputs += [
            infer(model, dataset.graph, dataset.features, sources, depth) for depth in range(1, len(model.layers))
        ]
        layer_results = (model.apply_layer(index, block, x, True) for index, x in enumerate(inputs))
        outputs, attentions = zip(*layer_results, strict=True)
        colours, colour_meaning = _make_node_colours(dataset.labels[sources], dataset.classes)
        sample_note = f", {len(self.nodes):,} of its nodes" if len(self.nodes) < dataset.graph.num_src else ""
        figures = {
            "learning_curves": (plot_learning_curves(history, get_metric_name(dataset.labels)), ": learning curves"),
            "neighbourhood": (
                plot_neighbourhood(attentions[0], sources, colours),
                f": what node {int(sources[0])} attends to in the first layer\nColour is {colour_meaning}",
            ),
            "entropy": (plot_entropy(list(attentions)), f"{sample_note}: entropy of each node's attention"),
            "embedding": (
                plot_embedding(outputs[0], attentions[0], colours),
                f"{sample_note}: t-SNE of the first layer's output\n"
                f"Colour is {colour_meaning}; a line's width is its attention",
            ),
        }
        for name, (figure, title) in figures.items():
            figure.suptitle(dataset.name + title, parse_math=False)
            figure.savefig(self.output_directory / f"{name}.png", dpi=110)


def _make_node_colours(labels: Tensor, classes: int) -> tuple[np.ndarray, str]:
    """Return RGBA colours [nodes, 4] for `labels`, and a description of the quantity that they encode."""
    if labels.ndim > 1:
        label_counts = labels.sum(1).numpy()
        return colormaps["viridis"](label_counts / max(label_counts.max(), 1)), "the number of labels"
    palette = colormaps["tab10"] if classes <= 10 else colormaps["turbo"].resampled(classes)
    return palette(labels.numpy()), "the class"


def plot_learning_curves(history: History, metric_name: str) -> Figure:
    """Return a figure of the losses and the metric `metric_name` in `history`, with the best epoch marked."""
    figure = Figure((10, 3.6), layout="constrained")
    loss_axes, metric_axes = figure.subplots(1, 2)
    train_losses, validation_losses, validation_metrics = zip(*history.epochs, strict=True)
    epochs = range(1, len(history.epochs) + 1)
    loss_axes.plot(epochs, train_losses, color=MUTED_COLOUR, linewidth=0.8, label="training")
    loss_axes.plot(epochs, validation_losses, color=PRIMARY_COLOUR, label="validation")
    metric_axes.plot(epochs, validation_metrics, color=PRIMARY_COLOUR, label="validation")
    for axes, name in ((loss_axes, "loss"), (metric_axes, metric_name.replace("_f", "-F"))):
        label = f"weights kept ({history.best_epoch})"
        axes.axvline(history.best_epoch, color=ACCENT_COLOUR, linestyle="--", label=label)
        axes.set(xlabel="epoch", ylabel=name)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend()
    return figure


def plot_neighbourhood(attention: Attention, node_ids: Tensor, colours: np.ndarray) -> Figure:
    """Plot the incoming edges of a block's first destination, labelled with their attention weights.

    Args:
        attention: One layer's attention on the block.
        node_ids: The ids [num_src] of the block's sources in the whole graph.
        colours: Their RGBA colours [num_src, 4].
    Returns:
        A figure with one subplot for each head.
    """
    edge_mask = attention.dst == 0
    src, weights = attention.src[edge_mask], attention.weights[edge_mask, :MAX_HEADS]
    top_edges = weights.mean(1).topk(min(len(src), MAX_NEIGHBOURS)).indices.sort().values
    angles = np.linspace(0, 2 * np.pi, len(top_edges), endpoint=False)
    positions = np.stack([np.sin(angles), np.cos(angles)], 1)
    column_count = min(weights.shape[1], SUBPLOT_COLUMNS)
    row_count = math.ceil(weights.shape[1] / column_count)
    figure = Figure((max(3 * column_count, 6.5), 3.1 * row_count + 0.9), layout="constrained")
    text_box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    for head, alphas in enumerate(weights[top_edges].T.tolist()):
        axes = figure.add_subplot(row_count, column_count, head + 1, xlim=(-1.55, 1.55), ylim=(-1.4, 1.4), aspect=1)
        for (x, y), alpha, source in zip(positions, alphas, src[top_edges].tolist(), strict=True):
            line_width = 0.3 + 6 * alpha / float(weights.max())
            axes.plot([x, 0], [y, 0], color=MUTED_COLOUR, linewidth=line_width, zorder=0)
            rotation = (math.degrees(math.atan2(y, x)) + 89) % 180 - 89  # along the edge, but never upside down
            label = f"{alpha:.3g}"
            axes.text(0.56 * x, 0.56 * y, label, ha="center", va="center", size=8, bbox=text_box, rotation=rotation)
            name = "itself" if source == 0 else str(int(node_ids[source]))
            axes.text(1.36 * x, 1.24 * y, name, ha="center", va="center", size=8)
        xs, ys = np.vstack([positions, (0, 0)]).T
        axes.scatter(xs, ys, s=170, c=colours[[*src[top_edges].tolist(), 0]], edgecolors="white")
        axes.set_title(f"head {head + 1}", size=10)
        axes.set_axis_off()
    subset_note = f"The {len(top_edges)} largest of {len(src):,} weights. " if len(top_edges) < len(src) else ""
    figure.supxlabel(f"{subset_note}Uniform attention would give each {1 / len(src):.3g}.", size=10)
    return figure


def compute_entropies(attention: Attention) -> tuple[Tensor, Tensor]:
    """Compute H_v = -Σ_u α_uv · log2(α_uv) for each destination v of `attention`.

    Returns:
        The entropy in bits of the attention weights [num_dst, heads], and that of uniform weights [num_dst].
    """
    edge_terms = torch.special.entr(attention.weights) / math.log(2)
    num_dst = attention.graph.num_dst
    learned = edge_terms.new_zeros(num_dst, edge_terms.shape[1]).index_add(0, attention.dst, edge_terms)
    return learned, attention.dst.bincount(minlength=num_dst).clamp(min=1).log2()


def plot_entropy(attentions: list[Attention]) -> Figure:
    """Return a figure with histograms of learned and uniform entropy, for each head of each layer in `attentions`."""
    subplots = [
        (layer, head, learned[:, head], uniform)
        for layer, (learned, uniform) in enumerate(map(compute_entropies, attentions), 1)
        for head in range(min(learned.shape[1], MAX_HEADS))
    ]
    row_count, column_count = math.ceil(len(subplots) / SUBPLOT_COLUMNS), min(SUBPLOT_COLUMNS, len(subplots))
    figure, first_axes = Figure((11, 1.9 * row_count + 1.1), layout="constrained"), None
    for index, (layer, head, learned, uniform) in enumerate(subplots):
        axes = figure.add_subplot(row_count, column_count, index + 1, sharex=first_axes, sharey=first_axes)
        first_axes = first_axes or axes
        # Offset the bin edges from log2 of an integer, so that rounding cannot put equal entropies in different bins.
        bins = (np.arange(-0.13, float(uniform.max()) + 0.25, 0.25)).tolist()
        axes.hist(uniform.numpy(), bins, color="#cfcfcf", label="uniform")
        axes.hist(learned.numpy(), bins, color=PRIMARY_COLOUR, histtype="step", linewidth=1.3, label="learned")
        mean_difference = abs(float((uniform - learned).mean()))
        axes.set_title(f"layer {layer}, head {head + 1}: {mean_difference:.2g} lower", size=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.supxlabel("Entropy in bits. Titles compare the mean with that of uniform attention.", size=10)
    figure.supylabel("nodes", size=10)
    return figure


def plot_embedding(hidden: Tensor, attention: Attention, colours: np.ndarray) -> Figure:
    """Plot a t-SNE embedding of a layer's output, as in the paper.

    Args:
        hidden: The layer's output [num_dst, features].
        attention: The layer's attention. An edge's line width is its mean weight over the heads.
        colours: The RGBA colours [num_src, 4] of the block's sources.
    Returns:
        A figure of the destinations and the edges between them.
    """
    num_dst = len(hidden)
    points = TSNE(perplexity=min(30, (num_dst - 1) / 3), init="random", random_state=0).fit_transform(hidden.numpy())
    edge_mask = (attention.src < num_dst) & (attention.src != attention.dst)
    lines = np.stack([points[attention.src[edge_mask].numpy()], points[attention.dst[edge_mask].numpy()]], 1)
    line_widths = attention.weights[edge_mask].mean(1).tolist()
    figure = Figure((8, 7.5), layout="constrained")
    axes = figure.add_subplot()
    axes.add_collection(LineCollection(list(lines), linewidths=line_widths, colors="black", alpha=0.25, zorder=0))
    axes.scatter(points[:, 0], points[:, 1], s=14, c=colours[:num_dst], linewidths=0)
    axes.set_axis_off()
    return figure
