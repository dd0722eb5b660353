"""Evaluation metrics: accuracy for single-label data, and micro-F1 for multi-label data."""

from collections.abc import Callable

from torch import Tensor

from gatbench.datasets import Dataset
from gatbench.datasets.readers import ogb

ARXIV_NAMES = ("ogbn-arxiv", "ogbn_arxiv", "arxiv")  # the data set name, OGB's cache directory, the archive's directory

type Evaluator = Callable[[Tensor, Tensor], float]


def get_metric_name(labels: Tensor) -> str:
    """Return "accuracy" for `labels` [nodes], or "micro_f1" for `labels` [nodes, classes]."""
    return "accuracy" if labels.ndim == 1 else "micro_f1"


def compute_metric(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute accuracy, or micro-F1 = 2 · true positives / (predicted positives + actual positives).

    Args:
        logits: [nodes, classes]. In multi-label data, a positive logit predicts its label.
        labels: Class indices [nodes] for accuracy, or indicators [nodes, classes] for micro-F1.
    Returns:
        A float64 scalar on the device of `logits`. The host is not synchronised.
    """
    if labels.ndim == 1:
        return (logits.argmax(1) == labels).sum().double() / len(labels)
    predicted, actual = logits > 0, labels > 0
    return 2 * (predicted & actual).sum().double() / (predicted.sum() + actual.sum()).clamp(min=1)


def compute_labelled_metric(logits: Tensor, labels: Tensor) -> float | None:
    """Compute micro-F1 over the nodes with at least one positive label.

    Args:
        logits: [nodes, classes].
        labels: [nodes] or [nodes, classes].
    Returns:
        The metric, or None if the data is single-label or every node has a positive label.
    """
    if labels.ndim == 1 or (is_labelled := (labels > 0).any(1)).all():
        return None
    return float(compute_metric(logits[is_labelled], labels[is_labelled]))


def get_evaluator(dataset: Dataset) -> Evaluator:
    """Return the function from logits and labels to the test metric of `dataset`. For ogbn-arxiv it calls OGB's."""
    if dataset.name not in ARXIV_NAMES or dataset.labels.ndim > 1:
        return lambda logits, labels: float(compute_metric(logits, labels))
    ogb.compute_accuracy(dataset.labels[:1], dataset.labels[:1])  # if ogb is not installed, fail before training
    return lambda logits, labels: ogb.compute_accuracy(logits.argmax(1), labels)
