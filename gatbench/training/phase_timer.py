"""Timing of the three phases of a sampled step: sampling, graph preparation and compute."""

from collections.abc import Iterable, Iterator
from time import perf_counter

import torch

from gatbench.graph import Graph
from gatbench.training.batches import Batch
from gatbench.training.checkpoint import Timings


class PhaseTimer:
    """Accumulates the phase times of sampled steps.

    A variant prepares a graph lazily, during the forward pass. To time preparation separately, the timer builds for
    each block, before the step, the cached structures that the same layer's block had in the previous step.

    Args:
        timings: The totals to add to.
        device: The device to synchronise at each phase boundary.
    """

    def __init__(self, timings: Timings, device: torch.device) -> None:
        self.timings, self.device = timings, device
        self._previous_blocks: list[Graph] = []
        self._phase_start_time = 0.0

    def time_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the sampled `batches`, prepared. The time that the caller spends on each one counts as compute."""
        self._end_phase()
        for batch in batches:
            assert isinstance(batch.graph, list)
            self.timings.sampling += self._end_phase()
            for previous_block, block in zip(self._previous_blocks, batch.graph, strict=False):
                block.prepare_like(previous_block)
            self._previous_blocks = batch.graph
            self.timings.prepare += self._end_phase()
            yield batch
            self.timings.compute += self._end_phase()

    def _end_phase(self) -> float:
        """Synchronise the device, and return the seconds since the previous call."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        start_time, self._phase_start_time = self._phase_start_time, perf_counter()
        return self._phase_start_time - start_time
