"""Builds the step of each stage. The reference and every implementation get the same weights and inputs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gatbench.edge_inputs import NO_EDGE_INPUTS, EdgeInputs, EdgeProjection
from gatbench.graph import Graph
from gatbench.implementations import Implementation
from gatbench.implementations.baseline_model import find_edge_order
from gatbench.implementations.baselines import Baseline
from gatbench.measure.batches import Batch, load_batches
from gatbench.measure.settings import apply_settings
from gatbench.measure.workload import ATTENTION_STAGES, FORWARD_STAGES, Workload
from gatbench.nn.model import GAT
from gatbench.nn.projections import Features, Operands
from gatbench.nn.self_loops import fill_self_loops
from gatbench.training.cuda_graphs import capture_cuda_graph
from gatbench.training.recipes import compute_loss
from gatbench.variants.kernel import Kernel
from gatbench.variants.registry import Attend

FLOAT16_LOSS_SCALE = 1024.0  # without it the gradients of a mean loss underflow


@dataclass(frozen=True, eq=False)
class Inputs:
    """The raw data on the device, which is allocated before the memory baseline is taken.

    Attributes:
        batches: The batches that the step cycles through.
        operands: The arguments of `attend` in the attention stages, and otherwise None.
        grad_output: The gradient that the backward pass starts from; in the train stage, the loss scale.
        edges: The edge keywords of `attend` in the attention stages, for the graph with its self-loops.
    """

    batches: list[Batch]
    operands: Operands | None
    grad_output: Tensor
    edges: EdgeInputs = NO_EDGE_INPUTS


@dataclass(frozen=True, eq=False)
class Step:
    """The timed work of one implementation.

    Attributes:
        run: Runs one step and returns its detached output. It never synchronises with the device.
        get_gradients: Returns the gradients of the last run, and any further outputs, by name.
        prepare_graphs: Repeats the graph preparation of all batches. Call it after a run. None if a user's model
            prepares its own graphs.
        batch_count: Number of runs that cycle through all batches once.
        model: The module that `run` calls. None in the attention stages.
    """

    run: Callable[[], Tensor]
    get_gradients: Callable[[], dict[str, Tensor]]
    prepare_graphs: Callable[[], None] | None
    batch_count: int = 1
    model: nn.Module | None = None

    def compute_results(self) -> dict[str, Tensor]:
        """Run one step, and return its output (key "output") and its gradients."""
        return {"output": self.run(), **self.get_gradients()}


class StepFactory(Protocol):
    """Holds the inputs of one workload, and builds the steps of one implementation on them."""

    is_deterministic: bool  # whether the timed step has no dropout, so that its own results can be checked

    def run_warmup(self) -> None:
        """Run a step that keeps no data, so that the memory baseline includes the code that a step loads."""

    def make_step(self, deterministic: bool = False) -> Step:
        """Return a new step. If `deterministic`, it has no dropout and does not change the weights."""


class GatStepFactory:
    """Builds the steps of a recipe's model with the attention of `implementation`. It implements `StepFactory`."""

    def __init__(self, workload: Workload, implementation: Implementation) -> None:
        self.workload, self.baseline, self.attend = workload, implementation.baseline, implementation.load()
        self.is_deterministic = not workload.recipe.dropout or workload.stage in FORWARD_STAGES
        apply_settings(workload)  # importing a plug-in may have changed them
        self._batches = load_batches(workload.batches_path)
        self._inputs = make_inputs(workload, self._batches)

    def run_warmup(self) -> None:
        """Run a step on a tiny graph."""
        attend, baseline = self.attend, self.baseline
        if baseline is not None and baseline.compiled:
            # The tiny graph would need a compilation of its own. Compiling any function loads the compiler.
            baseline = replace(baseline, compiled=False)
            attend = baseline.attend
            if self.workload.device.type == "cpu":
                with contextlib.suppress(Exception):  # the first call reports a missing compiler
                    torch.compile(lambda x: x.exp())(torch.ones(64))
        inputs = make_inputs(self.workload, [self._batches[0].make_warmup_batch()])
        make_step(self.workload, inputs, attend, baseline).run()

    def make_step(self, deterministic: bool = False) -> Step:
        """Return `make_step` of the workload, or of its deterministic form."""
        workload = make_deterministic(self.workload) if deterministic else self.workload
        return make_step(workload, self._inputs, self.attend, self.baseline)


def make_deterministic(workload: Workload) -> Workload:
    """Return `workload` without dropout and with a learning rate of 0, for the correctness check."""
    return replace(workload, recipe=replace(workload.recipe, dropout=0.0, learning_rate=0.0))


