"""Reads graph objects and DGL's .bin files."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse

from gatbench.datasets.builder import RawDataset
from gatbench.datasets.dataset import Dataset
from gatbench.datasets.size_checks import check_load_size
from gatbench.errors import InputError
from gatbench.graph import Graph
from gatbench.runtime.imports import import_dgl

FEATURE_KEYS = ("feat", "x", "features", "feature", "feats", "attr", "h")
EDGE_FEATURE_KEYS = ("feat", "edge_attr", "features", "feature", "feats", "attr", "h")
LABEL_KEYS = ("label", "y", "labels")
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def read_object(source: Any) -> RawDataset:
    """Read a graph object. DGL and PyG graphs are recognised by their attributes, to avoid importing either library.

    Args:
        source: A Dataset, a Graph, a SciPy sparse matrix, a DGL graph or a PyG Data.
    Returns:
        The graph and its node data.
    Raises:
        InputError: `source` has another type, or is heterogeneous.
    """
    if isinstance(source, Dataset):
        return _from_dataset(source)
    if isinstance(source, Graph):
        return RawDataset("graph", source)
    if sparse.issparse(source):
        check_load_size("The matrix", max(source.shape), source.nnz)
        return RawDataset("graph", Graph.from_scipy(source))
    if hasattr(source, "canonical_etypes"):
        return _from_dgl("dgl-graph", source)
    if hasattr(source, "node_stores"):
        return _from_pyg("pyg-graph", source)
    raise InputError(f"source must be a name, a path, a Graph, a DGL graph or a PyG Data, got {type(source).__name__}.")


def read_dgl_file(path: Path, name: str) -> RawDataset:
    """Read a file from `dgl.save_graphs`.

    Args:
        path: The file.
        name: The data set's name.
    Returns:
        The graphs as one batch, with their node data.
    Raises:
        InputError: The file is invalid, or its graphs are heterogeneous or cannot be batched.
    """
    dgl = import_dgl()
    check_load_size(str(path), value_count=path.stat().st_size // 2)  # DGL's tensors and one copy
    try:
        graphs, _ = dgl.load_graphs(str(path))
        return _from_dgl(name, graphs[0] if len(graphs) == 1 else dgl.batch(graphs))
    except dgl.DGLError as error:
        raise InputError(
            f"{path} is not a complete file from dgl.save_graphs, or its graphs have different schemas."
        ) from error


def to_array(values: Any) -> Any:
    """Return the tensor or array-like `values` as a NumPy array. A SciPy sparse matrix is returned unchanged."""
    if sparse.issparse(values):
        return values
    if not isinstance(values, torch.Tensor):
        return np.asanyarray(values)
    values = values.detach().cpu().to_dense()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def extract_split(arrays: Mapping[str, Any]) -> dict[str, np.ndarray] | None:
    """Extract a split from named arrays.

    Args:
        arrays: Node ids or masks under keys such as train, val_mask and test_idx. Other keys are ignored.
    Returns:
        The array for each subset found (the first column of a [nodes, splits] mask), or None if none is found.
    """
    split = {}
    for key, values in arrays.items():
        if subset := SPLIT_ALIASES.get(re.sub(r"^idx_|_(mask|idx|index|ids|nodes)$", "", key.lower())):
            array = to_array(values)
            split[subset] = array[:, 0] if array.ndim == 2 else array
    return split or None


def _from_dgl(name: str, dgl_graph: Any) -> RawDataset:
    """Convert a homogeneous DGL graph."""
    if not dgl_graph.is_homogeneous:
        raise InputError(f"{name} has several types of node or edge, but a GAT supports one. Use dgl.to_homogeneous.")
    check_load_size(name, dgl_graph.num_nodes(), dgl_graph.num_edges())
    raw = _extract_node_data(name, Graph.from_dgl(dgl_graph), dict(dgl_graph.ndata))
    edge_data = dgl_graph.edata
    return replace(raw, edge_features=next((edge_data[key] for key in EDGE_FEATURE_KEYS if key in edge_data), None))


def _from_pyg(name: str, data: Any) -> RawDataset:
    """Convert a homogeneous PyG Data or Batch."""
    if hasattr(type(data), "edge_types"):
        raise InputError(f"{name} has several types of node or edge, but a GAT supports one. Use to_homogeneous().")
    fields = data.to_dict()
    if "edge_index" not in fields:
        raise InputError(f"{name} has no edge_index. If it has adj_t, pass the Data from before ToSparseTensor.")
    sizes = fields["ptr"].diff().tolist() if "ptr" in fields else None
    src, dst = fields["edge_index"].cpu().numpy()
    raw = _extract_node_data(name, Graph(src, dst, data.num_nodes, sizes=sizes), fields)
    return replace(raw, edge_features=fields.get("edge_attr"))


def _extract_node_data(name: str, graph: Graph, fields: dict[str, Any]) -> RawDataset:
    """Combine `graph` with the features, labels and split in `fields`."""
    features, labels = (
        next((to_array(fields[key]) for key in keys if key in fields), None) for keys in (FEATURE_KEYS, LABEL_KEYS)
    )
    notes = []
    if features is None and fields:
        notes.append(f"found no features under {', '.join(FEATURE_KEYS)}")
    if labels is not None and (labels.shape[:1] != (graph.num_src,) or (np.nan_to_num(labels) % 1).any()):
        labels = None
        notes.append("ignored the labels, which are not node classes")
    return RawDataset(name, graph, features, labels, extract_split(fields), notes=tuple(notes))


def _from_dataset(data: Dataset) -> RawDataset:
    """Convert a Dataset, without its generated features and labels, and with NaN for its missing labels."""
    labels = data.labels.numpy()
    if data.is_labelled is not None:
        labels = np.where(data.is_labelled, labels.T, np.nan).T
    return RawDataset(
        data.name,
        data.graph,
        None if data.random_features else data.features.numpy(),
        None if data.random_labels else labels,
        {subset: nodes.numpy() for subset, nodes in vars(data.split).items()},
        data.recipe,
        class_count=data.classes,
        notes=data.notes,
        node_ids=data.node_ids,
        edge_features=None if data.random_edge_features else data.edge_features,
    )
