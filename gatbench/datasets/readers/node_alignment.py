"""Aligns the rows of features, labels and a split with the graph's nodes."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gatbench.datasets.builder import SPLIT_NAMES, RawDataset, is_mask
from gatbench.datasets.readers.edge_list import EdgeList
from gatbench.datasets.readers.in_memory import SPLIT_ALIASES
from gatbench.datasets.readers.node_files import ID_REMEDY, NodeFile, read_node_file
from gatbench.datasets.readers.options import ReadOptions
from gatbench.errors import InputError
from gatbench.graph import Graph

ROW_REMEDY = "Provide one row per node (empty rows are skipped: write NA for no label), or a table with an id column."


def from_edge_list(name: str, edges: EdgeList, sources: dict[str, Any], options: ReadOptions) -> RawDataset:
    """Combine an edge list with node data. The nodes are the ids in the edges, and any others that have features.

    Args:
        name: The data set's name.
        edges: The edge list.
        sources: The path or array for each of "features", "labels" and "split" that was given, in that order.
        options: The options for node tables.
    Returns:
        The graph, with node data in node order.
    Raises:
        InputError: The rows of a source do not match the nodes.
    """
    ids, files, has_all_nodes = edges.ids, {}, False
    for kind in sources:
        files[kind] = file = read_node_file(kind, sources, ids, options, has_all_nodes)
        if has_all_nodes or isinstance(file.values, dict):
            continue
        if file.ids is None:
            ids, has_all_nodes = _infer_row_ids(edges, file, options.first_id), True
        elif kind == "features":
            if (is_absent := _find_indices(file.ids, ids) < 0).any():
                raise edges.make_error(is_absent, f"has no row in {file.name}. Add one. {ID_REMEDY}")
            ids, has_all_nodes = np.union1d(ids, file.ids) if file.ids.dtype == ids.dtype else ids, True
    src, dst, notes = edges.src, edges.dst, edges.describe_format()
    if len(ids) > len(edges.ids):
        notes += (f"{len(ids) - len(edges.ids):,} nodes have a row, and are in no edge",)
        indices = _find_indices(ids, edges.ids)
        src, dst = indices[src], indices[dst]
    raw = RawDataset(name, Graph(src, dst, len(ids)), notes=notes, node_ids=ids, edge_features=edges.features)
    return _merge_files(raw, files, ids, options)


def attach_node_data(raw: RawDataset, sources: dict[str, Any], options: ReadOptions) -> RawDataset:
    """Replace the node data of a graph whose node count is known.

    Args:
        raw: The graph and its own node data.
        sources: The path or array for each of "features", "labels" and "split" that was given.
        options: The options for node tables.
    Returns:
        `raw` with the node data from `sources`, in node order.
    Raises:
        InputError: The rows of a source do not match the nodes.
    """
    ids = raw.node_ids
    if ids is None or options.first_id is not None:
        ids = np.arange(raw.graph.num_src) + (options.first_id or 0)
    return _merge_files(
        raw, {kind: read_node_file(kind, sources, ids, options, True) for kind in sources}, ids, options
    )


def _infer_row_ids(edges: EdgeList, file: NodeFile, first_id: int | None) -> np.ndarray:
    """Return the node id of each row of a file without an id column."""
    ids, shape = edges.ids, list(file.values.shape)
    row_count = shape[0] if shape else 0
    if ids.dtype == object:
        raise InputError(
            f"{edges.table.path} has text ids, so the rows of {file.name} could be in any order. "
            "Provide a table with an id column, and select it with --id-column."
        )
    start = int(ids[0] > 0) if first_id is None else first_id
    if (is_outside := (ids < start) | (ids >= start + row_count)).any():
        raise edges.make_error(
            is_outside,
            f"is out of range for {file.name}, of shape {shape}, whose {row_count:,} rows are for ids {start} to "
            f"{start + row_count - 1}. {ROW_REMEDY}",
        )
    if first_id is None and ids[-1] != start + row_count - 1:
        raise InputError(
            f"{file.name}: shape {shape} has {row_count:,} rows, but the ids in {edges.table.path} run from {ids[0]} "
            f"to {ids[-1]}. If the other rows are isolated nodes, pass the first row's id: --first-id 0 or 1."
        )
    return np.arange(row_count) + start


def _find_indices(ids: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the index of each of `queries` among the distinct `ids`, or -1."""
    if ids.dtype != queries.dtype and not {ids.dtype.kind, queries.dtype.kind} <= set("iuf"):
        ids, queries = ids.astype(str), queries.astype(str)
    index = pd.Index(ids)
    return (index if index.is_unique else index.unique()).get_indexer(queries)


def _merge_files(raw: RawDataset, files: dict[str, NodeFile], ids: np.ndarray, options: ReadOptions) -> RawDataset:
    """Return `raw` with the aligned values and the notes of `files`."""
    name, tables = options.id_column or "none", [file.table for file in files.values() if file.table]
    if name != "none" and not any(table.find_columns(name) for table in tables):
        raise InputError(f"--id-column must be a column of a node table, or none, got {name!r}.")
    fields = {kind: _align_rows(kind, file, ids) for kind, file in files.items()}
    if "labels" in fields:
        fields["class_count"] = None
    return replace(raw, notes=sum((file.notes for file in files.values()), raw.notes), **fields)


def _align_rows(kind: str, file: NodeFile, ids: np.ndarray) -> Any:
    """Return the values of `file` in the order of `ids`."""
    values = file.values
    if isinstance(values, dict):
        return {
            name: nodes if nodes.ndim != 1 or is_mask(nodes, len(ids)) else _require_indices(file, nodes, ids)
            for name, nodes in values.items()
        }
    if file.ids is not None:
        indices = _require_indices(file, file.ids, ids)
        if (is_duplicate := pd.Index(indices).duplicated()).any():
            row = is_duplicate.argmax()
            raise file.make_error(row, f"node id {file.ids[row]} already has a row. Remove one. {ID_REMEDY}")
        if kind == "features" and len(indices) < len(ids):
            raise InputError(f"{file.name} has no row for node id {np.delete(ids, indices)[0]}. Add one.")
        values = np.full((len(ids), *values.shape[1:]), "" if values.dtype.kind == "U" else np.nan, values.dtype)
        values[indices] = file.values
    elif values.shape[:1] != (len(ids),):
        raise InputError(
            f"{file.name}: shape {list(values.shape)} does not fit a graph of {len(ids):,} nodes. {ROW_REMEDY}"
        )
    if kind == "split":
        return {
            name: np.isin(values, [key for key in SPLIT_ALIASES if SPLIT_ALIASES[key] == name]) for name in SPLIT_NAMES
        }
    return values


def _require_indices(file: NodeFile, queries: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return the index of each of `queries` in `ids`, or raise InputError for the first that is not a node."""
    indices = _find_indices(ids, queries)
    if (is_unknown := indices < 0).any():
        row, message = is_unknown.argmax(), "is not a node of the graph"
        if ids.dtype != object and queries.dtype.kind in "iuf" and not ids[0] <= queries[row] <= ids[-1]:
            message = f"is out of range for the graph, whose ids run from {ids[0]} to {ids[-1]}"
        remedy = f"Correct or remove it. {ID_REMEDY}" if file.table else "Correct or remove it."
        raise file.make_error(row, f"node id {queries[row]} {message}. {remedy}")
    return indices
