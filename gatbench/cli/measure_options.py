"""The options that the measuring commands share."""

from collections.abc import Callable
from typing import Any

import click

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

COUNT = click.IntRange(min=1)
POSITIVE = click.FloatRange(min=0, min_open=True)
RECIPE_HELP = "cora, citeseer, pubmed, pubmed-paper, ppi, ppi-paper or arxiv."


def make_list_parser(kind: click.ParamType) -> Callable[..., list[Any] | None]:
    """Return an option callback that parses a list such as 10,10 into values of type `kind`."""

    def parse_values(ctx: click.Context, param: click.Parameter, text: str | None) -> list[Any] | None:
        return None if text is None else [kind.convert(part, param, ctx) for part in text.split(",")]

    return parse_values


def add_measure_options(device: str = "cpu", budget: float = 6.0) -> Decorator:
    """Return a decorator that adds the measuring options, with the defaults `device` and `budget`."""
    options = [
        click.option(
            "--variant",
            "variants",
            multiple=True,
            help="A variant, baseline, ablation, entry point or path/to/kernel.py:attend. Repeatable.",
        ),
        click.option(
            "--stage",
            "stages",
            multiple=True,
            help="attention, inference, train, attention_forward or layer. Repeatable.",
        ),
        click.option("--score", default="gat", help="gat, const, gatv2, mlp or dot."),
        click.option(
            "--edge-features",
            type=click.IntRange(min=0),
            help="Features of each edge that the layers read: the data set's own, or random ones if it has none.",
        ),
        click.option("--device", default=device, help="cpu, cuda or cuda:N."),
        click.option("--dtype", default="float32", help="float32, float64, bfloat16 or float16."),
        click.option(
            "--threads",
            type=COUNT,
            help="CPU threads of every implementation.  [default: torch's, less any busy cores]",
        ),
        click.option("--limits", is_flag=True, help="Add the ablations no_attention and neighbour_sum."),
        click.option(
            "--out",
            type=click.Path(dir_okay=False),
            help="Add rows to this file as they finish, and resume from it: .csv, .json or JSON Lines.",
        ),
        click.option("--format", "format_", type=click.Choice(["table", "json", "csv", "md"]), default="table"),
        click.option(
            "--budget", type=POSITIVE, default=budget, help="Seconds per row after which no process is added."
        ),
        click.option("--precision", type=POSITIVE, default=0.03, help="Target relative half-width of each time."),
        click.option("--processes", type=COUNT, default=3, help="Minimum processes per implementation."),
        click.option("--timeout", type=POSITIVE, default=300.0, help="Seconds that one call may take."),
        click.option("--memory-limit", type=POSITIVE, help="GiB of host memory per worker.  [default: all free]"),
        click.option("--jobs", type=COUNT, help="Processes that start at once.  [default: 1; on CUDA, the cores]"),
    ]

    def add_options(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options
