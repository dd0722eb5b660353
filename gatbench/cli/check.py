"""The `gatbench check` command."""

from typing import Any

import click
from click.core import ParameterSource

from gatbench.cli.compare import check_model_options
from gatbench.cli.compare import command as compare_command
from gatbench.cli.measure_options import POSITIVE

# The parameters of `compare` that this command redefines, or that select outputs or a ranking's stopping rule.
OMITTED_OPTIONS = ("datasets", "budget", "out", "format_", "profile", "profile_directory", "limits", "precision")


@click.command()
@click.argument("base")
@click.argument("new", default="HEAD")
@click.option(
    "--threshold",
    type=click.FloatRange(0, 10),
    default=0.1,
    help="The smallest relative increase in time or memory that is a regression: 0.1 is 10 %.",
)
@click.option("--allow-missing", is_flag=True, help="Pass even if NEW lacks cases that were ok in BASE.")
@click.option("--measure", is_flag=True, help="Measure the commits BASE and NEW now. The options below need it.")
@click.option("--dataset", "datasets", multiple=True, help="The name or path of a data set. Repeatable.")
@click.option("--budget", type=POSITIVE, help="Seconds per row after which no process is added.  [default: 15]")
@click.pass_context
def command(
    ctx: click.Context, base: str, new: str, threshold: float, allow_missing: bool, measure: bool, **options: Any
) -> None:
    """Exit 1 if NEW is slower, larger or less correct than BASE. NEW defaults to HEAD.

    With --measure, both are commits of the current repository, which are measured in interleaved rounds. The
    repository's gatbench.toml, if it has one, replaces the defaults of the options that say what to measure.

    Otherwise each is a file of rows saved by compare, or a commit that asv has measured.
    A slowdown that the DGL or PyG baselines share is reported as unsure, and does not fail the check.
    Runs from different machines or on different data are rejected, with exit status 2.
    """
    from gatbench.report import check_regressions, find_row_file
    from gatbench.rows import read_rows

    options = {name: options[name] for name in options if ctx.get_parameter_source(name) is not ParameterSource.DEFAULT}
    if measure and allow_missing:
        raise click.UsageError(
            "--allow-missing does not apply to --measure, which gives each case a row at both commits."
        )
    if measure:
        from gatbench.tracking.commit_check import check_commits

        if "model" in options:
            check_model_options()
        result = check_commits(base, new, threshold, **_collect_read_options(options))
    elif options:
        flags = ", ".join(option.opts[0] for option in ctx.command.params if option.name in options)
        raise click.UsageError(f"{flags} can be used only with --measure.")
    else:
        base_rows, new_rows = read_rows(find_row_file(base)), read_rows(find_row_file(new))
        result = check_regressions(base_rows, new_rows, threshold, allow_missing)
    click.echo(result)
    raise SystemExit(1 if result.regression_count else 0)


def _collect_read_options(options: dict[str, Any]) -> dict[str, Any]:
    """Move the options for reading a data set, whose names start with "read_", to the entry `read_options`."""
    read_options = {name.removeprefix("read_"): value for name, value in options.items() if name.startswith("read_")}
    other_options = {name: value for name, value in options.items() if not name.startswith("read_")}
    return other_options | ({"read_options": read_options} if read_options else {})


command.params += [option for option in compare_command.params if option.name not in OMITTED_OPTIONS]
