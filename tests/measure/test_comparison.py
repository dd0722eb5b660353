"""compare, end to end, on small generated graphs."""

import ctypes
import json
import os
import sys
import time

import pytest
import torch

from gatbench import Unsupported, compare
from gatbench.datasets import generate
from gatbench.errors import InputError
from gatbench.measure.workload import ALL_STAGES
from gatbench.rows import read_rows
from gatbench.variants import reference

MIB = 2**20
QUICK_OPTIONS = {"processes": 1, "budget": 0.01, "threads": 1}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module")
def dataset():
    return generate(120, 5, features=12, classes=3)


def make_kernel(action):
    """Return a kernel that calls `action(graph)` and then the reference."""

    def attend(graph, src_terms, dst_terms, values, score, dropout):
        retained = action(graph)  # noqa: F841
        return reference.attend(graph, src_terms, dst_terms, values, score, dropout)

    return attend


def make_faulty_kernels():
    def raise_unsupported(graph):
        raise Unsupported("Only even heads.")

    def exhaust_memory(graph):
        allocations = []
        while len(allocations) < 64:  # bounded, in case the limit fails
            allocations.append(torch.ones(16 * MIB))
            time.sleep(0.01)

    def allocate_workspace(graph):
        return torch.ones(graph.num_dst // 100 * 50 * MIB)  # nothing for a tiny graph

    def detach_dst_terms(graph, src_terms, dst_terms, values, score, dropout):
        return reference.attend(graph, src_terms, dst_terms.detach(), values, score, dropout)

    def scale_output(graph, src_terms, dst_terms, values, score, dropout):
        return reference.attend(graph, src_terms, dst_terms, values, score, dropout) * 1.01

    actions = {
        "control": lambda graph: None,
        "temporary": lambda graph: torch.ones(50 * MIB),
        "cached": lambda graph: graph.cached(allocate_workspace),
        "prints": lambda graph: (print("noise", flush=True), print("noise", file=sys.stderr)),
        "segfault": lambda graph: ctypes.string_at(0),
        "exits": lambda graph: os._exit(3),
        "raises": lambda graph: 1 / 0,
        "unsupported": raise_unsupported,
        "exceeds_memory": exhaust_memory,
        "sets_threads": lambda graph: torch.set_num_threads(3),
    }
    kernels = {name: make_kernel(action) for name, action in actions.items()}
    return kernels | {"wrong_gradient": detach_dst_terms, "wrong_output": scale_output}


@pytest.fixture(scope="module")
def fault_rows(dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("faults") / "rows.csv"
    frame = compare(dataset, make_faulty_kernels(), "attention", out=out, memory_limit=1.2, **QUICK_OPTIONS)
    assert sorted(read_rows(out).variant) == sorted(frame.variant)
    return frame.set_index("variant")


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("control", "ok", ""),
        ("prints", "ok", ""),
        ("segfault", "crashed", "SIGSEGV"),
        ("exits", "crashed", "code 3"),
        ("raises", "crashed", "ZeroDivisionError: division by zero (in <lambda>, line"),
        ("unsupported", "unsupported", "Only even heads."),
        ("exceeds_memory", "out_of_memory", "1.2 GiB"),
        ("sets_threads", "unsupported", "3 threads"),
        ("wrong_gradient", "wrong", "gradient of dst_terms"),
        ("wrong_output", "wrong", "The output is off by 0.01"),
    ],
)
def test_compare_confines_kernel_failure_to_its_row(fault_rows, name, status, message):
    row = fault_rows.loc[name]
    assert row.status == status and message in row.reason
    assert (row.seconds > 0) == (status == "ok")


@pytest.mark.parametrize("name", ["temporary", "cached"])
def test_peak_bytes_includes_200_mib_allocation(fault_rows, name):
    assert fault_rows.peak_bytes[name] - fault_rows.peak_bytes["control"] == pytest.approx(200 * MIB, rel=0.05)


def test_allocated_bytes_counts_temporary_but_not_cached_tensors(fault_rows):
    assert fault_rows.allocated_bytes["temporary"] - fault_rows.allocated_bytes["control"] == pytest.approx(
        200 * MIB, abs=64
    )
    assert fault_rows.allocated_bytes["cached"] == fault_rows.allocated_bytes["control"]
    assert (
        fault_rows.saved_bytes["temporary"]
        == fault_rows.saved_bytes["control"]
        > fault_rows.edges["control"] * 4 * 32 * 4
    )


