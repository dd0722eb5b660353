"""Comparisons on synthetic graphs: along one axis, or on a seeded random sample of shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from gatbench.datasets import generate
from gatbench.errors import InputError
from gatbench.implementations import Variants
from gatbench.measure.comparison import plan_workloads
from gatbench.measure.runner import open_runner
from gatbench.measure.workload import StepOptions, check_stages
from gatbench.runtime.validation import check_choice
from gatbench.training.recipes import RECIPES, Recipe
from gatbench.variants.registry import VARIANTS

DEFAULT_AXIS_VALUES = {
    "nodes": (32, 128, 512, 2048, 8192),
    "degree": (2, 8, 32, 128, 512),
    "skew": (0, 0.3, 0.6, 0.9, 1.2),
    "heads": (1, 2, 4, 8, 16),
    "width": (4, 16, 64, 256),
}
FEATURE_COUNT = 64
AXIS_IMPLEMENTATIONS = (*VARIANTS, "dgl", "pyg")

RANDOM_SAMPLE_IMPLEMENTATIONS = ("fused", "dgl", "pyg")
SAMPLED_NODE_RANGE = (30, 1_000_000)
SAMPLED_WIDTHS = (1, 7, 24, 121, 256)
SAMPLED_SHAPES = ("uniform", "power-law", "star", "batch")
MAX_DGL_BYTES = 4 * 2**30
# PyG and the float64 reference store a message for every edge.
MAX_EDGES, MAX_MESSAGE_ELEMENTS = 5_000_000, 2**28


@dataclass(frozen=True)
class SweepPoint:
    """A synthetic graph and the shape of the model's hidden layers.

    Attributes:
        nodes: Nodes in each graph.
        degree: Mean in-degree.
        shape: Degree distribution: "uniform", "power-law" or "star".
        skew: Exponent of a power-law graph's degrees. None uses the default of `generate`.
        graphs: Number of graphs in the batch.
        heads: Heads in each hidden layer.
        width: Width of a head.
        dropout: Dropout probability.
        seed: Seed of the graph and its features.
        axis: The field that the sweep varies. Empty in a random sample.
    """

    nodes: int = 1024
    degree: float = 8
    shape: str = "power-law"
    skew: float | None = None
    graphs: int = 1
    heads: int = 4
    width: int = 32
    dropout: float = 0.0
    seed: int = 0
    axis: str = ""

    @property
    def recipe(self) -> Recipe:
        """The arxiv recipe with this point's heads, width and dropout."""
        recipe = RECIPES["arxiv"].resize_model(heads=self.heads, width=self.width)
        name = f"{self.heads}x{self.width}" + (f"-dropout{self.dropout:g}" if self.dropout else "")
        return replace(recipe, name=name, dropout=self.dropout)

    def is_within_size_limits(self) -> bool:
        """Return whether one float32 layer is within `MAX_DGL_BYTES`, `MAX_EDGES` and `MAX_MESSAGE_ELEMENTS`."""
        nodes = self.nodes * self.graphs
        edges, row_width = nodes * (self.degree + 1), self.heads * self.width
        dgl_bytes = 4 * (8 * nodes * row_width + 8 * edges * self.heads + 2 * nodes * FEATURE_COUNT) + 48 * edges
        return dgl_bytes < MAX_DGL_BYTES and edges <= MAX_EDGES and edges * row_width <= MAX_MESSAGE_ELEMENTS

    def to_sweep_columns(self) -> dict[str, Any]:
        """Return the columns `sweep_axis`, `sweep_value` and `sweep_base`. Empty in a random sample."""
        if not self.axis:
            return {}
        fixed = {**vars(self), "axis": None, self.axis: None, "graphs": self.graphs if self.graphs > 1 else None}
        base = ", ".join(f"{name} {value}" for name, value in fixed.items() if value or (name, value) == ("skew", 0))
        return {"sweep_axis": self.axis, "sweep_value": getattr(self, self.axis), "sweep_base": base}


