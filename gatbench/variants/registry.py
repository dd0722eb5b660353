"""Finds a variant by name. A variant or a plug-in is a function

    attend(graph, src_terms, dst_terms, values, score, dropout) -> Tensor [num_dst, heads, width]

This module loads without torch.
"""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from gatbench.errors import InputError
from gatbench.variants.loader import call_loader, load_function

if TYPE_CHECKING:
    from torch import Tensor

Attend = Callable[..., "Tensor"]

VARIANTS = ("dense", "udf", "edge_softmax", "fused")
ENTRY_POINT_GROUP = "gatbench.variants"


def find_variant(variant: str | Attend) -> Attend:
    """Return the `attend` function of a variant or plug-in.

    Args:
        variant: A built-in name, an entry point's name, `file.py`, `file.py:function`, `module:function`, or the
            function itself.

    Raises:
        InputError: If the name is unknown, or the plug-in cannot be imported or is not callable.
    """
    if callable(variant):
        return variant
    if variant in (*VARIANTS, "reference"):
        return importlib.import_module(f"{__package__}.{variant}").attend
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if variant not in plugins.names and ":" not in variant and not variant.endswith(".py"):
        names = ", ".join([*VARIANTS, *sorted(plugins.names)])
        raise InputError(f"Unknown variant {variant!r}. Choose from {names}, or give path/to/kernel.py:attend.")
    if variant in plugins.names:
        return call_loader(plugins[variant].load, variant, "variant")
    return load_function(variant, "attend", "variant")


def get_display_name(variant: str | Attend) -> str:
    """Return a variant's name for rows and messages: the string itself, or the name of the callable or of its class."""
    return variant if isinstance(variant, str) else getattr(variant, "__name__", type(variant).__name__)


def split_label(variant: str) -> tuple[str, str]:
    """Split `NAME=SOURCE` into its two parts. Without a label, both are `variant`.

    Raises:
        InputError: A part is empty.
    """
    label, separator, source = variant.partition("=")
    if not separator or re.search("[/:@]", label) or is_existing_file(variant):  # the sign is part of a path
        return variant, variant
    if not label or not source:
        raise InputError(f"variant must have the form NAME=SOURCE, such as old=kernel.py:attend, got {variant!r}.")
    return label, source


def is_existing_file(variant: str) -> bool:
    """Return whether the whole of `variant` is `file.py` or `file.py:function`, for a file that exists."""
    match = re.fullmatch(r"(.*\.py)(:\w+)?", variant)
    return match is not None and os.path.isfile(match[1])
