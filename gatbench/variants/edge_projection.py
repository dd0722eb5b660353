"""Moves an `EdgeProjection` P from the edges to the nodes, so that the projected features a_e are never allocated.

q · (P a_e) = (Pᵀq) · a_e, and Σ α_e P a_e = P Σ α_e a_e.
"""

import torch
from torch import Tensor

from gatbench.edge_inputs import EdgeInputs, EdgeProjection
from gatbench.scores import Score, widen


def prepare_edge_inputs(edges: EdgeInputs, score: Score) -> EdgeInputs:
    """Return `edges` in float32 or wider, with an `EdgeProjection` only where it can be moved to the nodes with gain.

    That requires fewer edge features than projected features, and for `edge_terms` the `dot` score.
    """

    def prepare_input(value: Tensor | EdgeProjection | None, is_linear: bool) -> Tensor | EdgeProjection | None:
        if not isinstance(value, EdgeProjection):
            return None if value is None else widen(value)
        value = EdgeProjection(widen(value.features), widen(value.weight))
        _, size, feature_count = value.weight.shape
        return value if is_linear and 0 < feature_count <= size else widen(value.to_tensor())

    is_dot = score.properties.is_dot_product
    terms = prepare_input(edges.edge_terms, is_dot)
    is_shared = edges.edge_values is edges.edge_terms and is_dot
    values = terms if is_shared else prepare_input(edges.edge_values, True)
    return EdgeInputs(terms, values, None if edges.edge_weight is None else widen(edges.edge_weight), edges.edge_mask)


def project_queries(dst_terms: Tensor, projection: EdgeProjection) -> Tensor:
    """Return Pᵀq [..., heads, edge_features] for the queries `dst_terms` [..., heads, term_size]."""
    return widen(torch.einsum("...hk,hkf->...hf", dst_terms, projection.weight))


def project_feature_sums(sums: Tensor, projection: EdgeProjection) -> Tensor:
    """Return P Σ α_e a_e [..., heads, width] for the weighted `sums` [..., heads, edge_features] of edge features."""
    return torch.einsum("...hf,hkf->...hk", sums, projection.weight)
