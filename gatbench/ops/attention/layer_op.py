"""A whole `gat` layer as one autograd node: projection, terms, attention, bias, residual and ELU."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatbench.ops.attention import op
from gatbench.ops.attention.arguments import AttentionArguments, Epilogue, allocate_stats, pack_rows
from gatbench.ops.attention.segments import Segments
from gatbench.ops.autograd_modes import is_plain_backward_needed, recompute_gradients
from gatbench.ops.matmul import compute_weight_gradient, project_rows
from gatbench.runtime.huge_pages import allocate_tensor

MIN_HALVED_BYTES = 2**26  # of the projection; from this size on, inference holds half of its heads at a time
MIN_RECOMPUTED_BYTES = 2**26  # of the projection; see `_is_projection_recomputed`


class LayerSettings(NamedTuple):
    """The arguments of a layer that have no gradient."""

    by_dst: Segments
    by_src: Segments | None  # None if no backward pass follows
    dst_count: int
    seed: Tensor | None
    negative_slope: float
    dropout: float
    mean: bool
    elu: bool
    # Maps x, weight, src_attention and dst_attention to the output before bias, residual and ELU, in plain torch.
    recompute: Callable[..., Tensor]


def run_layer(
    x: Tensor,
    weight: Tensor,
    src_attention: Tensor,
    dst_attention: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: LayerSettings,
) -> Tensor:
    """Return the output [num_dst, out_features] of the layer that `variants.layer_operator.LayerInputs` defines.

    It is differentiable if `settings.by_src` is set. The arguments are not checked.
    """
    if settings.by_src is not None:
        return _LayerFunction.apply(x, weight, src_attention, dst_attention, bias, residual, settings)
    out, epilogue = _prepare_output(x, src_attention, bias, residual, settings)
    backend, (heads, width) = op.get_backend(x.device.type), src_attention.shape
    if heads % 2 or settings.mean or settings.dropout or x.shape[0] * heads * width * x.itemsize < MIN_HALVED_BYTES:
        _project_and_attend(backend, x, weight, src_attention, dst_attention, settings, epilogue, out, None)
        return out
    for head_range in (slice(0, heads // 2), slice(heads // 2, heads)):
        columns = slice(head_range.start * width, head_range.stop * width)
        half_epilogue = epilogue._replace(
            bias=None if epilogue.bias is None else epilogue.bias[columns],
            residual=None if epilogue.residual is None else epilogue.residual[:, columns],
        )
        parameters = weight[columns], src_attention[head_range], dst_attention[head_range]
        _project_and_attend(backend, x, *parameters, settings, half_epilogue, out[:, columns], None)
    return out


def _prepare_output(
    x: Tensor, attention: Tensor, bias: Tensor | None, residual: Tensor | None, settings: LayerSettings
) -> tuple[Tensor, Epilogue]:
    """Return the uninitialised output, and the epilogue in the layout that the kernels read."""
    out = allocate_tensor(x, settings.dst_count, attention.shape[1] if settings.mean else attention.numel())
    bias, residual = None if bias is None else bias.contiguous(), None if residual is None else pack_rows(residual)
    return out, Epilogue(bias, residual, settings.elu, settings.mean)


def _make_arguments(
    values: Tensor, src_attention: Tensor, dst_attention: Tensor, settings: LayerSettings
) -> AttentionArguments:
    """Return the arguments of attention whose terms the kernels compute from `values`."""
    dst_values = values if settings.dst_count == values.shape[0] else values[: settings.dst_count]
    score = (None, None, settings.seed, settings.negative_slope, 1.0, settings.dropout)
    return AttentionArguments(
        values, dst_values, values, *score, src_attention.contiguous(), dst_attention.contiguous()
    )


def _project_and_attend(
    backend: ModuleType,
    x: Tensor,
    weight: Tensor,
    src_attention: Tensor,
    dst_attention: Tensor,
    settings: LayerSettings,
    epilogue: Epilogue,
    out: Tensor,
    stats: Tensor | None,
) -> Tensor:
    """Write `out` and `stats`, and return the projection [num_src, heads, width]."""
    values = project_rows(x, weight).view(x.shape[0], *src_attention.shape)
    arguments = _make_arguments(values, src_attention, dst_attention, settings)
    backend.run_forward(arguments, settings.by_dst, epilogue, out, stats)
    return values


def _is_projection_recomputed(x: Tensor, values: Tensor, settings: LayerSettings) -> bool:
    """Return whether the backward pass repeats the projection, which then does not add to a training step's peak.

    It does so in a first hidden layer on the CPU, whose projection would be held longest, if that is large and cheap.
    """
    is_first_hidden_layer = settings.elu and not x.requires_grad
    return values.nbytes >= max(MIN_RECOMPUTED_BYTES, x.nbytes) and is_first_hidden_layer and x.is_cpu


class _LayerFunction(torch.autograd.Function):
    """It saves its output only if it ends in ELU. An in-place change to that raises autograd's error."""

    boxed_grads_call = True  # where torch supports it, `backward` gets a list, and can free the output's gradient

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        src_attention: Tensor,
        dst_attention: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        settings: LayerSettings,
    ) -> Tensor:
        out, epilogue = _prepare_output(x, src_attention, bias, residual, settings)
        stats = allocate_stats(x, settings.dst_count, src_attention.shape[0])
        backend, operands = op.get_backend(x.device.type), (x, weight, src_attention, dst_attention)
        values = _project_and_attend(backend, *operands, settings, epilogue, out, stats)
        saved_values = None if _is_projection_recomputed(x, values, settings) else values
        ctx.save_for_backward(*operands, saved_values, stats, out if settings.elu else None)
        ctx.backend, ctx.settings, ctx.is_residual_input = backend, settings, residual is x
        return out

    @staticmethod
    def backward(ctx: Any, grad_outputs: Any) -> tuple[Tensor | None, ...]:
        grad_output = grad_outputs.pop() if isinstance(grad_outputs, list) else grad_outputs
        x, weight, src_attention, dst_attention, values, stats, elu_out = ctx.saved_tensors
        needs_x, needs_weight, _, _, needs_bias, needs_residual, _ = ctx.needs_input_grad
        backend, settings = ctx.backend, ctx.settings
        if is_plain_backward_needed(grad_output):
            grad_sum = grad_output if elu_out is None else grad_output * torch.where(elu_out > 0, 1, elu_out + 1)
            gradients = recompute_gradients(settings.recompute, (x, weight, src_attention, dst_attention), grad_sum)
            return *gradients, grad_sum.sum(0) if needs_bias else None, grad_sum if needs_residual else None, None

        # Each large tensor is released after its last use, unless the autograd graph is retained.
        ctx.maybe_clear_saved_tensors()
        if values is None:
            values = project_rows(x, weight).view(x.shape[0], *src_attention.shape)
        grad_output = grad_output.contiguous().detach()  # a new alias, so that the backend can count the others
        grad_sum, partial_sums = backend.run_epilogue_backward(values, grad_output, elu_out)
        del grad_output, elu_out
        arguments = _make_arguments(values, src_attention, dst_attention, settings)
        segments = settings.by_dst, settings.by_src
        grads = backend.run_layer_backward(arguments, *segments, grad_sum, stats, settings.mean, partial_sums)
        grad_residual = grad_sum if needs_residual else None
        del arguments, values, grad_sum
        grad_values, grad_x = grads.values.view(x.shape[0], weight.shape[0]), None
        if needs_x and ctx.is_residual_input:
            grad_x, grad_residual = project_rows(grad_values, weight.T, grad_residual), None
        elif needs_x:
            grad_x = project_rows(grad_values, weight.T)
        grad_weight = compute_weight_gradient(grad_values, x, weight) if needs_weight else None
        grad_bias = grads.bias if needs_bias else None
        return grad_x, grad_weight, grads.src_attention, grads.dst_attention, grad_bias, grad_residual, None
