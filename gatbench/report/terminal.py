"""Timing rows as printed by the `--format` option."""

import textwrap

import pandas as pd

from gatbench.report import text_tables
from gatbench.report.environments import describe_environments
from gatbench.report.formatting import escape_markdown, render_table, strip_control_characters
from gatbench.report.notes import describe_group_notes
from gatbench.report.ranking import ResultGroup, deduplicate_rows, make_groups, rank_rows
from gatbench.report.summary import make_recommendations
from gatbench.rows import to_csv, to_json
from gatbench.runtime.validation import check_choice

LINE_WIDTH = 100
_MAX_OPERATORS = 5
_MAX_OPERATOR_NAME_LENGTH = 60  # CUDA kernel names can have hundreds of characters
_ESSENTIAL_COLUMN_PREFIXES = ("rank", "name", "time", "speed vs", "memory", "operator")


def render_rows(frame: pd.DataFrame, format: str = "table") -> str:
    """Render timing rows as text.

    Args:
        frame: Timing rows, as returned by `compare` or `read_rows`.
        format: "table" or "md" for ranked tables with recommendations; "json" or "csv" for the rows themselves.

    Returns:
        The text, without a final newline.

    Raises:
        InputError: `format` is unknown.
    """
    renderers = {"table": _render_text, "md": _render_markdown, "json": to_json, "csv": to_csv}
    return renderers[check_choice("format", format, renderers)](frame).rstrip("\n")


def wrap_text(text: str, indent: str = "") -> str:
    """Wrap `text` at `LINE_WIDTH`, with `indent` before the first line and two more spaces before the others."""
    return textwrap.fill(
        strip_control_characters(text),
        LINE_WIDTH,
        initial_indent=indent,
        subsequent_indent=f"{indent}  ",
        break_on_hyphens=False,
    )


def _render_text(frame: pd.DataFrame) -> str:
    ranked_rows = rank_rows(deduplicate_rows(frame))
    groups = make_groups(ranked_rows)
    paragraphs = (
        text_tables.describe_rank_marks(groups),
        describe_environments(ranked_rows),
        make_recommendations(groups),
    )
    blocks = [_render_group(group) for group in groups]
    blocks += ["\n".join(map(wrap_text, lines)) for lines in paragraphs if lines]
    return "\n\n".join(blocks) or "No rows."


def _render_group(group: ResultGroup) -> str:
    ranking_table, *detail_tables = _make_tables(group)
    lines = [wrap_text(text_tables.format_heading(group))]
    lines += [_render_table(ranking_table)] if len(ranking_table) else []
    lines += [wrap_text(note, "  ") for note in describe_group_notes(group)]
    return "\n".join(lines + [f"\n{_render_table(table)}" for table in detail_tables])


def _make_tables(group: ResultGroup) -> list[pd.DataFrame]:
    """Return the ranking table, followed by the memory and operator tables for a profiled or GPU workload."""
    operators = text_tables.make_operator_table(group, _MAX_OPERATORS)
    operators["operator"] = operators["operator"].astype(str).str.slice(stop=_MAX_OPERATOR_NAME_LENGTH)
    has_details = len(operators) or group.workload.device != "cpu"
    detail_tables = [text_tables.make_memory_table(group), operators] if has_details else []
    return [text_tables.make_ranking_table(group), *(table for table in detail_tables if len(table))]


def _render_table(table: pd.DataFrame) -> str:
    """Render `table`, and drop optional columns from the right until it fits `LINE_WIDTH`."""
    text = textwrap.indent(render_table(table, text_tables.LEFT_COLUMNS), "  ")
    optional_columns = [name for name in table.columns if not name.startswith(_ESSENTIAL_COLUMN_PREFIXES)]
    if max(map(len, text.splitlines())) > LINE_WIDTH and optional_columns:
        return _render_table(table.drop(columns=optional_columns[-1]))
    return text


def _render_markdown(frame: pd.DataFrame) -> str:
    ranked_rows = rank_rows(deduplicate_rows(frame))
    groups = make_groups(ranked_rows)
    blocks = [escape_markdown(sentence) for sentence in make_recommendations(groups)]
    for group in groups:
        blocks.append(f"### {escape_markdown(text_tables.format_heading(group))}")
        blocks += [render_table(table, text_tables.LEFT_COLUMNS, "pipe") for table in _make_tables(group) if len(table)]
        blocks.append("\n".join(f"- {escape_markdown(note)}" for note in describe_group_notes(group)))
    blocks += text_tables.describe_rank_marks(groups)
    blocks += [f"Measured on {escape_markdown(line)}." for line in describe_environments(ranked_rows)]
    return "\n\n".join(filter(None, blocks)) or "No rows."
