"""The process settings that all implementations share, and the properties of the device."""

from __future__ import annotations

import logging
import os
from typing import Any, NamedTuple

import psutil
import torch

from gatbench.errors import Unsupported
from gatbench.measure.workload import Workload
from gatbench.runtime.devices import get_free_bytes, measure_seconds
from gatbench.runtime.host import describe_gpu

logger = logging.getLogger(__name__)

COPY_BYTES = {"cpu": 2**27, "cuda": 2**29}  # several times the largest cache
CPU_LOAD_INTERVAL_SECONDS = 0.3


class DeviceInfo(NamedTuple):
    """The result of `probe_device`.

    Attributes:
        columns: Columns of a row: the copy bandwidth and, on CUDA, the GPU and the CUDA version.
        free_bytes: Free memory on the device.
        uuid: The GPU's UUID in NVML's format.
    """

    columns: dict[str, Any]
    free_bytes: int
    uuid: str = ""


def choose_thread_count() -> int:
    """Return torch's thread count, less the number of cores that other programs keep busy.

    A thread that shares its core delays the other threads at every operator. A step then takes many times as long, at
    random, and the ranking reflects the operating system's scheduler more than the implementations.
    """
    default_count, loads = torch.get_num_threads(), psutil.cpu_percent(CPU_LOAD_INTERVAL_SECONDS, percpu=True)
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
    busy_count = int(sum(load for core, load in enumerate(loads) if core in cores) / 100 + 0.25)
    thread_count = max(1, min(default_count, len(cores) - busy_count))
    if thread_count < default_count:
        logger.warning(
            f"{busy_count} of {len(cores)} cores are busy with other work, "
            f"so each implementation gets {thread_count} of {default_count} threads."
        )
    return thread_count


def apply_settings(workload: Workload) -> None:
    """Set torch's thread count, matmul precision and device. DGL and Numba read thread counts from the environment."""
    torch.set_num_threads(workload.threads)
    torch.set_float32_matmul_precision("highest")  # no TF32
    if workload.device.type == "cuda":
        torch.cuda.set_device(workload.device.index or 0)


def check_settings(workload: Workload) -> None:
    """Raise Unsupported if the implementation has changed the thread count, or enabled TF32 or autocast."""
    if (threads := torch.get_num_threads()) != workload.threads:
        raise Unsupported(f"It sets torch to {threads} threads, but the other implementations use {workload.threads}.")
    if torch.get_float32_matmul_precision() != "highest" or torch.is_autocast_enabled():
        raise Unsupported("It enables TF32 or autocast for the whole model, but the other implementations use neither.")


def probe_device(name: str) -> DeviceInfo:
    """Measure the copy bandwidth of device `name`. Call it in a worker, so that the parent holds no GPU memory."""
    device = torch.empty(0, device=name).device  # includes the index, which older releases of torch need
    free_bytes = get_free_bytes(device)
    source = torch.ones(COPY_BYTES[device.type], dtype=torch.uint8, device=device).view(torch.int32)
    target = source.clone()
    call_count = 20 if device.type == "cuda" else 1
    seconds = min(measure_seconds(lambda: target.copy_(source), device, call_count) for _ in range(4))
    columns: dict[str, Any] = {"copy_bytes_per_second": 2 * source.nbytes / seconds}  # read and written
    if device.type != "cuda":
        return DeviceInfo(columns, free_bytes)
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", "")  # absent in torch 2.4
    columns |= {"gpu": describe_gpu(device), "driver": f"CUDA {torch.version.cuda}"}
    return DeviceInfo(columns, free_bytes, f"GPU-{uuid}")
