"""Plans, compiles and measures workloads for one set of implementations on one device."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
import torch

from gatbench.datasets import Dataset
from gatbench.errors import GatbenchError, InputError
from gatbench.implementations import Implementation, Variants, find_implementations
from gatbench.measure.batches import count_nodes_and_edges, make_full_batch, sample_batches, save_batches
from gatbench.measure.environments import (
    HARNESS_MODULE,
    EnvironmentInfo,
    probe_device_in,
    probe_environment,
    start_servers,
)
from gatbench.measure.resume import StoredRows, compute_source_fingerprint
from gatbench.measure.scheduler import MeasurementState, RoundScheduler, start_trial
from gatbench.measure.settings import DeviceInfo, choose_thread_count
from gatbench.measure.trial import Trial
from gatbench.measure.workload import ATTENTION_STAGES, MeasurementConfig, StepOptions, Workload
from gatbench.rows import Row, append_row, to_frame
from gatbench.runtime.devices import find_device, get_free_bytes, open_nvml
from gatbench.runtime.host import describe_host
from gatbench.runtime.validation import check_positive
from gatbench.training.recipes import Recipe
from gatbench.workers import Checkout, Environment, WorkerError, WorkerPool, run_concurrently

logger = logging.getLogger(__name__)

COMPILED_IMPLEMENTATIONS = ("fused", "pyg_compiled")
CUDA_WORKER_BYTES = 4 * 2**30  # of host memory, and also of GPU memory


@dataclass(frozen=True)
class CommitPair:
    """The two commits of a regression check. Each implementation has a row for `base`, followed by one for `new`.

    Attributes:
        base: The commit before a change.
        new: The commit after it.
        threshold: The relative slowdown that is a regression. Sampling continues until each case is on one side of it.
    """

    base: Checkout
    new: Checkout
    threshold: float


class BenchmarkRunner:
    """Owns the worker pool and the output file of a run.

    Call `plan_workloads`, optionally `compile_ahead`, then `measure_workloads` and `close`.

    Args:
        implementations: What to measure on each workload.
        device: "cpu", "cuda" or "cuda:N".
        threads: CPU thread count of every implementation. None uses torch's count, less the busy cores.
        out: File to append rows to and to resume from.
        profile: Directory for traces and memory timelines. None disables profiling.
        config: Sampling options and resource limits.
        commits: Two commits at which to measure each implementation. None measures the working tree.

    Raises:
        InputError: `device` does not exist, `threads` is not positive, or `out` is not a writable file of rows.
    """

    def __init__(
        self,
        implementations: list[Implementation],
        device: str | torch.device = "cpu",
        threads: int | None = None,
        out: str | Path | None = None,
        profile: str | Path | None = None,
        config: MeasurementConfig | None = None,
        commits: CommitPair | None = None,
    ) -> None:
        check_positive("threads", threads)
        if commits is not None:
            implementations = [
                item.to_checkout(checkout) for item in implementations for checkout in (commits.base, commits.new)
            ]
        self.implementations, self.device, self.commits = implementations, find_device(str(device)), commits
        self.config, self.threads = config or MeasurementConfig(), threads or choose_thread_count()
        self.output_path, self.profile_directory = (
            None if path is None else Path(path).resolve() for path in (out, profile)
        )
        self._stored_rows = StoredRows(self.output_path)
        if self.output_path is not None:
            self.output_path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(self.output_path.parent, os.W_OK):
                raise InputError(f"out must be in a writable directory, got {self.output_path}.")
        if self.profile_directory is not None:
            self.profile_directory.mkdir(parents=True, exist_ok=True)
        self._source_fingerprint = compute_source_fingerprint()
        self._read_gpu_bytes: Callable[[], int] | None = None
        self._are_plugins_checked = False
        is_cuda = self.device.type == "cuda"
        self.pool = WorkerPool([HARNESS_MODULE], self.threads, is_cuda, self.config.timeout, self.config.memory_limit)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.close)
            self._environments = start_servers(self.pool, implementations)
            cleanup.pop_all()

    def close(self) -> None:
        """Kill all workers and delete the planned data."""
        self.pool.close()

    @cached_property
    def _jobs(self) -> int:
        """Workers that start concurrently. A first call is compute-bound on the CPU, and mostly waits on a GPU."""
        if self.config.jobs or self.device.type != "cuda":
            return self.config.jobs or 1
        max_workers = min(get_free_bytes(torch.device("cpu")), self._device_info.free_bytes) // CUDA_WORKER_BYTES
        return max(1, min(psutil.cpu_count() or 1, max_workers))

    @cached_property
    def _environment_infos(self) -> dict[Environment, EnvironmentInfo]:
        """The result of `probe_environment` for each environment."""
        return {environment: probe_environment(self.pool, environment) for environment in self._environments}

    @cached_property
    def _device_info(self) -> DeviceInfo:
        """The result of `probe_device` in the first environment. On CUDA, the others are checked too."""
        environments = list(self._environment_infos)[: None if self.device.type == "cuda" else 1]
        first_info, *_ = [probe_device_in(self.pool, environment, self.device) for environment in environments]
        return first_info

    @cached_property
    def _host_columns(self) -> dict[str, Any]:
        """The columns that describe the hardware and the software. The first access opens NVML."""
        columns = dict(self._device_info.columns)
        if self.device.type == "cuda" and (nvml := open_nvml(self._device_info.uuid, self.device.index)):
            driver, self._read_gpu_bytes = nvml
            columns["driver"] = f"{driver}, {columns['driver']}"
        return {**columns, **describe_host()}

    def _check_plugins(self) -> None:
        """Raise InputError if a plug-in cannot be found. Any other failure to load recurs later, and becomes a row."""
        reasons: dict[str, str] = {}
        for implementation in self.implementations:
            try:
                if implementation.is_plugin:
                    self.pool.select_environment(implementation.environment).start_worker(implementation.load).close()
            except WorkerError as error:
                # One of two commits may lack the plug-in, which is a result of the check.
                if error.bad_input and (self.commits is None or implementation.name in reasons):
                    raise InputError(error.reason) from None
                if error.bad_input:
                    reasons[implementation.name] = error.reason
        self._are_plugins_checked = True

    def plan_workloads(
        self,
        dataset: Dataset,
        recipe: Recipe,
        stages: Sequence[str],
        options: StepOptions | None = None,
        **metadata: Any,
    ) -> list[Workload]:
        """Write the timed batches of `dataset` to a temporary file, and return one workload for each stage.

        Args:
            dataset: The graph, features and labels.
            recipe: The model and its optimizer.
            stages: Names from `ALL_STAGES`.
            options: Score, dtype, feature format and neighbour sampling. None uses the defaults.
            metadata: Further columns of each row, such as `sweep_axis`.

        Raises:
            InputError: A plug-in cannot be found, or `dataset` has no training nodes.
            GatbenchError: Neighbour sampling failed.
        """
        options = options or StepOptions()
        metadata |= self._host_columns
        metadata |= {"fingerprint": dataset.fingerprint, "random_features": dataset.random_features}
        if not self._are_plugins_checked:
            self._check_plugins()
        path, batch = self.pool.create_file(".pt"), make_full_batch(dataset, None if options.fanouts else recipe)
        save_batches([batch], path)
        if options.fanouts:
            try:
                columns = self.pool.call_function(sample_batches, path, options.fanouts, options.batch_size)
            except WorkerError as error:
                raise GatbenchError(f"Cannot sample {dataset.name}: {error}") from None
            options = replace(options, batch_size=columns.pop("batch_size"))
            metadata |= columns
        else:
            metadata |= count_nodes_and_edges([batch])
        return [
            Workload(
                dataset=dataset.name,
                recipe=recipe,
                classes=dataset.classes,
                batches_path=path,
                stage=stage,
                options=options,
                device=self.device,
                threads=self.threads,
                metadata=metadata,
            )
            for stage in stages
        ]

    def compile_ahead[R](
        self, workloads: Sequence[Workload], extra_tasks: Sequence[Callable[[], R]] = ()
    ) -> list[Callable[[], R]]:
        """With several jobs, make the first calls of all `workloads` concurrently, to fill the on-disk kernel caches.

        Args:
            workloads: Results of `plan_workloads`.
            extra_tasks: Callables to run on the same thread pool.

        Returns:
            One callable for each extra task, as from `run_concurrently`. A failed first call is ignored here; it
            recurs in `measure_workloads`.
        """
        tasks: list[Callable[[], Any]] = [
            partial(self._run_first_call, workload, implementation)
            for workload in workloads
            if self._jobs > 1 and len(workloads) > 1 and not workload.captured
            for implementation in self.implementations
            if implementation.source in COMPILED_IMPLEMENTATIONS
            and self._find_reusable_record(workload, implementation) is None
        ]
        if tasks:
            logger.info(f"Compiling for {len(tasks)} cases.")
        return run_concurrently([*extra_tasks, *tasks], self._jobs)[: len(extra_tasks)]

    def measure_workloads(self, workloads: Sequence[Workload]) -> pd.DataFrame:
        """Return one row for each workload and implementation, in that order, and delete the workloads' data."""
        frame = to_frame([row for workload in workloads for row in self._measure_workload(workload)])
        for workload in workloads:
            workload.batches_path.unlink(missing_ok=True)
        return frame

    def _measure_workload(self, workload: Workload) -> list[Row | dict[str, Any]]:
        """Return each implementation's row: a reusable stored record, or else a new measurement."""
        logger.info(f"{workload.title}:")
        rows: dict[Implementation, Any] = {
            implementation: self._find_reusable_record(workload, implementation)
            for implementation in self.implementations
            # In the attention stages, no_attention would time an empty step.
            if implementation.source != "no_attention" or workload.stage not in ATTENTION_STAGES
        }
        # Only interleaved rows of different environments are comparable, so reuse either one whole run or nothing.
        if len(self._environments) > 1 and len({row and row["run"] for row in rows.values()}) > 1:
            rows = dict.fromkeys(rows)
        states = [MeasurementState(implementation) for implementation, row in rows.items() if row is None]
        if reused_count := len(rows) - len(states):
            logger.info(f"  Reusing {reused_count} rows that {self.output_path} has for this code, data and machine.")

        def save_row(state: MeasurementState) -> None:
            setup = self._compute_setup(workload, state.implementation, state.plugin_fingerprint)
            row = rows[state.implementation] = self._make_row(
                workload, state.implementation, setup=setup, **state.columns
            )
            if self.output_path is not None:
                append_row(self.output_path, row)
            outcome = f"{row.seconds * 1e3:,.3f} ms" if row.seconds else f"{row.status}. {row.reason}"
            commit = f" at {row.commit[:10]}" if self.commits else ""
            logger.info(f"  {row.variant}{commit}: {outcome}")

        RoundScheduler(
            self.pool,
            self.config,
            workload,
            states,
            save_row,
            self._jobs,
            self.profile_directory,
            self._read_gpu_bytes,
            self.commits.threshold if self.commits else None,
            self._select_workload,
        ).run_rounds()
        return list(rows.values())

    def _select_workload(self, workload: Workload, environment: Environment) -> Workload:
        """Return what `environment` runs for `workload`. A subclass overrides it if each commit builds its own."""
        return workload

    def _make_row(self, workload: Workload, implementation: Implementation, **results: Any) -> Row:
        """Return `workload.to_row`, with the columns of the implementation's environment and the `baseline` column."""
        columns: dict[str, Any] = dict(self._environment_infos[implementation.environment].columns)
        if implementation.baseline and implementation.baseline.name != implementation.name:
            columns["baseline"] = implementation.baseline.name
        return replace(workload.to_row(implementation, **results), **columns)

    def _compute_setup(self, workload: Workload, implementation: Implementation, plugin_fingerprint: str) -> str:
        """Return the `setup` column: a hash of the code and options, or "" for a plug-in without a fingerprint."""
        if implementation.is_plugin and not plugin_fingerprint:
            return ""
        code = plugin_fingerprint or implementation.source
        environment = implementation.environment, self._environment_infos[implementation.environment].fingerprint
        inputs = (self._source_fingerprint, code, environment, workload.recipe, self.config, self.profile_directory)
        return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]

    def _find_reusable_record(self, workload: Workload, implementation: Implementation) -> dict[str, Any] | None:
        """Return the stored record of this case if its `setup` is current. A plug-in makes a first call to find out."""
        record = self._stored_rows.find_candidate(self._make_row(workload, implementation))
        if record is None or not record["setup"]:
            return None
        plugin_fingerprint = ""
        if implementation.is_plugin:
            with contextlib.suppress(WorkerError):  # the failure recurs in the measurement, and becomes a row
                plugin_fingerprint = self._run_first_call(workload, implementation)
        return record if record["setup"] == self._compute_setup(workload, implementation, plugin_fingerprint) else None

    def _run_first_call(self, workload: Workload, implementation: Implementation) -> str:
        """Make the first call and the checked call in a new worker, and return `Trial.get_plugin_fingerprint`."""
        results_path = self.pool.create_file(".pt")  # the checked call has no dropout, so it may need other kernels
        try:
            worker, _ = start_trial(self.pool, workload, implementation, results_path)
            with contextlib.closing(worker):
                return worker.call_remote(Trial.get_plugin_fingerprint)
        finally:
            results_path.unlink()


def open_runner(
    variants: Variants | None,
    limits: bool = False,
    device: str | torch.device = "cpu",
    threads: int | None = None,
    out: str | Path | None = None,
    profile: str | Path | None = None,
    commits: CommitPair | None = None,
    **config_options: Any,
) -> contextlib.closing[BenchmarkRunner]:
    """Return a context manager for a runner. The arguments are those of `compare` and `BenchmarkRunner`.

    Raises:
        InputError: An argument is invalid.
    """
    implementations = find_implementations(variants, include_ablations=limits or profile is not None)
    config = MeasurementConfig(**config_options)
    return contextlib.closing(BenchmarkRunner(implementations, device, threads, out, profile, config, commits))
