"""A stack of graph attention layers."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn

from gatbench.errors import InputError
from gatbench.graph import Graph
from gatbench.nn.activations import InPlaceELU
from gatbench.nn.layer import GATLayer, PreparedEdgeAttr
from gatbench.ops.dropout import apply_dropout
from gatbench.ops.linear import apply_linear
from gatbench.scores import get_score_properties
from gatbench.variants.registry import Attend


class GAT(nn.Module):
    """A stack of `GATLayer`s that maps node features to class logits.

    Hidden layers concatenate their heads and end in ELU, and the last layer averages its heads. An `mlp` layer has one
    head and keeps its input's width. That model is therefore a linear map to `heads[0] * width` features, one layer
    for each entry of `heads`, and a linear classifier.

    Args:
        in_features: The input width.
        classes: The output width.
        width: The width of one head of a hidden layer.
        heads: The number of heads of each layer.
        variant: The implementation of attention, as for `GATLayer`.
        score: "gat", "const", "gatv2", "mlp" or "dot".
        self_loops: Whether each destination gets exactly one self-loop.
        edge_features: The width of `edge_attr`, which every layer reads. 0 or None for a model without edge features.
        residual: The `residual` option of every hidden layer but the first.
        input_dropout: The dropout probability of each layer's input.
        attention_dropout: The dropout probability of the attention weights.
        value_dropout: The dropout probability of the values.

    Raises:
        InputError: If `heads` is empty, or `GATLayer` rejects an argument.
    """

    def __init__(
        self,
        in_features: int,
        classes: int,
        width: int = 8,
        heads: Sequence[int] = (8, 1),
        variant: str | Attend = "fused",
        score: str = "gat",
        self_loops: bool = True,
        *,
        edge_features: int | None = 0,
        residual: bool | Literal["linear"] = False,
        input_dropout: float = 0.0,
        attention_dropout: float = 0.0,
        value_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if not heads:
            raise InputError(f"heads must list the head count of at least one layer, got {heads!r}.")
        self.in_features, self.score, self.input_dropout = in_features, score, input_dropout
        self.embed = self.classify = None
        keeps_width = not get_score_properties(score).projects_values
        if keeps_width:
            width, heads = heads[0] * width, [1] * len(heads)
            self.embed, self.classify = nn.Linear(in_features, width), nn.Linear(width, classes)
            in_features = width
        layers = []
        for index, head_count in enumerate(heads):
            is_hidden = index < len(heads) - 1 or keeps_width
            layer = GATLayer(
                in_features,
                width if is_hidden else classes,
                head_count,
                is_hidden,
                variant,
                score,
                self_loops,
                edge_features=edge_features,
                residual=is_hidden and index > 0 and residual,
                input_dropout=input_dropout,
                attention_dropout=attention_dropout,
                value_dropout=value_dropout,
                activation=InPlaceELU() if is_hidden else None,
            )
            layers.append(layer)
            in_features = layer.output_width
        self.layers: Sequence[GATLayer] = nn.ModuleList(layers)  # type: ignore[assignment]

    def forward(
        self,
        graph: Graph | Sequence[Graph],
        x: Tensor,
        return_attention: bool = False,
        *,
        edge_attr: Tensor | Sequence[Tensor] | None = None,
    ) -> Any:
        """Compute the logits.

        Args:
            graph: One graph for all layers, or a list with a sampled block for each layer.
            x: [N, in_features], dense or sparse, or [B, N, in_features] for a batch of graphs of one size.
            return_attention: Whether to return the attention weights too.
            edge_attr: [edges, edge_features] for a model with `edge_features`, or a list with one for each block.

        Returns:
            [num_dst, classes]. With `return_attention`, a pair of this and a list with each layer's `Attention`.

        Raises:
            InputError: If the number of blocks is not the number of layers, or `x` or `edge_attr` has the wrong
                shape or device.
        """
        graphs: Sequence[Any] = graph if isinstance(graph, list | tuple) else [graph] * len(self.layers)
        if len(graphs) != len(self.layers):
            raise InputError(f"The model has {len(self.layers)} layers but was given {len(graphs)} blocks.")
        attentions = []
        for index, (block, prepared) in enumerate(
            zip(graphs, self._prepare_edge_attrs(graphs, edge_attr), strict=True)
        ):
            x = self.apply_layer(index, block, x, return_attention, edge_attr=prepared)
            if return_attention:
                x, attention = x
                attentions.append(attention)
        return (x, attentions) if return_attention else x

    def _prepare_edge_attrs(self, graphs: Sequence[Graph], edge_attr: Any) -> list[PreparedEdgeAttr | None]:
        """Return each layer's edge features. Consecutive layers with the same inputs and options share one tensor."""
        if edge_attr is None:
            return [None] * len(graphs)
        edge_attrs = edge_attr if isinstance(edge_attr, list | tuple) else [edge_attr] * len(graphs)
        if len(edge_attrs) != len(graphs):
            raise InputError(f"edge_attr must list {len(graphs)} tensors, one for each layer, got {len(edge_attrs)}.")
        prepared: list[PreparedEdgeAttr | None] = []
        previous: tuple[Any, ...] = ()
        for layer, graph, features in zip(self.layers, graphs, edge_attrs, strict=True):
            current = graph, features, layer.self_loops, layer.fill_value, bool(layer.sizes.edge_features)
            is_same = previous and all(new is old for new, old in zip(current, previous, strict=True))
            prepared.append(prepared[-1] if is_same else layer.prepare_edge_attr(graph, features))
            previous = current
        return prepared

    def apply_layer(
        self,
        index: int,
        graph: Graph,
        x: Tensor,
        return_attention: bool = False,
        *,
        edge_attr: Tensor | PreparedEdgeAttr | None = None,
    ) -> Any:
        """Apply layer `index` as `GATLayer.forward` does, with the linear map before or after it in an `mlp` model."""
        if index == 0 and self.embed is not None:
            if x.shape[-1] != self.in_features:
                raise InputError(f"x has {x.shape[-1]} features, but the model takes {self.in_features}.")
            x = apply_linear(
                apply_dropout(x, self.input_dropout if self.training else 0.0), self.embed.weight, self.embed.bias
            )
        result = self.layers[index](graph, x, return_attention, edge_attr=edge_attr)
        if self.classify is None or index < len(self.layers) - 1:
            return result
        return (self.classify(result[0]), result[1]) if return_attention else self.classify(result)
