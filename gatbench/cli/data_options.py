"""The options that control how a data set is read, shared by the commands that take one."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

_FILE = click.Path(exists=True, dir_okay=False)
# Keyed by the argument of `load_dataset` that each one sets.
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "features": ("--feature-file", {"type": _FILE, "help": "Node features: .npy, SciPy .npz or a text table."}),
    "labels": ("--label-file", {"type": _FILE, "help": "Node labels: .npy or a text table."}),
    "split": ("--split-file", {"type": _FILE, "help": "Train, validation and test nodes: a text table or .npz."}),
    "direction": (
        "--direction",
        {
            "type": click.Choice(["as-given", "reversed", "symmetric"], case_sensitive=False),
            "help": "Direction of the edges.  [default: as-given; symmetric for OGB's data]",
        },
    ),
    "header": ("--header/--no-header", {"help": "Whether an edge list's first row is a header."}),
    "columns": (
        "--columns",
        {"metavar": "SOURCE,TARGET", "help": "An edge list's two id columns, by name or by number from 1."},
    ),
    "separator": (
        "--separator",
        {"type": click.Choice(["comma", "semicolon", "tab", "bar", "space"]), "help": "An edge list's separator."},
    ),
    "text_ids": ("--text-ids", {"is_flag": True, "help": "Read an edge list's ids as strings, even digits."}),
    "bipartite": (
        "--bipartite/--no-bipartite",
        {"help": "Whether an edge list's sources and targets are separate node sets."},
    ),
    "first_id": (
        "--first-id",
        {"type": click.IntRange(0, 1), "help": "The node id of the first row of features or labels without ids."},
    ),
    "id_column": (
        "--id-column",
        {"metavar": "COLUMN", "help": "The node tables' id column, by name or by number from 1, or none."},
    ),
    "label_column": (
        "--label-column",
        {"metavar": "COLUMN,...", "help": "The node tables' label columns, by name or by number from 1, or none."},
    ),
    "missing_labels": (
        "--missing-labels",
        {"metavar": "VALUE,...", "help": "Labels that mark a node as unlabelled.  [default: NA, negative numbers]"},
    ),
}
_EDGE_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "edge_columns": (
        "--edge-columns",
        {"metavar": "COLUMN,...", "help": "An edge list's columns of edge features, by name or by number from 1."},
    ),
}


def add_data_options(command: Callable[..., Any], has_edge_features: bool = False) -> Callable[..., Any]:
    """Add the data options to a click command.

    Args:
        command: A callback with the parameter `read_options`.
        has_edge_features: Whether the command's model can read edge features, so that it takes `--edge-columns`.
    Returns:
        A callback that passes the options that were set as `read_options`, for `load_dataset(source, **read_options)`.
    """
    options = _OPTIONS | _EDGE_OPTIONS if has_edge_features else _OPTIONS

    @wraps(command)
    def collect_options(*args: Any, **kwargs: Any) -> Any:
        values = {key: kwargs.pop(f"read_{key}") for key in options}
        return command(*args, read_options={key: value for key, value in values.items() if value is not None}, **kwargs)

    decorated: Callable[..., Any] = collect_options
    for key, (flag, settings) in reversed(options.items()):
        decorated = click.option(flag, f"read_{key}", default=None, **settings)(decorated)
    return decorated
