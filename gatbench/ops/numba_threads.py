"""Runs Numba's parallel functions with torch's thread count."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numba
import torch

# Numba's fallback threading layer aborts if two threads launch at once.
_launch_lock = threading.Lock()


def get_thread_count() -> int:
    """Return torch's thread count, limited to the size of Numba's thread pool."""
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


@contextmanager
def acquire_threads() -> Iterator[int]:
    """Reserve Numba's thread pool for calls of functions with `parallel=True`, and yield its thread count."""
    torch_threads, thread_count = torch.get_num_threads(), get_thread_count()
    with _launch_lock:
        numba.set_num_threads(thread_count)
        yield thread_count
    if torch.get_num_threads() != torch_threads:  # Numba's first launch resets it
        torch.set_num_threads(torch_threads)
