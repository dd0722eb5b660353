"""The request for a measurement: the work to time, and how long to sample it. The result is a `Row`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from gatbench.errors import InputError
from gatbench.implementations import Implementation
from gatbench.rows import STAGES, Row
from gatbench.runtime.devices import DTYPES
from gatbench.runtime.validation import check_choice, check_positive
from gatbench.scores import get_score_properties
from gatbench.training.recipes import Recipe

ATTENTION_STAGES = ("attention", "attention_forward")
FORWARD_STAGES = ("inference", "attention_forward")
ALL_STAGES = (*STAGES, "attention_forward", "layer")
FEATURE_FORMATS = ("dense", "sparse")


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """The options of a timed step that do not depend on the data set or the stage.

    Attributes:
        score: The attention score: "gat", "const", "gatv2", "mlp" or "dot".
        edge_features: Number of features of each edge. None is the number that the data set was loaded with.
        dtype: Name of the dtype of weights and inputs.
        features: Storage format of the input features: "dense" or "sparse".
        fanouts: Neighbours sampled in each layer. Empty for a step on the whole graph.
        batch_size: Seed nodes of a sampled step.

    Raises:
        InputError: `score`, `dtype` or `features` is unknown, `batch_size` is not positive, or `edge_features` is
            invalid for `score`.
    """

    score: str = "gat"
    edge_features: int | None = None
    dtype: str = "float32"
    features: str = "dense"
    fanouts: tuple[int, ...] = ()
    batch_size: int | None = None

    def __post_init__(self) -> None:
        properties = get_score_properties(self.score)
        if self.edge_features is not None and (not isinstance(self.edge_features, Integral) or self.edge_features < 0):
            raise InputError(f"edge_features must be an integer of at least 0, got {self.edge_features!r}.")
        if self.edge_features and not properties.depends_on_terms:
            raise InputError(f"score={self.score!r} reads no edge features, got edge_features={self.edge_features}.")
        check_choice("dtype", self.dtype, DTYPES)
        check_choice("features", self.features, FEATURE_FORMATS)
        check_positive("batch_size", self.batch_size)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One step on one data set, which every implementation runs with the same weights and inputs.

    Attributes:
        dataset: Name of the data set.
        recipe: The model and its optimizer.
        classes: Number of output classes.
        batches_path: The file that `save_batches` wrote.
        stage: One of `ALL_STAGES`.
        options: Score, edge features, dtype, feature format and neighbour sampling.
        device: Where the step runs.
        threads: CPU thread count.
        captured: Whether the step is replayed from a CUDA graph.
        metadata: Columns that are copied into each row and do not affect the step, such as sizes and hardware.
    """

    dataset: str
    recipe: Recipe
    classes: int
    batches_path: Path
    stage: str
    options: StepOptions
    device: torch.device
    threads: int
    captured: bool = False
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of weights and inputs."""
        return DTYPES[self.options.dtype]

    @property
    def title(self) -> str:
        """A label for logs and file names, such as "cora, train, captured"."""
        axis = self.metadata.get("sweep_axis")
        point = f"{axis} {self.metadata['sweep_value']:g}" if axis else ""
        return ", ".join(filter(None, (self.dataset, point, self.stage, "captured" if self.captured else "")))

    def to_captured(self) -> Workload:
        """Return the training step on the same data, replayed from a CUDA graph."""
        return replace(self, stage="train", captured=True)

    def to_row(self, implementation: Implementation, **results: Any) -> Row:
        """Return the row of `implementation` on this workload, with the measured columns in `results`."""
        return Row(
            dataset=self.dataset,
            recipe=self.recipe.name,
            score=self.options.score,
            variant=implementation.name,
            stage=self.stage,
            device=str(self.device),
            dtype=self.options.dtype,
            features=self.options.features,
            edge_features=self.options.edge_features or 0,
            limit=implementation.is_ablation,
            captured=self.captured,
            fanout=",".join(map(str, self.options.fanouts)),
            batch_size=self.options.batch_size,
            threads=self.threads,
            **self.metadata,
            **results,
        )


@dataclass(frozen=True)
class MeasurementConfig:
    """How long to sample, and the resource limits of a worker.

    Attributes:
        budget: Seconds per row after which no process is added to the minimum.
        precision: Relative half-width of every time's confidence interval at which sampling stops.
        processes: Minimum number of processes per implementation. They run even if they exceed `budget`.
        timeout: Seconds that one call in a worker may take, such as a first call or a sample.
        memory_limit: GiB of host memory for one worker. None allows all free memory.
        jobs: Number of workers that may start concurrently. Timing is always sequential.

    Raises:
        InputError: A value is not positive.
    """

    budget: float = 6.0
    precision: float = 0.03
    processes: int = 3
    timeout: float = 300.0
    memory_limit: float | None = None
    jobs: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_positive(name, value)


def check_stages(stages: str | Sequence[str]) -> list[str]:
    """Return `stages` as a list without repeats, or raise InputError if one is not in `ALL_STAGES`."""
    names = [stages] if isinstance(stages, str) else dict.fromkeys(stages)
    return [check_choice("stage", name, ALL_STAGES) for name in names]
