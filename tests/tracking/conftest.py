"""Temporary git repositories, in which the tests run asv: a clone of the project, or a user's own."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, fields
from pathlib import Path

import pytest

from gatbench.tracking import TrackingConfig

PROJECT_DIRECTORY = Path(__file__).parents[2]


@dataclass
class Clone:
    """A git repository, and the environment variables for commands in it."""

    directory: Path
    variables: dict[str, str]

    def run_command(self, *command, expected_status=0, **variables):
        """Run `command` in the clone, assert its exit status, and return stdout and stderr combined."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.run(command, cwd=self.directory, env=self.variables | variables, **options)
        assert process.returncode == expected_status, process.stdout
        return process.stdout

    def run_asv(self, *arguments, **options):
        return self.run_command(sys.executable, "-m", "asv", *arguments, **options)

    def commit_files(self, files):
        """Write `files` (relative path to text), commit all changes, and return the commit hash."""
        for name, text in files.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / name).write_text(text)
        self.run_command("git", "add", ".")
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        self.run_command("git", *identity, "commit", "--allow-empty", "-qm", "Update files")
        return self.run_command("git", "rev-parse", "HEAD").strip()

    def list_row_files(self):
        return sorted(self.directory.glob(".asv/rows/*/*"))

    def read_stored_files(self):
        """Return the content of all row files and per-commit asv result files, by path."""
        paths = [*self.list_row_files(), *self.directory.glob(".asv/results/*/*-*.json")]
        return {path: path.read_bytes() for path in paths}


@pytest.fixture(autouse=True)
def clear_tracking_variables(monkeypatch):
    for field in fields(TrackingConfig):
        monkeypatch.delenv(f"GATBENCH_{field.name.upper()}", raising=False)


@pytest.fixture(scope="session")
def make_clone(tmp_path_factory):
    """Return a function that creates a `Clone`, without commits, which is empty unless it `has_project`."""
    pytest.importorskip("asv")

    def create_clone(has_project=True, **variables):
        home_directory = tmp_path_factory.mktemp("asv")
        directory = home_directory / "clone"
        directory.mkdir()
        if has_project:
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(PROJECT_DIRECTORY / "gatbench", directory / "gatbench", ignore=ignore)
            for name in ("asv.conf.json", "gatbench.toml", ".gitignore"):
                shutil.copy(PROJECT_DIRECTORY / name, directory)
        prefixes = ("GATBENCH_", "GIT_", "ASV_", "PYTHONPATH")
        defaults = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
        defaults |= {"HOME": str(home_directory), "GATBENCH_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        clone = Clone(directory, defaults | variables)
        clone.run_command("git", "init", "-q")
        return clone

    return create_clone
