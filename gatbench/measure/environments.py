"""Prepares the fork servers of a run, and describes the software in each of its environments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gatbench.errors import GatbenchError
from gatbench.implementations import Implementation
from gatbench.measure.resume import compute_environment_fingerprint
from gatbench.measure.settings import DeviceInfo, probe_device
from gatbench.runtime.host import describe_versions, get_gatbench_version
from gatbench.workers import CURRENT_ENVIRONMENT, Environment, WorkerError, WorkerPool

HARNESS_MODULE = "gatbench.measure"


class EnvironmentInfo(NamedTuple):
    """The result of `probe_environment`.

    Attributes:
        columns: The columns in which its rows differ from those of the current environment.
        fingerprint: The result of `compute_environment_fingerprint` in another interpreter, and otherwise "".
    """

    columns: dict[str, str]
    fingerprint: str = ""


def start_servers(pool: WorkerPool, implementations: Sequence[Implementation]) -> list[Environment]:
    """Start a fork server for each environment of `implementations`, and return those environments."""
    environments = list(dict.fromkeys(implementation.environment for implementation in implementations))
    for environment in environments:
        libraries = _list_preloaded_libraries([item for item in implementations if item.environment == environment])
        pool.start_server(environment, [HARNESS_MODULE, *libraries])
    return environments


def probe_environment(pool: WorkerPool, environment: Environment) -> EnvironmentInfo:
    """Return the library versions, the commit and the fingerprint of `environment`.

    Raises:
        GatbenchError: Workers cannot run in it.
    """
    if environment == CURRENT_ENVIRONMENT:
        return EnvironmentInfo({})
    factory = pool.select_environment(environment)
    try:
        columns = {"versions": factory.call_function(describe_versions, get_gatbench_version())}
        fingerprint = factory.call_function(compute_environment_fingerprint) if environment.python else ""
    except WorkerError as error:
        raise GatbenchError(f"Cannot run workers in {environment}. {error}") from None
    if environment.checkout:
        columns["commit"] = environment.checkout.commit
    return EnvironmentInfo(columns, fingerprint)


def probe_device_in(pool: WorkerPool, environment: Environment, device: torch.device) -> DeviceInfo:
    """Return `probe_device` of `device` in `environment`, whose fork server may be restarted without libraries.

    Raises:
        GatbenchError: Workers in `environment` cannot use `device`.
    """
    try:
        return pool.select_environment(environment).call_function(probe_device, str(device))
    except WorkerError:  # if a preloaded library initialises CUDA on import, forked workers cannot use CUDA
        pool.start_server(environment, [HARNESS_MODULE])
    try:
        return pool.select_environment(environment).call_function(probe_device, str(device))
    except WorkerError as error:
        raise GatbenchError(f"Workers in {environment} cannot use device={str(device)!r}. {error}") from None


def _list_preloaded_libraries(implementations: list[Implementation]) -> list[str]:
    """Return the libraries that the fork server imports, so that no worker has to."""
    sources = {implementation.source for implementation in implementations}
    is_needed = {
        "torch._dynamo": True,  # torch's optimizers import it
        "dgl": any(implementation.is_plugin or implementation.uses_dgl for implementation in implementations),
        "numba": True,
        "torch_geometric": bool(sources & {"pyg", "pyg_compiled"}),
        "torch._inductor.compile_fx": "pyg_compiled" in sources,
    }
    return [name for name in is_needed if is_needed[name]]
