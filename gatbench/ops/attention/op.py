"""The differentiable attention operator over both backends, registered so that `torch.compile` can trace it."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from gatbench.errors import Unsupported
from gatbench.ops.attention.arguments import (
    STATS_SIZE,
    AttentionArguments,
    EdgeOperands,
    Epilogue,
    allocate_stats,
    get_float_dtype,
)
from gatbench.ops.attention.segments import Segments
from gatbench.ops.autograd_modes import is_plain_backward_needed, recompute_gradients
from gatbench.runtime.huge_pages import allocate_tensor
from gatbench.runtime.imports import import_required

# The differentiable operands in the order of `AttentionGradients`, the other tensors, and the settings.
ARGUMENTS_SCHEMA = (
    "Tensor src_terms, Tensor dst_terms, Tensor values, Tensor? weight, Tensor? bias, Tensor? edge_terms, "
    "Tensor? edge_values, Tensor? edge_weight, Tensor? term_projection, Tensor? value_projection, "
    "Tensor? edge_mask, Tensor? seed, "
    "float inner_slope, float outer_slope, float dropout, float? dot_scale, bool needs_feature_gradients"
)
FIELD_COUNT = len(ARGUMENTS_SCHEMA.split(","))


@cache
def get_backend(device_type: str) -> ModuleType:
    """Return the `launch` module of a device type.

    Raises:
        Unsupported: If there are no kernels for `device_type`, or their compiler is not installed.
    """
    if device_type not in ("cpu", "cuda"):
        raise Unsupported(f'variant="fused" needs a cpu or cuda device, got {device_type}. Use "dense".')
    compiler_package = "triton" if device_type == "cuda" else "numba"
    return import_required(f"gatbench.ops.attention.{device_type}.launch", compiler_package)


class _Operator:
    """A registered operator under `torch.compile`. Otherwise it calls its function directly, which saves dispatch."""

    def __init__(
        self, name: str, schema: str, function: Callable[..., Any], fake: Callable[..., Any], **keywords: Any
    ) -> None:
        """Register `function`. The registered operator passes it `keywords`, and a direct call does not."""
        implementation = partial(function, **keywords)
        torch.library.custom_op(f"gatbench::{name}", implementation, mutates_args=(), schema=schema).register_fake(fake)
        self.registered, self.function = getattr(torch.ops.gatbench, name).default, function

    def __call__(self, *arguments: Any) -> Any:
        return (self.registered if torch.compiler.is_compiling() else self.function)(*arguments)


def _run_segments(rows: Tensor, neighbours: Tensor, num_rows: int, with_ids: bool) -> list[Tensor]:
    return list(get_backend(rows.device.type).build_segments(rows, neighbours, num_rows, with_ids))


def _make_fake_segments(edges: Tensor, id_count: int, row_count: int, position_count: int) -> list[Tensor]:
    size = torch.library.get_ctx().new_dynamic_size
    shapes = (edges.shape, (id_count,), (row_count + 1,), (size(), 4), (size(), 4), (size(),), (position_count,))
    return [edges.new_empty(shape, dtype=torch.int32) for shape in shapes]


def _trace_segments(rows: Tensor, neighbours: Tensor, num_rows: int, with_ids: bool) -> list[Tensor]:
    return _make_fake_segments(rows, rows.shape[0] if with_ids else 0, num_rows, 0)


def _run_transpose(by_dst: list[Tensor], num_src: int) -> list[Tensor]:
    return list(get_backend(by_dst[0].device.type).transpose_segments(Segments(*by_dst), num_src))


def _trace_transpose(by_dst: list[Tensor], num_src: int) -> list[Tensor]:
    segments = Segments(*by_dst)
    return _make_fake_segments(segments.neighbours, segments.edge_ids.shape[0], num_src, segments.neighbours.shape[0])


def parse_arguments(*fields: Any) -> AttentionArguments:
    """Return the arguments whose flat form `ARGUMENTS_SCHEMA` describes."""
    src_terms, dst_terms, values, weight, bias, *edges, seed, inner, outer, dropout, dot_scale, needs_features = fields
    settings = (seed, inner, outer, dropout, None, None, dot_scale)
    return AttentionArguments(
        src_terms, dst_terms, values, weight, bias, *settings, EdgeOperands(*edges), needs_features
    )


def _select_differentiated(arguments: AttentionArguments) -> tuple[Tensor | None, ...]:
    """Return the operands in the order of `AttentionGradients`, with None for each that gets no gradient."""
    edges, needs_features = arguments.edges, arguments.needs_feature_gradients
    return (
        *(arguments.src_terms, arguments.dst_terms, arguments.values, arguments.weight, arguments.bias),
        edges.terms if needs_features or edges.term_projection is None else None,
        edges.values if needs_features or edges.value_projection is None else None,
        *(edges.weight, edges.term_projection, edges.value_projection),
    )


def run_forward(
    by_dst: list[Tensor], out_bias: Tensor | None, *fields: Any, clears_stats: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the output and the softmax statistics. `fields` are those of `ARGUMENTS_SCHEMA`.

    With `clears_stats` the padding of the statistics is 0, as the results of a registered operator must be repeatable.
    """
    arguments = parse_arguments(*fields)
    values, dst_count = arguments.values, arguments.dst_terms.shape[0]
    _, heads, width = values.shape
    out, stats = allocate_tensor(values, dst_count, heads, width), allocate_stats(values, dst_count, heads)
    if clears_stats:
        stats.zero_()
    epilogue = Epilogue(None if out_bias is None else out_bias.contiguous())
    get_backend(values.device.type).run_forward(arguments, Segments(*by_dst), epilogue, out, stats)
    return out, stats


