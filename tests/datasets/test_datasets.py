"""Published data sets and formats, downloads from a local server, and the command-line options."""

import gzip
import hashlib
import json
import pickle
import shutil
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import click
import numpy as np
import pytest
import torch
from click.testing import CliRunner

from gatbench.cli.data_options import add_data_options
from gatbench.datasets import Unavailable, download, load_dataset
from gatbench.datasets.readers import ogb, ppi
from gatbench.errors import InputError
from tests.datasets.support import get_edge_pairs


def get_split_sizes(data):
    return [len(nodes) for nodes in vars(data.split).values()]


@pytest.mark.parametrize(
    ("name", "shape", "edges", "classes", "train"),
    [
        ("cora", (2708, 1433), 10_556, 7, 140),
        ("citeseer", (3327, 3703), 9_104, 6, 120),
        ("pubmed", (19_717, 500), 88_648, 3, 60),
    ],
)
def test_planetoid_matches_pyg(real_data, monkeypatch, name, shape, edges, classes, train):
    from torch_geometric.io import read_planetoid_data

    monkeypatch.setitem(sys.modules, "pooch", None)
    data, expected = load_dataset(name), read_planetoid_data(str(real_data / "planetoid"), name)
    assert (data.name, data.recipe, data.features.shape, data.classes) == (name, name, shape, classes)
    assert (data.graph.num_edges, get_split_sizes(data)) == (edges, [train, 500, 1000])
    assert set(get_edge_pairs(data)) == set(map(tuple, expected.edge_index.T.tolist()))
    assert torch.allclose(data.features, torch.nn.functional.normalize(expected.x, p=1), atol=1e-6)
    assert torch.equal(data.labels, expected.y)
    for nodes, mask in zip(vars(data.split).values(), ("train_mask", "val_mask", "test_mask"), strict=True):
        assert torch.equal(nodes, expected[mask].nonzero()[:, 0])
    assert load_dataset(real_data / f"planetoid/ind.{name}.graph").fingerprint == data.fingerprint


def test_partial_copies_keep_names_and_use_published_recipes(real_data):
    proteins, papers = load_dataset(real_data / "ppi-rebuilt.zip"), load_dataset(real_data / "arxiv-topology")
    assert (proteins.name, proteins.recipe, len(proteins.graph.sizes)) == ("ppi-rebuilt", "ppi", 24)
    assert (get_split_sizes(proteins), proteins.labels.shape[1]) == ([44_906, 6_514, 5_524], 121)
    assert proteins.find_graph_indices(proteins.split.test) == [22, 23]
    assert (papers.name, papers.recipe, papers.random_features) == ("arxiv-topology", "arxiv", True)
    assert (papers.graph.num_edges, int(papers.graph.dst.bincount().max())) == (2_315_598, 13_161)
    assert (get_split_sizes(papers), papers.classes) == ([90_941, 29_799, 48_603], 40)


