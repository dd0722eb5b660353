"""Runs every case of the conformance suite, and diagnoses each distinct failure."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch

from gatbench.errors import Unsupported
from gatbench.runtime.devices import DTYPES
from gatbench.runtime.validation import check_choice, check_positive
from gatbench.scores import SCORES
from gatbench.variants.registry import Attend, get_display_name
from gatbench.verify.case_generation import generate_cases, select_forward_cases
from gatbench.verify.cases import Capabilities, Case, format_dtype
from gatbench.verify.checks import Candidate
from gatbench.verify.diagnosis import CheckCase, find_cause
from gatbench.verify.results import Fault, Mismatch, Outcome, Skip, Verdict
from gatbench.verify.shrink import shrink_graph

MAX_FAULTS = 3

type Dtypes = Iterable[str | torch.dtype] | str | torch.dtype | None


class CaseChecker(Protocol):
    """A `Candidate`, or a proxy for one in a worker process."""

    def get_capabilities(self) -> Capabilities:
        """Return the optional parts of the kernel contract that the implementation offers."""

    def check(self, case: Case) -> Outcome:
        """Return the outcome of `case`."""


def verify(
    variant: str | Attend,
    score: str = "gat",
    device: str | torch.device = "cpu",
    dtypes: Dtypes = None,
    *,
    quick: bool = False,
    forward_only: bool = False,
    max_faults: int = MAX_FAULTS,
) -> Verdict:
    """Check the output and every gradient of an implementation against the float64 reference, in this process.

    With the `gat` score, the implementation's `attend_layer` operator is checked too, if it has one. The cases
    of an edge keyword that the implementation does not declare are skipped.

    Args:
        variant: The name of a variant, a baseline or a plug-in, or an `attend` function.
        score: "gat", "const", "gatv2", "mlp" or "dot".
        device: "cpu", "cuda" or "cuda:N". The reference always runs on the CPU.
        dtypes: One or more of float32, float64, float16 and bfloat16, as names or torch dtypes. None selects all.
        quick: Whether to run only one small case of each kind, for an interpreter or a sanitizer.
        forward_only: Whether to check only the outputs, under `torch.no_grad` and without dropout.
        max_faults: The number of distinct causes after which the run ends.
    Returns:
        The verdict, which is true if the implementation passed.
    Raises:
        InputError: An argument is invalid, or the plug-in cannot be loaded.
    """
    check_choice("score", score, SCORES)
    check_positive("max_faults", max_faults)
    torch_dtypes = parse_dtypes(dtypes)
    name = get_display_name(variant)
    verdict = Verdict(name, score, str(device), forward_only=forward_only)
    try:
        candidate = Candidate(variant, str(device), score)
    except Unsupported as error:
        verdict.load_error = str(error)
        return verdict
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        run_suite(verdict, candidate, torch_dtypes, quick, max_faults)
    return verdict


def parse_dtypes(dtypes: Dtypes) -> list[torch.dtype]:
    """Convert the `dtypes` argument of `verify` to a list of distinct torch dtypes.

    Raises:
        InputError: A dtype is not in `DTYPES`.
    """
    requested = [dtypes] if isinstance(dtypes, str | torch.dtype) else list(dtypes or DTYPES)
    names = dict.fromkeys(format_dtype(dtype) if isinstance(dtype, torch.dtype) else dtype for dtype in requested)
    return [DTYPES[check_choice("dtype", name, DTYPES)] for name in names]


def run_suite(
    verdict: Verdict,
    checker: CaseChecker,
    dtypes: Sequence[torch.dtype],
    quick: bool,
    max_faults: int = MAX_FAULTS,
    report_progress: Callable[[], object] = lambda: None,
) -> None:
    """Run the cases for `verdict.score` and `verdict.forward_only`, and record their outcomes in `verdict`.

    Args:
        verdict: An empty verdict.
        checker: Runs the implementation on a case.
        dtypes: The dtypes to check.
        quick: Whether to run only one small case of each kind.
        max_faults: The number of distinct causes after which the remaining cases are not run.
        report_progress: Called after each case.
    """
    is_stopped, capabilities = False, checker.get_capabilities()
    is_keyword_skipped: dict[str, bool] = {}
    for dtype in dtypes:
        # The shapes vary in the first dtype that the kernel supports, which may be a half-precision one.
        is_primary_dtype = not (verdict.right_with_edges or verdict.wrong)
        if is_primary_dtype:
            is_keyword_skipped.clear()
        cases = generate_cases(verdict.score, dtype, capabilities, quick, is_primary_dtype, is_keyword_skipped)
        for case in select_forward_cases(cases) if verdict.forward_only else cases:
            if is_stopped:
                verdict.not_run += 1
                continue
            outcome = checker.check(case)
            for name in case.edge_keywords:
                is_keyword_skipped.setdefault(name, isinstance(outcome, Skip))
            is_stopped = _record_outcome(verdict, checker.check, case, outcome) or len(verdict.faults) >= max_faults
            report_progress()


def _record_outcome(verdict: Verdict, check_case: CheckCase, case: Case, outcome: Outcome) -> bool:
    """Add the `outcome` of `case` to `verdict`, and return whether the run must end."""
    if outcome is None:
        verdict.right += 1
        verdict.right_with_edges += case.graph.num_edges > 0
    elif isinstance(outcome, Skip):
        verdict.skipped[outcome.reason] += 1
    else:
        verdict.wrong += 1
        return _record_fault(verdict, check_case, case, outcome)
    return False


def _record_fault(verdict: Verdict, check_case: CheckCase, case: Case, mismatch: Mismatch) -> bool:
    """Diagnose `mismatch`, add a fault to `verdict` if its cause is new, and return whether the run must end."""
    known_causes = {fault.cause for fault in verdict.faults}
    if not mismatch.is_fatal and mismatch.cause not in known_causes:
        case, mismatch = find_cause(check_case, case, mismatch)
    if mismatch.cause not in known_causes:
        if not mismatch.is_fatal:
            case, mismatch = shrink_graph(check_case, case, mismatch)
        verdict.faults.append(Fault(case, mismatch.symptom, mismatch.cause, is_shrunk=not mismatch.is_fatal))
    return mismatch.is_fatal or mismatch.kills_worker
