"""Detects the separator, title lines and header of a text table from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, SupportsInt

from gatbench.datasets.labels import MISSING_VALUES
from gatbench.datasets.readers.files import open_text
from gatbench.errors import InputError

SEPARATORS = {"tab": "\t", "semicolon": ";", "comma": ",", "bar": "|", "space": " "}  # in order of precedence
NO_SEPARATOR = "\x1f"  # for a table with one column
SAMPLE_ROW_COUNT = 200
MAX_PREAMBLE_ROWS = 10  # titles and the header
SPREADSHEET_ERROR = r"#(?:N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!)"  # starts an invalid row, not a comment
COMMENT = re.compile(rf"^[ \t]*(?!{SPREADSHEET_ERROR})[#%].*", re.MULTILINE)
NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf)|true|false", re.IGNORECASE)

type HeaderPredicate = Callable[[list[str]], bool]


class Row(NamedTuple):
    """A line number, from 1, and the line's stripped cells without trailing empty ones."""

    line: int
    cells: list[str]


@dataclass(frozen=True)
class TableFormat:
    """The structure of a text table. Column indices start at 0."""

    path: Path
    separator: str
    has_attributes: bool  # rows end in NetworkX's {...}, which is not a column
    column_count: int
    padded_column_count: int  # includes trailing empty cells
    is_numeric: tuple[bool, ...]  # for each column, whether at least half of the sampled values are numbers
    comments: list[Row]  # above the first data row; the only cell is the whole line
    titles: list[Row]
    header: Row | None
    sample: list[Row]  # the first data rows

    @property
    def names(self) -> list[str]:
        """The normalised name of each column, or an empty list without a header."""
        cells = self.header.cells + [""] * self.column_count if self.header else []
        return [normalize_name(cell) for cell in cells[: self.column_count]]

    @property
    def starts_with_column_numbers(self) -> bool:
        """Whether line 1 is read as data but equals `0,1,...`, the header that pandas writes for unnamed columns."""
        return self.sample[0] == (1, [str(index) for index in range(self.column_count)]) and not self.has_attributes

    def iterate_rows(self) -> Iterator[Row]:
        """Yield every data row. This is slow, and is used only to find line numbers for error messages."""
        for number, line in _iterate_lines(self.path):
            if number >= self.sample[0].line:
                yield Row(number, _trim_cells(split_line(line, self.separator, self.has_attributes)))

    def make_error(self, row: Row | SupportsInt, message: str) -> InputError:
        """Return an InputError with the path, the line of `row` (a Row or a data row's index) and `message`."""
        row = row if isinstance(row, Row) else next(islice(self.iterate_rows(), int(row), None))
        return InputError(f"{self.path}, line {row.line}: {message}")

    def get_sample_cells(self, column: int) -> list[str]:
        """Return the sampled cells of the column with index `column`."""
        return [row.cells[column] for row in self.sample if column < len(row.cells)]

    def find_columns(self, selection: str) -> list[int] | None:
        """Return the indices for `selection`, comma-separated names or numbers from 1, or None if one is unknown."""
        indices = {name: index for index, name in enumerate(self.names)}
        indices |= {str(index + 1): index for index in range(self.column_count)}
        keys = [normalize_name(key) for key in selection.split(",")]
        return [indices[key] for key in keys] if all(key in indices for key in keys) else None

    def check_titles(self, node_ids: Collection[str]) -> None:
        """Raise InputError if a skipped title line starts with one of `node_ids`, and so could be a data row."""
        for row in self.titles:
            if row.cells[0] in node_ids:
                message = f"this could be a title or an invalid row, as {row.cells[0]!r} is a node."
                raise self.make_error(row, f"{message} Correct the row, or start it with # if it is a comment.")


def normalize_name(cell: str) -> str:
    """Return the column name `cell` in lower case, without spaces and punctuation unless it has nothing else."""
    return re.sub(r"[\W_]", "", cell.casefold()) or cell.strip()


