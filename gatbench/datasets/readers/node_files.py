"""Reads features, labels or a split from an array, a NumPy file or a node table. docs/data.md states the rules."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsInt

import numpy as np
import pandas as pd

from gatbench.datasets.labels import MISSING_VALUES
from gatbench.datasets.readers.files import convert_read_errors
from gatbench.datasets.readers.in_memory import SPLIT_ALIASES, extract_split, to_array
from gatbench.datasets.readers.matrices import read_array, read_arrays, read_sparse_matrix
from gatbench.datasets.readers.options import ReadOptions
from gatbench.datasets.readers.table_format import NO_SEPARATOR, TableFormat, detect_format, normalize_name
from gatbench.datasets.readers.text_table import (
    detect_decimal_mark,
    is_text_column,
    parse_integer_ids,
    parse_numbers,
    parse_text_ids,
    read_table,
)
from gatbench.errors import InputError

ID_NAME = re.compile(r"(node|vertex|paper|user)(id|index|idx|name)?|id|name")
INDEX_NAME = re.compile(r"|unnamed0\d*|index|idx|level0")
# For each kind: the column name that is reserved for it, and the names that count if no column has the reserved one.
RESERVED_NAMES = {"labels": r"(node)?labels?", "split": r"split"}
FALLBACK_NAMES = {"labels": r"(node)?(class|category|target)", "split": r"part|set|subset"}
MIN_ID_FRACTION = 0.75  # below 1, so that a column of ids with a few errors is reported, not read as a feature
MIN_OTHER_ID_FRACTION = 0.9  # for a column that is neither first nor named as an id
ID_REMEDY = "Pass --id-column with the column of node ids, or --id-column none if the rows are in node order."


@dataclass(frozen=True, eq=False)
class NodeFile:
    """Features, labels or a split, before they are aligned with the graph's nodes."""

    name: str
    values: Any  # [rows, ...]; for a split, alternatively a dict with the ids or mask of each subset
    ids: np.ndarray | None = None  # [rows]; None if the rows are in node order
    table: TableFormat | None = None
    notes: tuple[str, ...] = ()

    def make_error(self, row: SupportsInt, message: str) -> InputError:
        """Return an InputError with `message`, the file's name and, for a text table, the line of data row `row`."""
        return self.table.make_error(row, message) if self.table else InputError(f"{self.name}: {message}")


def read_node_file(
    kind: str, sources: dict[str, Any], node_ids: np.ndarray, options: ReadOptions, has_all_nodes: bool
) -> NodeFile:
    """Read one of the node data sources.

    Args:
        kind: "features", "labels" or "split".
        sources: The path or array for each kind that was given.
        node_ids: [nodes], the graph's ids, by which an unnamed id column is recognised.
        options: Uses `id_column`, `label_column`, `missing_labels` and `first_id`.
        has_all_nodes: False if `node_ids` comes from an edge list alone, and so may lack isolated nodes.
    Returns:
        The values in the source's row order.
    Raises:
        InputError: A row is invalid, or the table has two plausible readings and no option selects one.
    """
    source = sources[kind]
    if isinstance(source, pd.DataFrame | pd.Series):
        names = [normalize_name(str(name)) for name in getattr(source, "columns", [])]
        if {"id", "nodeid"} & set(names) or not (source.index.is_monotonic_increasing and source.index.is_unique):
            raise InputError(
                f"{kind} is a pandas object with an id column or an unsorted index, but arrays are read in node "
                "order. Pass frame.loc[ids].to_numpy() in that order, or save it as a table and pass the path."
            )
    if not isinstance(source, str | os.PathLike):
        return NodeFile(f"the {kind}", _require_split("split", source) if kind == "split" else to_array(source))
    path = Path(source).expanduser()
    with convert_read_errors(path):
        suffix = path.suffix.lower()
        if kind == "split" and suffix in (".npy", ".npz"):
            return NodeFile(str(path), _require_split(str(path), read_arrays(path) if suffix == ".npz" else None))
        if suffix == ".npy":
            return NodeFile(str(path), read_array(path))
        if suffix == ".npz":
            matrix = read_sparse_matrix(path).tocsr()
            return NodeFile(str(path), matrix if kind == "features" else matrix.toarray())
        paths = {
            key: Path(value).expanduser() for key, value in sources.items() if isinstance(value, str | os.PathLike)
        }
        kinds = {key for key, other_path in paths.items() if other_path.resolve() == path.resolve()}
        has_label_table = "labels" in paths and paths["labels"].suffix.lower() not in (".npy", ".npz")
        if kind == "features" and options.label_column and not has_label_table:
            kinds.add("labels")  # `label_column` can refer only to this table
        return _NodeTableReader(kind, kinds, node_ids, options, has_all_nodes).read_file(path)


