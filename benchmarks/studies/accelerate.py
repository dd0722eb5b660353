"""Times the training steps of unmodified DGL and PyG models, before and after `accelerate`.

python benchmarks/studies/accelerate.py [DATASET] [--device cuda] [--out FILE.csv]
"""

import copy
import itertools
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import click
import pandas as pd
import torch
from torch import Tensor, nn

from gatbench import Graph, Unsupported, accelerate, import_pyg, load_dataset
from gatbench.datasets import generate
from gatbench.datasets.dataset import Dataset
from gatbench.errors import GatbenchError
from gatbench.interop import StockLayerWarning
from gatbench.runtime.devices import find_device, measure_seconds
from gatbench.runtime.imports import import_dgl
from gatbench.training.recipes import compute_loss
from gatbench.verify.tolerance import compute_relative_error

SMALL_GRAPH_SIZES = {  # (nodes of a graph, mean degree, graphs)
    "molecule-sized graph": (25, 2, 1),
    "superpixels-sized graph": (120, 8, 1),
    "batch of 64 molecule-sized graphs": (25, 2, 64),
    "subgraph-sized graph": (2000, 5, 1),
}
SMALL_GRAPH_FEATURES, SMALL_GRAPH_CLASSES = 32, 8
SMALL_GRAPH_MAX_STEPS = 300
EDGE_FEATURES = 8  # random ones, the same for both models
TOLERANCE = 1e-3  # in float32, relative to the largest element


class _LibraryModel(NamedTuple):
    """A library's model, the converter to its graph type, and `forward(model, library_graph, x, edge_attr)`."""

    model: nn.Module
    convert_graph: Callable[[Graph], Any]
    forward: Callable[[Any, Any, Tensor, Tensor | None], Tensor]
    edge_feature_count: int = 0


def _build_pyg_model(feature_count: int, class_count: int, score: str, edge_feature_count: int) -> _LibraryModel:
    """Build three layers of four heads: `torch_geometric.nn.GAT`, or for the dot score `TransformerConv` layers."""
    pyg, options = import_pyg().nn, {"heads": 4, "edge_dim": edge_feature_count or None}
    if score == "dot":
        layers = [pyg.TransformerConv(feature_count, 32, **options), pyg.TransformerConv(128, 32, **options)]
        model = nn.ModuleList([*layers, pyg.TransformerConv(128, class_count, concat=False, **options)])
    else:
        model = pyg.GAT(feature_count, 128, 3, class_count, v2=score == "gatv2", **options)

    def run_layers(model: Any, edge_index: Tensor, x: Tensor, edge_attr: Tensor | None) -> Tensor:
        if score != "dot":
            return model(x, edge_index, edge_attr=edge_attr)
        for layer in model[:-1]:
            x = layer(x, edge_index, edge_attr).relu()
        return model[-1](x, edge_index, edge_attr)

    return _LibraryModel(model, lambda graph: torch.stack([graph.src, graph.dst]), run_layers, edge_feature_count)


def _build_dgl_model(feature_count: int, class_count: int, score: str, edge_feature_count: int) -> _LibraryModel:
    """Build a three-layer model like that of DGL's GAT example, which uses self-loops and int32 node ids."""
    dgl, elu = import_dgl(), nn.functional.elu
    sizes = [(feature_count, 32, 4), (128, 32, 4), (128, class_count, 1)]
    if edge_feature_count and score != "gat":
        raise Unsupported(f"DGL has no {score} layer with edge features.")
    if edge_feature_count:
        layers = [dgl.nn.EdgeGATConv(size, edge_feature_count, *head_sizes) for size, *head_sizes in sizes]
    else:
        conv = {"gat": dgl.nn.GATConv, "gatv2": dgl.nn.GATv2Conv, "dot": dgl.nn.DotGatConv}[score]
        layers = [conv(*layer_sizes) for layer_sizes in sizes]
    for layer in layers[:-1]:
        layer.activation = elu  # as the constructor's argument does; DotGatConv has none, and ignores it

    def convert_graph(graph: Graph) -> Any:
        graph.as_dgl()  # raises Unsupported if this DGL build cannot use the graph's device
        graph = graph.with_self_loops()
        return dgl.graph((graph.src.int(), graph.dst.int()), num_nodes=graph.num_src)

    def run_layers(model: Any, dgl_graph: Any, x: Tensor, edge_attr: Tensor | None) -> Tensor:
        edge_arguments = () if edge_attr is None else (edge_attr,)
        for layer in model[:-1]:
            x = layer(dgl_graph, x, *edge_arguments).flatten(1)
            x = elu(x) if score == "dot" else x
        return model[-1](dgl_graph, x, *edge_arguments).mean(1)

    return _LibraryModel(nn.ModuleList(layers), convert_graph, run_layers, edge_feature_count)


