"""Reads the protein-protein interaction (PPI) graphs, in the layout of DGL's ppi.zip."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np

from gatbench.datasets.builder import SPLIT_NAMES, RawDataset
from gatbench.datasets.download import fetch_file, get_data_directory
from gatbench.datasets.edges import orient_edges
from gatbench.errors import InputError
from gatbench.graph import Graph

URL = "https://data.dgl.ai/dataset/ppi.zip"
MARKER_FILE = "train_graph.json"
_NON_NUMERIC_BYTES = bytes(set(range(256)) - set(b"0123456789-,"))


def download_ppi(name: str) -> RawDataset:
    """Return PPI under `name`, downloading it if necessary. Raises the errors of `fetch_file`."""
    with zipfile.ZipFile(fetch_file(URL, get_data_directory(), name, "ppi-like")) as archive:
        return read_ppi(zipfile.Path(archive), name)


def read_ppi(directory: Path | zipfile.Path, name: str) -> RawDataset:
    """Read a data set in PPI's layout.

    Args:
        directory: The location of the train, valid and test files, on disk or in an archive.
        name: The data set's name.
    Returns:
        The graphs as one batch, in the order train, validation, test. Edges between graphs are dropped.
    Raises:
        InputError: The files of a subset have different row counts.
    """
    graphs, features, labels, dropped_count = [], [], [], 0
    for subset in ("train", "valid", "test"):
        x, y, graph_ids = (_read_array(directory / f"{subset}_{kind}.npy") for kind in ("feats", "labels", "graph_id"))
        if not len(x) == len(y) == len(graph_ids):
            raise InputError(f"The {subset} files of {name} have {len(x):,}, {len(y):,} and {len(graph_ids):,} rows.")
        links = _parse_links((directory / f"{subset}_graph.json").read_bytes(), len(graph_ids))
        src, dst = links.src.numpy(), links.dst.numpy()
        is_internal = graph_ids[src] == graph_ids[dst]
        order = np.argsort(graph_ids, kind="stable")
        new_indices, sizes = np.argsort(order), np.unique(graph_ids, return_counts=True)[1].tolist()
        graphs.append(Graph(new_indices[src[is_internal]], new_indices[dst[is_internal]], len(graph_ids), sizes=sizes))
        features.append(x.astype(np.float32)[order])
        labels.append(y.astype(np.float32)[order])
        dropped_count += int((~is_internal).sum())
    ends = np.cumsum([graph.num_src for graph in graphs])
    split = dict(zip(SPLIT_NAMES, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    notes = (f"dropped {dropped_count:,} edges that join two graphs, as DGL's loader does",) if dropped_count else ()
    return RawDataset(
        name, Graph.batch(graphs), np.vstack(features), np.vstack(labels), split, recipe="ppi", notes=notes
    )


def _read_array(path: Path | zipfile.Path) -> np.ndarray:
    """Read an .npy file from disk or from an archive."""
    with path.open("rb") as file:
        return np.load(file)


def _parse_links(text: bytes, node_count: int) -> Graph:
    """Parse NetworkX's node-link JSON as one sequence of numbers, as a dict for each link would take seconds."""
    start = text.index(b"[", text.index(b'"links"')) + 1
    links = text[start : text.index(b"]", start)]
    keys = list(json.loads(links[: links.index(b"}") + 1]))
    numbers = np.fromstring(links.translate(None, _NON_NUMERIC_BYTES), np.int64, sep=",").reshape(
        links.count(b"{"), len(keys)
    )
    graph = Graph(numbers[:, keys.index("source")], numbers[:, keys.index("target")], node_count)
    return graph if re.search(rb'"directed":\s*true', text) else orient_edges(graph, "symmetric")
