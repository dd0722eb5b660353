"""The parent's handle on a fork server."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from gatbench.errors import GatbenchError
from gatbench.workers.environment import INTERPRETER_VARIABLE, Environment
from gatbench.workers.fork_server import open_socket

EXIT_TIMEOUT_SECONDS = 5
BOOTSTRAP_PATH = Path(__file__).with_name("bootstrap.py")
# A script would put its directory on sys.path, and -c adds the working directory. Old interpreters lack the -P flag.
PROGRAM = """import sys
sys.path[:] = filter(None, sys.path)
with open(sys.argv[1]) as script: code = compile(script.read(), sys.argv[1], "exec")
exec(code)"""


class ServerProcess:
    """Starts a fork server, and sends it requests.

    Args:
        environment: Its interpreter and source code.
        preload: The modules that it imports.
        variables: Its environment variables.
        log_path: The file for its stderr, in the pool's temporary directory.

    Raises:
        GatbenchError: The interpreter cannot be executed.
    """

    def __init__(
        self, environment: Environment, preload: Iterable[str], variables: Mapping[str, str], log_path: Path
    ) -> None:
        self._environment, self._log_path, self._lock = environment, log_path, threading.Lock()
        self._connection, child_connection = Pipe()
        options = _describe_imports(environment)
        options["server_arguments"] = [child_connection.fileno(), str(log_path.parent), list(preload)]
        variables = {**variables, INTERPRETER_VARIABLE: environment.python}
        if not environment.python:
            variables["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        if environment.checkout:  # torch names a compiled extension's directory after the extension alone
            variables["TORCH_EXTENSIONS_DIR"] = str(log_path.with_suffix(".extensions"))
        with child_connection, log_path.open("w") as log:
            try:
                self._process = subprocess.Popen(
                    [environment.python or sys.executable, "-c", PROGRAM, BOOTSTRAP_PATH, json.dumps(options)],
                    env=variables,
                    cwd=environment.checkout.map_path(".") if environment.checkout else None,
                    pass_fds=[child_connection.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=log,
                    start_new_session=True,  # it must survive a signal to the parent's group, to kill the workers
                )
            except OSError as error:
                raise GatbenchError(f"Cannot run workers in {environment}. {error}") from error

    def send_request(self, request: str, argument: str | int, descriptor: int | None = None) -> int:
        """Send "start", which returns a pid, or "wait", which returns an exit code.

        Raises:
            GatbenchError: The fork server has exited. The message includes the cause.
        """
        with self._lock:
            try:
                self._connection.send((request, argument))
                if descriptor is not None:
                    with open_socket(self._connection) as server_socket:
                        socket.send_fds(server_socket, [b"\0"], [descriptor])
                return self._connection.recv()
            except (EOFError, OSError) as error:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(EXIT_TIMEOUT_SECONDS)  # until its log is complete
                cause = read_crash_message(self._log_path) or "The fork server has exited without a message."
                raise GatbenchError(f"Cannot run workers in {self._environment}. {cause}") from error

    def close(self) -> None:
        """Kill the fork server."""
        self._process.kill()
        self._process.wait()
        self._connection.close()


def read_crash_message(log_path: Path) -> str:
    """Return the frame that received a fatal signal, or else the last line of the log."""
    text = log_path.read_text(errors="replace").strip() if log_path.exists() else ""
    if frame := re.search(r'most recent call first\):\s+File "(.*)", line (\d+) in (.*)', text):
        return f"It was in {frame[3]}, at {Path(frame[1]).name}:{frame[2]}."
    return text.rpartition("\n")[2][:300]


def _describe_imports(environment: Environment) -> dict[str, Any]:
    """Return the options of bootstrap.py that decide where modules are imported from."""
    checkout = environment.checkout
    return {
        "package_directory": str(environment.package_directory),
        # The commit's packages shadow installed copies of them.
        "leading_paths": [str(checkout.directory / path) for path in checkout.import_paths] if checkout else [],
        # Another interpreter has its own libraries, and shares only the directory of the caller's script.
        "trailing_paths": [os.path.abspath(sys.path[0])] if environment.python and not sys.flags.safe_path else [],
        "redirection": checkout and [str(checkout.working_tree), str(checkout.directory)],
    }
