"""An accelerated layer has the derivatives of the stock layer, in every autograd mode and at every graph size."""

import copy
from functools import partial

import pytest
import torch

from gatbench import accelerate
from gatbench.variants import reference
from tests.support.autograd_modes import MODES, differentiate_module, make_direction
from tests.support.stock_layers import (
    HEADS,
    LAYERS,
    NO_FALLBACK,
    WIDTH,
    assert_close,
    dgl,
    make_features,
    make_ring_edges,
    make_stock_layer,
)

pytestmark = NO_FALLBACK
# 6,000 nodes select the kernels and the projection for large graphs.
NODE_COUNTS = [7, 6000]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("node_count", NODE_COUNTS)
@pytest.mark.parametrize("name", ["pyg-gat", "pyg-gatv2"])
def test_accelerate_pyg_derivatives_match_stock(name, node_count, mode):
    stock, edges, x = (
        make_stock_layer(name, residual=True),
        make_ring_edges(node_count, node_count),
        make_features(node_count),
    )
    accelerated = accelerate(copy.deepcopy(stock))
    assert_close(*(differentiate_module(mode, conv, lambda x: (x, edges), x) for conv in (accelerated, stock)))
    assert_close(accelerated(x, edges), stock(x, edges))  # the mode has left the graph cache usable


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("node_count", NODE_COUNTS)
@pytest.mark.parametrize("name", ["dgl-gat", "dgl-gatv2"])
def test_accelerate_dgl_derivatives_match_formula(name, node_count, mode):
    """The expected values come from `EdgewiseDglLayer`: stock DGL raises in these modes, or is wrong."""
    stock, edges = make_stock_layer(name, HEADS * WIDTH, residual=True), make_ring_edges(node_count, node_count)
    x = make_features(node_count, HEADS * WIDTH)
    graph, formula = dgl.graph(tuple(edges)), EdgewiseDglLayer(stock, edges)
    assert_close(formula(x), stock(graph, x))
    actual = differentiate_module(mode, accelerate(copy.deepcopy(stock)), lambda x: (graph, x), x)
    expected = differentiate_module(mode, formula, lambda x: (x,), x)
    assert_close(*map(torch.utils._pytree.tree_leaves, (actual, expected)))


class EdgewiseDglLayer(torch.nn.Module):
    """The formula of DGL's GATConv or GATv2Conv `conv`, with an identity residual, in plain torch."""

    def __init__(self, conv, edges):
        super().__init__()
        self.conv, self.edges = conv, edges

    def forward(self, x):
        conv, (src, dst), shape = self.conv, self.edges, (len(x), self.conv._num_heads, -1)
        if isinstance(conv, dgl.nn.GATConv):
            values, bias = conv.fc(x).view(shape), conv.bias.view(shape[1:])
            logits = conv.leaky_relu((values[src] * conv.attn_l + values[dst] * conv.attn_r).sum(-1, keepdim=True))
        else:
            values, bias = conv.fc_src(x).view(shape), 0
            logits = (conv.leaky_relu(values[src] + conv.fc_dst(x).view(shape)[dst]) * conv.attn).sum(-1, keepdim=True)
        exponentials = logits.exp()
        row_sums = torch.zeros_like(values[..., :1]).index_add(0, dst, exponentials)
        return torch.zeros_like(values).index_add(0, dst, exponentials * values[src]) / row_sums + bias + x.view(shape)


def test_accelerate_second_derivatives_with_input_and_attention_dropout_pass_gradgradcheck():
    conv = accelerate(make_stock_layer("dgl-gat", feat_drop=0.3, attn_drop=0.3))
    graph = dgl.graph(tuple(make_ring_edges()))

    def run_seeded(x):
        torch.manual_seed(1)
        return conv(graph, x)

    assert torch.autograd.gradgradcheck(run_seeded, make_features(7), fast_mode=True)


@pytest.mark.parametrize("dropout", [0.0, 0.4])
@pytest.mark.parametrize("name", LAYERS)
def test_accelerate_gradient_of_returned_attention_matches_stock(name, dropout, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 30)
    is_dgl, edges, x = name.startswith("dgl"), make_ring_edges(), make_features(7)
    stock = make_stock_layer(name, residual=True, **{"attn_drop" if is_dgl else "dropout": dropout})
    results = []
    for conv in (accelerate(copy.deepcopy(stock)), stock):
        torch.manual_seed(1)  # both layers call torch's dropout on the weights, so they draw the same mask
        if is_dgl:
            output, weights = conv(dgl.graph(tuple(edges)), x, get_attention=True)
        else:
            output, (_, weights) = conv(x, edges, return_attention_weights=True)
        loss = (output * make_direction(output)).sum() + weights.square().sum()
        results.append((output, weights, torch.autograd.grad(loss, [weights, x, *conv.parameters()])))
    assert_close(*results)
    assert bool((results[0][1] == 0).any()) == bool(dropout)


def test_accelerate_returned_attention_with_dropout_reproduces_output_without_autograd():
    conv, edges, x = make_stock_layer("dgl-gat", attn_drop=0.5, bias=False), make_ring_edges(), make_features(7)
    with torch.no_grad():
        output, weights = accelerate(conv)(dgl.graph(tuple(edges)), x, get_attention=True)
        values = conv.fc(x).view_as(output)
    assert (weights == 0).any()
    assert_close(output, torch.zeros_like(values).index_add(0, edges[1], weights * values[edges[0]]))


def test_accelerate_false_attention_flag_under_torch_func_matches_stock():
    stock, edges, x = make_stock_layer("pyg-gat"), make_ring_edges(), make_features(14).view(2, 7, 4)
    layers = accelerate(copy.deepcopy(stock)), stock
    assert_close(
        *(torch.func.vmap(partial(conv, edge_index=edges, return_attention_weights=False))(x) for conv in layers)
    )


def test_accelerate_vmap_over_edge_indices_matches_stock():
    stock, x = make_stock_layer("pyg-gat", add_self_loops=False), make_features(7)
    accelerated, edges = accelerate(copy.deepcopy(stock)), torch.stack([make_ring_edges(), make_ring_edges()])
    expected = torch.stack([stock(x, edge_index) for edge_index in edges])
    assert_close(torch.func.vmap(lambda edge_index: accelerated(x, edge_index))(edges), expected)
