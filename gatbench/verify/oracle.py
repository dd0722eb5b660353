"""Computes the expected results of a case in float64, and a bound on the rounding error of each element.

Every element is a sum. Its absolute tolerance is the relative tolerance times the sum of the magnitudes of its terms,
so that a small element is checked at its own scale and cancellation causes no false positive.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gatbench.edge_inputs import EdgeProjection
from gatbench.variants import reference
from gatbench.verify.cases import Case
from gatbench.verify.graphs import get_max_degrees
from gatbench.verify.inputs import (
    GRAD_OUTPUT,
    Tensors,
    get_aliases,
    get_attend_arguments,
    get_edge_inputs,
    list_differentiable_inputs,
    map_floats,
)
from gatbench.verify.probes import find_unobserved_sources
from gatbench.verify.tolerance import compute_tolerance, get_accumulator_epsilon

OUTPUT = "out"


@dataclass(frozen=True)
class Expected:
    """A float64 result of the reference, and the permitted error of each of its elements."""

    value: Tensor
    absolute_tolerance: Tensor


def compute_expected(case: Case, inputs: Tensors, mask: Tensor | None = None) -> dict[str, Expected]:
    """Run the float64 reference on a case.

    Args:
        case: The case.
        inputs: The result of `make_inputs(case)`.
        mask: The dropout factors [edges, heads] that multiply the attention weights, or None for no dropout.
    Returns:
        The output under the key `OUTPUT`, and each required gradient under the name of its input.
    """
    graph = case.graph
    exact = map_floats(inputs, lambda tensor: tensor.to(torch.float64, copy=True).requires_grad_())
    operands = _project_features(case, exact) if case.is_layer else exact
    src_terms, dst_terms, values, score = get_attend_arguments(case, operands)
    edges = get_edge_inputs(case, exact).materialize_projections()
    weights = reference.compute_weights(graph, src_terms, dst_terms, score, 0.0, edges)
    aggregate = reference.sum_messages(graph, weights if mask is None else weights * mask, values, edges.edge_values)
    preactivation = _reduce_heads(case, aggregate) + exact.get("bias", 0) + exact.get("residual", 0)
    output = F.elu(preactivation) if case.elu else preactivation
    leaves = {name: tensor for name, tensor in exact.items() if tensor.requires_grad}
    gradients = torch.autograd.grad(output, list(leaves.values()), exact[GRAD_OUTPUT], materialize_grads=True)
    results = {OUTPUT: output.detach(), **dict(zip(leaves, gradients, strict=True))}
    with torch.no_grad():
        if case.edge_weight:  # the bounds need α itself
            edges = edges._replace(edge_weight=None)
            weights = reference.compute_weights(graph, src_terms, dst_terms, score, 0.0, edges)
        if case.is_layer:
            errors = _bound_layer_errors(case, exact, operands, weights, preactivation)
        else:
            errors = _bound_attention_errors(case, exact, _get_magnitudes(exact), weights)
    if case.dropout:  # the output shows only the masks of the probe sources
        is_unobserved = find_unobserved_sources(case)
        errors["x" if case.is_layer else "values"][is_unobserved] = math.inf
        for name in errors.keys() & {"edge_values", "edge_values.features"}:
            errors[name][is_unobserved[graph.src]] = math.inf
    for alias, name in get_aliases(case).items():
        results[name], errors[name] = results[name] + results[alias], errors[name] + errors[alias]
    underflow_error = torch.finfo(case.dtype).tiny
    names = (OUTPUT, *list_differentiable_inputs(case, inputs))
    return {name: Expected(results[name], errors[name] + underflow_error) for name in names}


def _project_features(case: Case, inputs: Tensors) -> Tensors:
    """Compute the arguments of `attend` from the inputs of `attend_layer`."""
    return _compute_terms(case, inputs["x"] @ inputs["weight"].T, inputs)


def _compute_terms(case: Case, projection: Tensor, inputs: Tensors) -> Tensors:
    values = projection.unflatten(1, (case.heads, case.width))
    return {
        "values": values,
        "src_terms": (values * inputs["src_attention"]).sum(-1),
        "dst_terms": (values[: case.graph.num_dst] * inputs["dst_attention"]).sum(-1),
    }


def _reduce_heads(case: Case, aggregate: Tensor) -> Tensor:
    if not case.is_layer:
        return aggregate
    return aggregate.flatten(1) if case.concat else aggregate.mean(1)


def _get_magnitudes(tensors: Tensors) -> Tensors:
    return map_floats(tensors, torch.abs)


def _sum_by_node(nodes: Tensor, per_edge: Tensor, node_count: int) -> Tensor:
    return per_edge.new_zeros(node_count, *per_edge.shape[1:]).index_add(0, nodes, per_edge)


def _gather_with_edges(case: Case, inputs: Tensors) -> tuple[Tensor, Tensor, Tensor]:
    """Return `src_terms[u] + edge_terms[e]`, `dst_terms[v]` and `values[u] + edge_values[e]` for each edge."""
    edges, src = get_edge_inputs(case, inputs).materialize_projections().to_keywords(), case.graph.src
    return (
        inputs["src_terms"][src] + edges.get("edge_terms", 0),
        inputs["dst_terms"][case.graph.dst],
        inputs["values"][src] + edges.get("edge_values", 0),
    )


def _bound_attention_errors(case: Case, exact: Tensors, magnitudes: Tensors, weights: Tensor) -> Tensors:
    """Bound the errors of the output and the gradients of `attend`.

    `magnitudes` bounds the absolute inputs, and `weights` [edges, heads] is α.
    """
    src, dst, num_src, num_dst = case.graph.src, case.graph.dst, case.graph.num_src, case.graph.num_dst
    score, magnitude_score = get_attend_arguments(case, exact)[3], get_attend_arguments(case, magnitudes)[3]
    storage, accumulator_epsilon = torch.finfo(case.dtype), get_accumulator_epsilon(case.dtype)
    max_slope = max(1.0, abs(score.negative_slope))
    relative_tolerance = compute_tolerance(case.dtype, max(get_max_degrees(case.graph)))
    is_kept = exact["edge_mask"][:, None] if "edge_mask" in exact else 1
    src_magnitudes, dst_magnitudes, value_magnitudes = _gather_with_edges(case, magnitudes)

    # The absolute error of a logit becomes a relative error of every weight in its row.
    rounding_error = (storage.eps + 8 * accumulator_epsilon) * max_slope
    logit_error = rounding_error * magnitude_score.compute_logits(src_magnitudes, dst_magnitudes).abs() * is_kept
    rows = dst[:, None].expand_as(logit_error)
    row_error = logit_error.new_zeros(num_dst, case.heads).scatter_reduce(0, rows, logit_error, "amax")
    relative_error = relative_tolerance + row_error.clamp(max=20).expm1()[dst]

    # A weight far below the row maximum may be flushed to zero, and dropout scales the kept weights up.
    weights = (weights + max(storage.tiny, accumulator_epsilon)) * is_kept / (1 - case.dropout or 1)
    edge_weight, grad_magnitudes = magnitudes.get("edge_weight", 1), magnitudes[GRAD_OUTPUT][dst]
    weight_error = (relative_error * weights * edge_weight)[..., None]
    message_grad_error = weight_error * grad_magnitudes
    edge_weight_grad = weights * (grad_magnitudes * value_magnitudes).sum(-1)
    bias_error = relative_tolerance * magnitudes.get("bias", 0)
    errors = {
        OUTPUT: _sum_by_node(dst, weight_error * value_magnitudes, num_dst) + bias_error,
        "values": _sum_by_node(src, message_grad_error, num_src),
        "edge_values": message_grad_error,
        "edge_weight": relative_error * edge_weight_grad,
        "bias": relative_tolerance * magnitudes[GRAD_OUTPUT].sum(0),
    }

    # The gradient of a logit is α (g·value - Σ α g·value), where each value is multiplied by its edge_weight.
    weighted_grad = edge_weight_grad * edge_weight
    weighted_grad_sum = _sum_by_node(dst, weighted_grad, num_dst)[dst]
    logit_grad = max_slope * (weighted_grad + weights * weighted_grad_sum * (1 - case.dropout))
    if case.score_properties.is_dot_product:
        product_error = (logit_grad * relative_error)[..., None] * abs(score.get_scale(src_magnitudes.shape[2]))
        src_error, dst_error = product_error * dst_magnitudes, product_error * src_magnitudes
    else:
        # Either one-sided derivative of LeakyReLU is correct where the sign of its input is within rounding error. The
        # sum of two exact terms has an exact sign, but a layer rounds its terms, and a sum of three is rounded twice.
        t, t_magnitude = torch.add(*_gather_with_edges(case, exact)[:2]), src_magnitudes + dst_magnitudes
        is_sign_ambiguous = t.abs() <= rounding_error * t_magnitude * (case.is_layer or case.edge_terms != "none")
        if case.score_properties.has_outer_activation:
            relative_error = relative_error + 2 * (replace(score, negative_slope=1.0)(t).abs() <= logit_error)
        if score.weight is None:
            src_error = logit_grad * (relative_error + 2 * is_sign_ambiguous)
        else:
            src_error = logit_grad[..., None] * (relative_error[..., None] + 2 * is_sign_ambiguous) * score.weight.abs()
            errors["score.weight"] = ((logit_grad * relative_error)[..., None] * t_magnitude).sum(0)
            errors["score.bias"] = (logit_grad * relative_error).sum(0)
        dst_error = src_error
    errors["src_terms"] = _sum_by_node(src, src_error, num_src)
    errors["dst_terms"] = _sum_by_node(dst, dst_error, num_dst)
    errors["edge_terms"] = src_error
    return errors | _bound_projection_errors(case, magnitudes, errors)


def _bound_projection_errors(case: Case, magnitudes: Tensors, errors: Tensors) -> Tensors:
    """Propagate the bounds of the gradients of `edge_terms` and `edge_values` through their projections."""
    bounds = {}
    for name, value in get_edge_inputs(case, magnitudes).to_keywords().items():
        if isinstance(value, EdgeProjection):
            error = errors[name] + torch.finfo(case.dtype).tiny
            bounds[f"{name}.features"] = torch.einsum("ehs,hsf->ef", error, value.weight)
            bounds[f"{name}.weight"] = torch.einsum("ehs,ef->hsf", error, value.features)
    return bounds


def _bound_layer_errors(
    case: Case, exact: Tensors, operands: Tensors, weights: Tensor, preactivation: Tensor
) -> Tensors:
    """Propagate the error bounds of `attend` through the projection, the head reduction and the activation.

    The bounds of the gradients depend on the bias and the residual only through the derivative of ELU.
    """
    num_dst, magnitudes = case.graph.num_dst, _get_magnitudes(exact)
    storage = torch.finfo(case.dtype)
    relative_tolerance = compute_tolerance(case.dtype, max(get_max_degrees(case.graph)))
    # The rounding error of a dot product scales with its result and with the Euclidean norm of its terms.
    z_magnitude = operands["values"].abs().flatten(1) + (exact["x"].square() @ exact["weight"].square().T).sqrt()
    operand_magnitudes = _compute_terms(case, z_magnitude, magnitudes)

    def bound_attention_errors(grad_magnitude: Tensor) -> Tensors:
        if case.concat:
            per_head = grad_magnitude.unflatten(1, (case.heads, case.width))
        else:
            per_head = grad_magnitude[:, None].expand(-1, case.heads, -1) / case.heads
        return _bound_attention_errors(case, operands, operand_magnitudes | {GRAD_OUTPUT: per_head}, weights)

    grad_magnitude = magnitudes[GRAD_OUTPUT]
    errors = bound_attention_errors(grad_magnitude)
    addend_magnitude = magnitudes.get("bias", 0) + magnitudes.get("residual", 0)
    output_error = _reduce_heads(case, errors[OUTPUT]) + relative_tolerance * addend_magnitude
    if case.elu:
        min_derivative, max_derivative = ((preactivation + sign * output_error).clamp(max=0).exp() for sign in (-1, 1))
        is_negative = min_derivative < 1
        # ELU may be computed as exp(x) - 1 and its derivative as output + 1. Both have an absolute error.
        elu_error = 8 * get_accumulator_epsilon(case.dtype) * is_negative
        output_error = output_error * max_derivative + relative_tolerance * F.elu(preactivation).abs() + elu_error
        derivative_error = max_derivative - min_derivative + storage.eps * is_negative + elu_error
        # Every gradient is linear in the output gradient, so the error of the derivative acts as a larger magnitude.
        grad_magnitude = grad_magnitude * (max_derivative + derivative_error / relative_tolerance)
        errors = bound_attention_errors(grad_magnitude)

    src_term_error, dst_term_error = (errors[name][..., None] + storage.tiny for name in ("src_terms", "dst_terms"))
    z_grad_error = errors["values"] + src_term_error * magnitudes["src_attention"] + storage.tiny
    z_grad_error[:num_dst] += dst_term_error * magnitudes["dst_attention"]
    return {
        OUTPUT: output_error,
        "x": z_grad_error.flatten(1) @ magnitudes["weight"],
        "weight": z_grad_error.flatten(1).T @ magnitudes["x"],
        "src_attention": (src_term_error * operand_magnitudes["values"]).sum(0),
        "dst_attention": (dst_term_error * operand_magnitudes["values"][:num_dst]).sum(0),
        "bias": relative_tolerance * grad_magnitude.sum(0),
        "residual": relative_tolerance * grad_magnitude,
    }
