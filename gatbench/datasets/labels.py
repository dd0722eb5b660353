"""Converts labels to class indices, and decides which nodes have no label."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from gatbench.errors import InputError

MISSING_VALUES = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "-")  # case-folded
AMBIGUOUS_LABELS = ("none", "unknown", "unlabeled", "unlabelled", "missing")


class EncodedLabels(NamedTuple):
    """Labels as `Dataset` stores them."""

    values: np.ndarray  # int64 [nodes], or float32 [nodes, classes]; zeros for an unlabelled node
    class_count: int
    is_labelled: np.ndarray  # bool [nodes]


def encode_labels(
    name: str, labels: np.ndarray, node_count: int, class_count: int | None, missing_labels: Collection[str] | None
) -> EncodedLabels:
    """Validate and encode labels.

    Args:
        name: The data set's name, for error messages.
        labels: [nodes] integers or strings, or [nodes, classes] of 0 and 1.
        node_count: The graph's node count.
        class_count: If set, the labels are already class indices. Otherwise distinct values are numbered in order.
        missing_labels: The values that mean "no label", besides NaN and empty strings. None selects MISSING_VALUES
            and negative numbers, except that -1 is a class if every label is -1 or 1.
    Returns:
        The encoded labels. A matrix with at most one 1 per row is one-hot, and its all-zero rows are unlabelled.
    Raises:
        InputError: The shape or a value is invalid, a value is in AMBIGUOUS_LABELS, or no node has a label.
    """
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim not in (1, 2) or len(labels) != node_count:
        raise InputError(f"The labels of {name} have shape {list(labels.shape)}, but it has {node_count:,} nodes.")
    if labels.dtype.kind not in ("biufUSO" if labels.ndim == 1 else "biuf"):
        raise InputError(f"The labels of {name} must be integers, or one string per node, got {labels.dtype}.")
    if labels.ndim == 2:
        is_labelled = ~np.isnan(labels).all(axis=1)
        if not ((labels == 0) | (labels == 1))[is_labelled].all():
            raise InputError(
                f"{name} has {labels.shape[1]} labels per node, so each must be 0 or 1. To select one column of a "
                "table, pass --label-column."
            )
        row_sums = labels.sum(axis=1)
        if (row_sums > 1).any():
            return EncodedLabels(np.nan_to_num(labels.astype(np.float32), copy=False), labels.shape[1], is_labelled)
        labels, class_count, is_labelled = labels.argmax(axis=1), labels.shape[1], row_sums == 1
    else:
        if labels.dtype.kind in "SO":
            labels = np.where(pd.isna(labels), "", labels.astype(str))
        is_labelled = ~np.isin(labels, _find_missing_values(name, np.unique(labels), missing_labels)) & ~pd.isna(labels)
        if labels.dtype.kind == "f" and (labels[is_labelled] % 1 != 0).any():
            raise InputError(f"The labels of {name} have fractions, but must be classes: integers or strings.")
    if not is_labelled.any():
        raise InputError(f"No node of {name} has a label. Omit the labels to measure it with random ones.")
    values = np.zeros(node_count, np.int64)
    values[is_labelled] = labels[is_labelled] if class_count else np.unique(labels[is_labelled], return_inverse=True)[1]
    return EncodedLabels(values, class_count or int(values.max()) + 1, is_labelled)


def _find_missing_values(name: str, values: np.ndarray, missing_labels: Collection[str] | None) -> np.ndarray:
    """Return those of the distinct `values` that mean "no label"."""
    texts = pd.Series(values.astype(str)).str.strip().str.casefold()
    numbers = pd.to_numeric(texts, errors="coerce")
    if missing_labels is not None:
        requested = pd.Series(["", *missing_labels]).str.strip().str.casefold()
        return values[texts.isin(requested) | numbers.isin(pd.to_numeric(requested, errors="coerce").dropna())]
    if len(ambiguous := texts[texts.isin(AMBIGUOUS_LABELS)]):
        raise InputError(
            f"The label {ambiguous.iloc[0]!r} of {name} could be a class or a missing label. Pass --missing-labels "
            f"{ambiguous.iloc[0]} if it is missing, or --missing-labels NA if it is a class."
        )
    is_missing = texts.isin(MISSING_VALUES)
    is_signed_binary = (numbers[~is_missing].abs() == 1).all()
    return values[is_missing if is_signed_binary else is_missing | (numbers < 0)]
