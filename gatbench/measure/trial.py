"""One implementation on one workload in one process: its first call, its samples and its memory."""

from __future__ import annotations

import gc
import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gatbench.implementations import Implementation
from gatbench.measure import profiling
from gatbench.measure.memory import PeakMemoryTracker, release_memory
from gatbench.measure.model_steps import ModelStepFactory, ModelWorkload
from gatbench.measure.resume import compute_plugin_fingerprint
from gatbench.measure.settings import apply_settings, check_settings
from gatbench.measure.steps import GatStepFactory, Step, StepFactory, capture_step
from gatbench.measure.workload import Workload
from gatbench.runtime.devices import measure_seconds

SAMPLE_SECONDS = 0.04  # a sample is the mean of as many steps as take this long
MAX_WARMUP_SECONDS = 10.0  # a shorter step is measurably slower after other workers have evicted its caches
MAX_IDLE_GPU_BYTES = 2**28  # that an idle worker may keep in the CUDA allocator's cache


class Trial:
    """The object in a timing worker. Call `make_first_call`, `take_sample` in each round, then `collect_readings`.

    The constructor loads `implementation` and the data of `workload`, and warms up.
    """

    def __init__(self, workload: Workload, implementation: Implementation) -> None:
        self.workload, self.device, self.implementation = workload, workload.device, implementation
        self._factory: StepFactory = (
            ModelStepFactory(workload, implementation)
            if isinstance(workload, ModelWorkload)
            else GatStepFactory(workload, implementation)
        )
        self._warmup_seconds = measure_seconds(self._factory.run_warmup, self.device)
        self._memory_tracker, self._has_sampled = PeakMemoryTracker(self.device), False
        self._plugin_fingerprint, self._fingerprinted_modules = "", set[str]()

    def make_first_call(self, results_path: Path | None) -> float:
        """Build the step and run it once on each batch.

        Args:
            results_path: Where to save the output and gradients for `CorrectnessChecker`. None saves nothing.

        Returns:
            Seconds of the warm-up, the first step and any CUDA graph capture.
        """
        workload = self.workload
        results: dict[str, Tensor] = {}

        def run_first_step() -> None:
            self._step: Step = self._factory.make_step()
            results.update(self._step.compute_results())

        seconds = self._warmup_seconds + measure_seconds(run_first_step, self.device)
        if results_path is not None:
            if workload.captured or not self._factory.is_deterministic:
                results.clear()
                results.update(self._compute_deterministic_results())
            self._save_results({name: tensor.to_dense().cpu() for name, tensor in results.items()}, results_path)
        results.clear()
        for _ in range(self._step.batch_count - 1):
            self._step.run()
        self._memory_tracker.reset_peak()
        if workload.captured:  # a captured step allocates its memory during capture
            seconds += measure_seconds(self._capture_step, self.device)
        self._release_memory()
        return seconds

    def _capture_step(self) -> None:
        """Replace the step by its CUDA graph."""
        self._step = capture_step(self._step, self.device)

    def _compute_deterministic_results(self) -> dict[str, Tensor]:
        """Return the output and gradients of a new step without dropout or weight updates, on the CPU."""
        step = self._factory.make_step(deterministic=True)
        step = capture_step(step, self.device) if self.workload.captured else step
        return {name: tensor.cpu() for name, tensor in step.compute_results().items()}

    def _save_results(self, results: dict[str, Tensor], path: Path) -> None:
        """Save the checked results to `path`, and fingerprint the plug-in that computed them."""
        torch.save(results, path)
        if self.implementation.is_plugin:
            self._plugin_fingerprint = compute_plugin_fingerprint(self.implementation.source, results)
            self._fingerprinted_modules = set(sys.modules)

    def get_plugin_fingerprint(self) -> str:
        """Return the plug-in's fingerprint at the checked call, or "" if a module has been imported since then."""
        return self._plugin_fingerprint if sys.modules.keys() <= self._fingerprinted_modules else ""

    def take_sample(self) -> float:
        """Return the seconds per step in the steady state.

        Raises:
            Unsupported: The implementation has changed a setting that all implementations share.
        """
        step = self._step
        if not self._has_sampled:
            apply_settings(self.workload)  # Numba's first parallel call resets torch's thread count
        seconds = measure_seconds(step.run, self.device, step.batch_count)
        if seconds < MAX_WARMUP_SECONDS:
            if self.device.type == "cuda":  # the first step includes allocations, so it overestimates the others
                seconds = measure_seconds(step.run, self.device, step.batch_count)
            step_count = step.batch_count * math.ceil(SAMPLE_SECONDS / seconds / step.batch_count)
            seconds = measure_seconds(step.run, self.device, step_count)
        self._has_sampled = True
        check_settings(self.workload)
        self._release_memory()
        return seconds

    def _release_memory(self) -> None:
        """Free garbage and a large CUDA cache, for the worker that is timed next."""
        gc.collect()
        if self.device.type == "cuda":
            cached_bytes = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            if cached_bytes > MAX_IDLE_GPU_BYTES:
                release_memory(self.device)

    def collect_readings(self) -> dict[str, float]:
        """Return the columns `peak_bytes` and, where they apply, `prepare_seconds` and `reserved_bytes`."""
        step = self._step
        columns: dict[str, float] = dict(self._memory_tracker.read_peak(step.run))
        if step.prepare_graphs is not None:
            columns["prepare_seconds"] = measure_seconds(step.prepare_graphs, self.device) / step.batch_count
        self._release_memory()
        return columns

    def count_tensor_bytes(self, trace_path: Path) -> dict[str, int]:
        """Return `profiling.count_tensor_bytes` of one step. Empty for a replay, which allocates and saves nothing."""
        return {} if self.workload.captured else profiling.count_tensor_bytes(self._step.run, self.device, trace_path)

    def write_profile(self, path_prefix: Path) -> dict[str, Any]:
        """Return `profiling.write_profile` of one step."""
        return profiling.write_profile(self._step.run, self.device, path_prefix)

    def run_step(self) -> None:
        """Run one step and keep its memory reserved, so that the parent can read it through NVML."""
        measure_seconds(self._step.run, self.device)