def test_planetoid_file_with_wrong_checksum_is_not_unpickled(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    for subset in ("y", "graph"):
        (tmp_path / f"ind.cora.{subset}").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(InputError, match="not the published Planetoid file"):
        load_dataset(tmp_path)
    assert not (tmp_path / "opened").exists()


@pytest.fixture
def ppi_zip(tmp_path):
    """An archive with two interleaved graphs per subset: edges 0 → 2 and 3 → 1, and 0 → 1 between the graphs."""
    path = tmp_path / "proteins.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for index, subset in enumerate(("train", "valid", "test")):
            links = [{"target": target, "source": source} for source, target in [(0, 2), (3, 1), (0, 1)]]
            archive.writestr(f"{subset}_graph.json", json.dumps({"links": links, "directed": True}, indent=index))
            arrays = {
                "feats": np.arange(4.0)[:, None] + 10 * index,
                "labels": np.ones((4, 3), int),
                "graph_id": np.array([1, 2, 1, 2]) + 2 * index,
            }
            for kind, array in arrays.items():
                with archive.open(f"{subset}_{kind}.npy", "w") as file:
                    np.save(file, array)
    return path


def test_ppi_layout_loads_from_archive_and_directory(ppi_zip, tmp_path):
    data = load_dataset(ppi_zip)
    assert data.graph.sizes == (2,) * 6
    assert data.features[:, 0].tolist() == [0, 2, 1, 3, 10, 12, 11, 13, 20, 22, 21, 23]
    assert get_edge_pairs(data) == [(0, 1), (3, 2), (4, 5), (7, 6), (8, 9), (11, 10)]
    assert "dropped 3 edges" in data.describe()
    shutil.unpack_archive(ppi_zip, tmp_path / "ppi")
    unpacked = load_dataset(tmp_path / "ppi")
    assert (unpacked.name, unpacked.fingerprint) == ("ppi-local", data.fingerprint)


@pytest.fixture
def ogb_directory(tmp_path):
    files = {
        "raw/edge": "0,1\n2,1\n1,0\n",
        "raw/num-node-list": "4\n",
        "raw/num-edge-list": "3\n",
        "raw/node-feat": "0.5,1\n1.5,2\n2.5,3\n3.5,4\n",
        "raw/node-label": "1\n0\n2\n1\n",
        "split/time/train": "3\n0\n",
        "split/time/valid": "1\n",
        "split/time/test": "2\n",
    }
    for name, text in files.items():
        path = tmp_path / f"arxiv/{name}.csv.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()))
    return tmp_path / "arxiv"


@pytest.mark.parametrize("with_ogb", [True, False])
def test_ogb_csv_layout_loads_with_and_without_ogb(ogb_directory, monkeypatch, capsys, with_ogb):
    if not with_ogb:
        monkeypatch.setitem(sys.modules, "ogb.io.read_graph_raw", None)
    data = load_dataset(ogb_directory)
    assert get_edge_pairs(data) == [(0, 1), (1, 0), (1, 2), (2, 1)]
    assert (data.features[:, 0].tolist(), data.labels.tolist()) == ([0.5, 1.5, 2.5, 3.5], [1, 0, 2, 1])
    assert [nodes.tolist() for nodes in vars(data.split).values()] == [[3, 0], [1], [2]]
    assert get_edge_pairs(load_dataset(ogb_directory, direction="as-given")) == [(0, 1), (2, 1), (1, 0)]
    assert tuple(capsys.readouterr()) == ("", "")


def test_ogb_binary_layout_excludes_unlabelled_nodes(tmp_path):
    (tmp_path / "raw").mkdir()
    graph = {"edge_index": [[0, 1], [1, 2]], "num_nodes_list": [3], "num_edges_list": [2], "node_feat": np.eye(3)}
    np.savez(tmp_path / "raw/data.npz", **graph)
    np.savez(tmp_path / "raw/node-label.npz", node_label=[[1], [np.nan], [0]])
    data = load_dataset(tmp_path)
    assert (data.graph.num_edges, data.classes, data.split.train.tolist()) == (4, 2, [0, 2])


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("edge", "0,1\n2,9\n1,0\n", "node id 9, out of range for 4 nodes"),
        ("edge", "0,1\n", "has 1 edges, but num-edge-list.csv.gz declares 3"),
        ("node-feat", "1,2\n", r"shape \[1, 2\], but it has 4 nodes"),
        ("num-node-list", "3000000000\n", "the limit is 2,147,483,647"),
    ],
)
def test_invalid_ogb_directory_raises_with_cause(ogb_directory, file, text, message):
    (ogb_directory / f"raw/{file}.csv.gz").write_bytes(gzip.compress(text.encode()))
    with pytest.raises(InputError, match=message):
        load_dataset(ogb_directory)


