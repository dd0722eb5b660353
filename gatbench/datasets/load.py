"""Selects the reader for a name, a path or an object."""

import os
import re
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from gatbench.datasets.builder import RawDataset, build_dataset
from gatbench.datasets.dataset import Dataset
from gatbench.datasets.download import has_published_checksum
from gatbench.datasets.readers import matrices, ogb, planetoid, ppi
from gatbench.datasets.readers.edge_list import read_edge_list
from gatbench.datasets.readers.files import DECOMPRESSORS, convert_read_errors
from gatbench.datasets.readers.in_memory import read_dgl_file, read_object, to_array
from gatbench.datasets.readers.node_alignment import attach_node_data, from_edge_list
from gatbench.datasets.readers.options import ReadOptions
from gatbench.datasets.size_checks import check_load_size
from gatbench.datasets.synthetic import SYNTHETIC_LOADERS
from gatbench.errors import InputError

PUBLISHED_LOADERS: dict[str, Callable[[str], RawDataset]] = {
    **dict.fromkeys(("cora", "citeseer", "pubmed"), planetoid.download_planetoid),
    "ppi": ppi.download_ppi,
    "ogbn-arxiv": ogb.download_arxiv,
}
NAMES = PUBLISHED_LOADERS | SYNTHETIC_LOADERS
ARCHIVE_DATASETS = {"ppi.zip": "ppi", "arxiv.zip": "ogbn-arxiv"}


def load_dataset(
    source: Any,
    *,
    features: Any = None,
    labels: Any = None,
    split: Any = None,
    direction: str | None = None,
    header: bool | None = None,
    columns: str | None = None,
    separator: str | None = None,
    text_ids: bool = False,
    bipartite: bool | None = None,
    first_id: int | None = None,
    id_column: str | int | None = None,
    label_column: str | int | None = None,
    missing_labels: str | Iterable[str | int] | None = None,
    edge_columns: str | Iterable[str | int] | None = None,
    read_edge_features: bool = False,
) -> Dataset:
    """Load a data set. docs/data.md has the formats, and the rules that apply where a keyword is None.

    A column is selected by its name, or by its number from 1.

    Args:
        source: A name in NAMES, a path, a Dataset, a Graph, a SciPy sparse matrix, a DGL graph or a PyG Data.
        features: A path or an array [nodes, features], which replaces the source's features.
        labels: A path or an array, [nodes] or [nodes, classes], which replaces the source's labels.
        split: A path, or a dict of node ids or masks under "train", "validation" and "test".
        direction: "as-given", "reversed" or "symmetric".
        header: Whether the edge list's first row is a header.
        columns: The edge list's source and target columns, such as "2,3" or "from,to".
        separator: The edge list's separator: "comma", "semicolon", "tab", "bar" or "space".
        text_ids: Read the edge list's ids as strings, even if they are digits.
        bipartite: Whether the edge list's sources and targets are separate node sets.
        first_id: The node id of the first row of features or labels that have no id column.
        id_column: The id column of the node tables, or "none" if their rows are in node order.
        label_column: The label column of the node tables, several separated by commas, or "none".
        missing_labels: The label values that mean "no label", as a list or separated by commas.
        edge_columns: The edge list's columns of edge features, as a list or separated by commas.
        read_edge_features: Whether to read the edge features of a DGL graph, a PyG Data or an OGB data set.
    Returns:
        The validated data set.
    Raises:
        InputError: An input is invalid or ambiguous. The message names the line, and the option that resolves it.
        InsufficientMemoryError: The data set would not fit in memory.
        Unavailable: A published data set is not on this machine and cannot be downloaded.
    """
    node_data = {"features": features, "labels": labels, "split": split}
    sources = {kind: value for kind, value in node_data.items() if value is not None}
    if isinstance(source, Dataset) and not sources and direction is None and edge_columns is None:
        return source
    if missing_labels is not None:
        missing_labels = tuple(
            missing_labels.split(",") if isinstance(missing_labels, str) else map(str, missing_labels)
        )
    id_column, label_column = (None if column is None else str(column) for column in (id_column, label_column))
    if edge_columns is not None:
        is_list = isinstance(edge_columns, Iterable) and not isinstance(edge_columns, str)
        edge_columns = ",".join(map(str, edge_columns)) if is_list else str(edge_columns)
    options = ReadOptions(
        header, columns, separator, text_ids, bipartite, first_id, id_column, label_column, missing_labels, edge_columns
    )
    is_edge_list = False
    if isinstance(source, str) and (name := source.lower().replace("_", "-")) in NAMES and _is_name(source):
        raw = attach_node_data(NAMES[name](name), sources, options)
    elif isinstance(source, str | os.PathLike):
        path = _resolve_path(source)
        with convert_read_errors(path):
            if (contents := _read_path(path)) is not None:
                raw = attach_node_data(contents, sources, options)
            else:
                raw = from_edge_list(_derive_name(path), read_edge_list(path, options), sources, options)
                is_edge_list = True
    else:
        raw = attach_node_data(read_object(source), sources, options)
    if edge_columns is not None and not is_edge_list:
        raise InputError(f"--edge-columns selects columns of an edge list, but {raw.name} is not one. Omit it.")
    if not (is_edge_list or read_edge_features or isinstance(source, Dataset)):
        raw = replace(raw, edge_features=None)
    elif raw.edge_features is not None:
        raw = replace(raw, edge_features=to_array(raw.edge_features))
    if raw.name in NAMES and (sources or missing_labels or direction not in (None, raw.direction)):
        raw = replace(raw, name=f"{raw.name}-modified")
    return build_dataset(replace(raw, direction=direction or raw.direction), options.missing_labels)


