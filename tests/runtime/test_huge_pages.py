import sys

import pytest
import torch

from gatbench.runtime import huge_pages
from gatbench.runtime.huge_pages import allocate_tensor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the pool is used on Linux only")
ELEMENTS = huge_pages.MIN_HUGE_PAGE_BYTES // 4


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(huge_pages, "_pool", huge_pages._MappingPool())
    return huge_pages._pool


def allocate_filled(value, size_factor=1):
    return allocate_tensor(torch.empty(0), size_factor, ELEMENTS).fill_(value)


def test_pool_reuses_memory_only_after_last_view_is_freed(pool):
    tensors = [allocate_filled(index) for index in range(8)]
    view, array = tensors[0][0, 5:], tensors[1].numpy()
    del tensors
    tensors = [allocate_filled(-1) for _ in range(6)]
    assert all((tensor == -1).all() for tensor in tensors)
    assert (view == 0).all() and (array == 1).all()
    assert pool._peak_bytes == 8 * huge_pages.MIN_HUGE_PAGE_BYTES


def test_pool_does_not_grow_beyond_peak_of_live_tensors(pool):
    tensors = [allocate_filled(0) for _ in range(8)]
    del tensors
    assert len(pool._idle) == 6
    for size_factor in (2, 3, 5, 7, 4):
        allocate_filled(0, size_factor)
    assert pool._peak_bytes == 8 * huge_pages.MIN_HUGE_PAGE_BYTES
    huge_pages.release_idle_memory()
    assert pool._mapped_bytes == 0


def test_pooled_tensor_is_not_a_view_and_has_exact_storage(pool):
    tensor = allocate_tensor(torch.empty(0), 3, ELEMENTS + 1, dtype=torch.float64)
    assert tensor._base is None and tensor.is_contiguous() and tensor.dtype == torch.float64
    assert tensor.untyped_storage().nbytes() == tensor.nbytes == 24 * (ELEMENTS + 1)


def test_profiler_sees_large_allocations(pool):
    with torch.profiler.profile(profile_memory=True) as profiler:
        tensor = allocate_filled(0)
    assert max(event.cpu_memory_usage for event in profiler.events()) == tensor.nbytes
