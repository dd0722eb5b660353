"""Parses a text table with pandas. Row i of the frame is data row i of its TableFormat, so errors can name the line."""

import io
import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from typing import TextIO

import numpy as np
import pandas as pd

from gatbench.datasets.labels import MISSING_VALUES
from gatbench.datasets.readers.files import DECOMPRESSORS, open_text
from gatbench.datasets.readers.table_format import COMMENT, NUMBER, SPREADSHEET_ERROR, Row, TableFormat, split_line
from gatbench.datasets.size_checks import check_load_size
from gatbench.errors import InputError

SIZE_CHECK_INTERVAL = 2**26  # characters
MAX_EXACT_FLOAT = 2**53


class _CommentFilter(io.TextIOBase):
    """A stream without comment lines. pandas' `comment` parameter would also truncate an id such as C#."""

    def __init__(self, file: TextIO, table: TableFormat, has_text_ids: bool) -> None:
        self.file, self.table, self.has_text_ids = file, table, has_text_ids
        self.has_quotes, self.character_count = False, 0

    def read(self, size: int | None = -1) -> str:
        text = self.file.read(size or -1) + self.file.readline()
        self.has_quotes |= '"' in text
        if (self.character_count + len(text)) // SIZE_CHECK_INTERVAL > self.character_count // SIZE_CHECK_INTERVAL:
            _check_size(self.table, self.character_count)  # the size of a compressed file is only an estimate
        self.character_count += len(text)
        return COMMENT.sub(self.remove_comment, text) if "#" in text or "%" in text else text

    def remove_comment(self, match: re.Match[str]) -> str:
        """Return an empty string, or raise InputError if the comment could be a row whose id starts with # or %."""
        comment, table = match[0], self.table
        is_row_shaped = (
            re.match(r"\s*[#%]\w", comment) and len(split_line(comment, table.separator)) == table.column_count
        )
        if self.has_text_ids and is_row_shaped:
            with open_text(table.path) as file:
                number = next(number for number, line in enumerate(file, 1) if line.rstrip("\n") == comment)
            remedy = f"Put a space after the {comment.strip()[0]}, or quote the id."
            raise table.make_error(Row(number, []), f"{comment!r} could be a comment or a row. {remedy}")
        return ""


def read_table(table: TableFormat, text_columns: Sequence[int] = (), decimal: str = ".") -> pd.DataFrame:
    """Parse the data rows of a table.

    Args:
        table: The table's format.
        text_columns: Indices of the columns to keep as strings.
        decimal: The decimal mark.
    Returns:
        A frame whose columns are numbered from 0. Empty cells are NaN, and empty rows are omitted.
    Raises:
        InputError: A row has too many cells or an unclosed quote, or a comment could be a row.
        InsufficientMemoryError: The table would not fit in memory.
    """
    _check_size(table, table.path.stat().st_size * (3 if table.path.suffix.lower() in DECOMPRESSORS else 1))
    with open_text(table.path) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # text among numbers: the caller reports its line
        for _ in range(table.sample[0].line - 1):
            file.readline()
        stream = _CommentFilter(file, table, has_text_ids=0 in text_columns)
        if table.header is None:
            for comment in table.comments:
                COMMENT.sub(stream.remove_comment, comment.cells[0])
        try:
            frame = pd.read_csv(
                stream,
                sep=r"\s+" if table.separator == " " else table.separator,
                names=range(table.padded_column_count),
                index_col=False,
                dtype=dict.fromkeys(text_columns, object),
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=True,
                comment="{" if table.has_attributes else None,
                decimal=decimal,
            )
        except pd.errors.ParserError as error:
            raise _make_parse_error(table, stream.has_quotes) from error
    text_frame = frame.select_dtypes(exclude=["number", "bool"])
    if stream.has_quotes and any("\n" in "".join(map(str, text_frame[column].unique())) for column in text_frame):
        raise _make_parse_error(table, has_quotes=True)
    if frame.iloc[:, table.column_count :].notna().any(axis=None):
        raise _make_parse_error(table, has_quotes=False)
    frame = frame.iloc[:, : table.column_count]
    return frame.dropna(how="all").reset_index(drop=True) if frame[0].hasnans else frame


