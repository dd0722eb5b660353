"""Checks a kernel against the reference on one case."""

import math
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from gatbench.implementations import find_implementations
from gatbench.runtime.devices import find_device
from gatbench.variants.kernel import Kernel
from gatbench.variants.registry import Attend
from gatbench.verify.cases import Capabilities, Case
from gatbench.verify.dropout_checks import MaskReader
from gatbench.verify.graphs import remove_duplicate_edges
from gatbench.verify.inputs import Tensors, make_inputs
from gatbench.verify.invocation import SKIP_ERRORS, KernelRunner
from gatbench.verify.known_bugs import STALE_GRAPH, match_known_bug
from gatbench.verify.oracle import OUTPUT, Expected, compute_expected
from gatbench.verify.results import CheckFailedError, Mismatch, Outcome, Skip


class Candidate:
    """An implementation under test, loaded in this process.

    Args:
        variant: The name of a variant, a baseline or a plug-in, or an `attend` function.
        device: "cpu", "cuda" or "cuda:N".
        score: The name of a score that the implementation must declare.
    Raises:
        InputError: `variant` or `device` is unknown, or the plug-in cannot be loaded.
        Unsupported: A library that the implementation needs is not available, or it does not declare `score`.
    """

    def __init__(self, variant: str | Attend, device: str, score: str = "gat") -> None:
        self.device = torch.empty(0, device=find_device(device)).device  # includes the index, as a result's device does
        kernel = Kernel.from_variant(variant if callable(variant) else _load_kernel(variant))
        kernel.check_support(score)
        self._runner = KernelRunner(kernel, self.device)

    def get_capabilities(self) -> Capabilities:
        """Return the optional parts of the kernel contract that the implementation offers."""
        kernel = self._runner.kernel
        has_layer_operator = getattr(kernel.attend, "attend_layer", None) is not None
        return Capabilities(kernel.adds_bias, has_layer_operator, kernel.edge_keywords, kernel.supports_edge_projection)

    def check(self, case: Case) -> Outcome:
        """Run one case and compare its results with the reference. This reseeds torch's generators.

        Args:
            case: The case, for example the `case` of a `Fault`.
        Returns:
            None if the case passes, a `Mismatch` if it fails, and a `Skip` if the kernel does not support it.
        """
        graph = case.graph
        # Diagnosis and shrinking can produce such graphs.
        if case.is_layer and (
            graph.num_dst > graph.num_src or (case.residual == "x" and graph.num_dst < graph.num_src)
        ):
            return Skip(f"attend_layer is undefined for num_src={graph.num_src} and num_dst={graph.num_dst}.")
        if case.dropout and case.edge_keywords and remove_duplicate_edges(graph).num_edges < graph.num_edges:
            return Skip("The output does not show which copy of a duplicate edge with edge inputs was dropped.")
        device_guard = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        check_case = _check_dropout_case if case.dropout else _check_deterministic_case
        with torch.inference_mode(False), torch.enable_grad(), device_guard:
            try:
                return check_case(self._runner, case, make_inputs(case))
            except SKIP_ERRORS as error:
                return Skip(str(error).partition("\n")[0] or type(error).__name__)
            except CheckFailedError as error:
                return error.mismatch


def _load_kernel(name: str) -> Attend:
    """Import the implementation `name` and the library that it needs."""
    (implementation,) = find_implementations(name)
    return implementation.load()


def _check_deterministic_case(runner: KernelRunner, case: Case, inputs: Tensors) -> Mismatch | None:
    results, expected = runner.run_case(case, inputs), compute_expected(case, inputs)
    mismatch = _compare_results(results, expected)
    if mismatch is None or mismatch.subject != OUTPUT or case.is_layer:
        return mismatch
    cause = match_known_bug(case, inputs, results[OUTPUT], expected[OUTPUT].value)
    return replace(mismatch, cause=cause, is_fatal=cause == STALE_GRAPH)


def _check_dropout_case(runner: KernelRunner, case: Case, inputs: Tensors) -> Mismatch | None:
    results, reader = runner.run_case(case, inputs), MaskReader.from_case(case, inputs)
    output = results[OUTPUT]
    mismatch = _compare_results(results, compute_expected(case, inputs, reader.read_mask(output)))
    if mismatch is not None:
        return replace(mismatch, cause=reader.diagnose_output(output)) if mismatch.subject == OUTPUT else mismatch
    single_call = replace(case, interleaved_calls=False)
    next_output, replayed_output = (
        runner.run_case(single_call, inputs, seed, backward=False)[OUTPUT] for seed in (None, 0)
    )
    reader.check_randomness(output, next_output, replayed_output)
    return None


def _compare_results(results: Tensors, expected: dict[str, Expected]) -> Mismatch | None:
    for name, actual in results.items():
        error = (actual - expected[name].value).abs()
        error_ratio = (error / expected[name].absolute_tolerance).nan_to_num(math.inf, math.inf)
        if (error_ratio > 1).any():
            subject = name if name == OUTPUT else f"{name}.grad"
            return Mismatch(subject, _format_symptom(subject, actual, expected[name], error_ratio))
    return None


def _format_symptom(subject: str, actual: Tensor, expected: Expected, error_ratio: Tensor) -> str:
    """Describe the element with the largest `error_ratio`, with enough digits to show the difference."""
    index = tuple(int(coordinate) for coordinate in torch.unravel_index(error_ratio.argmax(), error_ratio.shape))
    actual_value, expected_value = actual[index].item(), expected.value[index].item()
    digits = next(
        (count for count in range(4, 17) if f"{actual_value:.{count - 1}g}" != f"{expected_value:.{count - 1}g}"), 17
    )
    return (
        f"{subject}{list(index)} is {actual_value:.{digits}g}, "
        f"expected {expected_value:.{digits}g} ± {expected.absolute_tolerance[index]:.1g}; "
        f"{int((error_ratio > 1).sum()):,} of {error_ratio.numel():,} elements are wrong"
    )
