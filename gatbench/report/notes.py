"""Selects the notes that change a conclusion: failures, differing library versions and remarks on a row."""

import re
from collections.abc import Callable, Iterable, Sequence

import pandas as pd

from gatbench.report.formatting import format_count, format_status, join_names
from gatbench.report.ranking import ResultGroup
from gatbench.report.titles import Result, format_name, format_subject, format_title

_MAX_NAMED_SCOPES = 3
_MAX_NOTES = 20
# The scheduler's remarks on sampling. A ratio's interval already accounts for few or noisy samples.
_SAMPLING_REMARK = re.compile(r"The budget allowed only \d+ of \d+ samples\.|Sampling stopped short of ±[\d.]+%\.")


def describe_group_notes(group: ResultGroup) -> list[str]:
    """List the notes of `group`. Remarks on sampling are kept only for rows that leave the fastest one undecided."""
    return _list_notes(group, (group.ranked[0], *group.undecided) if group.undecided else ())


def describe_table_notes(groups: Sequence[ResultGroup]) -> list[str]:
    """List each distinct note of `groups` once, with the data sets or workloads to which it applies."""
    lines = _merge_across_groups(groups, lambda group: _list_notes(group, ()))
    if len(lines) <= _MAX_NOTES:
        return lines
    omitted_notes = format_count(len(lines) - _MAX_NOTES, "more note")
    return [*lines[:_MAX_NOTES], f"{omitted_notes}: see the reason and note columns of the rows."]


def describe_failures(groups: Sequence[ResultGroup]) -> list[str]:
    """List each distinct failure in `groups` once, with the data sets or workloads in which it occurred."""
    return _merge_across_groups(groups, _list_failures)


def describe_omitted_groups(ranked_rows: pd.DataFrame, shown_groups: Sequence[ResultGroup]) -> str:
    """State that `shown_groups` are not all groups of `ranked_rows`, or return an empty string if they are."""
    if (group_count := ranked_rows["group"].nunique()) == len(shown_groups):
        return ""
    return (
        f"Only {len(shown_groups):,} of {group_count:,} workloads are shown, those of the largest data sets. "
        "The CSV files of gatbench tables have all of them."
    )


def describe_random_features(groups: Sequence[ResultGroup]) -> str:
    """Name the data sets in `groups` whose node features are random, or return an empty string."""
    names = sorted({group.workload.dataset for group in groups if group.workload.random_features})
    return f"The node features of {_join_scopes(names, 'data set')} are random." if names else ""


def _merge_across_groups(groups: Sequence[ResultGroup], list_notes: Callable[[ResultGroup], list[str]]) -> list[str]:
    rows_by_note: dict[str, list[Result]] = {}
    for group in groups:
        for note in list_notes(group):
            rows_by_note.setdefault(note, []).append(group.workload)
    subjects = [format_subject(group.workload) for group in groups]
    return [
        note if len(rows) == len(groups) else f"{_describe_scope(rows, subjects)}: {note}"
        for note, rows in rows_by_note.items()
    ]


def _list_failures(group: ResultGroup) -> list[str]:
    return _merge_notes((row, ": ".join(filter(None, [format_status(row.status), row.reason]))) for row in group.failed)


def _list_notes(group: ResultGroup, rows_with_sampling_remarks: Sequence[Result]) -> list[str]:
    remarks = [
        (row, row.note if row in rows_with_sampling_remarks else _SAMPLING_REMARK.sub("", row.note).strip())
        for row in (*group.ranked, *group.ablations)
        if row.note
    ]
    differences = group.workload.version_differences
    return [f"Versions differ: {differences}."] * bool(differences) + _list_failures(group) + _merge_notes(remarks)


def _merge_notes(notes: Iterable[tuple[Result, str]]) -> list[str]:
    """Prefix each distinct note with the names of the rows that have it."""
    names_by_note: dict[str, list[str]] = {}
    for row, note in notes:
        names_by_note.setdefault(note, []).append(format_name(row))
    return [f"{', '.join(names)}: {note}" for note, names in names_by_note.items() if note]


def _describe_scope(rows: Sequence[Result], all_subjects: list[str]) -> str:
    """Name the workloads in `rows`, or only their data sets if they are all the workloads of those."""
    subjects = dict.fromkeys(map(format_subject, rows))
    if sum(subject in subjects for subject in all_subjects) == len(rows):
        return _join_scopes(list(subjects), "data set")
    return _join_scopes(list(map(format_title, rows)), "workload")


def _join_scopes(names: Sequence[str], noun: str) -> str:
    if len(names) <= _MAX_NAMED_SCOPES:
        return join_names(names)
    return f"{names[0]} and {format_count(len(names) - 1, f'other {noun}')}"
