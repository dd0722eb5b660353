"""Formatting of numbers, user-supplied text and text tables."""

import math
import re
from collections.abc import Iterable, Sequence

import pandas as pd
from tabulate import tabulate


class BoldText(str):
    """A table cell that is rendered in bold in Markdown."""


def format_duration(seconds: float) -> str:
    """Format `seconds` with three significant digits, such as "5.74 ms". NaN gives an empty string."""
    return _format_with_unit(seconds, {"µs": 1e-6, "ms": 1e-3, "s": 1})


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` with three significant digits, such as "1.50 GiB". NaN gives an empty string."""
    return _format_with_unit(byte_count, {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30})


def format_rate(count_per_second: float) -> str:
    """Format `count_per_second` with three significant digits, such as "1.23 M". NaN gives an empty string."""
    return _format_with_unit(count_per_second, {"": 1, "k": 1e3, "M": 1e6, "G": 1e9})


def format_factor(ratio: float) -> str:
    """Format `ratio` with three significant digits, or two if it rounds to less than 1: "4.12", "0.61", "0.034"."""
    return _format_significant_digits(ratio, 3 if ratio >= 0.995 else 2)


def format_number(value: float) -> str:
    """Format the parameter `value` in full, with thousands separators: "4,096", "0.5"."""
    return f"{value:,.10g}"


def format_count(count: float, noun: str) -> str:
    """Format `count` with the singular or regular plural of `noun`: "1 case", "2 cases"."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def format_status(status: str) -> str:
    """Format a row's `status` for display, with spaces in place of underscores."""
    return status.replace("_", " ")


def join_names(names: Iterable[str], conjunction: str = "and") -> str:
    """Join one or more `names` with commas, and with `conjunction` before the last: "a, b and c"."""
    *leading_names, last_name = names
    return f"{', '.join(leading_names)} {conjunction} {last_name}" if leading_names else last_name


def strip_control_characters(text: str) -> str:
    """Replace the control characters in `text`, such as newlines and terminal escapes, with spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def escape_markdown(text: str) -> str:
    """Escape `text` so that Markdown renders it literally, without tags, links, emphasis, formulas or cell borders."""
    escaped = strip_control_characters(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escaped)
    return f"**{escaped}**" if isinstance(text, BoldText) else escaped


def render_table(table: pd.DataFrame, left_columns: Sequence[str], table_format: str = "plain") -> str:
    """Render a table of strings, with every cell escaped.

    Args:
        table: The cells.
        left_columns: The columns to align left. The others are aligned right.
        table_format: "plain" for a terminal, or "pipe" for Markdown.

    Returns:
        The table, without a final newline.
    """
    escape = escape_markdown if table_format == "pipe" else strip_control_characters
    header = [escape(name) for name in table.columns]
    cells = [[escape(cell) for cell in row] for row in table.itertuples(index=False)]
    alignments = ["left" if name in left_columns else "right" for name in table.columns]
    if table_format == "pipe":
        return tabulate(cells, header, table_format, colalign=alignments, disable_numparse=True)
    # The header is passed as a data row, because tabulate pads each header cell by two characters.
    return tabulate([header, *cells], (), table_format, colalign=alignments, disable_numparse=True)


def _format_significant_digits(value: float, digits: int = 3) -> str:
    """Round the fractional part to `digits` significant digits in total, and use no exponent."""
    exponent = int(f"{value:.{digits - 1}e}".split("e")[1])
    return f"{value:,.{max(digits - 1 - exponent, 0)}f}"


def _format_with_unit(value: float, units: dict[str, float]) -> str:
    """Format `value` in the largest of `units` that it reaches after rounding, or else in the first."""
    if not math.isfinite(value):
        return ""
    reached_units = [unit for unit, scale in units.items() if abs(value) >= 0.9995 * scale]
    unit = reached_units[-1] if reached_units else next(iter(units))
    return f"{_format_significant_digits(value / units[unit]) if value else 0} {unit}".strip()
