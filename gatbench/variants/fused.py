"""The `fused` variant: attention in Numba kernels on the CPU and Triton kernels on CUDA.

It keeps nothing per edge between the forward and backward passes, and uses no atomics. This module translates a
`Graph` and a `Score` to the arguments of the operators in `ops.attention`.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gatbench.edge_inputs import EdgeInputs, EdgeProjection
from gatbench.errors import InputError, Unsupported
from gatbench.graph import Graph
from gatbench.ops.attention import op
from gatbench.ops.attention.arguments import EdgeOperands
from gatbench.ops.attention.layer_op import LayerSettings, run_layer
from gatbench.ops.attention.segments import Segments
from gatbench.ops.autograd_modes import is_transform_active
from gatbench.scores import SCORES, Score, widen
from gatbench.variants import reference
from gatbench.variants.input_checks import check_attention_inputs, check_tensors
from gatbench.variants.layer_operator import LayerInputs

MAX_WIDTH = 8192  # of one head's values or terms, which a kernel holds as one vector
MAX_PROJECTED_FEATURES = 16  # with more edge features, a matmul is faster than the projection in the kernels
MAX_PROJECTED_WIDTH = 512  # of a head; a wider projection and its gradient do not fit in a GPU program's registers


def attend(
    graph: Graph,
    src_terms: Tensor,
    dst_terms: Tensor,
    values: Tensor,
    score: Score,
    dropout: float,
    bias: Tensor | None = None,
    *,
    edge_terms: Tensor | EdgeProjection | None = None,
    edge_values: Tensor | EdgeProjection | None = None,
    edge_weight: Tensor | None = None,
    edge_mask: Tensor | None = None,
) -> Tensor:
    """Compute attention with the fused kernels. It saves four numbers for each destination and head.

    Higher derivatives, batched gradients, forward-mode AD and `torch.func` use plain torch, with its memory per edge.
    The arguments are those of `reference.attend`, and `bias` [heads, width], which is added to every destination.

    Returns:
        A new contiguous tensor [num_dst, heads, width], which the caller may change in place.

    Raises:
        InputError: If a tensor has the wrong shape or device.
        Unsupported: If a head is wider than `MAX_WIDTH`, or the device is neither a CPU nor a CUDA GPU.
    """
    edges = EdgeInputs(edge_terms, edge_values, edge_weight, edge_mask)
    check_attention_inputs(graph, src_terms, dst_terms, values, score, edges, bias)
    _check_widths(*values.shape[1:], *src_terms.shape[2:])
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and is_transform_active():
        out = reference.attend(graph, src_terms, dst_terms, values, score, dropout, **edges.to_keywords())
        return out if bias is None else out + bias.to(out.dtype)
    properties = SCORES[score.kind]
    if not properties.depends_on_terms:
        src_terms, dst_terms = torch.zeros_like(src_terms), torch.zeros_like(dst_terms)
        edges = edges._replace(edge_terms=None)
    operands, seed = (
        _make_edge_operands(edges, max(values.shape[2], *src_terms.shape[2:], 1)),
        _draw_seed(values, dropout),
    )
    tensors: tuple[Tensor | None, ...] = (bias, src_terms, dst_terms, values, score.weight, score.bias, *operands)
    if is_compiling:  # it cannot trace a custom function that is given one tensor twice
        tensors = tuple(None if tensor is None else tensor.view_as(tensor) for tensor in tensors)
    dot_scale = score.get_scale(src_terms.shape[2]) if properties.is_dot_product else None
    needs_features = any(isinstance(value, EdgeProjection) and value.features.requires_grad for value in edges)
    settings = (*properties.get_slopes(score.negative_slope), float(dropout), dot_scale, needs_features)
    if hasattr(graph, "apply_attention"):  # `interop.deferred_graph.DeferredGraph`, which has no segments yet
        return graph.apply_attention(*tensors, seed, *settings)
    recompute = None if is_compiling else partial(_recompute_attention, graph, score, seed, dropout, edge_mask)
    segments = _get_segments(graph, bool(dropout or edges.to_keywords()), tensors)
    return op.AttendFunction.apply(settings, segments, recompute, *tensors, seed)


def attend_layer(graph: Graph, inputs: LayerInputs) -> Tensor:
    """Compute a whole layer as one autograd node. `LayerInputs` defines the operands and the result.

    Raises:
        InputError: If a tensor has the wrong shape or device.
        Unsupported: In the cases of `attend`, under `torch.compile` or a transform, and if `x` and `weight` differ in
            dtype.
    """
    if torch.compiler.is_compiling() or is_transform_active():
        raise Unsupported("fused's layer operator runs in eager mode only, without transforms. Call attend.")
    _check_layer_inputs(graph, inputs)
    tensors = inputs.x, inputs.weight, inputs.src_attention, inputs.dst_attention, inputs.bias, inputs.residual
    by_dst, by_src = _get_segments(graph, bool(inputs.dropout), tensors)
    slope, dropout, seed = float(inputs.negative_slope), float(inputs.dropout), _draw_seed(inputs.x, inputs.dropout)
    mean = not inputs.concat and inputs.src_attention.shape[0] > 1
    recompute = partial(_recompute_layer, graph, slope, mean, seed, dropout)
    segments = Segments(*by_dst), None if by_src is None else Segments(*by_src)
    return run_layer(
        *tensors, LayerSettings(*segments, graph.num_dst, seed, slope, dropout, mean, inputs.elu, recompute)
    )


attend.attend_layer = attend_layer  # type: ignore[attr-defined]
attend.supports_dot = attend.supports_edge_projection = True  # type: ignore[attr-defined]


def _make_edge_operands(edges: EdgeInputs, width: int) -> EdgeOperands:
    """Return `edges` in the form that the kernels read. `width` is the larger of a head's value and term counts."""
    for value in edges[:2]:
        if isinstance(value, EdgeProjection) and (
            width > MAX_PROJECTED_WIDTH or not 0 < value.weight.shape[2] <= MAX_PROJECTED_FEATURES
        ):
            edges = edges.materialize_projections()
    (terms, term_projection), (values, value_projection) = (
        (value.features, value.weight.permute(2, 0, 1)) if isinstance(value, EdgeProjection) else (value, None)
        for value in (edges.edge_terms, edges.edge_values)
    )
    return EdgeOperands(terms, values, edges.edge_weight, term_projection, value_projection, edges.edge_mask)


