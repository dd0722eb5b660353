"""`compute_attention`: the attention step of a hand-written DGL or PyG layer, as one function call."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gatbench.edge_inputs import EdgeInputs, EdgeProjection
from gatbench.errors import InputError, Unsupported
from gatbench.graph import Graph
from gatbench.interop.deferred_graph import DeferredGraph
from gatbench.interop.graph_cache import UncheckedGraph, get_cached_graph, get_dgl_cache_keys
from gatbench.runtime.imports import import_dgl
from gatbench.runtime.validation import check_probability
from gatbench.scores import Score
from gatbench.variants import reference
from gatbench.variants.input_checks import check_attention_inputs, check_values, describe_value
from gatbench.variants.kernel import Kernel
from gatbench.variants.registry import Attend

_FUSED = Kernel.from_variant("fused")  # loaded here, because torch.compile cannot trace the lookup
_load_named_kernel = torch.compiler.disable(cache(Kernel.from_variant))


def compute_attention(
    graph: Any,
    src_terms: Tensor,
    dst_terms: Tensor,
    values: Tensor,
    score: str | Score = "gat",
    *,
    edge_terms: Tensor | EdgeProjection | None = None,
    edge_values: Tensor | EdgeProjection | None = None,
    edge_weight: Tensor | None = None,
    edge_mask: Tensor | None = None,
    dropout: float = 0.0,
    variant: str | Attend = "fused",
    return_attention: bool = False,
) -> Any:
    """Compute graph attention. For the edge e from u to v, in each head:

        additive scores   logit_e = score(src_terms[u] + dst_terms[v] + edge_terms[e])
        dot               logit_e = scale · dst_terms[v] · (src_terms[u] + edge_terms[e])
        α                 = softmax of the logits over the edges that enter v and have edge_mask[e]
        out_v             = Σ_e dropout(α_e) · edge_weight[e] · (values[u] + edge_values[e])

    Edge tensors are in the edge order of `graph`. No self-loops are added. The graph is prepared in the first call,
    and later calls with the same object and the same edges reuse it.

    Args:
        graph: A `Graph`, a DGL graph or block with one edge type, or an `edge_index` [2, edges] with the sources in
            row 0. The node counts of an `edge_index` are the row counts of `values` and `dst_terms`.
        src_terms: [num_src, heads] or [num_src, heads, 1] for `gat` and `const`, and otherwise
            [num_src, heads, term_size]. For `dot` they are the keys.
        dst_terms: Like `src_terms`, with `num_dst` rows. For `dot` they are the queries.
        values: [num_src, heads, width].
        score: "gat", "const", "dot", or a `Score`, which holds a slope, a scale or the parameters of `gatv2` and `mlp`.
        edge_terms: Like `src_terms`, with one row for each edge. Vector terms may be an `EdgeProjection`.
        edge_values: [edges, heads, width], or an `EdgeProjection`.
        edge_weight: [edges] or [edges, heads], with or without trailing axes of size 1.
        edge_mask: [edges] of bool. True keeps the edge.
        dropout: The probability of dropping an attention weight. Pass 0 in evaluation mode.
        variant: The implementation: a variant's name, a plug-in, or an `attend` function.
        return_attention: Whether to return the weights too. The reference then runs in place of the variant.

    Returns:
        [num_dst, heads, width], with the dtype of `values`. A destination without unmasked edges gets zeros. With
        `return_attention`, a pair of this and dropout(α) · edge_weight [edges, heads].

    Raises:
        InputError: If an argument has the wrong type, shape, dtype, device or value.
        Unsupported: If the variant does not support the score, an edge input, the device or the autograd mode.
        InsufficientMemoryError: If the score matrices of `dense` would not fit in memory.
    """
    check_probability("dropout", dropout)
    kernel, score = _get_kernel(variant), _convert_score(score)
    _check_node_tensors(src_terms, dst_terms, values)
    if not isinstance(graph, Graph):
        # Only `fused` can prepare a graph in compiled code, and torch.compile cannot trace DGL.
        needs_graph_break = torch.compiler.is_compiling() and not (kernel is _FUSED and isinstance(graph, Tensor))
        convert_graph = _convert_graph_eagerly if needs_graph_break else _convert_graph
        graph = convert_graph(graph, values.shape[0], dst_terms.shape[0])
        if isinstance(graph, DeferredGraph) and kernel is not _FUSED:
            raise Unsupported('Only variant="fused" can prepare a graph during CUDA graph capture. Pass a Graph.')
    if not score.properties.has_vector_terms:
        src_terms, dst_terms, edge_terms = map(_squeeze_terms, (src_terms, dst_terms, edge_terms))
    if edge_weight is not None:
        edge_weight = _expand_edge_weight(edge_weight, graph, values.shape[1])
    operands, edges = (src_terms, dst_terms, values, score), EdgeInputs(edge_terms, edge_values, edge_weight, edge_mask)
    uses_reference = return_attention or isinstance(graph, UncheckedGraph)
    if uses_reference or kernel is not _FUSED:  # `fused` makes the same check
        check_attention_inputs(graph, *operands, edges)
    _check_precision(*operands, edges)
    if not uses_reference:
        return kernel(graph, *operands, dropout, edges)
    output, weights = reference.attend_with_weights(graph, *operands, dropout, edges)
    return (output, weights) if return_attention else output


def _get_kernel(variant: str | Attend) -> Kernel:
    if isinstance(variant, str):
        return _FUSED if variant == "fused" else _load_named_kernel(variant)
    if not callable(variant):
        raise InputError(f"variant must be a name or an attend function, got {type(variant).__name__}.")
    return Kernel.from_variant(variant)


def _convert_score(score: str | Score) -> Score:
    """Return `score` as a `Score`, without the leading axis of a weight [1, heads, term_size]."""
    if isinstance(score, str):
        score = Score(score)
        if score.properties.has_weight:
            raise InputError(
                f"score={score.kind!r} has parameters. Pass gatbench.scores.Score({score.kind!r}, weight=...)."
            )
    elif not isinstance(score, Score):
        raise InputError(f"score must be a name or a Score, got {type(score).__name__}.")
    elif isinstance(weight := score.weight, Tensor) and weight.ndim == 3 and weight.shape[0] == 1:
        return replace(score, weight=weight.squeeze(0))
    return score


def _check_node_tensors(src_terms: Any, dst_terms: Any, values: Any) -> None:
    """Check what must hold before the row counts and the head count are read."""
    check_values(values)
    for name, terms in (("src_terms", src_terms), ("dst_terms", dst_terms)):
        if not isinstance(terms, Tensor) or terms.ndim < 2:
            raise InputError(
                f"{name} must be [nodes, heads] or [nodes, heads, term_size], got {describe_value(terms)}."
            )


def _convert_graph(graph: Any, num_src: int, num_dst: int) -> Graph:
    """Return the cached `Graph` of a DGL graph, or of an `edge_index` with these node counts."""
    keys: tuple[object, ...]
    if isinstance(graph, Tensor):
        ids = graph.as_tensor() if hasattr(graph, "as_tensor") else graph  # PyG's EdgeIndex
        is_dense_pair = ids.layout == torch.strided and ids.ndim == 2 and ids.shape[0] == 2
        if not is_dense_pair or ids.dtype not in (torch.int64, torch.int32):
            raise InputError(
                f"graph must be a dense edge_index [2, edges] of int64 or int32, got {describe_value(ids)}."
            )
        keys, (src, dst) = (graph,), ids.unbind()
    elif hasattr(graph, "canonical_etypes"):
        if (type_count := len(graph.canonical_etypes)) != 1:
            raise InputError(f"graph must have 1 edge type, got {type_count}. Select one with graph[etype].")
        keys, (src, dst) = get_dgl_cache_keys(graph), _get_dgl_edges(graph)
        ((src_type, _, dst_type),) = graph.canonical_etypes
        num_src, num_dst = graph.num_src_nodes(src_type), graph.num_dst_nodes(dst_type)
    else:
        raise InputError(f"graph must be a Graph, a DGL graph or an edge_index tensor, got {type(graph).__name__}.")
    try:
        return get_cached_graph(keys, src, dst, num_src, num_dst)
    except Unsupported as error:
        if not isinstance(error.__cause__, InputError):
            raise
        raise InputError(
            f"graph is invalid for {num_src:,} rows of values and {num_dst:,} rows of dst_terms: {error}."
        ) from None


_convert_graph_eagerly = torch.compiler.disable(_convert_graph)


def _get_dgl_edges(graph: Any) -> tuple[Tensor, Tensor]:
    try:
        return graph.edges()
    except import_dgl().DGLError:  # a graph restricted to CSR or CSC cannot list its edges
        return graph.formats("coo").edges()


def _squeeze_terms(terms: Any) -> Any:
    """Return scalar terms [rows, heads, 1] as [rows, heads], and any other value unchanged."""
    has_unit_axis = isinstance(terms, Tensor) and terms.shape[2:] == (1,) and terms.layout == torch.strided
    return terms.squeeze(2) if has_unit_axis else terms


def _expand_edge_weight(edge_weight: Any, graph: Graph, heads: int) -> Tensor:
    """Return `edge_weight` as a view [edges, heads]."""
    edge_count = graph.num_edges
    if not (
        isinstance(edge_weight, Tensor)
        and edge_weight.shape[:1] == (edge_count,)
        and edge_weight.shape[1:] in ((), (1,), (heads,), (1, 1), (heads, 1))
        and edge_weight.device == graph.device
        and edge_weight.layout == torch.strided
        and edge_weight.is_floating_point()
    ):
        raise InputError(
            f"edge_weight must be [{edge_count}], [{edge_count}, {heads}] or [{edge_count}, {heads}, 1] on "
            f"{graph.device}, of floats, got {describe_value(edge_weight)}."
        )
    columns = edge_weight[:, None] if edge_weight.ndim == 1 else edge_weight.flatten(1)
    return columns.expand(edge_count, heads)


def _check_precision(src_terms: Tensor, dst_terms: Tensor, values: Tensor, score: Score, edges: EdgeInputs) -> None:
    """Reject float64 beside narrower floats. Those may be mixed with each other, as autocast mixes them."""
    names = "src_terms", "dst_terms", "score.weight", "score.bias", *EdgeInputs._fields
    for name, value in zip(names, (src_terms, dst_terms, score.weight, score.bias, *edges), strict=True):
        if value is None:
            continue
        for tensor in value if isinstance(value, EdgeProjection) else (value,):
            if not isinstance(tensor, Tensor) or tensor.dtype == values.dtype or not tensor.is_floating_point():
                continue
            if torch.float64 in (tensor.dtype, values.dtype):
                raise InputError(f"{name} must be {values.dtype} like values, got {tensor.dtype}.")
