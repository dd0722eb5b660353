"""Reads the parameters and options of stock layers (DGL's and PyG's attention layers) without importing either."""

from collections.abc import Callable, Container, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, nn

from gatbench.errors import InputError, Unsupported

LIBRARIES = {"dgl": "DGL", "torch_geometric": "PyG"}
STOCK_SCORES = {
    "GATConv": "gat",
    "GATv2Conv": "gatv2",
    "EdgeGATConv": "gat",
    "DotGatConv": "dot",
    "TransformerConv": "dot",
}
STOCK_CLASS_NAMES = {
    "DGL": "GATConv, GATv2Conv, EdgeGATConv or DotGatConv",
    "PyG": "GATConv, GATv2Conv or TransformerConv",
}
# The methods that define a layer's output. PyG generates those in GENERATED_METHODS for each subclass.
COMPUTE_METHODS = ("forward", "edge_update", "message", "aggregate", "message_and_aggregate", "update")
GENERATED_METHODS = ("propagate", "edge_updater")
MESSAGE_HOOKS = tuple(
    f"_{step}_forward{when}_hooks"
    for step in ("propagate", "message", "aggregate", "edge_update")
    for when in ("_pre", "")
)
# The class names of a stock layer's submodules, unless one was replaced, for example by LoRA or quantization.
STOCK_SUBMODULE_CLASSES = {
    **dict.fromkeys(("fc", "fc_src", "fc_dst", "lin", "lin_src", "lin_dst", "lin_l", "lin_r", "res"), ("Linear",)),
    **dict.fromkeys(("fc_edge", "lin_edge", "lin_key", "lin_query", "lin_value", "lin_skip", "lin_beta"), ("Linear",)),
    "res_fc": ("Linear", "Identity"),
    "feat_drop": ("Dropout",),
    "attn_drop": ("Dropout",),
    "leaky_relu": ("LeakyReLU",),
}
STOCK_MODULE_PREFIXES = ("torch.nn.modules.", "dgl.nn.", "torch_geometric.nn.")
LAZY_LAYER_REASON = "in_channels=-1 leaves its weights uninitialized until the first call"


class LayerKind(NamedTuple):
    """The stock layer that a class is or inherits from."""

    library: str  # "DGL" or "PyG"
    score: str
    stock_class: type


def find_stock_class(cls: type, class_names: Container[str]) -> tuple[str, type] | None:
    """Return `(library, base)` for the first base of `cls` from DGL or PyG with a name in `class_names`, or None."""
    for base in reversed(cls.__mro__):
        package = base.__module__.partition(".")[0]
        if package in LIBRARIES and base.__name__ in class_names:
            return LIBRARIES[package], base
    return None


def get_layer_kind(cls: type, scores: Mapping[str, str] = STOCK_SCORES) -> LayerKind | None:
    """Return the kind of `cls`, or None if it is neither a stock layer named in `scores` nor a subclass of one."""
    if (match := find_stock_class(cls, scores)) is None:
        return None
    library, stock_class = match
    return LayerKind(library, scores[stock_class.__name__], stock_class)


class LayerParameters(NamedTuple):
    """References to a stock layer's submodules and parameters, with the same names for all libraries and scores."""

    src: nn.Linear
    dst: nn.Linear  # may be `src`
    attention: tuple[Tensor, ...]  # each [1, heads, width]: two for gat (source first), one for gatv2, none for dot
    residual: Any  # a linear map, an identity or None
    bias: Tensor | None
    value: nn.Linear | None = None  # for dot, whose `src` and `dst` map to keys and queries; may be `src`
    edge: nn.Linear | None = None  # the map of the edge features
    edge_attention: Tensor | None = None  # [1, heads, width], for gat with edge features

    def to_state_dict(self) -> dict[str, Tensor]:
        """Return the parameters in their stock shapes, under the keys of `GATLayer.state_dict()`."""
        names = ((), ("attention",), ("src_attention", "dst_attention"))[len(self.attention)]
        parameters = {f"project.{name}": vector for name, vector in zip(names, self.attention, strict=True)}
        if self.edge_attention is not None:
            parameters["project.edge_attention"] = self.edge_attention
        for field in ("src", "dst", "value", "edge"):
            if (projection := getattr(self, field)) is not None:
                parameters |= {f"project.{field}.{name}": value for name, value in projection.named_parameters()}
        # DGL's GATConv and PyG's TransformerConv store the layer's bias in the residual projection.
        biases = [bias for bias in (self.bias, getattr(self.residual, "bias", None)) if bias is not None]
        if biases:
            parameters["bias"] = biases[0] if len(biases) == 1 else biases[0] + biases[1]
        if hasattr(self.residual, "weight"):
            parameters["residual_map.weight"] = self.residual.weight
        return parameters


