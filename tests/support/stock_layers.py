"""Stock layers and edge-case inputs for the tests that compare gatbench with DGL and PyG."""

import copy
import weakref
from dataclasses import dataclass

import pytest
import torch
from hypothesis import strategies as st
from torch_geometric import nn as pyg

from gatbench import accelerate
from gatbench.runtime.imports import import_dgl
from gatbench.variants import fused

dgl = import_dgl()

# A call that falls back to the stock code would match it trivially, so the warning is an error.
NO_FALLBACK = pytest.mark.filterwarnings("error::gatbench.interop.StockLayerWarning")
HEADS, WIDTH = 2, 3  # all tests use one shape, because `fused` compiles a kernel for each
LAYERS = {
    "dgl-gat": dgl.nn.GATConv,
    "dgl-gatv2": dgl.nn.GATv2Conv,
    "pyg-gat": pyg.GATConv,
    "pyg-gatv2": pyg.GATv2Conv,
}


EDGE_FEATURES = 2
# The other supported layers, whose constructors or calls differ from those of `LAYERS`.
ALL_LAYERS = LAYERS | {
    "dgl-edge": lambda in_features, *sizes, **options: dgl.nn.EdgeGATConv(
        in_features, EDGE_FEATURES, *sizes, **options
    ),
    "dgl-dot": dgl.nn.DotGatConv,
    "pyg-transformer": pyg.TransformerConv,
}


def randomize_parameters(model):
    """Convert `model` to float64 and draw every parameter, including biases, from a normal distribution."""
    for parameter in model.double().parameters():
        torch.nn.init.normal_(parameter, std=0.7)
    return model


def make_stock_layer(name, in_features=4, **options):
    return randomize_parameters(ALL_LAYERS[name](in_features, WIDTH, HEADS, **options))


def make_features(row_count, column_count=4):
    return torch.randn(row_count, column_count, dtype=torch.float64, requires_grad=True)


def make_ring_edges(node_count=7, random_edge_count=9):
    """Return the edge_index of a cycle plus random edges, so that no node has in-degree 0."""
    ids = torch.arange(node_count)
    return torch.cat([torch.stack([ids, ids.roll(1)]), torch.randint(node_count, (2, random_edge_count))], 1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)


def compute_gradients(out, leaves):
    """Return `out` and the gradients, with respect to `leaves`, of a fixed linear function of its tensors."""
    tensors = [tensor for tensor in torch.utils._pytree.tree_leaves(out) if tensor.is_floating_point()]
    loss = sum((tensor.flatten() * torch.arange(1, tensor.numel() + 1).sin()).sum() for tensor in tensors)
    return out, torch.autograd.grad(loss, leaves, materialize_grads=True)


def record_fused_graphs(monkeypatch):
    """Return a list that receives a weakref to each graph `fused` runs on."""
    references, get_segments = [], fused._get_segments

    def record_graph(graph, *arguments):
        references.append(weakref.ref(graph))
        return get_segments(graph, *arguments)

    monkeypatch.setattr(fused, "_get_segments", record_graph)
    return references


def assert_matches_stock(stock, run, inputs=(), accelerated=None):
    """Assert that `run(model)` has the same outputs and gradients for `stock` and for its accelerated copy."""
    accelerated = accelerate(copy.deepcopy(stock)) if accelerated is None else accelerated
    assert_close(*(compute_gradients(run(model), [*inputs, *model.parameters()]) for model in (accelerated, stock)))


def make_runner(name, edges, x):
    """Return a function that calls a layer of the kind `name` on `edges` and `x`."""
    if name.startswith("pyg"):
        return lambda conv: conv(x, edges)
    graph = dgl.graph(tuple(edges))
    return lambda conv: conv(graph, x)


@dataclass
class LayerCase:
    """A graph and the constructor arguments of a stock layer."""

    edge_index: torch.Tensor
    num_src: int
    num_dst: int
    form: str  # "square"; "block", whose destinations are its first sources; "pair", with two feature matrices
    in_features: int | tuple[int, int]
    options: dict

    def to_dgl(self):
        edges = tuple(self.edge_index)
        if self.form == "pair":
            return dgl.heterograph({("u", "to", "v"): edges}, {"u": self.num_src, "v": self.num_dst})
        if self.form == "block":
            return dgl.create_block(edges, self.num_src, self.num_dst)
        return dgl.graph(edges, num_nodes=self.num_src)

    def make_features(self):
        widths = self.in_features if isinstance(self.in_features, tuple) else (self.in_features,) * 2
        src = make_features(self.num_src, widths[0])
        return [src, make_features(self.num_dst, widths[1])] if self.form == "pair" else [src]

    def call_layer(self, name, conv, x, **arguments):
        inputs = x[0] if len(x) == 1 else tuple(x)
        if name.startswith("dgl"):
            return conv(self.to_dgl(), inputs, **arguments)
        return conv((inputs, inputs[: self.num_dst]) if self.form == "block" else inputs, self.edge_index, **arguments)


