"""The per-epoch metrics of a run, and the paper's rules for early stopping and for selecting the best epoch."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

type BestEpochRule = Literal["both", "loss"]


class EpochMetrics(NamedTuple):
    """The results of one epoch. Checkpoints store the fields in this order."""

    train_loss: float  # the mean over the epoch's steps, with dropout
    validation_loss: float
    validation_metric: float  # accuracy or micro-F1


class History:
    """The completed epochs of a run. A validation value improves if it is at least as good as all earlier ones.

    Args:
        epochs: The epochs that are already complete.
        keep: With "both", an epoch becomes the best if its validation loss and metric both improve. With "loss", only
            the loss must improve.
    Attributes:
        best_epoch: The 1-based number of the best epoch, or 0 before the first epoch.
        epochs_without_improvement: The number of epochs since the validation loss or metric last improved.
    """

    def __init__(self, epochs: Iterable[EpochMetrics] = (), keep: BestEpochRule = "both") -> None:
        self.keep = keep
        self.epochs: list[EpochMetrics] = []
        self.best_epoch = 0
        self.epochs_without_improvement = 0
        self._min_loss, self._max_metric = math.inf, -math.inf
        for epoch in epochs:
            self.record_epoch(epoch)

    def record_epoch(self, epoch: EpochMetrics) -> bool:
        """Append `epoch`, and return whether it is the new best epoch."""
        self.epochs.append(epoch)
        loss_improved = epoch.validation_loss <= self._min_loss
        metric_improved = epoch.validation_metric >= self._max_metric
        self._min_loss = min(self._min_loss, epoch.validation_loss)
        self._max_metric = max(self._max_metric, epoch.validation_metric)
        self.epochs_without_improvement = 0 if loss_improved or metric_improved else self.epochs_without_improvement + 1
        if is_best := loss_improved and (metric_improved or self.keep == "loss"):
            self.best_epoch = len(self.epochs)
        return is_best
