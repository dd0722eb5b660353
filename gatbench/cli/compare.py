"""`gatbench compare`."""

from __future__ import annotations

from functools import partial
from typing import Any

import click

from gatbench.cli.data_options import add_data_options
from gatbench.cli.measure_options import COUNT, RECIPE_HELP, add_measure_options, make_list_parser

# The parameters that select a data set or a recipe's model, besides those that start with `read_`.
RECIPE_PARAMETERS = (
    "datasets",
    "recipe",
    "layers",
    "heads",
    "width",
    "score",
    "features",
    "edge_features",
    "fanout",
    "batch_size",
    "limits",
)


@click.command("compare")
@click.argument("datasets", nargs=-1, metavar="[DATASET]...")
@click.option("--model", metavar="FILE.py:build", help="Compare your own model; build() returns (model, inputs).")
@add_measure_options()
@click.option("--recipe", help=RECIPE_HELP + "  [default: the data set's]")
@click.option("--layers", type=COUNT, help="Change the recipe's depth.")
@click.option("--heads", type=COUNT, help="Change the heads of its hidden layers.")
@click.option("--width", type=COUNT, help="Change the width of a hidden head.")
@click.option("--features", type=click.Choice(["dense", "sparse"]), default="dense", help="The features' format.")
@click.option(
    "--fanout",
    callback=make_list_parser(click.INT),
    metavar="10,10",
    help="Time a sampled step, with this many neighbours in each layer; -1: all.",
)
@click.option("--batch-size", type=COUNT, help="Seed nodes in a sampled step.  [default: 1024]")
@click.option("--captured", is_flag=True, help="Add the training step replayed from a CUDA graph.")
@click.option("--profile", is_flag=True, help="Add the slowest operators and the ablations, and write traces.")
@click.option(
    "--profile-folder",
    "profile_directory",
    type=click.Path(file_okay=False),
    default="profiles",
    help="Directory for traces.",
)
@partial(add_data_options, has_edge_features=True)
def command(
    datasets: tuple[str, ...],
    model: str | None,
    variants: tuple[str, ...],
    stages: tuple[str, ...],
    format_: str,
    profile: bool,
    profile_directory: str,
    **options: Any,
) -> None:
    """Check every implementation against the float64 reference, time it, and rank it.

    DATASET is a name or a path. By default the four variants and the three baselines each run three stages.

    With no DATASET it is a quick look: a training step on Cora and PPI with a budget of 1.5 s per row, first without
    the slow dense and pyg_compiled, and then on Cora with them.

    With --model, the variants are stock, compiled, accelerated and accelerated_compiled, and the stages are inference
    and train.
    """
    from gatbench.measure import QUICK_LOOK_BUDGET, compare, run_quick_look
    from gatbench.report import render_rows

    options["profile"] = profile_directory if profile else None
    is_streamed = format_ == "table" and model is None
    if is_streamed:  # each other format is a single document
        options["on_dataset_finished"] = lambda rows: click.echo(f"{render_rows(rows)}\n")
    if model is not None:
        from gatbench.measure.model_comparison import compare_model

        frame = compare_model(model, variants=variants, stages=stages, **_select_model_options(options))
    elif datasets:
        frame = compare(datasets, variants or None, stages, **options)
    else:
        if options["read_options"]:
            raise click.UsageError("The options for reading a data set need a DATASET to read.")
        if not _is_set("budget"):
            options["budget"] = QUICK_LOOK_BUDGET
        frame = run_quick_look(variants or None, stages, **options)
    if not is_streamed:
        click.echo(render_rows(frame, format_))
    if profile:
        click.echo(f"Chrome traces and memory timelines are in {profile_directory}.", err=True)


def _is_set(name: str) -> bool:
    """Return whether the command line sets the parameter `name`."""
    return click.get_current_context().get_parameter_source(name) is not click.core.ParameterSource.DEFAULT


def check_model_options() -> None:
    """Raise UsageError if the command line sets a parameter that conflicts with --model."""
    for parameter in click.get_current_context().command.params:
        name = parameter.name or ""
        if (name in RECIPE_PARAMETERS or name.startswith("read_")) and _is_set(name):
            label = "DATASET" if isinstance(parameter, click.Argument) else parameter.opts[0]
            raise click.UsageError(f"{label} cannot be combined with --model, which defines the model and its inputs.")


def _select_model_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of `compare_model` in `options`, or raise UsageError if another option is set."""
    check_model_options()
    selected = {name: value for name, value in options.items() if name not in (*RECIPE_PARAMETERS, "read_options")}
    return selected if _is_set("dtype") else selected | {"dtype": None}