def test_compare_checks_and_times_every_stage(dataset):
    frame = compare(dataset, ["edge_softmax", "pyg"], ALL_STAGES, "cora", features="sparse", **QUICK_OPTIONS)
    assert list(zip(frame.stage, frame.variant, strict=True)) == [
        (stage, variant) for stage in ALL_STAGES for variant in ("edge_softmax", "pyg")
    ]
    assert set(frame.status) == {"ok"} and frame.error.between(1e-9, 1e-5).all()
    assert set(frame.edges) == {dataset.graph.num_edges + 120} and set(frame.fingerprint) == {dataset.fingerprint}
    assert ((frame.seconds_low < frame.seconds) & (frame.seconds < frame.seconds_high)).all()
    assert (frame.edges_per_second * frame.seconds).tolist() == pytest.approx(frame.edges.tolist())
    assert (frame.saved_bytes > 0).tolist() == (~frame.stage.isin(["inference", "attention_forward"])).tolist()
    assert all(f"only {row.sample_count:.0f} of 5" in row.note for row in frame.itertuples() if row.sample_count < 5)
    assert frame.run.nunique() == len(ALL_STAGES) and f"torch {torch.__version__}" in frame.versions[0]


def test_compare_with_fanout_and_profile_adds_ablations_and_traces(dataset, tmp_path):
    # Two threads, and processes that start concurrently.
    options = {"fanout": [3, 3], "batch_size": 16, "profile": tmp_path, "processes": 2, "threads": 2, "jobs": 6}
    frame = compare(dataset, "dgl", budget=0.01, **options).set_index("variant")
    assert frame.limit.to_dict() == {"dgl": False, "no_attention": True, "neighbour_sum": True}
    row = frame.loc["dgl"]
    assert (row.status, row.stage, row.fanout, row.recipe, row.threads) == ("ok", "train", "3,3", "arxiv-2x4x32", 2)
    assert len(row.samples) == 2 and row.sampling_seconds > 0 and row.prepare_seconds > 0
    assert row.compute_seconds == pytest.approx(max(0, row.seconds - row.prepare_seconds))
    assert row.seeds_per_second == pytest.approx(16 / row.seconds)
    assert 2 * 16 < row.edges <= 4 * 16 + 4 * 64 and frame.edges.nunique() == 1
    assert len(row.operators) == 10
    (trace,) = tmp_path.glob("*-dgl.trace.json")
    assert any("GSpMM" in event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"])
    assert len(list(tmp_path.glob("*.memory.csv"))) == len(list(tmp_path.glob("*.memory.png"))) == 3


def test_compare_reports_timeout_and_out_of_memory_as_rows():
    large_dataset = generate(200_000, 1, features=1, classes=2)
    variants = {"hangs": make_kernel(lambda graph: time.sleep(600)), "dense": "dense"}
    hanging_row, dense_row = compare(
        large_dataset, variants, "attention", width=1, timeout=3, **QUICK_OPTIONS
    ).itertuples()
    assert (hanging_row.status, dense_row.status) == ("timeout", "out_of_memory")
    assert "3 s" in hanging_row.reason and "GiB" in dense_row.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variants": "fuzed"}, "Unknown variant 'fuzed'.*pyg_compiled"),
        ({"variants": []}, "variants is empty"),
        ({"variants": "missing/kernel.py:attend"}, "Cannot load the variant"),
        ({"stages": ["training"]}, "Unknown stage"),
        ({"dtype": "int8"}, "Unknown dtype"),
        ({"score": "cosine"}, "Unknown score"),
        ({"device": "cuda:99"}, "no device"),
        ({"captured": True}, "needs a CUDA device"),
        ({"batch_size": 8}, "batch_size=8.*fanout"),
        ({"fanout": [2, 2], "layers": 3}, "2 entries"),
        ({"fanout": [2], "stages": "attention"}, "train or inference, got attention"),
        ({"budget": 0}, "budget must be greater than 0"),
        ({"heads": 0}, "heads must be greater than 0, got 0"),
    ],
)
def test_compare_rejects_invalid_option_before_writing(dataset, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        compare(dataset, out=tmp_path / "rows.jsonl", **options)
    assert not list(tmp_path.iterdir())


def test_compare_rejects_and_preserves_unrelated_output_file(dataset, tmp_path):
    (out := tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match="gatbench rows"):
        compare(dataset, out=out)
    assert out.read_text() == "a,b\n1,2\n"


@needs_cuda
def test_compare_on_cuda_measures_eager_and_captured_steps(dataset):
    frame = compare(dataset, ["dense", "pyg"], "train", "cora", device="cuda", captured=True, **QUICK_OPTIONS)
    assert frame.captured.tolist() == [False, False, True, True] and set(frame.status) == {"ok"}
    assert ((frame.peak_bytes > 0) & (frame.peak_bytes <= frame.reserved_bytes)).all() and frame.gpu.all()
