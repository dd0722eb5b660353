"""Edge features are read from files and objects, and stay with their edges."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gatbench import import_dgl, import_pyg, load_dataset
from gatbench.datasets import generate
from gatbench.errors import InputError
from tests.datasets.support import get_edge_pairs, write_file

pytestmark = pytest.mark.usefixtures("edge_files")

FEATURES = [[0.5, 7], [1.5, 8], [-2.25, 9]]


@pytest.mark.parametrize(
    "text, edge_columns",
    [
        ("source,target,cost,age\n0,1,0.5,7\n1,2,1.5,8\n3,1,-2.25,9\n", "cost,age"),
        ("Age,Unit cost,a,b\n7,0.5,0,1\n\n8,1.5,1,2\n9,-2.25,3,1\n", ["unit cost", "age"]),
        ("source;target;cost;age\n0;1;0,5;7\n1;2;1,5;8\n3;1;-2,25;9\n", "cost,age"),
        ("# a b f1 f2\n0 1 5e-1 7\n1 2 1.5 8\n3 1 -2.25 9\n", "f1,f2"),
        ("a,b,0.5,7\nb,c,1.5,8\nd,b,-2.25,9\n", [3, 4]),
    ],
)
def test_edge_columns_by_name_or_number(text, edge_columns):
    data = load_dataset(write_file("edges.csv", text), edge_columns=edge_columns)
    assert get_edge_pairs(data) == [(0, 1), (1, 2), (3, 1)]
    assert data.edge_features.tolist() == FEATURES
    assert "2 edge features," in data.describe()


@pytest.mark.parametrize(
    "last_row, edge_columns, message",
    [
        ("3,1,,9", "cost", "line 4: an edge feature is missing"),
        ("3,1,1e40,9", "cost", "line 4: an edge feature is missing, infinite or too large"),
        ("3,1,high,9", "cost", "line 4: 'high' is not a number"),
        ("3,1,1,9", "price", r"--edge-columns must be .*\(source, target, cost, age, 1 to 4\), got 'price'"),
        ("3,1,1,9", "cost,3", "must be distinct"),
        ("3,1,1,9", "", "must be distinct"),
        ("3,1,1,9", "target", "column 2 .* holds node ids"),
    ],
)
def test_invalid_edge_columns_raise(last_row, edge_columns, message):
    path = write_file("edges.csv", f"source,target,cost,age\n0,1,0.5,7\n1,2,1.5,8\n{last_row}\n")
    with pytest.raises(InputError, match=message):
        load_dataset(path, edge_columns=edge_columns)


def test_edge_columns_without_edge_list_raises():
    with pytest.raises(InputError, match="small-graphs is not one"):
        load_dataset("small-graphs", edge_columns="weight")


@pytest.mark.parametrize("direction", ["as-given", "reversed", "symmetric"])
def test_edge_features_follow_direction(direction):
    @settings(max_examples=12, deadline=None, derandomize=True)
    @given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=15))
    def check_alignment(pairs):
        rows = [(10 * src, 10 * dst, index) for index, (src, dst) in enumerate(pairs)]
        text = "source,target,row\n" + "".join(f"{src},{dst},{index}\n" for src, dst, index in rows)
        data = load_dataset(write_file("edges.csv", text), edge_columns="row", direction=direction)
        reversed_rows = [(dst, src, index) for src, dst, index in rows]
        expected = {"as-given": rows, "reversed": reversed_rows}.get(direction)
        if expected is None:
            first_rows = {row[:2]: row for row in reversed(rows + reversed_rows)}
            expected = sorted(first_rows.values())
            duplicate_count = len(pairs) - len(set(pairs))
            assert (f"{duplicate_count} repeated edges" in data.describe()) == (duplicate_count > 0)
        ids = data.node_ids
        assert (
            list(
                zip(
                    ids[data.graph.src.tolist()],
                    ids[data.graph.dst.tolist()],
                    data.edge_features[:, 0].tolist(),
                    strict=True,
                )
            )
            == expected
        )

    check_alignment()


def test_edge_features_survive_bipartite_renumbering_and_reloading():
    data = load_dataset(write_file("edges.csv", "user,item,rating\n2,1,5\n1,2,3\n"), edge_columns=3, bipartite=True)
    assert (get_edge_pairs(data), data.edge_features.tolist()) == ([(1, 2), (0, 3)], [[5], [3]])
    assert load_dataset(data, direction="symmetric").edge_features.tolist() == [[3], [5], [5], [3]]


def test_fingerprint_covers_only_real_edge_features_that_are_read():
    paths = [write_file(f"{value}.csv", f"source,target,cost\n0,1,{value}\n1,2,1\n") for value in (3, 4)]
    assert len({load_dataset(path).fingerprint for path in paths}) == 1
    assert len({load_dataset(path, edge_columns="cost").fingerprint for path in paths}) == 2


def test_graph_objects_supply_edge_features_on_request():
    edge_index, features = torch.tensor([[0, 1, 3], [1, 2, 1]]), torch.tensor(FEATURES)
    dgl_graph = import_dgl().graph(tuple(edge_index))
    dgl_graph.edata["feat"] = features
    for source in dgl_graph, import_pyg().data.Data(edge_index=edge_index, edge_attr=features, num_nodes=4):
        assert load_dataset(source).edge_features is None
        assert load_dataset(source, read_edge_features=True).edge_features.tolist() == FEATURES


def test_with_edge_features_generates_only_where_there_are_none():
    data = load_dataset("zero.csv", header=False)
    generated = data.with_edge_features(5)
    assert generated.random_edge_features and generated.edge_features.shape == (3, 5)
    assert generated.edge_features.equal(data.with_edge_features(5).edge_features)
    real = load_dataset(write_file("edges.csv", "u,v,w\n0,1,2\n"), edge_columns="w")
    assert real.with_edge_features(1) is real.with_edge_features(None) is real
    assert real.with_edge_features(0).edge_features is None
    with pytest.raises(InputError, match=r"edge_features must be 1, .* got 8"):
        real.with_edge_features(8)


def test_select_keeps_edge_features_aligned():
    data = generate(nodes=6, degree=2, shape="uniform", graphs=3).with_edge_features(2)
    subset, old_nodes = data.select([2, 0]), np.r_[12:18, 0:6]
    expected = dict(zip(get_edge_pairs(data), data.edge_features.tolist(), strict=True))
    assert subset.edge_features.tolist() == [expected[old_nodes[u], old_nodes[v]] for u, v in get_edge_pairs(subset)]
