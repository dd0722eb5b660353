"""Imports of optional libraries, with the patches that DGL and PyG need on current torch and Python."""

import os
import sys
import typing
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from gatbench.errors import Unsupported

INSTALL_DGL_COMMAND = "python -m gatbench install-dgl"
# Without the exact version, pip keeps an installed CPU build.
CUDA_DGL = (
    "pip install dgl==2.4.0+cu124 -f https://data.dgl.ai/wheels/torch-2.4/cu124/repo.html"
    " (it needs Python 3.12 and torch 2.4.0)"
)

# A failed import leaves submodules in sys.modules, so a second attempt can raise an error that hides the cause.
_load_errors: dict[str, Exception] = {}


def import_required(module: str, package: str) -> Any:
    """Import a module that depends on an optional library.

    Args:
        module: The module's absolute name.
        package: The library's name on PyPI, for the error message.

    Returns:
        The module.

    Raises:
        Unsupported: If the module is missing or raises an exception on import. The message includes that exception.
    """
    return _import_module(module, f"pip install {package}", f"pip install --upgrade {package}")


@cache
def import_dgl() -> Any:
    """Import DGL. Call this before `import dgl`, which fails for DGL 2.1 on every torch after 2.2.1.

    Returns:
        The `dgl` module.

    Raises:
        Unsupported: If DGL is missing or cannot be loaded.
    """
    # Without a backend, the first import prints a notice and writes to the home directory.
    os.environ.setdefault("DGLBACKEND", "pytorch")
    # DGL 2.1 imports GraphBolt, which has no build for current torch. Only distributed training uses it.
    with _set_default_temporarily(sys.modules, "dgl.graphbolt", ModuleType("dgl.graphbolt")):
        return _import_module("dgl", INSTALL_DGL_COMMAND, f"pip uninstall dgl && {INSTALL_DGL_COMMAND}")


@cache
def import_pyg() -> Any:
    """Import PyG. Call this before `import torch_geometric`: PyG 2.8.1 fails on torch 2.16 and on Python 3.15.

    Each patch applies only where the installed versions need it.

    Returns:
        The `torch_geometric` module.

    Raises:
        Unsupported: If PyG is missing, cannot be loaded, or cannot construct a layer.
    """
    import torch

    # torch 2.16 removed torch.jit.script. PyG calls it on import, only for two dataclasses of its pooling layers.
    with _set_default_temporarily(vars(torch.jit), "script", lambda definition: definition):
        pyg = import_required("torch_geometric", "torch_geometric")
    try:
        if sys.version_info >= (3, 15):
            _patch_type_evaluation(pyg)
        # The step of a layer's constructor that depends on Python's internals. A whole layer would draw random numbers.
        pyg.inspector.Inspector(pyg.nn.GATConv).inspect_signature(pyg.nn.GATConv.message)
    except Exception as error:
        raise Unsupported(
            f"torch_geometric cannot construct a layer ({type(error).__name__}: {error}). "
            "Run: pip install --upgrade torch_geometric"
        ) from error
    return pyg


def _import_module(module: str, install_command: str, repair_command: str) -> Any:
    """Import `module`, or raise Unsupported with `install_command` if it is missing and `repair_command` otherwise."""
    if module not in _load_errors:
        try:
            return import_module(module)
        except MemoryError:
            raise
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and _is_library_missing(module, error):
                raise Unsupported(f"{module} cannot be imported ({error}). Run: {install_command}") from error
            _load_errors[module] = error
    cause = _load_errors[module]
    raise Unsupported(
        f"{module} cannot be imported ({type(cause).__name__}: {cause}). Fix that error, or run: {repair_command}"
    ) from cause


def _is_library_missing(module: str, error: ModuleNotFoundError) -> bool:
    """Return whether `error` is about the library itself, and not about one of the library's dependencies."""
    package = module.partition(".")[0]
    return package == "gatbench" or (error.name or "").partition(".")[0] == package


@contextmanager
def _set_default_temporarily(namespace: MutableMapping[str, Any], name: str, value: Any) -> Iterator[None]:
    """Bind `name` to `value` in `namespace` for the duration of the block, unless `name` is already bound."""
    namespace.setdefault(name, value)
    try:
        yield
    finally:
        if namespace.get(name) is value:
            del namespace[name]


def _patch_type_evaluation(pyg: Any) -> None:
    """Replace PyG's `inspector.eval_type` with `_evaluate_type` if it raises TypeError."""
    try:
        pyg.inspector.eval_type("int", {})
    except TypeError:
        pyg.inspector.eval_type = pyg.nn.sequential.eval_type = _evaluate_type


def _evaluate_type(value: Any, global_namespace: dict[str, Any]) -> Any:
    """Evaluate an annotation as PyG's `inspector.eval_type` does, with the `type_params` that Python 3.15 requires."""
    if isinstance(value, str):
        value = typing.ForwardRef(value)
    return typing._eval_type(value, global_namespace, None, ())  # type: ignore[attr-defined]
