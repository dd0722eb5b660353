"""A user's model and its inputs: the file that workers load them from, and their conversion to a device or dtype."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from gatbench.errors import InputError, Unsupported
from gatbench.runtime.imports import import_dgl, import_pyg
from gatbench.variants.loader import load_function


class ModelCase(NamedTuple):
    """A model, and the positional arguments of its call."""

    model: nn.Module
    inputs: tuple[Any, ...]


def build_case(source: str) -> ModelCase:
    """Call the function `source`, such as `file.py:build`, with torch's seed at 0. Call it in a worker.

    Raises:
        InputError: The function cannot be loaded, raises, or does not return `(model, inputs)`.
    """
    _import_graph_libraries()
    torch.manual_seed(0)
    build = load_function(source, "build", "model")
    try:
        result = build()
    except Exception as error:
        raise InputError(f"{source} raised {type(error).__name__}: {error}") from error
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[0], nn.Module):
        items = [type(item).__name__ for item in result] if isinstance(result, tuple | list) else None
        received = type(result).__name__ if items is None else f"({', '.join(items)})"
        raise InputError(f"{source} must return (model, inputs), where model is a torch.nn.Module, got {received}.")
    model, inputs = result
    return ModelCase(model, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,))


def save_case(case: ModelCase, path: Path, source: str = "") -> None:
    """Write `case` to `path`, without changing it. A model under `torch.compile` is saved without that wrapper.

    Args:
        case: The model and its inputs.
        path: The file, for `load_case`.
        source: The function that built `case`, if any. `load_case` imports its file.

    Raises:
        InputError: The model or an input cannot be pickled.
    """
    case = case._replace(model=getattr(case.model, "_orig_mod", case.model))
    try:
        with contextlib.nullcontext() if source else _pickle_unimportable_modules_by_value():
            torch.save(case, path, pickle_module=cloudpickle)
    except Exception as error:
        raise InputError(
            f"The model or its inputs cannot be copied to a worker process: {type(error).__name__}: {error}. "
            "Remove the object that cannot be pickled, or omit it in __getstate__."
        ) from error


def load_case(path: Path, source: str = "") -> ModelCase:
    """Return a new copy of the result of `save_case`. It unpickles `path`, which must be in the pool's directory.

    Raises:
        InputError: The model or an input cannot be unpickled.
    """
    _import_graph_libraries()
    if source:
        load_function(source, "build", "model")
    try:
        return torch.load(path, weights_only=False)
    except (MemoryError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"The model or its inputs cannot be copied to a worker process: {type(error).__name__}: {error}"
        ) from error


def move_case(case: ModelCase, device: torch.device) -> ModelCase:
    """Return `case` on `device`. The model moves in place, with the tensors and graphs in its plain attributes."""

    def is_movable(value: Any) -> bool:
        return not isinstance(value, type) and callable(getattr(value, "to", None))

    def move_leaves(tree: Any) -> Any:
        return tree_map(lambda leaf: leaf.to(device) if is_movable(leaf) else leaf, tree)

    for module in case.model.to(device).modules():
        for name, value in list(vars(module).items()):
            if name not in ("_parameters", "_buffers", "_modules") and any(map(is_movable, tree_leaves(value))):
                vars(module)[name] = move_leaves(value)
    return ModelCase(case.model, move_leaves(case.inputs))


def convert_case(case: ModelCase, dtype: torch.dtype) -> None:
    """Convert every floating-point tensor of `case` to `dtype` in place, including those in graphs and attributes."""
    for tensor in list_tensors(case):
        if tensor.is_floating_point() and tensor.dtype != dtype:
            converted = tensor.detach().to(dtype)
            if tensor.layout == torch.strided:
                tensor.data = converted
            else:  # assignment to `data` keeps the values of a compressed sparse tensor
                torch.utils.swap_tensors(tensor, converted.requires_grad_(tensor.requires_grad))


def list_tensors(value: Any) -> list[Tensor]:
    """Return the distinct tensors that pickling `value` reaches, in that order."""
    tensors: dict[int, Tensor] = {}

    class TensorCollector(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, Tensor):
                return None
            tensors[id(item)] = item
            return id(item)

    TensorCollector(io.BytesIO()).dump(value)
    return list(tensors.values())


def _import_graph_libraries() -> None:
    """Import DGL and PyG with their compatibility patches, if they are installed, before the model's code does."""
    for import_library in import_dgl, import_pyg:
        with contextlib.suppress(Unsupported):
            import_library()


@contextlib.contextmanager
def _pickle_unimportable_modules_by_value() -> Iterator[None]:
    """Make cloudpickle copy the code of modules that a worker cannot import, such as those that PyG generates."""
    packages = {name.partition(".")[0] for name in sys.modules} - {"__main__"}
    importable = {name for name in packages if any(finder.find_spec(name, None) for finder in sys.meta_path)}
    skipped = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in importable and name not in skipped
        if type(module) is ModuleType and module.__name__ == name
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
