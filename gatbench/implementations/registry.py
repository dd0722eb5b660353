"""Resolves names and callables to implementations: variants, plug-ins, baselines and ablations."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import entry_points

import cloudpickle

from gatbench.errors import InputError
from gatbench.implementations.ablations import ABLATIONS
from gatbench.implementations.baselines import BASELINES, Baseline
from gatbench.runtime.imports import import_dgl, import_pyg
from gatbench.variants.registry import (
    ENTRY_POINT_GROUP,
    VARIANTS,
    Attend,
    find_variant,
    get_display_name,
    is_existing_file,
    split_label,
)
from gatbench.workers import CURRENT_ENVIRONMENT, Checkout, Environment, find_interpreter

type Variants = str | Attend | Iterable[str | Attend] | Mapping[str, str | Attend]


DEFAULT_IMPLEMENTATIONS = (*VARIANTS, *BASELINES)
BUILT_IN_NAMES = (*DEFAULT_IMPLEMENTATIONS, "reference", *ABLATIONS)
DGL_DEPENDENT_NAMES = ("udf", "edge_softmax", "dgl", "neighbour_sum")


@dataclass(frozen=True)
class Implementation:
    """A picklable reference to an attention function. Creating it runs none of the function's code.

    Attributes:
        name: The `variant` column of its rows.
        source: A built-in name, an entry point, `file.py:function`, `module:function`, or a pickled callable.
        environment: The interpreter and the commit that it runs in.
    """

    name: str
    source: str | bytes
    environment: Environment = CURRENT_ENVIRONMENT

    @property
    def baseline(self) -> Baseline | None:
        """The DGL or PyG baseline that `source` names, or None."""
        return BASELINES.get(self.source) if isinstance(self.source, str) else None

    @property
    def is_ablation(self) -> bool:
        """Whether it omits a part of attention, and so is neither checked nor ranked."""
        return self.source in ABLATIONS

    @property
    def is_plugin(self) -> bool:
        """Whether its code is outside gatbench."""
        return self.source not in BUILT_IN_NAMES

    @property
    def uses_dgl(self) -> bool:
        """Whether it is a built-in implementation that needs DGL."""
        return self.source in DGL_DEPENDENT_NAMES

    def to_checkout(self, checkout: Checkout) -> Implementation:
        """Return the same implementation at the commit of `checkout`."""
        source = checkout.map_source(self.source) if isinstance(self.source, str) else self.source
        return replace(self, source=source, environment=replace(self.environment, checkout=checkout))

    def load(self) -> Attend:
        """Import and return the attention function. Call it in a worker, because importing a plug-in runs its code.

        Raises:
            InputError: A plug-in cannot be found or imported, or this process is not in its interpreter.
            Unsupported: It needs DGL or PyG, and that library is missing or fails to load.
        """
        if not self.environment.is_interpreter_running:
            raise InputError(
                f"{self.name} names the interpreter {self.environment.python}, but this command runs every "
                "implementation in its own. Run gatbench in that interpreter."
            )
        if isinstance(self.source, bytes):
            return cloudpickle.loads(self.source)
        if self.uses_dgl:
            import_dgl()
        if self.baseline is not None:
            if self.baseline.library == "pyg":
                import_pyg()
            return self.baseline.attend
        return ABLATIONS.get(self.source) or find_variant(self.source)


def find_implementations(variants: Variants | None, include_ablations: bool = False) -> list[Implementation]:
    """Resolve `variants` to implementations with distinct names.

    Args:
        variants: A name, `file.py:function`, `module:function` or callable; an iterable of them; or a mapping from
            row names to them. None selects `DEFAULT_IMPLEMENTATIONS`. A callable is named by its `__name__`. A name
            that is repeated, or that belongs to another built-in implementation, gets a suffix such as "#2".
            A string may start with `NAME=`, which names its rows, and end with `@PYTHON`, which selects an interpreter.
        include_ablations: Whether to append the ablations.

    Raises:
        InputError: `variants` is empty, a name is unknown, an interpreter is missing, or a callable cannot be pickled.
    """
    if variants is None:
        variants = DEFAULT_IMPLEMENTATIONS
    elif isinstance(variants, str) or callable(variants):
        variants = [variants]
    named_variants = (
        variants.items()
        if isinstance(variants, Mapping)
        else [
            split_label(variant) if isinstance(variant, str) else (get_display_name(variant), variant)
            for variant in variants
        ]
    )
    implementations: dict[str, Implementation] = {}
    for name, variant in named_variants:
        # Tables identify baselines and variants by name, so a plug-in must not take a built-in name.
        label, copy_count = name, 1
        while label in implementations or (label in BUILT_IN_NAMES and variant != label):
            copy_count += 1
            label = f"{name}#{copy_count}"
        implementations[label] = _make_implementation(label, variant)
    if not implementations:
        raise InputError("variants is empty. Pass at least one implementation, or None for the defaults.")
    return list(
        (implementations | {name: Implementation(name, name) for name in ABLATIONS if include_ablations}).values()
    )


def split_interpreter(variant: str) -> tuple[str, str | None]:
    """Split `SOURCE@PYTHON` after the first complete source, as both paths may contain "@". PYTHON may be None."""
    for match in () if is_existing_file(variant) else re.finditer("@", variant):
        source = variant[: match.start()]
        if source in _list_names() or re.search(r"(\.py|:[\w.]+)$", source):
            return source, variant[match.end() :]
    return variant, None


def _make_implementation(name: str, variant: str | Attend) -> Implementation:
    """Return the implementation of a callable, or of a string without a label. Raise InputError if it is unknown."""
    if callable(variant):
        return Implementation(name, _pickle_callable(variant))
    source, python = split_interpreter(variant) if isinstance(variant, str) else ("", None)
    if not (source in BUILT_IN_NAMES or ":" in source or source.endswith(".py") or source in _list_names()):
        names = ", ".join(name for name in _list_names() if name != "reference")
        raise InputError(f"Unknown variant {variant!r}. Choose from {names}, or give path/to/kernel.py:attend.")
    return Implementation(name, source, Environment("" if python is None else find_interpreter(python)))


def _list_names() -> list[str]:
    """Return the names of the built-in implementations and of the entry points."""
    return [*BUILT_IN_NAMES, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]


def _pickle_callable(attend: Attend) -> bytes:
    """Serialise `attend` with cloudpickle, or raise InputError."""
    # cloudpickle sends a module's functions by name, but a worker cannot import a module that was loaded by path.
    module = inspect.getmodule(attend)
    if module is not None and module.__name__ != "__main__":
        package = module.__name__.partition(".")[0]
        if not any(finder.find_spec(package, None) for finder in sys.meta_path):
            cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(attend)
    except Exception as error:
        raise InputError(
            f"{get_display_name(attend)} cannot be sent to a worker process ({error}). "
            "Put it in a file and pass 'kernel.py:attend'."
        ) from error
