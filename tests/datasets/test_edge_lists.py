"""Edge lists in common, unusual, ambiguous and invalid formats."""

import gzip
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatbench.datasets import load_dataset, size_checks
from gatbench.errors import InputError, InsufficientMemoryError

NUMBERS = [(5, 1), (1, 20), (20, 5), (7, 7), (5, 1)]
NAMES = [("Zoë", "C#"), ("C#", "NA"), ("NA", "Zoë"), ("O'Neil", "O'Neil"), ("Zoë", "C#")]


@pytest.fixture(scope="module")
def read_edges(tmp_path_factory):
    directory = tmp_path_factory.mktemp("edges")

    def write_and_read(content, name="edges.csv", **options):
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
        data = load_dataset(directory / name, **options)
        ids = data.node_ids.tolist()
        return [(ids[u], ids[v]) for u, v in zip(data.graph.src, data.graph.dst, strict=True)]

    return write_and_read


@pytest.mark.parametrize("separator", [",", ", ", ";", "\t", "|", " ", "   "])
@pytest.mark.parametrize("edges", [NUMBERS, NAMES])
@given(
    preamble=st.sampled_from(["", "My graph of friends\n", "# Nodes: 4\n% Edges: 5\n", "Friends\n\n"]),
    header=st.sampled_from([(), ("source", "target"), ("FROM", "To"), ("FromNodeId", "ToNodeId")]),
    quote=st.sampled_from(["", '"']),
    extra=st.sampled_from([(), ("0.5",), ("",)]),
    filler=st.sampled_from(["", "\n", "  \n", "# a comment\n"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_edge_list_in_any_dialect_has_same_edges(
    read_edges, edges, separator, preamble, header, quote, extra, filler, newline, encoding
):
    rows = [(*header, *("weight" if cell else "" for cell in extra))] * bool(header) + [(*e, *extra) for e in edges]
    lines = [separator.join(f"{quote}{cell}{quote}" if cell != "" else "" for cell in row) + "\n" for row in rows]
    assert read_edges((preamble + filler.join(lines) + filler).replace("\n", newline).encode(encoding)) == edges


@pytest.mark.parametrize(
    ("content", "edges"),
    [
        ("1,2", [(1, 2)]),
        ("a,b", [("a", "b")]),
        ("paper,reference\n1,2\n", [(1, 2)]),
        ("My graph\npaper reference\n1 2\n2 3\n", [(1, 2), (2, 3)]),
        ("Links, March\nsource,target\na,b\n", [("a", "b")]),
        ("Links,\n,\nsource,target\n1,2\n,\n3,4\n", [(1, 2), (3, 4)]),
        ("sep=;\n1;2;0,5\n2;3;1,5\n", [(1, 2), (2, 3)]),
        ("1 2 0,5\n2 3 1,5\n", [(1, 2), (2, 3)]),
        ("1\t2\n3 4\n  5 \t 6 \n", [(1, 2), (3, 4), (5, 6)]),
        ("weight,target,source\n9,1,2\n", [(2, 1)]),
        (",0,1\n0,5,6\n1,6,7\n", [(5, 6), (6, 7)]),
        (",paper,reference\n0,5,6\n1,6,7\n", [(5, 6), (6, 7)]),
        ("1.000000000000000000e+00 2.000000000000000000e+01\n", [(1, 20)]),
        ("1 2 {}\n2 3 {'weight': 2, 'colour': 'red'}\n", [(1, 2), (2, 3)]),
        ("-1,2\n2,-3\n", [(-1, 2), (2, -3)]),
        ("007,7\n7,8\n", [("007", "7"), ("7", "8")]),
        (f"{2**60},{2**60 + 1}\n", [(2**60, 2**60 + 1)]),
        (f"{2**70},{2**70 + 1}\n1,2\n", [(str(2**70), str(2**70 + 1)), ("1", "2")]),
        (f"{2**60},{2**60 + 1}\n,\n1,2\n", [(str(2**60), str(2**60 + 1)), ("1", "2")]),
        ('"Doe, J","Roe; K"\n"Roe; K",New York\n', [("Doe, J", "Roe; K"), ("Roe; K", "New York")]),
        ("Zoe\u0308 ,a\na,Zoë\n", [("Zoë", "a"), ("a", "Zoë")]),
        ("Zoë,Zoé\nZoé,a\n".encode("cp1252"), [(r"Zo\xeb", r"Zo\xe9"), (r"Zo\xe9", "a")]),
        ('"#a",#b\n"#b",c\n', [("#a", "#b"), ("#b", "c")]),
        ("#source,target\na,b\nb,c\n", [("a", "b"), ("b", "c")]),
        ("node1,node2\nann,bob\n", [("ann", "bob")]),
        ("node1,node2\nnode3,node4\n", [("node1", "node2"), ("node3", "node4")]),
        ("0,1\n0,2\n1,2\n", [(0, 1), (0, 2), (1, 2)]),
        ("0,1\n1,2\n2,3\n", [(0, 1), (1, 2), (2, 3)]),
        ("0 1\n1 2\n2 0\n", [(0, 1), (1, 2), (2, 0)]),
        ("# Nodes: 3\n0 1\n2 0\n1 2\n", [(0, 1), (2, 0), (1, 2)]),
        ('"from" "to"\n"1" 5 6\n"2" 6 7\n', [(5, 6), (6, 7)]),
        (" paper reference\n0 5 6\n1 6 7\n", [(5, 6), (6, 7)]),
        ("time,node1,node2\n1600000000,5,6\n", [(5, 6)]),
        ("weight,u,v\n1,5,6\n", [(5, 6)]),
        ("timestamp,paper,reference\n1,5,6\n", [(5, 6)]),
        ("start,end,source,target\n1,2,5,6\n", [(5, 6)]),
        ("# time src dst\n1600000000 5 6\n", [(5, 6)]),
        ("5 6 1 900\n6 7 1 901\n7 5 2 902\n5 7 1 903\n6 5 1 904\n", [(5, 6), (6, 7), (7, 5), (5, 7), (6, 5)]),
        ("% bip unweighted\n% 3 2 2\n1 1\n1 2\n2 2\n", [(1, 3), (1, 4), (2, 4)]),
        ("who,whom,count\nann,bob,3\ncy,di,4\n", [("ann", "bob"), ("cy", "di")]),
    ],
)
def test_edge_list_with_one_reading_needs_no_option(read_edges, content, edges):
    assert read_edges(content) == edges


@pytest.mark.parametrize(
    ("content", "message", "options", "edges"),
    [
        ("who,whom\nann,bob\n", "line 1: .*header or an edge", {"header": True}, [("ann", "bob")]),
        ("ann,bob\ncy,di\n", "line 1: .*header or an edge", {"header": False}, [("ann", "bob"), ("cy", "di")]),
        ("from,to\nto,be\n", "line 1: .*header or an edge", {"header": False}, [("from", "to"), ("to", "be")]),
        ("0,1\n10,20\n20,30\n", "line 1: .*column numbers", {"header": True}, [(10, 20), (20, 30)]),
        ("3 2\n0 1\n1 2\n", "numbers of nodes and edges", {"header": True}, [(0, 1), (1, 2)]),
        ("1,2\n2,x\n2,1\n", "line 2: 'x'.*--text-ids", {"text_ids": True}, [("1", "2"), ("2", "x"), ("2", "1")]),
        ("a likes b\nb likes a\n", "columns 1 and 3", {"columns": "1,3"}, [("a", "b"), ("b", "a")]),
        (
            "id,p,q\n0,5,6\n1,6,7\n2,7,5\n3,5,7\n",
            "columns 2 and 3",
            {"columns": "Q,p"},
            [(6, 5), (7, 6), (5, 7), (7, 5)],
        ),
        ("0,1\n1,2\n2,3\n3,1\n", "line 1: .*column numbers", {"header": True}, [(1, 2), (2, 3), (3, 1)]),
        ("0,1\n0,1\n1,2\n", "line 1: .*column numbers", {"header": True}, [(0, 1), (1, 2)]),
        ("0,1\n2,0\n1,2\n", "line 1: .*column numbers", {"header": False}, [(0, 1), (2, 0), (1, 2)]),
        ("0,1,2\n0,2,0.5\n1,2,0.5\n2,0,0.5\n", "column numbers", {"header": True}, [(0, 2), (1, 2), (2, 0)]),
        ("3 2\n1 2\n2 3\n", "numbers of nodes and edges", {"header": True}, [(1, 2), (2, 3)]),
        ("3 2\n1 2 0.5\n2 3 0.5\n", "numbers of nodes and edges", {"header": True}, [(1, 2), (2, 3)]),
        ("3\n1 2\n2 3\n", "line 1: .*--header", {"header": True}, [(1, 2), (2, 3)]),
        (
            "p sp 2 2\na 1 2 7\na 2 1 7\na 2 2 7\n",
            "--columns",
            {"columns": "2,3", "header": True},
            [(1, 2), (2, 1), (2, 2)],
        ),
        ("from,to,from_name,to_name\n1,2,a,b\n", "exactly one source", {"columns": "from,to"}, [(1, 2)]),
        ("userId,movieId\n1,1\n2,1\n", "two node sets", {"bipartite": True}, [(1, 3), (2, 3)]),
        ("userId,movieId\n1,1\n2,1\n", "two node sets", {"bipartite": False}, [(1, 1), (2, 1)]),
        ("user,item,rating\na,a,5\n", "two node sets", {"bipartite": True}, [("a", "target:a")]),
        ("a, b|c, d\n", "commas or by bars", {"separator": "bar"}, [("a, b", "c, d")]),
    ],
)
def test_ambiguous_edge_list_raises_until_option_is_set(read_edges, content, message, options, edges):
    with pytest.raises(InputError, match=message):
        read_edges(content)
    assert read_edges(content, **options) == edges


@pytest.mark.parametrize("preceding_count", [3, 400])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("3", "a node id is missing"),
        (",3", "a node id is missing"),
        ("3,x", "'x' is not a number"),
        ("3,4.5", "4.5 is not an integer"),
        ("3,4,5", "3 cells, where other rows have 2"),
        ("#N/A,4", "n/a|N/A"),
        ('"3,4\n5,6\n7,"8', "a quotation mark"),
    ],
)
def test_invalid_row_raises_with_line_number(read_edges, preceding_count, row, message):
    with pytest.raises(InputError, match=f"line {preceding_count + 6}: .*({message})"):
        read_edges("Title\nsource,target\n" + "1,2\n" * preceding_count + "\n# comment\n,\n" + row + "\n2,1\n" * 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("source,target\n", "a header and no rows"),
        ("1\n2\n", "an edge needs two ids"),
        ("1,x\n1,2\n2,3\n", "line 1: 'x'"),
        ("a\na,b\nb,c\n", "line 1: .*title or an invalid row"),
        ("a,b\nb,c\nc\n", "line 3: a node id is missing"),
        ("a,b\nb,c\n#d,a\n", "line 3: .*comment or a row"),
        ("#d,a\na,b\nb,c\n", "line 1: .*comment or a row"),
        ("who,whom,year\na,b,unsure\nc,d,1\nd,e,2\ne,c,3\n", "line 2: .*invalid row below the header on line 1"),
        ("0,1,0\n1,0,1\n0,1,0\n", "could be a matrix"),
        ("0 1 2 3 4 5\n1 2 3 4 5 0\n", "one edge per column"),
        (b"\x89PNG\0\0", "is not text"),
    ],
)
def test_invalid_edge_list_raises_with_cause(read_edges, content, message):
    with pytest.raises(InputError, match=message):
        read_edges(content)


