"""The score functions. Each maps the terms of an edge and of its two nodes to the edge's logit."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gatbench.errors import Unsupported
from gatbench.runtime.validation import check_choice


@dataclass(frozen=True)
class ScoreProperties:
    """The properties of one kind of score.

    An additive score is a function of the sum t of the terms. If it depends on t, it has the form

        logit = LeakyReLU(weight · LeakyReLU(t, inner_slope) + bias, outer_slope)

    where a score without a weight omits the dot product, and a score without a bias omits the addition.

    Attributes:
        default_slope: The `negative_slope` that the score was published with.
        has_vector_terms: Whether a node has a vector of terms for each head, instead of one scalar.
        term_size_factor: The length of that vector (`term_size`) in units of the head width, in a `GATLayer` whose
            sources and destinations have the same feature count.
        has_weight: Whether `Score.weight` [heads, term_size] is set.
        has_bias: Whether `Score.bias` [heads] is set.
        depends_on_terms: False if the logit is constant, so that the terms receive no gradient.
        has_outer_activation: Whether `negative_slope` is the outer slope, with ReLU as the inner activation.
            Otherwise `negative_slope` is the inner slope, and the outer activation is the identity.
        projects_values: Whether `GATLayer` applies a linear map to the values. Otherwise it aggregates its input
            features, with one head.
        is_dot_product: Whether the logit is the dot product of the terms. Otherwise the score is additive.
    """

    default_slope: float
    has_vector_terms: bool = False
    term_size_factor: int = 1
    has_weight: bool = False
    has_bias: bool = False
    depends_on_terms: bool = True
    has_outer_activation: bool = False
    projects_values: bool = True
    is_dot_product: bool = False

    def get_slopes(self, negative_slope: float) -> tuple[float, float]:
        """Return `(inner_slope, outer_slope)` for a score with the given `negative_slope`."""
        return (0.0, float(negative_slope)) if self.has_outer_activation else (float(negative_slope), 1.0)

    def get_term_shape(self, heads: int, width: int) -> tuple[int, ...]:
        """Return the shape of one node's terms in a `GATLayer` with `heads` heads of `width` features each."""
        return (heads, self.term_size_factor * width) if self.has_vector_terms else (heads,)


SCORES = {
    "gat": ScoreProperties(default_slope=0.2),
    "const": ScoreProperties(default_slope=0.0, depends_on_terms=False),
    "gatv2": ScoreProperties(default_slope=0.2, has_vector_terms=True, has_weight=True),
    "mlp": ScoreProperties(
        default_slope=0.04,
        has_vector_terms=True,
        term_size_factor=2,
        has_weight=True,
        has_bias=True,
        has_outer_activation=True,
        projects_values=False,
    ),
    "dot": ScoreProperties(default_slope=0.0, has_vector_terms=True, is_dot_product=True),
}


def get_score_properties(kind: str) -> ScoreProperties:
    """Return the entry of `SCORES` for the score named `kind`.

    Raises:
        InputError: If `kind` is not a key of `SCORES`.
    """
    check_choice("score", kind, SCORES)
    return SCORES[kind]


def get_default_slope(kind: str) -> float:
    """Return the LeakyReLU slope that the score named `kind` was published with.

    Raises:
        InputError: If `kind` is not a key of `SCORES`.
    """
    return get_score_properties(kind).default_slope


def widen(tensor: Tensor) -> Tensor:
    """Convert a half-precision `tensor` to float32, in which softmax must accumulate. Return others unchanged."""
    return tensor.float() if tensor.element_size() < 4 else tensor


@dataclass(frozen=True, eq=False)
class Score:
    """A score function and its parameters. With t = src_terms[u] + dst_terms[v] + edge_terms[e]:

        kind    shape of t               logit
        gat     [..., heads]             LeakyReLU(t)
        const   [..., heads]             0
        gatv2   [..., heads, term_size]  weight · LeakyReLU(t)
        mlp     [..., heads, term_size]  LeakyReLU(weight · ReLU(t) + bias)
        dot     [..., heads, term_size]  scale · dst_terms[v] · (src_terms[u] + edge_terms[e])

    Attributes:
        kind: A key of `SCORES`.
        negative_slope: The slope of LeakyReLU for negative inputs. By default, the published one.
        weight: [heads, term_size], for `gatv2` and `mlp`.
        bias: [heads], for `mlp`.
        scale: For `dot`. None is 1 / √term_size.
    """

    kind: str
    negative_slope: float = None  # type: ignore[assignment]
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float | None = None

    def __post_init__(self) -> None:
        if self.negative_slope is None:
            object.__setattr__(self, "negative_slope", get_default_slope(self.kind))

    @property
    def properties(self) -> ScoreProperties:
        """The entry of `SCORES` for `kind`."""
        return get_score_properties(self.kind)

    @property
    def slopes(self) -> tuple[float, float]:
        """`(inner_slope, outer_slope)`, as defined by `ScoreProperties`."""
        return self.properties.get_slopes(self.negative_slope)

    def get_scale(self, term_size: int) -> float:
        """Return the factor of the `dot` score for terms of length `term_size`."""
        return term_size**-0.5 if self.scale is None else float(self.scale)

    def compute_logits(self, src_terms: Tensor, dst_terms: Tensor, edge_terms: Tensor | None = None) -> Tensor:
        """Return the logits [..., heads] of any score, from terms that are already gathered for each edge."""
        if edge_terms is not None:
            src_terms = src_terms + edge_terms
        if self.properties.is_dot_product:
            return (src_terms * dst_terms).sum(-1) * self.get_scale(src_terms.shape[-1])
        return self(src_terms + dst_terms)

    def __call__(self, t: Tensor) -> Tensor:
        """Return the logits [..., heads] for the summed terms `t`, or raise Unsupported for the `dot` score."""
        properties = self.properties
        if properties.is_dot_product:
            raise Unsupported("The dot score is not a function of the summed terms. Call score.compute_logits.")
        if not properties.depends_on_terms:
            return torch.zeros_like(t)
        logits = F.relu(t) if properties.has_outer_activation else F.leaky_relu(t, self.negative_slope)
        if properties.has_weight:
            assert self.weight is not None
            logits = (logits * self.weight).sum(-1)
        if properties.has_bias:
            assert self.bias is not None
            logits = logits + self.bias
        return F.leaky_relu(logits, self.negative_slope) if properties.has_outer_activation else logits
