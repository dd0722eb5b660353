"""The float64 results that implementations are checked against, and how much of a difference rounding explains."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gatbench.errors import Unsupported
from gatbench.graph import Graph
from gatbench.measure.batches import load_batches
from gatbench.measure.model_files import convert_case, load_case
from gatbench.measure.model_steps import ModelWorkload, make_model_step
from gatbench.measure.steps import make_deterministic, make_inputs, make_step
from gatbench.measure.workload import ATTENTION_STAGES, Workload
from gatbench.nn.layer import GATLayer
from gatbench.scores import Score
from gatbench.variants import reference
from gatbench.verify.tolerance import compute_tolerance, get_accumulator_epsilon

type Results = dict[str, Tensor]  # outputs and gradients, by name
type ErrorFunction = Callable[[Results], dict[str, float]]

MIN_GRADIENT_SCALE = 0.01  # of a user's model, relative to its largest gradient


def is_output(name: str) -> bool:
    """Return whether the result `name` is an output, and not a gradient."""
    return re.fullmatch(r"output(\[\d+\])?", name) is not None


class GatReference:
    """The step of `workload` on the reference variant in float64.

    Attributes:
        expected: Its output and gradients, by name.
        scales: For each result, the magnitude that its error is divided by.
        tolerance: The largest relative error that rounding explains in any result.
    """

    def __init__(self, workload: Workload) -> None:
        self.workload = make_deterministic(workload)
        self.inputs = make_inputs(workload, load_batches(workload.batches_path), in_float64=True)
        step = make_step(self.workload, self.inputs, reference.attend)
        bias_scales = _track_bias_scales(step.model)
        self.expected = step.compute_results()
        self.scales = _compute_scales(self.expected, _get_group_name, bias_scales)
        graphs = self.inputs.batches[0].graphs
        max_degree = 1 + max(int(ids.bincount(minlength=1).max()) for graph in graphs for ids in (graph.src, graph.dst))
        layer_count = 1 if workload.stage in (*ATTENTION_STAGES, "layer") else len(workload.recipe.heads)
        self.tolerance = layer_count * compute_tolerance(workload.dtype, max_degree)

    def compute_extra_tolerances(self, compute_errors: ErrorFunction) -> dict[str, float]:
        """Return what is added to `tolerance` for each result. It takes another step of the reference."""
        flip_mode = _FlipNearZeroInputs(self.workload.dtype)

        class FlippedScore(Score):
            def __call__(self, t: Tensor) -> Tensor:
                with flip_mode:
                    return super().__call__(t)

        @wraps(reference.attend)  # declares the same optional parts of the contract
        def attend(
            graph: Graph, src: Tensor, dst: Tensor, values: Tensor, score: Score, dropout: float, **edges: Any
        ) -> Tensor:
            return reference.attend(graph, src, dst, values, FlippedScore(**vars(score)), dropout, **edges)

        return _to_flip_tolerances(compute_errors(make_step(self.workload, self.inputs, attend).compute_results()))


class ModelReference:
    """The step of a float64 copy of the user's stock model, in evaluation mode. The attributes are `GatReference`'s.

    Raises:
        Unsupported: The model draws random numbers in evaluation mode.
    """

    def __init__(self, workload: ModelWorkload) -> None:
        self.workload = workload
        self.expected = self._compute_results(_Float64Mode())
        scales = _compute_scales(self.expected, lambda name: name.rpartition(".")[0] or name, {})
        # The structure is unknown, so a whole module's gradients may be zero apart from rounding.
        minimum = MIN_GRADIENT_SCALE * max((scales[name] for name in scales if not is_output(name)), default=0.0)
        self.scales = {name: scale if is_output(name) else max(scale, minimum) for name, scale in scales.items()}
        layer_count = max(1, workload.acceleration.layer_count if workload.acceleration else 0)
        self.tolerance = layer_count * compute_tolerance(workload.dtype, 1 + workload.max_degree)

    def compute_extra_tolerances(self, compute_errors: ErrorFunction) -> dict[str, float]:
        """Return what is added to `tolerance` for each result. It takes two more steps of the stock model.

        The stock model's error in its own dtype measures how much the model amplifies rounding errors. That part is
        limited, so that a model that computes another function in float64 does not pass.
        """
        dtype = self.workload.dtype
        tolerances = _to_flip_tolerances(
            compute_errors(self._compute_results(_Float64Mode(), _FlipNearZeroInputs(dtype)))
        )
        stock_errors, limit = compute_errors(self._compute_results()), torch.finfo(dtype).eps ** 0.25
        return {name: tolerance + min(4 * stock_errors[name], limit) for name, tolerance in tolerances.items()}

    def _compute_results(self, *modes: TorchFunctionMode) -> Results:
        """Run a step on a new copy of the model: in float64 under `modes`, or in its own dtype if there is none."""
        case, default_dtype = load_case(self.workload.batches_path, self.workload.source), torch.get_default_dtype()

        def call_model(model: nn.Module, *inputs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                return model(*inputs)

        case.model.eval()
        rng_state = _get_rng_state(self.workload.device)
        try:
            if modes:
                convert_case(case, torch.float64)
                torch.set_default_dtype(torch.float64)
            results = make_model_step(self.workload, case, call_model).compute_results()
        finally:
            torch.set_default_dtype(default_dtype)
        if not rng_state.equal(_get_rng_state(self.workload.device)):
            raise Unsupported(
                "The model draws random numbers after eval(). If it calls F.dropout, pass training=self.training."
            )
        return {name: result.to_dense() for name, result in results.items()}


class _Float64Mode(TorchFunctionMode):
    """Replaces explicit conversions to float32, such as `x.float()`, by conversions to float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen_dtype(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        func = Tensor.double if func is Tensor.float else func
        return func(*map(widen_dtype, args), **{name: widen_dtype(value) for name, value in (kwargs or {}).items()})


class _FlipNearZeroInputs(TorchFunctionMode):
    """Negates the ReLU and LeakyReLU inputs that are within the rounding error of `dtype` of 0.

    Both one-sided derivatives are valid at such an input, and a large graph always has a few.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.threshold = torch.finfo(dtype).eps + 32 * get_accumulator_epsilon(dtype)  # times the root mean square

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.relu, F.leaky_relu, torch.relu, Tensor.relu):
            t, value = args[0], args[0].detach()
            is_near_zero = value.abs() < self.threshold * value.square().mean().sqrt()
            args = (t - 2 * value * is_near_zero, *args[1:])
        return func(*args, **(kwargs or {}))


def _to_flip_tolerances(errors: dict[str, float]) -> dict[str, float]:
    """Return twice each gradient's change under `_FlipNearZeroInputs`, and 0 for the outputs, which are continuous."""
    return {name: 0.0 if is_output(name) else 2 * error for name, error in errors.items()}


def _get_rng_state(device: torch.device) -> Tensor:
    """Return the states of torch's generators for the CPU and for `device`, concatenated."""
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])])


