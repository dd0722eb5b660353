"""Measures one workload: checks every implementation, then times them in interleaved rounds in several processes."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
import statistics
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from gatbench.implementations import Implementation
from gatbench.measure.correctness import CorrectnessChecker
from gatbench.measure.memory import poll_peak_bytes
from gatbench.measure.resume import PROFILING_FAILED
from gatbench.measure.trial import Trial
from gatbench.measure.workload import ATTENTION_STAGES, FORWARD_STAGES, MeasurementConfig, Workload
from gatbench.rows import estimate_interval, estimate_ratio
from gatbench.rows.interleaved import estimate_change, is_change_decided
from gatbench.scores import SCORES
from gatbench.workers import Environment, Worker, WorkerError, WorkerPool, close_workers, run_concurrently

ROUNDS_PER_PROCESS = 5
MAX_PROCESSES = 30
MAX_CHECK_ROUNDS = 25
CHECK_ROUND_SECONDS = 1.0  # for each process of a regression check; a round costs much less than a new process


@dataclass(eq=False)
class MeasurementState:
    """The results so far of one implementation on one workload.

    Attributes:
        implementation: What is measured.
        columns: The measured columns of its row.
        samples: Seconds per step, as one list for each process.
        readings: Memory and preparation columns, with one value for each process.
        plugin_fingerprint: The result of `Trial.get_plugin_fingerprint` in the first process.
    """

    implementation: Implementation
    columns: dict[str, Any] = field(default_factory=dict)
    samples: list[list[float]] = field(default_factory=list)
    readings: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    plugin_fingerprint: str = ""

    @property
    def is_ok(self) -> bool:
        """Whether nothing has failed so far."""
        return self.columns.get("status", "ok") == "ok"


type Generation = dict[MeasurementState, Worker[Trial]]  # one process for each implementation


@dataclass(frozen=True)
class RoundScheduler:
    """Runs the processes and rounds of one workload.

    Attributes:
        pool: Starts the workers. Workers that the scheduler did not start are closed.
        config: Sampling options.
        workload: The step to time.
        states: One for each implementation. They are updated in place.
        on_finished: Called once for each state, as soon as its columns are final.
        jobs: Number of workers that may start concurrently.
        profile_directory: Where traces are written. None disables profiling.
        read_gpu_bytes: Returns the memory in use on the whole GPU. None if NVML is not available.
        threshold: As for `is_sampling_finished`.
        select_workload: Returns the form of `workload` that an environment runs. A `WorkerError` fails its states.
        run_id: The `run` column of every row.
    """

    pool: WorkerPool
    config: MeasurementConfig
    workload: Workload
    states: list[MeasurementState]
    on_finished: Callable[[MeasurementState], None]
    jobs: int = 1
    profile_directory: Path | None = None
    read_gpu_bytes: Callable[[], int] | None = None
    threshold: float | None = None
    select_workload: Callable[[Workload, Environment], Workload] = lambda workload, _: workload
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def run_rounds(self) -> None:
        """Check and time every implementation, adding processes until `is_sampling_finished`."""
        start_time, process_count = time.monotonic(), 0
        while active := [state for state in self.states if state.is_ok]:
            # With enough jobs, the minimum number of processes start together.
            generation_count = max(1, self.config.processes - process_count) if self.jobs >= 2 * len(active) else 1
            iteration_start_time = time.monotonic()
            for generation in self._start_generations(active, generation_count, is_first=process_count == 0):
                self._time_generation(generation, process_count)
                process_count += 1
            now, active = time.monotonic(), [state for state in active if state.is_ok]
            if is_sampling_finished(active, self.config, now - start_time, now - iteration_start_time, self.threshold):
                break
        for state in active:
            self._summarise_samples(state)
            self.on_finished(state)

    def _record_failure(self, state: MeasurementState, status: str, reason: str) -> None:
        """Finish `state` with a failure, unless it has already failed."""
        if state.is_ok:
            state.columns.update(status=status, reason=reason, run=self.run_id)
            self.on_finished(state)

    @contextlib.contextmanager
    def _catch_failure(self, state: MeasurementState) -> Iterator[None]:
        """Record a `WorkerError` in `state`, so that the other implementations continue."""
        try:
            yield
        except WorkerError as error:
            self._record_failure(state, error.status, error.reason)

    def _start_generations(self, states: list[MeasurementState], count: int, is_first: bool) -> list[Generation]:
        """Start `count` processes per state and make their first calls. If `is_first`, check each first process."""
        results_paths = {
            state: self.pool.create_file(".pt") for state in states if is_first and not state.implementation.is_ablation
        }
        slots = [(index, state) for index in range(count) for state in states]
        trial_tasks = [
            partial(self._start_trial, state.implementation, None if index else results_paths.get(state))
            for index, state in slots
        ]
        # Each environment has its own reference, as its seeded weights depend on its torch and its commit.
        environments = list(dict.fromkeys(state.implementation.environment for state in results_paths))
        checker_tasks = [partial(self._start_checker, environment) for environment in environments]
        tasks: list[Callable[[], Any]] = [*checker_tasks, *trial_tasks]
        getters = run_concurrently(tasks, self.jobs)
        checker_getters, trial_getters = getters[: len(environments)], getters[len(environments) :]
        generations: list[Generation] = [{} for _ in range(count)]
        for (index, state), get_trial in zip(slots, trial_getters, strict=True):
            with self._catch_failure(state):
                if state.is_ok:
                    generations[index][state], seconds = get_trial()
                    if is_first and index == 0:
                        state.columns["first_call_seconds"] = seconds
        for environment, get_checker in zip(environments, checker_getters, strict=True):
            if unchecked_paths := {
                state: path
                for state, path in results_paths.items()
                if state.is_ok and state.implementation.environment == environment
            }:
                self._check_results(unchecked_paths, get_checker)
        for path in results_paths.values():
            path.unlink()
        needed_workers = {worker for generation in generations for state, worker in generation.items() if state.is_ok}
        close_workers(self.pool.live_workers - needed_workers)
        return generations

    def _start_trial(self, implementation: Implementation, results_path: Path | None) -> tuple[Worker[Trial], float]:
        """Call `start_trial` with the workload of the implementation's environment."""
        workload = self.select_workload(self.workload, implementation.environment)
        return start_trial(self.pool, workload, implementation, results_path)

    def _start_checker(self, environment: Environment) -> Worker[CorrectnessChecker]:
        """Start a worker that runs the reference in `environment`."""
        workload = self.select_workload(self.workload, environment)
        return self.pool.select_environment(environment).start_worker(CorrectnessChecker, workload)

    def _check_results(
        self, results_paths: dict[MeasurementState, Path], get_checker: Callable[[], Worker[CorrectnessChecker]]
    ) -> None:
        """Compare each state's saved results with the reference. If the reference fails, the unchecked states fail."""
        unchecked = list(results_paths)
        try:
            checker = get_checker()
            for state, path in results_paths.items():
                max_error, mismatch = checker.call_remote(CorrectnessChecker.check_results, path)
                unchecked.remove(state)
                state.columns["error"] = max_error if math.isfinite(max_error) else None
                if mismatch:
                    self._record_failure(state, "wrong", mismatch)
            checker.close()  # before the next environment's reference needs the memory
        except WorkerError as error:
            for state in unchecked:
                self._record_failure(state, error.status, f"Not checked, as the float64 reference failed: {error}")

    def _time_generation(self, generation: Generation, process_index: int) -> None:
        """Take the samples and the memory readings of one process per implementation, then close the processes."""
        states = [state for state in generation if state.is_ok]
        process_budget = self.config.budget / self.config.processes
        for state in states:
            state.samples.append([])
        for round_index in self._iterate_rounds(process_index, len(states)):
            for offset in range(len(states)):  # the order rotates, so that no implementation is always first
                state = states[(round_index + offset) % len(states)]
                samples = state.samples[-1]
                if state.is_ok and (not samples or sum(samples) + samples[-1] <= process_budget):
                    with self._catch_failure(state):
                        samples.append(generation[state].call_remote(Trial.take_sample))
        for state in states:
            worker = generation[state]
            with self._catch_failure(state):
                if state.is_ok and process_index == 0 and state.implementation.is_plugin:
                    state.plugin_fingerprint = worker.call_remote(Trial.get_plugin_fingerprint)
                for name, value in (worker.call_remote(Trial.collect_readings) if state.is_ok else {}).items():
                    state.readings[name].append(value)
            if state.is_ok and process_index == 0:
                self._profile_step(state, worker)
        close_workers(generation.values())

    def _iterate_rounds(self, process_index: int, state_count: int) -> Iterator[int]:
        """Yield the round indices of one generation. A regression check adds rounds for `CHECK_ROUND_SECONDS`."""
        end_time = time.monotonic() + (0 if self.threshold is None else CHECK_ROUND_SECONDS * state_count)
        for round_count in range(MAX_CHECK_ROUNDS):
            if round_count >= ROUNDS_PER_PROCESS and time.monotonic() >= end_time:
                return
            yield process_index * ROUNDS_PER_PROCESS + round_count

    def _profile_step(self, state: MeasurementState, worker: Worker[Trial]) -> None:
        """Record the columns that need extra steps, and close `worker`. A failure here only adds a note."""
        try:
            run_step = partial(worker.call_remote, Trial.run_step)
            peak_bytes = poll_peak_bytes(self.read_gpu_bytes, run_step) if self.read_gpu_bytes else 0
            state.columns |= worker.call_remote(Trial.count_tensor_bytes, self.pool.directory / "trace.json")
            if self.profile_directory is not None:
                name = re.sub(r"[^\w.]+", "-", f"{self.workload.title} {state.implementation.name}").strip(".-")
                state.columns |= worker.call_remote(Trial.write_profile, self.profile_directory / name[-200:])
            worker.close()
            # NVML's process ids differ from those in a container, so measure the memory that the worker's exit frees.
            if self.read_gpu_bytes:
                freed_bytes = peak_bytes - self.read_gpu_bytes()
                if freed_bytes >= state.readings["peak_bytes"][0]:
                    state.columns["nvml_bytes"] = freed_bytes
        except WorkerError as error:
            state.columns["note"] = f"{PROFILING_FAILED}: {error}"

    def _summarise_samples(self, state: MeasurementState) -> None:
        """Compute the time, throughput and memory columns from the samples and readings."""
        columns, interval = state.columns, estimate_interval(state.samples)
        sample_count, max_sample_count = sum(map(len, state.samples)), ROUNDS_PER_PROCESS * len(state.samples)
        notes = [columns.get("note")]
        if sample_count < max_sample_count:
            notes.append(f"The budget allowed only {sample_count} of {max_sample_count} samples.")
        if interval.precision > self.config.precision and self.threshold is None:
            notes.append(f"Sampling stopped short of ±{self.config.precision:.0%}.")
        # Use the median, because the first process may have compiled and kept some of the compiler's memory.
        columns |= {name: statistics.median_low(values) for name, values in state.readings.items()}
        columns.update(
            seconds=interval.value,
            seconds_low=interval.low,
            seconds_high=interval.high,
            edges_per_second=self.workload.metadata["edges"] / interval.value,
            samples=tuple(map(tuple, state.samples)),
            sample_count=sample_count,
            note=" ".join(filter(None, notes)),
            run=self.run_id,
        )
        if batch_size := self.workload.options.batch_size:
            compute_seconds = max(0.0, interval.value - columns["prepare_seconds"])
            columns.update(compute_seconds=compute_seconds, seeds_per_second=batch_size / interval.value)
        if self.workload.stage in ATTENTION_STAGES:
            columns["bytes_per_second"] = _estimate_bytes_moved(self.workload) / interval.value


