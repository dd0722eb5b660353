"""`gatbench gpu`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from gatbench.cli.measure_options import add_measure_options


@click.command("gpu")
@click.argument("datasets", nargs=-1, metavar="[DATASET]...")
@click.option(
    "--tables", type=click.Path(file_okay=False, path_type=Path), default="tables", help="Directory for tables."
)
@click.option(
    "--verify",
    type=click.Choice(["full", "quick", "none"]),
    default="full",
    help="How much of the conformance suite to run first.",
)
@click.option("--captured/--no-captured", default=True, help="Add the training step replayed from a CUDA graph.")
@add_measure_options(device="cuda", budget=2.0)
def command(datasets: tuple[str, ...], variants: tuple[str, ...], tables: Path, format_: str, **options: Any) -> None:
    """Verify every variant that this machine can run, measure on the GPU, and write the GPU tables.

    DATASET is a name or a path; the default is Cora, PPI and ogbn-arxiv. Neither DGL nor asv is needed.
    The exit status is 1 if a variant failed the conformance suite.
    """
    from gatbench.measure import run_gpu_suite
    from gatbench.report import render_rows, write_tables
    from gatbench.runtime.devices import find_device

    find_device(options["device"])
    tables.mkdir(parents=True, exist_ok=True)  # an invalid path must fail before the measurement
    frame, failed_names = run_gpu_suite(datasets, variants or None, **options)
    click.echo(render_rows(frame, format_))
    for path in write_tables(frame, tables):
        click.echo(path, err=True)
    if failed_names:
        remedy = f"`gatbench verify --device {options['device']}` shows the cause."
        click.echo(f"{', '.join(failed_names)} failed the conformance suite. {remedy}", err=True)
        raise SystemExit(1)
