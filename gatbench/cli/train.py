"""The `gatbench train` command."""

import os
from typing import Any

import click

from gatbench.cli.data_options import add_data_options
from gatbench.cli.measure_options import COUNT, RECIPE_HELP, make_list_parser

FILE_PATH = click.Path(dir_okay=False)


@click.command("train")
@click.argument("source", metavar="DATASET")
@click.option("--variant", default="fused", help="The name of a variant or plug-in, or path/to/kernel.py:attend.")
@click.option("--score", default="gat", help="gat, const, gatv2, mlp or dot.")
@click.option("--recipe", help=RECIPE_HELP + "  [default: the data set's, or the resumed run's]")
@click.option("--layers", type=COUNT, help="Override the recipe's number of layers.")
@click.option("--heads", type=COUNT, help="Override the number of heads of the hidden layers.")
@click.option("--width", type=COUNT, help="Override the width of a hidden head.")
@click.option("--runs", type=COUNT, default=1, help="The number of consecutive seeds to train.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="The first seed.")
@click.option("--epochs", type=COUNT, help="The epoch limit of each run, including resumed epochs.")
@click.option(
    "--fanout",
    callback=make_list_parser(click.INT),
    metavar="10,10",
    help="For each layer, the number of neighbours to sample, or -1 for all.",
)
@click.option(
    "--batch-size",
    type=COUNT,
    help="The seed nodes (with --fanout) or graphs in a step, over all processes.  "
    "[default: 1024 seed nodes, or the recipe's number of graphs]",
)
@click.option("--device", default="cpu", help="cpu, cuda or cuda:N.")
@click.option(
    "--features",
    type=click.Choice(["dense", "sparse"]),
    help="The feature format.  [default: sparse on the CPU if over 80 % of the values are zero]",
)
@click.option("--threads", type=COUNT, help="CPU threads of each process.  [default: torch's]")
@click.option(
    "--captured/--no-captured",
    default=True,
    help="On one GPU, replay whole-graph steps of fused or dense, with dense features, as CUDA graphs.",
)
@click.option("--save", type=FILE_PATH, help="Save checkpoints to this new safetensors file.")
@click.option("--resume", type=FILE_PATH, help="Continue from this checkpoint, and update it.")
@click.option("--out", type=FILE_PATH, help="Append each run's row to this file: .csv, .json or JSON Lines.")
@click.option("--pictures", type=click.Path(file_okay=False), help="Write plots of the first seed to this directory.")
@click.option("--node", type=int, help="The 0-based index of the node whose neighbourhood is plotted.")
@click.option("--format", "output_format", type=click.Choice(["table", "json", "csv", "md"]), default="table")
@add_data_options
def command(source: str, output_format: str, read_options: dict[str, Any], **options: Any) -> None:
    """Train on DATASET, a name or a path, and report accuracy or micro-F1.

    Training stops early when the validation results no longer improve. The weights of the best epoch are then
    evaluated on the test nodes once. Start the command with torchrun to split each batch among several processes.
    """
    if options["node"] is not None and not options["pictures"]:
        raise click.UsageError(f"--node {options['node']} has no effect without --pictures. Add --pictures DIRECTORY.")
    from gatbench.datasets import load_dataset
    from gatbench.training import render_runs, train

    is_main_rank = os.environ.get("RANK", "0") == "0"
    dataset = load_dataset(source, **read_options)
    if is_main_rank:
        click.echo(dataset.describe(), err=True)
    runs = train(dataset, **options, progress=True)
    if is_main_rank:
        click.echo(render_runs(runs, output_format), nl=False)
