"""Calls a kernel as a case specifies, and checks the non-numerical parts of the kernel contract."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from gatbench.errors import Unsupported
from gatbench.graph import Graph
from gatbench.variants.kernel import Kernel
from gatbench.verify.cases import Case, format_dtype
from gatbench.verify.graphs import replace_edges, rewire_edges
from gatbench.verify.inputs import (
    GRAD_OUTPUT,
    Tensors,
    copy_to_device,
    get_attend_arguments,
    get_edge_inputs,
    get_layer_inputs,
    list_differentiable_inputs,
    make_inputs,
)
from gatbench.verify.oracle import OUTPUT
from gatbench.verify.results import COUNTS_ASSUMED_EQUAL, DEVICE_LOST, CheckFailedError

SKIP_ERRORS = (Unsupported, MemoryError, torch.cuda.OutOfMemoryError)
INVALID_RESULT = "The result must be one [num_dst, heads, width] tensor, with the dtype and device of the values."
INVALID_LAYER_RESULT = "The result must be one [num_dst, out_features] tensor, with the dtype and device of x."
AUTOGRAD_VERSION_ERROR = "has been modified by an inplace operation"


@dataclass(frozen=True)
class KernelRunner:
    """Runs the `attend` function of `kernel`, or its `attend_layer` attribute, on `device`."""

    kernel: Kernel
    device: torch.device

    def run_case(self, case: Case, inputs: Tensors, seed: int | None = 0, backward: bool = True) -> Tensors:
        """Run the forward and backward passes of a case.

        Args:
            case: The case.
            inputs: The result of `make_inputs(case)`.
            seed: The seed of torch's generators for the forward pass, or None to keep their state.
            backward: Whether to run the backward pass.
        Returns:
            float64 CPU tensors: the output under the key `OUTPUT`, and each gradient under the name of its input.
            There are no gradients if autograd rejected an in-place change of the output of `attend_layer`.
        Raises:
            CheckFailedError: The kernel raised an exception, returned an invalid result or modified an input.
            Unsupported: The kernel does not support the case.
        """
        graph = self._copy_graph(case.graph)
        arguments = copy_to_device(case, inputs, self.device)
        with _poison_memory() if case.poison_memory else nullcontext():
            if case.interleaved_calls:
                self._run_preceding_calls(case, graph)
            if seed is not None:
                torch.manual_seed(seed)
            output = self._run_forward(case, graph, arguments)
            if case.interleaved_calls:
                self._run_unchecked_call(case, graph)
            results = {OUTPUT: output.detach().to("cpu", torch.float64, copy=True)}
            if case.changed_in_place:
                _modify_output(output, arguments)
            if backward:
                results |= _run_backward(case, output, arguments)
        after = arguments | {"graph.src": graph.src, "graph.dst": graph.dst}
        for name, before in (inputs | {"graph.src": case.graph.src, "graph.dst": case.graph.dst}).items():
            if not torch.equal(after[name].cpu(), before):
                cause = "The kernel writes to its inputs, which the caller still uses."
                raise CheckFailedError("inputs", f"{name} was modified", cause)
        return results

    def _copy_graph(self, graph: Graph) -> Graph:
        return replace_edges(graph, graph.src.to(self.device, copy=True), graph.dst.to(self.device, copy=True))

    def _run_forward(self, case: Case, graph: Graph, arguments: Tensors) -> Tensor:
        grad_mode = torch.inference_mode() if case.gradients == "inference mode" else nullcontext()
        with torch.set_grad_enabled(not case.forward_only), grad_mode, _capture_kernel_errors(self.device):
            if case.is_layer:
                output = self.kernel.attend.attend_layer(graph, get_layer_inputs(case, arguments))  # type: ignore[attr-defined]
            else:
                operands, edges = get_attend_arguments(case, arguments), get_edge_inputs(case, arguments)
                output = self.kernel(graph, *operands, case.dropout, edges, arguments.get("bias"))
        actual, expected = _describe_result(output), _describe_result(arguments[GRAD_OUTPUT])
        if actual != expected:
            if case.is_layer:
                cause = INVALID_LAYER_RESULT
            else:
                cause = COUNTS_ASSUMED_EQUAL if actual == _describe_result(arguments["values"]) else INVALID_RESULT
            raise CheckFailedError("result", f"the result is {actual}, expected {expected}", cause)
        return output

    def _run_unchecked_call(self, case: Case, graph: Graph) -> None:
        arguments = copy_to_device(case, make_inputs(case, seed=1), self.device)
        _run_backward(case, self._run_forward(case, graph, arguments), arguments)

    def _run_preceding_calls(self, case: Case, graph: Graph) -> None:
        """Call the kernel on another graph with the same counts, in inference mode, and with other inputs."""
        rewired_graph = rewire_edges(case.graph)
        self._run_unchecked_call(replace(case, graph=rewired_graph), self._copy_graph(rewired_graph))
        with suppress(*SKIP_ERRORS):
            self._run_unchecked_call(replace(case, gradients="inference mode", dropout=0.0), graph)
        self._run_unchecked_call(case, graph)


def _describe_result(result: object) -> str:
    if not isinstance(result, Tensor):
        return f"a {type(result).__name__}"
    return f"{format_dtype(result.dtype)} {list(result.shape)} on {result.device}"


def _run_backward(case: Case, output: Tensor, arguments: Tensors) -> Tensors:
    """Compute the required gradients. A missing gradient counts as zero, which is correct for an edgeless graph."""
    leaves = {name: arguments[name] for name in list_differentiable_inputs(case, arguments)}
    if not (leaves and output.requires_grad):
        return {name: torch.zeros(leaf.shape, dtype=torch.float64) for name, leaf in leaves.items()}

    def compute_gradients(retain_graph: bool) -> Tensors:
        with _capture_kernel_errors(output.device):
            gradients = torch.autograd.grad(
                output, [*leaves.values()], arguments[GRAD_OUTPUT], retain_graph, materialize_grads=True
            )
        return {name: gradient.to("cpu", torch.float64) for name, gradient in zip(leaves, gradients, strict=True)}

    try:
        if case.backward_twice:
            compute_gradients(retain_graph=True)
        return compute_gradients(retain_graph=False)
    except CheckFailedError as error:
        if case.is_layer and case.changed_in_place and AUTOGRAD_VERSION_ERROR in str(error):
            return {}
        # Functions compiled by torch raise on a second backward pass too, so only a wrong gradient is a fault.
        if case.backward_twice and not error.mismatch.is_fatal:
            raise Unsupported("The kernel raises an exception when the backward pass runs twice.") from error
        raise


def _modify_output(output: Tensor, arguments: Tensors) -> None:
    """Check that `output` is contiguous and aliases no argument, then add 1 to it in place."""
    cause = "attend_layer, and attend with a bias keyword, must return a new, contiguous result."
    if not output.is_contiguous():
        raise CheckFailedError("result", f"the result has strides {list(output.stride())}", cause)
    for name, tensor in arguments.items():
        if output.numel() and output.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr():
            raise CheckFailedError("result", f"the result shares memory with {name}", cause)
    with _capture_kernel_errors(output.device):
        output.add_(1)


@contextmanager
def _capture_kernel_errors(device: torch.device) -> Iterator[None]:
    """Convert an exception of the kernel to `CheckFailedError`, to distinguish it from an exception of the suite."""
    try:
        yield
    except SKIP_ERRORS:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [
            frame for frame in frames if "site-packages" not in frame.filename and frame.filename != __file__
        ]
        location = f" (at {Path(user_frames[-1].filename).name}:{user_frames[-1].lineno})" if user_frames else ""
        message = " ".join(str(error).split())[:300]
        raise CheckFailedError(type(error).__name__, f"{type(error).__name__}: {message}{location}") from error
    finally:
        if device.type == "cuda":
            _synchronize_device(device)


def _synchronize_device(device: torch.device) -> None:
    """Report an illegal memory access now, not in a later call. After one, every CUDA call of the process fails."""
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        cause = "The kernel reads or writes out of bounds on the GPU. Run compute-sanitizer to find the line."
        raise CheckFailedError(DEVICE_LOST, str(error).strip().partition("\n")[0], cause) from error


@contextmanager
def _poison_memory() -> Iterator[None]:
    """Make `torch.empty` fill its result with NaN, through deterministic mode. New pages would otherwise be zero."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*deterministic")
            yield
    finally:
        torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)
