"""`gatbench sweep`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from gatbench.cli.measure_options import COUNT, add_measure_options, make_list_parser


@click.command("sweep")
@click.argument("axis", required=False, type=click.Choice(["nodes", "degree", "skew", "heads", "width"]))
@click.option("--values", callback=make_list_parser(click.FLOAT), metavar="8,16,32", help="The points on the axis.")
@click.option("--nodes", type=COUNT, help="Nodes in each graph.  [default: 1024]")
@click.option("--degree", type=click.FloatRange(min=0), help="The mean in-degree.  [default: 8]")
@click.option("--shape", type=click.Choice(["power-law", "uniform", "star"]), help="[default: power-law]")
@click.option("--skew", type=float, help="The exponent of a power-law graph's degrees.  [default: 0.7]")
@click.option("--graphs", type=COUNT, help="Graphs in the batch.  [default: 1]")
@click.option("--heads", type=COUNT, help="[default: 4]")
@click.option("--width", type=COUNT, help="Of one head.  [default: 32]")
@click.option("--dropout", type=click.FloatRange(0, 1), help="[default: 0]")
@click.option("--draw", type=COUNT, help="In place of an axis, draw this many graphs and layer shapes at random.")
@click.option("--seed", type=click.IntRange(min=0), default=0)
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help=".svg, .png or .pdf.  [default: sweep-AXIS.svg]"
)
@add_measure_options(budget=2.0)
def command(
    axis: str | None, values: list[float] | None, draw: int | None, plot: Path | None, format_: str, **options: Any
) -> None:
    """Vary one property of a generated graph or the layer, plot time and memory, and list the crossovers.

    The axis is nodes unless another is given. It times one layer, forward and backward, for every variant and for
    dgl and pyg. A draw times fused, dgl and pyg.
    """
    from gatbench.measure import SweepPoint, make_axis_points, run_sweep, sample_points
    from gatbench.report import describe_baseline_speedups, describe_crossovers, plot_sweep, render_rows

    point_options = {name: options.pop(name) for name in vars(SweepPoint()) if name in options}
    fixed = {name: value for name, value in point_options.items() if value is not None}
    if draw and (axis or values or plot or fixed.keys() - {"seed"}):
        raise click.UsageError("--draw chooses the graphs and layers itself, and has no axis to plot.")
    axis = axis or "nodes"
    if axis in fixed:
        raise click.UsageError(f"{axis} is the axis. Give its points with --values, or name another axis.")
    plot = plot or Path(f"sweep-{axis}.svg")
    if plot.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise click.UsageError(f"--plot must end in .svg, .png or .pdf, got {plot}.")
    points = sample_points(draw, fixed["seed"]) if draw else make_axis_points(axis, values, SweepPoint(**fixed))
    frame = run_sweep(points, **options)
    click.echo(render_rows(frame, format_))
    if sentences := describe_baseline_speedups(frame) if draw else describe_crossovers(frame):
        click.echo("\n" + "\n".join(sentences), err=format_ != "table")
    if not draw:
        plot_sweep(frame, plot)
        click.echo(f"The plot is {plot}.", err=True)
