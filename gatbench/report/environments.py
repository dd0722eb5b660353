"""The environment of a row (machine, settings, library versions and commit), and short labels that distinguish them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from gatbench.report.formatting import format_count, join_names

MACHINE_COLUMNS = ("hardware", "threads", "gpu", "tf32", "autocast")
ENVIRONMENT_COLUMNS = (*MACHINE_COLUMNS, "driver", "versions", "commit")
_COMMIT_LENGTH = 10
_MAX_LISTED_COMMITS = 3
_LIBRARY_PRIORITY = ("torch", "dgl", "torch_geometric")


def parse_versions(versions: str) -> dict[str, str]:
    """Parse a `versions` value such as "torch 2.13.0, dgl 1.1.3" into the version of each library."""
    return dict(entry.partition(" ")[::2] for entry in versions.split(", ") if entry)


def label_environments(frame: pd.DataFrame) -> list[str]:
    """Label each row with what distinguishes its environment from the others on the same type of device.

    Args:
        frame: Timing rows or training runs. Of `ENVIRONMENT_COLUMNS`, those that it lacks are ignored.

    Returns:
        One label for each row, such as "NVIDIA H100, commit 11eee486de". It is empty if there is one environment.
    """
    names = [name for name in ENVIRONMENT_COLUMNS if name in frame and name != "commit"]
    labels = pd.Series("", frame.index, dtype=object)
    for _, rows in frame[frame.columns.intersection(ENVIRONMENT_COLUMNS)].groupby(is_cuda(frame)):
        indices = rows.groupby(names, dropna=False, sort=False).ngroup()
        environments = rows.loc[~indices.duplicated(), names].fillna(0).to_dict("records")
        labels[rows.index] = indices.map(dict(enumerate(_make_labels(list(map(_list_attributes, environments))))))
        if "commit" in rows and len(commits := rows["commit"].unique()) > 1:
            commit_labels = rows["commit"].map({commit: _format_commits(commit) or "no commit" for commit in commits})
            labels[rows.index] = (labels[rows.index] + ", " + commit_labels).str.removeprefix(", ")
    return labels.tolist()


def is_cuda(frame: pd.DataFrame) -> pd.Series:
    """Return whether each of the timing rows or training runs in `frame` was measured on a GPU."""
    return frame["device"].isin([device for device in frame["device"].unique() if device.startswith("cuda")])


def describe_environments(frame: pd.DataFrame) -> list[str]:
    """Describe each machine and set of library versions in `frame` in one line, with its commits. They are sorted."""
    names = [name for name in ENVIRONMENT_COLUMNS if name in frame and name != "commit"]
    lines = set()
    for values, rows in frame[frame.columns.intersection(ENVIRONMENT_COLUMNS)].groupby(names, dropna=False):
        row = dict(zip(names, values, strict=True))
        parts = [row["hardware"] or "hardware not recorded"]
        if row["threads"] > 0:
            parts.append(format_count(row["threads"], "thread"))
        parts.append(row["gpu"])
        if row.get("driver"):
            parts.append(f"driver {row['driver']}")
        if row["gpu"] and "tf32" in row:
            parts.append(f"TF32 {'on' if row['tf32'] else 'off'}, autocast {row['autocast'] or 'off'}")
        parts.append(row["versions"])
        commits = sorted(set(" ".join(rows["commit"].unique()).split())) if "commit" in rows else []
        is_listed = len(commits) <= _MAX_LISTED_COMMITS
        parts.append(_format_commits(" ".join(commits)) if is_listed else format_count(len(commits), "commit"))
        lines.add("; ".join(filter(None, parts)))
    return sorted(lines)


def describe_version_differences(versions_by_name: Mapping[str, str]) -> str:
    """State the library versions in which implementations differ.

    Args:
        versions_by_name: The `versions` value of each implementation.

    Returns:
        Text such as "torch_geometric 2.8.1 for fused and pyg; torch_geometric 2.6.1 for old", or an empty string.
        A library that one interpreter lacks is not a difference.
    """
    versions = {name: parse_versions(text) for name, text in versions_by_name.items()}
    distinct_entries = {entry for item in versions.values() for entry in item.items()}
    version_counts = Counter(library for library, _ in distinct_entries)
    names_by_text: dict[str, list[str]] = {}
    for name, item in versions.items():
        if text := ", ".join(f"{library} {item[library]}" for library in item if version_counts[library] > 1):
            names_by_text.setdefault(text, []).append(name)
    return "; ".join(f"{text} for {join_names(names)}" for text, names in names_by_text.items())


def _format_commits(commits: str) -> str:
    """Abbreviate the commit hashes in `commits`, which are separated by spaces."""
    hashes = [commit[:_COMMIT_LENGTH] for commit in commits.split()]
    return f"commit{'s' * (len(hashes) > 1)} {join_names(hashes)}" if hashes else ""


def _list_attributes(row: Mapping[str, Any]) -> dict[str, str]:
    """Return the display text of each recorded attribute of an environment, the most informative first."""
    versions = parse_versions(row["versions"])
    libraries = [*(name for name in _LIBRARY_PRIORITY if name in versions), *sorted(versions)]
    attributes = {
        "GPU": row["gpu"].partition(", ")[0],
        "CPU": row["hardware"].partition(", ")[0],
        "thread count": format_count(row["threads"], "thread") if row.get("threads") else "",
        "TF32": "TF32" if row.get("tf32") else "",
        "autocast": row.get("autocast") and f"autocast {row['autocast']}",
        **{name: f"{name} {versions[name]}" for name in libraries},
        "GPU memory": row["gpu"].partition(", ")[2],
        "host size": row["hardware"].partition(", ")[2],
        "driver": row.get("driver") and f"driver {row['driver']}",
    }
    return {name: text or "" for name, text in attributes.items()}


def _make_labels(environments: Sequence[Mapping[str, str]]) -> list[str]:
    """Add attributes to the labels while they distinguish more environments."""
    names = list(dict.fromkeys(name for environment in environments for name in environment))
    names.sort(key=lambda name: (min(list(item).index(name) for item in environments if name in item), name))
    labels: list[tuple[str, ...]] = [() for _ in environments]
    for name in names:
        texts = [environment.get(name) or f"no {name}" for environment in environments]
        extended_labels = [(*label, text) for label, text in zip(labels, texts, strict=True)]
        if len(set(extended_labels)) > len(set(labels)):
            labels = extended_labels
    return [", ".join(label) for label in labels]
