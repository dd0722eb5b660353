"""The `in-venv` script, with mock interpreters that record their commands and install nothing."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MOCK_PYTHON = """#!/bin/bash
if [ "$1" = -c ]; then
  [ {minor} -ge 12 ] || exit 1
  [[ $2 = *_base_executable* ]] && echo "{path}" || echo 3.{minor}
  exit
fi
[ "$3" = --version ] || echo "3.{minor} $2 $3" >> "{log_path}"
[ "$2" = venv ] && mkdir -p "$3/bin" && ln -s "{path}" "$3/bin/python"
[ "$2 $3" != "${{FAILING_COMMAND:-}}" ]
"""


class Checkout:
    """A directory with `in-venv`, and a PATH that has only the shell utilities and the mock interpreters."""

    def __init__(self, directory):
        self.root, self.bin_directory, self.log_path = directory / "my clone", directory / "bin", directory / "log"
        self.venv = self.root / ".venv"
        self.root.mkdir()
        self.bin_directory.mkdir()
        shutil.copy(ROOT / "in-venv", self.root)
        (self.root / ".python-version").write_text("3.14\n")
        (self.root / "pyproject.toml").write_text("")
        for name in ("bash", "cmp", "cp", "dirname", "ln", "mkdir", "mv", "rm"):
            (self.bin_directory / name).symlink_to(shutil.which(name))

    def add_python(self, minor, name=None):
        path = self.bin_directory / (name or f"python3.{minor}")
        path.write_text(MOCK_PYTHON.format(minor=minor, path=path, log_path=self.log_path))
        path.chmod(0o755)
        return path

    def add_venv(self, minor):
        (self.venv / "bin").mkdir(parents=True)
        (self.venv / "bin/python").symlink_to(self.add_python(minor))
        (self.venv / "user-package").touch()

    def run_python(self, **variables):
        """Run the environment's Python, which prints its version. Returns the result and the set-up commands."""
        self.log_path.write_text("")
        command = [self.root / "in-venv", "python", "-c", "version"]
        environment = {"PATH": str(self.bin_directory)} | variables
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        return result, self.log_path.read_text().splitlines()

    def get_version(self, **variables):
        return self.run_python(**variables)[0].stdout.strip()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_in_venv_installs_once_with_default_version(checkout):
    checkout.add_python(15, "python3")
    checkout.add_python(14)
    result, commands = checkout.run_python()
    assert result.stdout == "3.14\n" and "3 GB" in result.stderr
    assert commands == [f"3.14 venv {checkout.venv}", "3.14 pip install", "3.14 gatbench install-dgl"]
    result, commands = checkout.run_python()
    assert (result.stdout, result.stderr, commands) == ("3.14\n", "", [])


def test_in_venv_reinstalls_after_pyproject_changes(checkout):
    checkout.add_python(14)
    checkout.run_python()
    (checkout.root / "pyproject.toml").write_text("changed")
    assert checkout.run_python()[1] == ["3.14 pip install", "3.14 gatbench install-dgl"]


def test_in_venv_falls_back_to_supported_version_and_keeps_it(checkout):
    checkout.add_python(11, "python3")
    checkout.add_python(12)
    assert checkout.get_version() == "3.12"
    checkout.add_python(14)
    assert checkout.get_version() == "3.12"


@pytest.mark.parametrize("variables", [{}, {"PYTHON": "python3.11"}, {"PYTHON": "missing"}])
def test_in_venv_without_supported_python_exits_2_and_keeps_venv(checkout, variables):
    checkout.add_venv(11)
    result, commands = checkout.run_python(**variables)
    assert (result.returncode, commands) == (2, []) and "Python 3.12 or later" in result.stderr
    assert (checkout.venv / "user-package").exists()


@pytest.mark.parametrize("variables", [{}, {"PYTHON": "python3.12"}])
def test_in_venv_keeps_existing_supported_venv(checkout, variables):
    checkout.add_venv(12)
    checkout.add_python(14)
    assert checkout.get_version(**variables) == "3.12"
    assert (checkout.venv / "user-package").exists()


@pytest.mark.parametrize(("minor", "variables"), [(11, {}), (12, {"PYTHON": "python3.14"})])
def test_in_venv_moves_venv_of_other_python_to_backup(checkout, minor, variables):
    checkout.add_venv(minor)
    checkout.add_python(14)
    assert checkout.get_version(**variables) == "3.14"
    assert (checkout.root / ".venv.old/user-package").exists()


def test_in_venv_recreates_venv_whose_python_was_removed(checkout):
    checkout.add_venv(13)
    (checkout.bin_directory / "python3.13").unlink()
    checkout.add_python(14)
    assert checkout.get_version() == "3.14"


@pytest.mark.parametrize(("variables", "expected_version"), [({}, "3.15"), ({"PYTHON": "python3.14"}, "3.14")])
def test_in_venv_follows_python_version_file_unless_python_was_chosen(checkout, variables, expected_version):
    checkout.add_python(14)
    checkout.run_python(**variables)
    (checkout.root / ".python-version").write_text("3.15\n")
    assert checkout.get_version() == "3.14"  # 3.15 is not installed yet
    checkout.add_python(15)
    assert checkout.get_version() == expected_version


def test_in_venv_retries_failed_install(checkout):
    checkout.add_python(14)
    result, _ = checkout.run_python(FAILING_COMMAND="pip install")
    assert result.returncode != 0 and result.stdout == ""
    assert "3.14 pip install" in checkout.run_python()[1]


def test_in_venv_runs_command_if_dgl_install_fails(checkout):
    checkout.add_python(14)
    result, _ = checkout.run_python(FAILING_COMMAND="gatbench install-dgl")
    assert result.stdout == "3.14\n" and "./in-venv gatbench install-dgl" in result.stderr
