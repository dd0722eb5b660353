"""The asv benchmarks. `setup_cache` measures each case once, and each `track_` method returns one column of its row.

asv treats lower values as better, so throughput is tracked as time per million edges, and accuracy as error rate.
"""

import json
import math
import os
from collections.abc import Callable
from statistics import mean
from typing import Any, ClassVar

from .request import PARAMETERS_VARIABLE, Case, Record, RowsByCase
from .runner import measure_steps, measure_training, open_request

# asv's default version hashes only a method's own source. Increment this when the meaning of a metric changes.
version = "1"

type Metric = float | dict[str, Any]


def _describe_metric[F: Callable[..., Any]](title: str, unit: str) -> Callable[[F], F]:
    """Return a decorator that sets the name and unit on asv's site."""

    def decorate_benchmark(method: F) -> F:
        vars(method).update(pretty_name=title, unit=unit)
        return method

    return decorate_benchmark


def _read_params(class_name: str) -> list[list[str]]:
    """Return the parameter values of a benchmark class. One without cases gets placeholders, and is not run."""
    return json.loads(os.environ.get(PARAMETERS_VARIABLE, "{}")).get(class_name, [["none"]] * 4)


def _to_samples(seconds: list[float]) -> Metric:
    """Return samples in the form from which asv computes quartiles. Without samples, return NaN: a skip for asv."""
    return {"samples": seconds, "number": 1} if seconds else math.nan


def _get_value(rows: RowsByCase, case: Case, column: str) -> float:
    """Return `column` of the case's row, or NaN if the case has no row with status "ok"."""
    return rows[case][column] if case in rows and rows[case]["status"] == "ok" else math.nan


def _get_time_samples(rows: RowsByCase, case: Case, divisor: float = 1.0) -> Metric:
    """Return the case's time samples from all processes, each divided by `divisor`."""
    samples_by_process = rows[case]["samples"] if _get_value(rows, case, "seconds") > 0 else ()
    return _to_samples([seconds / divisor for samples in samples_by_process for seconds in samples])


class StepBenchmark:
    """The base of the benchmarks that read timing rows. asv calls their shared `setup_cache` once for each commit."""

    def setup_cache(self) -> RowsByCase:
        """Measure all requested cases, and return their rows."""
        with open_request() as request:
            return measure_steps(request)


class Step(StepBenchmark):
    """Time and memory of a full-batch step."""

    param_names: ClassVar = ["dataset", "variant", "stage", "device"]
    params: ClassVar = _read_params("Step")

    @_describe_metric("Step time", "seconds")
    def track_time(self, rows: RowsByCase, *case: str) -> Metric:
        """Return the samples of the step time."""
        return _get_time_samples(rows, case)

    @_describe_metric("Step time per million edges", "seconds")
    def track_time_per_million_edges(self, rows: RowsByCase, *case: str) -> Metric:
        """Return the samples of the step time, divided by the edge count in millions."""
        return _get_time_samples(rows, case, divisor=_get_value(rows, case, "edges") / 1e6)

    @_describe_metric("Step peak memory", "bytes")
    def track_peak_memory(self, rows: RowsByCase, *case: str) -> float:
        """Return the peak memory of the process on the CPU, or of torch's allocator on CUDA."""
        return _get_value(rows, case, "peak_bytes")


class GpuStep(StepBenchmark):
    """Device memory of a full-batch step on CUDA."""

    param_names: ClassVar = Step.param_names
    params: ClassVar = _read_params("GpuStep")

    @_describe_metric("GPU memory reserved by torch", "bytes")
    def track_reserved_memory(self, rows: RowsByCase, *case: str) -> float:
        """Return the peak reservation of torch's CUDA allocator."""
        return _get_value(rows, case, "reserved_bytes")

    @_describe_metric("GPU memory of the process", "bytes")
    def track_nvml_memory(self, rows: RowsByCase, *case: str) -> float:
        """Return the device memory of the process, as NVML reports it."""
        return _get_value(rows, case, "nvml_bytes")


class SampledStep(StepBenchmark):
    """Time and memory of a training step with neighbour sampling."""

    param_names: ClassVar = Step.param_names
    params: ClassVar = _read_params("SampledStep")

    @_describe_metric("Sampled step time", "seconds")
    def track_time(self, rows: RowsByCase, *case: str) -> Metric:
        """Return the samples of the step time, which includes graph preparation and excludes neighbour sampling."""
        return _get_time_samples(rows, case)

    @_describe_metric("Sampled step peak memory", "bytes")
    def track_peak_memory(self, rows: RowsByCase, *case: str) -> float:
        """Return the peak memory of the process on the CPU, or of torch's allocator on CUDA."""
        return _get_value(rows, case, "peak_bytes")


class ModelStep(StepBenchmark):
    """Time and memory of a step of the repository's own model."""

    param_names: ClassVar = ["model", *Step.param_names[1:]]
    params: ClassVar = _read_params("ModelStep")

    @_describe_metric("Model step time", "seconds")
    def track_time(self, rows: RowsByCase, *case: str) -> Metric:
        """Return the samples of the step time."""
        return _get_time_samples(rows, case)

    @_describe_metric("Model step peak memory", "bytes")
    def track_peak_memory(self, rows: RowsByCase, *case: str) -> float:
        """Return the peak memory of the process on the CPU, or of torch's allocator on CUDA."""
        return _get_value(rows, case, "peak_bytes")


class Health(StepBenchmark):
    """Makes failures visible: the other benchmarks record a failed case as skipped, which asv does not flag."""

    @_describe_metric("Failed cases", "cases")
    def track_cases_not_ok(self, rows: RowsByCase) -> float:
        """Return the number of cases whose status is not "ok"."""
        return sum(row["status"] != "ok" for row in rows.values()) if rows else math.nan


class CoraTraining:
    """Test error and duration of complete training runs on Cora."""

    def setup_cache(self) -> list[Record]:
        """Train with each seed, and return the runs."""
        with open_request() as request:
            return measure_training(request)

    @_describe_metric("Test error rate on Cora", "fraction of test nodes")
    def track_error_rate(self, runs: list[Record]) -> float:
        """Return 1 minus the mean test accuracy."""
        return 1 - mean(run["test"] for run in runs) if runs else math.nan

    @_describe_metric("Training time on Cora", "seconds")
    def track_time_to_train(self, runs: list[Record]) -> Metric:
        """Return the training time of each seed as samples."""
        return _to_samples([run["seconds"] for run in runs])
