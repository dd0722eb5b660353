"""`gatbench asv-init`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from gatbench.errors import InputError


@click.command("asv-init")
@click.option(
    "--variant",
    "variants",
    multiple=True,
    metavar="[NAME=]VARIANT",
    help="A variant, a baseline or path/to/kernel.py:attend.  "
    "[default: each committed file that defines attend, and the installed baselines]",
)
@click.option(
    "--model", "models", multiple=True, metavar="[NAME=]FILE.py:build", help="build() returns (model, inputs)."
)
@click.option("--dataset", "datasets", multiple=True, help="A name or a path.  [default: cora-like, ppi-like]")
@click.option("--stage", "stages", multiple=True, help="A stage of compare.  [default: attention, train]")
@click.option("--score", "scores", multiple=True, help="An attention score.  [default: gat]")
@click.option("--dtype", "dtypes", multiple=True, help="A floating-point type.  [default: float32]")
@click.option("--edge-features", multiple=True, type=click.IntRange(0), help="Features of each edge.  [default: 0]")
@click.option("--device", "devices", multiple=True, help="A device.  [default: cpu, cuda]")
@click.option(
    "--budget", type=click.FloatRange(0, min_open=True), help="Seconds for each case.  [default: as for compare]"
)
@click.option("--threads", type=click.IntRange(1), help="CPU threads.  [default: as for compare]")
def command(**options: Any) -> None:
    """Set up asv to track the current git repository's kernels and models.

    Writes gatbench.toml, which lists the cases, and asv.conf.json. Existing files are never changed. Each option but
    --budget and --threads is repeatable, and every combination is measured.
    """
    from gatbench.tracking import read_tracking_config
    from gatbench.tracking.initialization import SECOND_ASV_CONFIG_FILE, initialize_tracking
    from gatbench.tracking.sources import make_relative, run_git

    repository = Path(run_git(Path.cwd(), "rev-parse", "--show-toplevel"))
    settings = {name: value for name, value in options.items() if value}
    if settings:
        _check_names(settings)
    for name in settings.keys() & {"variants", "models"}:
        settings[name] = [make_relative(source, repository) for source in settings[name]]
    if "datasets" in settings:
        settings["datasets"] = [_make_dataset_relative(source, repository) for source in settings["datasets"]]
    remote_url = run_git(repository, "config", "--default", "", "remote.origin.url")
    files = initialize_tracking(repository, settings, remote_url)

    for path in (repository / "gatbench.toml", files.asv_config_path):
        click.echo(f"{'Created' if path in files.created_paths else 'Kept'} {os.path.relpath(path)}")
    config = read_tracking_config(repository)
    if config is not None and (config.variants or config.models):
        click.echo(f"Tracking {', '.join([*config.variants, *config.models])}")
    else:
        click.echo("Nothing is tracked yet. Commit a file that defines `attend`, or list models in gatbench.toml.")
    flag = f" --config {SECOND_ASV_CONFIG_FILE}" if files.asv_config_path.name == SECOND_ASV_CONFIG_FILE else ""
    steps = {
        **({} if find_spec("asv") else {'pip install "gatbench[asv]"': "install asv"}),
        f"asv run{flag}": "measure the last commit",
        "gatbench check HEAD~1": "compare it with its parent, once both are measured",
        f"asv publish{flag}": "write the history as a web site",
    }
    click.echo(f"\nNext, in {repository}:")
    for step, description in steps.items():
        click.echo(f"  {step:<{max(map(len, steps))}}  # {description}")


def _check_names(settings: dict[str, Any]) -> None:
    """Raise InputError if `settings` has an unknown variant, stage, score or dtype, or a model without a path."""
    from gatbench.implementations import find_implementations
    from gatbench.measure.workload import ALL_STAGES
    from gatbench.runtime.devices import DTYPES
    from gatbench.runtime.validation import check_choice
    from gatbench.scores import SCORES
    from gatbench.tracking.config import ASV_ONLY_STAGES
    from gatbench.variants.registry import split_label

    for name, choices in {"stage": (*ALL_STAGES, *ASV_ONLY_STAGES), "score": SCORES, "dtype": DTYPES}.items():
        for value in settings.get(f"{name}s", ()):
            check_choice(name, value, choices)
    if "variants" in settings:
        find_implementations(dict(map(split_label, settings["variants"])))
    for source in settings.get("models", ()):
        if ":" not in source and not source.endswith(".py"):
            raise InputError(f"--model must be path/to/model.py:build, got {source!r}.")


def _make_dataset_relative(source: str, repository: Path) -> str:
    """Return an existing path relative to `repository`, or absolute if it is outside. Return a name unchanged."""
    from gatbench.tracking.sources import shorten_path

    return shorten_path(Path(source), repository) if os.path.exists(source) else source