def trace_forward(*operator_arguments: Any) -> tuple[Tensor, Tensor]:
    """Return empty results of a forward operator whose last arguments are the fields of `ARGUMENTS_SCHEMA`."""
    fields = operator_arguments[-FIELD_COUNT:]
    arguments = parse_arguments(*fields)
    values, dst_count = arguments.values, arguments.dst_terms.shape[0]
    stats = values.new_empty((dst_count, STATS_SIZE * values.shape[1]), dtype=get_float_dtype(values))
    return values.new_empty(dst_count, *values.shape[1:]), stats


def run_backward(by_dst: list[Tensor], by_src: list[Tensor], grad: Tensor, stats: Tensor, *fields: Any) -> Any:
    """Return the gradients of the fields that get one, in the order of `ARGUMENTS_SCHEMA`."""
    segments = Segments(*by_dst), Segments(*by_src)
    gradients = get_backend(grad.device.type).run_backward(parse_arguments(*fields), *segments, grad, stats)
    return [gradient for gradient in gradients if gradient is not None]


def trace_backward(*operator_arguments: Any) -> Any:
    """Return empty results of a backward operator whose last arguments are the fields of `ARGUMENTS_SCHEMA`."""
    tensors = _select_differentiated(parse_arguments(*operator_arguments[-FIELD_COUNT:]))
    return [tensor.new_empty(tensor.shape) for tensor in tensors if tensor is not None]


def _align_gradients(results: list[Tensor], fields: Sequence[Any]) -> list[Tensor | None]:
    """Return the `results` of `run_backward` with None inserted for each operand that gets no gradient."""
    gradients = iter(results)
    operands = _select_differentiated(parse_arguments(*fields))
    return [None if operand is None else next(gradients) for operand in operands]


def register_gradients(name: str, compute_gradients: Callable[..., list[Tensor]]) -> None:
    """Make the operator `name` differentiable, so that an exported program can be trained.

    Args:
        name: An operator that maps `(*graph_arguments, out_bias, *fields)` to the output and the statistics.
        compute_gradients: Maps `(*graph_arguments, grad_output, stats, *fields)` to the result of `run_backward`.
    """

    def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        leaves, ctx.structure = tree_flatten(inputs)
        ctx.constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        ctx.save_for_backward(output[1], *(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))
        ctx.mark_non_differentiable(output[1])

    def compute_input_gradients(ctx: Any, grad_output: Tensor, grad_stats: Tensor | None) -> tuple[Any, ...]:
        stats, *tensors = ctx.saved_tensors
        pairs = zip(tensors, ctx.constants, strict=True)
        inputs = tree_unflatten([constant if tensor is None else tensor for tensor, constant in pairs], ctx.structure)
        (*graph_arguments, out_bias), fields = inputs[:-FIELD_COUNT], inputs[-FIELD_COUNT:]
        gradients = _align_gradients(compute_gradients(*graph_arguments, grad_output, stats, *fields), fields)
        return (
            *([None] * len(value) if isinstance(value, list) else None for value in graph_arguments),
            None if out_bias is None else grad_output.sum(0),
            *gradients,
            *[None] * (FIELD_COUNT - len(gradients)),
        )

    torch.library.register_autograd(f"gatbench::{name}", compute_input_gradients, setup_context=save_inputs)


