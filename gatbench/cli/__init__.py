"""The `gatbench` command. Each subcommand is the `command` of the module with its name.

Those modules import torch and pandas inside their functions, so that `--help` loads neither.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

from gatbench.errors import GatbenchError

COMMANDS = ("compare", "verify", "train", "sweep", "tables", "report", "check", "asv-init", "gpu", "install-dgl")


class CommandError(click.ClickException):
    """An error that click prints without a traceback."""

    exit_code = 2  # `verify` and `check` use status 1 for a failed check


class LazyCommandGroup(click.Group):
    """A group that imports each subcommand on first use, and converts expected errors to `CommandError`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the subcommand names, in the order of `--help`."""
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        """Import and return the subcommand `name`, or return None if there is none."""
        return import_module(f"{__name__}.{name.replace('-', '_')}").command if name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand of `ctx` and return its result.

        Raises:
            CommandError: If the subcommand raises `GatbenchError` or `OSError`.
        """
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits silently on it
        except (GatbenchError, OSError) as error:
            raise CommandError(str(error)) from error


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Write the `gatbench` logger's messages of level INFO and above to stderr, and restore the logger on exit."""
    logger = logging.getLogger("gatbench")
    handler = logging.StreamHandler(sys.stderr)
    previous_level, previous_propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a root handler that a plug-in installs would repeat every message
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="gatbench")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Check, time and compare implementations of Graph Attention Networks."""
    ctx.with_resource(_log_to_stderr())