def _is_name(source: str) -> bool:
    """Return whether `source` selects a named data set. For an inexact spelling such as Cora, an existing path wins."""
    return source in NAMES or not os.path.exists(source)


def _resolve_path(source: str | os.PathLike[str]) -> Path:
    """Return `source` as the path of an existing regular file or directory, or raise InputError."""
    path = Path(source).expanduser()
    if not source or not path.exists():
        suggestions = get_close_matches(str(source).lower(), NAMES, n=1, cutoff=0.65)
        raise InputError(
            f"{str(source)!r} is neither a data set's name nor a path that exists."
            + "".join(f" Did you mean {name}?" for name in suggestions)
            + f" The names are {', '.join(NAMES)}."
        )
    if not path.is_file() and not path.is_dir():
        raise InputError(f"{path} is a pipe or a device, and can be read only once. Save it as a file.")
    return path


def _derive_name(path: Path) -> str:
    """Return the file name without its suffixes, with "-local" appended if it is in NAMES."""
    path = Path(os.path.abspath(path))
    if path.is_file():
        path = (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).with_suffix("")
    return f"{path.name}-local" if path.name.lower().replace("_", "-") in NAMES else path.name


def _read_path(path: Path) -> RawDataset | None:
    """Read a file or directory in a format other than an edge list. Return None for an edge list."""
    name, suffix = _derive_name(path), path.suffix.lower()
    if path.is_dir():
        names = {file.name.split(".")[1] for file in path.glob("ind.*.graph")}
        if len(names) > 1:
            example = path / f"ind.{min(names)}.graph"
            raise InputError(f"{path} contains {', '.join(sorted(names))}. Pass one of them, as in {example}.")
        return planetoid.read_planetoid(path, names.pop()) if names else _read_directory(path, name)
    if match := re.fullmatch(r"ind\.(\w+)\.(graph|t?[xy]|all[xy]|test\.index)", path.name):
        return planetoid.read_planetoid(path.parent, match[1])
    if suffix == ".zip":
        if has_published_checksum(path):
            name = ARCHIVE_DATASETS[path.name]
        with zipfile.ZipFile(path) as archive:
            check_load_size(str(path), value_count=sum(member.file_size for member in archive.infolist()) // 4)
            return _read_directory(zipfile.Path(archive), name)
    if suffix == ".npz":
        return matrices.read_adjacency(path, name)
    if suffix in (".bin", ".dgl"):
        return read_dgl_file(path, name)
    if suffix in (".npy", ".json", ".gml", ".graphml", ".gexf", ".xlsx", ".parquet", ".adjlist"):
        raise InputError(f"{path}: a graph cannot be read from {suffix}. Save it as an edge list, one edge per row.")
    return matrices.read_matrix_market(path, name) if matrices.is_matrix_market(path) else None


def _read_directory(root: Path | zipfile.Path, name: str) -> RawDataset:
    """Read the PPI or OGB layout from `root`, or from its only subdirectory."""
    subdirectories = [child for child in root.iterdir() if child.is_dir() and child.name != "__MACOSX"]
    for directory in [root, *subdirectories] if len(subdirectories) == 1 else [root]:
        if (directory / ppi.MARKER_FILE).exists():
            return ppi.read_ppi(directory, name)
        if any((directory / marker).exists() for marker in ogb.MARKER_FILES):
            return ogb.read_ogb(directory, name)
    raise InputError(
        f"{root} has neither OGB's {ogb.MARKER_FILES[0]}, PPI's {ppi.MARKER_FILE} nor Planetoid's ind.NAME.graph. "
        "For another format, pass the path of the unzipped graph file."
    )
