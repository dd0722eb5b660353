"""Writes the files of two commits to a temporary directory, without changing the repository."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from gatbench.errors import InputError
from gatbench.report.formatting import format_count
from gatbench.tracking.sources import run_git
from gatbench.workers import Checkout
from gatbench.workers.fork_server import PROTOCOL_VERSION

logger = logging.getLogger(__name__)

CODE_SUFFIXES = (".py", ".so", ".dylib")
SUBMODULE_MODE = "160000"


@contextlib.contextmanager
def open_checkouts(repository: Path, revisions: Sequence[str], import_paths: Sequence[str]) -> Iterator[list[Checkout]]:
    """Yield a checkout of each revision, and delete them afterwards.

    Each also has the working tree's untracked files, such as data, unless one of the revisions has the same path.

    Args:
        repository: The resolved root of the working tree.
        revisions: Names of commits, such as "main" or "HEAD~1".
        import_paths: As for `Checkout`.

    Raises:
        InputError: A revision is not a commit, or is a commit of gatbench that this one cannot send requests to.
    """
    commits = [_resolve_commit(repository, revision) for revision in revisions]
    if run_git(repository, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no"):
        logger.warning("The working tree has uncommitted changes, which are not measured.")
    with tempfile.TemporaryDirectory(prefix="gatbench-commits-", ignore_cleanup_errors=True) as name:
        # A repository may itself be a package, so each checkout keeps the name of its directory.
        checkouts = [
            Checkout(commit, Path(name, str(index), repository.name).resolve(), repository, tuple(import_paths))
            for index, commit in enumerate(commits)
        ]
        for checkout in checkouts:
            _export_commit(repository, checkout.commit, checkout.directory)
        if any((checkout.directory / "gatbench" / "__init__.py").exists() for checkout in checkouts):
            for revision, checkout in zip(revisions, checkouts, strict=True):
                _check_protocol_version(revision, checkout)
        _share_untracked_files(repository, [checkout.directory for checkout in checkouts])
        for checkout in checkouts:
            checkout.map_path(".").mkdir(parents=True, exist_ok=True)  # the working directory of its workers
        yield checkouts


def _resolve_commit(repository: Path, revision: str) -> str:
    """Return the full hash of `revision`, or raise InputError."""
    try:
        return run_git(repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except InputError:
        raise InputError(
            f"With --measure, BASE and NEW must be commits of {repository}, got {revision!r}. "
            "In a shallow clone, fetch the commit first."
        ) from None


def _export_commit(repository: Path, commit: str, directory: Path) -> None:
    """Write the files of `commit`, and of its initialised submodules, to `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    # A private index leaves the repository's own unchanged. `git archive` would omit the files marked export-ignore.
    with tempfile.TemporaryDirectory() as index_directory:
        variables = {**os.environ, "GIT_INDEX_FILE": os.path.join(index_directory, "index")}
        for arguments in (["read-tree", commit], ["checkout-index", "--all", f"--prefix={directory}/"]):
            command = ["git", "-C", str(repository), "-c", "core.splitIndex=false", *arguments]
            process = subprocess.run(command, env=variables, capture_output=True, check=False)
            if process.returncode:
                raise InputError(f"Cannot read commit {commit} of {repository}: {os.fsdecode(process.stderr).strip()}")
    entries = run_git(repository, "ls-tree", "-r", "-z", commit)
    for submodule_commit, path in re.findall(rf"(?:^|\0){SUBMODULE_MODE} commit (\w+)\t([^\0]+)", entries):
        if (repository / path / ".git").exists():
            _export_commit(repository / path, submodule_commit, directory / path)


def _check_protocol_version(revision: str, checkout: Checkout) -> None:
    """Raise InputError unless the gatbench package of `checkout` has this one's `PROTOCOL_VERSION`."""
    path = checkout.directory / "gatbench" / "workers" / "fork_server.py"
    match = re.search(r"^PROTOCOL_VERSION = (\d+)", path.read_text() if path.exists() else "", re.MULTILINE)
    version = int(match[1]) if match else 0
    if version != PROTOCOL_VERSION:
        raise InputError(
            f"{revision} ({checkout.commit[:10]}) is too {'old' if version < PROTOCOL_VERSION else 'new'} for "
            f"--measure: its workers have protocol version {version}, and the running gatbench has {PROTOCOL_VERSION}. "
            "Measure both commits with `asv run`, and then use `gatbench check` without --measure."
        )


def _share_untracked_files(repository: Path, directories: Sequence[Path]) -> None:
    """Add each untracked file or directory that none of `directories` has to all of them, and warn about code."""
    code_names = []
    for name in filter(None, run_git(repository, "ls-files", "-z", "--others", "--directory").split("\0")):
        source, targets = repository / name, [directory / name for directory in directories]
        if source.name == "__pycache__" or any(map(os.path.lexists, targets)):
            continue
        is_code = source.suffix in CODE_SUFFIXES and source.is_file()
        code_names += [name] * is_code
        for target in (target for target in targets if target.parent.is_dir()):
            if is_code:
                shutil.copy(source, target)  # the loader resolves a link, and would import its neighbours too
            else:
                target.symlink_to(source)
    if code_names:
        logger.warning(
            f"Both commits use the working tree's copy of {format_count(len(code_names), 'untracked code file')}, "
            f"such as {code_names[0]}."
        )
