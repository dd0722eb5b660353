"""`compare_model`: a user's own model, with and without `accelerate` and `torch.compile`."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from gatbench.errors import GatbenchError, InputError
from gatbench.implementations import Implementation
from gatbench.measure.comparison import check_capture_device
from gatbench.measure.environments import HARNESS_MODULE
from gatbench.measure.model_files import ModelCase, save_case
from gatbench.measure.model_inspection import inspect_acceleration, prepare_case
from gatbench.measure.model_steps import COMPILED_VARIANTS, MODEL_STAGES, MODEL_VARIANTS, ModelWorkload
from gatbench.measure.runner import BenchmarkRunner
from gatbench.measure.workload import MeasurementConfig, StepOptions, Workload
from gatbench.runtime.devices import DTYPES
from gatbench.runtime.validation import check_choice
from gatbench.workers import Environment, WorkerError

logger = logging.getLogger(__name__)


def compare_model(
    model: nn.Module | str | Path,
    *inputs: Any,
    variants: str | Sequence[str] | None = None,
    stages: str | Sequence[str] | None = None,
    name: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    threads: int | None = None,
    out: str | Path | None = None,
    captured: bool = False,
    profile: str | Path | None = None,
    **config_options: Any,
) -> pd.DataFrame:
    """Check each variant of a DGL or PyG model against a float64 copy of the stock model, and time it.

    Only copies in worker processes run, so `model`, `inputs` and the random number generators do not change. Layers
    that stay on their stock code are logged, and listed in the `note` of the accelerated rows.

    Args:
        model: A module, or `file.py:build` or `module:build` for a function that returns `(model, inputs)`.
        inputs: The positional arguments of the module's call.
        variants: Any of "stock", "compiled", "accelerated" and "accelerated_compiled". None selects all.
        stages: Any of "inference" and "train". None selects both.
        name: The `dataset` column. None uses the name of the model's class.
        device: Where the copies run. None is the device of the module's parameters, or the CPU for a function.
        dtype: The dtype that the copies' floating-point tensors are converted to. None converts nothing.
        threads: As in `compare`.
        out: As in `compare`.
        captured: As in `compare`.
        profile: Directory for traces and memory timelines.
        config_options: As in `compare`.

    Returns:
        One row for each stage and variant, in that order, with `recipe` "model". A variant that fails has a row with
        its `status` and `reason`.

    Raises:
        InputError: An argument is invalid, the function or the stock model raises, or the model cannot be copied.
        GatbenchError: The function or the stock model crashes, times out or runs out of memory.
    """
    variants = _check_names("variant", variants, MODEL_VARIANTS)
    stages = _check_names("stage", stages, MODEL_STAGES)
    dtype = None if dtype is None else check_choice("dtype", str(dtype).removeprefix("torch."), DTYPES)
    if isinstance(model, nn.Module):
        device = device or next((parameter.device for parameter in model.parameters()), None)
    elif not isinstance(model, str | Path):
        raise InputError(f"model must be a torch.nn.Module or 'file.py:build', got {type(model).__name__}.")
    elif inputs:
        raise InputError(f"inputs must be empty for model={str(model)!r}, which returns them, got {len(inputs)}.")
    device = device or "cpu"
    check_capture_device(captured, str(device))
    implementations = [Implementation(variant, variant) for variant in variants]
    commits = config_options.pop("commits", None)  # as for `open_runner`
    config = MeasurementConfig(**config_options)
    with contextlib.closing(ModelRunner(implementations, device, threads, out, profile, config, commits)) as runner:
        case = ModelCase(model, inputs) if isinstance(model, nn.Module) else str(model)
        workloads = runner.plan_model_workloads(case, stages, name, dtype)
        return runner.measure_workloads([*workloads, workloads[0].to_captured()] if captured else workloads)


class ModelRunner(BenchmarkRunner):
    """A runner whose implementations are variants of a model. They count as plug-ins, as they run a user's code."""

    def plan_model_workloads(
        self, case: ModelCase | str, stages: Sequence[str], name: str | None, dtype: str | None
    ) -> list[Workload]:
        """Save `case`, or the result of the function that it names, and return one workload for each stage.

        The other arguments and the exceptions are those of `compare_model`.
        """
        libraries = [HARNESS_MODULE, "torch._dynamo", "dgl", "numba", "torch_geometric"]
        if any(implementation.name in COMPILED_VARIANTS for implementation in self.implementations):
            libraries.append("torch._inductor.compile_fx")
        for environment in self._environments:
            self.pool.start_server(environment, libraries)
        host_columns = self._host_columns  # first, because it restarts a fork server whose workers cannot use CUDA
        self._prepared: dict[Environment, Workload | WorkerError] = {}
        for environment in self._environments:
            try:
                self._prepared[environment] = self._prepare_workload(case, name, dtype, environment)
            except WorkerError as error:  # at one of two commits, it becomes that commit's rows
                self._prepared[environment] = last_error = error
        workloads = [item for item in self._prepared.values() if isinstance(item, Workload)]
        if not workloads and last_error.bad_input:
            raise InputError(last_error.reason)
        if not workloads:
            raise GatbenchError(f"Cannot prepare {case if isinstance(case, str) else 'the model'}: {last_error}")
        metadata = host_columns | dict(workloads[-1].metadata)
        return [replace(workloads[-1], stage=stage, metadata=metadata) for stage in stages]

    def _prepare_workload(
        self, case: ModelCase | str, name: str | None, dtype: str | None, environment: Environment
    ) -> ModelWorkload:
        """Build and save the model in `environment`, and return its first stage. Raises WorkerError."""
        path, source = self.pool.create_file(".pt"), case if isinstance(case, str) else ""
        if isinstance(case, ModelCase):
            save_case(case, path)
        elif environment.checkout:
            source = environment.checkout.map_source(source)
        factory = self.pool.select_environment(environment)
        info = factory.call_function(prepare_case, path, source, self.device, dtype)
        name, acceleration = name or info.class_name, None
        with contextlib.suppress(WorkerError):  # the failure recurs in the accelerated variants, and becomes their rows
            acceleration = factory.call_function(inspect_acceleration, path, source)
        if acceleration is not None:
            counts = acceleration.accelerated_count, acceleration.layer_count
            logger.info(f"{name}: {counts[0]} of {counts[1]} attention layers are accelerated.")
            for sentence in acceleration.stock_layers:
                logger.warning(sentence)
        return ModelWorkload(
            dataset=name,
            batches_path=path,
            stage=MODEL_STAGES[0],
            options=StepOptions(dtype=info.dtype),
            device=self.device,
            threads=self.threads,
            metadata=info.columns,
            source=source,
            file_hash=info.file_hash,
            max_degree=info.max_degree,
            acceleration=acceleration,
        )

    def _select_workload(self, workload: Workload, environment: Environment) -> Workload:
        """Return `workload` on the model that `environment` built, or raise the WorkerError of that attempt."""
        if isinstance(prepared := self._prepared[environment], WorkerError):
            raise prepared
        return replace(prepared, stage=workload.stage, captured=workload.captured)

    def _compute_setup(self, workload: Workload, implementation: Implementation, plugin_fingerprint: str) -> str:
        """Also hash the saved model, whose options, such as dropout, can change without changing a checked result."""
        assert isinstance(workload, ModelWorkload)
        fingerprint = plugin_fingerprint and plugin_fingerprint + workload.file_hash
        return super()._compute_setup(workload, implementation, fingerprint)


def _check_names(kind: str, names: str | Sequence[str] | None, choices: Sequence[str]) -> list[str]:
    """Return `names` without repeats, or all `choices` if there is none. Raise InputError for an unknown name."""
    names = [names] if isinstance(names, str) else names or choices
    return [check_choice(f"model {kind}", name, choices) for name in dict.fromkeys(names)]
