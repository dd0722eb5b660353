"""The optional parts of the kernel contract, and the call of an `attend` function that may lack some of them.

A function declares `bias` and each edge input as a keyword parameter, and the rest as attributes:

    attend.supports_dot = True              it accepts the `dot` score
    attend.supports_edge_projection = True  `edge_terms` and `edge_values` may be an `EdgeProjection`
    attend.attend_layer = function          see `layer_operator`
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from gatbench.edge_inputs import NO_EDGE_INPUTS, EdgeInputs
from gatbench.errors import Unsupported
from gatbench.graph import Graph
from gatbench.scores import SCORES, Score
from gatbench.variants.registry import Attend, find_variant


@dataclass(frozen=True)
class Kernel:
    """A variant's `attend` function, and the optional parts of the contract that it implements."""

    attend: Attend
    adds_bias: bool  # whether `attend` takes the keyword `bias`
    attend_layer: Attend | None
    edge_keywords: tuple[str, ...]  # the fields of `EdgeInputs` that `attend` takes
    supports_dot: bool
    supports_edge_projection: bool

    @classmethod
    def from_variant(cls, variant: str | Attend) -> Kernel:
        """Load `variant` as `find_variant` does, and inspect it."""
        attend = find_variant(variant)
        # `functools.wraps` copies attributes, but the wrapped function's operator would bypass the wrapper.
        attend_layer = getattr(attend, "attend_layer", None)
        if attend_layer is getattr(getattr(attend, "__wrapped__", None), "attend_layer", None):
            attend_layer = None
        parameters = inspect.signature(attend).parameters
        return cls(
            attend,
            "bias" in parameters,
            attend_layer,
            tuple(name for name in EdgeInputs._fields if name in parameters),
            bool(getattr(attend, "supports_dot", False)),
            bool(getattr(attend, "supports_edge_projection", False)),
        )

    def check_support(self, score_kind: str, edge_keywords: Iterable[str] = ()) -> None:
        """Raise Unsupported unless the kernel declares the score `score_kind` and each of `edge_keywords`."""
        if SCORES[score_kind].is_dot_product and not self.supports_dot:
            raise Unsupported('The kernel does not declare score="dot". If it has it, set attend.supports_dot = True.')
        for name in edge_keywords:
            if name not in self.edge_keywords:
                raise Unsupported(f"The kernel has no keyword parameter {name}.")

    def __call__(
        self,
        graph: Graph,
        src_terms: Tensor,
        dst_terms: Tensor,
        values: Tensor,
        score: Score,
        dropout: float,
        edges: EdgeInputs = NO_EDGE_INPUTS,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Call `attend` with the keywords that are present. Pass `bias` only if the kernel `adds_bias`.

        Raises:
            Unsupported: If the kernel does not declare the score or an edge input.
        """
        self.check_support(score.kind, edges.to_keywords())
        keywords = (edges if self.supports_edge_projection else edges.materialize_projections()).to_keywords()
        if bias is not None:
            keywords["bias"] = bias
        return self.attend(graph, src_terms, dst_terms, values, score, dropout, **keywords)
