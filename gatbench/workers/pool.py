"""The parent's handles on worker processes. A crash, a timeout or excess memory use raises `WorkerError`."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Concatenate

import psutil
import torch

from gatbench.errors import GatbenchError
from gatbench.runtime.devices import get_free_bytes
from gatbench.runtime.validation import check_positive
from gatbench.workers.environment import CURRENT_ENVIRONMENT, Environment
from gatbench.workers.fork_server import CallKind, WorkerError, signal_worker
from gatbench.workers.server_process import ServerProcess, read_crash_message

POLL_SECONDS = 0.05
MIN_FREE_BYTES = 2**29  # of host memory, kept for other processes
MAX_LOG_BYTES = 2**20
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


class WorkerPool:
    """Starts workers from one fork server for each `Environment`, and kills them on `close`.

    Workers never import the caller's `__main__`.

    Example:
        with closing(WorkerPool([], threads=1, cuda=False, timeout=60)) as pool:
            pool.call_function(math.sqrt, 4.0)  # in a new worker, which then exits
            worker = pool.start_worker(Counter, "aab")  # Worker[Counter]
            worker.call_remote(Counter.most_common, 1)

    Args:
        preload: Modules that a fork server imports, so that every worker inherits them.
        threads: Thread count of OpenMP, MKL, OpenBLAS and Numba in each worker.
        cuda: Whether the workers use a GPU. If not, a worker is suspended between calls.
        timeout: Seconds that one call may take.
        memory_limit: GiB of resident host memory that one worker may use. None allows all free memory.

    Raises:
        GatbenchError: The operating system has no `fork`.
        InputError: `timeout` or `memory_limit` is not positive.
    """

    def __init__(
        self, preload: Iterable[str], threads: int, cuda: bool, timeout: float, memory_limit: float | None = None
    ) -> None:
        if not hasattr(os, "fork"):
            raise GatbenchError("Worker processes need Linux or macOS. On Windows, use WSL.")
        check_positive("timeout", timeout)
        check_positive("memory_limit", memory_limit)
        self.cuda, self.timeout, self.memory_limit = cuda, timeout, memory_limit
        self.live_workers: set[Worker[Any]] = set()
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="gatbench-", ignore_cleanup_errors=True)
        self.directory = Path(self._temporary_directory.name)
        self._preload, self._lock = list(preload), threading.Lock()
        self._servers: dict[Environment, ServerProcess] = {}
        self._variables = {
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # a preloaded module's availability check must not initialise CUDA
            "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
            # Inductor's pool of compiler processes would still be starting while an implementation is timed.
            **({"TORCHINDUCTOR_COMPILE_THREADS": "1"} if cuda else {}),
            **os.environ,
            **dict.fromkeys(THREAD_VARIABLES, str(threads)),
        }

    def start_server(self, environment: Environment, preload: Iterable[str]) -> None:
        """Start the fork server of `environment` in the background, replacing one that has no live workers."""
        if environment in self._servers:
            self._servers.pop(environment).close()
        self._servers[environment] = ServerProcess(environment, preload, self._variables, self.create_file(".log"))

    def select_environment(self, environment: Environment) -> WorkerFactory:
        """Return the factory of the workers in `environment`. Its fork server is started if necessary."""
        with self._lock:
            if environment not in self._servers:
                self.start_server(environment, self._preload)
        return WorkerFactory(self, self._servers[environment])

    def create_file(self, suffix: str) -> Path:
        """Create an empty file whose name ends in `suffix`, and return its path. `close` deletes it."""
        descriptor, name = tempfile.mkstemp(suffix, dir=self.directory)
        os.close(descriptor)
        return Path(name)

    def call_function[**P, R](self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `WorkerFactory.call_function` in the current environment."""
        return self.select_environment(CURRENT_ENVIRONMENT).call_function(function, *args, **kwargs)

    def start_worker[**P, T](self, constructor: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Worker[T]:
        """Call `WorkerFactory.start_worker` in the current environment."""
        return self.select_environment(CURRENT_ENVIRONMENT).start_worker(constructor, *args, **kwargs)

    def kill_largest_worker(self) -> None:
        """If free host memory is below `MIN_FREE_BYTES`, kill the worker with the largest RSS, busy or idle."""
        workers = list(self.live_workers)
        if workers and get_free_bytes(torch.device("cpu")) < MIN_FREE_BYTES and not any(w.error for w in workers):
            largest_worker = max(workers, key=Worker.get_rss_bytes)
            rss_gib = largest_worker.get_rss_bytes() / 2**30
            largest_worker.kill("out_of_memory", f"Killed at {rss_gib:.1f} GiB, as host memory was nearly exhausted.")
            largest_worker.close()

    def close(self) -> None:
        """Kill the workers and the fork servers, and delete the temporary directory."""
        close_workers(self.live_workers)
        for server in self._servers.values():
            server.close()
        self._temporary_directory.cleanup()


@dataclass(frozen=True)
class WorkerFactory:
    """Starts the workers of `pool` in one environment. Its methods raise `GatbenchError` if `server` has exited."""

    pool: WorkerPool
    server: ServerProcess

    def call_function[**P, R](self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Return `function(*args, **kwargs)`, computed in a new worker that exits afterwards.

        Raises:
            WorkerError: The call raised, crashed, timed out or exceeded the memory limit.
        """
        with contextlib.closing(Worker[None](self.pool, self.server)) as worker:
            return worker._send_call("function", function, args, kwargs)

    def start_worker[**P, T](self, constructor: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Worker[T]:
        """Return a new worker that holds `constructor(*args, **kwargs)`, for use with `Worker.call_remote`.

        Raises:
            WorkerError: The constructor raised, crashed, timed out or exceeded the memory limit.
        """
        worker = Worker[T](self.pool, self.server)
        worker._send_call("construct", constructor, args, kwargs)
        return worker


class Worker[T]:
    """A process that holds one object of type `T`. Create it with `WorkerPool.start_worker`.

    Attributes:
        pid: The process id, which is also its process group id.
        error: Why the parent killed it, if it did.
    """

    def __init__(self, pool: WorkerPool, server: ServerProcess) -> None:
        self._server = server
        self._pool, self._log_path, self._close_lock = pool, pool.create_file(".log"), threading.Lock()
        self.error: WorkerError | None = None
        self._exit_code: int | None = None
        self._connection, child_connection = Pipe()
        with child_connection:
            self.pid = server.send_request("start", str(self._log_path), child_connection.fileno())
        self._process = psutil.Process(self.pid)
        pool.live_workers.add(self)

    def call_remote[**P, R](self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Return `method(instance, *args, **kwargs)`, where `instance` is the object that the worker holds.

        Args:
            method: A picklable function, usually an unbound method: `worker.call_remote(Candidate.check, case)`.
                `operator.attrgetter(name)` reads an attribute.

        Raises:
            WorkerError: The call raised, crashed, timed out or exceeded the memory limit. The worker is then closed.
        """
        return self._send_call("method", method, args, kwargs)

    def _send_call(self, kind: CallKind, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        """Resume the worker, run one call in it, and on the CPU suspend it again."""
        self._send_signal(signal.SIGCONT)
        try:
            self._connection.send_bytes(pickle.dumps((kind, function, args, kwargs)))
            self._wait_for_response()
            response = self._connection.recv()
        except (EOFError, OSError, psutil.Error):
            self.close()
            response = self.error or self._classify_exit()
        if isinstance(response, WorkerError):
            self.close()
            raise response
        if not self._pool.cuda:
            self._send_signal(signal.SIGSTOP)  # its idle threads would spin on the cores that the next worker needs
        return response

    def _wait_for_response(self) -> None:
        """Block until a response is readable, enforcing the pool's limits. Raise `EOFError` if the worker exits."""
        timeout, memory_limit = self._pool.timeout, self._pool.memory_limit
        deadline = time.monotonic() + timeout
        while not self._connection.poll(POLL_SECONDS):
            self._pool.kill_largest_worker()
            if time.monotonic() > deadline:
                self.kill("timeout", f"No answer in {timeout:g} s. Increase timeout to allow more.")
            elif memory_limit and self.get_rss_bytes() > memory_limit * 2**30:
                self.kill("out_of_memory", f"Killed for exceeding the memory limit of {memory_limit:g} GiB.")
            # A child of the worker can hold the pipe open after the worker has exited.
            if self.error or self._process.status() == psutil.STATUS_ZOMBIE:
                raise EOFError
            if self._log_path.stat().st_size > MAX_LOG_BYTES:
                os.truncate(self._log_path, 0)

    def get_rss_bytes(self) -> int:
        """Return the resident set size, or 0 if the process has exited."""
        try:
            return self._process.memory_info().rss
        except psutil.Error:
            return 0

    def kill(self, status: str, reason: str) -> None:
        """Send SIGKILL. The pending call, or the next one, raises `WorkerError(status, reason)`."""
        self.error = WorkerError(status, reason)
        self._send_signal(signal.SIGKILL)

    def close(self) -> None:
        """Kill the process and wait for it to exit. Does nothing if it is already closed."""
        with self._close_lock:
            if self in self._pool.live_workers:
                self._send_signal(signal.SIGKILL)
                self._pool.live_workers.remove(self)
                with contextlib.suppress(GatbenchError):
                    self._exit_code = self._server.send_request("wait", self.pid)

    def _send_signal(self, signal_number: signal.Signals) -> None:
        """Signal the worker unless it is closed, after which its pid may belong to another process."""
        if self in self._pool.live_workers:
            signal_worker(self.pid, signal_number)

    def _classify_exit(self) -> WorkerError:
        """Return the error that the exit code and the log imply."""
        code = self._exit_code
        if code == -signal.SIGKILL:
            return WorkerError("out_of_memory", "Killed by SIGKILL, which the system sends when memory runs out.")
        summary = f"Killed by {signal.Signals(-code).name}" if code and code < 0 else f"Exited with code {code}"
        return WorkerError("crashed", f"{summary}. {read_crash_message(self._log_path)}".strip())


def close_workers(workers: Iterable[Worker[Any]]) -> None:
    """Kill all `workers` before waiting for any, because a process is slow to release a GPU."""
    workers = list(workers)
    for worker in workers:
        worker.kill("crashed", "The run was stopped.")
    for worker in workers:
        worker.close()


def run_concurrently[R](tasks: Sequence[Callable[[], R]], max_workers: int) -> list[Callable[[], R]]:
    """Run `tasks` on a thread pool.

    Args:
        tasks: Callables without arguments.
        max_workers: Thread count. With 1, each task is deferred until its result is requested.

    Returns:
        One callable for each task, which returns its result or raises its exception. If the task raised `WorkerError`
        with status "out_of_memory", the callable runs it again, without the other tasks competing for memory.
    """
    if max_workers == 1:
        return list(tasks)
    executor = ThreadPoolExecutor(max_workers)
    try:
        futures = [executor.submit(task) for task in tasks]
        errors = [future.exception() for future in futures]
    finally:
        executor.shutdown(wait=False, cancel_futures=True)  # on an interrupt, the tasks end when their workers do
    return [
        task if isinstance(error, WorkerError) and error.status == "out_of_memory" else future.result
        for task, future, error in zip(tasks, futures, errors, strict=True)
    ]
