"""Replaces the `forward` method of the stock attention layers in a model with one that runs on a variant."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from gatbench.errors import InputError, Unsupported
from gatbench.interop.layer_support import OTHER_LAYER_REASON, SUPPORTED_CLASS_NAMES, check_layer, find_supported_layer
from gatbench.interop.pyg_forward import probe_stock_class
from gatbench.nn.conversion import LAZY_LAYER_REASON, get_modification_reason
from gatbench.runtime.imports import import_dgl, import_pyg
from gatbench.variants.kernel import Kernel
from gatbench.variants.registry import Attend

if TYPE_CHECKING:
    import pandas as pd

FUSED_KERNEL = Kernel.from_variant("fused")
NOT_ACCELERATED_REASON = "accelerate has not been called on it"


class StockLayerWarning(UserWarning):
    """An attention layer, or one call of it, runs on the code of DGL or PyG instead of a variant."""


def accelerate[Model: nn.Module](model: Model, variant: str | Attend = "fused") -> Model:
    """Run the attention layers of DGL or PyG in `model` on `variant`.

    These are `GATConv` and `GATv2Conv` of both libraries, PyG's `TransformerConv`, and DGL's `EdgeGATConv` and
    `DotGatConv`. The layers keep their arguments, outputs, derivatives, parameters and `state_dict`.

    Args:
        model: A model or a single layer. It is modified in place.
        variant: A variant or plug-in, in any form that `GATLayer` accepts. It replaces that of an earlier call.

    Returns:
        `model`.

    Raises:
        InputError: If `model` is not a `torch.nn.Module`, or `variant` cannot be loaded.

    Warns:
        StockLayerWarning: For each attention layer that stays on the stock code, with its name and the reason, and
            if `model` has none of the layers above.
    """
    _check_model(model)
    # A name is stored instead of its function, which may have no importable name for pickle.
    stored_variant = variant if isinstance(variant, str) else Kernel.from_variant(variant)
    kernel, has_supported_class = _get_kernel(stored_variant), False
    for path, module in model.named_modules():
        if (result := check_layer(module, kernel)) is None:
            continue
        library, reason = result
        name = f"{path} ({type(module).__name__})" if path else type(module).__name__
        has_supported_class |= reason != OTHER_LAYER_REASON
        if reason not in (None, LAZY_LAYER_REASON):
            warnings.warn(f"{name} stays on {library}'s code: {reason}.", StockLayerWarning, stacklevel=2)
            _restore_layer(module)
            if check_layer(module, FUSED_KERNEL) != result:  # the reason is the variant's, and not visible in `module`
                vars(module)["gatbench_reason"] = reason
            continue
        if not hasattr(type(module), "gatbench_name"):
            module.__class__ = _create_accelerated_class(module.__class__)
        vars(module).update(gatbench_name=name, gatbench_variant=stored_variant)
    if not has_supported_class:
        class_names = f"{', '.join(SUPPORTED_CLASS_NAMES[:-1])} or {SUPPORTED_CLASS_NAMES[-1]}"
        message = f"{type(model).__name__} holds no {class_names} of DGL or PyG, so nothing was accelerated."
        warnings.warn(message, StockLayerWarning, stacklevel=2)
    return model


def restore_model[Model: nn.Module](model: Model) -> Model:
    """Undo `accelerate`: return every layer of `model` to its stock class, with its current parameters.

    Args:
        model: A model or a single layer. It is modified in place.

    Returns:
        `model`.

    Raises:
        InputError: If `model` is not a `torch.nn.Module`.
    """
    _check_model(model)
    for module in model.modules():
        _restore_layer(module)
    return model


def describe_acceleration(model: nn.Module) -> pd.DataFrame:
    """Return one row for each attention layer of DGL or PyG in `model`.

    Returns:
        The columns `name` (as in `named_modules`), `layer_type` (the class name), `accelerated`, and `reason`, which
        says why a layer runs on the stock code and is empty otherwise. A single call of an accelerated layer can
        still run on the stock code, which `StockLayerWarning` reports.

    Raises:
        InputError: If `model` is not a `torch.nn.Module`.
    """
    import pandas as pd

    _check_model(model)
    rows = []
    for name, module in model.named_modules():
        variant = getattr(module, "gatbench_variant", None)
        if (result := check_layer(module, _get_kernel(variant or "fused"))) is None:
            continue
        reason = None if result[1] == LAZY_LAYER_REASON else result[1]
        if reason is None and variant is None:
            reason = getattr(module, "gatbench_reason", NOT_ACCELERATED_REASON)
        rows.append((name, type(module).__name__, reason is None, reason or ""))
    return pd.DataFrame(rows, columns=["name", "layer_type", "accelerated", "reason"]).astype({"accelerated": bool})


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, got {type(model).__name__}.")


def _restore_layer(module: nn.Module) -> None:
    for name in ("gatbench_name", "gatbench_variant", "gatbench_reason"):
        vars(module).pop(name, None)
    if "gatbench_name" in vars(type(module)):
        module.__class__ = type(module).__bases__[0]
    elif hasattr(module, "gatbench_name"):  # another library, such as FSDP, has subclassed the accelerated class
        vars(module)["gatbench_variant"] = None


def _get_kernel(variant: str | Kernel) -> Kernel:
    if isinstance(variant, Kernel):
        return variant
    return FUSED_KERNEL if variant == "fused" else _load_kernel(variant)


_load_kernel = cache(Kernel.from_variant)


@torch.compiler.assume_constant_result  # compiled code warns once, while it is traced
def _warn_about_stock_call(name: str, library: str, reason: str) -> None:
    # With stacklevel=1 all callers share one location, so Python shows each message once.
    warnings.warn(f"{name} ran on {library}'s code: {reason}.", StockLayerWarning, stacklevel=1)


@cache
def _create_accelerated_class(base: Any) -> Any:
    """Return a subclass of `base` that overrides `forward`. A method set on an instance would stay bound in copies."""
    supported = find_supported_layer(base)
    assert supported is not None
    kind, run_layer = supported[0], supported[1].run_layer
    if kind.library == "PyG":
        probe_stock_class(kind.stock_class)

    def run_or_fall_back(conv: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reason = get_modification_reason(conv, kind)
        if reason is None and torch.jit.is_tracing():
            reason = "torch.jit.trace would record the prepared graph as a constant"
        if reason is None:
            try:
                return run_layer(conv, kind, _get_kernel(conv.gatbench_variant), *args, **kwargs)
            except Unsupported as error:
                reason = str(error).rstrip(".")
            except TypeError as error:
                if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
                    raise
                reason = "it was called with unknown arguments"  # raised while binding the arguments of `run_layer`
        output = base.forward(conv, *args, **kwargs)  # first, so that no warning precedes a stock error
        if reason != LAZY_LAYER_REASON:
            _warn_about_stock_call(conv.gatbench_name, kind.library, reason)
        return output

    run_eagerly = torch.compiler.disable(run_or_fall_back)

    @wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.gatbench_variant is None:
            return base.forward(self, *args, **kwargs)
        # The methods of a DGL graph cannot be traced, and only `fused` can prepare a graph inside its operator.
        if torch.compiler.is_compiling() and (kind.library == "DGL" or self.gatbench_variant != "fused"):
            return run_eagerly(self, args, kwargs)
        return run_or_fall_back(self, args, kwargs)

    def reduce_layer(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _LayerFactory(kind.library), (base,), self.__getstate__()

    # PyG looks up its generated code by the module and name of the class, so the subclass keeps both.
    members = {"__module__": base.__module__, "gatbench_name": base.__name__, "__reduce_ex__": reduce_layer}
    return type(base.__name__, (base,), members | {"forward": forward, "gatbench_variant": "fused"})


@dataclass(frozen=True)
class _LayerFactory:
    """Calls `blank_layer`. Unpickling it imports `library`, and pickle loads it before its argument, the class."""

    library: str

    def __call__(self, base: type) -> nn.Module:
        return blank_layer(base)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_layer_factory, (self.library,)


def load_layer_factory(library: str) -> Callable[[type], nn.Module]:
    """Import `library` ("DGL" or "PyG") with its compatibility patches, and return `blank_layer`.

    Pickled models refer to this function by module and name, so neither may change.

    Raises:
        Unsupported: If the library is not installed.
    """
    {"DGL": import_dgl, "PyG": import_pyg}[library]()
    return blank_layer


def blank_layer(base: type) -> nn.Module:
    """Return an uninitialized accelerated layer of the stock class `base`, for pickle or `deepcopy` to restore.

    Pickled models refer to this function by module and name, so neither may change.
    """
    return object.__new__(_create_accelerated_class(base))
