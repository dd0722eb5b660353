"""Row files in JSON Lines, JSON array or CSV format. The row dataclass is a parameter, so both schemas share them."""

from __future__ import annotations

import codecs
import csv
import json
import os
import re
from pathlib import Path
from typing import Any

import pandas as pd

from gatbench.errors import InputError
from gatbench.rows.csv_format import parse_csv, to_csv, to_csv_lines
from gatbench.rows.frames import build_frame, concatenate_frames, get_column_defaults, get_column_types, to_records
from gatbench.rows.json_format import parse_json
from gatbench.runtime.files import lock_file, write_atomically

FORMAT_VERSION = 1  # Adding a column with a default needs no new version; changing a column's meaning does.
_HEAD_BYTES = 4096


def to_json(frame: pd.DataFrame) -> str:
    """Convert any frame to a JSON array with one row on each line."""
    return "[" + ",\n ".join(_to_json_lines(frame)) + "]\n"


def write_rows(path: str | Path, frame: pd.DataFrame) -> None:
    """Replace the file `path` atomically with `frame`: as CSV for .csv, a JSON array for .json, else JSON Lines."""
    writer = {".csv": to_csv, ".json": to_json}.get(Path(path).suffix.lower())
    write_atomically(path, writer(frame) if writer else "".join(f"{line}\n" for line in _to_json_lines(frame)))


def read_frame(path: str | Path, *row_types: type) -> pd.DataFrame:
    """Read a row file written by this release or an earlier one. The format is determined from the content.

    Args:
        path: The file.
        row_types: The row dataclasses that the file may hold. The first whose required columns it has is used.

    Returns:
        The rows, as from `build_frame`. Columns added since the file was written take their defaults.

    Raises:
        InputError: The file does not exist, is damaged, holds other data or has a newer format version.
    """
    if not Path(path).is_file():
        raise InputError(f"The row file {path} does not exist. `gatbench compare --out FILE` creates one.")
    try:
        return _parse_rows(Path(path).read_bytes(), row_types)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} does not hold gatbench rows in UTF-8: {error}. Save it as UTF-8.") from error
    except ValueError as error:
        raise InputError(f"{path} is damaged, or does not hold gatbench rows: {str(error).strip()}.") from error


def append_to_file(path: str | Path, row: Any) -> None:
    """Append a row to a file, which is created if necessary. Several processes may share the file.

    The cost does not depend on the file's size. The exception is a file in another layout than `write_rows` gives,
    such as CSV with semicolons, which is rewritten once.

    Args:
        path: The file.
        row: An instance of a row dataclass.

    Raises:
        InputError: The file holds anything but rows of that dataclass. It is left unchanged.
    """
    path, frame = Path(path), build_frame(type(row), [row])
    with lock_file(path):
        if not path.exists():
            write_rows(path, frame)
        elif edit := _plan_append(path, type(row), frame):
            _replace_tail(path, *edit)
        else:
            write_rows(path, concatenate_frames(type(row), [read_frame(path, type(row)), frame]))


def merge_into_file(path: str | Path, row_type: type, frame: pd.DataFrame) -> int:
    """Write `frame` to the end of a CSV file, and keep every stored row that `frame` does not contain.

    Args:
        path: The file, which is created if necessary.
        row_type: The row dataclass.
        frame: The rows to write, from `build_frame`.

    Returns:
        The number of stored rows that `frame` does not contain.

    Raises:
        InputError: The file holds anything but rows of `row_type`. It is left unchanged.
    """
    with lock_file(path):
        content = to_csv(frame).encode()
        if not Path(path).exists():
            write_atomically(path, content)
            return 0
        if Path(path).read_bytes() == content:
            return 0
        stored = read_frame(path, row_type)
        combined = concatenate_frames(row_type, [stored, frame])
        lines = to_csv_lines(combined)
        new_lines = set(lines[len(stored) :])
        kept_lines = [line for line in lines[: len(stored)] if line not in new_lines]
        write_atomically(path, to_csv(combined.iloc[:0]) + "\n".join([*kept_lines, *lines[len(stored) :], ""]))
    return len(kept_lines)


