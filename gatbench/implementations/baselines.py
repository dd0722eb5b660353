"""The baselines: stock DGL and PyG layers with a GAT's weights, configured for speed as their own docs advise."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from gatbench.errors import Unsupported
from gatbench.graph import Graph
from gatbench.implementations.baseline_model import BaselineGAT, PreparedGraph, find_edge_order
from gatbench.nn.conversion import STOCK_SCORES
from gatbench.nn.model import GAT
from gatbench.runtime.imports import import_dgl, import_pyg
from gatbench.scores import Score


@dataclass(frozen=True)
class Baseline:
    """A library's own implementation of GAT.

    Attributes:
        name: The `variant` column of its rows.
        library: "dgl" or "pyg".
        compiled: Whether it runs under `torch.compile`.
    """

    name: str
    library: str
    compiled: bool = False

    def prepare_graph(self, graph: Graph, edge_attr: Tensor | None = None) -> PreparedGraph:
        """Convert `graph`, which already has its self-loops, to the library's fastest format, with sorted edges.

        `edge_attr`, [edges, edge_features], is sorted with them. Without it, `graph` caches the result.
        """
        if edge_attr is None:
            return graph.cached(self._sort_and_convert)
        return self._sort_and_convert(graph, edge_attr)

    def _sort_and_convert(self, graph: Graph, edge_attr: Tensor | None = None) -> PreparedGraph:
        """Compute `prepare_graph`."""
        order, adapter = find_edge_order(graph), _import_adapter(self.library)
        edges = adapter.convert_edges(graph.src[order], graph.dst[order], graph.num_src, graph.num_dst)
        return PreparedGraph.from_graph(graph, edges, None if edge_attr is None else edge_attr.index_select(0, order))

    def _convert_in_order(self, graph: Graph) -> Any:
        """Return the edges of `graph` in the library's format, without sorting them."""
        return _import_adapter(self.library).convert_edges(*graph.edges(), graph.num_src, graph.num_dst)

    def make_model(self, gat: GAT) -> nn.Module:
        """Return stock layers with a copy of the weights of `gat`. See `BaselineGAT.forward` for the call.

        Raises:
            Unsupported: The library does not load, or lacks the score, edge features, the dtype or value dropout.
        """
        adapter = self._get_adapter(gat.score, next(gat.parameters()))
        if any(layer.value_dropout for layer in gat.layers):
            raise Unsupported(f"{self.name} has no dropout on the values. Build the model with value_dropout=0.")
        model = BaselineGAT([adapter.make_layer(layer) for layer in gat.layers])
        return (_CompiledGAT(model) if self.compiled else model).train(gat.training)

    def get_gradients(self, module: nn.Module) -> dict[str, Tensor]:
        """Return the gradients of `module`, a result of `make_model`, with the names and shapes of the GAT's."""
        return next(submodule for submodule in module.modules() if isinstance(submodule, BaselineGAT)).get_gradients()

    def attend(
        self,
        graph: Graph,
        src_terms: Tensor,
        dst_terms: Tensor,
        values: Tensor,
        score: Score,
        dropout: float,
        *,
        edge_terms: Tensor | None = None,
        edge_values: Tensor | None = None,
    ) -> Tensor:
        """Compute what the stock layer does between its projections and its bias, with the library's kernels.

        The arguments are those of a variant's `attend`, and the result is [num_dst, heads, width]. With an edge input
        the edges keep their order, so sort them and the input with `find_edge_order` first.

        Raises:
            Unsupported: The library does not load, lacks the score, an edge input or the dtype, or fails to compile.
        """
        attend = self._get_adapter(score.kind, values).attend
        if self.compiled:
            attend = compile_function(attend, dynamic=False)
        has_edge_input = edge_terms is not None or edge_values is not None
        edges = graph.cached(self._convert_in_order) if has_edge_input else self.prepare_graph(graph).edges
        return attend(edges, src_terms, dst_terms, values, score, dropout, edge_terms, edge_values)

    attend.supports_dot = True  # type: ignore[attr-defined]

    def _get_adapter(self, score: str, example: Tensor) -> Any:
        """Return the library's adapter, or raise Unsupported if it lacks `score` or the dtype of `example`."""
        if score not in STOCK_SCORES.values():
            raise Unsupported(f"{self.name} has no stock layer for the {score} score.")
        if self.library == "dgl" and example.dtype == torch.float16 and example.device.type == "cpu":
            raise Unsupported("DGL has no float16 kernels for the CPU. Use bfloat16 or float32.")
        return _import_adapter(self.library)


BASELINES = {
    baseline.name: baseline
    for baseline in (Baseline("dgl", "dgl"), Baseline("pyg", "pyg"), Baseline("pyg_compiled", "pyg", compiled=True))
}


@cache
def _import_adapter(library: str) -> Any:
    """Import `library`, then return the module that adapts it."""
    if library == "dgl":
        import_dgl()
    else:
        import_pyg()
    return import_module(f"gatbench.implementations.{library}_baseline")


@cache
def compile_function(function: Callable[..., Tensor], dynamic: bool) -> Callable[..., Tensor]:
    """Return `torch.compile(function)`, with compiler errors converted to Unsupported.

    `dynamic` is explicit, because by default torch switches to slower dynamic-shape code after it has seen two sizes.
    """
    dynamo = import_module("torch._dynamo")
    # Past this many shapes and modes torch stops compiling, and eager code would be timed under the wrong name.
    dynamo.config.cache_size_limit = max(dynamo.config.cache_size_limit, dynamo.config.accumulated_cache_size_limit)
    compiled = torch.compile(function, dynamic=dynamic)

    def call_compiled(*arguments: Any) -> Tensor:
        try:
            return compiled(*arguments)
        except dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().partition("\n\n")[0].replace("\n", " ")
            raise Unsupported(f"torch.compile failed (on the CPU it needs a C++ compiler): {cause}") from error

    return call_compiled


class _CompiledGAT(nn.Module):
    """Compiles the whole model as one graph, as PyG advises, with dynamic shapes for sampled blocks."""

    def __init__(self, model: BaselineGAT) -> None:
        super().__init__()
        self.model = model

    def forward(self, graph: PreparedGraph | list[PreparedGraph], x: Tensor) -> Tensor:
        forward = compile_function(BaselineGAT.forward, dynamic=not isinstance(graph, PreparedGraph))
        if x.layout == torch.strided:
            return forward(self.model, graph, x)
        # torch.compile runs the whole model eagerly if an input is sparse, so the first projection stays outside.
        first_layer: Any = self.model.layers[0]
        return forward(
            self.model,
            graph,
            first_layer.project_features(
                graph if isinstance(graph, PreparedGraph) else graph[0], first_layer.apply_input_dropout(x)
            ),
        )
