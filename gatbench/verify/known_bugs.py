"""Common incorrect formulas for attention. If a wrong output equals one of them, that formula is the cause."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gatbench.graph import Graph
from gatbench.scores import SCORES, Score
from gatbench.variants import reference
from gatbench.verify import graphs
from gatbench.verify.cases import Case
from gatbench.verify.inputs import Tensors, get_attend_arguments, get_edge_inputs, map_floats
from gatbench.verify.results import WRONG_EDGE_ORDER
from gatbench.verify.tolerance import compute_relative_error, compute_tolerance

STALE_GRAPH = "It uses the edges of an earlier graph. Store data derived from a graph with graph.cached(build)."
MAX_ADDED_EDGES = 10_000


def match_known_bug(case: Case, inputs: Tensors, output: Tensor, expected: Tensor) -> str:
    """Compare a wrong output of `attend` with the outputs of common incorrect formulas.

    Args:
        case: The failing case, which has no dropout.
        inputs: The result of `make_inputs(case)`.
        output: The output of the kernel, [num_dst, heads, width].
        expected: The output of the reference, [num_dst, heads, width].
    Returns:
        The description of the first formula that reproduces `output`, or "" if none does.
    """
    exact = map_floats(inputs, Tensor.double)
    tolerance = min(compute_tolerance(case.dtype, case.graph.num_edges), compute_relative_error(output, expected) / 10)
    # A bug that does not depend on the edge inputs is matched after the diagnosis has removed them.
    generate_outputs = _generate_buggy_edge_outputs if case.edge_keywords else _generate_buggy_outputs
    for cause, buggy_output in generate_outputs(case, exact):
        if compute_relative_error(output, buggy_output + exact.get("bias", 0)) <= tolerance:
            return cause
    return ""


def _compute_softmax(groups: Tensor, logits: Tensor) -> Tensor:
    """Normalise `logits` [edges, heads] within `groups` [edges], through a graph with one source per edge."""
    edge_graph = Graph(torch.arange(len(groups)), groups, len(groups), int(groups.max()) + 1 if len(groups) else 0)
    zeros = logits.new_zeros(edge_graph.num_dst, logits.shape[1])
    return reference.compute_weights(edge_graph, logits, zeros, Score("gat", negative_slope=1.0), 0.0)


def _generate_buggy_outputs(case: Case, exact: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Generate the description and the output, without the bias, of each incorrect formula."""
    graph = case.graph
    src, dst = graph.src, graph.dst
    src_terms, dst_terms, values, score = get_attend_arguments(case, exact)

    def attend_on_graph(other_graph: Graph) -> Tensor:
        return reference.attend(other_graph, src_terms, dst_terms, values, score, 0.0)

    def attend_with_extra_edges(extra_src: Tensor, extra_dst: Tensor) -> Tensor:
        all_src, all_dst = torch.cat([src, extra_src]), torch.cat([dst, extra_dst])
        return attend_on_graph(Graph(all_src, all_dst, graph.num_src, graph.num_dst))

    def sum_messages(weights: Tensor) -> Tensor:
        return reference.sum_messages(graph, weights, values)

    def attend_with_terms(first_terms: Tensor, second_terms: Tensor, other_score: Score = score) -> Tensor:
        return sum_messages(_compute_softmax(dst, other_score.compute_logits(first_terms, second_terms)))

    gathered_terms = src_terms[src], dst_terms[dst]
    logits = score.compute_logits(*gathered_terms)
    if case.interleaved_calls:
        yield STALE_GRAPH, attend_on_graph(graphs.rewire_edges(graph))
    yield "Duplicate edges are merged. Each copy must count.", attend_on_graph(graphs.remove_duplicate_edges(graph))
    yield "Self-loops are omitted.", attend_on_graph(graphs.select_edges(graph, src != dst))
    empty_rows = (graphs.count_degrees(graph)[0] == 0).nonzero()[:, 0]
    cause = "A node of in-degree 0 attends to every node. This happens with a mask of large negative numbers."
    if len(empty_rows) * graph.num_src <= MAX_ADDED_EDGES:
        yield cause, attend_with_extra_edges(*torch.cartesian_prod(torch.arange(graph.num_src), empty_rows).T)
    yield cause, attend_on_graph(graph).index_put((empty_rows,), values.mean(0))
    cause = "The softmax runs over the outgoing edges of a node. It must run over the incoming edges."
    yield cause, sum_messages(_compute_softmax(src, logits))
    yield "The weights are not normalised.", sum_messages(logits.exp())
    yield "Every edge gets the same weight: the score is ignored.", sum_messages(_compute_softmax(dst, 0 * logits))
    yield "The destination term is omitted.", attend_with_terms(src_terms[src], 0 * dst_terms[dst])
    yield "The source term is used for both ends of an edge.", attend_with_terms(src_terms[src], src_terms[src])
    for cause, other_score in _generate_buggy_scores(case, score):
        yield cause, attend_with_terms(*gathered_terms, other_score)
    if graph.num_dst <= graph.num_src:
        nodes = torch.arange(graph.num_dst)
        cause = "It adds self-loops. The layer has already added them, so they would count twice."
        yield cause, attend_with_extra_edges(nodes, nodes)
        yield "It replaces the self-loops. The graph must be used unchanged.", attend_on_graph(graph.with_self_loops())
        yield "The source term is used for both ends of an edge.", attend_with_terms(src_terms[src], src_terms[dst])
    if graph.num_dst == graph.num_src:
        cause = "The destination term is used for both ends of an edge."
        yield cause, attend_with_terms(dst_terms[src], dst_terms[dst])
        yield "The source and destination terms are swapped.", attend_with_terms(dst_terms[src], src_terms[dst])
        yield "The edges are reversed: messages go from dst to src.", attend_on_graph(graphs.reverse_edges(graph))


