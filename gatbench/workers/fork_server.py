"""The fork server: a spawned process that imports the libraries once and forks a worker on request.

Forking is safe here because this process never runs a parallel kernel or initialises CUDA.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import os
import pickle
import shutil
import signal
import socket
import sys
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import torch

from gatbench.errors import GatbenchError, InputError, Unsupported
from gatbench.runtime.imports import import_dgl, import_pyg

# "construct" stores the function's result in the worker, "method" passes that object as the first argument.
type CallKind = Literal["function", "construct", "method"]

# `check --measure` sends this commit's requests to the workers of other commits. Increment it after a change that they
# could not serve: to the fork server's messages, to a class that is pickled, or to a function that is called remotely.
PROTOCOL_VERSION = 1
PR_SET_PDEATHSIG = 1
OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "bad_alloc", "_alloc_failed")


class WorkerError(GatbenchError):
    """A call in a worker failed.

    Attributes:
        status: The `status` column of a row: "unsupported", "out_of_memory", "timeout", "crashed" or "wrong".
        reason: The error message.
        bad_input: Whether the call raised `InputError`.
    """

    def __init__(self, status: str, reason: str, bad_input: bool = False) -> None:
        super().__init__(status, reason, bad_input)
        self.status, self.reason, self.bad_input = status, reason, bad_input

    def __str__(self) -> str:
        return self.reason


def run_fork_server(descriptor: int, directory: str, module_names: list[str]) -> None:
    """Serve "start" and "wait" requests until the parent exits, then kill the workers and delete their files.

    Args:
        descriptor: The file descriptor of the connection to the parent.
        directory: The pool's temporary directory.
        module_names: The modules to preload.
    """
    parent_connection, worker_pids = Connection(descriptor), set()
    try:
        for module_name in module_names:
            with contextlib.suppress(Exception):  # the worker that imports the module reports the error
                _preload_module(module_name)
        gc.freeze()  # garbage collection in a worker then neither traverses nor copies the preloaded objects
        while True:
            request, argument = parent_connection.recv()
            if request == "start":
                with open_socket(parent_connection) as parent_socket:
                    descriptors = socket.recv_fds(parent_socket, 1, 1)[1]
                if not descriptors:
                    raise EOFError
                worker_pids.add(response := _fork_worker(parent_connection, descriptors[0], argument))
            else:
                response = os.waitstatus_to_exitcode(os.waitpid(argument, 0)[1])
                worker_pids.remove(argument)
            parent_connection.send(response)
    except (EOFError, ConnectionError):  # the parent was killed
        for pid in worker_pids:
            signal_worker(pid, signal.SIGKILL)
        for pid in worker_pids:
            os.waitpid(pid, 0)
        shutil.rmtree(directory, ignore_errors=True)


def open_socket(connection: Connection) -> socket.socket:
    """Return a socket for passing descriptors. The protocol of `multiprocessing` depends on the Python version."""
    return socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)


def signal_worker(pid: int, signal_number: signal.Signals) -> None:
    """Send `signal_number` to the process group of worker `pid`. Does nothing if the group has exited."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal_number)


def _preload_module(name: str) -> None:
    """Import module `name`, so that forked workers inherit it."""
    module = {"dgl": import_dgl, "torch_geometric": import_pyg}.get(name, lambda: import_module(name))()
    if name == "numba":
        module.njit(lambda: 0)()  # Numba imports most of its submodules on the first compilation


def _fork_worker(parent_connection: Connection, descriptor: int, log_path: str) -> int:
    """Fork a worker that serves calls on `descriptor` and appends its stderr to `log_path`. Return its pid."""
    if pid := os.fork():
        with contextlib.suppress(ProcessLookupError):
            os.setpgid(pid, pid)
        os.close(descriptor)
        return pid
    try:
        parent_connection.close()
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), 2)
        faulthandler.enable(all_threads=False)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            with contextlib.suppress(OSError):
                Path("/proc/self/oom_score_adj").write_text("1000")  # the OOM killer selects workers first
        _serve_calls(Connection(descriptor))
    finally:
        os._exit(1)


def _serve_calls(connection: Connection) -> None:
    """Run each call that arrives on `connection`, and send back its result or a `WorkerError`."""
    instance: Any = None
    while True:
        request = connection.recv_bytes()
        try:
            kind, function, args, kwargs = pickle.loads(request)
            response = function(instance, *args, **kwargs) if kind == "method" else function(*args, **kwargs)
            if kind == "construct":
                instance, response = response, None
        except BaseException as error:
            response = _to_worker_error(error)
        connection.send(response)


def _to_worker_error(error: BaseException) -> WorkerError:
    """Classify an exception by the row status that it implies."""
    message = " ".join(str(error).split())[:600]
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or any(
        pattern in message.lower() for pattern in OUT_OF_MEMORY_MESSAGES
    ):
        return WorkerError("out_of_memory", message or "An allocation failed.")
    if isinstance(error, Unsupported):
        return WorkerError("unsupported", message)
    if isinstance(error, InputError):
        return WorkerError("crashed", message, bad_input=True)
    if isinstance(error, NotImplementedError) and "not implemented for" in message:  # torch lacks the dtype or layout
        return WorkerError("unsupported", message)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return WorkerError("crashed", f"{type(error).__name__}: {message} (in {frame.name}, line {frame.lineno})")
