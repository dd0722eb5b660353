"""Writes derived files (tables, figures and pages) without overwriting measurements."""

from collections.abc import Mapping
from pathlib import Path

from gatbench.errors import InputError
from gatbench.rows.storage import is_row_file
from gatbench.runtime.files import write_atomically


def write_derived_files(contents: Mapping[Path, str | bytes]) -> None:
    """Replace each file atomically.

    Args:
        contents: The new content of each path.

    Raises:
        InputError: One of the files holds timing rows or training runs. No file is written then.
    """
    for path in filter(is_row_file, contents):
        raise InputError(
            f"{path} holds measurements, and would be overwritten. Rename it, or choose another output path."
        )
    for path, content in contents.items():
        write_atomically(path, content)