def get_layer_parameters(conv: Any, kind: LayerKind) -> LayerParameters:
    """Return the parameters of the stock layer `conv`, whose kind is `kind`, without copying them."""
    if kind.library == "DGL":
        src, dst = (conv.fc,) * 2 if "fc" in conv._modules else (conv.fc_src, conv.fc_dst)
        if kind.score == "dot":
            return LayerParameters(src, dst, (), None, None, value=src)
        if kind.score == "gatv2":
            return LayerParameters(src, dst, (conv.attn,), conv.res_fc, None)
        edge = (conv.fc_edge, conv.attn_edge) if "fc_edge" in conv._modules else (None, None)
        return LayerParameters(src, dst, (conv.attn_l, conv.attn_r), conv.res_fc, conv.bias, None, *edge)
    if kind.score == "dot":
        residual = conv.lin_skip if conv.root_weight else None
        return LayerParameters(conv.lin_key, conv.lin_query, (), residual, None, conv.lin_value, conv.lin_edge)
    if kind.score == "gatv2":
        return LayerParameters(conv.lin_l, conv.lin_r, (conv.att,), conv.res, conv.bias, None, conv.lin_edge)
    src, dst = (conv.lin_src, conv.lin_dst) if (shared := conv.lin) is None else (shared, shared)
    attention = conv.att_src, conv.att_dst
    return LayerParameters(src, dst, attention, conv.res, conv.bias, None, conv.lin_edge, conv.att_edge)


@cache
def _find_overridden_method(cls: type, kind: LayerKind) -> str | None:
    """Return the name of a method that `cls` overrides and that can change the output, or None."""
    for base in cls.__mro__:
        # The subclass that `accelerate` creates computes the same function.
        if base in kind.stock_class.__mro__ or "gatbench_name" in vars(base):
            continue
        for name, method in vars(base).items():
            module_name = getattr(method, "__module__", None) or ""
            generated_module_name = f"{base.__module__}_{base.__name__}_{name}"
            is_from_pyg = module_name.startswith("torch_geometric.") or module_name == generated_module_name
            if name in COMPUTE_METHODS or (name in GENERATED_METHODS and not is_from_pyg):
                return name
    return None


def get_modification_reason(conv: Any, kind: LayerKind) -> str | None:
    """Return the option or modification that prevents reproducing the stock layer `conv`, or None."""
    method = _find_overridden_method(conv.__class__, kind) or next(filter(vars(conv).get, COMPUTE_METHODS), None)
    if method:
        return f"it has its own {method}()"
    if kind.library == "PyG":
        if type(conv.aggr_module).__name__ != "SumAggregation":
            return f"aggr={conv.aggr!r} is not a sum"
        if conv.flow != "source_to_target":
            return f"flow={conv.flow!r} reverses the edges"
        if conv.explain:
            return "explain=True masks its messages"
        if any(map(vars(conv).get, MESSAGE_HOOKS)):
            return "it has hooks on its message passing"
    elif kind.score == "gatv2" and conv.share_weights and conv.fc_dst is not conv.fc_src:
        return "share_weights=True with a pair of in_feats shares them only for some inputs"
    for name, child in conv._modules.items():
        if child is None or name not in STOCK_SUBMODULE_CLASSES or (name == "lin_skip" and not conv.root_weight):
            continue
        cls = type(child)
        if cls.__name__ not in STOCK_SUBMODULE_CLASSES[name] or not cls.__module__.startswith(STOCK_MODULE_PREFIXES):
            return f"its {name} is a {cls.__module__}.{cls.__name__}"
        if child._forward_pre_hooks or child._forward_hooks or child._backward_hooks or child._backward_pre_hooks:
            is_lazy = any(map(nn.parameter.is_lazy, child.parameters()))
            return LAZY_LAYER_REASON if is_lazy else f"its {name} has hooks"
    return None


