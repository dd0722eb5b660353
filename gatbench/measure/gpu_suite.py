"""`gatbench gpu`: the conformance suite and the default workloads in one run, with concurrent start-up."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd

from gatbench.implementations import Implementation, Variants
from gatbench.measure.comparison import load_default_dataset, load_distinct_datasets, plan_workloads
from gatbench.measure.runner import open_runner
from gatbench.measure.workload import StepOptions, check_stages
from gatbench.runtime.validation import check_choice
from gatbench.training.recipes import find_recipe
from gatbench.verify.isolation import verify_implementation
from gatbench.workers import WorkerError

logger = logging.getLogger(__name__)

DEFAULT_DATASETS = ("cora", "ppi", "ogbn-arxiv")
DEFAULT_STAGES = ("train", "attention", "inference")


def run_gpu_suite(
    datasets: Sequence[Any] = (),
    variants: Variants | None = None,
    stages: Sequence[str] | None = None,
    *,
    verify: str = "full",
    captured: bool = True,
    score: str = "gat",
    edge_features: int | None = None,
    dtype: str = "float32",
    device: str = "cuda",
    **runner_options: Any,
) -> tuple[pd.DataFrame, list[str]]:
    """Run the conformance suite on the variants and plug-ins while kernels compile, then measure every workload.

    Args:
        datasets: Sources for `load_dataset`. Empty selects `DEFAULT_DATASETS`.
        variants: As in `compare`.
        stages: None selects `DEFAULT_STAGES`.
        verify: How much of the conformance suite to run: "full", "quick" or "none".
        captured: Whether to add each training step replayed from a CUDA graph. Ignored on the CPU.
        score: As in `compare`.
        edge_features: As in `compare`.
        dtype: As in `compare`.
        device: As in `compare`.
        runner_options: Other keywords of `open_runner`.

    Returns:
        The rows, and the names of the implementations that failed the conformance suite. An implementation that is
        unsupported here, for example because its library does not load, has not failed.

    Raises:
        InputError: An argument is invalid.
    """
    check_choice("verify", verify, ("full", "quick", "none"))
    stages = check_stages(stages or DEFAULT_STAGES)
    options = StepOptions(score=score, edge_features=edge_features, dtype=dtype)
    with open_runner(variants, device=device, **runner_options) as runner:
        workloads = []
        for dataset in load_distinct_datasets(datasets or map(load_default_dataset, DEFAULT_DATASETS), edge_features):
            workloads += plan_workloads(runner, dataset, find_recipe(dataset.recipe), stages, options)
        if captured and runner.device.type == "cuda":
            workloads += [workload.to_captured() for workload in workloads if workload.stage == "train"]
        # Sort by stage, so that an interrupted run has the training step of every data set.
        workloads.sort(key=lambda workload: stages.index(workload.stage))
        verified = [
            implementation
            for implementation in runner.implementations
            if verify != "none" and implementation.baseline is None and not implementation.is_ablation
        ]
        logger.info(f"Verifying {', '.join(implementation.name for implementation in verified) or 'nothing'}.")

        def verify_in_worker(implementation: Implementation) -> tuple[bool, str]:
            return runner.pool.select_environment(implementation.environment).call_function(
                verify_implementation, implementation, score, str(runner.device), verify == "quick"
            )

        tasks = [partial(verify_in_worker, implementation) for implementation in verified]
        failed_names = _collect_failures(verified, runner.compile_ahead(workloads, tasks))
        return runner.measure_workloads(workloads), failed_names


def _collect_failures(
    implementations: Sequence[Implementation], result_getters: Sequence[Callable[[], tuple[bool, str]]]
) -> list[str]:
    """Log each result of `verify_implementation`, and return the names of the implementations that failed."""
    failed_names = []
    for implementation, get_result in zip(implementations, result_getters, strict=True):
        name = implementation.name
        try:
            passed, message = get_result()
        except WorkerError as error:
            passed = error.status == "unsupported"
            message = f"{name} is not available: {error}" if passed else f"FAIL {name}: {error}"
        logger.log(logging.INFO if passed else logging.ERROR, message)
        if not passed:
            failed_names.append(name)
    return failed_names
