"""CUDA graph capture: record the kernel launches of a function once, and replay them without running its Python."""

import logging
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from gatbench.errors import Unsupported

logger = logging.getLogger(__name__)

# Once a graph is prepared, these variants launch only on the current stream, never synchronise with the host, and draw
# dropout masks from torch's CUDA generator. A capture silently omits work on another stream, such as DGL's kernels.
CAPTURABLE_VARIANTS = ("fused", "dense")


def run_on_stream[T](function: Callable[[], T], stream: torch.cuda.Stream) -> T:
    """Call `function` eagerly on `stream`, as the warm-up for a capture on that stream.

    Args:
        function: A callable without arguments.
        stream: A side stream. The call is ordered after earlier work on the current stream, and before later work.
    Returns:
        The result of `function`.
    """
    current_stream = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current_stream)
    with torch.cuda.stream(stream), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        result = function()
    current_stream.wait_stream(stream)
    return result


def capture_cuda_graph[T](
    function: Callable[[], T], stream: torch.cuda.Stream, *, warmup_calls: int = 0, pool: Any = None
) -> Callable[[], T]:
    """Record the kernel launches of `function`. The capture executes none of them.

    Args:
        function: A callable without arguments, whose input tensors keep their addresses. It must already have run on
            `stream`, so that kernels are compiled and caches, workspaces and optimizer state exist.
        stream: The side stream to capture on.
        warmup_calls: How many times to call `function` eagerly first. These calls have all of its side effects.
        pool: A `torch.cuda.graph_pool_handle()` to share with other graphs, or None for a private memory pool.
    Returns:
        A callable that replays the graph on the current stream, with the current state of the CUDA generator. It
        always returns the same tensors, which the next replay of any graph in `pool` may overwrite.
    Raises:
        Unsupported: If `function` does something that a capture prohibits, such as synchronising with the host.
        torch.cuda.OutOfMemoryError: If the memory pool does not fit on the device.
    """
    for _ in range(warmup_calls):
        run_on_stream(function, stream)
    cuda_graph = torch.cuda.CUDAGraph()
    try:
        # The outer context restores the current stream, which `torch.cuda.graph` does not do after a failed capture.
        with torch.cuda.stream(stream), torch.cuda.graph(cuda_graph, pool=pool, stream=stream):
            result = function()
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error.__context__ or error).strip().partition("\n")[0]
        raise Unsupported(f"The step cannot be captured in a CUDA graph: {cause}") from error

    def replay_graph(_owner: object = function) -> T:  # the graph reads the function's tensors, but does not own them
        cuda_graph.replay()
        return result

    return replay_graph


class CudaGraphCache:
    """Runs each of a fixed set of steps eagerly the first time, and as a CUDA graph afterwards.

    Every call executes its step exactly once, so warm-up adds no optimizer step. The graphs share one memory pool,
    and may be replayed in any order because no tensor in the pool is read after the call that wrote it.

    Args:
        device: The CUDA device of the steps.
        enabled: If False, every step runs eagerly and `device` may be the CPU.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._stream = torch.cuda.Stream(device) if enabled else None
        self._pool = torch.cuda.graph_pool_handle() if enabled else None
        self._warm_keys: set[Hashable] = set()
        self._replays: dict[Hashable, Callable[[], Tensor]] = {}

    def run_step(self, key: Hashable, step: Callable[[], Tensor]) -> Tensor:
        """Execute `step` once. If a capture runs out of memory, this step and all later ones run eagerly.

        Args:
            key: Identifies the step. Steps with equal keys must do the same work on the same tensors.
            step: Returns a tensor that does not require gradients.
        Returns:
            The step's result, which later calls do not overwrite.
        Raises:
            Unsupported: If the step cannot be captured.
        """
        if self._stream is None:
            return step()
        if key not in self._warm_keys:
            self._warm_keys.add(key)
            return run_on_stream(step, self._stream)
        if key not in self._replays:
            try:
                self._replays[key] = capture_cuda_graph(step, self._stream, pool=self._pool)
            except (torch.cuda.OutOfMemoryError, MemoryError):
                logger.info("The CUDA graphs do not fit in device memory. Training continues without them.")
                self.close()
            except Unsupported as error:
                raise Unsupported(f"{error}. Pass --no-captured to train without CUDA graphs.") from error
        return self._replays[key]().clone() if key in self._replays else step()

    def close(self) -> None:
        """Release all graphs and their memory pool. Later steps run eagerly."""
        # All at once: in some torch releases, destroying one graph frees the cuBLAS workspace that the others use.
        self._replays.clear()
        self._stream = None
