"""Reads a text table with one edge per row. docs/data.md states the rules."""

import re
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from gatbench.datasets.edges import sort_unique
from gatbench.datasets.readers.options import ReadOptions
from gatbench.datasets.readers.table_format import NUMBER, SEPARATORS, TableFormat, detect_format, normalize_name
from gatbench.datasets.readers.text_table import (
    detect_decimal_mark,
    is_text_column,
    parse_integer_ids,
    parse_numbers,
    parse_text_ids,
    read_table,
)
from gatbench.errors import InputError
from gatbench.runtime.validation import check_choice

_AFFIX = r"(?:node|vertex)?(?:id|index|idx|name)?"
_ENTITY = r"(?:node|vertex|id|nodeid|user|person|gene|protein)"
# Patterns for the names of the source and target columns, in order of precedence.
ENDPOINT_NAMES = [
    (rf"{_AFFIX}(source|src|from){_AFFIX}", rf"{_AFFIX}(target|dst|dest|destination|tgt|to){_AFFIX}"),
    (rf"u|i|{_ENTITY}[1a]", rf"v|j|{_ENTITY}[2b]"),
    (
        rf"{_AFFIX}(start|head|origin|sender|citing|follower){_AFFIX}",
        rf"{_AFFIX}(end|tail|dest|destination|receiver|cited|followee){_AFFIX}",
    ),
]
ATTRIBUTE_NAME = re.compile(r"|unnamed0|index|level0|edge(id)?|weight|time|timestamp|date|rating")
BIPARTITE_NAMES = re.compile(r"(user|customer|author|actor)(id)? (item|movie|product|book|paper|group|artist)(id)?")
MAX_COMPARED_COLUMNS = 8
CHUNK_ROWS = 2**13
HEADER_REMEDY = "Pass --header or --no-header."


@dataclass(frozen=True, eq=False)
class EdgeList:
    """The edges of a text table, and the columns that they were read from."""

    src: np.ndarray  # [edges], indices into `ids`
    dst: np.ndarray
    ids: np.ndarray  # [nodes], ascending; int64, or str objects
    table: TableFormat
    columns: tuple[int, int]
    notes: tuple[str, ...] = ()
    features: np.ndarray | None = None  # float32 [edges, edge_features]

    def make_error(self, node_mask: np.ndarray, message: str) -> InputError:
        """Return an error for the first line with a node in `node_mask` [nodes]. `message` follows the node's id."""
        row = (node_mask[self.src] | node_mask[self.dst]).argmax()
        node = self.src[row] if node_mask[self.src[row]] else self.dst[row]
        return self.table.make_error(row, f"node id {self.ids[node : node + 1].tolist()[0]!r} {message}")

    def describe_format(self) -> tuple[str, ...]:
        """Return the lines of `Dataset.describe` that state how the file was read."""
        table, (source, target) = self.table, self.columns
        first_edge = " -> ".join(map(repr, self.ids[[self.src[0], self.dst[0]]].tolist()))
        separator = next(name for name, character in SEPARATORS.items() if character == table.separator)
        header = f"header on line {table.header.line}" if table.header else "no header"
        notes = self.notes
        if self.ids.dtype == object:
            folded_ids = pd.Series(self.ids).str.normalize("NFKC").str.casefold().str.rstrip(".")
            if similar_count := folded_ids.duplicated().sum():
                notes += (f"{similar_count:,} ids differ from another only in case, character width or a final period",)
        return (
            f"read columns {source + 1} and {target + 1} of {table.column_count}, {separator}-separated, "
            f"{header}; the first edge is {first_edge}",
            *(f"skipped line {row.line} as a title" for row in table.titles),
            *notes,
        )


