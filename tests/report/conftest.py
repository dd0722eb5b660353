import pytest
from click.testing import CliRunner

from gatbench.cli import main


@pytest.fixture
def run_gatbench(tmp_path, monkeypatch):
    """A function that runs a command in `tmp_path`, and returns its exit status and its output as one line."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        return result.exit_code, " ".join(result.output.split())

    return run_command
