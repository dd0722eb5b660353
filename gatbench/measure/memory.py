"""Peak memory of a process, on the host or on a GPU."""

from __future__ import annotations

import gc
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from gatbench.runtime.huge_pages import release_idle_memory

POLL_SECONDS = 0.001


def release_memory(device: torch.device) -> None:
    """Release the freed memory that the allocator of `device` still holds, which would hide part of the next peak."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    else:
        release_idle_memory()


def poll_peak_bytes(read: Callable[[], int], work: Callable[[], Any]) -> int:
    """Call `work`, and return the maximum of `read`, which another thread calls every `POLL_SECONDS` meanwhile."""
    readings, stop_event = [read()], threading.Event()

    def poll_readings() -> None:
        while not stop_event.wait(POLL_SECONDS):
            readings.append(read())

    poller = threading.Thread(target=poll_readings)
    poller.start()
    try:
        work()
    finally:
        stop_event.set()
        poller.join()
    return max(*readings, read())


class PeakMemoryTracker:
    """Tracks the peak memory on `device` since `reset_peak`, less the memory in use at construction."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._needs_polling = device, False
        release_memory(device)
        self._baseline_bytes = torch.cuda.memory_allocated(device) if device.type == "cuda" else _get_rss_bytes()

    def reset_peak(self) -> None:
        """Release freed memory and reset the high-water mark."""
        release_memory(self.device)
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            return
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:  # only Linux keeps a high-water mark that can be reset
            self._needs_polling = True

    def read_peak(self, step: Callable[[], Any]) -> dict[str, int]:
        """Return `peak_bytes` and, on CUDA, `reserved_bytes`. Without a high-water mark, run `step` and poll."""
        if self.device.type == "cuda":
            return {
                "peak_bytes": torch.cuda.max_memory_allocated(self.device) - self._baseline_bytes,
                "reserved_bytes": torch.cuda.max_memory_reserved(self.device),
            }
        match = None if self._needs_polling else re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        peak = int(match[1]) * 1024 if match else poll_peak_bytes(_get_rss_bytes, step)
        return {"peak_bytes": max(0, peak - self._baseline_bytes)}


def _get_rss_bytes() -> int:
    """Return this process's resident set size."""
    return psutil.Process().memory_info().rss
