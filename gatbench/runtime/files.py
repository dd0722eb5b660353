"""Atomic writes and file locks."""

import hashlib
import os
import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock


def write_atomically(path: str | Path, content: str | bytes) -> None:
    """Create or replace a file by renaming, so that an interrupted write leaves the previous content intact.

    Args:
        path: The file. Symbolic links are followed, and missing parent directories are created.
        content: The new content. Text is encoded as UTF-8.

    Raises:
        OSError: If the file cannot be written.
    """
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def lock_file(path: str | Path) -> BaseFileLock:
    """Create an inter-process lock for reading, modifying and rewriting a file.

    Args:
        path: The file to protect. It need not exist; the lock file is in the temporary directory.

    Returns:
        The lock, not yet acquired. Use it as a context manager.
    """
    digest = hashlib.sha256(bytes(Path(path).resolve())).hexdigest()[:16]
    return FileLock(Path(tempfile.gettempdir(), f"gatbench-{digest}.lock"))