@dataclass(frozen=True)
class LayerSpec:
    """The constructor arguments and the state of a `GATLayer` that reproduces a stock layer."""

    options: dict[str, Any]
    state: dict[str, Tensor]  # under the keys of `GATLayer.state_dict()`


class PerHeadActivation(nn.Module):
    """Applies `function` to an input [nodes, heads * width] viewed as [nodes, heads, width], as DGL does."""

    def __init__(self, function: Callable[[Tensor], Tensor], heads: int) -> None:
        super().__init__()
        self.function, self.heads = function, heads

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x.unflatten(1, (self.heads, -1))).flatten(1)


def read_dgl(conv: Any) -> LayerSpec:
    """Return the specification of `conv`, a GATConv, GATv2Conv, EdgeGATConv or DotGatConv of DGL.

    Raises:
        InputError: If `conv` is another kind of module.
        Unsupported: If `GATLayer` cannot reproduce one of its options.
    """
    spec = _read_common_options(conv, "DGL")
    spec.options.update(heads=conv._num_heads, out_features=conv._out_feats, self_loops=False)
    if spec.options["score"] == "dot":
        return spec
    spec.options.update(
        add_edge_values=bool(spec.options["edge_features"]),
        negative_slope=conv.leaky_relu.negative_slope,
        input_dropout=conv.feat_drop.p,
        attention_dropout=conv.attn_drop.p,
    )
    if conv.activation:
        spec.options["activation"] = activation = PerHeadActivation(deepcopy(conv.activation), spec.options["heads"])
        spec.state.update(activation.state_dict(prefix="activation."))
    return spec


def read_pyg(conv: Any) -> LayerSpec:
    """Return the specification of `conv`, a GATConv, GATv2Conv or TransformerConv of PyG.

    Raises:
        InputError: If `conv` is another kind of module.
        Unsupported: If `GATLayer` cannot reproduce one of its options.
    """
    spec = _read_common_options(conv, "PyG")
    spec.options.update(
        heads=conv.heads, out_features=conv.out_channels, concat=conv.concat, attention_dropout=conv.dropout
    )
    if spec.options["score"] == "dot":
        if conv.lin_beta is not None:
            raise Unsupported(f"GATLayer cannot reproduce this {type(conv).__name__}: beta=True gates its residual.")
        spec.options["self_loops"] = False
        return spec
    spec.options.update(self_loops=conv.add_self_loops, negative_slope=conv.negative_slope)
    if conv.edge_dim is not None:
        spec.options["fill_value"] = 1.0 if conv.fill_value is None else deepcopy(conv.fill_value)
        if isinstance(conv.fill_value, nn.Parameter):
            spec.state["fill_value"] = conv.fill_value.detach()
    return spec


def _read_common_options(conv: nn.Module, library: str) -> LayerSpec:
    kind = get_layer_kind(type(conv))
    if kind is None or kind.library != library:
        received = type(conv).__name__ if kind is None else f"{kind.library}'s. Use from_{kind.library.lower()}"
        raise InputError(f"conv must be {library}'s {STOCK_CLASS_NAMES[library]}, got {received}.")
    if reason := get_modification_reason(conv, kind):
        raise Unsupported(f"GATLayer cannot reproduce this {type(conv).__name__}: {reason}.")
    parameters = get_layer_parameters(conv, kind)
    state = {
        name: (value[0] if value.ndim == 3 else value).detach() for name, value in parameters.to_state_dict().items()
    }
    options = {
        "in_features": (parameters.src.weight.shape[1], parameters.dst.weight.shape[1]),
        "edge_features": 0 if parameters.edge is None else parameters.edge.weight.shape[1],
        "score": kind.score,
        "share_weights": parameters.dst is parameters.src,
        "share_values": parameters.value is parameters.src,
        "projection_bias": parameters.src.bias is not None,
        "bias": "bias" in state,
        "residual": "linear" if "residual_map.weight" in state else parameters.residual is not None,
    }
    return LayerSpec(options, state)
