"""Reads node data sets in the raw layout of the Open Graph Benchmark (OGB), and calls its evaluator."""

import io
import sys
import zipfile
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch

from gatbench.datasets.builder import SPLIT_NAMES, RawDataset
from gatbench.datasets.download import fetch_file, get_data_directory
from gatbench.datasets.size_checks import check_load_size
from gatbench.errors import InputError, Unsupported
from gatbench.graph import Graph
from gatbench.runtime.imports import import_dgl, import_required

URL = "https://snap.stanford.edu/ogb/data/nodeproppred/arxiv.zip"
MARKER_FILES = ("raw/edge.csv.gz", "raw/data.npz", "raw/triplet-type-list.csv.gz", "raw/edge_index_dict.npz")


def compute_accuracy(predictions: Any, labels: Any) -> float:
    """Compute the accuracy with OGB's evaluator.

    Args:
        predictions: [nodes] predicted class indices.
        labels: [nodes] true class indices.
    Returns:
        The fraction of correct predictions.
    Raises:
        InputError: The shapes differ, or do not have one class per node.
    """
    predicted, true = (torch.as_tensor(classes).detach().cpu().numpy() for classes in (predictions, labels))
    if predicted.size != len(predicted) or predicted.size != true.size or not true.size:
        raise InputError(
            f"predictions and labels need one class per node, got shapes {predicted.shape} and {true.shape}."
        )
    return float(_get_evaluator().eval({"y_pred": predicted.reshape(-1, 1), "y_true": true.reshape(-1, 1)})["acc"])


def download_arxiv(name: str) -> RawDataset:
    """Return ogbn-arxiv under `name`, downloading it if necessary. Raises the errors of `fetch_file`."""
    with zipfile.ZipFile(fetch_file(URL, get_data_directory(), name, "arxiv-like")) as archive:
        return read_ogb(zipfile.Path(archive, "arxiv/"), name)


def read_ogb(directory: Path | zipfile.Path, name: str) -> RawDataset:
    """Read an OGB node data set.

    Args:
        directory: The parent of `raw/` and `split/`, on disk or in an archive.
        name: The data set's name.
    Returns:
        The data, with direction "symmetric": the arxiv recipe needs it, and OGB stores an undirected edge once.
    Raises:
        InputError: The data set is heterogeneous, has several graphs, or has inconsistent sizes.
    """
    if isinstance(directory, zipfile.Path):
        with TemporaryDirectory() as temporary_directory:
            directory.root.extractall(temporary_directory)  # ogb's reader accepts only a directory
            return read_ogb(Path(temporary_directory, directory.at), name)
    raw = directory / "raw"
    if (raw / "data.npz").exists():
        graph, labels = _read_binary_layout(raw)
    elif (raw / "edge.csv.gz").exists():
        graph, labels = _read_csv_layout(raw)
    else:
        raise InputError(
            f"{name} has several types of node, but a GAT supports one. Save one relation as an edge list."
        )
    splits = sorted(path.parent for path in directory.glob("split/*/train.csv.gz"))
    split = None
    if splits:
        files = (splits[0] / f"{subset}.csv.gz" for subset in ("train", "valid", "test"))
        split = {subset: _read_matrix(file).ravel() for subset, file in zip(SPLIT_NAMES, files, strict=True)}
    return RawDataset(
        name,
        Graph(graph["edge_index"][0], graph["edge_index"][1], graph["num_nodes"]),
        graph["node_feat"],
        labels,
        split,
        direction="symmetric",
        edge_features=graph["edge_feat"],
        notes=(f"used the split {splits[0].name!r}, the first of {len(splits)}",) if len(splits) > 1 else (),
    )


def _read_csv_layout(raw: Path) -> tuple[dict[str, Any], np.ndarray | None]:
    """Return the graph dict and the labels from the .csv.gz files."""
    node_counts, edge_counts = (
        _read_matrix(raw / f"num-{kind}-list.csv.gz").ravel().tolist() for kind in ("node", "edge")
    )
    features, labels = raw / "node-feat.csv.gz", raw / "node-label.csv.gz"
    feature_count = _read_matrix(features, row_count=1).size if features.exists() else 0
    _check_size(raw, node_counts, edge_counts, 4 * feature_count * node_counts[0])  # parsed as float64, and copied
    try:
        graph = _call_reader("read_csv_graph_raw", raw)
    except Unsupported:  # ogb is not installed
        x = _read_matrix(features) if feature_count else None
        graph = {"edge_index": _read_matrix(raw / "edge.csv.gz").T, "node_feat": x, "num_nodes": node_counts[0]}
        graph["edge_feat"] = _read_matrix(path) if (path := raw / "edge-feat.csv.gz").exists() else None
    if (edge_count := graph["edge_index"].shape[1]) != edge_counts[0]:
        raise InputError(
            f"{raw / 'edge.csv.gz'} has {edge_count:,} edges, but num-edge-list.csv.gz declares {edge_counts[0]:,}."
        )
    return graph, _read_matrix(labels) if labels.exists() else None


def _read_binary_layout(raw: Path) -> tuple[dict[str, Any], np.ndarray | None]:
    """Return the graph dict and the labels from the .npz files."""
    with np.load(raw / "data.npz") as arrays:
        size = sum(member.file_size for member in arrays.zip.infolist())
        _check_size(raw, arrays["num_nodes_list"].tolist(), arrays["num_edges_list"].tolist(), size // 4)
    labels = raw / "node-label.npz"
    return _call_reader("read_binary_graph_raw", raw), np.load(labels)["node_label"] if labels.exists() else None


def _check_size(raw: Path, node_counts: list[int], edge_counts: list[int], value_count: int) -> None:
    """Check that the data set is a single graph that fits in memory."""
    if len(node_counts) != 1:
        raise InputError(
            f"{raw} contains {len(node_counts):,} graphs. Of OGB's data sets, only those for nodes can be read."
        )
    check_load_size(str(raw), node_counts[0], edge_counts[0], value_count)


def _read_matrix(path: Path, row_count: int | None = None) -> np.ndarray:
    """Read a CSV file without a header as a matrix."""
    return pd.read_csv(path, header=None, nrows=row_count).to_numpy()


def _call_reader(reader: str, raw: Path) -> dict[str, Any]:
    """Call an ogb reader silently. NodePropPredDataset fails on its second load, and can delete the directory."""
    read = getattr(_import_ogb("io.read_graph_raw"), reader)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return read(str(raw))[0]


@cache
def _get_evaluator() -> Any:
    """Return OGB's evaluator for ogbn-arxiv, whose metric is accuracy."""
    with suppress(Unsupported):
        import_dgl()  # otherwise ogb imports DGL without the compatibility patches
    return _import_ogb("nodeproppred").Evaluator("ogbn-arxiv")


def _import_ogb(module: str) -> Any:
    """Import a submodule of ogb without network access."""
    # With `outdated` importable, ogb queries the network for its latest version.
    sys.modules.setdefault("outdated", None)  # type: ignore[arg-type]
    return import_required(f"ogb.{module}", "ogb")
