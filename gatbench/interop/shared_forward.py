"""The computation that the accelerated DGL and PyG layers share: from parameters and features to the output."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gatbench.edge_inputs import NO_EDGE_INPUTS, EdgeInputs
from gatbench.errors import Unsupported
from gatbench.graph import Graph
from gatbench.interop.deferred_graph import DeferredGraph
from gatbench.interop.graph_cache import UncheckedGraph
from gatbench.nn.aggregation import aggregate_messages, apply_layer_operator, is_layer_operator_usable
from gatbench.nn.conversion import LayerParameters
from gatbench.nn.projections import Features, Operands, make_gat_operands, make_gatv2_operands
from gatbench.ops.linear import apply_linear, to_dense
from gatbench.variants import fused, reference
from gatbench.variants.kernel import Kernel
from gatbench.variants.layer_operator import LayerInputs


class CallOptions(NamedTuple):
    """The settings of one call of a stock layer."""

    kernel: Kernel
    dropout: float  # of the attention weights; 0 in evaluation mode
    concat: bool  # whether the heads are concatenated or averaged
    weights_shape: tuple[int, ...] | None  # of one edge's returned attention weights; None to return no weights
    negative_slope: float = 0.0
    has_dst_terms: bool = True  # False for PyG's `(x, None)`, whose logits depend only on the sources
    drops_returned_weights: bool = True  # False if the layer returns its weights before dropout
    elu: bool = False  # whether `compute_layer_output` ends in ELU


def compute_layer_output(
    parameters: LayerParameters, graph: Graph, features: Features, edges: EdgeInputs, options: CallOptions
) -> tuple[Tensor, Tensor | None]:
    """Compute the projection, attention, head reduction, bias and residual of a layer with an additive score.

    Args:
        parameters: The stock layer's parameters.
        graph: The edges, including any self-loops.
        features: The input, after input dropout.
        edges: The edge inputs, in the edge order of `graph`.
        options: The settings of the call.

    Returns:
        The results of `aggregate_operands`, in the dtype of the parameters, and with the residual added.

    Raises:
        Unsupported: In the cases of `aggregate_operands`.
    """
    dtype = parameters.attention[0].dtype
    output = _apply_layer_operator(parameters, graph, features, options) if edges is NO_EDGE_INPUTS else None
    if output is not None:
        # The operator saves an output that ends in ELU, and the caller of a stock layer may modify it in place.
        needs_copy = options.elu and output.requires_grad
        return output.to(dtype, copy=True) if needs_copy or output.dtype != dtype else output, None
    operands = _project_features(parameters, features, options.negative_slope)
    if not options.has_dst_terms:
        operands = operands._replace(dst_terms=operands.src_terms.new_zeros(graph.num_dst, operands.values.shape[1]))
    output, weights = aggregate_operands(graph, operands, edges, options, parameters.bias, dtype)
    if parameters.residual is not None:
        output = output + _apply_residual(parameters.residual, features.get_destination_features())
    return F.elu(output) if options.elu else output, weights


def aggregate_operands(
    graph: Graph, operands: Operands, edges: EdgeInputs, options: CallOptions, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Compute attention, reduce the heads and add `bias` [out_features].

    Attention runs on `options.kernel`, with two exceptions that run edge by edge in plain torch: an `UncheckedGraph`,
    and a call whose output must be computed from the returned weights because of dropout or autograd.

    Returns:
        The output, [num_dst, heads * width] with `options.concat` and [num_dst, width] without, and the attention
        weights [edges, *options.weights_shape] or None. Both have `dtype`.

    Raises:
        Unsupported: If the kernel does not support the operands, or an `UncheckedGraph` has an invalid id.
    """
    returns_weights = options.weights_shape is not None
    weights: Tensor | None
    if returns_weights and isinstance(graph, DeferredGraph) and torch.compiler.is_compiling():
        output, weights = _attend_with_compiled_weights(graph, operands, edges, options, bias, dtype)
    elif isinstance(graph, UncheckedGraph) or (returns_weights and (options.dropout or torch.is_grad_enabled())):
        output, weights = _attend_edgewise(graph, operands, edges, options, bias, dtype)
    else:
        if isinstance(graph, DeferredGraph) and options.kernel.attend is not fused.attend:
            raise Unsupported('only variant="fused" can prepare its graph inside a CUDA graph')
        output, _ = aggregate_messages(
            options.kernel, graph, operands, options.dropout, options.concat, bias, edges=edges
        )
        weights = _compute_weights(graph, operands, edges, options, dtype) if returns_weights else None
    return output if output.dtype == dtype else output.to(dtype), weights if returns_weights else None