def is_sampling_finished(
    states: Sequence[MeasurementState],
    config: MeasurementConfig,
    elapsed_seconds: float,
    iteration_seconds: float,
    threshold: float | None = None,
) -> bool:
    """Return whether to stop adding processes.

    After `config.processes`, a process is added while the budget lasts and a comparison is inconclusive, or while a
    time is less precise than `config.precision` and another iteration is expected to end within the budget.

    Args:
        states: The implementations that have not failed, with the same number of processes.
        config: Sampling options.
        elapsed_seconds: Time spent on the workload so far.
        iteration_seconds: Time that the most recently added processes took.
        threshold: If given, states of one name are one case at two commits. A process is then added while the budget
            lasts and a case's slowdown may be on either side of `threshold`, or is above it in fewer than twice
            `config.processes` processes.
    """
    if not states:
        return True
    process_count = len(states[0].samples)
    if process_count < config.processes:
        return False
    remaining_seconds = config.budget * len(states) - elapsed_seconds
    if process_count >= MAX_PROCESSES or remaining_seconds <= 0:
        return True
    if threshold is not None:
        ratios = [
            estimate_change(base.samples, new.samples)
            for base, new in itertools.pairwise(states)
            if base.implementation.name == new.implementation.name
        ]
        if process_count < 2 * config.processes and any(ratio.value > 1 + threshold for ratio in ratios):
            return False  # one burst of load can cover the first processes, and slow one commit more than the other
        return all(is_change_decided(ratio, threshold) for ratio in ratios)
    ranked_samples = [state.samples for state in states if not state.implementation.is_ablation]
    if any(estimate_ratio(*pair, paired=True).inconclusive for pair in itertools.combinations(ranked_samples, 2)):
        return False
    is_precise = all(estimate_interval(state.samples).precision <= config.precision for state in states)
    return is_precise or iteration_seconds > remaining_seconds


def start_trial(
    pool: WorkerPool, workload: Workload, implementation: Implementation, results_path: Path | None
) -> tuple[Worker[Trial], float]:
    """Start a worker and call `Trial.make_first_call(results_path)` in it.

    Returns:
        The worker, and the seconds that the first call took.

    Raises:
        WorkerError: Loading the implementation or the first call failed.
    """
    worker = pool.select_environment(implementation.environment).start_worker(Trial, workload, implementation)
    return worker, worker.call_remote(Trial.make_first_call, results_path)


def _estimate_bytes_moved(workload: Workload) -> int:
    """Return attention's memory traffic without caches: each pass reads one row per edge and writes one per node."""
    recipe, row_count = workload.recipe, workload.metadata["edges"] + workload.metadata["nodes"]
    width = (
        recipe.width
        if len(recipe.heads) > 1 or not SCORES[workload.options.score].projects_values
        else workload.classes
    )
    pass_count = 1 if workload.stage in FORWARD_STAGES else 2
    return pass_count * row_count * recipe.heads[0] * width * workload.dtype.itemsize
