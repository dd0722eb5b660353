"""Graph preparation that a CUDA graph can record, so that each replay prepares the edges that it finds.

A recorded operation cannot wait for the device, so every size here is a function of the node and edge counts alone.
"""

import ctypes
from functools import cache

import torch
from torch import Tensor

from gatbench.ops.attention.cuda.config import get_split_length
from gatbench.ops.attention.cuda.segments import build_segments, sort_table_by_degree, split_hubs, transpose_segments
from gatbench.ops.attention.segments import Segments

# The longest segment, in units of the length that `get_split_length` chooses. Smaller values make more rows hubs.
SEGMENT_LENGTH_FACTOR = 4


def get_capture_id() -> tuple[int, int]:
    """Return the driver's id of the capture in progress, which torch does not expose, and the current stream."""
    stream, status, capture_id = torch.cuda.current_stream().cuda_stream, ctypes.c_int(), ctypes.c_uint64()
    arguments = ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(capture_id), None, None, None
    if error_code := _load_driver().cuStreamGetCaptureInfo_v2(*arguments):
        raise RuntimeError(f"cuStreamGetCaptureInfo_v2 failed with CUDA error {error_code}.")
    return capture_id.value, stream


@cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


class CapturedGraph:
    """A copy of the ids [edges], and their segments. An id out of range fails a device-side assertion."""

    def __init__(self, src: Tensor, dst: Tensor, num_src: int, num_dst: int) -> None:
        self.num_src, self.num_dst = num_src, num_dst
        self.src, self.dst = src.clamp(0, num_src - 1).int(), dst.clamp(0, num_dst - 1).int()
        is_valid = ((self.src == src) & (self.dst == dst) & (min(num_src, num_dst) > 0)).all()
        torch._assert_async(
            is_valid, f"A node id is out of range for {num_src:,} sources and {num_dst:,} destinations."
        )
        self._by_dst: dict[str, Segments] = {}
        self._by_src: dict[str, Segments] = {}

    def get_segments_by_destination(self, self_loops: str) -> Segments:
        """Return the segments, with `edge_ids`, after applying `self_loops` as `DeferredGraph` defines it."""
        if self_loops not in self._by_dst:
            src, dst = self._apply_self_loops(self_loops)
            self._by_dst[self_loops] = build_segments(dst, src, self.num_dst, True, _build_fixed_size_table)
        return self._by_dst[self_loops]

    def get_segments_by_source(self, self_loops: str) -> Segments:
        """Return the transpose of `get_segments_by_destination`."""
        if self_loops not in self._by_src:
            by_dst = self.get_segments_by_destination(self_loops)
            self._by_src[self_loops] = transpose_segments(by_dst, self.num_src, _build_fixed_size_table)
        return self._by_src[self_loops]

    def _apply_self_loops(self, self_loops: str) -> tuple[Tensor, Tensor]:
        src, dst = self.src, self.dst
        if self_loops == "keep":
            return src, dst
        if self_loops == "replace":  # an id that equals the node count sorts last, and is in no row
            is_loop = src == dst
            src, dst = src.masked_fill(is_loop, self.num_src), dst.masked_fill(is_loop, self.num_dst)
        loops = torch.arange(min(self.num_src, self.num_dst), dtype=torch.int32, device=src.device)
        return torch.cat([src, loops]), torch.cat([dst, loops])


def _build_fixed_size_table(offsets: Tensor, edge_count: int) -> tuple[Tensor, Tensor]:
    """Return `Segments.table` and `Segments.hubs`: a fixed number of the longest rows, with two splits on average."""
    table, degrees = sort_table_by_degree(offsets)
    hub_count = min(table.shape[0], edge_count // (SEGMENT_LENGTH_FACTOR * get_split_length(edge_count)))
    if not hub_count:
        return table, table.new_empty(0, 4)
    # Each hub gets one split, and `hub_count` more are distributed in proportion to the degrees.
    cumulative_degrees = (degrees[:hub_count] + 1).cumsum(0)
    extra_ends = cumulative_degrees * hub_count // cumulative_degrees[-1:]
    split_counts = 1 + extra_ends.diff(prepend=extra_ends.new_zeros(1))
    hubs, splits = split_hubs(table[:hub_count], split_counts, 2 * hub_count, table.shape[0])
    return torch.cat([splits, table[hub_count:]]), hubs
