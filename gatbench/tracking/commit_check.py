"""`gatbench check --measure`: measures two commits of the current repository in interleaved rounds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from gatbench.errors import InputError
from gatbench.implementations import Variants
from gatbench.implementations.baselines import BASELINES
from gatbench.measure import compare
from gatbench.measure.model_comparison import compare_model
from gatbench.measure.model_steps import MODEL_STAGES
from gatbench.measure.runner import CommitPair
from gatbench.measure.workload import MeasurementConfig, check_stages
from gatbench.report.regressions import CheckResult, check_regressions
from gatbench.tracking.checkouts import open_checkouts
from gatbench.tracking.config import BASELINE_LIBRARIES, CONFIG_FILE, TrackingConfig, read_tracking_config
from gatbench.tracking.sources import FILE_SOURCE, find_kernel_files, run_git
from gatbench.variants.registry import split_label
from gatbench.workers import Environment

DEFAULT_BUDGET = 15.0  # seconds per row. Only an undecided case uses it up, and it must outlast a burst of load.
MODEL_OPTIONS = ("variants", "stages", "device", "dtype", "threads", "captured", *vars(MeasurementConfig()))

type Call = Callable[..., pd.DataFrame]  # takes the keyword `commits`


def check_commits(
    base: str,
    new: str = "HEAD",
    threshold: float = 0.1,
    *,
    datasets: Sequence[Any] = (),
    variants: Sequence[str] = (),
    model: str | None = None,
    **options: Any,
) -> CheckResult:
    """Measure two commits of the git repository in the working directory, and compare them. docs/check.md has details.

    Args:
        base: The commit before a change.
        new: The commit after it.
        threshold: The smallest relative increase in time or memory that is a regression: 0.1 is 10 %.
        datasets: Sources for `load_dataset`. Both commits get the same data.
        variants: Names or plug-ins, as strings. With `model`, the variants of `compare_model`.
        model: `file.py:build`, to measure that model in place of any kernel.
        options: Other keywords of `compare`. Like the three before, they default to the repository's `gatbench.toml`.

    Returns:
        The verdict of each case.

    Raises:
        InputError: An argument is invalid, there is nothing to measure, or no case could be compared.
        GatbenchError: Workers cannot start at one of the commits.
    """
    if "stages" in options:
        options["stages"] = check_stages(options["stages"])
    repository = Path(run_git(Path.cwd(), "rev-parse", "--show-toplevel")).resolve()
    config = read_tracking_config(repository) or TrackingConfig(variants=tuple(find_kernel_files(repository)))
    if model is not None:
        calls = list(_list_model_calls({model: model}, config, options | {"variants": variants}))
    elif variants:
        calls = list(_list_kernel_calls(list(variants), datasets, config, repository, options))
    else:
        sources = _resolve_sources(_omit_unchanged_baselines(config, repository), repository)
        calls = list(_list_kernel_calls(sources, datasets, config, repository, options))
        if stages := [stage for stage in options.get("stages", config.stages) if stage in MODEL_STAGES]:
            calls += _list_model_calls(
                _resolve_sources(config.models, repository), config, options | {"stages": stages}
            )
    if not calls:
        raise InputError(f"There is nothing to measure. Pass --variant or --model, or set them in {CONFIG_FILE}.")
    with open_checkouts(repository, [base, new], config.import_paths) as (base_checkout, new_checkout):
        frames = [call(commits=CommitPair(base_checkout, new_checkout, threshold)) for call in calls]
        is_gatbench = Environment(checkout=base_checkout).package_directory.is_relative_to(base_checkout.directory)
    rows = pd.concat(frames, ignore_index=True)
    is_new = rows.index % 2 == 1
    result = check_regressions(rows[~is_new], rows[is_new], threshold, is_interleaved=True)
    if not result.regression_count:
        _check_any_timed(rows[is_new], new)
        if is_gatbench:  # its workers may have rejected every request
            _check_any_timed(rows[~is_new], base, " The commit may be too old for --measure.")
    return result


def _omit_unchanged_baselines(config: TrackingConfig, repository: Path) -> list[str]:
    """Return `config.variants` without the baselines of libraries outside `repository`. They only measure the load."""
    return [
        source
        for source in config.variants
        if source not in BASELINES
        or any(
            (repository / path / BASELINE_LIBRARIES[BASELINES[source].library]).is_dir() for path in config.import_paths
        )
    ]


def _resolve_sources(sources: Sequence[str], repository: Path) -> dict[str, str]:
    """Return each of `sources` by its label, with a file's path made absolute."""
    return {
        label: str(repository / Path(source).expanduser()) if FILE_SOURCE.fullmatch(source) else source
        for label, source in map(split_label, sources)
    }


def _list_kernel_calls(
    sources: Variants, datasets: Sequence[Any], config: TrackingConfig, repository: Path, options: dict[str, Any]
) -> Iterator[Call]:
    """Yield the calls of `compare` on `sources`, with `options` and, for the other keywords, the values of `config`."""
    datasets = datasets or [
        str(repository / name) if (repository / name).exists() else name for name in config.datasets
    ]
    options = {"stages": ("train",) if options.get("fanout") else config.full_batch_stages} | options
    value_lists: dict[str, Sequence[Any]] = {
        "score": config.scores,
        "dtype": config.dtypes,
        "edge_features": [count or None for count in config.edge_features],  # None admits `--edge-columns`
    }
    if sources and datasets and options["stages"]:
        for call_options in _expand_options(options, value_lists, config):
            yield partial(compare, list(datasets), sources, **call_options)


def _list_model_calls(sources: dict[str, str], config: TrackingConfig, options: dict[str, Any]) -> Iterator[Call]:
    """Yield the calls of `compare_model` on `sources`, which are keyed by label, with those `options` that it takes."""
    options = {"stages": [stage for stage in config.stages if stage in MODEL_STAGES]} | options
    options = {name: value for name, value in options.items() if name in MODEL_OPTIONS}
    for (label, source), call_options in itertools.product(sources.items(), _expand_options(options, {}, config)):
        yield partial(compare_model, source, name=label, **call_options)


def _expand_options(
    options: dict[str, Any], value_lists: dict[str, Sequence[Any]], config: TrackingConfig
) -> Iterator[dict[str, Any]]:
    """Yield `options` with each combination of the available devices and the `value_lists` that it does not set."""
    devices = [name for name in config.devices if name == "cpu" or torch.cuda.device_count()]
    value_lists = {"device": devices or config.devices, **value_lists}  # if none is available, the call reports it
    value_lists = {name: values for name, values in value_lists.items() if name not in options}
    defaults = {"budget": config.budget or DEFAULT_BUDGET, "threads": config.threads}
    for values in itertools.product(*value_lists.values()):
        yield defaults | dict(zip(value_lists, values, strict=True)) | options


def _check_any_timed(rows: pd.DataFrame, revision: str, hint: str = "") -> None:
    """Raise InputError with the first failure if none of `rows`, the rows of `revision`, has status "ok"."""
    if not (rows["status"] == "ok").any():
        row = next(rows.itertuples())
        raise InputError(f"Nothing was timed at {revision}. {row.variant} is {row.status}: {row.reason}{hint}")
