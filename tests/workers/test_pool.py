"""Calls in worker processes, and the limits that the pool enforces."""

import math
import os
import time
from collections import Counter
from contextlib import closing
from functools import partial

import pytest

from gatbench.errors import InputError
from gatbench.workers import WorkerError, WorkerPool, run_concurrently


@pytest.fixture(scope="module")
def pool():
    with closing(WorkerPool([], threads=1, cuda=False, timeout=120)) as pool:
        yield pool


def test_call_function_returns_result_from_new_process(pool):
    assert pool.call_function(math.isclose, 1.0, 1.1, rel_tol=0.2)
    assert len({os.getpid(), pool.call_function(os.getpid), pool.call_function(os.getpid)}) == 3
    assert not pool.live_workers


def test_worker_keeps_object_between_calls(pool):
    with closing(pool.start_worker(Counter, "aab")) as worker:
        worker.call_remote(Counter.update, b=2)
        assert worker.call_remote(Counter.most_common, 1) == [("b", 3)]


def test_call_remote_on_exception_raises_and_closes_worker(pool):
    worker = pool.start_worker(list)
    with pytest.raises(WorkerError, match="IndexError") as caught:
        worker.call_remote(list.pop)
    assert caught.value.status == "crashed" and worker not in pool.live_workers


def test_worker_pool_kills_largest_worker_on_low_memory(pool, monkeypatch):
    largest_worker = pool.start_worker(bytes.__mul__, b"x", 300 * 2**20)
    monkeypatch.setattr(
        "gatbench.workers.pool.get_free_bytes", lambda device: 0 if largest_worker in pool.live_workers else 2**40
    )
    pool.call_function(time.sleep, 0.3)  # the largest worker is idle meanwhile
    with pytest.raises(WorkerError, match="nearly exhausted") as caught:
        largest_worker.call_remote(len)
    assert caught.value.status == "out_of_memory"


def test_worker_pool_rejects_nonpositive_timeout():
    with pytest.raises(InputError, match="timeout must be greater than 0, got 0"):
        WorkerPool([], threads=1, cuda=False, timeout=0)


def test_run_concurrently_repeats_only_out_of_memory_tasks():
    call_counts = Counter()

    def fail_once(status):
        call_counts[status] += 1
        if call_counts[status] == 1:
            raise WorkerError(status, "first call")
        return "second call"

    get_repeated, get_crashed = run_concurrently([partial(fail_once, s) for s in ("out_of_memory", "crashed")], 2)
    assert get_repeated() == "second call"
    with pytest.raises(WorkerError, match="first call"):
        get_crashed()
