"""The optional per-edge operands of attention. For the edge e from u to v, in each head:

    additive scores   logit_e = score(src_terms[u] + dst_terms[v] + edge_terms[e])
    dot               logit_e = scale · dst_terms[v] · (src_terms[u] + edge_terms[e])
    α                 = softmax of the logits over the edges that enter v and have edge_mask[e]
    out_v             = Σ_e dropout(α_e) · edge_weight[e] · (values[u] + edge_values[e])

Every tensor is in the graph's edge order. A destination whose edges are all masked aggregates to zero.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor


class EdgeProjection(NamedTuple):
    """A linear map of edge features, which stands for the tensor [edges, heads, size] that `to_tensor` returns.

    A kernel that applies the map edge by edge never allocates that tensor.
    """

    features: Tensor  # [edges, edge_features]
    weight: Tensor  # [heads, size, edge_features]

    def to_tensor(self) -> Tensor:
        """Return the projected features [edges, heads, size]."""
        return F.linear(self.features, self.weight.flatten(0, 1)).unflatten(1, self.weight.shape[:2])


class EdgeInputs(NamedTuple):
    """The edge keywords of `attend`. An input that is None is absent."""

    edge_terms: Tensor | EdgeProjection | None = None  # [edges, heads] or [edges, heads, term_size], as the node terms
    edge_values: Tensor | EdgeProjection | None = None  # [edges, heads, width]
    edge_weight: Tensor | None = None  # [edges, heads]; it may be an expanded view
    edge_mask: Tensor | None = None  # [edges] of bool; True keeps the edge

    def to_keywords(self) -> dict[str, Any]:
        """Return the inputs that are present, by keyword."""
        return {name: value for name, value in zip(self._fields, self, strict=True) if value is not None}

    def materialize_projections(self) -> EdgeInputs:
        """Return these inputs with each `EdgeProjection` replaced by its tensor. A shared one is computed once."""
        terms, values = self.edge_terms, self.edge_values
        edge_terms = terms.to_tensor() if isinstance(terms, EdgeProjection) else terms
        if values is terms:
            return EdgeInputs(edge_terms, edge_terms, self.edge_weight, self.edge_mask)
        edge_values = values.to_tensor() if isinstance(values, EdgeProjection) else values
        return EdgeInputs(edge_terms, edge_values, self.edge_weight, self.edge_mask)

    def map_edges(self, function: Callable[[Tensor], Tensor]) -> EdgeInputs:
        """Return these inputs with `function` applied to each tensor whose first axis is the edges."""

        def map_input(value: Any) -> Any:
            if isinstance(value, EdgeProjection):
                return EdgeProjection(function(value.features), value.weight)
            return None if value is None else function(value)

        terms = map_input(self.edge_terms)
        values = terms if self.edge_values is self.edge_terms else map_input(self.edge_values)
        return EdgeInputs(terms, values, map_input(self.edge_weight), map_input(self.edge_mask))


NO_EDGE_INPUTS = EdgeInputs()
