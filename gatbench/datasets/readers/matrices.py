"""Reads Matrix Market, SciPy and NumPy files. Entry [u, v] of an adjacency matrix is the edge u → v."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import torch
from scipy import sparse

from gatbench.datasets.builder import RawDataset
from gatbench.datasets.readers.files import open_text
from gatbench.datasets.size_checks import check_load_size
from gatbench.errors import InputError
from gatbench.graph import Graph
from gatbench.runtime.devices import get_free_bytes

BANNER = "%%matrixmarket"


def is_matrix_market(path: Path) -> bool:
    """Return whether `path` has the Matrix Market suffix or banner. An edge list reader would misread its size line."""
    with open_text(path) as file:
        return file.read(4096).lstrip().lower().startswith(BANNER) or ".mtx" in map(str.lower, path.suffixes)


def read_matrix_market(path: Path, name: str) -> RawDataset:
    """Read an adjacency matrix in Matrix Market format.

    Args:
        path: The file, which may be compressed.
        name: The data set's name.
    Returns:
        The graph, with node ids from 1.
    Raises:
        InputError: The banner or the size line is missing, or the matrix is too large.
    """
    with open_text(path) as file:
        lines = filter(None, map(str.strip, file))
        banner, size = next(lines, ""), next((line for line in lines if line[0] != "%"), "")
        # SciPy hangs on a file that ends before its size line.
        if not banner.lower().startswith(BANNER) or not size:
            raise InputError(f"{path} must start with a %%MatrixMarket line, followed by the matrix's size.")
    row_count, column_count, entry_count, _, _, symmetry = scipy.io.mminfo(io.BytesIO(f"{banner}\n{size}\n".encode()))
    check_load_size(str(path), max(row_count, column_count), entry_count * (1 if symmetry == "general" else 2))
    with open_text(path) as file:
        matrix = scipy.io.mmread(io.BytesIO(file.read().lstrip().encode()))
    return RawDataset(name, Graph.from_scipy(matrix), node_ids=np.arange(1, row_count + 1))


def read_adjacency(path: Path, name: str) -> RawDataset:
    """Return the data set `name` whose adjacency matrix is in `path`, a file for `read_sparse_matrix`."""
    matrix = read_sparse_matrix(path)
    check_load_size(str(path), max(matrix.shape), matrix.nnz)
    return RawDataset(name, Graph.from_scipy(matrix))


def read_sparse_matrix(path: Path) -> Any:
    """Return the matrix that `scipy.sparse.save_npz` wrote to `path`, or raise InputError for another file."""
    with _open_archive(path) as arrays:
        if "format" not in arrays:
            raise InputError(f"{path} contains {', '.join(arrays)}, not a matrix saved by scipy.sparse.save_npz.")
    matrix = sparse.load_npz(path)
    if hasattr(matrix, "check_format"):
        matrix.check_format()  # SciPy's routines do not check bounds
    return matrix


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays in the .npz file `path` by name, or raise InputError for another file."""
    with _open_archive(path) as arrays:
        return dict(arrays)


def read_array(path: Path) -> np.ndarray:
    """Memory-map the .npy file `path`: copy-on-write if it fits in memory, and otherwise read-only."""
    _check_magic(path, np.lib.format.MAGIC_PREFIX)
    return np.load(path, mmap_mode="c" if path.stat().st_size < get_free_bytes(torch.device("cpu")) else "r")


def _open_archive(path: Path) -> Any:
    """Open an .npz file, and check that its arrays fit in memory."""
    _check_magic(path, b"PK")
    arrays = np.load(path)
    check_load_size(str(path), value_count=sum(member.file_size for member in arrays.zip.infolist()) // 4)
    return arrays


def _check_magic(path: Path, magic: bytes) -> None:
    """Raise InputError unless the file starts with `magic`. NumPy's own error would advise allowing pickles."""
    with path.open("rb") as file:
        if file.read(len(magic)) != magic:
            raise InputError(f"{path} is not a NumPy {path.suffix} file.")
