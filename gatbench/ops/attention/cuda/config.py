"""The tile sizes of the attention kernels. They depend on the shapes alone, so results are the same on every call."""

import math
from functools import cache
from typing import NamedTuple

from gatbench.ops.triton_launch import divide_up, round_to_power_of_two

WARP_SIZE = 32
VECTOR_SIZE = 4  # consecutive features that a thread holds

GATHER_WARPS = 1
GROUP_FEATURES = 128  # a program takes as many heads as fit in this many features
THREAD_CHUNKS = 2  # vectors of one head that a thread holds, if the head is wide enough
THREAD_ROWS = 1  # segments that a thread advances at once
MAX_THREAD_CHUNKS = 4  # a wider head is spread over several warps
MAX_SUMMING_PROGRAMS = 8192  # of a gather whose programs each write a partial sum of a parameter's gradient
MERGE_WARPS = 4
MERGE_ELEMENTS = 2048  # of the splits that a merge reads at once
SCALAR_WARPS = 4
SCALAR_EDGES = 4
SCALAR_ELEMENTS = 256  # rows × edges × heads of a tile of edge scalars
HUB_SCALAR_ELEMENTS = 1024
MIN_SPLIT_LENGTH = 16
SPLIT_DIVISOR = 16


class GatherTile(NamedTuple):
    """The shape constants of the gather and merge kernels, in their order."""

    heads: int
    width: int
    term_size: int  # 0 for scalar terms
    rows: int  # segments in a program
    group: int  # heads in a program
    threads: int  # that share a head of a segment
    chunks: int  # vectors of values that each of these threads holds
    term_chunks: int  # likewise, of terms
    partial_stride: int  # elements of the partial results of one split


class ScalarTile(NamedTuple):
    """The shape constants of `sum_edge_scalars_kernel`, in their order."""

    heads: int
    group: int  # of the gather that wrote the scalars
    head_lanes: int  # heads in a program
    rows: int
    edges: int  # of each row, in one iteration
    hub_edges: int


class KernelConfig(NamedTuple):
    """The tiles and the head-axis grid sizes of one layer shape."""

    gather: GatherTile
    gather_warps: int
    merge: GatherTile
    group_count: int
    scalar: ScalarTile
    scalar_group_count: int


@cache
def get_kernel_config(heads: int, width: int, term_size: int, has_projection: bool) -> KernelConfig:
    """Return the tiles for `heads` heads of `width` values and `term_size` terms (0 for scalar terms).

    With `has_projection`, a thread holds one vector of each head, as `edge_tiles` requires.
    """
    vectors = round_to_power_of_two(divide_up(max(width, term_size), VECTOR_SIZE))
    threads = max(2, min(vectors // THREAD_CHUNKS, WARP_SIZE), min(vectors // MAX_THREAD_CHUNKS, 16 * WARP_SIZE))
    threads = max(threads, vectors) if has_projection else threads
    warps = max(GATHER_WARPS, threads // WARP_SIZE)
    chunks, term_chunks = (round_to_power_of_two(divide_up(size, threads * VECTOR_SIZE)) for size in (width, term_size))
    head_features = max(chunks, term_chunks) * threads * VECTOR_SIZE
    group = min(round_to_power_of_two(heads), max(1, GROUP_FEATURES // head_features))
    rows = max(1, warps * WARP_SIZE * THREAD_ROWS // (group * threads))
    partial_stride = 16 * divide_up(heads * (max(width, term_size) + term_size + 4), 16)
    gather = GatherTile(heads, width, term_size, rows, group, threads, chunks, term_chunks, partial_stride)
    merge = gather._replace(rows=min(32, max(1, MERGE_ELEMENTS // (group * head_features))))
    head_lanes = min(round_to_power_of_two(heads), 8)
    scalar_rows = max(1, SCALAR_ELEMENTS // (SCALAR_EDGES * head_lanes))
    scalar = ScalarTile(heads, group, head_lanes, scalar_rows, SCALAR_EDGES, HUB_SCALAR_ELEMENTS // head_lanes)
    return KernelConfig(gather, warps, merge, divide_up(heads, group), scalar, divide_up(heads, head_lanes))


def get_split_length(edge_count: int) -> int:
    """Return the most edges in a segment.

    A segment's edges are processed one after another, so a small graph needs short segments to fill the device. In a
    large graph, longer ones save the traffic of partial results, and the steps of merging them.
    """
    return max(MIN_SPLIT_LENGTH, math.isqrt(edge_count) // SPLIT_DIVISOR)