def is_row_file(path: str | Path) -> bool:
    """Return whether `path` exists and starts like a row file of any format, even a damaged one."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        head = file.read(_HEAD_BYTES).replace(b"\0", b"")  # UTF-16 text has a zero byte in each ASCII character
    return re.search(rb'\bformat_version[",;\t\r\n]', head) is not None


def _to_json_lines(frame: pd.DataFrame) -> list[str]:
    return [json.dumps(record, allow_nan=False) for record in to_records(frame)]


def _get_required_columns(row_type: type) -> list[str]:
    """List the fields without a default, and those whose default must not be assumed for a stored row."""
    defaults = get_column_defaults(row_type)
    return [name for name in get_column_types(row_type) if name not in defaults or name in ("format_version", "status")]


def _parse_rows(content: bytes, row_types: tuple[type, ...]) -> pd.DataFrame:
    """Parse and validate a file's content. Raises ValueError with the cause."""
    content = content.removeprefix(codecs.BOM_UTF8)
    if re.match(rb"\s*(\[|\{|$)", content):
        table = parse_json(content)
    else:
        column_types = {name: kind for row_type in row_types for name, kind in get_column_types(row_type).items()}
        table = parse_csv(content, column_types)

    matching_types = (row_type for row_type in row_types if set(_get_required_columns(row_type)) <= set(table.columns))
    row_type = next(matching_types, row_types[0])
    is_missing = table.reindex(columns=_get_required_columns(row_type)).isna()
    for name in is_missing.columns[is_missing.any()]:
        raise ValueError(f"row {is_missing[name].argmax() + 1} has no {name!r}, which a {row_type.__name__} requires")
    frame = build_frame(row_type, table)
    for version in set(frame["format_version"]) - set(range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"it has row format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade gatbench"
        )
    return frame


def _plan_append(path: Path, row_type: type, frame: pd.DataFrame) -> tuple[bytes, bytes] | None:
    """Return the file's old and new final bytes, from its first line and its end; None if it must be rewritten."""
    with path.open("rb") as file:
        first_line = file.readline()
        file.seek(max(0, path.stat().st_size - 3))
        last_bytes = file.read()
    suffix = path.suffix.lower()
    if suffix == ".csv":
        # The columns that this release does not know follow its own, and stay empty in the new row.
        stored_names = next(csv.reader([first_line[:_HEAD_BYTES].decode(errors="replace").partition("\r")[0]]), [])
        frame = frame.reindex(columns=list(dict.fromkeys([*frame.columns, *stored_names])))
        has_same_header = first_line == to_csv(frame.iloc[:0]).encode()
        return (b"", to_csv(frame, header=False).encode()) if has_same_header and last_bytes.endswith(b"\n") else None

    line = _to_json_lines(frame)[0].encode()
    if suffix == ".json" and first_line.startswith(b"[{") and last_bytes == b"}]\n":
        first_line, edit = first_line.rstrip(b",]\n") + b"]", (b"]\n", b",\n " + line + b"]\n")
    elif suffix != ".json" and first_line.startswith(b"{") and last_bytes.endswith(b"}\n"):
        edit = (b"", line + b"\n")
    else:
        return None
    try:
        _parse_rows(first_line, (row_type,))
    except ValueError:
        return None  # reading the whole file reports the cause
    return edit


def _replace_tail(path: Path, old_tail: bytes, new_tail: bytes) -> None:
    """Overwrite the file's final bytes with one write call, and restore them if it fails, as on a full disk."""
    offset = path.stat().st_size - len(old_tail)
    with path.open("r+b", buffering=0) as file:
        try:
            file.seek(offset)
            if file.write(new_tail) != len(new_tail):
                raise OSError(f"Cannot append a row to {path}: the disk is full, or the file is at its size limit.")
            os.fsync(file.fileno())
        except BaseException:
            file.truncate(offset + len(old_tail))
            file.seek(offset)
            file.write(old_tail)
            raise
