"""gatbench compare, sweep and gpu."""

import json

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from gatbench.cli import main
from gatbench.datasets import load_dataset
from gatbench.measure import batches, quick_look, sample_points
from gatbench.rows import Row, read_rows, to_frame
from gatbench.training.recipes import RECIPES

QUICK_OPTIONS = ["--processes", "1", "--budget", "0.01", "--threads", "1"]


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GATBENCH_DATA", str(tmp_path / "no-data"))
    (tmp_path / "ring.csv").write_text("src,dst\n" + "".join(f"{node},{(node + 1) % 40}\n" for node in range(40)))
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.fixture
def quick_look_calls(monkeypatch):
    """Replaces `compare` in the quick look, and records each call's data set, implementations and output file."""
    calls = []

    def record_call(dataset, variants, stages, out, on_dataset_finished, **options):
        assert (stages, options["budget"]) == ("train", 1.5)
        calls.append((dataset.name, variants, out))
        frame = to_frame(Row(dataset=dataset.name, variant=name, stage=stages, seconds=1.0) for name in variants)
        if on_dataset_finished:
            on_dataset_finished(frame)
        return frame

    monkeypatch.setattr(quick_look, "compare", record_call)
    return calls


def test_quick_look_prints_unsaved_preview_before_slow_implementations(run_command, quick_look_calls):
    result = run_command("compare", "--out", "rows.csv")
    fast_names = ("udf", "edge_softmax", "fused", "dgl", "pyg")
    assert quick_look_calls == [
        ("cora-like", fast_names, None),
        ("ppi-like", fast_names, "rows.csv"),
        ("cora-like", ("dense", *fast_names, "pyg_compiled"), "rows.csv"),
    ]
    assert result.stdout.index("cora-like") < result.stdout.index("ppi-like") < result.stdout.index("pyg_compiled")
    assert "GATBENCH_OFFLINE" in result.stderr and "generated ppi-like instead" in result.stderr


def test_quick_look_as_json_has_one_row_per_case_and_no_preview(run_command, quick_look_calls):
    rows = json.loads(run_command("compare", "--format", "json").stdout)
    assert [row["dataset"] for row in rows] == ["cora-like"] * 7 + ["ppi-like"] * 5 and len(quick_look_calls) == 2


def test_compare_prints_each_table_before_measuring_next_dataset(run_command, tmp_path):
    (tmp_path / "chain.csv").write_text("src,dst\n" + "".join(f"{node},{node + 1}\n" for node in range(30)))
    output = run_command(
        "compare", "ring.csv", "chain.csv", "--variant", "dense", "--stage", "attention", *QUICK_OPTIONS
    ).output
    _, after_first_table = output.split("(attention, cpu", 1)
    assert ", attention:" in after_first_table and "(attention, cpu" in after_first_table


def test_compare_fails_on_unavailable_named_dataset(run_command):
    result = run_command("compare", "cora")
    assert result.exit_code == 2 and "cora-like" in result.stderr and not result.stdout


def test_compare_as_json_prints_only_rows_to_stdout(run_command, tmp_path, capfd):
    (tmp_path / "verbose.py").write_text("print('hello', flush=True)\nfrom gatbench.variants.reference import attend\n")
    shape = ["--layers", "2", "--heads", "2", "--width", "3", "--direction", "symmetric"]
    result = run_command(
        "compare", "ring.csv", "--variant", "verbose.py", "--stage", "train", "--format", "json", *shape, *QUICK_OPTIONS
    )
    (row,) = json.loads(result.stdout)
    assert (row["status"], row["recipe"], row["edges"], row["random_features"]) == ("ok", "arxiv-2x2x3", 120, True)
    assert "40 nodes, 80 edges" in result.stderr and "hello" not in capfd.readouterr().out


def test_sweep_measures_each_point_and_plots(run_command, tmp_path):
    axis_options = ["width", "--values", "8,2", "--nodes", "40"]
    result = run_command("sweep", *axis_options, "--variant", "dense", "--out", "rows.csv", *QUICK_OPTIONS)
    rows = read_rows("rows.csv")
    assert rows.sweep_value.tolist() == [2, 8] and set(rows.stage) == {"layer"} and set(rows.status) == {"ok"}
    assert rows.saved_bytes[0] < rows.saved_bytes[1]
    assert "Fastest by width" in result.stdout and "<svg" in (tmp_path / "sweep-width.svg").read_text()


