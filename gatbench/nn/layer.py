"""One graph attention layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from gatbench.edge_inputs import NO_EDGE_INPUTS, EdgeInputs
from gatbench.errors import InputError
from gatbench.graph import Graph
from gatbench.nn.activations import has_hooks, is_plain_elu
from gatbench.nn.aggregation import aggregate_messages, apply_layer_operator, is_layer_operator_usable
from gatbench.nn.attention_weights import Attention
from gatbench.nn.conversion import LayerSpec, read_dgl, read_pyg
from gatbench.nn.projections import (
    PROJECTIONS,
    Features,
    GatProjection,
    LayerSizes,
    make_edge_projection,
    make_projection,
)
from gatbench.nn.self_loops import FillValue, check_fill_value, fill_self_loops
from gatbench.ops.dropout import apply_dropout
from gatbench.ops.linear import apply_linear, is_autocast_enabled, to_dense
from gatbench.runtime.validation import check_positive, check_probability
from gatbench.scores import get_default_slope
from gatbench.variants.input_checks import check_tensors
from gatbench.variants.kernel import Kernel
from gatbench.variants.layer_operator import LayerInputs
from gatbench.variants.registry import Attend


class PreparedEdgeAttr(NamedTuple):
    """The result of `GATLayer.prepare_edge_attr`, which layers with the same graph and self-loop options can share."""

    features: Tensor  # [edges, edge_features], including the added self-loops


class GATLayer(nn.Module):
    """A graph attention layer. For each head, with a message along every edge e: u → v:

        α_e   = softmax over the edges that enter v of score(src_terms[u], dst_terms[v], edge_terms[e])
        out_v = activation(Σ_e α_e · (values[u] + edge_values[e]) + bias + residual(x_v))

    The edge terms are a linear map of the edge features. There are edge values only for the `dot` score, or with
    `add_edge_values`.

    Args:
        in_features: The input width, or a pair of widths for the sources and the destinations.
        out_features: The width of one head.
        heads: The number of heads.
        concat: Whether the heads are concatenated, or averaged.
        variant: The implementation of attention: a variant's name, a plug-in, or an `attend` function.
        score: "gat", "const", "gatv2", "mlp" or "dot".
        self_loops: Whether each destination gets exactly one self-loop.
        edge_features: The width of `edge_attr`. 0 or None for a layer without edge features.
        fill_value: The edge features of the added self-loops: a number, a tensor [edge_features], or the reduction
            "mean", "sum", "min", "max" or "mul" over the edges that enter the node.
        add_edge_values: Whether `gat` and `gatv2` add the projected edge features to the values, as `dot` always does.
        bias: Whether a learned bias is added.
        residual: True adds x itself if the widths match, and otherwise a linear map of it. "linear" always maps.
        input_dropout: The dropout probability of the input features.
        attention_dropout: The dropout probability of the attention weights.
        value_dropout: The dropout probability of the values.
        negative_slope: The slope of the score's LeakyReLU. By default, the one that the score was published with.
        share_weights: Whether the destinations use the sources' projection. By default they do for the `gat` score
            with one `in_features`.
        share_values: Whether the keys of the `dot` score are also the values.
        projection_bias: Whether the projections of `gatv2` and `dot` have a bias, as those of DGL and PyG do.
        activation: A function or module that is applied last.

    Raises:
        InputError: If a size, probability or name is invalid, or two options conflict.
    """

    def __init__(
        self,
        in_features: int | tuple[int, int],
        out_features: int,
        heads: int = 1,
        concat: bool = True,
        variant: str | Attend = "fused",
        score: str = "gat",
        self_loops: bool = True,
        *,
        edge_features: int | None = 0,
        fill_value: FillValue = "mean",
        add_edge_values: bool = False,
        bias: bool = True,
        residual: bool | Literal["linear"] = False,
        input_dropout: float = 0.0,
        attention_dropout: float = 0.0,
        value_dropout: float = 0.0,
        negative_slope: float | None = None,
        share_weights: bool | None = None,
        share_values: bool = False,
        projection_bias: bool = False,
        activation: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        is_pair = isinstance(in_features, tuple | list)
        src_features, dst_features = in_features if isinstance(in_features, tuple | list) else (in_features,) * 2
        self.sizes = LayerSizes(src_features, dst_features, heads, out_features, edge_features or 0)
        check_positive("edge_features", edge_features or None)
        check_fill_value(fill_value, self.sizes.edge_features)
        for name, size in (
            ("in_features", min(src_features, dst_features)),
            ("heads", heads),
            ("out_features", out_features),
        ):
            check_positive(name, size)
        check_probability("input_dropout", input_dropout)
        check_probability("attention_dropout", attention_dropout)
        check_probability("value_dropout", value_dropout)
        if share_weights and src_features != dst_features:
            raise InputError(f"share_weights needs one input width, not {src_features} and {dst_features}.")
        if projection_bias and score not in ("gatv2", "dot"):
            raise InputError(f"projection_bias is an option of the gatv2 and dot scores, not of {score!r}.")
        if share_values and score != "dot":
            raise InputError(f"share_values is an option of the dot score, not of {score!r}.")
        if add_edge_values and (score == "mlp" or not edge_features):
            raise InputError(
                f"add_edge_values needs edge_features and a score other than mlp, got {edge_features} and {score!r}."
            )
        published_slope = get_default_slope(score)
        self.negative_slope = published_slope if negative_slope is None else negative_slope
        self.concat, self.score, self.self_loops, self.activation = concat, score, self_loops, activation
        self.input_dropout, self.attention_dropout, self.value_dropout = input_dropout, attention_dropout, value_dropout
        self.variant, self.fill_value, self.add_edge_values = variant, fill_value, add_edge_values

        share_weights = (score == "gat" and not is_pair) if share_weights is None else share_weights
        self.project: Any = PROJECTIONS[score](self.sizes, self.negative_slope, share_weights, projection_bias)
        if share_values:
            self.project.value = self.project.src
        out_heads = heads if concat else 1
        self.output_width = out_heads * out_features
        self.bias = nn.Parameter(torch.zeros(self.output_width)) if bias else None
        self.residual = bool(residual)
        has_residual_map = residual == "linear" or (residual and dst_features != self.output_width)
        self.residual_map = make_projection(dst_features, out_heads, out_features) if has_residual_map else None

    @property
    def variant(self) -> str | Attend:
        """The implementation in use. Setting it keeps the weights."""
        return self._variant

    @variant.setter
    def variant(self, variant: str | Attend) -> None:
        self._kernel, self._variant = Kernel.from_variant(variant), variant

    @classmethod
    def from_dgl(cls, conv: nn.Module, variant: str | Attend = "fused") -> GATLayer:
        """Return a layer with a copy of the weights and options of a DGL layer. It adds no self-loops.

        Args:
            conv: DGL's `GATConv`, `GATv2Conv`, `EdgeGATConv` or `DotGatConv`. The new layer returns its
                [N, heads, width] flattened.
            variant: The implementation of attention.

        Raises:
            InputError: If `conv` is not one of these layers.
            Unsupported: If `conv` has an option that `GATLayer` lacks.
        """
        return cls._from_spec(read_dgl(conv), variant).train(conv.training)

    @classmethod
    def from_pyg(cls, conv: nn.Module, variant: str | Attend = "fused") -> GATLayer:
        """Return a layer with a copy of the weights and options of a PyG layer.

        Args:
            conv: PyG's `GATConv`, `GATv2Conv` or `TransformerConv`.
            variant: The implementation of attention.

        Raises:
            InputError: If `conv` is not one of these layers.
            Unsupported: If `conv` has an option that `GATLayer` lacks.
        """
        return cls._from_spec(read_pyg(conv), variant).train(conv.training)

    @classmethod
    def _from_spec(cls, spec: LayerSpec, variant: str | Attend) -> GATLayer:
        layer = cls(**spec.options, variant=variant).to(spec.state["project.src.weight"])
        layer.load_state_dict(spec.state)
        return layer

    def forward(
        self,
        graph: Graph,
        x: Tensor | tuple[Tensor, Tensor],
        return_attention: bool = False,
        *,
        edge_attr: Tensor | PreparedEdgeAttr | None = None,
    ) -> Any:
        """Apply the layer.

        Args:
            graph: The edges.
            x: [N, in_features], dense or sparse; a pair (sources, destinations); or [B, N, in_features] for a batch
                of graphs of one size.
            return_attention: Whether to return the attention weights too.
            edge_attr: [edges, edge_features] in the edge order of `graph`, for a layer with `edge_features`. One
                feature may also be [edges].

        Returns:
            [num_dst, heads * out_features], or [num_dst, out_features] without `concat`, with a batch's leading axes.
            With `return_attention`, a pair of this and an `Attention`.

        Raises:
            InputError: If `graph` is not a `Graph`, or `x` or `edge_attr` has the wrong shape or device.
            Unsupported: If the variant does not support the score, edge features, device, shape or autograd mode.
            InsufficientMemoryError: If the score matrices of `dense` would not fit in memory.
        """
        features = self._check_inputs(graph, x)
        if not isinstance(edge_attr, PreparedEdgeAttr):
            edge_attr = self.prepare_edge_attr(graph, edge_attr)
        if self.self_loops:
            graph = graph.with_self_loops()
        if self.training and self.input_dropout:
            src, dst = apply_dropout(features.src, self.input_dropout), features.dst
            features = Features(src, None if dst is None else apply_dropout(dst, self.input_dropout), features.num_dst)
        dropout = self.attention_dropout if self.training else 0.0
        out = (
            None if return_attention or edge_attr is not None else self._apply_layer_operator(graph, features, dropout)
        )
        weights = None
        if out is None:
            operands = self.project(features)
            if self.training and self.value_dropout:
                operands = operands._replace(values=apply_dropout(operands.values, self.value_dropout))
            edges = NO_EDGE_INPUTS if edge_attr is None else self._make_edge_inputs(edge_attr.features)
            out, weights = aggregate_messages(
                self._kernel, graph, operands, dropout, self.concat, self.bias, return_attention, edges
            )
            if self.residual:
                out += self._compute_residual(features)
            if self.activation is not None:
                out = self.activation(out)
        if isinstance(x, Tensor) and x.ndim == 3:
            out = out.unflatten(0, x.shape[:2])
        return out if weights is None else (out, Attention(graph, weights))

    def prepare_edge_attr(self, graph: Graph, edge_attr: Tensor | None) -> PreparedEdgeAttr | None:
        """Validate `edge_attr` [edges, edge_features], and append the features of the layer's self-loops.

        Returns:
            A value that `forward` accepts as `edge_attr` for this `graph`. None for a layer without edge features.

        Raises:
            InputError: If `edge_attr` is missing or unexpected, or has the wrong shape, dtype or device.
        """
        feature_count = self.sizes.edge_features
        if edge_attr is None:
            if feature_count:
                raise InputError(f"A layer with edge_features={feature_count} needs edge_attr, got None.")
            return None
        if not feature_count:
            raise InputError("edge_attr was given to a layer without edge features. Construct it with edge_features.")
        _check_graph(graph)
        if feature_count == 1 and isinstance(edge_attr, Tensor) and edge_attr.ndim == 1:
            edge_attr = edge_attr[:, None]
        check_tensors(graph.device, ("edge_attr", edge_attr, (graph.num_edges, feature_count)))
        if edge_attr.dtype != (dtype := self.project.edge.weight.dtype):
            if not is_autocast_enabled(edge_attr):
                raise InputError(f"edge_attr must be {dtype} like the layer's weights, got {edge_attr.dtype}.")
            edge_attr = edge_attr.to(dtype)
        return PreparedEdgeAttr(fill_self_loops(graph, edge_attr, self.fill_value) if self.self_loops else edge_attr)

    def _make_edge_inputs(self, edge_attr: Tensor) -> EdgeInputs:
        edges = self.project.make_edge_inputs(edge_attr)
        if not self.add_edge_values or edges.edge_values is not None:
            return edges
        return edges._replace(edge_values=make_edge_projection(edge_attr, self.project.edge.weight, self.sizes.heads))

    def _apply_layer_operator(self, graph: Graph, features: Features, dropout: float) -> Tensor | None:
        """Return the output from the variant's whole-layer operator, or None if that does not apply."""
        project = self.project
        if (
            not is_layer_operator_usable(self._kernel, features)
            or type(project) is not GatProjection
            or (projection := project.src) is not project.dst
            or (self.training and self.value_dropout)
            or has_hooks(project)
        ):
            return None
        activation, residual = self.activation, self._compute_residual(features) if self.residual else None
        parameters, elu = (projection.weight, project.src_attention, project.dst_attention), is_plain_elu(activation)
        inputs = LayerInputs(features.src, *parameters, self.bias, residual, project.slope, dropout, self.concat, elu)
        out = apply_layer_operator(self._kernel, graph, inputs)
        return out if out is None or elu or activation is None else activation(out)

    def _compute_residual(self, features: Features) -> Tensor:
        x = features.get_destination_features()
        return to_dense(x) if self.residual_map is None else apply_linear(x, self.residual_map.weight)

    def _check_inputs(self, graph: Graph, x: Tensor | tuple[Tensor, Tensor]) -> Features:
        _check_graph(graph)
        src, dst = x if isinstance(x, tuple | list) else (x, None)
        if dst is None and src.ndim == 3 and graph.sizes == (src.shape[1],) * src.shape[0]:
            src = src.flatten(0, 1)
        if dst is None and (graph.num_dst > graph.num_src or self.sizes.src_features != self.sizes.dst_features):
            raise InputError("The destinations need features of their own: pass x as a pair (sources, destinations).")
        src_features, dst_features = self.sizes[:2]
        for tensor, shape in ((src, (graph.num_src, src_features)), (dst, (graph.num_dst, dst_features))):
            if tensor is not None and tensor.shape != shape:
                raise InputError(
                    f"x has shape {list(tensor.shape)}, but this graph and layer need {list(shape)}: nodes by features."
                )
        if src.device != graph.device:
            raise InputError(f"x is on {src.device} but the graph is on {graph.device}. Use graph.to(x.device).")
        return Features(src, dst, graph.num_dst)

    def extra_repr(self) -> str:
        heads, width, edge_features = self.sizes[2:]
        edges = f", edge_features={edge_features}" if edge_features else ""
        return f"heads={heads}, width={width}{edges}, score={self.score!r}, variant={self.variant!r}"


def _check_graph(graph: Graph) -> None:
    if not isinstance(graph, Graph):
        raise InputError(
            f"A layer takes (graph, x), and the graph must be a gatbench.Graph, not {type(graph).__name__}. "
            "Convert it with Graph.from_dgl, .from_edge_index, .from_scipy or .from_dense."
        )