def check_features(x: Any, weight: Tensor, name: str = "features") -> None:
    """Raise `Unsupported` unless `x` is a matrix to which the linear map with `weight` applies."""
    if not isinstance(x, Tensor) or x.ndim != 2 or x.shape[1] != weight.shape[1]:
        raise Unsupported(f"its {name} are not [rows, {weight.shape[1]}]")
    if x.device != weight.device or not (x.is_cpu or x.is_cuda):
        raise Unsupported(f"its {name} are on {x.device}")
    if x.dtype != weight.dtype and not (x.is_floating_point() and torch.is_autocast_enabled(x.device.type)):
        raise Unsupported(f"its {name} are {x.dtype} and its weights are {weight.dtype}")


def check_edge_features(edge_attr: Any, weight: Tensor, edge_count: int) -> None:
    """Raise `Unsupported` unless `edge_attr` is a dense matrix of `edge_count` rows to which `weight` applies."""
    check_features(edge_attr, weight, "edge features")
    if edge_attr.shape[0] != edge_count or edge_attr.layout != torch.strided:
        raise Unsupported("its edge features are not a dense matrix with one row for each edge")


def _apply_layer_operator(
    parameters: LayerParameters, graph: Graph, features: Features, options: CallOptions
) -> Tensor | None:
    """Return the output from the kernel's whole-layer operator, or None if that does not apply to the call."""
    if (
        len(parameters.attention) != 2
        or parameters.src is not parameters.dst
        or options.weights_shape is not None
        or not options.has_dst_terms
        or isinstance(graph, (UncheckedGraph, DeferredGraph))
        or not is_layer_operator_usable(options.kernel, features)
    ):
        return None
    residual = None
    if parameters.residual is not None:
        residual = _apply_residual(parameters.residual, features.get_destination_features())
    inputs = LayerInputs(
        features.src,
        parameters.src.weight,
        parameters.attention[0].squeeze(0),
        parameters.attention[1].squeeze(0),
        parameters.bias,
        residual,
        options.negative_slope,
        options.dropout,
        options.concat,
        options.elu,
    )
    return apply_layer_operator(options.kernel, graph, inputs)


def _project_features(parameters: LayerParameters, features: Features, negative_slope: float) -> Operands:
    # The gradient of `squeeze` is a view, whereas that of indexing is a copy.
    vectors = [vector.squeeze(0) for vector in parameters.attention]
    src, dst = parameters.src, parameters.dst
    if len(vectors) == 1:
        return make_gatv2_operands(features, src, dst, vectors[0], negative_slope)
    return make_gat_operands(features, src.weight, dst.weight, vectors[0], vectors[1], negative_slope)


def _compute_weights(
    graph: Graph, operands: Operands, edges: EdgeInputs, options: CallOptions, dtype: torch.dtype
) -> Tensor:
    """Return the attention weights, in the shape and dtype that the caller receives if it requested them."""
    dropout = options.dropout if options.drops_returned_weights else 0.0
    weights = reference.compute_weights(graph, operands.src_terms, operands.dst_terms, operands.score, dropout, edges)
    if options.weights_shape is None:
        return weights
    return weights.view(weights.shape[0], *options.weights_shape).to(dtype)


def _attend_edgewise(
    graph: Graph, operands: Operands, edges: EdgeInputs, options: CallOptions, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the output before the residual, and the attention weights from which it was computed."""
    try:
        weights = _compute_weights(graph, operands, edges, options, dtype)
    except (IndexError, RuntimeError) as error:
        if not isinstance(graph, UncheckedGraph):
            raise
        raise Unsupported(f"indexing with its edges failed: {error}".rstrip(".")) from error
    factors = weights if options.drops_returned_weights else F.dropout(weights, options.dropout)
    output = reference.sum_messages(graph, factors.flatten(1), operands.values, edges.edge_values)
    output = output.flatten(1) if options.concat else output.mean(1)
    return (output if bias is None else output + bias), weights


def _attend_with_compiled_weights(
    graph: Graph, operands: Operands, edges: EdgeInputs, options: CallOptions, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the results of `_attend_edgewise`, with the output from the kernel.

    One result of compiled code cannot be differentiated with respect to another, so they only share the dropout mask.
    """
    weights = _compute_weights(graph, operands, edges, options._replace(dropout=0.0), dtype)
    if options.dropout:
        factors = F.dropout(torch.ones_like(weights), options.dropout)
        edges = edges._replace(edge_weight=factors)
        weights = weights * factors if options.drops_returned_weights else weights
    return aggregate_messages(options.kernel, graph, operands, 0.0, options.concat, bias, edges=edges)[0], weights


def _apply_residual(module: Any, x: Tensor) -> Tensor:
    """Apply a stock layer's residual `module`, which is a linear map or the identity."""
    if hasattr(module, "weight"):
        return apply_linear(x, module.weight, module.bias)
    return to_dense(x)
