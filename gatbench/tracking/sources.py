"""Finds a repository's kernels, and maps the path of a kernel or model to a checkout of one commit."""

import ast
import os
import re
import subprocess
from pathlib import Path, PurePosixPath

from gatbench.errors import InputError
from gatbench.variants.registry import split_label

# [NAME=]path.py[:function][@PYTHON]
FILE_SOURCE = re.compile(r"(?P<path>.+?\.py)(?P<suffix>(:\w+)?(@.+)?)")
KERNEL_PARAMETER_COUNT = 6


def run_git(directory: Path, *arguments: str) -> str:
    """Return the output of `git arguments` in `directory`, or raise InputError with git's message."""
    process = subprocess.run(["git", "-C", directory, *arguments], capture_output=True, check=False)
    if process.returncode:
        raise InputError(f"`git {arguments[0]}` failed in {directory}: {os.fsdecode(process.stderr).strip()}")
    return os.fsdecode(process.stdout).removesuffix("\n")


def find_kernel_files(repository: Path) -> list[str]:
    """Return the files in git's index, other than tests, that define a top-level `attend` with a kernel's signature."""
    names = filter(None, run_git(repository, "ls-files", "-z", "--", "*.py").split("\0"))
    return [name for name in names if not _is_test_file(PurePosixPath(name)) and _defines_kernel(repository / name)]


def resolve_source(source: str, repository: Path, checkout: Path) -> str | None:
    """Point a variant or model at a checkout of one commit.

    Args:
        source: A name, `module:function`, or `file.py[:function]`, without a `NAME=` prefix.
        repository: The root of the working tree, against which a relative path is resolved.
        checkout: The root of the commit's files.

    Returns:
        `source` with an absolute path, which is inside `checkout` if the file is inside `repository`. None if the
        commit lacks that file. A source without a path is returned unchanged.
    """
    if not (match := FILE_SOURCE.fullmatch(source)):
        return source
    path = Path(os.path.abspath(repository / Path(match["path"]).expanduser()))
    root = repository.resolve()
    path = path if path.is_relative_to(root) else path.resolve()
    if path.is_relative_to(root):
        path = checkout.absolute() / path.relative_to(root)
        if not path.is_file():
            return None
    return f"{path}{match['suffix']}"


def make_relative(source: str, repository: Path) -> str:
    """Rewrite the path in `[NAME=]source`, which is relative to the working directory, with `shorten_path`."""
    _, unlabelled_source = split_label(source)
    if not (match := FILE_SOURCE.fullmatch(unlabelled_source)):
        return source
    return f"{source.removesuffix(unlabelled_source)}{shorten_path(Path(match['path']), repository)}{match['suffix']}"


def shorten_path(path: Path, repository: Path) -> str:
    """Return `path` relative to `repository` if it is inside that directory, and absolute otherwise."""
    path = Path(os.path.abspath(path.expanduser()))
    return path.relative_to(repository).as_posix() if path.is_relative_to(repository) else str(path)


def is_gatbench_repository(repository: Path) -> bool:
    """Return whether `repository` is gatbench's own, in which each commit is measured with that commit's gatbench."""
    return (repository / "gatbench/__init__.py").is_file()


def _is_test_file(path: PurePosixPath) -> bool:
    return path.name.startswith("test_") or not {"test", "tests"}.isdisjoint(path.parts)


def _defines_kernel(path: Path) -> bool:
    """Return whether the file has a top-level function `attend` that accepts a kernel's positional arguments."""
    if not path.is_file() or b"def attend(" not in (text := path.read_bytes()):
        return False
    try:
        statements = ast.parse(text).body
    except SyntaxError:
        return True  # the committed version may be valid, and otherwise loading it reports the error
    return any(
        isinstance(node, ast.FunctionDef)
        and node.name == "attend"
        and (node.args.vararg or len(node.args.posonlyargs + node.args.args) >= KERNEL_PARAMETER_COUNT)
        for node in statements
    )
