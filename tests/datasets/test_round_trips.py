"""Property tests: files written by pandas, NumPy, SciPy and NetworkX read back equal, or raise with a remedy."""

import csv

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from gatbench import load_dataset
from gatbench.errors import InputError

ID_FORMATS = {
    "from 0": lambda nodes: nodes,
    "from 1": lambda nodes: nodes + 1,
    "gaps": lambda nodes: 1000 + 7 * nodes,
    "text": lambda nodes: np.array([f"n{node:02}" for node in nodes], object),
}
INTEGER_FORMATS = ["from 0", "from 1", "gaps"]
SEPARATORS = st.sampled_from([",", ";", "\t", " ", "|"])
QUOTING = st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("round_trips")


@st.composite
def draw_edges(draw, id_formats=tuple(ID_FORMATS)):
    """Draw the source and target ids of a shuffled graph in which every node has an edge."""
    rng, node_count = np.random.default_rng(draw(st.integers(0, 99))), draw(st.integers(8, 40))
    ids = ID_FORMATS[draw(st.sampled_from(id_formats))](np.arange(node_count))
    ring = [(node, (node + 1) % node_count) for node in range(node_count)]
    edges = rng.permutation(np.unique([*ring, *rng.integers(node_count, size=(2 * node_count, 2))], axis=0))
    return ids[edges[:, 0]], ids[edges[:, 1]]


def load_with_remedy(path, remedies, **sources):
    """Load `path`. After each InputError, retry with a keyword of `remedies` whose option the message names."""
    options, remedies = {}, dict(remedies)
    while True:
        try:
            return load_dataset(path, **sources, **options)
        except InputError as error:
            keyword = next((key for key in remedies if f"--{key.replace('_', '-')}" in str(error)), None)
            if keyword is None:
                raise
            options[keyword] = remedies.pop(keyword)


def get_edge_ids(data):
    return list(
        zip(*(data.node_ids[nodes.numpy()].tolist() for nodes in (data.graph.src, data.graph.dst)), strict=True)
    )


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("index", [True, False])
@given(
    edges=draw_edges(),
    names=st.sampled_from([("source", "target"), ("u", "v"), ("paper", "reference"), None]),
    attribute=st.sampled_from([None, "weight", "time", "count"]),
    attribute_position=st.sampled_from([0, 2]),
    separator=SEPARATORS,
    quoting=QUOTING,
)
def test_pandas_edge_list_round_trips(
    directory, header, index, edges, names, attribute, attribute_position, separator, quoting
):
    frame = pd.DataFrame(dict(zip(names or "ab", edges, strict=True)))
    rows = np.arange(len(frame))
    if attribute:
        values = {"weight": (rows % 7 + 0.5) / 8, "time": 1_600_000_000 + rows, "count": 1 + rows % 3}[attribute]
        frame.insert(attribute_position, attribute, values)
    if names is None:
        frame.columns = range(frame.shape[1])
    frame.to_csv(directory / "edges.csv", sep=separator, header=header, index=index, quoting=quoting)
    first = 1 + index + (bool(attribute) and attribute_position == 0)
    data = load_with_remedy(directory / "edges.csv", {"columns": f"{first},{first + 1}", "header": header})
    assert get_edge_ids(data) == list(zip(*edges, strict=True))


@given(
    edges=draw_edges(INTEGER_FORMATS),
    number_format=st.sampled_from(["%d", "%.18e", "%.1f", "%5d"]),
    header=st.sampled_from([(), ("src", "dst"), ("edges",)]),
    comments=st.sampled_from(["# ", ""]),
    separator=SEPARATORS,
    suffix=st.sampled_from([".txt", ".txt.gz"]),
)
def test_numpy_edge_list_round_trips(directory, edges, number_format, header, comments, separator, suffix):
    path = directory / f"edges{suffix}"
    np.savetxt(path, np.column_stack(edges), number_format, separator, header=separator.join(header), comments=comments)
    assert get_edge_ids(load_with_remedy(path, {"header": False})) == list(zip(*edges, strict=True))


@given(edges=draw_edges(["from 0"]), layout=st.sampled_from(["edge_index", "adjacency", "adjacency list"]))
def test_text_file_without_one_edge_per_row_raises(directory, edges, layout):
    graph, path = nx.DiGraph(zip(*edges, strict=True)), directory / "graph.txt"
    if layout == "adjacency list":
        nx.write_adjlist(graph, path)
    else:
        np.savetxt(path, np.stack(edges) if layout == "edge_index" else nx.to_numpy_array(graph), "%d")
    with pytest.raises(InputError, match=r"one edge per row|cells, where other rows have"):
        load_dataset(path)