def _generate_buggy_scores(case: Case, score: Score) -> Iterator[tuple[str, Score]]:
    """Generate the description and the score of each common mistake in the slope or the scale."""
    if not case.score_properties.is_dot_product:
        for slope in sorted({0.01, 1.0, *(properties.default_slope for properties in SCORES.values())}):
            cause = f"LeakyReLU's slope is fixed at {slope:g}. Read score.negative_slope."
            yield cause, replace(score, negative_slope=slope)
        return
    term_size = case.term_shape[1]
    scales = {
        "not scaled": 1.0,
        "always divided by √term_size": term_size**-0.5,
        "divided by √width": case.width**-0.5,
        "divided by √(heads · term_size)": (case.heads * term_size) ** -0.5,
        "divided by term_size": 1 / term_size,
    }
    for description, scale in scales.items():
        cause = f"The dot product is {description}. Multiply it by score.get_scale(term_size)."
        yield cause, replace(score, scale=scale)


def _generate_buggy_edge_outputs(case: Case, exact: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Generate the description and the output, without the bias, of each incorrect use of an edge input."""
    graph = case.graph
    src, dst = graph.src, graph.dst
    src_terms, dst_terms, values, score = get_attend_arguments(case, exact)
    edges = get_edge_inputs(case, exact).materialize_projections().to_keywords()
    logits = score.compute_logits(src_terms[src], dst_terms[dst], edges.get("edge_terms"))
    is_kept = edges.get("edge_mask", torch.ones_like(src, dtype=torch.bool))[:, None]

    def attend_with_edges(**changes: Any) -> Tensor:
        return reference.attend(graph, src_terms, dst_terms, values, score, 0.0, **edges | changes)

    def attend_with_logits(other_logits: Tensor, **changes: Any) -> Tensor:
        """Use `other_logits` [edges, heads] as the `edge_terms` of a score that is the identity."""
        zeros = (logits.new_zeros(count, case.heads) for count in (graph.num_src, graph.num_dst))
        keywords = edges | {"edge_terms": other_logits} | changes
        return reference.attend(graph, next(zeros), next(zeros), values, Score("gat", 1.0), 0.0, **keywords)

    for name, tensor in edges.items():
        yield f"{name} is ignored.", attend_with_edges(**{name: None})
        for order in (dst.argsort(stable=True), (dst * graph.num_src + src).argsort(stable=True)):
            cause = f"{name} is indexed as if the edges were sorted by destination. {WRONG_EDGE_ORDER}"
            yield cause, attend_with_edges(**{name: tensor[order.argsort()]})
    if "edge_terms" in edges and case.score_properties.is_dot_product:
        cause = "edge_terms is added to the query, dst_terms. It must be added to the key, src_terms."
        yield cause, attend_with_logits(score.compute_logits(src_terms[src], dst_terms[dst] + edges["edge_terms"]))
    elif "edge_terms" in edges and not case.score_properties.has_vector_terms:
        cause = "edge_terms is added after LeakyReLU. It must be added to the terms of the nodes, before LeakyReLU."
        yield cause, attend_with_logits(score(src_terms[src] + dst_terms[dst]) + edges["edge_terms"])
    if "edge_values" in edges:
        cause = "edge_values is not multiplied by α. It must be added to the values of the source, before the product."
        edge_sums = reference.sum_messages(graph, is_kept.expand_as(logits).double(), 0 * values, edges["edge_values"])
        yield cause, attend_with_edges(edge_values=None) + edge_sums
    if "edge_weight" in edges:
        cause = "edge_weight is applied before the softmax. It must multiply α, and is not part of the normalisation."
        for other_logits in (logits * edges["edge_weight"], logits + edges["edge_weight"]):
            yield cause, attend_with_logits(other_logits, edge_weight=None)
        weights = _compute_softmax(dst, logits) * edges["edge_weight"] * is_kept
        row_sums = weights.new_zeros(graph.num_dst, case.heads).index_add(0, dst, weights)
        yield cause, attend_with_edges() / row_sums.where(row_sums != 0, 1)[..., None]
    if "edge_mask" in edges:
        yield "edge_mask is inverted. True keeps an edge.", attend_with_edges(edge_mask=~edges["edge_mask"])
        cause = "edge_mask is applied after the softmax. A masked edge must not count in the denominator."
        yield cause, attend_with_edges(edge_mask=None, edge_weight=edges.get("edge_weight", 1) * is_kept)
        cause = "A masked edge gets the logit 0. It must be excluded from the softmax."
        yield cause, attend_with_logits(logits * is_kept, edge_mask=None)
        cause = "A node whose edges are all masked attends to them. This happens with a mask of large negative numbers."
        yield cause, attend_with_logits(logits.where(is_kept, -1e30), edge_mask=None)