def test_ogb_accuracy_is_fraction_of_correct_predictions():
    assert ogb.compute_accuracy(torch.tensor([0, 1, 2, 2]), np.array([0, 1, 2, 3])) == 0.75
    with pytest.raises(InputError, match="one class per node"):
        ogb.compute_accuracy(torch.zeros(4, 3), torch.zeros(4))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A local HTTP server that responds with `server.body`, and with `server.length` as the Content-Length."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.requests += 1
            self.send_response(host.status)
            self.send_header("Content-Length", str(host.length))
            self.end_headers()
            self.wfile.write(host.body)

        def log_message(self, *args):
            pass

    def publish_file(name, body):
        host.body, host.length = body, len(body)
        monkeypatch.setitem(download.CHECKSUMS, name, hashlib.sha256(body).hexdigest())

    host = HTTPServer(("127.0.0.1", 0), Handler)
    host.requests, host.status, host.publish_file = 0, 200, publish_file
    monkeypatch.setattr(ppi, "URL", f"http://127.0.0.1:{host.server_port}/ppi.zip")
    monkeypatch.setattr(ogb, "URL", f"http://127.0.0.1:{host.server_port}/arxiv.zip")
    for name, value in {"GATBENCH_DATA": tmp_path / "data", "GATBENCH_OFFLINE": 0, "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))
    threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
    yield host
    host.shutdown()
    host.server_close()


def test_archive_is_downloaded_once(server, ppi_zip, tmp_path, capsys):
    server.publish_file("ppi.zip", ppi_zip.read_bytes())
    first, second = load_dataset("ppi"), load_dataset("PPI")
    assert (first.name, second.fingerprint, server.requests) == ("ppi", load_dataset(ppi_zip).fingerprint, 1)
    assert load_dataset(tmp_path / "data/ppi.zip").name == "ppi"
    assert capsys.readouterr().out == ""


def test_arxiv_download_matches_local_directory(server, ogb_directory, tmp_path):
    shutil.make_archive(str(tmp_path / "served"), "zip", tmp_path, "arxiv")
    server.publish_file("arxiv.zip", (tmp_path / "served.zip").read_bytes())
    data = load_dataset("ogbn-arxiv")
    assert (data.name, data.fingerprint) == ("ogbn-arxiv", load_dataset(ogb_directory).fingerprint)
    assert load_dataset(tmp_path / "served.zip").fingerprint == data.fingerprint


@pytest.mark.parametrize(
    ("failure", "message"),
    [("interrupted", "truncated"), ("short", "truncated"), ("missing", "404"), ("closed", "cannot be reached")],
)
def test_failed_download_leaves_no_file(server, ppi_zip, tmp_path, failure, message):
    server.publish_file("ppi.zip", ppi_zip.read_bytes())
    server.body = server.body[:100]
    server.length = server.length if failure == "interrupted" else 100
    server.status = 404 if failure == "missing" else 200
    if failure == "closed":
        server.shutdown()
        server.server_close()
    with pytest.raises(Unavailable, match=f"{message}.*GATBENCH_DATA.*ppi-like"):
        load_dataset("ppi")
    assert not list((tmp_path / "data").iterdir())


def test_offline_mode_sends_no_request_and_writes_nothing(server, tmp_path, monkeypatch):
    monkeypatch.setenv("GATBENCH_OFFLINE", "1")
    with pytest.raises(Unavailable, match=r"GATBENCH_OFFLINE.*arxiv-like"):
        load_dataset("ogbn-arxiv")
    assert (server.requests, (tmp_path / "data").exists()) == (0, False)


def test_truncated_cached_file_raises_and_is_kept(server, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/ppi.zip").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"ppi\.zip is not the published file: it is truncated"):
        load_dataset("ppi")
    assert (tmp_path / "data/ppi.zip").read_bytes() == b"PK"


def test_unknown_name_raises_with_valid_names():
    with pytest.raises(InputError, match=r"Did you mean ogbn-arxiv\?.*cora, citeseer.*small-graphs"):
        load_dataset("ogb-arxiv")


def test_data_options_map_to_load_dataset_keywords(tmp_path):
    @click.command()
    @add_data_options
    def print_dataset(read_options):
        data = load_dataset(tmp_path / "edges.csv", **read_options)
        click.echo(f"{len(read_options)} {get_edge_pairs(data)} {data.features.shape[1]}")

    (tmp_path / "edges.csv").write_text("1,2,0.5\n2,3,0.5\n")
    (tmp_path / "x.csv").write_text("a,b,c\n5,0,0\n5,0,0\n5,0,1\n5,0,9\n")
    options = "--columns 2,1 --direction Reversed --no-header --separator comma --first-id 0 --no-bipartite"
    options += " --id-column none --label-column c --missing-labels 9 --feature-file"
    assert CliRunner().invoke(print_dataset, []).output == "0 [(0, 1), (1, 2)] 128\n"
    assert (
        CliRunner().invoke(print_dataset, [*options.split(), str(tmp_path / "x.csv")]).output
        == "10 [(1, 2), (2, 3)] 2\n"
    )
