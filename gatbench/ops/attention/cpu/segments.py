"""Builds a graph's segments on the CPU. They are in row order, which keeps the locality that the graph has."""

import numpy as np
import torch
from numba import int64, njit
from torch import Tensor

from gatbench.ops.attention.cpu.tiles import MAX_SEGMENT_LENGTH
from gatbench.ops.attention.segments import Segments

SPLIT_LENGTH = MAX_SEGMENT_LENGTH
MAX_CHUNKS = 256  # the chunks depend on the graph alone, so results do not depend on the thread count
MIN_CHUNK_COST = 1024  # in edges
ROW_COST = 3  # in edges


def build_segments(rows: Tensor, neighbours: Tensor, row_count: int, with_ids: bool) -> Segments:
    """Group the edges `neighbours[i]` → `rows[i]` by row. `with_ids` keeps each edge's index."""
    arrays = _group_edges(rows.numpy(), neighbours.numpy(), row_count, with_ids, SPLIT_LENGTH)
    return Segments(*map(torch.from_numpy, arrays))


def transpose_segments(by_dst: Segments, src_count: int) -> Segments:
    """Return the segments by source of the edges of `by_dst`."""
    csr = by_dst.neighbours.numpy(), by_dst.edge_ids.numpy(), by_dst.offsets.numpy()
    return Segments(*map(torch.from_numpy, _transpose_edges(*csr, src_count, SPLIT_LENGTH)))


@njit(cache=True, nogil=True)
def _count_rows(rows: np.ndarray, row_count: int) -> np.ndarray:
    """Return the cursors of a counting sort: entry `row + 1` is the row's first position, and ends as its end."""
    cursors = np.zeros(row_count + 2, np.int32)
    for row in rows:
        cursors[row + 2] += 1
    for row in range(row_count):
        cursors[row + 2] += cursors[row + 1]
    return cursors


@njit(cache=True, nogil=True)
def _group_edges(rows: np.ndarray, neighbours: np.ndarray, row_count: int, with_ids: bool, split_length: int) -> tuple:
    cursors = _count_rows(rows, row_count)
    grouped, edge_ids = np.empty(len(rows), np.int32), np.empty(len(rows) * with_ids, np.int32)
    for edge, row in enumerate(rows):
        position = cursors[row + 1]
        grouped[position], cursors[row + 1] = neighbours[edge], position + 1
        if with_ids:
            edge_ids[position] = edge
    table, hubs, chunks = _build_table(cursors[:-1], split_length)
    return grouped, edge_ids, cursors[:-1], table, hubs, chunks, np.empty(0, np.int32)


@njit(cache=True, nogil=True)
def _transpose_edges(
    sources: np.ndarray, dst_edge_ids: np.ndarray, dst_offsets: np.ndarray, src_count: int, split_length: int
) -> tuple:
    cursors = _count_rows(sources, src_count)
    grouped, edge_ids, positions = np.empty_like(sources), np.empty_like(dst_edge_ids), np.empty_like(sources)
    for v in range(len(dst_offsets) - 1):
        for edge in range(dst_offsets[v], dst_offsets[v + 1]):
            position = cursors[sources[edge] + 1]
            grouped[position], positions[edge], cursors[sources[edge] + 1] = v, position, position + 1
            if len(edge_ids):
                edge_ids[position] = dst_edge_ids[edge]
    table, hubs, chunks = _build_table(cursors[:-1], split_length)
    return grouped, edge_ids, cursors[:-1], table, hubs, chunks, positions


@njit(cache=True, nogil=True)
def _build_table(offsets: np.ndarray, split_length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `table`, `hubs` and `chunks` of the `Segments` with these CSR offsets."""
    row_count, edge_count = len(offsets) - 1, int64(offsets[-1])
    max_hubs = edge_count // split_length
    table, hubs = np.empty((row_count + max_hubs, 4), np.int32), np.empty((max_hubs, 4), np.int32)
    chunks = np.zeros(MAX_CHUNKS + 2, np.int32)
    chunk_cost = max(MIN_CHUNK_COST, (edge_count + ROW_COST * row_count) // MAX_CHUNKS + 1)
    segment = hub = split = chunk = 0
    for row in range(row_count):
        first, degree = int64(offsets[row]), int64(offsets[row + 1] - offsets[row])
        parts = 1 if degree <= split_length else (degree + split_length - 1) // split_length
        for part in range(parts):
            start, end = first, first + degree
            if parts > 1:
                start, end = first + degree * part // parts, first + degree * (part + 1) // parts
            if start + ROW_COST * row >= (chunk + 1) * chunk_cost:
                chunk += 1
                chunks[chunk] = segment
            _write_entry(table, segment, row, start, end, row if parts == 1 else row_count + split + part)
            segment += 1
        if parts > 1:
            _write_entry(hubs, hub, row, split, split + parts, row)
            hub, split = hub + 1, split + parts
    chunks[chunk + 1] = segment
    return table[:segment], hubs[:hub], chunks[: chunk + 2]


@njit(inline="always")
def _write_entry(table: np.ndarray, index: int, row: int, start: int, end: int, slot: int) -> None:
    table[index, 0], table[index, 1], table[index, 2], table[index, 3] = row, start, end, slot