def split_line(line: str, separator: str, has_attributes: bool = False) -> list[str]:
    """Return the stripped cells of `line`. With `has_attributes`, ignore everything from the first `{`."""
    if has_attributes:
        line = line.partition("{")[0]
    if separator == " ":
        line = line.replace("\t", " ").strip()
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def detect_format(
    path: Path, is_header: HeaderPredicate, header: bool | None = None, separator: str | None = None
) -> TableFormat:
    """Detect the format of a text table.

    Args:
        path: The file.
        is_header: Recognises a header by its normalised names. A row of text above columns of numbers is also a header.
        header: Whether the table has a header. None detects it.
        separator: The separator character. None detects it.
    Returns:
        The format, with the first data rows.
    Raises:
        InputError: The file is binary or has no data rows, or its separator or header is ambiguous.
    """
    with open_text(path) as file:
        if "\0" in file.read(4096):
            raise InputError(f"{path} is not text, and its suffix is not that of a supported format (docs/data.md).")
    lines = list(islice(_iterate_lines(path), SAMPLE_ROW_COUNT))
    if not lines:
        raise InputError(f"{path} is empty, or has only comments. Quote an id that starts with # or %.")
    body_start = min(len(lines) // 2, MAX_PREAMBLE_ROWS)
    has_attributes = re.fullmatch(r"[^{]+[\s,;|]\{.*\}\s*", lines[-1][1]) is not None
    texts = [line.partition("{")[0].rstrip(" \t,;|") if has_attributes else line for _, line in lines]
    separator = separator or _detect_separator(path, texts, body_start)
    padded_rows = [split_line(text, separator) for text in texts]
    rows = [Row(number, _trim_cells(cells)) for (number, _), cells in zip(lines, padded_rows, strict=True)]
    lengths = [len(cells) for cells in padded_rows]
    modal_length = Counter(reversed(lengths[body_start if len(rows) > 2 * MAX_PREAMBLE_ROWS else 0 :])).most_common(1)
    is_regular = [length == modal_length[0][0] for length in lengths]
    column_count = max(len(row.cells) for row, regular in zip(rows, is_regular, strict=True) if regular)
    is_numeric = tuple(_is_numeric([row.cells[i : i + 1] for row in rows[body_start:]]) for i in range(column_count))

    start = 0
    while start < len(rows) - 1 and _is_title(rows[start].cells, is_regular[start], column_count):
        start += 1
    header_index = None if header is False else _find_header(path, rows, is_numeric, is_header)
    if header_index is None and header:
        header_index = start
    if header_index is None:
        titles, header_row = rows[:start], None
    else:
        titles, header_row, start = rows[:header_index], rows[header_index], header_index + 1
        if start == len(rows):
            raise InputError(f"{path} has a header and no rows.")
        if _is_unnamed_index(rows[header_index:], column_count) and not header:
            header_row = Row(header_row.line, ["", *header_row.cells])
    comments = _read_comments(path, rows[start].line)
    if header is None and header_row is None and comments:  # numpy.savetxt writes its header as a comment
        cells = split_line(comments[-1].cells[0].lstrip("#% \t"), separator)
        is_names = len(cells) == column_count and all(re.fullmatch(r"[\w .]+", cell) for cell in cells)
        if is_names and is_header([normalize_name(cell) for cell in cells]):
            header_row = Row(comments.pop().line, cells)
    padded_count = max(column_count + has_attributes, *lengths[start:])
    return TableFormat(
        path,
        separator,
        has_attributes,
        column_count,
        padded_count,
        is_numeric,
        comments,
        titles,
        header_row,
        rows[start:],
    )


def _iterate_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line that is not a comment and has more than separators and quotes."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip(' \t\n,;|"') and not COMMENT.match(line):
                yield number, line.rstrip("\n")


def _read_comments(path: Path, end_line: int) -> list[Row]:
    """Return the comments above line number `end_line`."""
    with open_text(path) as file:
        lines = enumerate(islice(file, end_line - 1), 1)
        return [Row(number, [line.rstrip("\n")]) for number, line in lines if COMMENT.match(line)]


def _trim_cells(cells: list[str]) -> list[str]:
    """Remove trailing empty cells."""
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def _is_numeric(rows: list[list[str]]) -> bool:
    """Return whether at least half of the rows, not counting missing values, hold only numbers."""
    rows = [cells for cells in rows if any(cell.casefold() not in MISSING_VALUES for cell in cells)]
    return 2 * sum(all(map(NUMBER.fullmatch, cells)) for cells in rows) >= len(rows) > 0


def _detect_separator(path: Path, lines: list[str], body_start: int) -> str:
    """Return the separator that splits most lines, preferring one that makes the first two cells numbers."""
    lines = [re.sub(r'"[^"]*"', "quoted", line) for line in lines]
    ranks = {}
    for separator in SEPARATORS.values():
        pairs = [split_line(line, separator)[:2] for line in lines]
        complete_pairs = [pair for pair in pairs[body_start:] if len(pair) == 2 and pair[0]]
        if 2 * len(complete_pairs) >= len(pairs) - body_start:
            # A header that only one separator splits breaks a tie. Spaces also split titles, so they are not counted.
            split_count = sum(len(pair) == 2 for pair in pairs) if separator != " " else 0
            ranks[separator] = (len(complete_pairs) * _is_numeric(complete_pairs), separator == "\t", split_count)
    best = [separator for separator, rank in ranks.items() if rank == max(ranks.values())]
    if best == [",", "|"] and not ranks[","][0]:
        raise InputError(f"{path} could be separated by commas or by bars. Quote its ids, or pass --separator.")
    return best[0] if best else NO_SEPARATOR


def _is_title(cells: list[str], has_modal_length: bool, column_count: int) -> bool:
    """Return whether a leading row is text with a different cell count from the table's."""
    return (not has_modal_length or len(cells) == 1 < column_count) and not _is_numeric([cells[:2]])


def _is_unnamed_index(rows: list[Row], column_count: int) -> bool:
    """Return whether the first row is one cell short above a column of row numbers, as R's write.table writes it."""
    first_cells = [row.cells[0] for row in rows[1:]]
    is_counting = any(first_cells == [str(first + i) for i in range(len(first_cells))] for first in (0, 1))
    return len(rows[0].cells) == column_count - 1 and len(rows) > 1 and is_counting


def _find_header(path: Path, rows: list[Row], is_numeric: tuple[bool, ...], is_header: HeaderPredicate) -> int | None:
    """Return the index of the first row of known names, or else of the last row of text above numeric columns."""
    candidates = []
    for index, (_, cells) in enumerate(rows[:MAX_PREAMBLE_ROWS]):
        if _is_unnamed_index(rows[index:], len(is_numeric)) and is_header(["", *map(normalize_name, cells)]):
            return index
        if len(cells) != len(is_numeric):
            continue
        if is_header([normalize_name(cell) for cell in cells]):
            return index
        numeric_cells = (cell for cell, numeric in zip(cells, is_numeric, strict=True) if numeric)
        is_number = [bool(NUMBER.fullmatch(cell)) for cell in numeric_cells if cell.casefold() not in MISSING_VALUES]
        if is_number and all(is_number):
            break
        if is_number and not any(is_number):
            candidates.append(index)
    if len(candidates) > 1 and not all(is_numeric):
        first, last = (rows[index].line for index in (candidates[0], candidates[-1]))
        raise InputError(
            f"{path}, line {last}: this could be the header below a title, or an invalid row below the header on line "
            f"{first}. Correct the row, or start the title with #."
        )
    return candidates[-1] if candidates else None
