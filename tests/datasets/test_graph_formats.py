"""Matrix files, DGL files and graph objects."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from scipy import sparse

from gatbench import Graph, load_dataset
from gatbench.errors import InputError
from gatbench.runtime.imports import import_dgl
from tests.datasets.support import DST, SRC, X, get_edges, get_split, write_file

pytestmark = pytest.mark.usefixtures("edge_files")

MATRIX = sparse.coo_matrix(([1.0, 2.0, 3.0], (SRC, DST)), (4, 4))


def test_matrix_row_index_is_edge_source():
    scipy.io.mmwrite("g.mtx", MATRIX)
    text = Path("g.mtx").read_text()
    Path("g.mtx.gz").write_bytes(gzip.compress(text.encode()))
    Path("g.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    sparse.save_npz("g.npz", MATRIX.tocsr())
    for source in ("g.mtx", "g.mtx.gz", "g.txt", "g.npz", MATRIX, Graph(SRC, DST, 4)):
        data = load_dataset(source)
        assert (get_edges(data), data.graph.num_src, data.random_features) == ((SRC, DST), 4, True)
    write_file("s.mtx", "%%MatrixMarket matrix coordinate pattern symmetric\n3 3 1\n2 1\n")
    assert sorted(zip(*get_edges(load_dataset("s.mtx")), strict=True)) == [(0, 1), (1, 0)]


def test_direction_reverses_or_symmetrizes_edges():
    graph = Graph([0, 0, 1, 2], [1, 1, 0, 1], 3)
    assert get_edges(load_dataset(graph, direction="reversed")) == ([1, 1, 0, 1], [0, 0, 1, 2])
    assert get_edges(load_dataset(graph, direction="symmetric")) == ([0, 1, 1, 2], [1, 0, 2, 1])
    with pytest.raises(InputError, match="Unknown direction"):
        load_dataset(graph, direction="up")


def test_dgl_and_pyg_graphs_keep_node_data():
    from torch_geometric.data import Batch, Data, HeteroData

    dgl = import_dgl()
    masks = dict(zip(["train_mask", "val_mask", "test_mask"], torch.eye(4, dtype=torch.bool), strict=False))
    x, y = torch.tensor(X), torch.tensor([1, 0, 1, 0])
    g = dgl.graph((SRC, DST))
    g.ndata.update(feat=x, label=y, **{name: mask.byte() for name, mask in masks.items()})
    dgl.save_graphs("g.bin", [g])
    dgl.save_graphs("two.bin", [g, g])
    pyg = Data(x, torch.tensor([SRC, DST]), y=y, **masks)
    for data in map(load_dataset, (g, "g.bin", pyg)):
        assert (get_edges(data), data.features.tolist(), data.labels.tolist()) == ((SRC, DST), X, y.tolist())
        assert get_split(data) == [[0], [1], [2]]
    assert load_dataset("two.bin").graph.sizes == load_dataset(Batch.from_data_list([pyg, pyg])).graph.sizes == (4, 4)
    assert load_dataset(Data(x, pyg.edge_index, y=torch.tensor([1]))).random_labels
    for heterogeneous in (dgl.heterograph({("a", "to", "b"): ([0], [0])}), HeteroData()):
        with pytest.raises(InputError, match="several types"):
            load_dataset(heterogeneous)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.pt", "", "is a pickle"),
        ("g.npz", "(dp0\n.", "not a NumPy .npz file"),
        ("g.npz", "PK\3\4", "corrupt"),
        ("g.zip", "PK\3\4", "corrupt"),
        ("g.bin", "not a graph at all", "not a complete file from dgl.save_graphs"),
        ("g.mtx", "", "must start with"),
        ("g.mtx", "%%MatrixMarket matrix coordinate pattern general\n", "must start with"),
        ("g.mtx", "%%MatrixMarket matrix coordinate pattern general\n2 2 1\n1 3\n", "Line 3.*out of bounds"),
        ("g.mtx", "%%MatrixMarket matrix coordinate pattern general\n2 2 2\n1 2\n", "Truncated"),
        ("g.mtx", "%%MatrixMarket matrix coordinate pattern general\n2 3 1\n1 3\n", "2 sources and 3 destinations"),
        ("g.mtx", f"%%MatrixMarket matrix coordinate pattern general\n{10**12} {10**12} 1\n1 2\n", "the limit is"),
    ],
)
def test_invalid_graph_file_raises_with_cause(name, content, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_file(name, content))


def test_pickle_in_numpy_file_is_not_loaded():
    class Payload:
        def __reduce__(self):
            return open, ("opened", "w")

    payload = np.array([Payload()])
    np.savez("g.npz", format=payload, train=payload)
    for source, options in [
        ("g.npz", {}),
        ("zero.csv", {"split": "g.npz"}),
        ("zero.csv", {"labels": write_file("y", payload)}),
    ]:
        with pytest.raises(InputError):
            load_dataset(source, **options)
    assert not Path("opened").exists()
