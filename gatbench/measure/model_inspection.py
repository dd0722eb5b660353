"""Prepares a user's model for measurement, and describes it. These functions run its code, so call them in a worker."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gatbench.datasets.dataset import hash_arrays
from gatbench.errors import InputError
from gatbench.graph import Graph
from gatbench.interop import StockLayerWarning, accelerate, describe_acceleration, restore_model
from gatbench.measure.model_files import (
    ModelCase,
    build_case,
    convert_case,
    list_tensors,
    load_case,
    move_case,
    save_case,
)
from gatbench.measure.model_steps import AccelerationReport, list_outputs
from gatbench.runtime.devices import DTYPES


class ModelInfo(NamedTuple):
    """The result of `prepare_case`.

    Attributes:
        class_name: The name of the model's class.
        dtype: The name of the dtype of its parameters.
        columns: The columns `nodes`, `edges` and `fingerprint`. The counts are 0 if no graph was found.
        max_degree: The largest in-degree or out-degree.
        file_hash: A hash of the saved model and inputs.
    """

    class_name: str
    dtype: str
    columns: dict[str, Any]
    max_degree: int
    file_hash: str


def prepare_case(path: Path, source: str, device: torch.device, dtype: str | None) -> ModelInfo:
    """Write the stock model and its inputs to `path`, on `device` and with lazy parameters initialised.

    Args:
        path: The file for `load_case`. If `source` is empty, it already holds the model.
        source: The function that builds the model, or "".
        device: Where the step runs.
        dtype: The dtype to convert to. None converts nothing.

    Raises:
        InputError: The model cannot be built or copied, its call raises, or it returns no floating-point tensor.
    """
    if source:
        save_case(build_case(source), path, source)
    case = move_case(load_case(path, source), device)
    restore_model(case.model)
    torch.manual_seed(0)
    if any(map(nn.parameter.is_lazy, case.model.parameters())):
        _run_forward(case)
    if dtype is not None:
        convert_case(case, DTYPES[dtype])
    save_case(case, path, source)
    fingerprint = hash_arrays([_to_bytes(tensor) for tensor in list_tensors(case.inputs)])
    attributes = [value for module in case.model.modules() for value in vars(module).values()]
    graphs = list(_find_graphs(case.inputs)) or list({id(g[0]): g for g in _find_graphs(attributes)}.values())
    tensors = [*list_outputs(list(case.model.parameters())), *_run_forward(case)]
    if (dtype := str(tensors[0].dtype).removeprefix("torch.")) not in DTYPES:
        raise InputError(f"The model's dtype must be one of {', '.join(DTYPES)}, got {dtype}.")
    columns = {
        "nodes": max((node_count for _, _, node_count in graphs), default=0),
        "edges": sum(len(src) for src, _, _ in graphs),
        "fingerprint": fingerprint,
    }
    degrees = [int(ids.unique(return_counts=True)[1].max()) for graph in graphs for ids in graph[:2] if len(ids)]
    with path.open("rb") as file:
        file_hash = hashlib.file_digest(file, "sha256").hexdigest()
    return ModelInfo(type(case.model).__name__, dtype, columns, max(degrees, default=0), file_hash)


def inspect_acceleration(path: Path, source: str) -> AccelerationReport:
    """Accelerate a copy of the model that `prepare_case` saved, and call it once to find the layers that fall back."""
    case = load_case(path, source)
    with warnings.catch_warnings(action="ignore", category=StockLayerWarning):
        layers = describe_acceleration(accelerate(case.model))
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", StockLayerWarning)
        _run_forward(case)
    stock_layers = layers[~layers["accelerated"]]
    sentences = [
        f"{name or layer_type} stayed on the stock code: {reason}."
        for name, layer_type, reason in stock_layers[["name", "layer_type", "reason"]].itertuples(index=False)
    ]
    sentences += [str(record.message) for record in records if issubclass(record.category, StockLayerWarning)]
    return AccelerationReport(len(layers), len(layers) - len(stock_layers), tuple(dict.fromkeys(sentences)))


def _run_forward(case: ModelCase) -> list[Tensor]:
    """Return the floating-point outputs of one call in evaluation mode, or raise InputError."""
    try:
        with torch.no_grad():
            result = case.model.eval()(*case.inputs)
    except Exception as error:
        raise InputError(f"model(*inputs) raised {type(error).__name__}: {error}") from error
    if not (outputs := list_outputs(result)):
        received = result.dtype if isinstance(result, Tensor) else type(result).__name__
        raise InputError(
            f"model must return a floating-point tensor, or a tuple, list or dict of them, got {received}."
        )
    return outputs


def _find_graphs(values: Any) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Yield `(src, dst, node_count)` for each edge type of the graph objects and `edge_index` tensors in `values`."""
    for value in tree_leaves(values):
        if isinstance(value, Graph):
            yield value.src, value.dst, value.num_src
        elif hasattr(value, "canonical_etypes"):
            node_count = value.num_src_nodes() if value.is_block else value.num_nodes()
            for edge_type in value.canonical_etypes:
                yield *value.formats("coo").edges(etype=edge_type), node_count
        elif hasattr(value, "edge_stores"):
            for src, dst, _ in _find_graphs([store.get("edge_index") for store in value.edge_stores]):
                yield src, dst, value.num_nodes
        elif _is_edge_index(value):
            yield value[0], value[1], int(value.max()) + 1


def _is_edge_index(value: Any) -> bool:
    """Return whether `value` is a non-empty dense integer tensor [2, edges]."""
    is_integer = isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)
    return is_integer and value.layout == torch.strided and value.ndim == 2 and len(value) == 2 and value.numel() > 0


def _to_bytes(tensor: Tensor) -> Any:
    """Return the bytes of a dense tensor, or of the indices and values of a sparse one, as a NumPy array."""
    tensor = tensor.detach().cpu()
    parts = [tensor]
    if tensor.layout != torch.strided:
        parts = [(coo := tensor.to_sparse_coo().coalesce()).indices(), coo.values()]
    return torch.cat([part.contiguous().view(-1).view(torch.uint8) for part in parts]).numpy()