def read_edge_list(path: Path, options: ReadOptions) -> EdgeList:
    """Read an edge list.

    Args:
        path: The text file.
        options: Uses `header`, `columns`, `edge_columns`, `separator`, `text_ids` and `bipartite`.
    Returns:
        The edges in file order.
    Raises:
        InputError: A row is invalid, or the file has two plausible readings and no option selects one.
    """
    separator = options.separator
    if separator is not None and separator not in SEPARATORS.values():
        separator = SEPARATORS[check_choice("separator", separator, SEPARATORS)]
    selections = [set(map(normalize_name, text.split(","))) for text in (options.columns, options.edge_columns) if text]

    def is_header(names: list[str]) -> bool:
        is_requested = any(not all(map(NUMBER.fullmatch, keys)) and keys <= set(names) for keys in selections)
        # pandas and R leave the index column unnamed, and pandas numbers unnamed columns.
        has_index = len(names) > 2 and not names[0] and (names[1:3] == ["0", "1"] or names[1][:1].isalpha())
        return is_requested or has_index or bool(_match_endpoint_names(names))

    table = detect_format(path, is_header, options.header, separator)
    if table.column_count < 2:
        raise table.make_error(0, f"an edge needs two ids, separated by one of: {', '.join(SEPARATORS)}.")
    text_columns = [index for index in range(table.column_count) if options.text_ids or is_text_column(table, index)]
    feature_columns = _select_feature_columns(table, options.edge_columns)
    decimal = detect_decimal_mark(table, feature_columns)
    frame = read_table(table, text_columns, decimal)
    columns = _select_columns(table, frame, options.columns, feature_columns)
    if shared_columns := set(columns) & set(feature_columns):
        raise InputError(
            f"--edge-columns must not include column {min(shared_columns) + 1} of {path}, which holds node ids. "
            "Select other columns, or select the ids with --columns."
        )
    edges = _parse_edges(table, frame, columns, text_columns)
    if edges.ids.dtype == object:
        table.check_titles(set(edges.ids))
    if options.header is None and table.header and edges.ids.dtype == object:
        names = {table.header.cells[index] for index in columns if index < len(table.header.cells)}
        if _has_id_pattern(names, edges.ids[edges.src[:200]]):  # node1,node2 above node2,node3
            return read_edge_list(path, replace(options, header=False))
        if names.intersection(edges.ids):
            raise table.make_error(
                table.header, f"this could be a header or an edge, as it names a node. {HEADER_REMEDY}"
            )
    if options.header is None and not table.header and (alternative := _find_first_row_alternative(edges)):
        raise table.make_error(0, f"this could be {alternative}. {HEADER_REMEDY}")
    if feature_columns:
        labels = [repr(table.names[index]) if table.header else str(index + 1) for index in feature_columns]
        features = _parse_features(table, frame[feature_columns], decimal)
        values = ", ".join(f"{value:g}" for value in features[0])
        note = f"edge features: columns {', '.join(labels)}; the first edge has {values}"
        edges = replace(edges, features=features, notes=(note,))
    return _separate_node_sets(edges, options.bipartite)


def _match_endpoint_names(names: list[str]) -> list[tuple[int, int]]:
    """Return every (source, target) pair of column indices that matches the first applicable ENDPOINT_NAMES entry."""
    for patterns in ENDPOINT_NAMES:
        sources, targets = ([i for i, name in enumerate(names) if re.fullmatch(pattern, name)] for pattern in patterns)
        if sources and targets:
            return [(source, target) for source in sources for target in targets]
    return []


def _list_columns(table: TableFormat) -> str:
    """Return the names and numbers that select a column of `table`, for an error message."""
    return ", ".join([*filter(None, table.names), f"1 to {table.column_count}"])


def _select_feature_columns(table: TableFormat, selection: str | None) -> list[int]:
    """Return the indices of the columns in `selection`, in its order, or an empty list if it is None."""
    if selection is None:
        return []
    indices = table.find_columns(selection) if selection else None
    if not indices or len(set(indices)) < len(indices):
        remedy = " Values in {...} are not columns; save each as a column." if table.has_attributes else ""
        raise InputError(
            f"--edge-columns must be distinct columns of {table.path} ({_list_columns(table)}), "
            f"got {selection!r}.{remedy}"
        )
    for name in map(normalize_name, selection.split(",")):
        if not name.isdigit() and table.names.count(name) > 1:
            raise InputError(f"{table.path} has several columns named {name!r}. Pass --edge-columns with numbers.")
    return indices


def _parse_features(table: TableFormat, frame: pd.DataFrame, decimal: str) -> np.ndarray:
    """Return the columns of `frame` as finite float32 [edges, columns], or raise InputError for the first other row."""
    features = np.empty(frame.shape, np.float32)
    for position, index in enumerate(frame):
        remedy = f"Correct it, or remove column {index + 1} from --edge-columns."
        with np.errstate(over="ignore"):
            features[:, position] = parse_numbers(table, frame[index], remedy, decimal)
        if (is_invalid := ~np.isfinite(features[:, position])).any():
            message = "an edge feature is missing, infinite or too large for float32."
            raise table.make_error(is_invalid.argmax(), f"{message} {remedy}")
    return features


