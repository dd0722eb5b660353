"""Points asv's discovery at the installed benchmark suite, with the parameters of the repository's configuration."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asv.benchmarks import Benchmarks
from asv.util import UserError

from gatbench.errors import InputError
from gatbench.tracking import asv_suite
from gatbench.tracking.asv_suite.request import PARAMETERS_VARIABLE
from gatbench.tracking.config import CONFIG_FILE, TrackingConfig, read_tracking_config
from gatbench.tracking.plan import list_parameters


def load_config() -> TrackingConfig:
    """Return the configuration in asv's working directory, or raise UserError if it is missing or invalid."""
    try:
        config = read_tracking_config(Path.cwd())
        if config is None:
            raise InputError(f"There is no {CONFIG_FILE} in {Path.cwd()}. Run `gatbench asv-init` to create it.")
        list_parameters(config)
    except InputError as error:
        raise UserError(str(error)) from None
    return config


def discover_benchmarks(discover: Callable[..., Benchmarks], conf: Any, *arguments: Any, **options: Any) -> Benchmarks:
    """Return the benchmarks that have configured cases. The list that asv saves also has the others.

    Args:
        discover: asv's `Benchmarks.discover`.
        conf: asv's configuration. Its `benchmark_dir` is replaced.
        *arguments: The remaining arguments of `discover`.
        **options: The keywords of `discover`.
    """
    parameters = list_parameters(load_config())
    os.environ[PARAMETERS_VARIABLE] = json.dumps(parameters)
    conf.benchmark_dir = str(Path(asv_suite.__file__).resolve().parent)
    benchmarks = discover(conf, *arguments, **options)
    return benchmarks.filter_out({name for name in benchmarks if name.split(".")[1] not in parameters})