def _require_split(name: str, arrays: Any) -> dict[str, np.ndarray]:
    """Return the split in the mapping `arrays`, or raise InputError."""
    if not hasattr(arrays, "items") or not (split := extract_split(arrays)):
        raise InputError(f"{name} must be a dict or an .npz file of node ids or masks named train, valid and test.")
    return split


def _match_names(table: TableFormat, pattern: str | re.Pattern[str]) -> list[int]:
    """Return the indices of the columns whose normalised name matches `pattern`."""
    return [index for index, name in enumerate(table.names) if re.fullmatch(pattern, name)]


@dataclass(frozen=True, eq=False)
class _NodeTableReader:
    """Reads one kind of node data from a text table. `kinds` has every kind that is read from the same file."""

    kind: str
    kinds: set[str]
    node_ids: np.ndarray
    options: ReadOptions
    has_all_nodes: bool

    def read_file(self, path: Path, header: bool | None = None, separator: str | None = None) -> NodeFile:
        """Read the table, with `header` and `separator` as for `detect_format`."""
        table = detect_format(path, self._is_header, header, separator)
        if (
            self.kind == "labels"
            and table.separator == " "
            and self.node_ids.dtype != object
            and not any(table.is_numeric)
        ):
            return self.read_file(path, header, NO_SEPARATOR)  # class names that contain spaces
        decimal = detect_decimal_mark(table, range(table.column_count))
        text_columns = [index for index in range(table.column_count) if is_text_column(table, index)]
        frame = read_table(table, text_columns, decimal)
        if table.starts_with_column_numbers and self._has_numbered_header(table, frame):
            return self.read_file(path, True, separator)
        role_columns = {kind: self._find_role_columns(table, kind) for kind in RESERVED_NAMES}
        reserved = {index for indices in role_columns.values() for index in indices}
        id_index = self._find_id_column(table, frame, reserved)
        columns = role_columns.get(self.kind) or [
            index
            for index in frame
            if index != id_index and index not in reserved and not _is_metadata(table, frame[index])
        ]
        if not columns or (self.kind == "split" and len(columns) > 1):
            expected = "one column of train, validation or test" if self.kind == "split" else f"columns of {self.kind}"
            raise InputError(f"{path} must have {expected}, besides the node ids. {ID_REMEDY}")
        ids = None if id_index is None else self._parse_ids(table, frame[id_index], id_index in text_columns)
        values = self._parse_values(table, frame[columns], decimal)
        if not table.header and self._has_text_header(values, ids):
            return self.read_file(path, True, separator)
        if ids is not None and id_index is not None and self.node_ids.dtype == object:
            self._check_outer_rows(table, ids, id_index)
        if self.kind == "split" and (is_unknown := ~np.isin(values, [*MISSING_VALUES, "none", *SPLIT_ALIASES])).any():
            row = is_unknown.argmax()
            raise table.make_error(row, f"{str(values[row])!r} is not train, validation, test or none.")
        note = f"{self.kind}: {len(columns):,} of the {table.column_count:,} columns of {path.name}, "
        note += "rows in node order" if id_index is None else f"ids in column {id_index + 1}"
        if self.kind == "features" and table.header and (skipped := sorted(set(frame) - {*columns, id_index})):
            note += f"; skipped {', '.join(repr(table.names[index]) for index in skipped)}"
        return NodeFile(str(path), values, ids, table, (note,))

    def _is_header(self, names: list[str]) -> bool:
        """Return whether `names` has a reserved or requested name or an unnamed index, or only known names."""
        requested = f"{self.options.id_column or ''},{self.options.label_column or ''}".split(",")
        keywords = {"id", "nodeid", "label", "split", *map(normalize_name, requested)} - {"", "none"}
        known = "|".join([ID_NAME.pattern, INDEX_NAME.pattern, *RESERVED_NAMES.values(), *FALLBACK_NAMES.values()])
        has_index = (
            len(names) > 1
            and re.fullmatch(known, names[0])
            and (names[1] == "0" or (not names[0] and names[1][:1].isalpha()))
        )
        has_keyword = any(name in keywords and not name.isdigit() for name in names)
        return bool(has_index) or has_keyword or all(re.fullmatch(known, name) for name in names)

    def _has_numbered_header(self, table: TableFormat, frame: pd.DataFrame) -> bool:
        """Return whether a first row of `0,1,...` is pandas' header, or raise InputError if the rows do not show it."""
        surplus, is_single = len(frame) - len(self.node_ids), table.column_count == 1
        has_first_id = self.options.first_id is not None
        if surplus == 1 and (self.has_all_nodes or not (is_single or has_first_id)):
            return True
        has_sorted_ids = frame[0].is_monotonic_increasing and frame[0].is_unique and self.node_ids[0] == 0
        if (
            surplus == 0
            or (is_single and (has_first_id or surplus < 0))
            or (has_sorted_ids and table.column_count == 2)
        ):
            return False
        message = f"this could be a node or the column numbers that pandas writes as a header ({len(frame):,} rows for "
        raise table.make_error(0, f"{message}{len(self.node_ids):,} nodes). Start the file with a row of column names.")

    def _has_text_header(self, values: np.ndarray, ids: np.ndarray | None) -> bool:
        """Return whether the first row has a text value that occurs once, and belongs to no node."""
        if values.dtype.kind != "U" or (values == values[0]).sum() > 1 or values[0] in SPLIT_ALIASES:
            return False
        return len(values) == len(self.node_ids) + 1 if ids is None else str(ids[0]) not in set(map(str, self.node_ids))

    def _check_outer_rows(self, table: TableFormat, ids: np.ndarray, id_index: int) -> None:
        """Raise InputError if a title or the header could be a node's row, or a node's row a header or a total."""
        node_ids = set(self.node_ids)
        table.check_titles(node_ids)
        if table.header and not self.options.id_column and node_ids.intersection(table.header.cells[id_index:][:1]):
            raise table.make_error(table.header, f"this could be a header or a node's row. {ID_REMEDY}")
        if not table.header and ids[0] not in node_ids and len(ids) > 1 and node_ids.issuperset(ids[1:]):
            message = f"this could be a header or an isolated node, as {ids[0]!r} is in no edge."
            raise table.make_error(0, f"{message} Start the file with a header that names the id column 'id'.")
        if ids[-1] not in node_ids and re.fullmatch(r"(grand)?totals?|sum|mean|average", normalize_name(ids[-1])):
            message = f"{ids[-1]!r} could be a summary row or an isolated node."
            raise table.make_error(len(ids) - 1, f"{message} Remove the row, or move it up if it is a node.")

    def _find_role_columns(self, table: TableFormat, kind: str) -> list[int]:
        """Return the columns that hold `kind`, "labels" or "split", by option or by name."""
        selection = self.options.label_column if kind == "labels" else None
        if selection == "none":
            return []
        if selection and (kind in self.kinds or not re.search(r"(^|,)\d+(,|$)", selection)):
            if columns := table.find_columns(selection):
                return columns
            if kind in self.kinds:
                valid = ", ".join([*filter(None, table.names[:20]), f"1 to {table.column_count}"])
                raise InputError(f"--label-column must be a column of {table.path} ({valid}), got {selection!r}.")
        if columns := _match_names(table, RESERVED_NAMES[kind]):
            return columns
        columns = _match_names(table, FALLBACK_NAMES[kind])
        if kind in self.kinds and (len(columns) > 1 or (not columns and "features" in self.kinds)):
            remedy = "Pass --label-column." if kind == "labels" else "Name that column 'split'."
            raise InputError(f"{table.path} has no header that names exactly one column of {kind}. {remedy}")
        numeric_columns = [] if kind in self.kinds else [index for index in columns if table.is_numeric[index]]
        if numeric_columns and (kind, self.kind) == ("labels", "features") and not selection:
            name = table.names[numeric_columns[0]]
            remedy = f"Pass --label-column {name} to exclude it, or --label-column none to include it."
            raise InputError(f"Column {name!r} of {table.path} could be a feature or the labels. {remedy}")
        return [index for index in columns if index not in numeric_columns]

    def _find_id_column(self, table: TableFormat, frame: pd.DataFrame, reserved: set[int]) -> int | None:
        """Return the id column: by option, else by name, else the first if it alone holds the graph's ids."""
        selection = self.options.id_column
        if selection == "none" or table.column_count == 1:
            return None
        named = [index for index in _match_names(table, ID_NAME) if index not in reserved]
        if selection:
            if len(columns := table.find_columns(selection) or []) == 1:
                return columns[0]
            if selection.isdigit() or not named:
                raise InputError(f"--id-column must be a column of {table.path}, or none, got {selection!r}.")
        if len(named) == 1:
            return named[0]
        index_columns = _match_names(table, INDEX_NAME)
        first = next((index for index in frame if index not in index_columns), 0)
        thresholds = dict.fromkeys((first, *named, *index_columns), MIN_ID_FRACTION)
        candidates = [index for index in named or frame if index not in reserved]
        matching = [
            index
            for index in candidates
            if self._has_node_ids(frame[index], thresholds.get(index, MIN_OTHER_ID_FRACTION))
        ]
        if len(matching) > 1 and all(frame[index].equals(frame[matching[0]]) for index in matching):
            return next((index for index in matching if index not in index_columns), matching[0])
        if len(matching) == 1 and matching[0] in thresholds:
            return matching[0]
        if matching:
            numbers = " or ".join(str(index + 1) for index in matching)
            raise InputError(f"{table.path} could have its node ids in column {numbers}. {ID_REMEDY}")
        if named or index_columns:
            return (named or index_columns)[0]
        is_pair = self.kind != "features" and table.column_count == 2
        is_distinct = frame[0].nunique() >= MIN_ID_FRACTION * len(frame)
        return 0 if 0 not in reserved and is_distinct and (is_pair or not table.is_numeric[0]) else None

    def _has_node_ids(self, column: pd.Series, min_fraction: float) -> bool:
        """Return whether `column` has distinct node ids in `min_fraction` of its rows, or for that of the nodes."""
        head = column.iloc[:200]
        if head.nunique() < min_fraction * len(head):
            return False
        values = pd.Series(column.dropna().unique())
        if self.node_ids.dtype == object:
            values = values.astype(str).str.strip().str.normalize("NFC")
        else:
            values = pd.to_numeric(values, errors="coerce")
        return bool(values.isin(self.node_ids).sum() >= min_fraction * min(len(column), len(self.node_ids)))

    def _parse_ids(self, table: TableFormat, column: pd.Series, is_text: bool) -> np.ndarray:
        """Parse the id column as integers if both it and the graph's ids are numeric, and otherwise as text."""
        if not is_text and self.node_ids.dtype != object:
            ids = parse_integer_ids(table, column, f"The graph's ids are integers. {ID_REMEDY}")
            if ids is not None:
                return ids
        codes, ids = parse_text_ids(table, column if is_text else read_table(table, [column.name])[column.name])
        return ids[codes]

    def _parse_values(self, table: TableFormat, frame: pd.DataFrame, decimal: str) -> np.ndarray:
        """Return [rows] case-folded strings for a split or for class names, and [rows, columns] numbers otherwise."""
        first = frame.columns[0]
        if self.kind == "split" or (self.kind == "labels" and frame.shape[1] == 1 and not table.is_numeric[first]):
            cells = frame[first].astype(object).fillna("").astype(str)
            return cells.str.normalize("NFKC").str.strip().str.casefold().to_numpy(str)
        if self.kind == "labels":
            frame = frame.mask(frame.isin(self.options.missing_labels or ()))
        values = np.empty(frame.shape, np.float32 if self.kind == "features" else np.float64)
        for position, index in enumerate(frame):
            remedy = f"Correct it, remove column {index + 1}, or select columns with --id-column and --label-column."
            with np.errstate(over="ignore"):
                values[:, position] = parse_numbers(table, frame[index], remedy, decimal)
        if self.kind == "features" and (is_invalid := ~np.isfinite(values).all(axis=1)).any():
            raise table.make_error(is_invalid.argmax(), "a feature is missing, infinite or too large for float32.")
        return values


def _is_metadata(table: TableFormat, column: pd.Series) -> bool:
    """Return whether a column other than the id column holds row numbers or a second identifier."""
    name = table.names[column.name] if table.header else "column"
    if not name or name.startswith("unnamed0") or (ID_NAME.fullmatch(name) and not table.is_numeric[column.name]):
        return True
    is_key_name = INDEX_NAME.fullmatch(name) or (ID_NAME.fullmatch(name) and name.endswith("id"))
    return bool(is_key_name) and column.dtype.kind in "iu" and column.is_unique
