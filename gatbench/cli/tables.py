"""The `gatbench tables` command."""

import gc
from pathlib import Path

import click


@click.command()
@click.argument("sources", nargs=-1, metavar="[FILE|REVISION]...")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="tables", help="The output directory.")
def command(sources: tuple[str, ...], out: Path) -> None:
    """Write tables of stored results, as CSV and Markdown.

    FILE holds rows saved by compare, sweep or train. REVISION is a commit that asv has measured.
    With neither, the latest asv results are used. Rows from different machines, library versions or commits are
    labelled. An existing rows.csv or runs.csv in the output directory keeps its rows.
    """
    from gatbench.report import load_results, write_tables

    # Rows have no reference cycles, and scanning a large file's samples for them would take seconds.
    gc.disable()
    try:
        rows, runs = load_results(sources)
        paths = write_tables(rows, out, runs, is_deduplicated=True)
        del rows
    finally:
        gc.enable()
    for path in paths:
        click.echo(path)