def parse_numbers(table: TableFormat, column: pd.Series, remedy: str, decimal: str = ".") -> np.ndarray:
    """Convert a column to numbers.

    Args:
        table: The table's format.
        column: A column of `read_table`'s frame.
        remedy: The last sentence of the error message.
        decimal: The decimal mark.
    Returns:
        [rows], with NaN for missing values.
    Raises:
        InputError: A cell is neither a number nor a missing value.
    """
    if column.dtype.kind in "biuf":
        return column.to_numpy()
    text = column.astype(object).fillna("nan").astype(str).str.strip().str.lower().replace({"true": "1", "false": "0"})
    # Swap the marks, so that a thousands separator is invalid under either convention.
    values = pd.to_numeric(text.str.translate(str.maketrans(f".{decimal}", f"{decimal}.")), errors="coerce")
    if (is_invalid := (values.isna() & ~text.isin([*MISSING_VALUES, "none"])).to_numpy()).any():
        raise table.make_error(is_invalid.argmax(), f"{column.iloc[is_invalid.argmax()]!r} is not a number. {remedy}")
    return values.to_numpy()


def parse_integer_ids(table: TableFormat, column: pd.Series, remedy: str) -> np.ndarray | None:
    """Convert a column to integer node ids.

    Args:
        table: The table's format.
        column: A column of `read_table`'s frame.
        remedy: The last sentence of the error message.
    Returns:
        int64 [rows], or None if the ids are too large to convert exactly.
    Raises:
        InputError: An id is missing or is not an integer.
    """
    ids = parse_numbers(table, column, remedy)
    if ids.dtype.kind == "f":
        if (is_invalid := ~np.isfinite(ids) | (ids != np.floor(ids))).any():
            cell = column.iloc[is_invalid.argmax()]
            message = "a node id is missing." if pd.isna(cell) else f"{cell} is not an integer."
            raise table.make_error(is_invalid.argmax(), f"{message} {remedy}")
        if np.abs(ids).max() >= MAX_EXACT_FLOAT:
            return None
    return ids.astype(np.int64, copy=False) if ids.dtype.kind in "if" else None


def parse_text_ids(table: TableFormat, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Factorize a column of strings into node ids, stripped and in Unicode form NFC.

    Args:
        table: The table's format.
        column: A text column of `read_table`'s frame.
    Returns:
        A code for each row, and the id for each code. Two spellings of one id have different codes.
    Raises:
        InputError: An id is missing.
    """
    codes, cells = pd.factorize(column)
    ids = np.array([unicodedata.normalize("NFC", cell.strip().replace("\xa0", " ")) for cell in cells] + [""], object)
    is_empty = np.array([not name or (name[0] == "#" and bool(re.fullmatch(SPREADSHEET_ERROR, name))) for name in ids])
    if (is_missing := is_empty[codes]).any():
        raise table.make_error(is_missing.argmax(), "a node id is missing.")
    return codes, ids[:-1]


def is_text_column(table: TableFormat, column: int) -> bool:
    """Return whether the column with index `column` must be read as text. As numbers, ids 007 and 7 would merge."""
    cells = table.get_sample_cells(column)
    return not table.is_numeric[column] or any(re.match(r"0\d|true|false", cell, re.IGNORECASE) for cell in cells)


def detect_decimal_mark(table: TableFormat, columns: Iterable[int]) -> str:
    """Return "," if a sampled number in `columns` has a comma that cannot be a thousands separator, or else "."."""
    samples = map(table.get_sample_cells, columns)
    cells = (cell for sample in samples for cell in sample if "," in cell and NUMBER.fullmatch(cell))
    return "," if any(not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in cells) else "."


def _check_size(table: TableFormat, character_count: int) -> None:
    """Estimate the row count from `character_count`, and check that the parsed table fits in memory."""
    row_length = sum(len(cell) + 1 for row in table.sample for cell in row.cells) / len(table.sample)
    row_count = int(character_count / max(row_length, 16))  # a sorted file starts with its shortest ids
    check_load_size(str(table.path), edge_count=row_count, value_count=4 * row_count * max(table.column_count - 2, 0))


def _make_parse_error(table: TableFormat, has_quotes: bool) -> InputError:
    """Return an error for the first line with an unclosed quote or too many cells."""
    if has_quotes:
        with open_text(table.path) as file:
            for number, line in enumerate(file, 1):
                if number >= table.sample[0].line and line.count('"') % 2 and not COMMENT.match(line):
                    return table.make_error(Row(number, []), "a quotation mark is opened and not closed.")
    for row in table.iterate_rows():
        if len(row.cells) > table.column_count:
            message = f"{len(row.cells)} cells, where other rows have {table.column_count}."
            return table.make_error(row, f"{message} Correct the row, or quote a cell that contains the separator.")
    return InputError(f"{table.path} has rows with different numbers of trailing separators. Remove them.")