@given(
    edges=draw_edges(),
    attributes=st.sampled_from([False, True, ["weight"]]),
    separator=SEPARATORS,
    is_weighted=st.booleans(),
)
def test_networkx_edge_list_round_trips(directory, edges, attributes, separator, is_weighted):
    graph = nx.DiGraph()
    graph.add_edges_from(zip(*edges, strict=True), **({"weight": 0.5, "kind": "a b"} if is_weighted else {}))
    nx.write_edgelist(graph, directory / "edges.txt", delimiter=separator, data=attributes)
    assert get_edge_ids(load_with_remedy(directory / "edges.txt", {"header": False})) == list(graph.edges)


@given(
    edges=draw_edges(["from 0"]),
    matrix_format=st.sampled_from(["coo", "csr", "csc", "dense"]),
    is_symmetric=st.booleans(),
    suffix=st.sampled_from([".mtx", ".npz"]),
)
def test_scipy_matrix_round_trips(directory, edges, matrix_format, is_symmetric, suffix):
    matrix, path = sparse.coo_array((np.ones(len(edges[0])), edges)), directory / f"graph{suffix}"
    matrix = matrix + matrix.T if is_symmetric else matrix
    if suffix == ".mtx":
        scipy.io.mmwrite(path, matrix.toarray() if matrix_format == "dense" else matrix.asformat(matrix_format))
    else:
        sparse.save_npz(path, matrix.asformat(matrix_format.replace("dense", "bsr")))
    graph = load_dataset(path).graph
    assert sorted(zip(graph.src.tolist(), graph.dst.tolist(), strict=True)) == sorted(
        zip(*matrix.nonzero(), strict=True)
    )


def write_graph(directory, edges):
    """Write an edge list, and return its path with the sorted ids, and features and labels in that order."""
    pd.DataFrame({"source": edges[0], "target": edges[1]}).to_csv(directory / "edges.csv", index=False)
    ids = np.unique(np.concatenate(edges))
    nodes = np.arange(len(ids))
    return directory / "edges.csv", ids, np.column_stack([nodes / 4 + 0.125, nodes % 3]), nodes % 2


@pytest.mark.parametrize("index", ["none", "default", "reset", "reloaded", "ids"])
@given(
    edges=draw_edges(),
    id_name=st.sampled_from(["id", "node", "account"]),
    id_position=st.sampled_from([0, 2]),
    label_name=st.sampled_from(["label", "class", "topic"]),
    classes=st.sampled_from([(0, 1), (-1, 1), ("cat", "dog")]),
    missing_value=st.sampled_from(["", "NA", "nan"]),
    separator=SEPARATORS,
    quoting=QUOTING,
)
def test_pandas_node_table_round_trips(
    directory, index, edges, id_name, id_position, label_name, classes, missing_value, separator, quoting
):
    path, ids, features, labels = write_graph(directory, edges)
    frame = pd.DataFrame(features, columns=["age", "set"])
    frame[label_name] = [None, *(classes[label] for label in labels[1:])]
    frame.insert(id_position, id_name, ids)
    frame = frame.sample(frac=1, random_state=0).reset_index(drop=True)
    if index == "ids":
        frame = frame.set_index(id_name)
    elif index in ("reset", "reloaded"):
        frame = frame.reset_index(names="index" if index == "reset" else "Unnamed: 0")
    table = directory / "nodes.csv"
    frame.to_csv(table, sep=separator, index=index in ("default", "ids"), quoting=quoting, na_rep=missing_value)
    data = load_with_remedy(path, {"id_column": id_name, "label_column": label_name}, features=table, labels=table)
    assert (data.features.tolist(), data.labels.tolist(), data.classes) == (features.tolist(), labels.tolist(), 2)
    assert data.is_labelled.tolist() == [False] + [True] * (len(ids) - 1)


@given(
    edges=draw_edges(["from 0", "from 1"]),
    writer=st.sampled_from(["pandas", "savetxt", "npy"]),
    header=st.booleans(),
    index=st.booleans(),
    separator=SEPARATORS,
)
def test_arrays_in_node_order_round_trip(directory, edges, writer, header, index, separator):
    path, _, features, labels = write_graph(directory, edges)
    sources = {}
    for kind, array in {"features": features, "labels": labels}.items():
        sources[kind] = directory / f"{kind}.{'npy' if writer == 'npy' else 'txt'}"
        if writer == "pandas":
            pd.DataFrame(array).to_csv(sources[kind], sep=separator, header=header, index=index and header)
        elif writer == "savetxt":
            np.savetxt(sources[kind], array, delimiter=separator, header=f"{kind} of nodes" * header)
        else:
            np.save(sources[kind], np.asfortranarray(array) if index else array)
    data = load_with_remedy(path, {"id_column": "none"}, **sources)
    assert (data.features.tolist(), data.labels.tolist()) == (features.tolist(), labels.tolist())
