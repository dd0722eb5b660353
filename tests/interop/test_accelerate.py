"""An accelerated model has the outputs, gradients and interface of the stock model."""

import copy
import gc
import inspect
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_torch_coo_tensor, to_torch_csr_tensor

from gatbench import GATLayer, accelerate
from tests.support.stock_layers import (
    HEADS,
    LAYERS,
    NO_FALLBACK,
    WIDTH,
    assert_close,
    assert_matches_stock,
    dgl,
    draw_case,
    make_features,
    make_ring_edges,
    make_runner,
    make_stock_layer,
    pyg,
    randomize_parameters,
    record_fused_graphs,
)

pytestmark = NO_FALLBACK
fused_graphs = pytest.fixture(record_fused_graphs, autouse=True, name="fused_graphs")


@pytest.mark.parametrize("name", LAYERS)
@settings(max_examples=40)
@given(st.data(), st.booleans())
def test_accelerate_random_case_preserves_outputs_gradients_and_attention(name, data, attention):
    case = data.draw(draw_case(name))
    arguments = {"get_attention" if name.startswith("dgl") else "return_attention_weights": attention}
    conv, x = make_stock_layer(name, case.in_features, **case.options), case.make_features()
    assert_matches_stock(conv, lambda layer: case.call_layer(name, layer, x, **arguments), x)
    if attention:  # without autograd, the output comes from `fused`
        with torch.no_grad():
            layers = accelerate(copy.deepcopy(conv)), conv
            assert_close(*(case.call_layer(name, layer, x, **arguments) for layer in layers))


@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.parametrize("options", [{}, {"jk": "cat", "norm": "batch_norm", "residual": True}])
def test_accelerate_pyg_gat_model_matches_stock(v2, options, fused_graphs):
    model = randomize_parameters(pyg.GAT(4, HEADS * WIDTH, 3, WIDTH, heads=HEADS, v2=v2, **options))
    edges, x = make_ring_edges(), make_features(7)
    assert_matches_stock(model, lambda gat: gat(x, edges), [x])
    assert len(fused_graphs) == 3


class DglExampleModel(nn.Module):
    """The architecture of DGL's example models. It takes one graph or block for each layer."""

    def __init__(self, conv):
        super().__init__()
        first = conv(4, WIDTH, HEADS, 0.6, 0.6, activation=nn.ELU(inplace=True))
        self.layers = nn.ModuleList([first, conv(HEADS * WIDTH, WIDTH, HEADS, 0.6, 0.6, residual=True)])

    def forward(self, blocks, x):
        return self.layers[1](blocks[1], self.layers[0](blocks[0], x).flatten(1)).mean(1).relu_()


@pytest.mark.parametrize("name", ["dgl-gat", "dgl-gatv2"])
@pytest.mark.parametrize("form", ["int32", "batch", "sampled"])
def test_accelerate_dgl_model_matches_stock(name, form, fused_graphs):
    g = dgl.graph(tuple(make_ring_edges(20, 40)))
    blocks = {
        "int32": lambda: [g.int()] * 2,
        "batch": lambda: [dgl.batch([g, dgl.graph(tuple(make_ring_edges()))])] * 2,
        "sampled": lambda: dgl.dataloading.NeighborSampler([2, 2]).sample(g, torch.tensor([3, 11]))[2],
    }[form]()
    x = make_features(blocks[0].num_src_nodes())
    assert_matches_stock(
        randomize_parameters(DglExampleModel(LAYERS[name])).eval(), lambda model: model(blocks, x), [x]
    )
    assert len(fused_graphs) == 2


def test_accelerate_dgl_output_after_elu_can_be_modified_in_place():
    conv, x = make_stock_layer("dgl-gat", activation=nn.functional.elu), make_features(7)
    run = make_runner("dgl", make_ring_edges(), x)
    assert_matches_stock(conv, lambda layer: run(layer).mul_(2), [x])


RELATIONS = {("user", "follows", "user"): (7, 7), ("user", "buys", "item"): (7, 9), ("item", "suits", "user"): (9, 7)}


def make_heterogeneous_inputs():
    edges = {key: torch.stack([torch.randint(count, (20,)) for count in counts]) for key, counts in RELATIONS.items()}
    return edges, {"user": make_features(7), "item": make_features(9)}


def test_accelerate_dgl_hetero_conv_prepares_each_relation_once(fused_graphs):
    edges, x = make_heterogeneous_inputs()
    g = dgl.heterograph({key: tuple(ids) for key, ids in edges.items()}, {"user": 7, "item": 9})
    model = dgl.nn.HeteroGraphConv({key[1]: make_stock_layer("dgl-gat", allow_zero_in_degree=True) for key in edges})
    for _ in range(2):
        assert_matches_stock(model, lambda conv: conv(g, x), x.values())
    gc.collect()
    assert len({graph() for graph in fused_graphs} - {None}) == 3 and len(fused_graphs) == 6


class HomogeneousModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GATConv((-1, -1), WIDTH, HEADS, add_self_loops=False)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index).relu()


@pytest.mark.parametrize("wrapper", ["HeteroConv", "to_hetero"])
def test_accelerate_pyg_hetero_wrapper_with_lazy_layers_matches_stock(wrapper, fused_graphs):
    edges, x = make_heterogeneous_inputs()
    if wrapper == "to_hetero":
        stock = pyg.to_hetero(HomogeneousModel(), (list(x), list(edges))).double()
    else:
        stock = pyg.HeteroConv({key: HomogeneousModel().conv for key in edges}).double()
    accelerated = accelerate(copy.deepcopy(stock))
    for model in (stock, accelerated):
        model(x, edges)
    accelerated.load_state_dict(stock.state_dict())
    assert_matches_stock(stock, lambda model: model(x, edges), x.values(), accelerated)
    assert len(fused_graphs) == 3


