"""The process group and the collective operations of training under torchrun. A single process is rank 0 of 1."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gatbench.errors import GatbenchError, InputError
from gatbench.runtime.devices import find_device


class _RankConnectionError(GatbenchError):
    """The connection to another rank was closed."""


@dataclass(frozen=True)
class DistributedContext:
    """This process's device, its rank, and the number of ranks. Every rank must call the same collective methods."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_rank(self) -> bool:
        """Whether this is rank 0, the only one that prints results and writes files."""
        return self.rank == 0

    def get_shard(self, items: Tensor) -> Tensor:
        """Return this rank's contiguous slice of the rows of `items`. It may be empty."""
        return items.tensor_split(self.world_size)[self.rank]

    def gather_shards(self, shard: Tensor, row_count: int) -> Tensor:
        """Return the tensor [row_count, ...] that `get_shard` would split into each rank's `shard`. Collective."""
        if self.world_size == 1:
            return shard
        rows = shard.new_zeros(row_count, *shard.shape[1:])
        self.get_shard(rows).copy_(shard)
        dist.all_reduce(rows)
        return rows

    def broadcast_object[T](self, value: T) -> T:
        """Return rank 0's `value`, which must be picklable. Collective."""
        objects = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(objects)
        return objects[0]

    def compute_mean(self, value: Tensor) -> Tensor:
        """Return the elementwise mean of `value` over the ranks. Collective."""
        return self.gather_shards(value[None], self.world_size).mean(0)

    def wrap_model(self, model: nn.Module) -> nn.Module:
        """Return `model`, wrapped with several ranks so that its backward pass averages their gradients. Collective."""
        return model if self.world_size == 1 else nn.parallel.DistributedDataParallel(model)


@contextmanager
def join_process_group(device_name: str) -> Iterator[DistributedContext]:
    """Join the process group that the caller initialised, or that of torchrun, if there is one.

    Args:
        device_name: "cpu", "cuda" or "cuda:N". Under torchrun, "cuda" selects the GPU of the local rank.
    Yields:
        This process's context. A CUDA device is the current device inside the `with` block.
    Raises:
        InputError: If the device does not exist, or is "cuda:N" under torchrun.
        GatbenchError: If another rank exits, or this one receives SIGTERM, inside the `with` block.
    """
    has_process_group = dist.is_available() and dist.is_initialized()
    is_torchrun = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_torchrun and not has_process_group and device_name.startswith("cuda:"):
        raise InputError(f"Under torchrun each process uses its own GPU: pass --device cuda, not {device_name}.")
    if is_torchrun and device_name == "cuda":
        device_name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    device = find_device(device_name)
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if not (is_torchrun or has_process_group):
            yield DistributedContext(device)
            return
        if threading.current_thread() is threading.main_thread():
            stack.enter_context(_handle_sigterm())
        try:
            if not has_process_group:
                dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            yield DistributedContext(device, dist.get_rank(), dist.get_world_size())
        except RuntimeError as error:
            # gloo reports a closed connection as a plain RuntimeError.
            if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
                raise _RankConnectionError(f"Lost the connection to another process of this job: {error}") from error
            raise
        # Clean up only after success: these calls would block if a rank had exited.
        if not has_process_group:
            dist.barrier()
            dist.destroy_process_group()


@contextmanager
def _handle_sigterm() -> Iterator[None]:
    """Convert torchrun's SIGTERM to a GatbenchError inside the `with` block."""
    previous_handler = signal.signal(signal.SIGTERM, _raise_termination_error)
    next_handler: Any = previous_handler
    try:
        yield
    except _RankConnectionError:
        # torchrun is about to send SIGTERM. Ignore it once, or it would end the process before the error is printed.
        next_handler = lambda *_: signal.signal(signal.SIGTERM, previous_handler)  # noqa: E731
        raise
    finally:
        signal.signal(signal.SIGTERM, next_handler)


def _raise_termination_error(*_: Any) -> None:
    """Raise GatbenchError from a SIGTERM handler."""
    raise GatbenchError("Received SIGTERM, which torchrun sends when another process of the job has exited.")