def _measure_speedup(
    library_model: _LibraryModel, dataset: Dataset, has_new_graphs: bool, step_count: int, device: torch.device
) -> dict[str, float]:
    """Time interleaved steps of the stock and accelerated models. Return the medians, their ratio and the error.

    With `has_new_graphs`, each graph's nodes are renumbered before each step, so that nothing cached is reused.
    """
    stock_model, convert_graph, forward, edge_feature_count = library_model
    models = {"stock": stock_model.to(device), "accelerated": accelerate(copy.deepcopy(stock_model))}
    optimizers = {name: torch.optim.Adam(model.parameters(), fused=True) for name, model in models.items()}
    graph, x, labels = dataset.graph.to(device), dataset.features.to(device), dataset.labels.to(device)

    def run_step(name: str, library_graph: Any) -> None:
        optimizers[name].zero_grad()
        compute_loss(forward(models[name], library_graph, x, edge_attr), labels).backward()
        optimizers[name].step()

    library_graph = convert_graph(graph)
    edge_count = library_graph.shape[1] if isinstance(library_graph, Tensor) else library_graph.num_edges()
    edge_attr = torch.randn(edge_count, edge_feature_count, device=device) if edge_feature_count else None
    outputs_and_gradients = {}
    for name, model in models.items():  # this also warms up both models
        output = forward(model, library_graph, x, edge_attr)
        compute_loss(output, labels).backward()
        gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        outputs_and_gradients[name] = (output.detach(), gradients)
    error = max(map(compute_relative_error, outputs_and_gradients["accelerated"], outputs_and_gradients["stock"]))
    if not error <= TOLERANCE:
        raise click.ClickException(
            f"The relative error of the accelerated outputs and gradients must be at most {TOLERANCE}, got {error:.1e}."
        )

    graph_ranges = list(zip(graph.sizes, itertools.accumulate(graph.sizes, initial=0), strict=False))
    samples: dict[str, list[float]] = {name: [] for name in models}
    for _, name in itertools.product(range(step_count), models):
        if has_new_graphs:
            node_ids = torch.cat([torch.randperm(size) + start for size, start in graph_ranges]).to(device)
            library_graph = convert_graph(Graph(node_ids[graph.src], node_ids[graph.dst], graph.num_src))
        samples[name].append(measure_seconds(partial(run_step, name, library_graph), device))
    seconds = {f"{name}_seconds": statistics.median(values) for name, values in samples.items()}
    return seconds | {"speedup": seconds["stock_seconds"] / seconds["accelerated_seconds"], "error": error}


@click.command()
@click.argument("source", metavar="[DATASET]", default="arxiv-like")
@click.option("--device", "device_name", default="cpu", show_default=True)
@click.option(
    "--score",
    "scores",
    type=click.Choice(["gat", "gatv2", "dot"]),
    multiple=True,
    default=["gat", "dot"],
    show_default=True,
)
@click.option(
    "--edge-features",
    "edge_feature_counts",
    type=click.IntRange(0),
    multiple=True,
    default=[0, EDGE_FEATURES],
    show_default=True,
)
@click.option("--steps", type=click.IntRange(1), default=3, show_default=True, help="Timed steps on DATASET.")
@click.option("--out", type=click.Path(dir_okay=False, writable=True), help="Also write the rows to this CSV file.")
def run_study(
    source: str,
    device_name: str,
    scores: tuple[str, ...],
    edge_feature_counts: tuple[int, ...],
    steps: int,
    out: str | None,
) -> None:
    """Time stock and accelerated training steps on DATASET, then with a new small graph in each step.

    --score and --edge-features can be repeated. The dot score runs PyG's TransformerConv and DGL's DotGatConv.
    """
    # Otherwise a layer that `accelerate` left unchanged would be timed as accelerated.
    warnings.simplefilter("error", StockLayerWarning)
    try:
        device, dataset = find_device(device_name), load_dataset(source)
    except GatbenchError as error:
        raise click.ClickException(str(error)) from error
    cases = [(dataset.name, dataset, False, steps)]
    for name, (node_count, degree, graph_count) in SMALL_GRAPH_SIZES.items():
        sizes = {"graphs": graph_count, "features": SMALL_GRAPH_FEATURES, "classes": SMALL_GRAPH_CLASSES}
        dataset = generate(node_count, degree, "uniform", **sizes)
        step_count = SMALL_GRAPH_MAX_STEPS * 400 // max(dataset.graph.num_src, 400)  # fewer steps above 400 nodes
        cases.append((f"new {name} each step", dataset, True, step_count))

    rows = []
    for case, score, edge_feature_count in itertools.product(cases, scores, edge_feature_counts):
        case_name, dataset, has_new_graphs, step_count = case
        for library, build_model in {"DGL": _build_dgl_model, "PyG": _build_pyg_model}.items():
            click.echo(f"{library}: {case_name}, {score}, {edge_feature_count} edge features", err=True)
            torch.manual_seed(0)
            try:
                library_model = build_model(dataset.features.shape[1], dataset.classes, score, edge_feature_count)
                timings = _measure_speedup(library_model, dataset, has_new_graphs, step_count, device)
            except Unsupported as reason:
                click.echo(f"  skipped: {reason}", err=True)
                continue
            sizes = {"nodes": dataset.graph.num_src, "edges": dataset.graph.num_edges, "steps": step_count}
            rows.append(
                {
                    "case": case_name,
                    "library": library,
                    "score": score,
                    "edge_features": edge_feature_count,
                    **sizes,
                    **timings,
                }
            )
    frame = pd.DataFrame(rows)
    click.echo(frame.to_markdown(index=False, floatfmt=".3g"))
    click.echo(f"\n{device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    if out:
        frame.to_csv(out, index=False)


if __name__ == "__main__":
    run_study()
