"""The workload of a user's model, and its timed step in each variant."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gatbench.errors import Unsupported
from gatbench.implementations import Implementation
from gatbench.implementations.baselines import compile_function
from gatbench.measure.model_files import ModelCase, load_case
from gatbench.measure.settings import apply_settings
from gatbench.measure.steps import Step
from gatbench.measure.workload import Workload
from gatbench.rows import Row
from gatbench.training.recipes import Recipe

MODEL_STAGES = ("inference", "train")
MODEL_VARIANTS = ("stock", "compiled", "accelerated", "accelerated_compiled")
ACCELERATED_VARIANTS = ("accelerated", "accelerated_compiled")
COMPILED_VARIANTS = ("compiled", "accelerated_compiled")
# It gives only the name and the optimizer. Without labels the weights must not move; Adam's work is the same.
MODEL_RECIPE = Recipe("model", width=0, heads=(), learning_rate=0.0)


@dataclass(frozen=True)
class AccelerationReport:
    """What `accelerate` does to a model.

    Attributes:
        layer_count: Number of DGL's and PyG's attention layers.
        accelerated_count: Number of them that are accelerated.
        stock_layers: One sentence for each layer that stays on its stock code, with its name and the reason.
    """

    layer_count: int
    accelerated_count: int
    stock_layers: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ModelWorkload(Workload):
    """One step of a user's model. `dataset` is its name, and `batches_path` the file that `save_case` wrote.

    Attributes:
        source: The function that built the model, or "".
        file_hash: A hash of that file.
        max_degree: The largest in-degree or out-degree of its graphs.
        acceleration: None if `accelerate` or the accelerated model fails, which each accelerated row then reports.
    """

    recipe: Recipe = field(default=MODEL_RECIPE)
    classes: int = 0
    source: str = ""
    file_hash: str = ""
    max_degree: int = 0
    acceleration: AccelerationReport | None = None

    def to_row(self, implementation: Implementation, **results: Any) -> Row:
        row = replace(super().to_row(implementation, **results), score="")
        if not row.edges:
            row = replace(row, nodes=None, edges=None, edges_per_second=None)
        if implementation.name not in ACCELERATED_VARIANTS:
            return replace(row, baseline=implementation.name)
        stock_layers = self.acceleration.stock_layers if self.acceleration and row.status == "ok" else ()
        return replace(row, note=" ".join(filter(None, (*stock_layers, row.note))))


class ModelStepFactory:
    """Builds the steps of the variant `implementation` of a user's model. It implements `StepFactory`.

    Raises:
        Unsupported: The variant is accelerated, but the model has no layer that can be.
    """

    def __init__(self, workload: ModelWorkload, implementation: Implementation) -> None:
        self.workload, self.variant, report = workload, implementation.name, workload.acceleration
        if self.variant in ACCELERATED_VARIANTS and report is not None and not report.accelerated_count:
            reason = " ".join(report.stock_layers) or "The model has no attention layer of DGL or PyG."
            raise Unsupported(f"No layer is accelerated. {reason}")
        self.is_deterministic = workload.stage == "inference"
        self._inputs = self._load_case().inputs
        apply_settings(workload)  # importing the model's code may have changed them

    def run_warmup(self) -> None:
        """Run a step on another copy of the inputs, so that the graphs that it prepares are freed again."""
        self._make_step(self._load_case(), self.is_deterministic).run()

    def make_step(self, deterministic: bool = False) -> Step:
        """Return a step on a new copy of the model, which is in evaluation mode if `deterministic`."""
        case = ModelCase(self._load_case().model, self._inputs)
        return self._make_step(case, deterministic or self.is_deterministic)

    def _load_case(self) -> ModelCase:
        """Return a new copy of the model and its inputs. `deepcopy` would fail on a CSR tensor."""
        return load_case(self.workload.batches_path, self.workload.source)

    def _make_step(self, case: ModelCase, is_evaluation: bool) -> Step:
        """Convert the model of `case` to this variant in place, and return its step."""
        model = case.model.train(not is_evaluation)
        if self.variant in ACCELERATED_VARIANTS:
            from gatbench.interop import accelerate  # it loads the kernels, which a baseline's worker does not need

            accelerate(model)
        forward = compile_function(_call_model, dynamic=False) if self.variant in COMPILED_VARIANTS else _call_model
        return make_model_step(self.workload, case, forward)


def _call_model(model: nn.Module, *inputs: Any) -> Any:
    """Return `model(*inputs)`. Compiling this function keeps no reference to a model."""
    return model(*inputs)


def list_outputs(result: Any) -> list[Tensor]:
    """Return the floating-point tensors in `result`, which may nest them in tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def make_model_step(workload: ModelWorkload, case: ModelCase, forward: Callable[..., Any] = _call_model) -> Step:
    """Return the step that calls `forward(model, *inputs)`, in the mode that the model is in.

    The train stage starts the backward pass from seeded random gradients, and ends with an optimizer step.

    Raises:
        Unsupported: When the step runs in the train stage and no output requires a gradient.
    """
    model, inputs = case
    is_training = workload.stage == "train"
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    leaves = parameters | {f"inputs[{i}]": leaf for i, leaf in enumerate(list_outputs(inputs)) if leaf.requires_grad}
    optimizer = None
    if is_training and parameters:
        optimizer = workload.recipe.make_optimizer(parameters.values(), workload.captured)
    outputs: list[Tensor] = []
    grad_outputs: list[Tensor] = []

    def run_model() -> Tensor:
        outputs.clear()
        for leaf in leaves.values():
            leaf.grad = None
        tensors = list_outputs(forward(model, *inputs))
        if is_training:
            if not (roots := [tensor for tensor in tensors if tensor.requires_grad]):
                raise Unsupported("No output of the model requires a gradient, so it has no train stage.")
            if not grad_outputs:
                generator = torch.Generator().manual_seed(0)
                samples = (torch.randn(root.shape, generator=generator, dtype=torch.float32) for root in roots)
                grad_outputs.extend(map(Tensor.to, (sample.to(workload.dtype) for sample in samples), roots))
            torch.autograd.backward(roots, grad_outputs)
            if optimizer is not None:
                optimizer.step()
        outputs.extend(tensor.detach() for tensor in tensors[1:])
        return tensors[0].detach()

    def get_other_results() -> dict[str, Tensor]:
        gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
        return {f"output[{index}]": output for index, output in enumerate(outputs, 1)} | gradients

    return Step(run_model if is_training else torch.no_grad()(run_model), get_other_results, None, model=model)
