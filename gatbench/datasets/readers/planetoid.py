"""Reads Cora, Citeseer and Pubmed, in the files and with the split of Yang, Cohen and Salakhutdinov (2016)."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from gatbench.datasets.builder import RawDataset
from gatbench.datasets.download import fetch_file, get_data_directory, has_published_checksum
from gatbench.datasets.edges import orient_edges
from gatbench.errors import InputError
from gatbench.graph import Graph

URL = "https://github.com/kimiyoung/planetoid/raw/master/data"
PICKLE_SUFFIXES = ("y", "allx", "ally", "tx", "ty", "graph")
VALIDATION_NODE_COUNT = 500


class _Unpickler(pickle.Unpickler):
    """Resolves `csr_matrix` without importing the deprecated SciPy module that the files name."""

    def find_class(self, module: str, name: str) -> Any:
        return sparse.csr_matrix if name == "csr_matrix" else super().find_class(module, name)


def download_planetoid(name: str) -> RawDataset:
    """Return the Planetoid data set `name`, downloading it if necessary. Raises the errors of `fetch_file`."""
    directory = get_data_directory() / "planetoid"
    for suffix in (*PICKLE_SUFFIXES, "test.index"):
        fetch_file(f"{URL}/ind.{name}.{suffix}", directory, name, "cora-like")
    return read_planetoid(directory, name)


def read_planetoid(directory: Path, name: str) -> RawDataset:
    """Read a Planetoid data set.

    Args:
        directory: The location of the `ind.NAME.*` files.
        name: "cora", "citeseer" or "pubmed".
    Returns:
        The symmetric graph without self-loops, with row-normalised features and the published split.
    Raises:
        InputError: A file's checksum is not the published one.
    """
    y, allx, ally, tx, ty, neighbours = (
        _load_pickle(_verify_checksum(directory / f"ind.{name}.{suffix}")) for suffix in PICKLE_SUFFIXES
    )
    test = np.loadtxt(_verify_checksum(directory / f"ind.{name}.test.index"), np.int64)
    # The test rows are stored in the order of test.index. Citeseer's has gaps: nodes without features or a label.
    rows, node_count = np.concatenate([np.arange(len(ally)), test]), int(test.max()) + 1
    word_counts = sparse.vstack([allx, tx]).tocoo().astype(np.float64)
    features = np.zeros((node_count, word_counts.shape[1]), np.float32)
    features[rows[word_counts.row], word_counts.col] = (
        word_counts.data / np.bincount(word_counts.row, word_counts.data)[word_counts.row]
    )
    labels = np.full(node_count, -1)
    labels[rows] = np.vstack([ally, ty]).argmax(axis=1)
    src, dst = np.array(
        [(node, neighbour) for node, targets in neighbours.items() for neighbour in targets if neighbour != node]
    ).T
    split = {"train": np.arange(len(y)), "validation": len(y) + np.arange(VALIDATION_NODE_COUNT), "test": np.sort(test)}
    return RawDataset(
        name, orient_edges(Graph(src, dst, node_count), "symmetric"), features, labels, split, recipe=name
    )


def _verify_checksum(path: Path) -> Path:
    """Return `path`, or raise InputError if its checksum is not the published one."""
    if not has_published_checksum(path):
        raise InputError(f"{path} is not the published Planetoid file. These are pickles, so no others are opened.")
    return path


def _load_pickle(path: Path) -> Any:
    """Load a Python 2 pickle."""
    with path.open("rb") as file:
        return _Unpickler(file, encoding="latin1").load()