def _check_layer_inputs(graph: Graph, inputs: LayerInputs) -> None:
    x, attention = inputs.x, inputs.src_attention
    if x.ndim != 2 or attention.ndim != 2 or not x.is_floating_point() or graph.num_dst > graph.num_src:
        raise InputError(
            f"A layer needs float x [num_src, in_features], src_attention [heads, width] and num_dst <= num_src, got "
            f"{x.dtype} {list(x.shape)}, {list(attention.shape)} and {graph}."
        )
    if x.dtype != inputs.weight.dtype:
        raise Unsupported(f"x and weight must have one dtype, got {x.dtype} and {inputs.weight.dtype}.")
    in_features, (heads, width) = x.shape[1], attention.shape
    out_features = heads * width if inputs.concat else width
    check_tensors(
        graph.device,
        ("x", x, (graph.num_src, in_features)),
        ("weight", inputs.weight, (heads * width, in_features)),
        ("src_attention", attention, (heads, width)),
        ("dst_attention", inputs.dst_attention, (heads, width)),
        ("bias", inputs.bias, (out_features,)),
        ("residual", inputs.residual, (graph.num_dst, out_features)),
    )
    _check_widths(heads, width)


def _check_widths(heads: int, *widths: int) -> None:
    if min(heads, *widths) < 1 or max(widths) > MAX_WIDTH:
        raise Unsupported(
            f'variant="fused" needs at least 1 head, from 1 to {MAX_WIDTH:,} wide, got heads={heads} and '
            f'width={max(widths):,}. Use "edge_softmax".'
        )


