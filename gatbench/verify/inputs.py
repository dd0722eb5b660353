"""Generates the tensors of a case, and copies them to the device with the strides that the case specifies."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gatbench.edge_inputs import EdgeInputs, EdgeProjection
from gatbench.scores import Score
from gatbench.variants.layer_operator import LayerInputs
from gatbench.verify.cases import Case, Layout
from gatbench.verify.probes import (
    find_unobserved_sources,
    make_probe_values,
    select_probe_columns,
    select_probe_sources,
)

type Tensors = dict[str, Tensor]
type NormalSampler = Callable[..., Tensor]

GRAD_OUTPUT = "grad_output"


def make_inputs(case: Case, seed: int = 0) -> Tensors:
    """Generate the inputs of a case, rounded to its dtype so that the kernel and the reference get equal values.

    Args:
        case: The case.
        seed: The seed of a private generator.
    Returns:
        Contiguous CPU tensors by name. For `attend` they are `src_terms`, `dst_terms`, `values` and, if the case has
        them, `score.weight`, `score.bias`, `bias` and the edge keywords. A projection is two tensors, such as
        `edge_terms.features` and `edge_terms.weight`. For `attend_layer` they are the tensor fields of `LayerInputs`.
        `grad_output` is the output gradient that the backward pass starts from.
    """
    generator = torch.Generator().manual_seed(seed)

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.promote_types(case.dtype, torch.float32))

    inputs = (_sample_layer_inputs if case.is_layer else _sample_attend_inputs)(case, sample_normal)
    for name, tensor in inputs.items():
        if (layout := _get_layout(case, name)).startswith("expanded"):
            tensor[:] = 0.75 if layout == "expanded" else tensor[:, :1].clone()
    return map_floats(inputs, lambda tensor: tensor.to(case.dtype))


def map_floats(inputs: Tensors, function: Callable[[Tensor], Tensor]) -> Tensors:
    """Return `inputs` with `function` applied to each floating-point tensor, which excludes `edge_mask`."""
    return {name: function(tensor) if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}


def _sample_attend_inputs(case: Case, sample_normal: NormalSampler) -> Tensors:
    graph, heads, width = case.graph, case.heads, case.width
    term_shape = case.term_shape
    inputs = {
        "src_terms": sample_normal(graph.num_src, *term_shape),
        "dst_terms": sample_normal(graph.num_dst, *term_shape),
        # A non-zero mean makes long sums grow, which exposes an accumulator with too little precision.
        "values": sample_normal(graph.num_src, heads, width) + 1,
        GRAD_OUTPUT: sample_normal(graph.num_dst, heads, width) + 0.5,
    }
    if case.score_properties.has_weight:
        inputs["score.weight"] = sample_normal(*term_shape) / math.sqrt(term_shape[-1])
    if case.score_properties.has_bias:
        # Subtract the mean of the hidden layer, so that the outer LeakyReLU gets inputs of both signs.
        inputs["score.bias"] = sample_normal(heads) / 4 - inputs["score.weight"].sum(-1) / math.sqrt(math.pi)
    if case.bias:
        inputs["bias"] = sample_normal(heads, width)
    _scale_terms(case, inputs)
    if case.dropout:
        inputs["values"].zero_()[select_probe_sources(case)] = make_probe_values(case).to(inputs["values"])
        if case.bias:  # in half precision, adding the bias would round a small attention weight away
            select_probe_columns(case, inputs["bias"][None]).zero_()
    if case.shared != "nothing":
        inputs["src_terms"] = inputs["values"]
    inputs |= _sample_edge_inputs(case, sample_normal)
    inputs |= {alias: inputs[name] for alias, name in get_aliases(case).items()}
    if case.dropout and case.edge_values != "none":
        _restrict_edge_values_to_probes(case, inputs)
    return inputs


def _sample_edge_inputs(case: Case, sample_normal: NormalSampler) -> Tensors:
    num_edges, inputs = case.graph.num_edges, {}
    for name, row_shape in (("edge_terms", case.term_shape), ("edge_values", (case.heads, case.width))):
        if getattr(case, name) == "tensor":
            inputs[name] = sample_normal(num_edges, *row_shape)
        elif getattr(case, name) == "projection":
            is_second_projection = "edge_terms.weight" in inputs and case.shared_edges == "nothing"
            feature_count = case.edge_features + 2 * is_second_projection
            inputs[f"{name}.features"] = sample_normal(num_edges, feature_count) + 0.5
            inputs[f"{name}.weight"] = sample_normal(*row_shape, feature_count) / math.sqrt(feature_count)
    if case.edge_weight:
        weight = sample_normal(num_edges, case.heads) + 0.75
        # Zeros expose a division by the weight. With dropout they would be read as dropped edges.
        inputs["edge_weight"] = weight.where(weight.abs() > 0.25, 0.5 if case.dropout else 0.0)
    if case.edge_mask != "none":
        inputs["edge_mask"] = case.make_edge_mask()
    return inputs


def _restrict_edge_values_to_probes(case: Case, inputs: Tensors) -> None:
    """Zero `edge_values` in the probe columns, and on the edges whose dropout mask the output does not show."""
    if case.edge_values == "tensor":
        per_edge = per_column = inputs["edge_values"]
    else:
        per_edge, per_column = inputs["edge_values.features"], inputs["edge_values.weight"].permute(2, 0, 1)
    per_edge[find_unobserved_sources(case)[case.graph.src]] = 0
    select_probe_columns(case, per_column).zero_()


def _get_large_logit(dtype: torch.dtype) -> float:
    """Return a magnitude L for which exp(L) overflows and exp(-0.2 L) underflows in `dtype`."""
    return 8 * math.log(torch.finfo(dtype).max)


def _scale_terms(case: Case, inputs: Tensors) -> None:
    src_terms, dst_terms = inputs["src_terms"], inputs["dst_terms"]
    large_logit = _get_large_logit(src_terms.dtype)
    if not case.score_properties.depends_on_terms:
        src_terms.zero_(), dst_terms.zero_()
    elif case.terms == "equal":
        src_terms[:] = src_terms[:1].clone()
    elif case.terms == "large spread":
        factor = math.sqrt(large_logit / 4) if case.score_properties.is_dot_product else large_logit / 4
        src_terms *= factor
        dst_terms *= factor
    elif case.terms == "large offset" and case.score_properties.is_dot_product:
        factor = math.sqrt(large_logit * math.sqrt(src_terms.shape[2]))
        src_terms[..., 0], dst_terms[0::2, :, 0], dst_terms[1::2, :, 0] = factor, factor, -factor
    elif case.terms == "large offset":
        dst_terms[0::2] += large_logit
        dst_terms[1::2] -= large_logit
        if case.score_properties.has_bias:
            inputs["score.bias"] -= 5 * large_logit


def _sample_layer_inputs(case: Case, sample_normal: NormalSampler) -> Tensors:
    graph, heads, width = case.graph, case.heads, case.width
    out_features = heads * width if case.concat else width
    in_features = out_features if case.residual == "x" else width + 8
    x = sample_normal(graph.num_src, in_features) + 0.5
    attention_scale = (_get_large_logit(x.dtype) / 4 if case.terms == "large spread" else 1) / math.sqrt(width)
    inputs = {
        "x": x,
        "weight": sample_normal(heads * width, in_features) / math.sqrt(in_features),
        "src_attention": sample_normal(heads, width) * attention_scale,
        "dst_attention": sample_normal(heads, width) * attention_scale,
        GRAD_OUTPUT: sample_normal(graph.num_dst, out_features) + 0.5,
    }
    addends = {"bias": sample_normal(out_features)} if case.bias else {}
    if case.residual == "separate":
        addends["residual"] = sample_normal(graph.num_dst, out_features)
    for addend in addends.values():
        if case.addends == "large":  # the output then has no significant bit of the aggregate
            addend *= 4 / torch.finfo(case.dtype).eps
        elif case.addends == "saturating":  # from mild saturation to an ELU that is exactly -1 in every dtype
            addend[..., ::2] -= torch.logspace(0.5, 2.1, (out_features + 1) // 2)
        if case.dropout:
            select_probe_columns(case, torch.atleast_2d(addend)).zero_()
    if case.dropout:  # a one-hot `x` makes the projection of each probe source its probe value
        probe_values = make_probe_values(case).flatten(1)
        x.zero_()[select_probe_sources(case), torch.arange(len(probe_values))] = 1
        inputs["weight"].zero_()[:, : len(probe_values)] = probe_values.T
    return inputs | addends | dict.fromkeys(get_aliases(case), x)


def get_aliases(case: Case) -> dict[str, str]:
    """Return the inputs of `case` that are the same tensor object as another, each with the name of that other."""
    if case.residual == "x":
        return {"residual": "x"}
    names = {"values": ["values"], "values and dst_terms": ["values", "dst_terms"]}.get(case.shared, [])
    if case.shared_edges == "features":
        suffixes = [".features"]
    elif case.shared_edges == "object":
        suffixes = [""] if case.edge_terms == "tensor" else [".features", ".weight"]
    else:
        suffixes = []
    return dict.fromkeys(names, "src_terms") | {f"edge_values{suffix}": f"edge_terms{suffix}" for suffix in suffixes}


def list_differentiable_inputs(case: Case, inputs: Tensors) -> list[str]:
    """Return the names of the `inputs` that require a gradient in `case`."""
    if case.forward_only:
        return []
    unused_terms = () if case.score_properties.depends_on_terms else ("src_terms", "dst_terms")
    constant_features = ("edge_terms.features", "edge_values.features") if case.constant_edge_features else ()
    excluded = (GRAD_OUTPUT, "edge_mask", *get_aliases(case), *unused_terms, *constant_features)
    return [name for name in inputs if name not in excluded and case.gradients in ("all", name)]


def get_attend_arguments(case: Case, inputs: Tensors) -> tuple[Tensor, Tensor, Tensor, Score]:
    """Return the arguments `src_terms`, `dst_terms`, `values` and `score` of `attend` from the `inputs` of `case`."""
    score = Score(case.score, case.negative_slope, inputs.get("score.weight"), inputs.get("score.bias"), case.scale)
    return inputs["src_terms"], inputs["dst_terms"], inputs["values"], score


def get_edge_inputs(case: Case, inputs: Tensors) -> EdgeInputs:
    """Return the edge keywords of `attend` from the `inputs` of `case`."""
    terms, values = (
        EdgeProjection(inputs[f"{name}.features"], inputs[f"{name}.weight"])
        if getattr(case, name) == "projection"
        else inputs.get(name)
        for name in ("edge_terms", "edge_values")
    )
    values = terms if case.shared_edges == "object" else values
    return EdgeInputs(terms, values, inputs.get("edge_weight"), inputs.get("edge_mask"))


def get_layer_inputs(case: Case, inputs: Tensors) -> LayerInputs:
    """Return the second argument of `attend_layer` from the `inputs` of `case`."""
    return LayerInputs(
        x=inputs["x"],
        weight=inputs["weight"],
        src_attention=inputs["src_attention"],
        dst_attention=inputs["dst_attention"],
        bias=inputs.get("bias"),
        residual=inputs.get("residual"),
        negative_slope=case.negative_slope,
        dropout=case.dropout,
        concat=case.concat,
        elu=case.elu,
    )


def copy_to_device(case: Case, inputs: Tensors, device: torch.device) -> Tensors:
    """Return copies of `inputs` on `device`, with the strides, aliases and `requires_grad` that `case` specifies."""
    copies = {name: _apply_layout(tensor.to(device), _get_layout(case, name)) for name, tensor in inputs.items()}
    if case.shared == "memory":
        copies["values"] = copies["src_terms"].detach()
    for name in list_differentiable_inputs(case, inputs):
        copies[name].requires_grad_()
    return copies | {alias: copies[name] for alias, name in get_aliases(case).items()}


def _get_layout(case: Case, name: str) -> Layout:
    if not name.startswith("edge_"):
        return case.gradient_layout if name == GRAD_OUTPUT else case.layout
    has_head_axis = name in ("edge_terms", "edge_values", "edge_weight")
    return case.edge_layout if has_head_axis or not case.edge_layout.startswith("expanded") else "contiguous"


def _apply_layout(tensor: Tensor, layout: Layout) -> Tensor:
    """Copy `tensor` into the strides of `layout`. The gaps hold NaN, which exposes a read from one."""
    shape = tensor.shape
    match layout:
        case "expanded":  # the gradient of out.sum()
            return tensor[(slice(1),) * tensor.ndim].clone().expand(shape)
        case "expanded over heads":  # the gradient of out.sum(1)
            return tensor[:, :1].clone().expand(shape)
        case "permuted":
            view = tensor.new_empty(shape[::-1]).permute(*reversed(range(tensor.ndim)))
        case "strided":
            view = tensor.new_full((*shape, 2), math.nan)[..., 1]
        case "padded":  # columns of a wider matrix
            view = tensor.new_full((shape[0], 2, *shape[1:]), math.nan)[:, 1]
        case "misaligned":
            view = tensor.new_full((tensor.numel() + 2,), math.nan)[1:-1].view(shape)
        case _:
            view = tensor.new_empty(shape)
    return view.copy_(tensor).detach()
