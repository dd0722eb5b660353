"""Finds and loads stored rows: files named by the user, or those that `asv run` keeps by machine and commit."""

import logging
import platform
import subprocess
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from gatbench.errors import InputError
from gatbench.report.accuracy import deduplicate_runs
from gatbench.report.formatting import format_count
from gatbench.report.ranking import deduplicate_rows
from gatbench.rows import Row, Run
from gatbench.rows.frames import concatenate_frames
from gatbench.rows.storage import read_frame

logger = logging.getLogger(__name__)

ASV_ROWS_DIRECTORY = Path(".asv/rows")


def get_asv_rows_path(root: Path, commit: str) -> Path:
    """Return the path of this machine's rows for the commit hash `commit`, in the checkout at `root`."""
    return root / ASV_ROWS_DIRECTORY / platform.node() / f"{commit}.jsonl"


def find_row_file(source: str | None) -> Path:
    """Find the row file for a command-line argument.

    Args:
        source: A file path, or a git revision that asv has measured. None selects the asv rows of HEAD, or else the
            most recently written ones.

    Returns:
        The path of an existing file. This machine's asv rows take precedence over those of other machines.

    Raises:
        InputError: `source` is neither a file nor a revision, or there are no asv rows for it.
    """
    if source is not None and Path(source).is_file():
        return Path(source)
    root = Path(_run_rev_parse("--show-toplevel") or ".")
    commit = _run_rev_parse("--verify", "--end-of-options", f"{source or 'HEAD'}^{{commit}}")
    if commit and get_asv_rows_path(root, commit).is_file():
        return get_asv_rows_path(root, commit)
    stored_paths = sorted((root / ASV_ROWS_DIRECTORY).glob("*/*.jsonl"), key=lambda path: path.stat().st_mtime)
    candidates = [path for path in stored_paths if path.stem == commit] or (stored_paths if source is None else [])
    if candidates:
        return candidates[-1]
    if source is None:
        raise InputError("There are no asv results here. Run `asv run`, or name a file from `gatbench compare --out`.")
    if commit:
        raise InputError(f"There are no asv results for {source} ({commit[:10]}). Run: asv run {commit[:10]}^!")
    raise InputError(f"{source} is neither a file of rows nor a git revision.")


def load_results(sources: Sequence[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Load the current timing rows and training runs, and log how many superseded ones are omitted.

    Args:
        sources: File paths or git revisions, oldest first. With none, the latest asv results are loaded.

    Returns:
        The timing rows and the training runs.

    Raises:
        InputError: A source cannot be found or read, or the sources hold no rows.
    """
    frames = [
        read_frame(path, Row, Run) for path in [find_row_file(source) for source in sources] or [find_row_file(None)]
    ]
    if not (stored_count := sum(map(len, frames))):
        raise InputError(f"There are no rows in {', '.join(sources) or 'the latest asv results'}.")
    rows = deduplicate_rows(concatenate_frames(Row, [frame for frame in frames if "stage" in frame]))
    runs = deduplicate_runs(concatenate_frames(Run, [frame for frame in frames if "stage" not in frame]))
    if superseded_count := stored_count - len(rows) - len(runs):
        logger.info(
            "Omitting %s: a later row has the same case, data, machine, library versions and commit.",
            format_count(superseded_count, "superseded row"),
        )
    return rows, runs


def _run_rev_parse(*arguments: str) -> str:
    """Return the output of `git rev-parse`, or an empty string if it fails."""
    try:
        return subprocess.run(
            ["git", "rev-parse", *arguments], capture_output=True, text=True, check=True
        ).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""
