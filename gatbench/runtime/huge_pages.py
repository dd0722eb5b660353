"""Allocates large CPU tensors on huge pages, and reuses their memory.

malloc maps new memory for each large tensor, and the operating system clears every page of it. On ogbn-arxiv that takes
a fifth of a training step even with huge pages, and several times as long without them.
"""

import contextlib
import ctypes
import math
import mmap
import sys
import threading
import weakref

import torch
from torch import Tensor

HUGE_PAGE_BYTES = 2**21
MIN_HUGE_PAGE_BYTES = 2 * HUGE_PAGE_BYTES  # of a tensor that is allocated here
MMAP_THRESHOLD_BYTES = 2**25  # from this size on, malloc maps new memory too
MADV_FREE = 8  # Linux's value; some builds of Python lack the constant
MAX_UNUSED_FRACTION = 1 / 8  # of a reused mapping
# The fraction of its peak that the pool may hold with idle mappings. The rest is left to torch's own temporaries.
MAX_RETAINED_FRACTION = 3 / 4


class _MappingPool:
    """Anonymous memory mappings. It grows only if no mapping is idle, so reuse does not raise its peak."""

    def __init__(self) -> None:
        self._idle: list[mmap.mmap] = []  # the least recently used first
        self._mapped_bytes = self._peak_bytes = 0
        self._lock = threading.RLock()  # the garbage collector may release a mapping during `acquire_mapping`

    def acquire_mapping(self, size: int) -> mmap.mmap:
        """Return a mapping of at least `size` bytes."""
        size = math.ceil(size / HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
        if size >= MMAP_THRESHOLD_BYTES:
            trim_heap()  # a mapping cannot reuse the freed heap, which would only add to the peak
        with self._lock:
            for mapping in self._idle[::-1]:
                if 0 <= len(mapping) - size <= len(mapping) * MAX_UNUSED_FRACTION:
                    self._idle.remove(mapping)
                    return mapping
            self._unmap_idle(self._peak_bytes - size)
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            self._mapped_bytes += size
            self._peak_bytes = max(self._peak_bytes, self._mapped_bytes)
        _advise_kernel(mapping, mmap.MADV_HUGEPAGE)
        return mapping

    def release_mapping(self, mapping: mmap.mmap) -> None:
        """Keep `mapping` for reuse. The operating system takes its pages back if memory becomes scarce."""
        _advise_kernel(mapping, MADV_FREE)
        with self._lock:
            self._idle.append(mapping)
            self._unmap_idle(int(self._peak_bytes * MAX_RETAINED_FRACTION))

    def clear_idle(self) -> None:
        """Unmap every idle mapping, and reset the peak."""
        with self._lock:
            self._unmap_idle(0)
            self._peak_bytes = self._mapped_bytes

    def _unmap_idle(self, max_mapped_bytes: int) -> None:
        while self._idle and self._mapped_bytes > max_mapped_bytes:
            self._mapped_bytes -= len(self._idle.pop(0))


_pool = _MappingPool()
_storage_ids: set[int] = set()  # of the live storages that `allocate_tensor` created on a mapping


def allocate_tensor(template: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Return `template.new_empty(shape, dtype=dtype)`. On Linux, a large CPU tensor comes from the pool.

    torch's profiler and its deterministic mode see only torch's allocator, so they bypass the pool.
    """
    dtype = dtype or template.dtype
    if (
        not template.is_cpu
        or (size := math.prod(shape) * dtype.itemsize) < MIN_HUGE_PAGE_BYTES
        or sys.platform != "linux"
        or torch.autograd._profiler_enabled()
        or torch.are_deterministic_algorithms_enabled()
    ):
        return template.new_empty(shape, dtype=dtype)
    try:
        mapping = _pool.acquire_mapping(size)
    except OSError as error:
        raise MemoryError(f"Cannot allocate {size:,} bytes for a tensor of shape {list(shape)}.") from error
    buffer = memoryview(mapping)[:size]  # the storage holds the only reference to it
    storage = torch.frombuffer(buffer, dtype=dtype).untyped_storage()
    _storage_ids.add(storage._cdata)
    weakref.finalize(buffer, _release_storage, storage._cdata, mapping).atexit = False
    return template.new_empty(0, dtype=dtype).set_(storage, 0, shape, ())  # empty strides select contiguous ones


def is_sole_owner(tensor: Tensor) -> bool:
    """Return whether the memory of `tensor` is from the pool, and no other tensor or array refers to it.

    Other references to the same tensor object are not counted, so pass a new alias from `detach`.
    """
    storage = tensor.untyped_storage()
    return storage._cdata in _storage_ids and torch._C._storage_Use_Count(storage._cdata) == 2  # these two


def _release_storage(storage_id: int, mapping: mmap.mmap) -> None:
    _storage_ids.discard(storage_id)
    _pool.release_mapping(mapping)


def release_idle_memory() -> None:
    """Return the pool's idle mappings and malloc's freed memory to the operating system."""
    _pool.clear_idle()
    trim_heap()


def trim_heap() -> None:
    """Return the freed memory that glibc's malloc retains to the operating system."""
    if sys.platform == "linux" and (trim := getattr(ctypes.pythonapi, "malloc_trim", None)):
        trim(0)


def _advise_kernel(mapping: mmap.mmap, advice: int) -> None:
    with contextlib.suppress(OSError):  # a kernel may be built without this advice
        mapping.madvise(advice)
