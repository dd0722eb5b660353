"""The `forward` methods of DGL's GATConv, GATv2Conv, EdgeGATConv and DotGatConv, with the stock arguments and shapes.

Each takes the layer, its kind and the kernel, and then the arguments of the stock method. It raises `Unsupported` for
a call that it cannot run. That includes every invalid call, so that the stock code runs and raises the stock error.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gatbench.edge_inputs import NO_EDGE_INPUTS, EdgeInputs, EdgeProjection
from gatbench.errors import Unsupported
from gatbench.graph import Graph
from gatbench.interop.deferred_graph import DeferredGraph
from gatbench.interop.graph_cache import get_cached_graph, get_dgl_cache_keys
from gatbench.interop.shared_forward import (
    CallOptions,
    aggregate_operands,
    check_edge_features,
    check_features,
    compute_layer_output,
)
from gatbench.nn.conversion import LayerKind, LayerParameters, get_layer_parameters
from gatbench.nn.projections import Features, Operands, make_gat_edge_inputs
from gatbench.ops.dropout import apply_dropout
from gatbench.ops.linear import apply_linear, slice_rows
from gatbench.runtime.imports import import_dgl
from gatbench.scores import Score
from gatbench.variants.kernel import Kernel

# By DGL's graph index, which DGL replaces whenever it adds or removes a node or an edge. The ids share DGL's memory.
_STRUCTURES = WeakIdKeyDictionary()


def run_gat(
    conv: Any,
    kind: LayerKind,
    kernel: Kernel,
    graph: Any,
    feat: Any,
    edge_weight: Any = None,
    get_attention: bool = False,
) -> Any:
    """Run a GATConv."""
    parameters, edges = get_layer_parameters(conv, kind), NO_EDGE_INPUTS
    graph, features = _convert_inputs(conv, graph, feat, parameters.src, parameters.dst)
    if edge_weight is not None:
        dtype = parameters.attention[0].dtype
        if not (
            isinstance(edge_weight, Tensor)
            and (edge_weight.shape, edge_weight.device) == ((graph.num_edges,), graph.device)
            and torch.promote_types(edge_weight.dtype, dtype) == dtype
        ):
            raise Unsupported(f"its edge_weight is not [edges] of {dtype} on {graph.device}")
        edges = EdgeInputs(edge_weight=edge_weight.to(dtype)[:, None].expand(-1, conv._num_heads))
    return _run_additive_layer(conv, kernel, parameters, graph, features, edges, get_attention)


def run_gatv2(conv: Any, kind: LayerKind, kernel: Kernel, graph: Any, feat: Any, get_attention: bool = False) -> Any:
    """Run a GATv2Conv."""
    parameters = get_layer_parameters(conv, kind)
    graph, features = _convert_inputs(conv, graph, feat, parameters.src, parameters.dst, requires_pair=False)
    return _run_additive_layer(conv, kernel, parameters, graph, features, NO_EDGE_INPUTS, get_attention)


def run_edge_gat(
    conv: Any, kind: LayerKind, kernel: Kernel, graph: Any, feat: Any, edge_feat: Any, get_attention: bool = False
) -> Any:
    """Run an EdgeGATConv."""
    parameters, weight, attention = get_layer_parameters(conv, kind), conv.fc_edge.weight, conv.attn_edge.squeeze(0)
    graph, features = _convert_inputs(conv, graph, feat, parameters.src, parameters.dst)
    check_edge_features(edge_feat, weight, graph.num_edges)
    edge_terms = make_gat_edge_inputs(edge_feat, weight, attention).edge_terms
    edges = EdgeInputs(edge_terms, EdgeProjection(edge_feat, weight.unflatten(0, attention.shape)))
    return _run_additive_layer(conv, kernel, parameters, graph, features, edges, get_attention)


def run_dot_gat(conv: Any, kind: LayerKind, kernel: Kernel, graph: Any, feat: Any, get_attention: bool = False) -> Any:
    """Run a DotGatConv, whose keys are also its values."""
    src_map, dst_map = (conv.fc,) * 2 if "fc" in conv._modules else (conv.fc_src, conv.fc_dst)
    converted_graph, features = _convert_inputs(conv, graph, feat, src_map, dst_map)
    if isinstance(feat, tuple) and (src_map is dst_map or not graph.is_unibipartite):
        raise Unsupported("a pair of features requires a pair of in_feats, and a graph with two node sets")
    head_shape = (conv._num_heads, conv._out_feats)
    keys = apply_linear(features.src, src_map.weight).unflatten(1, head_shape)
    if src_map is dst_map:
        queries = slice_rows(keys, features.num_dst)
    else:
        queries = apply_linear(features.get_destination_features(), dst_map.weight).unflatten(1, head_shape)
    options = CallOptions(kernel, 0.0, True, (conv._num_heads, 1) if get_attention else None)
    operands = Operands(keys, queries, keys, Score("dot"))
    output, weights = aggregate_operands(converted_graph, operands, NO_EDGE_INPUTS, options, None, keys.dtype)
    output = output.unflatten(1, head_shape)
    return output if weights is None else (output, weights)


def _run_additive_layer(
    conv: Any,
    kernel: Kernel,
    parameters: LayerParameters,
    graph: Graph,
    features: Features,
    edges: EdgeInputs,
    get_attention: bool,
) -> Any:
    feat_drop, attn_drop = conv.feat_drop, conv.attn_drop
    src, dst, num_dst = features
    if feat_drop.training and feat_drop.p:
        src, dst = apply_dropout(src, feat_drop.p), None if dst is None else apply_dropout(dst, feat_drop.p)
    _, heads, width = parameters.attention[0].shape
    dropout, weights_shape = attn_drop.p if attn_drop.training else 0.0, (heads, 1) if get_attention else None
    activation = conv.activation
    options = CallOptions(kernel, dropout, True, weights_shape, conv.leaky_relu.negative_slope, elu=activation is F.elu)
    features = Features(src, None if dst is src else dst, num_dst)
    output, weights = compute_layer_output(parameters, graph, features, edges, options)
    output = output.view(num_dst, heads, width)
    if activation and not options.elu:
        output = activation(output)
    return output if weights is None else (output, weights)


def _convert_inputs(
    conv: Any, graph: Any, feat: Any, src_map: Any, dst_map: Any, requires_pair: bool = True
) -> tuple[Graph, Features]:
    """Check and convert the arguments of `forward`. With `requires_pair`, two distinct maps need two matrices."""
    is_pair = isinstance(feat, tuple)
    if requires_pair and not is_pair and src_map is not dst_map:
        raise Unsupported("a layer with a pair of in_feats requires a pair of features")
    src, dst = feat[:2] if is_pair else (feat, None)
    check_features(src, src_map.weight)
    if is_pair or dst_map is not src_map:
        check_features(dst if is_pair else src, dst_map.weight)
    converted_graph = _convert_graph(conv, graph, src, dst)
    return converted_graph, Features(src, dst, converted_graph.num_dst)


def _convert_graph(conv: Any, graph: Any, src: Tensor, dst: Tensor | None) -> Graph:
    """Return the `Graph` of the DGL `graph`, after checking that the features `src` and `dst` match it."""
    src_ids, dst_ids, num_src, num_dst = _get_structure(graph)
    dst_row_count = dst.shape[0] if dst is not None else min(num_src, num_dst) if graph.is_block else num_src
    if (src.shape[0], dst_row_count) != (num_src, num_dst) or src_ids.device != src.device:
        raise Unsupported("the features do not match the graph's node counts or device")
    converted_graph = get_cached_graph(get_dgl_cache_keys(graph), src_ids, dst_ids, num_src, num_dst)
    if conv._allow_zero_in_degree:
        return converted_graph
    if isinstance(converted_graph, DeferredGraph):
        torch._assert_async(_find_destinations_with_edges(converted_graph).all(), "A node has no incoming edge.")
    elif converted_graph.cached(_has_zero_in_degree_node):
        raise Unsupported("a node has no incoming edge")
    return converted_graph


def _get_structure(graph: Any) -> tuple[Tensor, Tensor, int, int]:
    """Return the source ids, the destination ids and the two node counts of the DGL `graph`."""
    if len(getattr(graph, "canonical_etypes", ())) != 1 or len(graph.srctypes) != 1 or len(graph.dsttypes) != 1:
        raise Unsupported("the graph is not a DGL graph with one edge type")
    structure = _STRUCTURES.get(graph._graph)
    if structure is None:
        try:
            structure = *graph.edges(), graph.num_src_nodes(), graph.num_dst_nodes()
        except import_dgl().DGLError as error:
            raise Unsupported("the graph is restricted to formats that cannot list its edges") from error
        if not torch._C._are_functorch_transforms_active():  # tensors created inside a transform must not outlive it
            _STRUCTURES[graph._graph] = structure
    return structure


def _has_zero_in_degree_node(graph: Graph) -> bool:
    return not _find_destinations_with_edges(graph).all()


def _find_destinations_with_edges(graph: Graph) -> Tensor:
    return torch.zeros(graph.num_dst, dtype=torch.bool, device=graph.device).index_fill(0, graph.dst, True)