def _select_columns(
    table: TableFormat, frame: pd.DataFrame, selection: str | None, feature_columns: list[int]
) -> tuple[int, int]:
    """Return the source and target columns: by `selection`, else by name, else the first two if no others fit."""
    if selection:
        indices = table.find_columns(selection) or []
        if len(indices) != 2 or indices[0] == indices[1]:
            valid = _list_columns(table)
            raise InputError(f"--columns must be two columns of {table.path} ({valid}), got {selection!r}.")
        return indices[0], indices[1]
    if len(pairs := _match_endpoint_names(table.names)) == 1:
        return pairs[0]
    names = table.names or ["column"] * table.column_count
    indices = [i for i, name in enumerate(names) if len(names) == 2 or not ATTRIBUTE_NAME.fullmatch(name)]
    if len(names) - len(feature_columns) >= 2:
        indices = [index for index in indices if index not in feature_columns]
    if pairs or len(indices) < 2:
        ambiguity = "has a header that does not name exactly one source and one target column"
    elif not (ambiguity := _find_column_ambiguity(table, frame[indices]) if len(indices) > 2 else ""):
        return indices[0], indices[1]
    raise InputError(f"{table.path} {ambiguity}. Save one edge per row, and select its ids, as in --columns 1,2.")


def _find_column_ambiguity(table: TableFormat, frame: pd.DataFrame) -> str:
    """Describe a reading other than "ids in the first two columns" that fits `frame`, or return an empty string."""
    values = {}  # the distinct values of each column that could hold ids: text or integers
    for index in frame.columns[:MAX_COMPARED_COLUMNS]:
        column = pd.Series(frame[index].dropna().unique())
        if not table.is_numeric[index]:
            values[index] = pd.Index(column)
        elif ((numbers := pd.to_numeric(column, errors="coerce")) % 1 == 0).mean() > 0.9:
            values[index] = pd.Index(numbers.dropna().unique())
    if sum(table.is_numeric[index] for index in values) > 2 and len(frame) <= len(frame.columns):
        return "could be a matrix, or have one edge per column"
    # Source and target columns share ids, so pairs are compared by the Jaccard index of their values.
    overlaps = {}
    for left, right in combinations(values, 2):
        if table.is_numeric[left] == table.is_numeric[right]:
            shared_count = values[left].isin(values[right]).sum()
            overlaps[left, right] = shared_count / (len(values[left]) + len(values[right]) - shared_count)
    first, second, third = frame.columns[:3]
    default_overlap = overlaps.pop((first, second), 0)
    if overlaps and 2 * max(overlaps.values()) >= default_overlap:
        left, right = max(overlaps, key=overlaps.__getitem__)
        return f"could have its ids in columns {left + 1} and {right + 1}"
    if (second, third) in overlaps and table.is_numeric[first] and frame[first].is_unique:
        return "could start with a column of row numbers"
    return ""


def _parse_edges(
    table: TableFormat, frame: pd.DataFrame, columns: tuple[int, int], text_columns: list[int]
) -> EdgeList:
    """Parse both id columns as integers, or as text if either is in `text_columns` or exceeds int64."""
    if not set(columns) & set(text_columns):
        remedy = "Correct the row, or pass --header if it is a header, or --text-ids if the ids are names."
        src, dst = (parse_integer_ids(table, frame[index], remedy) for index in columns)
        if src is not None and dst is not None:
            return EdgeList(*_renumber_ids(src, dst), table, columns)
    if not set(columns) <= set(text_columns):
        frame = read_table(table, columns)
    (src, source_ids), (dst, target_ids) = (parse_text_ids(table, frame[index]) for index in columns)
    indices, ids = pd.factorize(np.concatenate([source_ids, target_ids]), sort=True)
    return EdgeList(indices[src], indices[len(source_ids) :][dst], ids, table, columns)


