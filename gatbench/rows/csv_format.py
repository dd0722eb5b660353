"""Rows as CSV text. The parser also reads a file that a spreadsheet application has saved again."""

from __future__ import annotations

import contextlib
import io
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gatbench.rows.frames import is_whole_number, to_json_value

# A spreadsheet evaluates a cell that starts with =, +, - or @. A leading apostrophe is escaped too, for reversibility.
_FORMULA_PREFIX = re.compile(r"^(?=\s*[=+\-@]|['\t\r])")
_encode_json = json.JSONEncoder(check_circular=False).encode
_SEPARATORS = ",;\t"
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_NUMBER_PATTERNS = {
    # Three digits after a point or comma are rejected: in "5.000" they are probably a thousands group.
    "int": re.compile(r"[+-]?\d+([.,]0{1,2}|([.,]\d+)?[eE]\+?\d+)?"),
    "float": re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?"),
}
_PLAIN_NUMBER_CHARACTERS = {"int": b"0123456789", "float": b"0123456789.e-"}
_EXPECTED_VALUES = {
    "bool": "TRUE or FALSE",
    "int": "an integer without thousands separators",
    "float": "a number without thousands separators",
    "tuple": "a JSON array",
}


def to_csv(frame: pd.DataFrame, header: bool = True) -> str:
    """Convert any frame to CSV text in which no cell can be evaluated as a spreadsheet formula.

    Args:
        frame: The rows. Nested values are written as JSON.
        header: Whether the first line lists the column names.
    """
    return join_columns({name: format_column(column) for name, column in frame.items()}, header)


def to_csv_lines(frame: pd.DataFrame) -> list[str]:
    """Convert each row of `frame` to its text in `to_csv`, without the final newline."""
    return _join_cells([format_column(column) for _, column in frame.items()])


def format_column(column: pd.Series) -> list[str]:
    """Convert `column` to CSV cells. Each distinct value is formatted once, which the csv module cannot do."""
    if column.dtype == object:  # equal values can have different texts, as 1 and True do
        return list(map(_format_cell, column.tolist()))
    codes, values = pd.factorize(column)
    cells = np.full(len(values) + 1, "", dtype=object)  # the last is for a missing value, which has the code -1
    if column.dtype in (float, int):
        numbers = values.to_numpy()
        is_whole = is_whole_number(numbers)
        is_fraction = np.isfinite(numbers) & ~is_whole
        cells[:-1][is_whole] = list(map(repr, numbers[is_whole].astype(int).tolist()))
        cells[:-1][is_fraction] = list(map(repr, numbers[is_fraction].tolist()))
    else:
        cells[:-1] = list(map(_format_cell, values.tolist()))
    return cells[codes].tolist()


def join_columns(columns: Mapping[Any, Sequence[str]], header: bool = True) -> str:
    """Join `columns`, the results of `format_column` by name, to CSV text, with a first line of names if `header`."""
    lines = [",".join(map(_format_cell, columns))] if header else []
    return "\n".join([*lines, *_join_cells(columns.values()), ""])


def parse_csv(content: bytes, column_types: Mapping[str, str]) -> pd.DataFrame:
    """Parse CSV text with commas, semicolons or tabs as separators, and with decimal points or decimal commas.

    Args:
        content: The file's content in UTF-8. The first line that is not empty is the header.
        column_types: The type name of each known column. Other columns are read as text.

    Returns:
        The cells, with a missing value for an empty one. Empty rows and empty unnamed columns are omitted.

    Raises:
        ValueError: The header is invalid, a cell does not have its column's type, or a number is ambiguous.
    """
    header_match = re.search(rb'[^,;\t "\r\n][^\r\n]*', content)
    if "format_version" not in (header_line := header_match[0].decode() if header_match else ""):
        raise ValueError("its first line has no format_version column")
    separator = max(_SEPARATORS, key=header_line.count)
    cells = pd.read_csv(io.BytesIO(content), sep=separator, header=None, dtype=object, na_filter=False)
    is_filled = cells.astype(bool)
    cells = cells.loc[is_filled.any(axis=1), is_filled.any(axis=0)]
    names = [name.removeprefix("'") for name in cells.iloc[0]]
    if padded_names := [name for name in names if name != name.strip() and name.strip() in column_types]:
        raise ValueError(f"the column name {padded_names[0]!r} has surrounding spaces. Remove those around separators")
    if duplicate_names := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"it has more than one column named {duplicate_names[0]!r}")

    columns = {name: cells[index].tolist()[1:] for name, index in zip(names, cells.columns, strict=True)}
    _check_thousands_separators(["\n".join(columns[name]) for name in names if column_types.get(name) == "float"])
    parsed_columns = {name: _parse_column(name, columns[name], column_types.get(name, "str")) for name in names}
    return pd.DataFrame(parsed_columns, copy=False)


def _join_cells(columns: Iterable[Sequence[str]]) -> list[str]:
    return [line or '""' for line in map(",".join, zip(*columns, strict=True))]  # readers skip an empty line


def _format_cell(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        if not value:
            return "[]"
        text = _encode_json(value)
    elif isinstance(value, str):
        text = "'" + value if _FORMULA_PREFIX.match(value) else value
    else:
        text = "" if (number := to_json_value(value)) is None else str(number)
    needs_quotes = "," in text or '"' in text or "\n" in text or "\r" in text
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text


def _check_thousands_separators(float_columns: list[str]) -> None:
    """Raise ValueError for a cell such as "500,000" if other cells use the other mark as their decimal separator."""
    text = "\n".join(float_columns)
    for mark, other_mark in (".,", ",.") if "." in text and "," in text else ():
        if match := re.search(rf"^ *[1-9]\d{{0,2}}[{mark}]\d{{3}} *$", text, re.MULTILINE):
            raise ValueError(
                f"the number {match[0]!r} is ambiguous, as others contain {other_mark!r}. "
                "Use one decimal separator, and no thousands separator"
            )


def _parse_column(name: str, cells: list[str], type_name: str) -> pd.Series:
    """Parse each distinct cell of a column once. An error names the row, counted from 1 after the header."""
    if (characters := _PLAIN_NUMBER_CHARACTERS.get(type_name)) and not "".join(cells).encode().translate(
        None, characters
    ):
        with contextlib.suppress(ValueError):  # the loop below names the invalid cell
            return pd.Series([float(cell) if cell else math.nan for cell in cells], dtype=float)
    values = {}
    for cell in dict.fromkeys(cells):
        try:
            values[cell] = _parse_cell(cell, type_name)
        except (ValueError, KeyError):
            raise ValueError(
                f"column {name!r} must be {_EXPECTED_VALUES[type_name]}, got {cell!r} in row {cells.index(cell) + 1}"
            ) from None
    return pd.Series(np.fromiter(map(values.__getitem__, cells), object, len(cells)), dtype=object)


def _parse_cell(cell: str, type_name: str) -> Any:
    if type_name == "str":
        return cell.removeprefix("'") if cell else None
    if not (cell := cell.strip()):
        return None
    if type_name == "bool":
        return _BOOLEANS[cell.lower()]
    if type_name == "tuple":
        return json.loads(cell)
    if not _NUMBER_PATTERNS[type_name].fullmatch(cell):
        raise ValueError(cell)
    return float(cell.replace(",", "."))