def _compute_scales(expected: Results, get_group: Callable[[str], str], minimums: dict[str, float]) -> dict[str, float]:
    """Return, for each result, the largest absolute value in its group, or the group's entry in `minimums` if larger.

    A gradient may be zero apart from rounding: the destination term cancels in softmax when a row's logits have the
    same sign. So each error is relative to the largest gradient of the same module.
    """
    maximums = dict(minimums)
    for name, value in expected.items():
        maximums[get_group(name)] = max(maximums.get(get_group(name), 0.0), compute_max_abs(value))
    return {name: maximums[get_group(name)] for name in expected}


def _track_bias_scales(model: nn.Module | None) -> dict[str, float]:
    """Return a dict that the backward pass fills with the sum of absolute terms of each bias's gradient.

    With balanced classes the signed sum over the nodes cancels, so its magnitude does not bound its rounding error.
    """
    scales: dict[str, float] = {}

    def register_gradient_hook(group: str, module: nn.Module, inputs: Any, out: Tensor) -> None:
        if out.requires_grad:
            out.register_hook(lambda grad: scales.update({group: compute_max_abs(grad.abs().sum(0))}))

    for name, module in model.named_modules() if model else ():
        if isinstance(module, GATLayer) or name == "classify":
            module.register_forward_hook(partial(register_gradient_hook, _get_group_name(f"{name}.bias")))
    return scales


def _get_group_name(name: str) -> str:
    """Return the module of result `name`, such as `layers.0.project`. The operands of `attend` are one group."""
    parts = name.split(".")
    if len(parts) == 1:
        return name if name == "output" else "operands"
    return ".".join(parts[:3]) if parts[0] == "layers" else parts[0]


def compute_max_abs(tensor: Tensor) -> float:
    """Return the largest absolute value, or 0 for an empty tensor."""
    return tensor.abs().max().item() if tensor.numel() else 0.0
