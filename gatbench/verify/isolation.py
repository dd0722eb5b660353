"""Runs the conformance suite in worker processes, so that a crash or a timeout of a kernel becomes a fault."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import product

import torch
from tqdm import tqdm

from gatbench.errors import InputError, Unsupported
from gatbench.implementations import Implementation, find_implementations
from gatbench.runtime.devices import find_device
from gatbench.runtime.validation import check_choice
from gatbench.scores import SCORES
from gatbench.variants.registry import VARIANTS
from gatbench.verify.cases import Capabilities, Case
from gatbench.verify.checks import Candidate
from gatbench.verify.results import DEVICE_LOST, Mismatch, Outcome, Verdict
from gatbench.verify.suite import Dtypes, parse_dtypes, run_suite, verify
from gatbench.workers import Worker, WorkerError, WorkerPool

# torch's deterministic mode imports Inductor's configuration, which every new worker would otherwise load again.
PRELOADED_MODULES = ("gatbench.verify", "torch._inductor.config")
CAUSES_BY_STATUS = {
    "timeout": "It hangs, or compiles for longer than --timeout.",
    "out_of_memory": "It exhausts the memory.",
}


class _RemoteCandidate:
    """A proxy for a `Candidate` in a worker. After a crash, the case fails and the next one gets a new worker."""

    def __init__(self, pool: WorkerPool, variant: str, device: str, score: str) -> None:
        self._pool, self._arguments = pool, (variant, device, score)
        self._worker: Worker[Candidate] | None = None
        self._import_failure: Mismatch | None = None
        self._capabilities = Capabilities()
        self._start_worker()

    def _start_worker(self) -> None:
        """Load the implementation in a new worker. `InputError` and `Unsupported` propagate as from `Candidate`."""
        try:
            self._worker = self._pool.start_worker(Candidate, *self._arguments)
            self._capabilities = self._worker.call_remote(Candidate.get_capabilities)
        except WorkerError as error:
            if error.bad_input:
                raise InputError(error.reason) from error
            if error.status == "unsupported":
                raise Unsupported(error.reason) from error
            cause = "It fails while it is being imported."
            self._import_failure = Mismatch(error.status, error.reason, cause, is_fatal=True)

    def get_capabilities(self) -> Capabilities:
        """Return the optional parts of the kernel contract that the implementation offers."""
        return self._capabilities

    def check(self, case: Case) -> Outcome:
        """Return the outcome of `case`, which is a `Mismatch` if the worker crashes or times out."""
        if self._worker is None and self._import_failure is None:
            self._start_worker()
        if self._worker is None or self._import_failure is not None:
            return self._import_failure
        try:
            outcome = self._worker.call_remote(Candidate.check, case)
        except WorkerError as error:
            cause = CAUSES_BY_STATUS.get(error.status, "")
            outcome = Mismatch(error.status, error.reason, cause, is_fatal=bool(cause), kills_worker=True)
        if isinstance(outcome, Mismatch) and outcome.subject == DEVICE_LOST:  # a new process gets a new CUDA context
            outcome = replace(outcome, cause="", is_fatal=False, kills_worker=True)
        if isinstance(outcome, Mismatch) and outcome.kills_worker:
            self.close()
        return outcome

    def close(self) -> None:
        """Kill the worker, if there is one."""
        if self._worker is not None:
            self._worker.close()
        self._worker = None


def verify_in_workers(
    variants: Iterable[str] = (),
    scores: Iterable[str] = ("gat",),
    device: str = "cpu",
    dtypes: Dtypes = None,
    *,
    quick: bool = False,
    forward_only: bool = False,
    timeout: float = 120,
) -> Iterator[Verdict]:
    """Run `verify` for each implementation and score in a worker process. A terminal shows a progress bar.

    Args:
        variants: The names of variants, baselines or plug-ins. An empty iterable selects the four variants.
        scores: The names of the scores.
        device: "cpu", "cuda" or "cuda:N".
        dtypes: As for `verify`.
        quick: As for `verify`.
        forward_only: As for `verify`.
        timeout: The seconds that one case may take, including compilation.
    Yields:
        One verdict for each implementation and score, as soon as it is complete.
    Raises:
        InputError: An argument is invalid, or a plug-in cannot be loaded.
        Unsupported: After the last verdict, if no implementation was available, so that nothing was checked.
    """
    names = [implementation.name for implementation in find_implementations(list(dict.fromkeys(variants)) or VARIANTS)]
    scores = [check_choice("score", score, SCORES) for score in dict.fromkeys(scores)]
    torch_dtypes, is_cuda = parse_dtypes(dtypes), find_device(device).type == "cuda"
    is_any_available = False
    with closing(WorkerPool(PRELOADED_MODULES, torch.get_num_threads(), is_cuda, timeout)) as pool:
        for name, score in product(names, scores):
            verdict = Verdict(name, score, device, forward_only=forward_only)
            try:
                candidate = _RemoteCandidate(pool, name, device, score)
            except Unsupported as error:
                verdict.load_error = str(error)
            else:
                is_any_available = True
                with (
                    closing(candidate),
                    tqdm(desc=f"{name} ({score})", unit=" cases", leave=False, disable=None) as progress_bar,
                ):
                    run_suite(verdict, candidate, torch_dtypes, quick, report_progress=progress_bar.update)
            yield verdict
    if not is_any_available:
        raise Unsupported(f"Nothing was verified: none of the implementations ({', '.join(names)}) is available.")


def verify_implementation(implementation: Implementation, score: str, device: str, quick: bool) -> tuple[bool, str]:
    """Run `verify` before a benchmark. Call it in a worker, because it imports the implementation.

    Args:
        implementation: The implementation to load.
        score: The name of the score.
        device: "cpu", "cuda" or "cuda:N".
        quick: As for `verify`.
    Returns:
        Whether no case failed, and the text of the verdict. An implementation that supports no case does not fail.
    Raises:
        Unsupported: A library that the implementation needs is missing or fails to load.
    """
    verdict = verify(implementation.load(), score, device, quick=quick)
    verdict.variant = implementation.name
    if not verdict.passed and not verdict.faults:
        return True, f"{implementation.name} is not available: {verdict.load_error or ' '.join(verdict.skipped)}"
    return verdict.passed, str(verdict)
