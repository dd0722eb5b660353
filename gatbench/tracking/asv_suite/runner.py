"""Makes the requested calls of `compare`, `compare_model` and `train`."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gatbench
from gatbench.errors import GatbenchError, InputError

from .request import REQUEST_FILE, Call, Record, Request, RowsByCase

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def open_request() -> Iterator[Request]:
    """Load the plug-in's request, and send gatbench's progress messages to stderr.

    Yields:
        The request for this `setup_cache` call.

    Raises:
        SystemExit: The body raised `GatbenchError`, for example for an unknown variant.
    """
    logging.basicConfig(format="%(message)s")
    for name in ("gatbench", __name__):
        logging.getLogger(name).setLevel(logging.INFO)
    try:
        yield Request.from_json(Path(REQUEST_FILE).read_text())
    except GatbenchError as error:
        raise SystemExit(f"Error: {error}") from None


def measure_steps(request: Request) -> RowsByCase:
    """Check and time the kernels and models of `request`.

    Returns:
        One row for each case. The cases of an unavailable data set or device are omitted.

    Raises:
        GatbenchError: A variant, model, stage, device or option is invalid.
    """
    rows: RowsByCase = {}
    for call in request.calls:
        if call.function == "train" or not _is_device_available(call.options["device"]):
            continue
        try:
            records = _measure_call(request, call)
        except InputError as error:
            if not call.is_optional:
                raise
            logger.warning("Skipping %s (%s): %s", call.label, "; ".join(call.stage_labels.values()), error)
            continue
        for row in records:
            rows[call.label, row["variant"], call.stage_labels[row["stage"]], call.options["device"]] = row
    return rows


def measure_training(request: Request) -> list[Record]:
    """Return one training run for each seed, or none if `request` has no training or its data set is unavailable."""
    for call in request.calls:
        if call.function == "train" and (dataset := _load_dataset(request.repository, call.source)) is not None:
            from gatbench.training import train

            return train(dataset, **call.options).to_dict("records")
    return []


def _measure_call(request: Request, call: Call) -> list[Record]:
    """Return the rows of a `compare` or `compare_model` call."""
    if call.function == "compare_model":
        if not hasattr(gatbench, "compare_model"):
            raise InputError("This commit of gatbench has no compare_model.")
        with contextlib.chdir(request.checkout):
            return gatbench.compare_model(call.source, out=request.journal_path, **call.options).to_dict("records")
    has_edge_features = "edge_features" in call.options
    if has_edge_features and "edge_features" not in inspect.signature(gatbench.compare).parameters:
        raise InputError("This commit of gatbench has no edge features.")
    if (dataset := _load_dataset(request.repository, call.source, has_edge_features)) is None:
        return []
    return gatbench.compare(dataset, out=request.journal_path, **call.options).to_dict("records")


@functools.cache
def _is_device_available(device: str) -> bool:
    """Return False, and log the reason, for a CUDA device on a machine without one."""
    import torch

    if device.startswith("cuda") and not torch.cuda.device_count():
        logger.warning("Skipping %s: torch %s detects no GPU.", device, torch.__version__)
        return False
    return True


@functools.lru_cache(maxsize=1)  # the calls of one data set are consecutive
def _load_dataset(repository: str, source: str, read_edge_features: bool = False) -> Any:
    """Load the data set `source`. If that fails, log the reason and return None."""
    options = {"read_edge_features": True} if read_edge_features else {}  # older commits lack the keyword
    try:
        # Only while loading: workers started in this directory could import the working tree's code.
        with contextlib.chdir(repository):
            return gatbench.load_dataset(source, **options)
    except GatbenchError as error:
        logger.warning("Skipping %s: %s", source, error)
        return None