@st.composite
def draw_case(draw, name):
    """Draw layer options and a graph that may have isolated nodes, duplicates, self-loops, a hub or no edges."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    form = draw(st.sampled_from(["square", "block", "pair"]))
    num_src = draw(st.integers(1, 12))
    num_dst = num_src if form == "square" else draw(st.integers(1, num_src if form == "block" else 12))

    def sample_edges(count, destinations=num_dst):
        return torch.stack([torch.randint(num_src, (count,)), torch.randint(destinations, (count,))])

    edges = sample_edges(draw(st.sampled_from([12, 0, 3, 40])))
    if edges.numel():
        special_edges = [edges[:, :3], torch.arange(min(num_src, num_dst, 3)).expand(2, -1), sample_edges(300, 1)]
        edges = torch.cat([edges, *(subset for subset in special_edges if draw(st.booleans()))], 1)
        edges = edges[:, torch.randperm(edges.shape[1])]

    # HEADS * WIDTH inputs make DGL's residual an identity.
    in_features = draw(st.sampled_from([4, HEADS * WIDTH, *([(4, 5), (4, HEADS * WIDTH)] if form == "pair" else [])]))
    options = {"negative_slope": draw(st.sampled_from([0.2, 0.0, 0.6]))}
    flags = ["bias", "residual"] + (["concat", "add_self_loops"] if name.startswith("pyg") else [])
    if name.endswith("v2") and isinstance(in_features, int):
        flags.append("share_weights")
    options |= {flag: draw(st.booleans()) for flag in flags}
    if name.startswith("dgl"):
        activations = [None, torch.nn.functional.elu, torch.nn.Softmax(-1), torch.nn.PReLU(HEADS)]
        options |= {"allow_zero_in_degree": True, "activation": draw(st.sampled_from(activations))}
    return LayerCase(edges, num_src, num_dst, form, in_features, options)


@st.composite
def draw_edge_case(draw, name):
    """Draw a `LayerCase` for a key of `ALL_LAYERS`, with edge options, and the edge tensors of its call by keyword."""
    case = draw(draw_case({"dgl-edge": "dgl-gat", "dgl-dot": "dgl-gat", "pyg-transformer": "pyg-gat"}.get(name, name)))
    edge_count = case.edge_index.shape[1]
    if name == "dgl-gat":
        return case, {"edge_weight": make_features(edge_count, 1)[:, 0]}
    if name == "dgl-edge":
        return case, {"edge_feat": make_features(edge_count, EDGE_FEATURES)}
    if name == "dgl-dot":
        case.options = {"allow_zero_in_degree": True}
        if case.form == "pair" and isinstance(case.in_features, int):
            case.in_features = (case.in_features,) * 2
        return case, {}
    edge_dim = draw(st.sampled_from([EDGE_FEATURES, 1, 20, None]))
    edge_attr = make_features(edge_count, edge_dim or HEADS * WIDTH)
    if name == "pyg-transformer":
        case.options = {flag: draw(st.booleans()) for flag in ("concat", "beta", "bias", "root_weight")}
        if edge_dim is None:
            edge_attr = draw(st.sampled_from([None, edge_attr.view(-1, HEADS, WIDTH)]))
    else:
        reductions = ["mean", "add", "min", "max", "mul"] if case.num_dst <= case.num_src else []  # else PyG raises
        fill_values = [*reductions, 0.5, None, torch.randn(edge_dim or 1, dtype=torch.float64)]
        case.options["fill_value"] = draw(st.sampled_from(fill_values))
        if edge_dim is None and name == "pyg-gatv2":
            edge_attr = None
        elif edge_dim == 1 and not isinstance(case.options["fill_value"], torch.Tensor):
            edge_attr = edge_attr[:, 0]
    case.options["edge_dim"] = edge_dim
    return case, {} if edge_attr is None else {"edge_attr": edge_attr}
