"""A graph's edges in CSR form, with long rows divided into splits. Both backends read this form."""

from typing import NamedTuple

from torch import Tensor


class Segments(NamedTuple):
    """The edges grouped by destination or by source. All tensors are int32.

    A *segment* is a range of edges of one row. A row with many edges is a *hub*, and consists of several segments, its
    *splits*, whose partial results are merged afterwards. Any other row is one segment. A segment's *slot* is its row,
    or for a split the row count plus the split's index.
    """

    neighbours: Tensor  # [edges]: the other end of each edge
    edge_ids: Tensor  # [edges]: each edge's index in the graph, for dropout and edge inputs; otherwise empty
    offsets: Tensor  # [rows + 1]: each row's first edge
    table: Tensor  # [segments, 4]: row, first edge, end edge, slot
    hubs: Tensor  # [hubs, 4]: row, first split, end split, row
    chunks: Tensor  # CPU only, [chunks + 1]: bounds in `table` that divide the work equally
    transposed_positions: Tensor  # by source only, [edges]: the position here of each edge in the order by destination

    def count_splits(self, row_count: int) -> int:
        """Return the number of splits of all hubs."""
        return self.table.shape[0] - row_count + self.hubs.shape[0]
