"""Loads a user's function from `file.py:function` or `module:function`. This module loads without torch."""

import ast
import hashlib
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoint
from pathlib import Path
from types import ModuleType
from typing import Any

from gatbench.errors import GatbenchError, InputError

_import_directories: set[Path] = set()  # the entries that this module has added to sys.path


def load_function(source: str, default_name: str, kind: str) -> Callable[..., Any]:
    """Import and return the function that `source` names.

    A file inside a package is imported as a module of that package, whether or not the package is installed.

    Args:
        source: `file.py`, `file.py:function` or `module:function`.
        default_name: The function to load if `source` is only a file, such as "attend" or "build".
        kind: What the function defines, for error messages, such as "variant" or "model".

    Raises:
        InputError: The import fails, or the result is not callable.
    """
    location, _, name = (f"{source}:{default_name}" if source.endswith(".py") else source).rpartition(":")
    if not location:
        raise InputError(f"The {kind} must be given as path/to/file.py:{default_name}, got {source!r}.")
    if location.endswith(".py"):
        return call_loader(lambda: getattr(import_file(Path(location).expanduser().resolve()), name), source, kind)
    return call_loader(lambda: EntryPoint(name, source, "").load(), source, kind)


def call_loader(load: Callable[[], Any], source: str, kind: str) -> Callable[..., Any]:
    """Return the function that `load` imports, or raise InputError with `kind`, `source` and the cause."""
    try:
        function = load()
    except GatbenchError:
        raise
    except Exception as error:
        raise InputError(f"Cannot load the {kind} {source!r}: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise InputError(f"The {kind} {source!r} is a {type(function).__name__}, not a function.")
    return function


def import_file(path: Path) -> ModuleType:
    """Import the file at the absolute `path`, at most once. It may import the files in its directory.

    Raises:
        InputError: The file's package imports itself by name, and another copy of it is already imported.
    """
    path.stat()  # a missing file raises before any package is imported
    package_directory = None
    for directory in path.parents if path.stem.isidentifier() else ():
        if not directory.name.isidentifier() or not (directory / "__init__.py").is_file():
            break
        package_directory = directory
    if package_directory is None:
        _add_import_directory(path.parent)
        return _execute_file(_make_module_name(path), path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    return _import_from_package(package_directory, path)


def _import_from_package(directory: Path, path: Path) -> ModuleType:
    """Import `path` as a module of the package in `directory`, under a unique name if the package's name is taken."""
    name, init_path = directory.name, directory / "__init__.py"
    is_name_taken = _get_module_path(name) != init_path if name in sys.modules else name in sys.stdlib_module_names
    if is_name_taken:
        name = _make_module_name(directory)
    else:
        _add_import_directory(directory.parent, package_name=name)
    _execute_file(name, init_path)
    parts = [part for part in path.relative_to(directory).with_suffix("").parts if part != "__init__"]
    module = importlib.import_module(".".join([name, *parts]))
    # `import gatbench` must give the running copy, whose types the kernel contract uses.
    if is_name_taken and directory.name not in ("gatbench", *sys.stdlib_module_names):
        _check_no_absolute_import(name, directory.name)
    return module


def _check_no_absolute_import(alias: str, package_name: str) -> None:
    """Raise InputError if a loaded module of the package `alias` imports `package_name`, which is another copy."""
    paths = [_get_module_path(name) for name in list(sys.modules) if name.partition(".")[0] == alias]
    for path in (path for path in paths if path is not None and path.suffix == ".py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            names = [entry.name for entry in node.names] if isinstance(node, ast.Import) else []
            names += [node.module or ""] if isinstance(node, ast.ImportFrom) and not node.level else []
            if any(name.partition(".")[0] == package_name for name in names):
                raise InputError(
                    f"{path} imports {package_name}, but this process has already imported that package from "
                    f"{_get_module_path(package_name)}. Use relative imports, or load each copy in its own process."
                )


def _add_import_directory(directory: Path, package_name: str = "") -> None:
    """Put `directory` first in `sys.path`, or last if a module in it, other than `package_name`, shadows a library."""
    names = {module.name for module in pkgutil.iter_modules([str(directory)])} - {package_name}
    for name in names:
        path = _get_module_path(name)
        # The file of another plug-in has the same name. That plug-in keeps its reference to the module.
        if path is not None and path.name != "__init__.py" and path.parent in _import_directories - {directory}:
            del sys.modules[name]
    if directory in _import_directories and str(directory) in sys.path:
        sys.path.remove(str(directory))
    elif str(directory) in sys.path[:1]:
        return
    _import_directories.add(directory)
    sys.path.insert(len(sys.path) if any(map(_is_library, names)) else 0, str(directory))


def _is_library(name: str) -> bool:
    """Return whether the top-level module `name` is gatbench, in the standard library, or installed."""
    if name in sys.stdlib_module_names or name == "gatbench":
        return True
    directories = [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    return PathFinder.find_spec(name, directories) is not None


def _get_module_path(name: str) -> Path | None:
    """Return the resolved file of the imported module `name`, or None if it is not imported or has no file."""
    file_name = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return Path(file_name).resolve() if file_name else None


def _make_module_name(path: Path) -> str:
    """Return a module name that is unique to `path`, so that two files called kernel.py do not collide."""
    return f"gatbench_kernel_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def _execute_file(name: str, path: Path) -> ModuleType:
    """Run `path` as the module `name` unless that exists. Its relative imports search the file's directory."""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=[str(path.parent)])
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