def make_inputs(workload: Workload, batches: list[Batch], in_float64: bool = False) -> Inputs:
    """Copy `batches` to the device, and generate the seeded random tensors that the stage needs.

    Args:
        workload: Gives the stage, device, dtype and layer shape.
        batches: The result of `load_batches`.
        in_float64: Whether to store the same values, rounded to the workload's dtype, in float64 for the reference.
    """
    stage, device = workload.stage, workload.device
    generator = torch.Generator(device).manual_seed(0)

    def round_to_dtype(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, workload.dtype).to(torch.float64 if in_float64 else workload.dtype)

    def sample_normal(*shape: int) -> Tensor:
        return round_to_dtype(torch.randn(shape, generator=generator, device=device))

    graph, layer = batches[0].graphs[0], _make_model(workload, batches[0], "reference").layers[0]
    sparse = workload.options.features == "sparse" and not in_float64
    batches = [batch.to_device(device, workload.dtype, sparse) for batch in batches]
    if in_float64:
        batches = [batch.to_device(device, torch.float64, sparse) for batch in batches]
    if stage == "layer":
        return Inputs(batches, None, sample_normal(graph.num_dst, layer.output_width))
    if stage not in ATTENTION_STAGES:
        scale = FLOAT16_LOSS_SCALE if workload.dtype == torch.float16 else 1.0
        return Inputs(batches, None, torch.tensor(scale, device=device))
    *templates, score = layer.project(Features(torch.zeros(1, layer.sizes.src_features), None, 1))
    counts = (graph.num_src, graph.num_dst, graph.num_src)
    src_terms, dst_terms, values = (
        sample_normal(count, *template.shape[1:]) for count, template in zip(counts, templates, strict=True)
    )
    if not score.properties.depends_on_terms:
        src_terms, dst_terms = src_terms.zero_(), dst_terms.zero_()
    score = replace(
        score, **{name: round_to_dtype(tensor) for name, tensor in vars(score).items() if isinstance(tensor, Tensor)}
    )
    grad_output, edges = sample_normal(graph.num_dst, *values.shape[1:]), NO_EDGE_INPUTS
    if batches[0].edge_attrs:
        edge_attr = round_to_dtype(fill_self_loops(batches[0].graphs[0], batches[0].edge_attrs[0]))
        project: Any = layer.project
        edges = project.make_edge_inputs(torch.zeros(1, edge_attr.shape[1]))
        if isinstance(edges.edge_terms, EdgeProjection):
            projection = EdgeProjection(edge_attr, round_to_dtype(edges.edge_terms.weight))
            edges = EdgeInputs(projection, None if edges.edge_values is None else projection)
        else:
            edges = EdgeInputs(sample_normal(len(edge_attr), layer.sizes.heads))
    return Inputs(batches, Operands(src_terms, dst_terms, values, score), grad_output, edges)


def make_step(workload: Workload, inputs: Inputs, attend: Attend, baseline: Baseline | None = None) -> Step:
    """Return a step that owns its weights and prepared graphs, so that they are freed with it.

    Args:
        workload: Gives the stage and the model.
        inputs: The result of `make_inputs`.
        attend: The attention function.
        baseline: If given, the model stages use its layers in place of `GATLayer`.
    """
    if workload.stage in ATTENTION_STAGES:
        return _make_attention_step(workload, inputs, attend, baseline)
    return _make_model_step(workload, inputs, attend, baseline)


def capture_step(step: Step, device: torch.device) -> Step:
    """Return `step` as a CUDA graph. Inputs, weights and gradients keep their addresses, so a replay is a full step.

    Raises:
        Unsupported: The step cannot be captured, for example because it synchronises with the device.
    """
    # Libraries set up a stream's workspaces on first use, hence the warm-up.
    return replace(step, run=capture_cuda_graph(step.run, torch.cuda.Stream(device), warmup_calls=3))


def _make_model(workload: Workload, batch: Batch, attend: str | Attend) -> GAT:
    """Return the model in float32 on the CPU, with the same weights in every process."""
    torch.manual_seed(0)
    gat = workload.recipe.make_model(
        batch.x.shape[1],
        workload.classes,
        attend,
        workload.options.score,
        self_loops=not batch.edge_attrs,  # `_copy_graphs` adds them and their features, as it does for the baselines
        edge_features=batch.edge_attrs[0].shape[1] if batch.edge_attrs else 0,
        value_dropout=0.0,  # the baselines lack it
    )
    if workload.stage == "layer":
        gat.layers, gat.classify, gat.input_dropout = gat.layers[:1], None, 0.0
        gat.layers[0].activation, gat.layers[0].input_dropout = None, 0.0
    return gat


