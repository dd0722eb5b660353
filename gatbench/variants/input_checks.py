"""Checks of the shapes, dtypes and devices of attention's operands. Each error names the argument."""

from typing import Any

import torch
from torch import Tensor

from gatbench.edge_inputs import EdgeInputs, EdgeProjection
from gatbench.errors import InputError
from gatbench.graph import Graph
from gatbench.scores import Score


def check_attention_inputs(
    graph: Graph,
    src_terms: Tensor,
    dst_terms: Tensor,
    values: Tensor,
    score: Score,
    edges: EdgeInputs,
    bias: Tensor | None = None,
) -> None:
    """Raise InputError unless the arguments of `attend` fit the graph and each other."""
    check_values(values)
    _, heads, width = values.shape
    properties = score.properties
    for name, is_required in (("weight", properties.has_weight), ("bias", properties.has_bias)):
        if is_required != (getattr(score, name) is not None):
            requirement = "a tensor" if is_required else "None"
            raise InputError(f"score.{name} must be {requirement} for the {score.kind} score.")
    term_shape: tuple[int, ...] = (heads,)
    if properties.has_vector_terms:
        if not isinstance(src_terms, Tensor) or src_terms.ndim != 3:
            received = describe_value(src_terms)
            raise InputError(f"src_terms must be [nodes, heads, term_size] for the {score.kind} score, got {received}.")
        term_shape = (heads, (src_terms if score.weight is None else score.weight).shape[-1])
    check_tensors(
        graph.device,
        ("values", values, (graph.num_src, heads, width)),
        ("src_terms", src_terms, (graph.num_src, *term_shape)),
        ("dst_terms", dst_terms, (graph.num_dst, *term_shape)),
        ("score.weight", score.weight, term_shape),
        ("score.bias", score.bias, (heads,)),
        ("bias", bias, (heads, width)),
    )
    for name, value in edges.to_keywords().items():
        row_shapes = {"edge_terms": term_shape, "edge_values": (heads, width), "edge_weight": (heads,), "edge_mask": ()}
        _check_edge_input(graph, name, value, row_shapes[name])


def check_values(values: Any) -> None:
    """Raise InputError unless `values` is a float tensor [nodes, heads, width]."""
    if not isinstance(values, Tensor) or values.ndim != 3 or not values.is_floating_point():
        raise InputError(f"values must be floats [nodes, heads, width], got {describe_value(values)}.")


def check_tensors(
    device: torch.device, *expectations: tuple[str, Tensor | None, tuple[int, ...]], is_mask: bool = False
) -> None:
    """Check each (name, tensor, shape) of floats, or of bool if `is_mask`. The kernels check nothing."""
    for name, tensor, shape in expectations:
        if tensor is not None and not (
            isinstance(tensor, Tensor)
            and tensor.shape == shape
            and tensor.device == device
            and tensor.layout == torch.strided
            and (tensor.dtype == torch.bool if is_mask else tensor.is_floating_point())
        ):
            expected = f"{list(shape)} on {device}, of {'bool' if is_mask else 'floats'}"
            raise InputError(f"{name} must be {expected}, got {describe_value(tensor)}.")


def _check_edge_input(graph: Graph, name: str, value: Any, row_shape: tuple[int, ...]) -> None:
    if not isinstance(value, EdgeProjection):
        check_tensors(graph.device, (name, value, (graph.num_edges, *row_shape)), is_mask=name == "edge_mask")
        return
    if len(row_shape) != 2:
        raise InputError(f"{name} must be a tensor {[graph.num_edges, *row_shape]}, got an EdgeProjection.")
    feature_count = value.weight.shape[-1]
    check_tensors(
        graph.device,
        (f"{name}.features", value.features, (graph.num_edges, feature_count)),
        (f"{name}.weight", value.weight, (*row_shape, feature_count)),
    )


def describe_value(value: Any) -> str:
    """Return the shape, device and dtype of a tensor, or the type name of another value, for an error message."""
    if not isinstance(value, Tensor):
        return type(value).__name__
    layout = "" if value.layout == torch.strided else f", with the unsupported layout {value.layout}"
    return f"{list(value.shape)} on {value.device}, of {value.dtype}{layout}"
