"""Checked benchmarks of Graph Attention Network implementations.

Each exported name is imported on first access, so that `import gatbench` does not import torch.
"""

from importlib import import_module
from typing import Any

_EXPORT_MODULES = {
    "GAT": "nn.model",
    "GATLayer": "nn.layer",
    "Graph": "graph",
    "Unsupported": "errors",
    "accelerate": "interop",
    "compare": "measure",
    "compare_model": "measure.model_comparison",
    "compute_attention": "functional",
    "import_dgl": "runtime.imports",
    "import_pyg": "runtime.imports",
    "load_dataset": "datasets",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'gatbench' has no attribute {name!r}")
    return getattr(import_module(f"gatbench.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
