"""The model that the baselines share: a GAT's weights in stock layers, with plain torch operators between them."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gatbench.errors import Unsupported
from gatbench.graph import Graph
from gatbench.nn.conversion import STOCK_SCORES, LayerParameters, get_layer_kind, get_layer_parameters
from gatbench.nn.layer import GATLayer


@dataclass(frozen=True, eq=False)
class PreparedGraph:
    """A graph in a library's own format.

    Attributes:
        edges: A DGL graph, or PyG's edge_index of shape [2, edges].
        num_dst: Number of destinations of a block. None if the destinations are the sources.
        edge_attr: [edges, edge_features] in the order of `edges`, or None.
    """

    edges: Any
    num_dst: int | None
    edge_attr: Tensor | None = None

    @classmethod
    def from_graph(cls, graph: Graph, edges: Any, edge_attr: Tensor | None = None) -> "PreparedGraph":
        """Wrap `edges`, the converted form of `graph`, and their features."""
        return cls(edges, None if graph.num_dst == graph.num_src else graph.num_dst, edge_attr)

    def select_destinations(self, x: Tensor) -> Tensor:
        """Return the first `num_dst` rows of `x`, which is dense or sparse with shape [num_src, features]."""
        if self.num_dst is None:
            return x
        return x[: self.num_dst] if x.layout == torch.strided else x.to_sparse_coo().narrow_copy(0, 0, self.num_dst)


def find_edge_order(graph: Graph) -> Tensor:
    """Return the indices [edges] that sort the edges by destination and then source, for sequential per-edge access."""
    return (graph.dst * graph.num_src + graph.src).argsort()


class BaselineLayer(nn.Module):
    """A stock `conv` that stands for `layer`. Call it as `module(prepared_graph, module.apply_input_dropout(x))`."""

    def __init__(self, layer: GATLayer, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv.to(next(layer.parameters()))
        self.input_dropout = layer.input_dropout
        self.activation = nn.ELU(inplace=True) if isinstance(layer.activation, nn.ELU) else deepcopy(layer.activation)
        self.shapes = {name: value.shape for name, value in layer.named_parameters()}

    def get_conv_parameters(self) -> LayerParameters:
        """Return the stock layer's projections and attention parameters."""
        kind = get_layer_kind(type(self.conv), STOCK_SCORES)
        assert kind is not None
        return get_layer_parameters(self.conv, kind)

    def get_named_parameters(self) -> dict[str, Tensor]:
        """Return the parameters, keyed by their names in `GATLayer`."""
        return self.get_conv_parameters().to_state_dict() | dict(self.named_parameters(recurse=False))

    @torch.no_grad()
    def copy_parameters(self, layer: GATLayer) -> None:
        """Overwrite the parameters with those of `layer`."""
        parameters = self.get_named_parameters()
        for name, value in layer.named_parameters():
            parameters[name].copy_(value.view_as(parameters[name]))

    def apply_input_dropout(self, x: Tensor) -> Tensor:
        """Apply dropout to `x`, [num_src, features]. Stock dropout rejects sparse tensors, so drop their values.

        Raises:
            Unsupported: `x` is sparse, in half precision and on the CPU.
        """
        if x.layout != torch.strided and x.is_cpu and x.element_size() < 4:
            raise Unsupported("A stock layer cannot take sparse half-precision features on the CPU. Use dense ones.")
        if not (self.training and self.input_dropout):
            return x
        if x.layout == torch.strided:
            return F.dropout(x, self.input_dropout)
        x = x.to_sparse_csr()
        values = F.dropout(x.values(), self.input_dropout)
        return torch.sparse_csr_tensor(x.crow_indices(), x.col_indices(), values, x.shape, check_invariants=False)

    def apply_activation(self, out: Tensor) -> Tensor:
        """Apply the layer's activation, if it has one. ELU runs in place."""
        return out if self.activation is None else self.activation(out)


class BaselineGAT(nn.Module):
    """A sequence of baseline layers."""

    def __init__(self, layers: Sequence[BaselineLayer]) -> None:
        super().__init__()
        self.layers: Sequence[BaselineLayer] = nn.ModuleList(layers)  # type: ignore[assignment]

    def forward(self, graph: PreparedGraph | Sequence[PreparedGraph], x: Any) -> Tensor:
        """Return the outputs, [num_dst, classes].

        Args:
            graph: One graph for all layers, or one block for each layer.
            x: Features, [num_src, features], or the first layer's projections after input dropout.
        """
        graphs = [graph] * len(self.layers) if isinstance(graph, PreparedGraph) else graph
        for layer, block in zip(self.layers, graphs, strict=True):
            x = layer(block, layer.apply_input_dropout(x) if isinstance(x, Tensor) else x)
        return x

    def get_gradients(self) -> dict[str, Tensor]:
        """Return the parameters' gradients, with the names and shapes that they have in `GAT`."""
        return {
            f"layers.{index}.{name}": value.grad.view(layer.shapes[name])
            for index, layer in enumerate(self.layers)
            for name, value in layer.get_named_parameters().items()
            if name in layer.shapes and value.grad is not None
        }