def _renumber_ids(src: np.ndarray, dst: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `src` and `dst` as indices into the distinct ids, and those ids. Memory is O(edges) for any id range."""
    if min(src.min(), dst.min()) >= 0 and (max_id := max(src.max(), dst.max())) < 2 * len(src):
        is_present = np.zeros(max_id + 1, bool)
        is_present[src] = is_present[dst] = True
        if is_present.all():
            return src, dst, np.arange(max_id + 1)
        indices = np.cumsum(is_present, dtype=np.int32) - 1
        return indices[src], indices[dst], np.flatnonzero(is_present)
    ids = sort_unique(np.concatenate([sort_unique(src.copy()), sort_unique(dst.copy())]))
    index, indices = pd.Index(ids), np.empty((2, len(src)), np.int32)
    for start in range(0, len(src), CHUNK_ROWS):  # get_indexer allocates int64
        chunk = slice(start, start + CHUNK_ROWS)
        indices[0, chunk], indices[1, chunk] = index.get_indexer(src[chunk]), index.get_indexer(dst[chunk])
    return indices[0], indices[1], ids


def _has_id_pattern(names: set[str], ids: np.ndarray) -> bool:
    """Return whether one of `names` has digits, and differs from one of `ids` in its digits at most."""
    patterns = {re.sub(r"\d+", "0", node_id) for node_id in ids}
    return any(re.search(r"\d", name) and re.sub(r"\d+", "0", name) in patterns for name in names)


def _find_first_row_alternative(edges: EdgeList) -> str:
    """Describe what else the first row could be, or return an empty string if the other rows show it is an edge."""
    src, dst, ids, table = edges.src, edges.dst, edges.ids, edges.table
    if len(src) == 1:
        return ""
    endpoints, cells = [src[0], dst[0]], table.sample[0].cells
    recurs = [node in src[1:] or node in dst[1:] for node in endpoints]
    if table.starts_with_column_numbers:
        is_sorted = (src[:-1] <= src[1:]).all() or (dst[:-1] <= dst[1:]).all()
        is_duplicate = ((src[1:] == src[0]) & (dst[1:] == dst[0])).any()
        is_leaf = recurs[1] and len(ids) == len(src) + 1  # node 0 of a path or a tree
        is_plain = table.column_count == 2 and all(cell.isdigit() for cell in table.sample[-1].cells)
        if not (is_plain and is_sorted and not is_duplicate and (recurs[0] or is_leaf)):
            return "an edge or the column numbers that pandas writes as a header"
    if ids.dtype != object or all(cell.isdigit() for cell in cells):
        counts = [int(cell) for cell in cells if cell.isdigit()]
        node_count = len(ids) - len({node for node, recurring in zip(endpoints, recurs, strict=True) if not recurring})
        for index, count in enumerate(counts):
            other_counts = counts[:index] + counts[index + 1 :]
            # An undirected edge may be counted once and listed twice.
            if len(src) > 2 and len(src) - 1 in (count, 2 * count) and min(other_counts, default=0) >= node_count:
                return "an edge or the numbers of nodes and edges"
    elif not (any(table.is_numeric) or any(recurs) or _has_id_pattern(set(ids[endpoints]), ids[src[1:200]])):
        return f"a header or an edge, as {' and '.join(map(repr, ids[endpoints]))} are on no other line"
    return ""


def _separate_node_sets(edges: EdgeList, bipartite: bool | None) -> EdgeList:
    """Give the targets of a bipartite graph their own ids, if any id is both a source and a target."""
    table = edges.table
    if bipartite is None and any(re.match(r"%\s*bip\b", row.cells[0]) for row in table.comments):  # KONECT
        bipartite = True
    names = [table.names[index] for index in edges.columns] if table.header else []
    is_suspected = any(BIPARTITE_NAMES.fullmatch(" ".join(order)) for order in (names, names[::-1]))
    if not (is_suspected if bipartite is None else bipartite) or not np.isin(edges.src, edges.dst).any():
        return edges
    if bipartite is None:
        message = f"{names[0]!r} and {names[1]!r} could be two node sets that use the same ids."
        raise table.make_error(table.header or 0, f"{message} Pass --bipartite or --no-bipartite.")
    src, dst = edges.ids[edges.src], edges.ids[edges.dst]
    if edges.ids.dtype == object:
        indices, ids = pd.factorize(np.concatenate([src, "target:" + dst]), sort=True)
        src, dst, note = indices[: len(src)], indices[len(src) :], "prefixed each target id with 'target:'"
    else:
        offset = src.max() + 1 - min(dst.min(), 1)
        (src, dst, ids), note = _renumber_ids(src, dst + offset), f"added {offset} to each target id"
    return replace(edges, src=src, dst=dst, ids=ids, notes=(*edges.notes, f"bipartite: {note}"))