def test_gzip_file_loads_unless_truncated(read_edges):
    compressed = gzip.compress("".join(f"{node}\t{node + 1}\n" for node in range(5000)).encode())
    assert read_edges(compressed, "edges.txt.GZ") == [(node, node + 1) for node in range(5000)]
    with pytest.raises(InputError, match="corrupt, truncated"):
        read_edges(compressed[:-50], "edges.txt.gz")


def test_describe_reports_sizes_and_format(tmp_path):
    (tmp_path / "cora.csv").write_text("Links\nsrc,dst\n" + "".join(f"{u},{v}\n" for u, v in [*NUMBERS, (9, 1)]))
    assert load_dataset(tmp_path / "cora.csv").describe().split("\n  ")[:5] == [
        "cora-local: 5 nodes, 6 edges (directed), 1 loops, 1 duplicates",
        "in-degree: median 1, mean 1.2, largest 3; 1 nodes with none",
        "128 features (random), 40 classes (random); 3 train, 1 validation, 1 test",
        "read columns 1 and 2 of 2, comma-separated, header on line 2; the first edge is 5 -> 1",
        "skipped line 1 as a title",
    ]


def test_describe_counts_ids_that_differ_only_in_case(tmp_path):
    (tmp_path / "edges.csv").write_text("source,target\nann,bob\nBob,cy\n")
    assert "1 ids differ from another only in case" in load_dataset(tmp_path / "edges.csv").describe()


def test_large_id_does_not_increase_memory(tmp_path):
    edges, peaks, fingerprints = np.random.default_rng(0).integers(10, size=(100_000, 2)), [], []
    for max_id in (10, 10**12):
        edges[-1, 0] = max_id
        pd.DataFrame(edges).to_csv(tmp_path / "edges.csv", header=False, index=False)
        tracemalloc.start()
        fingerprints.append(load_dataset(tmp_path / "edges.csv").fingerprint)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert fingerprints[0] == fingerprints[1] and peaks[1] < 1.1 * peaks[0]


def test_oversized_file_raises_before_parsing(read_edges, monkeypatch):
    monkeypatch.setattr(size_checks, "get_free_bytes", lambda device: 1000)
    monkeypatch.delattr(pd, "read_csv")
    with pytest.raises(InsufficientMemoryError, match=r"edges\.csv needs about"):
        read_edges("1,2\n" * 1000)
