"""The `forward` methods of PyG's GATConv, GATv2Conv and TransformerConv, with the stock arguments and output shapes.

Each takes the layer, its kind and the kernel, and then the arguments of the stock method. It raises `Unsupported` for
a call that it cannot run. That includes every invalid call, so that the stock code runs and raises the stock error.
"""

from typing import Any

import torch
from torch import Tensor

from gatbench.edge_inputs import NO_EDGE_INPUTS, EdgeInputs
from gatbench.errors import Unsupported
from gatbench.interop.pyg_graph import add_self_loops, convert_edge_index
from gatbench.interop.shared_forward import (
    CallOptions,
    aggregate_operands,
    check_edge_features,
    check_features,
    compute_layer_output,
)
from gatbench.nn.conversion import LayerKind, get_layer_parameters
from gatbench.nn.projections import (
    Features,
    make_dot_edge_inputs,
    make_dot_operands,
    make_gat_edge_inputs,
    make_gatv2_edge_inputs,
)
from gatbench.variants.kernel import Kernel

# By class name: whether the installed release returns weights for `return_attention_weights=False`.
_RETURNS_WEIGHTS_FOR_FALSE: dict[str, bool] = {}


def probe_stock_class(stock_class: type) -> None:
    """Record how `stock_class` treats `return_attention_weights=False`. Call it before running such a layer."""
    # vmap would reject the random initialization of the layer.
    with torch._C._DisableFuncTorch(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        edge_index = torch.zeros(2, 0, dtype=torch.int64)
        result = stock_class(1, 1)(torch.zeros(1, 1), edge_index, return_attention_weights=False)
    _RETURNS_WEIGHTS_FOR_FALSE[stock_class.__name__] = isinstance(result, tuple)


def run_gat(
    conv: Any,
    kind: LayerKind,
    kernel: Kernel,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    size: Any = None,
    return_attention_weights: bool | None = None,
) -> Any:
    """Run a GATConv. Like the stock layer, it ignores `edge_attr` without `edge_dim`."""
    edge_attr = None if edge_attr is None or conv.lin_edge is None else edge_attr
    return _run_additive_layer(conv, kind, kernel, x, edge_index, edge_attr, size, return_attention_weights)


def run_gatv2(
    conv: Any,
    kind: LayerKind,
    kernel: Kernel,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    return_attention_weights: bool | None = None,
) -> Any:
    """Run a GATv2Conv."""
    if edge_attr is not None and conv.lin_edge is None:
        raise Unsupported("it was called with edge_attr, but has no edge_dim")
    return _run_additive_layer(conv, kind, kernel, x, edge_index, edge_attr, None, return_attention_weights)


def run_transformer(
    conv: Any,
    kind: LayerKind,
    kernel: Kernel,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    return_attention_weights: bool | None = None,
) -> Any:
    """Run a TransformerConv."""
    src, dst = _split_features(x)
    check_features(src, conv.lin_key.weight)
    check_features(dst, conv.lin_query.weight)
    graph = convert_edge_index(edge_index, src.shape[0], dst.shape[0], src.device)
    edges = NO_EDGE_INPUTS
    if conv.lin_edge is not None:
        check_edge_features(edge_attr, conv.lin_edge.weight, graph.num_edges)
        edges = make_dot_edge_inputs(edge_attr, conv.lin_edge.weight, conv.heads)
    elif edge_attr is not None:  # the stock layer adds it to the values
        expected = ((graph.num_edges, conv.heads, conv.out_channels), src.dtype, src.device)
        if not isinstance(edge_attr, Tensor) or (edge_attr.shape, edge_attr.dtype, edge_attr.device) != expected:
            raise Unsupported("without edge_dim, its edge_attr is not [edges, heads, out_channels] like its values")
        edges = EdgeInputs(edge_values=edge_attr)

    weights_shape = _get_weights_shape(conv, kind, edge_index, return_attention_weights)
    dropout = conv.dropout if conv.training else 0.0
    options = CallOptions(kernel, dropout, conv.concat, weights_shape, drops_returned_weights=False)
    features = Features(src, None if dst is src else dst, dst.shape[0])
    operands = make_dot_operands(features, conv.lin_key, conv.lin_query, conv.lin_value, conv.heads)
    # Under autocast on CUDA the stock layer's softmax runs in float32, and promotes its output.
    dtype = conv.lin_key.weight.dtype if src.is_cuda else operands.values.dtype
    output, weights = aggregate_operands(graph, operands, edges, options, None, dtype)
    if conv.root_weight:
        root = conv.lin_skip(dst)
        if conv.lin_beta is None:
            output = output + root
        else:
            gate = conv.lin_beta(torch.cat([output, root, output - root], -1)).sigmoid()
            output = gate * root + (1 - gate) * output
    return output if weights is None else (output, (edge_index, weights))


def _run_additive_layer(
    conv: Any, kind: LayerKind, kernel: Kernel, x: Any, edge_index: Any, edge_attr: Any, size: Any, weights_flag: Any
) -> Any:
    parameters = get_layer_parameters(conv, kind)
    src, dst = _split_features(x)
    has_dst_terms = dst is not None or kind.score != "gat"  # only GATConv accepts `(x, None)`
    if not has_dst_terms:
        parameters = parameters._replace(dst=parameters.src, attention=parameters.attention[:1] * 2, residual=None)
        dst = src
    check_features(src, parameters.src.weight)
    if dst is not src or parameters.dst is not parameters.src:
        check_features(dst, parameters.dst.weight)
    num_src, num_dst = src.shape[0], dst.shape[0] if has_dst_terms or size is None else size[1]
    if size is not None and tuple(size) != (num_src, num_dst):
        raise Unsupported("its size argument differs from the row counts of its features")
    weights_shape = _get_weights_shape(conv, kind, edge_index, weights_flag)
    graph, edge_mask = convert_edge_index(edge_index, num_src, num_dst, src.device), None
    if edge_attr is not None:
        edge_attr = edge_attr[:, None] if isinstance(edge_attr, Tensor) and edge_attr.ndim == 1 else edge_attr
        check_edge_features(edge_attr, conv.lin_edge.weight, graph.num_edges)
        if conv.add_self_loops and edge_index.layout != torch.strided:
            raise Unsupported("self-loops cannot be added to a sparse adjacency matrix with edge_attr")
    if conv.add_self_loops:
        graph, edge_attr, edge_mask = add_self_loops(graph, edge_attr, conv.fill_value, weights_shape is not None)

    dropout = conv.dropout if conv.training else 0.0
    options = CallOptions(kernel, dropout, conv.concat, weights_shape, conv.negative_slope, has_dst_terms)
    features = Features(src, None if dst is src else dst, dst.shape[0])
    edges = _make_edge_inputs(conv, kind, edge_attr, edge_mask)
    output, weights = compute_layer_output(parameters, graph, features, edges, options)
    if weights is None:
        return output
    ids = torch.stack(graph.edges()) if conv.add_self_loops else edge_index
    return output, (ids, weights) if edge_mask is None else (ids[:, edge_mask], weights[edge_mask])


def _split_features(x: Any) -> tuple[Any, Any]:
    """Return the features of the sources and of the destinations."""
    if not isinstance(x, (tuple, list)):
        return x, x
    if len(x) != 2:
        raise Unsupported("its features are neither a tensor nor a pair")
    return x[0], x[1]


def _make_edge_inputs(conv: Any, kind: LayerKind, edge_attr: Tensor | None, edge_mask: Tensor | None) -> EdgeInputs:
    """Return the edge inputs of a GATConv or GATv2Conv."""
    if edge_attr is None:
        return NO_EDGE_INPUTS if edge_mask is None else EdgeInputs(edge_mask=edge_mask)
    if kind.score == "gat":
        edges = make_gat_edge_inputs(edge_attr, conv.lin_edge.weight, conv.att_edge.squeeze(0))
    else:
        edges = make_gatv2_edge_inputs(edge_attr, conv.lin_edge.weight, conv.heads)
    return EdgeInputs(edges.edge_terms, edge_mask=edge_mask)


def _get_weights_shape(conv: Any, kind: LayerKind, edge_index: Any, weights_flag: Any) -> tuple[int] | None:
    """Return `CallOptions.weights_shape` for `return_attention_weights=weights_flag`."""
    if weights_flag is None or not (weights_flag or _RETURNS_WEIGHTS_FOR_FALSE[kind.stock_class.__name__]):
        return None
    if isinstance(edge_index, Tensor) and edge_index.layout != torch.strided:
        raise Unsupported("attention weights were requested for a sparse adjacency matrix")
    return (conv.heads,)
