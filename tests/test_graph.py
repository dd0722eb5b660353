"""`Graph` converts and validates its inputs, replaces self-loops, and reads from the device as rarely as possible."""

import pickle
from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch_geometric import EdgeIndex

from gatbench import Graph
from gatbench.errors import InputError
from gatbench.runtime.imports import import_dgl

LAZY_THRESHOLD = "gatbench.graph.MIN_LAZY_SELF_LOOP_EDGES"


def list_edges(graph):
    return list(zip(graph.src.tolist(), graph.dst.tolist(), strict=True))


class SynchronizationCounter(TorchFunctionMode):
    """Counts the calls that would synchronize with a CUDA device."""

    NAMES = frozenset({"item", "tolist", "cpu", "numpy", "nonzero", "equal", "__bool__", "__int__", "__index__"})
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.NAMES
        return function(*args, **(kwargs or {}))


def test_graph_constructors_agree_on_edge_direction():
    matrix = torch.tensor([[0, 0, 1], [0, 0, 0], [0, 0, 0]])
    for graph in (
        Graph.from_scipy(scipy.sparse.csr_array(matrix.numpy())),
        Graph.from_dense(matrix.T),
        Graph.from_edge_index([[0], [2]]),
        Graph.from_edge_index(np.array([[2], [0]], np.uint16)[::-1]),
        Graph.from_edge_index(EdgeIndex([[0], [2]])),
        Graph.from_dgl(import_dgl().graph(([0], [2]))),
    ):
        assert (list_edges(graph), graph.num_src, graph.num_dst) == ([(0, 2)], 3, 3)
        assert list_edges(graph.with_self_loops()) == [(0, 2), (0, 0), (1, 1), (2, 2)]


@pytest.mark.parametrize("make_ids", [torch.tensor, np.array])
def test_graph_is_independent_of_later_writes_to_ids(make_ids):
    ids = make_ids([0, 1])
    graph = Graph(ids, ids, 2)
    ids += 10**9
    assert list_edges(graph) == [(0, 0), (1, 1)]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), max_size=20), st.booleans(), st.booleans())
def test_with_self_loops_replaces_existing_loops(edges, is_lazy, is_cpu):
    graph = Graph([u for u, _ in edges], [v for _, v in edges], 6, num_dst=4)
    expected = [(u, v) for u, v in edges if u != v] + [(v, v) for v in range(4)]
    # With `is_cpu` false, the code for GPUs runs on CPU tensors.
    with patch(LAZY_THRESHOLD, 0 if is_lazy else 100), patch.object(torch.Tensor, "is_cpu", is_cpu):
        for result in (graph.with_self_loops(), graph.with_self_loops().with_self_loops()):
            assert (result.num_edges, list_edges(result)) == (len(expected), expected)


@pytest.mark.parametrize("threshold", [0, 100])
def test_with_self_loops_on_graph_pickled_without_loop_count_replaces_loops(threshold):
    graph = Graph([0, 1], [0, 0], 2)
    del graph._loop_count  # gatbench 0.1.0 did not store it
    with patch(LAZY_THRESHOLD, threshold):
        result = pickle.loads(pickle.dumps(graph)).with_self_loops()
    assert (result.num_edges, list_edges(result)) == (3, [(1, 0), (0, 0), (1, 1)])


@pytest.mark.parametrize("sizes, host_read_count", [(None, 0), ([2, 2], 1)])
def test_graph_constructor_reads_from_device_once(sizes, host_read_count):
    src, dst = torch.tensor([0, 1, 2]), torch.tensor([1, 1, 3])
    with SynchronizationCounter() as counter:
        Graph(src, dst, 4, sizes=sizes)
    assert counter.count == 1 + host_read_count  # `sizes` is read from host memory


