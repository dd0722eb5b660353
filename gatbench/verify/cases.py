"""A test case of the conformance suite. It describes one call of `attend` or of `attend_layer`."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gatbench.edge_inputs import EdgeInputs
from gatbench.graph import Graph
from gatbench.scores import SCORES, ScoreProperties
from gatbench.verify import graphs

type Layout = Literal["contiguous", "permuted", "strided", "padded", "misaligned", "expanded", "expanded over heads"]
type EdgeForm = Literal["none", "tensor", "projection"]

DEFAULT_SHAPE = (4, 16)  # (heads, width). Every kernel should support it.
MAX_PRINTED_EDGES = 24


@dataclass(frozen=True)
class Case:
    """One call of a kernel. `gatbench.verify.inputs.make_inputs` generates its tensors from these fields."""

    graph: Graph
    score: str
    dtype: torch.dtype
    is_layer: bool = False  # whether the case calls `attend_layer` instead of `attend`
    shape: tuple[int, int] = DEFAULT_SHAPE  # (heads, width)
    slope: float | None = None  # of LeakyReLU; None selects the score's default
    terms: Literal["normal", "large spread", "large offset", "equal"] = "normal"  # the distribution of the terms
    layout: Layout = "contiguous"  # of the inputs
    gradient_layout: Layout = "contiguous"  # of the output gradient
    shared: Literal["nothing", "values", "values and dst_terms", "memory"] = "nothing"  # what aliases src_terms
    gradients: str = "all"  # or "none", "inference mode", or the name of the only input that requires a gradient
    dropout: float = 0.0
    interleaved_calls: bool = False  # whether other calls precede this one and separate its two passes
    poison_memory: bool = False  # whether torch.empty fills its result with NaN
    backward_twice: bool = False
    bias: bool = False
    changed_in_place: bool = False  # whether the caller modifies the output before the backward pass
    # These fields apply to `attend_layer` only.
    concat: bool = True
    residual: Literal["none", "separate", "x"] = "none"
    elu: bool = False
    addends: Literal["normal", "large", "saturating"] = "normal"  # the distribution of the bias and the residual
    # These fields apply to the `dot` score only.
    scale: float | None = None  # None selects 1 / √term_size
    term_size: int | None = None  # None selects the width
    # These fields describe the edge keywords of `attend`.
    edge_terms: EdgeForm = "none"
    edge_values: EdgeForm = "none"
    edge_weight: bool = False
    edge_mask: Literal["none", "edges", "rows"] = "none"  # "rows" also masks every edge of some destinations
    edge_layout: Layout = "contiguous"
    shared_edges: Literal["nothing", "features", "object"] = "nothing"  # what edge_values shares with edge_terms
    edge_features: int = 3  # the feature count of a projection
    constant_edge_features: bool = False  # whether the features of a projection require no gradient
    forward_only: bool = False  # whether the kernel runs under `torch.no_grad`, and no gradient is checked

    @property
    def score_properties(self) -> ScoreProperties:
        """The entry of `SCORES` for the score."""
        return SCORES[self.score]

    @property
    def heads(self) -> int:
        """The number of attention heads. The `mlp` score always has one."""
        return self.shape[0] if self.score_properties.projects_values else 1

    @property
    def width(self) -> int:
        """The number of features per head."""
        return self.shape[1]

    @property
    def negative_slope(self) -> float:
        """The slope of LeakyReLU for negative inputs."""
        return self.score_properties.default_slope if self.slope is None else self.slope

    @property
    def term_shape(self) -> tuple[int, ...]:
        """The shape of the terms of one node or edge."""
        return self.score_properties.get_term_shape(self.heads, self.term_size or self.width)

    @property
    def edge_keywords(self) -> tuple[str, ...]:
        """The edge keywords that the kernel receives."""
        return tuple(name for name in EdgeInputs._fields if getattr(self, name) not in ("none", False))

    def make_edge_mask(self) -> Tensor:
        """Return the `edge_mask` [edges] of a case that has one."""
        return graphs.make_edge_mask(self.graph, has_masked_rows=self.edge_mask == "rows")

    def reset_options(self) -> "Case":
        """Return a case with the same graph, score, dtype, operator and mode, and the default of every other field."""
        return Case(self.graph, self.score, self.dtype, self.is_layer, forward_only=self.forward_only)

    def describe_settings(self) -> str:
        """Return the dtype, the shape and every field that differs from its default, as one line."""
        defaults = vars(self.reset_options()) | {"shape": self.shape}
        options = [f"{name}={value!r}" for name, value in vars(self).items() if value != defaults[name]]
        operator = ["attend_layer"] if self.is_layer else []
        return ", ".join([*operator, format_dtype(self.dtype), f"heads={self.heads}", f"width={self.width}", *options])

    def describe_graph(self) -> str:
        """Return Python code that builds the graph, or its counts if it has over `MAX_PRINTED_EDGES` edges."""
        graph = self.graph
        if graph.num_edges > MAX_PRINTED_EDGES:
            in_degree, out_degree = graphs.get_max_degrees(graph)
            return (
                f"{graph.num_edges:,} edges from {graph.num_src:,} sources to {graph.num_dst:,} destinations; "
                f"maximum in-degree {in_degree:,}, maximum out-degree {out_degree:,}"
            )
        keywords = f", num_dst={graph.num_dst}" if graph.num_dst != graph.num_src else ""
        keywords += f", sizes={list(graph.sizes)}" if len(graph.sizes) > 1 else ""
        return f"Graph(src={graph.src.tolist()}, dst={graph.dst.tolist()}, num_nodes={graph.num_src}{keywords})"


@dataclass(frozen=True)
class Capabilities:
    """The optional parts of the kernel contract that an implementation offers."""

    has_bias_keyword: bool = False
    has_layer_operator: bool = False
    edge_keywords: tuple[str, ...] = ()
    supports_edge_projection: bool = False


def format_dtype(dtype: torch.dtype) -> str:
    """Return the name of `dtype` without the prefix `torch.`."""
    return str(dtype).removeprefix("torch.")