def _make_attention_step(workload: Workload, inputs: Inputs, attend: Attend, baseline: Baseline | None) -> Step:
    """Return a step that calls `attend` directly on random operands."""
    assert inputs.operands is not None
    (raw_graph,) = inputs.batches[0].graphs
    source_graph, has_backward = copy(raw_graph), workload.stage not in FORWARD_STAGES
    graph, dropout = source_graph.with_self_loops(), workload.recipe.dropout if has_backward else 0.0
    src_terms, dst_terms, values, score = inputs.operands
    kernel, edges = Kernel.from_variant(attend), inputs.edges
    is_sorted = baseline is not None and edges.edge_terms is not None
    if is_sorted:  # a baseline sorts its edges once, so its edge inputs must not be permuted in each step
        order = find_edge_order(graph)
        source_graph = graph = Graph(graph.src[order], graph.dst[order], graph.num_src, graph.num_dst)
        edges = edges.map_edges(lambda tensor: tensor.detach()[order])
        del order
    leaves = {"values": values, **{name: tensor for name, tensor in vars(score).items() if isinstance(tensor, Tensor)}}
    if score.properties.depends_on_terms:
        leaves |= {"src_terms": src_terms, "dst_terms": dst_terms}
    if isinstance(edges.edge_terms, EdgeProjection):
        leaves["edge_projection"] = edges.edge_terms.weight
    elif edges.edge_terms is not None:
        leaves["edge_terms"] = edges.edge_terms
    for leaf in leaves.values():
        leaf.requires_grad_(has_backward)

    kernel.check_support(score.kind, edges.to_keywords())
    call_kernel = attend if edges.edge_terms is None else partial(kernel, edges=edges)

    def run_attention() -> Tensor:
        for leaf in leaves.values():
            leaf.grad = None
        out = call_kernel(graph, src_terms, dst_terms, values, score, dropout)
        if has_backward:
            out.backward(inputs.grad_output)
        return out.detach()

    def get_gradients() -> dict[str, Tensor]:
        gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
        if is_sorted and "edge_terms" in gradients:
            order = find_edge_order(copy(raw_graph).with_self_loops())
            gradients["edge_terms"] = gradients["edge_terms"][order.argsort()]
        return gradients

    def prepare_graphs() -> None:
        if baseline is not None and is_sorted:
            baseline.prepare_graph(copy(raw_graph).with_self_loops())
        else:
            copy(raw_graph).prepare_like(source_graph)

    return Step(run_attention if has_backward else torch.no_grad()(run_attention), get_gradients, prepare_graphs)


def _make_model_step(workload: Workload, inputs: Inputs, attend: Attend, baseline: Baseline | None) -> Step:
    """Return a step of the inference, train or layer stage."""
    stage, batches, is_sampled = workload.stage, inputs.batches, len(inputs.batches) > 1
    gat = _make_model(workload, batches[0], "reference" if baseline else attend).to(workload.device, workload.dtype)
    gat = gat.to(batches[0].x.dtype).train(stage not in FORWARD_STAGES)
    model: nn.Module = baseline.make_model(gat) if baseline else gat
    optimizer = workload.recipe.make_optimizer(model.parameters(), workload.captured) if stage == "train" else None
    parameters = list(model.parameters())

    def run_model(graphs: Any, edge_attr: Any, batch: Batch) -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        out = model(graphs, batch.x) if edge_attr is None else model(graphs, batch.x, edge_attr=edge_attr)
        if optimizer is not None:
            predictions = out if batch.targets is None else out.index_select(0, batch.targets)
            compute_loss(predictions, batch.labels).backward(inputs.grad_output)
            optimizer.step()
        elif stage == "layer":
            out.backward(inputs.grad_output)
        return out.detach()

    batch_cycle = itertools.cycle(batches)
    current_graphs, edge_attrs = ([], []) if is_sampled else _copy_graphs(batches[0], baseline)

    def run_sampled_batch() -> Tensor:
        current_graphs.clear()
        graphs, block_edge_attrs = _copy_graphs(batch := next(batch_cycle), baseline)
        current_graphs.extend(graphs)
        return run_model(graphs, block_edge_attrs or None, batch)

    def prepare_graphs() -> None:
        for batch in batches:
            for prepared_graph, graph in zip(current_graphs, _copy_graphs(batch, baseline)[0], strict=True):
                if baseline is None:
                    graph.prepare_like(prepared_graph)

    def get_gradients() -> dict[str, Tensor]:
        if baseline:
            return baseline.get_gradients(model)
        return {name: tensor.grad for name, tensor in model.named_parameters() if tensor.grad is not None}

    run: Callable[[], Tensor] = run_sampled_batch
    if not is_sampled:
        run = partial(run_model, current_graphs[0], edge_attrs[0] if edge_attrs else None, batches[0])
    return Step(
        torch.no_grad()(run) if stage in FORWARD_STAGES else run, get_gradients, prepare_graphs, len(batches), model
    )


def _copy_graphs(batch: Batch, baseline: Baseline | None) -> tuple[list[Any], list[Tensor]]:
    """Return copies of the batch's graphs that share no cached format, and the `edge_attr` for each, if there is one.

    A baseline's graphs are converted, and contain their edge features. Graphs with edge features have their self-loops.
    """
    graphs = [copy(graph) for graph in batch.graphs]
    edge_attrs = list(map(fill_self_loops, graphs, batch.edge_attrs))
    if baseline is not None or edge_attrs:
        graphs = [graph.with_self_loops() for graph in graphs]
    if baseline is None:
        return graphs, edge_attrs
    return [baseline.prepare_graph(*pair) for pair in itertools.zip_longest(graphs, edge_attrs)], []