@pytest.mark.parametrize("threshold", [0, 100])
@pytest.mark.parametrize("dst, expected_count", [([1, 2], 5), ([1, 1], 4)])
def test_with_self_loops_reads_nothing_from_device(dst, expected_count, threshold):
    graph = Graph([0, 1], dst, 3).to("meta")  # reading a meta tensor raises
    with patch(LAZY_THRESHOLD, threshold):
        result = graph.with_self_loops()
    assert result.num_edges == len(result.src) == expected_count


def test_batch_offsets_ids_and_concatenates_sizes():
    graph = Graph.batch([Graph([0], [1], 2), Graph([], [], 0), Graph([2], [0], 3)])
    assert (list_edges(graph), graph.sizes) == ([(0, 1), (4, 2)], (2, 0, 3))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: Graph([0, 3], [0, 1], 3), "src has node id 3, out of range for 3 nodes"),
        (lambda: Graph([0], [-1], 3), "dst has node id -1"),
        (lambda: Graph([0], [9], 4, sizes=[2, 2]), "dst has node id 9"),
        (lambda: Graph([0], [0], 0, sizes=[0, 0]), "src has node id 0"),
        (lambda: Graph([0.5], [1.0], 3), "src must be a vector of integers"),
        (lambda: Graph([0], [1j], 3), "dst must be dense and real"),
        (lambda: Graph(None, [0], 3), "src must be .* got None"),
        (lambda: Graph([0], ["a"], 3), "dst must be .* got a list"),
        (lambda: Graph([2**70], [0], 3), "src must be .* got a list"),
        (lambda: Graph([0, 1], [1], 3), "same length"),
        (lambda: Graph([0], [1], 2**31), "num_nodes must be an integer from 0 to 2,147,483,647"),
        (lambda: Graph([0], [1], None), "num_nodes must be an integer .* got None"),
        (lambda: Graph([0], [1], 2, torch.tensor(2.0)), "num_dst must be an integer"),
        (lambda: Graph([0], [2], 4, sizes=[2, 2]), "connect two graphs"),
        (lambda: Graph([], [], 4, sizes=[2.5, 2.5]), "sizes must be a vector of integers"),
        (lambda: Graph([], [], 4, sizes=4), "sizes must be a vector of integers"),
        (lambda: Graph([], [], 4, sizes=[5, -1]), "sizes must not be negative"),
        (lambda: Graph([], [], 4, sizes=[1, 2]), "sizes must add up to num_nodes=4"),
        (lambda: Graph([], [], 4, 3, sizes=[2, 2]), "Omit num_dst"),
        (lambda: Graph([], [], 2, 3).with_self_loops(), "Pass self_loops=False"),
        (lambda: Graph.from_edge_index(None, 5), "edge_index must be .* got None"),
        (lambda: Graph.from_edge_index([[0, 1], [1]]), "edge_index must be a rectangular"),
        (lambda: Graph.from_edge_index([[-3], [-2]]), "src has node id -3"),
        (lambda: Graph.from_edge_index([[0.0], [np.nan]]), "src must be a vector of integers"),
        (lambda: Graph.from_edge_index(torch.eye(2).to_sparse()), "edge_index must be dense"),
        (lambda: Graph.from_edge_index(torch.zeros(5, 2, dtype=torch.int64)), r"\[2, edges\]"),
        (lambda: Graph.from_dgl(None), "g must be a DGL graph, got NoneType"),
        (lambda: Graph.from_scipy(None), "matrix must be .* got NoneType"),
        (lambda: Graph.from_scipy(torch.eye(2)), "matrix must be .* got Tensor"),
        (lambda: Graph.from_dense(None), "adj must be .* got None"),
        (lambda: Graph.from_dense(scipy.sparse.eye(2)), "adj must be"),
        (lambda: Graph.batch([]), "graphs must be a non-empty list"),
        (lambda: Graph.batch([None]), r"graphs\[0\] must be a Graph"),
        (lambda: Graph.batch([Graph([], [], 1), Graph([], [], 1).to("meta")]), r"graphs\[1\] must be on cpu"),
    ],
)
def test_graph_invalid_argument_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
