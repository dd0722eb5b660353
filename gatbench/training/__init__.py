"""Training recipes, the training loop, neighbour sampling and checkpoints.

The exports load on first use, so that a worker process can import `recipes` or `sampling` without pandas.
"""

from importlib import import_module
from typing import Any

_EXPORT_MODULES = {"train": "runner", "load_model": "checkpoint", "find_recipe": "recipes", "render_runs": "rendering"}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)