def test_sweep_with_draw_names_points_and_prints_summary(run_command):
    result = run_command(
        "sweep", "--draw", "1", "--variant", "dense", "--variant", "dgl", "--format", "json", *QUICK_OPTIONS
    )
    (point,) = sample_points(1)
    assert all(f"{point.heads}x{point.width}" in row["dataset"] for row in json.loads(result.stdout))
    assert "dense against the fastest" in result.stderr and "1 of 1" in result.stderr


@given(st.integers(0, 1000))
def test_sample_points_is_seeded_and_spans_ranges(seed):
    points = sample_points(60, seed)
    assert points == sample_points(60, seed) != sample_points(60, seed + 1) and len(set(points)) == 60
    sizes = [point.nodes * point.graphs for point in points]
    assert min(sizes) <= 30 and 999_900 < max(sizes) <= 1_000_000
    assert all(1 <= point.heads <= 16 and point.degree < point.nodes for point in points)
    assert {point.dropout for point in points} == {0, 0.6} and {point.width for point in points} <= {1, 7, 24, 121, 256}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "nodes", "--nodes", "5"], "is the axis"),
        (["sweep", "heads", "--values", "1.5"], "positive integer, got 1.5"),
        (["sweep", "degree", "--values", "8,50", "--nodes", "20"], "degree=50 and nodes=20"),
        (["sweep", "--draw", "3", "--heads", "2"], "--draw chooses"),
        (["sweep", "--plot", "rows.csv"], "must end in"),
        (["gpu", "--device", "cuda:99"], "no device"),
        (["compare", "ring.csv", "--fanout", "3,x"], "not a valid integer"),
    ],
)
def test_command_with_invalid_option_exits_with_status_2(run_command, arguments, message):
    result = run_command(*arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_gpu_verifies_measures_and_writes_tables(run_command, tmp_path):
    # The device is the CPU here; the steps are the same.
    (tmp_path / "unsupported.py").write_text(
        "import gatbench\ndef attend(*_):\n    raise gatbench.Unsupported('Not here.')\n"
    )
    (tmp_path / "crashing.py").write_text("def attend(graph, src, dst, values, *_):\n    raise SystemExit\n")
    variants = ["--variant", "dense", "--variant", "unsupported.py", "--variant", "crashing.py"]
    options = ["--device", "cpu", "--stage", "train", "--verify", "quick", "--jobs", "2"]
    result = run_command("gpu", "ring.csv", *variants, *options, *QUICK_OPTIONS)
    assert "PASS dense" in result.stderr and "unsupported.py is not available: Not here." in result.stderr
    assert result.exit_code == 1 and "crashing.py failed the conformance suite" in result.stderr
    statuses = read_rows("tables/rows.csv").set_index("variant").status.to_dict()
    assert statuses == {"dense": "ok", "unsupported.py": "unsupported", "crashing.py": "crashed"}


def test_gpu_reports_library_that_fails_to_load_as_unsupported(run_command, tmp_path, monkeypatch):
    for library in ("dgl", "torch_geometric"):
        (tmp_path / f"{library}.py").write_text("raise OSError('libcublas.so.12: cannot open shared object file')\n")
    monkeypatch.syspath_prepend(tmp_path)  # the workers inherit sys.path
    variants = [f"--variant={name}" for name in ("udf", "edge_softmax", "dgl", "pyg", "pyg_compiled")]
    result = run_command(
        "gpu", "ring.csv", *variants, "--device", "cpu", "--stage", "train", "--format", "json", *QUICK_OPTIONS
    )
    rows = json.loads(result.stdout)
    assert [(row["status"], "libcublas.so.12" in row["reason"]) for row in rows] == [("unsupported", True)] * 5
    assert result.exit_code == 0 and "udf is not available" in result.stderr


def test_make_full_batch_on_ppi_selects_first_two_training_graphs():
    dataset = load_dataset("ppi-like")
    batch = batches.make_full_batch(dataset, RECIPES["ppi"])
    assert batch.graphs[0].sizes == dataset.graph.sizes[:2] and batch.targets is None
