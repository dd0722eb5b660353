"""Generates the cases of the conformance suite. Kernels compile once per shape and option set, so there are few."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from gatbench.verify import graphs
from gatbench.verify.cases import Capabilities, Case

ODD_SHAPE = (3, 13)  # (heads, width)
OTHER_SHAPES = ((1, 1), (8, 8), (19, 2), (2, 261))
ODD_TERM_SIZE = 6  # of the `dot` score
EDGE_OPTIONS: dict[str, Any] = {
    "edge_terms": "tensor",
    "edge_values": "tensor",
    "edge_weight": True,
    "edge_mask": "rows",
}


def generate_cases(
    score: str,
    dtype: torch.dtype,
    capabilities: Capabilities,
    quick: bool,
    is_primary_dtype: bool,
    is_keyword_skipped: Mapping[str, bool] | None = None,
) -> Iterator[Case]:
    """Generate the cases for one score and dtype.

    Args:
        score: The name of the score.
        dtype: The dtype of every tensor.
        capabilities: Selects the cases for the optional parts of the contract.
        quick: Whether to generate only one small case of each kind.
        is_primary_dtype: Whether to vary the shape and the option sets too, each of which costs compilations.
        is_keyword_skipped: Whether the kernel skipped the first case of each edge keyword. It is read after those
            cases are yielded. The later cases omit a skipped keyword, so that the other keywords are still checked.
    Returns:
        The cases of `attend`, followed by those of `attend_layer`.
    """
    case, bias = Case(graphs.make_irregular_graph(), score, dtype), capabilities.has_bias_keyword
    yield from _generate_core_cases(case, bias)
    if is_primary_dtype or not quick:
        yield from _generate_feature_cases(case, bias)
    if not quick:
        yield from _generate_extended_cases(case, bias)
    if is_primary_dtype:
        yield from _generate_shape_cases(case, quick)
    if is_primary_dtype:
        for name in _list_edge_keywords(case):
            yield _add_edge_inputs(case, [name])
    skipped = {name for name, is_skipped in (is_keyword_skipped or {}).items() if is_skipped}
    if keywords := [name for name in _list_edge_keywords(case) if name in {*capabilities.edge_keywords} - skipped]:
        yield from _generate_edge_cases(_add_edge_inputs(case, keywords), capabilities, quick, is_primary_dtype)
    if capabilities.has_layer_operator and score == "gat":
        yield from _generate_layer_cases(replace(case, is_layer=True), quick, is_primary_dtype)


def _has_terms_shaped_like_values(case: Case) -> bool:
    return case.term_shape == (case.heads, case.width)


def _make_odd_case(case: Case) -> Case:
    return replace(case, shape=ODD_SHAPE, term_size=ODD_TERM_SIZE if case.score_properties.is_dot_product else None)


def _generate_core_cases(case: Case, bias: bool) -> Iterator[Case]:
    # This case is first because a kernel that caches its first graph would fail every later case without a diagnosis.
    yield replace(case, interleaved_calls=True, poison_memory=True)
    if bias:
        yield replace(case, bias=True, changed_in_place=True)
    if case.score_properties.depends_on_terms:
        yield replace(case, terms="large spread")
    yield replace(case, graph=graphs.make_two_hub_graph())


def _generate_feature_cases(case: Case, bias: bool) -> Iterator[Case]:
    yield replace(case, graph=graphs.make_random_graph(9, 4, 17))
    yield replace(case, graph=graphs.make_random_graph(4, 9, 17))
    yield replace(case, graph=graphs.make_batch([3, 3, 1, 0, 5]))
    yield replace(case, graph=graphs.make_edgeless_graph(3, 3), poison_memory=True)
    yield replace(case, layout="permuted", gradient_layout="strided")
    yield replace(case, layout="strided", gradient_layout="expanded")
    for gradients in ("inference mode", "values"):
        yield replace(case, gradients=gradients)
    yield replace(case, backward_twice=True)
    if case.score_properties.depends_on_terms:
        yield replace(case, gradients="dst_terms")
        yield replace(case, scale=0.37) if case.score_properties.is_dot_product else replace(case, slope=0.37)
        yield replace(case, terms="large offset")
    if _has_terms_shaped_like_values(case):
        yield replace(case, shared="values")
    yield replace(case, graph=graphs.make_complete_graph(15, 48), dropout=0.6, interleaved_calls=True)
    yield replace(case, graph=graphs.make_complete_graph(15, 24, copies=4), dropout=0.3, bias=bias)


def _generate_extended_cases(case: Case, bias: bool) -> Iterator[Case]:
    in_hubs, power_law = graphs.make_in_hub_graph(), graphs.make_power_law_graph()
    out_hubs = graphs.reverse_edges(in_hubs)
    edgeless_graphs = (graphs.make_edgeless_graph(*counts) for counts in ((3, 0), (0, 3), (0, 0)))
    for graph in (graphs.make_complete_graph(1, 1), *edgeless_graphs):
        yield replace(case, graph=graph, poison_memory=True, bias=bias)
    yield replace(case, graph=graphs.make_batch([6] * 4).with_self_loops())
    yield replace(case, layout="padded", gradient_layout="expanded over heads")
    yield replace(case, layout="misaligned", gradient_layout="misaligned")
    yield replace(case, gradient_layout="permuted", bias=bias)
    yield replace(case, gradients="none")
    if case.score_properties.has_weight:
        yield replace(case, gradients="score.weight")
    if case.score_properties.has_bias:
        yield replace(case, gradients="score.bias")
    if bias:
        yield replace(case, changed_in_place=True)
        yield replace(case, bias=True, gradients="bias", layout="strided", gradient_layout="expanded")
    if case.score_properties.depends_on_terms:
        yield replace(case, gradients="src_terms")
        yield replace(case, terms="equal")
        for value in (0.0, 1.5, -0.3):
            yield replace(case, scale=value) if case.score_properties.is_dot_product else replace(case, slope=value)
        # Each split of a long row has its own maximum, which the merge must rescale.
        yield replace(case, graph=in_hubs, terms="large spread")
    if _has_terms_shaped_like_values(case):
        yield replace(case, shared="values and dst_terms")
        yield replace(case, shared="memory")
        yield replace(case, graph=power_law, shared="values", dropout=0.5)
    for graph in (in_hubs, out_hubs, power_law):
        yield replace(case, graph=graph, bias=bias, poison_memory=graph is power_law)
    complete = graphs.make_complete_graph(15, 600)
    for graph, dropout in ((case.graph, 1.0), (complete, 0.1), (in_hubs, 0.5), (out_hubs, 0.5)):
        yield replace(case, graph=graph, dropout=dropout)


def _generate_shape_cases(case: Case, quick: bool) -> Iterator[Case]:
    odd_case = _make_odd_case(case)
    yield replace(odd_case, poison_memory=True)
    if quick:
        return
    for shape in OTHER_SHAPES:
        yield replace(case, shape=shape, poison_memory=True)
    yield replace(odd_case, graph=graphs.make_complete_graph(12, 48), dropout=0.4)
    # 70,001 exceeds 16-bit indices and the second and third dimensions of a CUDA grid.
    many_destinations = graphs.make_random_graph(5, 70_001, 12_000)
    for graph in (graphs.make_power_law_graph(), many_destinations, graphs.reverse_edges(many_destinations)):
        yield replace(odd_case, graph=graph)


def _generate_layer_cases(case: Case, quick: bool, is_primary_dtype: bool) -> Iterator[Case]:
    """Generate the cases of `attend_layer`. They reuse few option sets, because each one is compiled separately."""
    case = replace(case, poison_memory=True)
    hidden = replace(case, bias=True, elu=True)
    identity_residual = replace(hidden, residual="x")
    mean = replace(case, shape=ODD_SHAPE, concat=False, residual="separate")
    block, two_hubs = graphs.make_random_graph(9, 4, 17), graphs.make_two_hub_graph()

    yield replace(hidden, interleaved_calls=is_primary_dtype)
    if is_primary_dtype or not quick:
        yield replace(hidden, addends="large")
        yield replace(identity_residual, graph=two_hubs, addends="saturating", backward_twice=quick)
    if is_primary_dtype:
        yield replace(hidden, changed_in_place=True)
        yield replace(mean, graph=block, addends="large", slope=0.37, layout="strided", gradient_layout="expanded")
        yield replace(hidden, graph=graphs.make_complete_graph(15, 15), dropout=0.6)
    if quick or not is_primary_dtype:
        return
    in_hubs, power_law = graphs.make_in_hub_graph(), graphs.make_power_law_graph()
    yield replace(hidden, graph=in_hubs, terms="large spread")
    yield replace(hidden, graph=graphs.pad_to_square(graphs.reverse_edges(in_hubs)), addends="large")
    yield replace(hidden, graph=graphs.make_edgeless_graph(3, 3))
    yield replace(hidden, graph=graphs.make_edgeless_graph(3, 0))
    yield replace(hidden, graph=block, slope=-0.3, layout="misaligned", gradient_layout="misaligned")
    yield replace(hidden, layout="permuted", gradient_layout="permuted", backward_twice=True)
    for gradients in ("inference mode", "weight", "dst_attention", "bias"):
        yield replace(hidden, gradients=gradients)
    yield replace(identity_residual, gradients="x", layout="padded", gradient_layout="padded")
    yield replace(identity_residual, residual="separate", graph=block, addends="large")
    yield replace(mean, graph=power_law)
    yield replace(mean, gradients="residual")
    yield replace(mean, changed_in_place=True)
    yield replace(hidden, graph=two_hubs, dropout=0.5, interleaved_calls=True)
    yield replace(hidden, shape=ODD_SHAPE, concat=False, graph=graphs.make_complete_graph(48, 40), dropout=0.3)
    yield replace(case, shape=(2, 261))
    yield replace(case, shape=(1, 7), bias=True, concat=False, addends="large")


def _list_edge_keywords(case: Case) -> list[str]:
    return [name for name in EDGE_OPTIONS if name != "edge_terms" or case.score_properties.depends_on_terms]


def _add_edge_inputs(case: Case, keywords: list[str]) -> Case:
    """Return `case` with `keywords`, and without duplicate edges, which a kernel with a dense matrix rejects."""
    options = {name: EDGE_OPTIONS[name] for name in keywords}
    return replace(case, graph=graphs.remove_duplicate_edges(case.graph), poison_memory=True, **options)


def _generate_edge_cases(case: Case, capabilities: Capabilities, quick: bool, is_primary_dtype: bool) -> Iterator[Case]:
    """Generate the cases that pass all edge inputs of `case` together."""
    yield replace(case, graph=graphs.make_irregular_graph(), interleaved_calls=is_primary_dtype)
    if is_primary_dtype or not quick:
        yield from _generate_edge_feature_cases(case, capabilities.has_bias_keyword)
    if is_primary_dtype and not quick:
        yield from _generate_extended_edge_cases(case, capabilities.has_bias_keyword)
    if capabilities.supports_edge_projection and (is_primary_dtype or not quick):
        yield from _generate_projection_cases(case, is_extended=is_primary_dtype and not quick)


def _can_share_edge_inputs(case: Case) -> bool:
    return case.edge_terms == case.edge_values != "none" and _has_terms_shaped_like_values(case)


def _generate_edge_feature_cases(case: Case, bias: bool) -> Iterator[Case]:
    block = graphs.remove_duplicate_edges(graphs.make_random_graph(9, 4, 17))
    yield replace(case, graph=block, edge_layout="strided", bias=bias)
    yield replace(case, edge_layout="expanded over heads")
    yield replace(case, graph=graphs.make_edgeless_graph(3, 3))
    if case.score_properties.depends_on_terms:  # a masked edge may have the largest logit of its row by far
        yield replace(case, terms="large spread")
    if case.edge_keywords[0] != "edge_mask":
        yield replace(case, gradients=case.edge_keywords[0])
    yield replace(case, graph=graphs.make_two_hub_graph(degree=1100))
    yield replace(case, graph=graphs.shuffle_edges(graphs.make_complete_graph(12, 24)), dropout=0.4)


def _generate_extended_edge_cases(case: Case, bias: bool) -> Iterator[Case]:
    in_hubs = graphs.make_in_hub_graph()
    out_hubs = graphs.reverse_edges(in_hubs)
    for graph in (graphs.make_random_graph(4, 9, 17), graphs.make_batch([3, 3, 1, 0, 5]).with_self_loops()):
        yield replace(case, graph=graph)
    for counts in ((3, 0), (0, 3)):
        yield replace(case, graph=graphs.make_edgeless_graph(*counts))
    yield replace(case, graph=graphs.make_complete_graph(5, 1))  # every edge is masked
    for layout in ("permuted", "padded", "misaligned", "expanded"):
        yield replace(case, edge_layout=layout)
    for gradients in ("inference mode", "values", *case.edge_keywords[1:]):
        if gradients != "edge_mask":
            yield replace(case, gradients=gradients)
    yield replace(case, backward_twice=True, bias=bias, changed_in_place=bias)
    if case.score_properties.depends_on_terms:
        yield replace(case, terms="large offset")
    if _can_share_edge_inputs(case):
        yield replace(case, shared_edges="object", shared="values")
    for graph in (in_hubs, out_hubs):
        yield replace(case, graph=graph)
        yield replace(case, graph=graph, dropout=0.5)
    yield replace(_make_odd_case(case), graph=graphs.make_power_law_graph())


def _generate_projection_cases(case: Case, is_extended: bool) -> Iterator[Case]:
    """Generate the cases in which each `edge_terms` or `edge_values` of three axes is an `EdgeProjection`."""
    has_vector_terms = case.edge_terms != "none" and case.score_properties.has_vector_terms
    case = replace(case, edge_terms="projection") if has_vector_terms else case
    case = case if case.edge_values == "none" else replace(case, edge_values="projection")
    if "projection" not in (case.edge_terms, case.edge_values):
        return
    shared = replace(case, shared_edges="object") if _can_share_edge_inputs(case) else case
    # As in a layer, whose edge features are data.
    constant = replace(case, constant_edge_features=True, edge_features=8)
    constant = replace(constant, shared_edges="features") if case.edge_terms == case.edge_values else constant
    yield replace(shared, edge_layout="permuted")
    yield replace(constant, graph=graphs.make_random_graph(9, 4, 17))
    if not is_extended:
        return
    dropout_graph = graphs.shuffle_edges(graphs.make_complete_graph(12, 24))
    for base in (shared, constant):
        yield replace(base, graph=graphs.make_two_hub_graph())
        yield replace(base, graph=dropout_graph, dropout=0.4, interleaved_calls=True)
    yield replace(shared, graph=graphs.make_edgeless_graph(3, 3))
    yield replace(shared, edge_layout="strided", backward_twice=True)
    name = "edge_terms" if has_vector_terms else "edge_values"
    for gradients in (f"{name}.weight", f"{name}.features"):
        yield replace(shared, gradients=gradients)
    yield replace(case, edge_features=40)  # a kernel may switch to a matmul for many features
    yield replace(_make_odd_case(case), graph=graphs.make_power_law_graph(), edge_features=1)
    if case.edge_terms == case.edge_values:
        yield replace(constant, edge_values="none", edge_weight=False, edge_mask="none", shared_edges="nothing")


def select_forward_cases(cases: Iterable[Case]) -> Iterator[Case]:
    """Convert `cases` to `forward_only`, and omit those that exist only for training."""
    for case in cases:
        if not case.dropout and case.gradients in ("all", "inference mode"):
            yield replace(case, forward_only=True, backward_twice=False, gradient_layout="contiguous")
