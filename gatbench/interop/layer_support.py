"""Which attention layers of DGL and PyG can be accelerated, and why another cannot."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from gatbench.errors import Unsupported
from gatbench.interop import dgl_forward, pyg_forward
from gatbench.nn.conversion import LayerKind, find_stock_class, get_modification_reason
from gatbench.variants.kernel import Kernel


class SupportedLayer(NamedTuple):
    """How a stock class is accelerated."""

    score: str
    run_layer: Callable[..., Any]  # takes the layer, its `LayerKind`, the kernel, and the arguments of `forward`
    edge_map_name: str = ""  # the submodule that projects edge features, if the layer has one
    edge_keywords: tuple[str, ...] = ()  # the edge inputs that the kernel needs if it has


SUPPORTED_LAYERS = {
    ("DGL", "GATConv"): SupportedLayer("gat", dgl_forward.run_gat),
    ("DGL", "GATv2Conv"): SupportedLayer("gatv2", dgl_forward.run_gatv2),
    ("DGL", "EdgeGATConv"): SupportedLayer("gat", dgl_forward.run_edge_gat, "fc_edge", ("edge_terms", "edge_values")),
    ("DGL", "DotGatConv"): SupportedLayer("dot", dgl_forward.run_dot_gat),
    ("PyG", "GATConv"): SupportedLayer("gat", pyg_forward.run_gat, "lin_edge", ("edge_terms",)),
    ("PyG", "GATv2Conv"): SupportedLayer("gatv2", pyg_forward.run_gatv2, "lin_edge", ("edge_terms",)),
    ("PyG", "TransformerConv"): SupportedLayer(
        "dot", pyg_forward.run_transformer, "lin_edge", ("edge_terms", "edge_values")
    ),
}
SUPPORTED_CLASS_NAMES = tuple(dict.fromkeys(name for _, name in SUPPORTED_LAYERS))
OTHER_LAYER_REASON = f"only {', '.join(SUPPORTED_CLASS_NAMES[:-1])} and {SUPPORTED_CLASS_NAMES[-1]} can be accelerated"
# The other layers of DGL and PyG that compute attention over edges. The value is the attribute that enables
# attention, or None if the layer always uses it.
OTHER_ATTENTION_LAYERS = {
    **dict.fromkeys(("AGNNConv", "CuGraphGATConv", "DenseGATConv", "DNAConv", "EGATConv", "FAConv", "FeaStConv")),
    **dict.fromkeys(("GATEConv", "HANConv", "HEATConv", "HGTConv", "PointTransformerConv", "RGATConv", "SuperGATConv")),
    "GeneralConv": "attention",
    "HypergraphConv": "use_attention",
}


def find_supported_layer(cls: type) -> tuple[LayerKind, SupportedLayer] | None:
    """Return the kind and the entry of `SUPPORTED_LAYERS` of the stock class that `cls` is or inherits from."""
    if (match := find_stock_class(cls, SUPPORTED_CLASS_NAMES)) is None:
        return None
    library, stock_class = match
    entry = SUPPORTED_LAYERS.get((library, stock_class.__name__))
    return None if entry is None else (LayerKind(library, entry.score, stock_class), entry)


def check_layer(module: nn.Module, kernel: Kernel) -> tuple[str, str | None] | None:
    """Return the library of `module` and the reason why `kernel` cannot run it, which is None if it can.

    Returns None if `module` is not an attention layer of DGL or PyG.
    """
    if (supported := find_supported_layer(type(module))) is not None:
        kind, entry = supported
        has_edge_map = module._modules.get(entry.edge_map_name) is not None
        try:
            kernel.check_support(kind.score, entry.edge_keywords if has_edge_map else ())
        except Unsupported as error:
            return kind.library, str(error).rstrip(".")
        return kind.library, get_modification_reason(module, kind)
    if (match := find_stock_class(type(module), OTHER_ATTENTION_LAYERS)) is None:
        return None
    library, stock_class = match
    flag_name = OTHER_ATTENTION_LAYERS[stock_class.__name__]
    return (library, OTHER_LAYER_REASON) if flag_name is None or getattr(module, flag_name) else None
