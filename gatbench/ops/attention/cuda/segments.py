"""Builds a graph's segments on the device. Each direction waits for the device once, for its hub count."""

from collections.abc import Callable

import torch
from torch import Tensor

from gatbench.ops.attention.cuda.config import get_split_length
from gatbench.ops.attention.segments import Segments

type TableBuilder = Callable[[Tensor, int], tuple[Tensor, Tensor]]  # with the signature of `_build_table`


def _build_table(offsets: Tensor, edge_count: int) -> tuple[Tensor, Tensor]:
    """Return `Segments.table` and `Segments.hubs`. The hubs' splits come first, then the other rows, longest first.

    The segments of a program thus have about the same length, and no long one starts late.
    """
    split_length = get_split_length(edge_count)
    table, degrees = sort_table_by_degree(offsets)
    is_hub = degrees > split_length
    split_counts = ((degrees - 1) // split_length + 1) * is_hub
    hub_count, split_count = torch.stack([is_hub, split_counts]).sum(1).tolist()
    if not hub_count:
        return table, table.new_empty(0, 4)
    hubs, splits = split_hubs(table[:hub_count], split_counts[:hub_count], split_count, table.shape[0])
    return torch.cat([splits, table[hub_count:]]), hubs


def build_segments(
    rows: Tensor, neighbours: Tensor, row_count: int, with_ids: bool, build_table: TableBuilder = _build_table
) -> Segments:
    """Group the edges `neighbours[i]` → `rows[i]` by row. `with_ids` keeps each edge's index."""
    order, offsets = _sort_rows(rows.int(), row_count)
    edge_ids = order.int() if with_ids else offsets.new_empty(0)
    table, hubs = build_table(offsets, rows.shape[0])
    neighbours = neighbours.int().index_select(0, order)
    return Segments(neighbours, edge_ids, offsets, table, hubs, offsets.new_empty(0), offsets.new_empty(0))


def transpose_segments(by_dst: Segments, src_count: int, build_table: TableBuilder = _build_table) -> Segments:
    """Return the segments by source of the edges of `by_dst`."""
    order, offsets = _sort_rows(by_dst.neighbours, src_count)
    edge_count = order.shape[0]
    neighbours = torch.searchsorted(by_dst.offsets[1:], order.int(), right=True, out_int32=True)
    edge_ids = by_dst.edge_ids.index_select(0, order) if by_dst.edge_ids.shape[0] else offsets.new_empty(0)
    positions = torch.arange(edge_count, dtype=torch.int32, device=order.device)
    positions = torch.empty_like(positions).scatter_(0, order, positions)
    return Segments(neighbours, edge_ids, offsets, *build_table(offsets, edge_count), offsets.new_empty(0), positions)


def _sort_rows(rows: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    """Return the stable order of the edges by row, and the CSR offsets."""
    sorted_rows, order = rows.sort(stable=True)
    row_ids = torch.arange(row_count + 1, dtype=torch.int32, device=rows.device)
    return order, torch.searchsorted(sorted_rows, row_ids, out_int32=True)


def sort_table_by_degree(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return a `Segments.table` without splits, longest row first, and the degrees in that order."""
    degrees, rows = offsets.diff().sort(descending=True, stable=True)
    rows = rows.int()
    starts = offsets.index_select(0, rows)
    return torch.stack([rows, starts, starts + degrees, rows], 1), degrees


def split_hubs(hub_rows: Tensor, split_counts: Tensor, split_count: int, row_count: int) -> tuple[Tensor, Tensor]:
    """Return `Segments.hubs` and the table rows of the splits, which divide each hub's edges evenly."""
    end_splits = split_counts.cumsum(0)
    first_splits = end_splits - split_counts
    split = torch.arange(split_count, device=hub_rows.device)
    row, start, end, _ = hub_rows.unbind(1)
    hubs = torch.stack([row, first_splits, end_splits, row], 1).int()
    by_hub = torch.stack([row, start, end - start, first_splits, split_counts])
    row, start, degree, first_split, count = by_hub.index_select(1, torch.searchsorted(end_splits, split, right=True))
    scaled_start = degree * (split - first_split)
    splits = [row, start + scaled_start // count, start + (scaled_start + degree) // count, row_count + split]
    return hubs, torch.stack(splits, 1).int()
