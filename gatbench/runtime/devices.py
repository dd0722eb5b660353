"""Device lookup, available memory, synchronised timing and NVML (the NVIDIA Management Library)."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from gatbench.errors import InputError

DTYPES = {"float32": torch.float32, "float64": torch.float64, "float16": torch.float16, "bfloat16": torch.bfloat16}
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


def find_device(name: str) -> torch.device:
    """Look up a device of this machine.

    Args:
        name: "cpu", "cuda" or "cuda:N".

    Returns:
        The device.

    Raises:
        InputError: If torch has no such device.
    """
    available_names = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if ("cuda:0" if name == "cuda" else name) not in available_names:
        raise InputError(
            f"There is no device {name!r} for torch {torch.__version__} on this machine. "
            f"Choose from {', '.join(available_names)}."
        )
    return torch.device(name)


def get_free_bytes(device: torch.device) -> int:
    """Return the number of bytes that this process can still allocate on `device`.

    On CUDA this includes the unused blocks in torch's caching allocator. On the CPU it respects the cgroup's limit.
    """
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    free_bytes = psutil.virtual_memory().available
    # In a container psutil reports the host's memory, but the kernel kills processes at the container's limit.
    limit_path = CGROUP_DIRECTORY / "memory.max"
    if limit_path.exists() and (limit_text := limit_path.read_text().strip()).isdigit():
        usage = dict(line.split() for line in (CGROUP_DIRECTORY / "memory.stat").read_text().splitlines())
        free_bytes = min(free_bytes, int(limit_text) - int(usage["anon"]))
    return free_bytes


def measure_seconds(function: Callable[[], Any], device: torch.device, calls: int = 1) -> float:
    """Time consecutive calls. The device is synchronised only before the first and after the last, as in training.

    Args:
        function: A callable without arguments.
        device: The device on which `function` runs.
        calls: The number of calls.

    Returns:
        The mean wall-clock seconds per call.
    """
    synchronize = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    synchronize(device)
    start_time = time.perf_counter()
    for _ in range(calls):
        function()
    synchronize(device)
    return (time.perf_counter() - start_time) / calls


def open_nvml(uuid: str, device_index: int | None = None) -> tuple[str, Callable[[], int]] | None:
    """Open a GPU in NVML, without creating a CUDA context.

    Args:
        uuid: "GPU-" followed by the UUID that torch reports. torch 2.4.0 reports none, which gives "GPU-" alone.
        device_index: torch's index of the GPU, used if `uuid` is "GPU-". None means 0.

    Returns:
        The driver's version, and a function that returns the bytes in use on the GPU by all processes. None if NVML
        is unavailable or the GPU cannot be identified.
    """
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        handle = _find_nvml_handle(pynvml, uuid, device_index or 0)
        if handle is None:
            return None
        pynvml.nvmlDeviceGetMemoryInfo(handle)  # raises on GPUs that do not support the query
        return str(pynvml.nvmlSystemGetDriverVersion()), lambda: int(pynvml.nvmlDeviceGetMemoryInfo(handle).used)
    except pynvml.NVMLError:
        return None


def _find_nvml_handle(pynvml: Any, uuid: str, device_index: int) -> Any:
    """Return the NVML handle of the GPU that `open_nvml` specifies, or None if it is ambiguous."""
    gpu_count = pynvml.nvmlDeviceGetCount()
    if gpu_count == 1:
        return pynvml.nvmlDeviceGetHandleByIndex(0)
    if uuid != "GPU-":
        return pynvml.nvmlDeviceGetHandleByUUID(uuid)
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(gpu_count)]
    # NVML ignores CUDA_VISIBLE_DEVICES, whose entries are indices or UUID prefixes.
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    identifier = visible_devices.split(",")[device_index].strip() if visible_devices else str(device_index)
    if not identifier.isdigit():
        return next((handle for handle in handles if pynvml.nvmlDeviceGetUUID(handle).startswith(identifier)), None)
    # NVML orders GPUs by PCI bus. CUDA's default order is fastest first, which differs if the models differ.
    is_pci_order = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if is_pci_order or len({pynvml.nvmlDeviceGetName(handle) for handle in handles}) == 1:
        return handles[int(identifier)]
    return None
