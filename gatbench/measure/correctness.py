"""Checks an implementation's output and gradients against the same step in float64."""

from __future__ import annotations

import math
from functools import cached_property
from pathlib import Path

import torch

from gatbench.measure.memory import release_memory
from gatbench.measure.model_steps import ModelWorkload
from gatbench.measure.references import GatReference, ModelReference, Results, compute_max_abs, is_output
from gatbench.measure.settings import apply_settings
from gatbench.measure.workload import Workload
from gatbench.verify.tolerance import compute_relative_error


class CorrectnessChecker:
    """The object in a checking worker. It runs the reference on `workload` once, for all implementations.

    Attributes:
        expected: The reference's output and gradients, by name.
        tolerance: The largest relative error that rounding explains in any result.
    """

    def __init__(self, workload: Workload) -> None:
        apply_settings(workload)
        self._reference = ModelReference(workload) if isinstance(workload, ModelWorkload) else GatReference(workload)
        self.expected, self.tolerance = self._reference.expected, self._reference.tolerance
        release_memory(workload.device)

    def check_results(self, path: Path) -> tuple[float, str]:
        """Compare the results that `Trial.make_first_call` saved at `path` with the reference's.

        Returns:
            The largest relative error, and a description of the first mismatch, which is empty if there is none.
        """
        errors = self._compute_errors(torch.load(path, mmap=True, weights_only=True))
        for name, error in errors.items():
            tolerance = self.tolerance
            if tolerance < error < math.inf:
                tolerance += self._extra_tolerances[name]
            if error > tolerance:
                subject = f"The {name}" if is_output(name) else f"The gradient of {name}"
                mismatch = f"is off by {error:.2g}, where rounding explains {tolerance:.2g}"
                mismatch = "is not finite or has the wrong shape" if error == math.inf else mismatch
                remedy = " gatbench verify looks for the cause." if isinstance(self._reference, GatReference) else ""
                return max(errors.values()), f"{subject} {mismatch}.{remedy}"
        return max(errors.values()), ""

    def _compute_errors(self, results: Results) -> dict[str, float]:
        """Return each result's maximum error, relative to its scale. A missing gradient counts as 0."""
        errors = {}
        for name, expected in self.expected.items():
            error = compute_relative_error(results[name] if name in results else torch.zeros_like(expected), expected)
            errors[name] = error * (compute_max_abs(expected) or 1.0) / (self._reference.scales[name] or 1.0)
        return errors

    @cached_property
    def _extra_tolerances(self) -> dict[str, float]:
        """What the reference adds to the tolerance of each result. It is computed only if an error exceeds that."""
        return self._reference.compute_extra_tolerances(self._compute_errors)
