"""The script that starts a fork server. It selects the gatbench package and the commit that the workers import.

It runs in any interpreter that the user names, so it needs only the standard library and the syntax of Python 3.6.
Its argument is a JSON object that `ServerProcess` writes.
"""

import importlib.util
import json
import pathlib
import sys
import sysconfig
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

MIN_PYTHON_VERSION = (3, 12)
# What a timing worker imports, whichever implementation it runs.
REQUIRED_PACKAGES = ("torch", "numba", "numpy", "pandas", "scipy", "psutil", "cloudpickle", "filelock", "packaging")


class CheckoutFinder:
    """Redirects imports from `working_tree` to `checkout_directory`, as an editable installation needs."""

    def __init__(self, working_tree: str, checkout_directory: str) -> None:
        self.working_tree, self.checkout_directory = Path(working_tree), Path(checkout_directory)
        self.excluded_directories = {self.checkout_directory, Path(sysconfig.get_path("stdlib")).resolve()}

    def find_spec(self, name: str, path: Any, target: Any = None) -> "ModuleSpec | None":
        """Return the spec that the other finders give for module `name`, redirected if it is in the working tree."""
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if self._is_delegate(finder))
        spec = next(filter(None, specs), None)
        if spec is None or not spec.has_location or name.partition(".")[0] == "gatbench":
            return spec
        origin = Path(str(spec.origin))
        if {"site-packages", "dist-packages"} & set(origin.parts) or self.checkout_directory in origin.parents:
            return spec
        origin = origin.resolve()
        if self.working_tree not in origin.parents or self.excluded_directories & set(origin.parents):
            return spec
        redirected_path = self.checkout_directory / origin.relative_to(self.working_tree)
        if not redirected_path.exists():
            raise ModuleNotFoundError(f"No module named {name!r} in this commit", name=name)
        return importlib.util.spec_from_file_location(name, redirected_path)

    def _is_delegate(self, finder: Any) -> bool:
        return finder is not self and hasattr(finder, "find_spec")


def check_interpreter() -> None:
    """Exit with a one-line message if this interpreter cannot run a worker."""
    if sys.version_info < MIN_PYTHON_VERSION:
        sys.exit("It is Python {}.{}, and gatbench needs {}.{}.".format(*sys.version_info[:2], *MIN_PYTHON_VERSION))
    missing_packages = [name for name in REQUIRED_PACKAGES if importlib.util.find_spec(name) is None]
    if missing_packages:
        sys.exit(f"It lacks packages that a worker needs. Run there: pip install {' '.join(missing_packages)}")


def import_gatbench(package_directory: str) -> None:
    """Import the package at `package_directory`. Its parent stays off `sys.path`, as it may hold other libraries."""
    spec = importlib.util.spec_from_file_location("gatbench", Path(package_directory, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["gatbench"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["gatbench"])


def start_fork_server(options: Any) -> None:
    """Set up the imports that `options` describes, and run the fork server."""
    sys.path[:] = [*options["leading_paths"], *sys.path, *options["trailing_paths"]]
    check_interpreter()
    if sys.version_info < (3, 13):
        sys.modules["pathlib._local"] = pathlib  # the module of the paths that Python 3.13 pickles
    if options["redirection"]:
        sys.meta_path.insert(0, CheckoutFinder(*options["redirection"]))
    import_gatbench(options["package_directory"])
    importlib.import_module("gatbench.workers.fork_server").run_fork_server(*options["server_arguments"])


if __name__ == "__main__":
    start_fork_server(json.loads(sys.argv[-1]))
