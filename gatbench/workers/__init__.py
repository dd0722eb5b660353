"""Worker processes with a timeout and a memory limit, in this interpreter or another, and at any commit."""

from gatbench.workers.environment import CURRENT_ENVIRONMENT, Checkout, Environment, find_interpreter
from gatbench.workers.fork_server import WorkerError
from gatbench.workers.pool import Worker, WorkerPool, close_workers, run_concurrently

__all__ = [
    "CURRENT_ENVIRONMENT",
    "Checkout",
    "Environment",
    "Worker",
    "WorkerError",
    "WorkerPool",
    "close_workers",
    "find_interpreter",
    "run_concurrently",
]