def make_axis_points(axis: str, values: Sequence[float] | None, base: SweepPoint) -> list[SweepPoint]:
    """Return copies of `base` with each value for the field `axis`, in ascending order.

    Args:
        axis: "nodes", "degree", "skew", "heads" or "width".
        values: None selects those `DEFAULT_AXIS_VALUES` for which the degree is less than the number of nodes.
        base: The values of the other fields.

    Raises:
        InputError: `axis` is unknown, a value is invalid for it, or a degree is not less than the number of nodes.
    """
    check_choice("axis", axis, DEFAULT_AXIS_VALUES)
    is_integer_axis = axis in ("nodes", "heads", "width")
    for value in values or ():
        if not math.isfinite(value) or (is_integer_axis and (value < 1 or value != int(value))):
            raise InputError(f"{axis} must be {'a positive integer' if is_integer_axis else 'finite'}, got {value:g}.")
    changes: list[dict[str, Any]] = [
        {axis: int(value) if is_integer_axis else value} for value in sorted(set(values or DEFAULT_AXIS_VALUES[axis]))
    ]
    points = [replace(base, axis=axis, **change) for change in changes]
    valid_points = [point for point in points if point.degree < point.nodes]
    if not valid_points or (values and len(valid_points) < len(points)):
        invalid = next(point for point in points if point not in valid_points)
        raise InputError(f"degree must be less than nodes, got degree={invalid.degree:g} and nodes={invalid.nodes}.")
    return valid_points


def sample_points(count: int, seed: int = 0) -> list[SweepPoint]:
    """Return `count` points whose node counts are evenly spaced on a log scale, and whose other fields are random.

    A point that exceeds the size limits is sampled again. The same `seed` gives the same points.
    """
    rng, points = np.random.default_rng(seed), []
    for index, total_nodes in enumerate(np.geomspace(*SAMPLED_NODE_RANGE, count).round().astype(int).tolist()):
        while True:
            shape = str(rng.choice(SAMPLED_SHAPES))
            nodes = min(int(rng.integers(10, 65)), total_nodes // 2) if shape == "batch" else total_nodes
            point = SweepPoint(
                nodes=nodes,
                degree=min(round(2 ** rng.uniform(1, 6)), nodes // 2),
                shape="uniform" if shape == "batch" else shape,
                graphs=total_nodes // nodes,
                heads=int(rng.integers(1, 17)),
                width=int(rng.choice(SAMPLED_WIDTHS)),
                dropout=float(rng.choice([0.0, 0.6])),
                seed=seed * count + index,
            )
            if point.is_within_size_limits():
                points.append(point)
                break
    return points


def run_sweep(
    points: Sequence[SweepPoint],
    variants: Variants | None = None,
    stages: Sequence[str] | None = None,
    *,
    score: str = "gat",
    edge_features: int | None = None,
    dtype: str = "float32",
    **runner_options: Any,
) -> pd.DataFrame:
    """Measure each point, with one graph in memory at a time.

    Args:
        points: The result of `make_axis_points` or `sample_points`.
        variants: None selects `AXIS_IMPLEMENTATIONS` or `RANDOM_SAMPLE_IMPLEMENTATIONS`.
        stages: None selects "layer".
        score: As in `compare`.
        edge_features: Number of random features of each edge.
        dtype: As in `compare`.
        runner_options: Other keywords of `open_runner`.

    Returns:
        One row for each point, stage and implementation.

    Raises:
        InputError: An argument is invalid.
    """
    stages = check_stages(stages or "layer")
    options = StepOptions(score=score, edge_features=edge_features, dtype=dtype)
    variants = variants or (AXIS_IMPLEMENTATIONS if points[0].axis else RANDOM_SAMPLE_IMPLEMENTATIONS)
    frames = []
    with open_runner(variants, **runner_options) as runner:
        for point in points:
            dataset = generate(
                point.nodes, point.degree, point.shape, point.skew, point.graphs, FEATURE_COUNT, seed=point.seed
            )
            if not point.axis:
                dataset = replace(dataset, name=f"{dataset.name}-{point.recipe.name}")
            workloads = plan_workloads(runner, dataset, point.recipe, stages, options, **point.to_sweep_columns())
            del dataset
            frames.append(runner.measure_workloads(workloads))
    return pd.concat(frames, ignore_index=True)
