"""The command group: logging, error handling and lazy imports."""

import logging
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from gatbench import cli
from gatbench.errors import InputError


def invoke_callback(callback, monkeypatch):
    monkeypatch.setattr(cli.main, "get_command", lambda context, name: click.Command(name, callback=callback))
    return CliRunner().invoke(cli.main, ["mock"])


def test_main_logs_info_to_stderr_only_during_command(monkeypatch):
    def log_messages():
        logging.getLogger("gatbench.measure").info("%d rows", 3)
        logging.getLogger("gatbench.measure").debug("detail")

    for _ in range(2):
        result = invoke_callback(log_messages, monkeypatch)
        assert (result.stdout, result.stderr) == ("", "3 rows\n")
    logger = logging.getLogger("gatbench")
    assert (logger.handlers, logger.level, logger.propagate) == ([], logging.NOTSET, True)


@pytest.mark.parametrize("error_type", [InputError, PermissionError])
def test_main_prints_expected_error_and_exits_2(monkeypatch, error_type):
    def raise_error():
        raise error_type("the cause")

    result = invoke_callback(raise_error, monkeypatch)
    assert (result.exit_code, result.stderr) == (2, "Error: the cause\n")


def test_help_lists_commands_without_importing_torch_or_pandas():
    command = [sys.executable, "-X", "importtime", "-m", "gatbench", "--help"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True)
    assert all(f"\n  {name} " in result.stdout for name in cli.COMMANDS)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported_modules and not imported_modules & {"torch", "pandas"}
