"""Where a worker runs: its Python interpreter, and the commit from which it imports the user's code."""

from __future__ import annotations

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from gatbench.errors import InputError
from gatbench.runtime.host import PACKAGE_DIRECTORY

INTERPRETER_VARIABLE = "GATBENCH_WORKER_PYTHON"  # holds `Environment.python` in a worker


@dataclass(frozen=True)
class Checkout:
    """The files of one commit, outside the repository's working tree.

    Attributes:
        commit: The commit's full hash.
        directory: The resolved path of the files.
        working_tree: The resolved path of the repository's own files.
        import_paths: The subdirectories that precede the installed packages in `sys.path`.
    """

    commit: str
    directory: Path
    working_tree: Path
    import_paths: tuple[str, ...] = ()

    def map_path(self, path: str | Path) -> Path:
        """Return the counterpart of `path` in the checkout, or its absolute form if it is outside the working tree."""
        path = Path(path).expanduser().resolve()
        return self.directory / path.relative_to(self.working_tree) if path.is_relative_to(self.working_tree) else path

    def map_source(self, source: str) -> str:
        """Apply `map_path` to the file of `file.py` or `file.py:function`. Return any other `source` unchanged."""
        path, separator, function = (source, "", "") if source.endswith(".py") else source.rpartition(":")
        return f"{self.map_path(path)}{separator}{function}" if path.endswith(".py") else source


@dataclass(frozen=True)
class Environment:
    """The interpreter and the source code of a worker. The default is those of this process.

    Attributes:
        python: The absolute path of another interpreter, which need not have gatbench installed.
        checkout: The commit that replaces the working tree.
    """

    python: str = ""
    checkout: Checkout | None = None

    def __str__(self) -> str:
        commit = f"commit {self.checkout.commit[:10]}" if self.checkout else ""
        return " in ".join(filter(None, (commit, self.python))) or sys.executable

    @property
    def package_directory(self) -> Path:
        """The gatbench package that a worker imports: the commit's, if the repository is gatbench's own."""
        if self.checkout and (self.checkout.directory / "gatbench" / "__init__.py").exists():
            return self.checkout.directory / "gatbench"
        return PACKAGE_DIRECTORY

    @property
    def is_interpreter_running(self) -> bool:
        """Whether this process runs in the environment's interpreter."""
        return self.python in ("", os.environ.get(INTERPRETER_VARIABLE))


CURRENT_ENVIRONMENT = Environment()


def find_interpreter(name: str) -> str:
    """Return the absolute path of an interpreter. Symbolic links are kept, because they select a virtual environment.

    Args:
        name: A path, a command on `PATH`, or the directory of a virtual or conda environment.

    Raises:
        InputError: `name` is none of those.
    """
    path = os.path.expanduser(name)
    if (executable := shutil.which(path) or shutil.which(os.path.join(path or ".", "bin", "python"))) and name:
        return os.path.abspath(executable)
    raise InputError(
        f"The interpreter {name!r} does not exist or is not executable. After @, give the path of a Python "
        "interpreter, such as old/bin/python, or the directory of its environment."
    )
