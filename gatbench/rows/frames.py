"""Conversions between row dataclasses, data frames and records (dicts of JSON values), for any row schema."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields
from typing import Any

import numpy as np
import pandas as pd

_MAX_EXACT_INTEGER = 2**53


def get_column_types(row_type: type) -> dict[str, str]:
    """Return the type of each field of the dataclass `row_type`: "str", "bool", "int", "float" or "tuple"."""
    return {field.name: str(field.type).split()[0].split("[")[0] for field in fields(row_type)}


def get_column_defaults(row_type: type) -> dict[str, Any]:
    """Return the default value of each field of the dataclass `row_type` that has one."""
    return {field.name: field.default for field in fields(row_type) if field.default is not MISSING}


def build_frame(row_type: type, rows: Iterable[Any] | pd.DataFrame) -> pd.DataFrame:
    """Build a frame with one typed column for each field of `row_type`, followed by any other columns of `rows`.

    Args:
        row_type: The row dataclass.
        rows: Instances of `row_type`, mappings or a frame. A missing value takes the field's default.

    Returns:
        The frame. A missing number is NaN, so an integer column with a missing value has dtype float.

    Raises:
        ValueError: A value cannot be converted to the type of its column.
    """
    if not isinstance(rows, pd.DataFrame):
        rows = pd.DataFrame([row if isinstance(row, Mapping) else vars(row) for row in rows], dtype=object)
    column_types, defaults = get_column_types(row_type), get_column_defaults(row_type)
    rows = rows.reset_index(drop=True)
    missing_column = pd.Series(np.nan, rows.index)
    columns = {}
    for name, type_name in column_types.items():
        try:
            columns[name] = _convert_column(rows.get(name, missing_column), type_name, defaults.get(name))
        except (ValueError, TypeError) as error:
            raise ValueError(f"column {name!r} must have type {type_name}: {error}") from error
    return pd.DataFrame(columns | {name: rows[name] for name in rows if name not in columns}, copy=False)


def concatenate_frames(row_type: type, frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate any number of `frames` that have the columns of the dataclass `row_type`, with a new index."""
    filled_frames = [frame for frame in frames if len(frame)]
    if len(filled_frames) == 1:
        return filled_frames[0].reset_index(drop=True)
    return build_frame(row_type, pd.concat(filled_frames) if filled_frames else [])


def to_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Convert `frame` to one dict for each row, with values that strict JSON can represent.

    NaN and infinity become None. Whole numbers become int, as pandas stores an incomplete integer column as float.
    """
    columns = [[to_json_value(value) for value in frame[name].tolist()] for name in frame.columns]
    names = list(frame.columns)
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def is_whole_number(numbers: np.ndarray) -> np.ndarray:
    """Return whether `to_json_value` converts each of the floats `numbers` to int."""
    return (np.trunc(numbers) == numbers) & (np.abs(numbers) < _MAX_EXACT_INTEGER)


def to_json_value(value: Any) -> Any:
    """Convert a float `value` as in `to_records`, and return any other unchanged."""
    if not isinstance(value, float):
        return value
    if not math.isfinite(value):
        return None
    return int(value) if value.is_integer() and abs(value) < _MAX_EXACT_INTEGER else value


def _convert_column(column: pd.Series, type_name: str, default: Any) -> pd.Series:
    """Convert `column` to the dtype for `type_name`, with `default` in place of missing values."""
    if type_name == "tuple":
        values = [() if value is None or value != value else tuple(map(tuple, value)) for value in column.tolist()]
        return pd.Series(np.fromiter(values, object, len(values)), dtype=object)
    if column.dtype == bool and type_name == "bool":
        return column
    if type_name == "str":
        column = column.astype(str)
        return column if default is None else column.fillna(default)
    if default is not None and column.hasnans:
        column = column.astype(object).where(column.notna(), default)
    if type_name == "bool":
        if invalid_values := [value for value in column.unique() if value not in (True, False)]:
            raise ValueError(f"got {invalid_values[0]!r}")
        return column.astype(bool)
    numbers = column.astype(float)
    if type_name == "float":
        return numbers
    return numbers.astype("int64") if np.isfinite(numbers).all() else np.trunc(numbers)
