"""The `gatbench report` command."""

from pathlib import Path

import click


@click.command()
@click.argument("sources", nargs=-1, metavar="[FILE|REVISION]...")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="report.html", help="The output file.")
def command(sources: tuple[str, ...], out: Path) -> None:
    """Write stored results as one self-contained HTML page.

    FILE holds rows saved by compare, sweep or train. REVISION is a commit that asv has measured.
    With neither, the latest asv results are used.
    """
    from gatbench.report import load_results, write_report

    rows, runs = load_results(sources)
    write_report(rows, out, runs)
    click.echo(out)