def _draw_seed(values: Tensor, dropout: float) -> Tensor | None:
    """Draw the dropout seed on the device, so that each replay of a CUDA graph gets a new one."""
    return torch.randint(2**62, (1,), device=values.device) if dropout else None


def _get_segments(
    graph: Graph, with_ids: bool, tensors: tuple[Tensor | None, ...]
) -> tuple[list[Tensor], list[Tensor] | None]:
    """Return the cached segments by destination, and by source if one of `tensors` will get a gradient."""
    by_dst = get_segments_by_destination(graph, with_ids)
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return by_dst, get_segments_by_source(graph, with_ids)
    return by_dst, None


def get_segments_by_destination(graph: Graph, with_ids: bool) -> list[Tensor]:
    """Return the cached fields of `Segments`. `with_ids` includes `edge_ids`, for dropout and edge inputs."""
    return graph.cached(_group_by_destination_with_ids if with_ids else _group_by_destination)


def get_segments_by_source(graph: Graph, with_ids: bool) -> list[Tensor]:
    """Return the cached transpose of `get_segments_by_destination`."""
    return graph.cached(_group_by_source_with_ids if with_ids else _group_by_source)


def _group_by_destination(graph: Graph, with_ids: bool = False) -> list[Tensor]:
    src, dst = graph.edges()
    return op.build_segments(dst, src, graph.num_dst, with_ids)


def _group_by_destination_with_ids(graph: Graph) -> list[Tensor]:
    return _group_by_destination(graph, with_ids=True)


def _group_by_source(graph: Graph) -> list[Tensor]:
    return op.transpose_segments(graph.cached(_group_by_destination), graph.num_src)


def _group_by_source_with_ids(graph: Graph) -> list[Tensor]:
    return op.transpose_segments(graph.cached(_group_by_destination_with_ids), graph.num_src)


def _recompute_attention(
    graph: Graph,
    score: Score,
    seed: Tensor | None,
    dropout: float,
    edge_mask: Tensor | None,
    src_terms: Tensor,
    dst_terms: Tensor,
    values: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *edge_operands: Tensor | None,
) -> Tensor:
    """Compute attention in plain torch, with the dropout mask that the kernels draw from `seed`."""
    operands = EdgeOperands(*edge_operands)
    edge_terms, edge_values = (
        tensor if tensor is None or projection is None else EdgeProjection(tensor, projection.permute(1, 2, 0))
        for tensor, projection in (
            (operands.terms, operands.term_projection),
            (operands.values, operands.value_projection),
        )
    )
    edges = EdgeInputs(edge_terms, edge_values, operands.weight, edge_mask)
    alpha = reference.compute_weights(graph, src_terms, dst_terms, replace(score, weight=weight, bias=bias), 0.0, edges)
    if seed is not None:
        alpha = alpha * op.compute_dropout_mask(seed, dropout, graph.num_edges, values)
    return reference.sum_messages(graph, alpha, values, edge_values).to(values.dtype)


def _recompute_layer(
    graph: Graph,
    negative_slope: float,
    mean: bool,
    seed: Tensor | None,
    dropout: float,
    x: Tensor,
    weight: Tensor,
    src_attention: Tensor,
    dst_attention: Tensor,
) -> Tensor:
    """Compute a layer in plain torch, up to its bias."""
    values = (x @ weight.T).view(x.shape[0], *src_attention.shape)
    terms = (widen(values) * src_attention).sum(-1), (widen(values[: graph.num_dst]) * dst_attention).sum(-1)
    out = _recompute_attention(graph, Score("gat", negative_slope), seed, dropout, None, *terms, values)
    return out.mean(1) if mean else out.flatten(1)
