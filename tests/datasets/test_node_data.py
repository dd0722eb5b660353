"""Features, labels and splits from separate files and arrays."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from gatbench import Graph, load_dataset
from gatbench.errors import InputError
from tests.datasets.support import DST, SRC, X, get_edges, get_split, write_file

pytestmark = pytest.mark.usefixtures("edge_files")


@pytest.mark.parametrize(
    ("graph", "features"),
    [
        ("zero.csv", X),
        ("one.csv", X),
        ("zero.csv", "0.5 1\n1.5 2\n2.5 3\n3.5 4\n"),
        ("zero.csv", "0,1\n0.5,1\n1.5,2\n2.5,3\n3.5,4\n"),
        ("zero.csv", ",0,1\n0,0.5,1\n1,1.5,2\n2,2.5,3\n3,3.5,4\n"),
        ("one.csv", "Sizes\nid;height;mass\n1;0,5;1\n2;1,5;2\n\n3;2,5;3\n4;3,5;4\n"),
        ("gaps.csv", "40,3.5,4\n10,0.5,1\n30,2.5,3\n20,1.5,2\n"),
        ("zero.csv", "index,id,a,b\n0,3,3.5,4\n1,0,0.5,1\n2,2,2.5,3\n3,1,1.5,2\n"),
        ("zero.csv", "Unnamed: 0,id,a,b\n0,3,3.5,4\n1,0,0.5,1\n2,2,2.5,3\n3,1,1.5,2\n"),
        ("zero.csv", '"id" "a" "b"\n"1" 3 3.5 4\n"2" 0 0.5 1\n"3" 2 2.5 3\n"4" 1 1.5 2\n'),
        ("zero.csv", "# a b id\n3.5 4 3\n0.5 1 0\n2.5 3 2\n1.5 2 1\n"),
        ("names.csv", "id,name,a,b\n0,d,3.5,4\n1,a,0.5,1\n2,c,2.5,3\n3,b,1.5,2\n"),
        ("zero.csv", "id,name,a,b\n3,d,3.5,4\n0,a,0.5,1\n2,c,2.5,3\n1,b,1.5,2\n"),
        ("names.csv", "who,height,mass\nd,3.5,4\na,0.5,1\nc,2.5,3\nb,1.5,2\n"),
        ("names.csv", "height,mass,ID,label\n3.5,4,d,0\n0.5,1,a,1\n2.5,3,c,0\n1.5,2,b,1\n"),
    ],
)
def test_features_align_with_nodes(graph, features):
    data = load_dataset(graph, features=write_file("x", features))
    assert (get_edges(data), data.features.tolist(), data.random_features) == ((SRC, DST), X, False)


def test_sparse_features_replace_features_of_dataset():
    sparse.save_npz("x.npz", sparse.csr_matrix(X))
    data = load_dataset("zero.csv", labels=[0, 1, 0, 1])
    assert load_dataset(data) is data
    changed = load_dataset(data, features="x.npz")
    assert (changed.features.tolist(), changed.labels.tolist(), get_split(changed)) == (
        X,
        [0, 1, 0, 1],
        get_split(data),
    )
    assert changed.fingerprint != data.fingerprint


def test_extra_feature_rows_add_isolated_nodes():
    data = load_dataset("gaps.csv", features=write_file("x", "id,size\n10,1\n15,2\n20,3\n30,4\n40,5\n"))
    assert (get_edges(data), data.features[:, 0].tolist()) == (([0, 2, 4], [2, 3, 2]), [1, 2, 3, 4, 5])
    with pytest.raises(InputError, match="--first-id 0 or 1"):
        load_dataset("one.csv", features=np.ones((5, 2)))
    assert get_edges(load_dataset("one.csv", features=np.ones((5, 2)), first_id=0)) == ([1, 2, 4], [2, 3, 2])
    assert get_edges(load_dataset("one.csv", features=np.ones((5, 2)), first_id=1)) == (SRC, DST)


@pytest.mark.parametrize(
    ("graph", "labels"),
    [
        ("zero.csv", [7, 3, 3, 7]),
        ("zero.csv", [1, -1, -1, 1]),
        ("zero.csv", [[0, 1], [1, 0], [1, 0], [0, 1]]),
        ("zero.csv", "topic\n2\n1\n1\n2\n"),
        ("zero.csv", "topic\nTheory\nNeural Networks\nneural networks\ntheory\n"),
        ("gaps.csv", "20 0\n10 1\n40 1\n30 0\n"),
        ("names.csv", "who,kind\nb,café\na,Tea\nd,tea \nc,cafe\u0301\n"),
    ],
)
def test_labels_align_with_nodes(graph, labels):
    data = load_dataset(graph, labels=write_file("y", labels))
    assert (data.labels.tolist(), data.classes, data.random_labels) == ([1, 0, 0, 1], 2, False)


def test_binary_label_columns_load_as_multi_label():
    data = load_dataset("zero.csv", labels=write_file("y", "1,1\n0,1\n0,0\n1,0\n"))
    assert (data.labels.tolist(), data.labels.dtype) == ([[1, 1], [0, 1], [0, 0], [1, 0]], torch.float32)


@pytest.mark.parametrize("labels", ["10,1\n30,0\n", "10,1\n20,\n30,0\n40,NA\n", "10,1\n20,-1\n30,0\n"])
def test_random_split_excludes_unlabelled_nodes(labels):
    data = load_dataset("gaps.csv", labels=write_file("y", labels))
    assert sorted(torch.cat(list(vars(data.split).values())).tolist()) == [0, 2]


def test_split_in_any_format_has_same_subsets():
    np.savez("ids.npz", train=[1, 4], valid=[2], test=[3])
    np.savez("masks.npz", train_mask=[1, 0, 0, 1], val_mask=[False, True, False, False], test_mask=[0, 0, 1, 0])
    with_ids, without_ids = (
        write_file("a", "4,Train\n3,TEST\n2,val\n1,train\n"),
        write_file("b", "train\nvalid\ntest\ntrain\n"),
    )
    for split in ("ids.npz", "masks.npz", with_ids, without_ids, {"train": [1, 4], "validation": [2], "test": [3]}):
        assert get_split(load_dataset("one.csv", split=split)) == [[0, 3], [1], [2]]


def test_single_table_provides_features_labels_and_split():
    table = write_file("t", "id,size,label,split\na,1,x,train\nb,2,y,train\nc,3,x,valid\nd,4,y,test\n")
    data = load_dataset("names.csv", features=table, labels=table, split=table)
    assert (data.features.tolist(), data.labels.tolist()) == ([[1], [2], [3], [4]], [0, 1, 0, 1])
    assert get_split(data) == [[0, 1], [2], [3]]


@pytest.mark.parametrize(
    ("graph", "kind", "content", "message"),
    [
        ("zero.csv", "features", np.ones((3, 2)), r"line 3: node id 3 is out of range for x.npy, of shape \[3, 2\]"),
        ("zero.csv", "features", np.ones((9, 4)), r"shape \[9, 4\] has 9 rows"),
        ("zero.csv", "features", np.ones((4, 2, 2)), r"shape \[4, 2, 2\]"),
        (Graph(SRC, DST, 4), "features", np.ones((2, 4)), r"shape \[2, 4\] does not fit a graph of 4 nodes"),
        ("zero.csv", "features", [[1], [2], [np.nan], [1e300]], "Row 2 .*missing"),
        ("names.csv", "features", X, "could be in any order"),
        ("names.csv", "features", "a,1\nb,2\nc,3\n", "line 3: node id 'd' has no row in x"),
        ("names.csv", "features", "a,1\nb,2\nc,3\nd,4\na,5\n", "line 5: node id a already has a row"),
        ("names.csv", "features", "a,1\nb,two\nc,3\nd,4\n", "line 2: 'two' is not a number"),
        ("names.csv", "features", "a,1,1\nb,1,2\nc,3\nd,4,4\n", "line 3: a feature is missing"),
        ("names.csv", "features", "a,1\nb,2\nc,3\nd,4\nTotal,10\n", "line 5: 'Total' could be a summary row"),
        ("names.csv", "features", "who,2020\na,1\nb,2\nc,3\nd,4\n", "line 1: .*header or an isolated node"),
        ("names.csv", "labels", "a,label\nb,x\nc,y\nd,x\n", "line 1: .*header or a node's row"),
        ("zero.csv", "labels", [0.5, 1, 2, 3], "fractions"),
        ("zero.csv", "labels", "0,5\n7,6\n", "line 2: node id 7 is out of range"),
        ("names.csv", "labels", "a,1\nB,0\n", "line 2: node id B is not a node"),
        ("names.csv", "split", "a,train\nb,tset\n", "line 2: 'tset' is not train"),
        ("names.csv", "split", "a,test\n", "no training nodes"),
    ],
)
def test_invalid_node_file_raises_with_cause(graph, kind, content, message):
    with pytest.raises(InputError, match=message):
        load_dataset(graph, **{kind: write_file("x", content)})


def test_overlapping_or_unlabelled_split_raises():
    with pytest.raises(InputError, match="twice"):
        load_dataset("zero.csv", split={"train": [0, 1], "test": [1]})
    with pytest.raises(InputError, match="with no label"):
        load_dataset("zero.csv", labels=[0, -1, 1, 1], split={"train": [0, 1]})


def test_reloaded_dataset_keeps_unlabelled_nodes_out_of_split():
    data = load_dataset("zero.csv", labels=[0, -1, 1, 1])
    assert load_dataset(data, direction="reversed").labels.tolist() == [0, 0, 1, 1]
    with pytest.raises(InputError, match="with no label"):
        load_dataset(data, split={"train": [0, 1]})


def test_feature_columns_are_kept_regardless_of_name():
    names = ["index", "name", "node", "paper", "part", "set", "user", "class", "!"]
    rows = [f"{node}{f',{node % 2}' * len(names)},1" for node in range(4)]
    data = load_dataset("zero.csv", features=write_file("x", "\n".join([f"id,{','.join(names)},label", *rows])))
    assert data.features.tolist() == [[node % 2] * len(names) for node in range(4)]


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        ("0,3,7\n1,2,6\n2,1,5\n3,0,4\n", "column 1 or 2", {"id_column": 2}, [[3, 4], [2, 5], [1, 6], [0, 7]]),
        (",account,a\n0,3,7\n1,2,6\n2,1,5\n3,0,4\n", "column 1 or 2", {"id_column": "account"}, [[4], [5], [6], [7]]),
        ("id,node,a\n0,3,7\n1,2,6\n2,1,5\n3,0,4\n", "column 1 or 2", {"id_column": "node"}, [[4], [5], [6], [7]]),
        ("a,rank\n7,3\n7,2\n7,1\n7,0\n", "column 2", {"id_column": "none"}, [[7, 3], [7, 2], [7, 1], [7, 0]]),
        ("name,a\n0,7\n0,7\n1,7\n1,7\n", "--id-column none", {"id_column": "none"}, [[0, 7], [0, 7], [1, 7], [1, 7]]),
        ("id,class\n0,7\n1,7\n2,8\n3,8\n", "feature or the labels", {"label_column": "none"}, [[7], [7], [8], [8]]),
        ("id,a,class\n0,5,7\n1,5,7\n2,6,8\n3,6,8\n", "--label-column", {"label_column": "class"}, [[5], [5], [6], [6]]),
    ],
)
def test_ambiguous_feature_table_raises_until_option_is_set(content, message, options, expected):
    with pytest.raises(InputError, match=message):
        load_dataset("zero.csv", features=write_file("x", content))
    assert load_dataset("zero.csv", features="x", **options).features.tolist() == expected


@pytest.mark.parametrize(("header", "label_column"), [("", 3), ("id\tword\ttopic\n", "topic")])
def test_shared_table_without_label_name_needs_label_column(header, label_column):
    table = write_file("t", header + "40\t1\t1\n10\t0\t1\n30\t1\t0\n20\t0\t0\n")
    with pytest.raises(InputError, match="--label-column"):
        load_dataset("gaps.csv", features=table, labels=table)
    data = load_dataset("gaps.csv", features=table, labels=table, label_column=label_column)
    assert (data.features.tolist(), data.labels.tolist()) == ([[0], [0], [1], [1]], [1, 0, 0, 1])


@pytest.mark.parametrize("option", ["id_column", "label_column"])
def test_unknown_column_option_raises(option):
    with pytest.raises(InputError, match=r"must be a column of y.*got 'typo'"):
        load_dataset("gaps.csv", labels=write_file("y", "account,topic\n10,1\n20,0\n"), **{option: "typo"})


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ("id,label\n0,-1\n1,1\n2,1\n", {}),
        *((f"id,label\n0,cat\n1,dog\n2,dog\n3,{value}\n", {}) for value in ("NA", "-1", "", "nan", "#N/A", "?")),
        ("id,label\n0,cat\n1,dog\n2,dog\n3,Unknown\n", {"missing_labels": "unknown"}),
        ("id,label\n0,mild\n1,none\n2,none\n3,NA\n", {"missing_labels": "NA"}),
        ("id,label\n0,1\n1,2\n2,2\n3,x\n", {"missing_labels": "x"}),
        ([-2, 5, 5, 99], {"missing_labels": [99]}),
        ([-1, 1, 1, np.nan], {}),
        (["cat", "dog", "dog", None], {}),
        ([[1, 0], [0, 1], [0, 1], [0, 0]], {}),
    ],
)
def test_missing_label_affects_only_its_node(labels, options):
    data = load_dataset("zero.csv", labels=write_file("y", labels) if isinstance(labels, str) else labels, **options)
    assert (data.labels.tolist(), data.classes) == ([0, 1, 1, 0], 2)
    assert sorted(node for nodes in get_split(data) for node in nodes) == [0, 1, 2]


def test_label_that_could_be_missing_raises():
    with pytest.raises(InputError, match=r"'none'.*--missing-labels none"):
        load_dataset("zero.csv", labels=["mild", "None", "severe", "mild"])


def test_data_frame_with_ids_raises():
    for frame in (pd.DataFrame(X, index=[3, 1, 0, 2]), pd.DataFrame({"id": [3, 1, 0, 2], "a": 1})):
        with pytest.raises(InputError, match="read in node order"):
            load_dataset("zero.csv", features=frame)


def test_large_feature_file_is_mapped_and_checked_in_full():
    stored = np.lib.format.open_memmap("x.npy", "w+", np.float32, (2**12, 2**11))  # 32 MiB
    graph = Graph(SRC, DST, len(stored))
    tracemalloc.start()
    original = load_dataset(graph, features="x.npy")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < stored.nbytes / 8
    assert original.fingerprint == load_dataset(graph, features=np.array(stored)).fingerprint
    assert original.sampled_fingerprint == "26d66684201a3c30"  # the value that existing checkpoints store
    stored[1234, -1] = 7
    assert load_dataset(graph, features="x.npy").fingerprint != original.fingerprint
    stored[1234, -1] = np.nan
    with pytest.raises(InputError, match="Row 1,234"):
        load_dataset(graph, features="x.npy")


def test_fingerprint_matches_value_in_existing_checkpoints():
    assert load_dataset("one.csv", features=X, labels=[0, -1, 1, 1]).fingerprint == "6f803d563cbbad14"


@pytest.mark.parametrize("option", ["id_column", "label_column"])
def test_column_option_that_matches_no_table_raises(option):
    with pytest.raises(InputError, match=r"must be a column of .*got 'typo'"):
        load_dataset("zero.csv", features=write_file("x", "id,a\n0,5\n1,5\n2,5\n3,5\n"), **{option: "typo"})