def test_accelerate_before_to_hetero_runs_on_fused(fused_graphs):
    edges, x = make_heterogeneous_inputs()
    model = pyg.to_hetero(accelerate(HomogeneousModel()), (list(x), list(edges))).double()
    assert_close(model(x, edges), model(x, edges))  # the first call, which initializes the weights, is stock
    assert len(fused_graphs) == 3


@pytest.mark.parametrize("name", ["pyg-gat", "pyg-gatv2"])
@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("form", ["EdgeIndex", "strided", "csr", "coo"])
def test_accelerate_pyg_edge_formats_match_stock(name, loops, form):
    edges = {
        "EdgeIndex": lambda edges: EdgeIndex(edges, sparse_size=(7, 7)).sort_by("col")[0],
        "strided": lambda edges: edges.t().contiguous().t(),
        "csr": lambda edges: to_torch_csr_tensor(edges.flip(0)),
        "coo": lambda edges: to_torch_coo_tensor(edges.flip(0)),
    }[form](make_ring_edges(random_edge_count=20))
    x = make_features(7)
    assert_matches_stock(make_stock_layer(name, add_self_loops=loops), make_runner(name, edges, x), [x])


@pytest.mark.parametrize("size", [None, (7, 7), (7, 9)])
def test_accelerate_pyg_without_destination_features_matches_stock(size):
    conv, edges, x = make_stock_layer("pyg-gat", (4, 5), residual=True), make_ring_edges(), make_features(7)
    assert_matches_stock(conv, lambda layer: layer((x, None), edges, size=size), [x])


@pytest.mark.parametrize("name", LAYERS)
def test_accelerate_sparse_features_match_stock(name):
    assert_matches_stock(
        make_stock_layer(name, residual=True),
        make_runner(name, make_ring_edges(), make_features(7).detach().to_sparse_csr()),
    )


@pytest.mark.parametrize("name", LAYERS)
def test_accelerate_large_graph_matches_stock(name):
    x = make_features(6000)
    assert_matches_stock(make_stock_layer(name, residual=True), make_runner(name, make_ring_edges(6000, 12000), x), [x])


def test_accelerate_empty_graph_matches_stock():
    assert_matches_stock(
        make_stock_layer("pyg-gat"), make_runner("pyg", torch.zeros(2, 0, dtype=torch.int64), make_features(0))
    )


@pytest.mark.parametrize("name, option", [("dgl-gat", "feat_drop"), ("dgl-gat", "attn_drop"), ("pyg-gat", "dropout")])
def test_accelerate_dropout_is_unbiased_and_disabled_in_evaluation(name, option):
    conv = accelerate(make_stock_layer(name, **{option: 0.3}))
    for parameter in conv.parameters():
        parameter.data.mul_(0.01 if parameter.ndim == 3 else 1)  # near-uniform attention, so the layer is linear
    run = make_runner(name, make_ring_edges(), make_features(7).detach())
    with torch.no_grad():
        samples, expected = torch.stack([run(conv) for _ in range(300)]), run(conv.eval())
        assert torch.equal(run(conv), expected)
    assert samples.std(0).min() > 0
    assert ((samples.mean(0) - expected).abs() < 5 * samples.std(0) / 300**0.5).all()


@pytest.mark.parametrize("name", LAYERS)
def test_accelerate_preserves_parameters_state_dict_copies_and_casts(name, fused_graphs):
    stock, run = make_stock_layer(name, residual=True), make_runner(name, make_ring_edges(), make_features(7))
    conv = copy.deepcopy(stock)
    parameters, optimizer = list(conv.parameters()), torch.optim.SGD(conv.parameters(), 0.1)
    assert accelerate(accelerate(conv)) is conv and isinstance(conv, LAYERS[name])
    assert all(new is old for new, old in zip(conv.parameters(), parameters, strict=True))
    assert list(conv.state_dict()) == list(stock.state_dict()) and repr(conv) == repr(stock)
    assert inspect.signature(conv.forward) == inspect.signature(stock.forward)

    torch.save(conv, file := io.BytesIO())
    copies = [copy.deepcopy(conv), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    run(conv).square().sum().backward()
    optimizer.step()
    for duplicate in copies:
        assert_matches_stock(stock, run, accelerated=duplicate)
    assert len(fused_graphs) == 3 and not torch.allclose(run(conv), run(stock))

    stock.float().load_state_dict(conv.float().state_dict())
    assert_matches_stock(stock.double(), run, accelerated=conv.double())
    assert (GATLayer.from_dgl if name.startswith("dgl") else GATLayer.from_pyg)(conv).sizes.heads == HEADS


def test_accelerate_training_after_inference_mode_matches_stock():
    stock, run = make_stock_layer("pyg-gat"), make_runner("pyg", make_ring_edges(), make_features(7))
    accelerated = accelerate(copy.deepcopy(stock))
    with torch.inference_mode():
        assert_close(run(accelerated), run(stock))
    assert_matches_stock(stock, run, accelerated=accelerated)


def test_accelerate_under_autocast_keeps_stock_dtype():
    stock, run = make_stock_layer("pyg-gat").float(), make_runner("pyg", make_ring_edges(), make_features(7).float())
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(run(accelerate(copy.deepcopy(stock))), run(stock), rtol=2**-5, atol=2**-5)
