"""What one step allocates, what it saves for backward, and which operators take its time.

A layer may run as one custom autograd function. On the CPU, the Numba kernels that it calls directly then count as that
function's own time. Only tensors that it passes to `save_for_backward` count as saved.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from gatbench.rows import to_csv
from gatbench.runtime.devices import measure_seconds

TOP_OPERATOR_COUNT = 10
UNTRACED_TIME_LABEL = "(outside torch's operators)"
TRACE_DEVICE_TYPES = {"cpu": 0, "cuda": 1}


def count_tensor_bytes(run: Callable[[], Any], device: torch.device, trace_path: Path) -> dict[str, int]:
    """Run one step and count the bytes of its tensors.

    Args:
        run: Runs the step.
        device: The step's device.
        trace_path: A temporary file for the profiler's trace, which is needed on the CPU.

    Returns:
        The columns `allocated_bytes` and `saved_bytes`. A storage that is saved twice counts once.
    """
    saved_bytes: dict[int, int] = {}

    def record_saved_tensor(tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        values = tensor if tensor.layout == torch.strided else tensor._values() if tensor.is_sparse else tensor.values()
        saved_bytes[values.untyped_storage().data_ptr()] = values.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
        if device.type == "cuda":
            allocated_before = torch.cuda.memory_stats(device)["allocated_bytes.all.allocated"]
            run()
            allocated = torch.cuda.memory_stats(device)["allocated_bytes.all.allocated"] - allocated_before
        else:
            _record_trace(run, device, trace_path)
            allocated = int(_read_allocations(trace_path, device)["change"].clip(lower=0).sum())
    return {"allocated_bytes": allocated, "saved_bytes": sum(saved_bytes.values())}


def write_profile(run: Callable[[], Any], device: torch.device, path_prefix: Path) -> dict[str, Any]:
    """Run one step under the profiler, and write its Chrome trace and memory timeline.

    Args:
        run: Runs the step.
        device: The step's device.
        path_prefix: The files are this path with `.trace.json`, `.memory.csv` and `.memory.png` appended.

    Returns:
        The column `operators`: name and seconds of the `TOP_OPERATOR_COUNT` slowest operators or CUDA kernels.
    """
    from matplotlib.figure import Figure

    trace = Path(f"{path_prefix}.trace.json")
    profiler, seconds = _record_trace(run, device, trace)
    timeline = _read_allocations(trace, device)
    timeline = timeline.assign(bytes=timeline.pop("change").cumsum())
    Path(f"{path_prefix}.memory.csv").write_text(to_csv(timeline))
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="ms", ylabel="MiB of tensors, from the step's start")
    axes.step(timeline["seconds"] * 1e3, timeline["bytes"] / 2**20, where="post")
    figure.savefig(f"{path_prefix}.memory.png")

    events = profiler.key_averages()
    if device.type == "cuda":
        # An annotation, such as the optimizer's, spans kernels that are listed themselves.
        kernels = [e for e in events if e.device_type == DeviceType.CUDA and not e.key.startswith(("Optimizer.", "##"))]
        operator_seconds = {event.key: event.self_device_time_total / 1e6 for event in kernels}
    else:
        operator_seconds = {event.key: event.self_cpu_time_total / 1e6 for event in events}
        operator_seconds[UNTRACED_TIME_LABEL] = max(0.0, seconds - sum(operator_seconds.values()))
    return {"operators": tuple(sorted(operator_seconds.items(), key=lambda item: -item[1])[:TOP_OPERATOR_COUNT])}


def _record_trace(run: Callable[[], Any], device: torch.device, path: Path) -> tuple[profile, float]:
    """Profile one step, export its Chrome trace to `path`, and return the profiler and the step's seconds."""
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    with profile(activities=activities, profile_memory=True) as profiler:
        seconds = measure_seconds(run, device)
    profiler.export_chrome_trace(str(path))
    return profiler, seconds


def _read_allocations(trace: Path, device: torch.device) -> pd.DataFrame:
    """Return the trace's allocations and releases on `device` in order, as `seconds` and `change` in bytes."""
    changes = [
        (event["ts"] / 1e6, event["args"]["Bytes"])
        for event in json.loads(trace.read_text(errors="replace"), strict=False)["traceEvents"]
        if event.get("name") == "[memory]" and event["args"]["Device Type"] == TRACE_DEVICE_TYPES[device.type]
    ]
    frame = pd.DataFrame(changes, columns=["seconds", "change"]).sort_values("seconds", kind="stable")
    return frame.assign(seconds=frame["seconds"] - frame["seconds"].min())
