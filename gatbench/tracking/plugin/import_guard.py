"""Keeps the working tree's modules out of the measurement of a commit. `SharedEnvironment` installs a copy of it.

After `pip install -e`, a module that the commit lacks would otherwise be imported from the working tree.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class WorkingTreeGuard:
    """A meta path finder that delegates to the others, and rejects a module whose file is in the working tree.

    Args:
        repository: The root of the working tree.
        allowed_directories: Exceptions, such as asv's checkout and a virtual environment inside the working tree.
    """

    def __init__(self, repository: str, allowed_directories: Sequence[str]) -> None:
        self._repository_prefix = _to_prefix(repository)
        prefixes = map(_to_prefix, allowed_directories)
        self._allowed_prefixes = tuple(prefix for prefix in prefixes if not self._repository_prefix.startswith(prefix))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Return the spec of module `name`, or raise ModuleNotFoundError if it is in the working tree."""
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.has_location and spec.origin:
            origin = os.path.realpath(spec.origin)
            if origin.startswith(self._repository_prefix) and not origin.startswith(self._allowed_prefixes):
                raise ModuleNotFoundError(
                    f"The measured commit has no module {name!r}, and {origin} is in the working tree. Commit the "
                    "file, or add the directory that contains its top-level package to import_paths in gatbench.toml.",
                    name=name,
                )
        return spec


def install_guard(repository: str, allowed_directories: Sequence[str]) -> None:
    """Put a `WorkingTreeGuard` with these arguments first in `sys.meta_path`."""
    sys.meta_path.insert(0, WorkingTreeGuard(repository, allowed_directories))


def _to_prefix(directory: str) -> str:
    return os.path.join(os.path.realpath(directory), "")