build_segments = _Operator(
    "segments",
    "(Tensor rows, Tensor neighbours, SymInt num_rows, bool with_ids) -> Tensor[]",
    _run_segments,
    _trace_segments,
)
transpose_segments = _Operator(
    "transpose_segments", "(Tensor[] by_dst, SymInt num_src) -> Tensor[]", _run_transpose, _trace_transpose
)
_attend = _Operator(
    "attend",
    f"(Tensor[] by_dst, Tensor? out_bias, {ARGUMENTS_SCHEMA}) -> (Tensor, Tensor)",
    run_forward,
    trace_forward,
    clears_stats=True,
)
_attend_backward = _Operator(
    "attend_backward",
    f"(Tensor[] by_dst, Tensor[] by_src, Tensor grad, Tensor stats, {ARGUMENTS_SCHEMA}) -> Tensor[]",
    run_backward,
    trace_backward,
)


def _transpose_and_differentiate(by_dst: list[Tensor], grad: Tensor, stats: Tensor, *fields: Any) -> list[Tensor]:
    by_src = transpose_segments.registered(by_dst, parse_arguments(*fields).values.shape[0])
    return _attend_backward.registered(by_dst, by_src, grad, stats, *fields)


register_gradients("attend", _transpose_and_differentiate)


def compute_dropout_mask(seed: Tensor, dropout: float, edge_count: int, values: Tensor) -> Tensor:
    """Return the factors [edges, heads] that the kernels apply to the attention weights, in the graph's edge order.

    It runs the forward kernel on a graph in which each edge has a destination of its own, and the values are 1.
    """
    edge_ids, heads = torch.arange(edge_count, device=values.device), values.shape[1]
    by_dst = build_segments(edge_ids, torch.zeros_like(edge_ids), edge_count, True)
    ones = values.new_ones((1, heads, 1), dtype=get_float_dtype(values))
    terms = ones[..., 0], ones[..., 0].expand(edge_count, heads)
    return _attend(by_dst, None, *terms, ones, *[None] * 8, seed, 1.0, 1.0, dropout, None, False)[0][..., 0]


class AttendFunction(torch.autograd.Function):
    """Attention plus `out_bias`. The output is not saved, so the caller may change it in place.

    `tensors` and `settings` are the fields of `ARGUMENTS_SCHEMA`. `recompute` is the same attention in plain torch,
    without `out_bias`, as a function of the differentiable operands.
    """

    @staticmethod
    def forward(
        ctx: Any,
        settings: tuple[float, float, float, float | None, bool],
        schedule: tuple[list[Tensor], list[Tensor] | None],
        recompute: Callable[..., Tensor] | None,
        out_bias: Tensor | None,
        *tensors: Tensor | None,
    ) -> Tensor:
        out, stats = _attend(schedule[0], out_bias, *tensors, *settings)
        ctx.save_for_backward(stats, *tensors)
        ctx.settings, ctx.schedule, ctx.recompute = settings, schedule, recompute
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        stats, *operands, edge_mask, seed = ctx.saved_tensors
        if is_plain_backward_needed(grad_output):
            gradients = recompute_gradients(ctx.recompute, operands, grad_output)
        else:
            fields = (*operands, edge_mask, seed, *ctx.settings)
            gradients = _align_gradients(_attend_backward(*ctx.schedule, grad_output, stats, *fields), fields)
        grad_out_bias = grad_output.sum(0) if ctx.needs_input_grad[3] else None
        return None, None, None, grad_out_bias, *gradients, None, None
