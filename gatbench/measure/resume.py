"""Decides which stored rows a run may reuse in place of a new measurement."""

from __future__ import annotations

import hashlib
import re
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gatbench.rows import CASE_COLUMNS, Row, read_rows, to_records
from gatbench.runtime.host import PACKAGE_DIRECTORY

# A row supersedes the earlier rows that agree with it in these columns.
KEY_COLUMNS = (*CASE_COLUMNS, "fingerprint", "hardware", "gpu", "threads")
SOFTWARE_COLUMNS = ("driver", "versions", "commit")
PROFILING_FAILED = "Not profiled"  # prefix of a row's note
MAX_HASHED_BYTES = 2**22  # a larger file is identified by its size and modification time
PROCESS_MAPS = Path("/proc/self/maps")


class StoredRows:
    """The last row of each case in the file at `path`, which may be None or not exist yet.

    Raises:
        InputError: The file does not hold rows.
    """

    def __init__(self, path: Path | None) -> None:
        records = to_records(read_rows(path)) if path is not None and path.exists() else []
        self._records = {_get_key(record): record for record in records}

    def find_candidate(self, row: Row) -> dict[str, Any] | None:
        """Return the stored record of the case of `row`, if it succeeded with the same driver, libraries and commit.

        A failure is never a candidate, because its cause (a full machine, a missing library) may be gone. The caller
        still has to compare the `setup` column.
        """
        record = self._records.get(_get_key(vars(row)))
        if record is None or record["status"] != "ok" or PROFILING_FAILED in record["note"]:
            return None
        return record if all(record[name] == getattr(row, name) for name in SOFTWARE_COLUMNS) else None


def compute_source_fingerprint() -> str:
    """Return a hash of all gatbench source files that a worker can run."""
    paths = sorted(path for path in PACKAGE_DIRECTORY.rglob("*.py") if path.parent.name not in ("cli", "report"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def compute_plugin_fingerprint(source: str | bytes, results: Mapping[str, Tensor]) -> str:
    """Return a hash that identifies the code that a plug-in has run in this process.

    Call it after the first step, so that modules imported inside `attend` or in the backward pass are loaded.

    Args:
        source: `Implementation.source`.
        results: Output and gradients of the step, dense and on the CPU. They reveal a change in a file that the
            plug-in reads without importing it.
    """
    digest = hashlib.sha256(repr(source).encode() + _hash_loaded_files())
    for tensor in results.values():
        digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def compute_environment_fingerprint() -> str:
    """Return a hash of this interpreter's installed packages, and of the files that it has loaded.

    The files reveal an edit to a library that keeps its version, as in an editable installation.
    """
    packages = sorted(f"{package.name} {package.version}" for package in metadata.distributions())
    return hashlib.sha256(repr(packages).encode() + _hash_loaded_files()).hexdigest()


def _get_key(record: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return the values of `KEY_COLUMNS`."""
    return tuple(record[name] for name in KEY_COLUMNS)


def _hash_loaded_files() -> bytes:
    """Return the concatenated hashes of `_list_loaded_files`."""
    return b"".join(sorted(map(_hash_file, _list_loaded_files())))


def _list_loaded_files() -> set[Path]:
    """Return the files of all imported modules and, on Linux, of all mapped shared libraries."""
    # Read __dict__, because attribute access makes a lazy module import its target.
    names = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    if PROCESS_MAPS.exists():
        names += re.findall(r" (/.*\.so(?:\.[\d.]+)?)$", PROCESS_MAPS.read_text(errors="replace"), re.MULTILINE)
    return {Path(name) for name in names if isinstance(name, str) and Path(name).is_file()}


def _hash_file(path: Path) -> bytes:
    """Return a hash of the file's name and content, or of its name, size and modification time if it is large."""
    status = path.stat()
    is_large = status.st_size > MAX_HASHED_BYTES
    content = f"{status.st_size} {status.st_mtime_ns}".encode() if is_large else path.read_bytes()
    return hashlib.sha256(bytes(Path(path.name)) + content).digest()
