import logging
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

from gatbench.cli import main
from gatbench.errors import InputError
from gatbench.report import load_results, write_tables
from gatbench.report.html import render_html
from gatbench.rows import append_row, read_rows, read_runs, to_frame, to_runs_frame, write_rows
from tests.support.row_factories import MIB, make_comparison_rows, make_run, make_sweep_rows, make_timed_row


def test_write_tables_cells_hold_value_or_status(tmp_path):
    write_tables(
        to_frame([*make_comparison_rows(), make_timed_row("fused", 3, dataset="other", edges=10**6, peak_bytes=None)]),
        tmp_path,
    )
    time, throughput, memory, ratio = (
        pd.read_csv(tmp_path / f"{name}.csv", index_col="dataset") for name in ("time", "throughput", "memory", "ratio")
    )
    assert list(time.loc["toy", ["fused", "dense", "udf"]]) == [0.01, "out of memory", "wrong"]
    assert list(time.loc["other", ["dgl", "hardware", "versions"]]) == ["not run", "Test CPU", "torch 2.4.0"]
    assert throughput.loc["toy", "fused"] == 500_000
    assert list(memory["fused"]) == [str(60 * MIB), "not measured"]
    assert list(ratio.loc["toy", ["against", "fused", "tied"]]) == ["dgl", 4, "edge_softmax"]
    assert not any(table.isna().any(axis=None) for table in (time, throughput, memory, ratio))
    time_table = (tmp_path / "time.md").read_text()
    for part in (
        "**10.0 ms (4.00x faster)**",
        "80.0 ms (2.00x slower)",
        "40.4 ms (0.99x, tie with dgl)",
        "needs 427 GiB",
        "Test CPU; 2 threads",
    ):
        assert part in time_table
    assert time_table.count("**") == 2 and "In a tie" in time_table and "nconclusive" not in time_table
    assert "**60.0 MiB (0.60x)**" in (tmp_path / "memory.md").read_text()


def test_tables_command_is_deterministic_and_imports_no_torch(tmp_path):
    rows = [*make_comparison_rows(), *make_sweep_rows()]
    first = write_tables(to_frame(rows), tmp_path / "a")
    write_rows(tmp_path / "shuffled.csv", read_rows(tmp_path / "a" / "rows.csv")[::-1])
    script = "import sys; from gatbench.cli import tables; tables.command(sys.argv[1:], standalone_mode=False)"
    script += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, "shuffled.csv", "--out", "b"], cwd=tmp_path, check=True)
    assert {"chart.svg", "sweep.svg", "summary.md"} < {path.name for path in first}
    for path in first:
        assert path.read_bytes() == (tmp_path / "b" / path.name).read_bytes(), path.name


def test_write_tables_for_gpu_leaves_cpu_files_unchanged(tmp_path):
    before = {path: path.read_bytes() for path in write_tables(to_frame(make_comparison_rows()), tmp_path)}
    gpu_columns = {"device": "cuda:0", "gpu": "Test GPU", "driver": "1.2"}
    written = write_tables(
        to_frame([make_timed_row("fused", 1, **gpu_columns), make_timed_row("pyg", 2, **gpu_columns)]), tmp_path
    )
    assert {path.stem for path in written} == {f"{path.stem}-cuda" for path in before}
    assert before == {path: path.read_bytes() for path in before}
    summary = (tmp_path / "summary-cuda.md").read_text()
    assert "2.00x as fast as pyg" in summary and "Test GPU; driver 1.2; TF32 off" in summary


def test_accuracy_table_shows_published_results(tmp_path):
    runs = [make_run("cora", seed, test) for seed, test in enumerate((0.80, 0.82, 0.84))]
    runs += [make_run("cora-like", 0, 0.5), make_run("pubmed", 0, 0.8, recipe="pubmed-paper")]
    runs += [
        make_run("ppi-rebuilt", 0, 0.9, recipe=name, score="const", metric="micro_f1") for name in ("ppi", "ppi-paper")
    ]
    write_rows(tmp_path / "runs.jsonl", to_runs_frame(runs))
    result = CliRunner().invoke(main, ["tables", str(tmp_path / "runs.jsonl"), "--out", str(tmp_path / "out")])
    assert result.exit_code == 0, result.output
    lines = (tmp_path / "out/accuracy.md").read_text().splitlines()
    cora, generated, ppi, paper, pubmed = (line for line in lines if "fused" in line)
    assert re.search(r"3 \| +82.0 ± 2.0 % \| +83.0 ± 0.7 % .* 3.00 s", cora)
    assert "none" in generated
    assert "F1 0.934 ± 0.006 (on ppi)" in ppi and "recipe" not in ppi
    assert re.search(r"recipe ppi-paper .* F1 0.934 ± 0.006 \(on ppi\)", paper)
    assert "79.0 ± 0.3 % |" in pubmed
    assert pd.read_csv(tmp_path / "out/accuracy.csv").loc[0, "test_std"] == 0.02
    assert "83.0 ± 0.7 %" in render_html(to_frame([]), to_runs_frame(runs))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_write_tables_keeps_stored_measurements(tmp_path, device):
    row_path, run_path = (tmp_path / f"{name}{'-cuda' * (device == 'cuda')}.csv" for name in ("rows", "runs"))
    stored_rows = [
        make_timed_row(name, seconds, device=device) for name, seconds in (("udf", 3), ("udf", 4), ("fused", 2))
    ]
    stored_runs = [make_run(seed=seed, device=device) for seed in range(3)]
    write_rows(row_path, to_frame(stored_rows))
    write_rows(run_path, to_runs_frame(stored_runs))
    new_row, new_run = make_timed_row("fused", 1, device=device), make_run(seed=9, device=device)
    for _ in range(2):
        written = write_tables(to_frame([new_row]), tmp_path, to_runs_frame([new_run]))
        pd.testing.assert_frame_equal(read_rows(row_path), to_frame([*stored_rows, new_row]))
        pd.testing.assert_frame_equal(read_runs(run_path), to_runs_frame([*stored_runs, new_run]))
    assert not any("udf" in path.read_text() for path in written if path != row_path)


def test_tables_command_into_source_directory_keeps_superseded_rows(run_gatbench):
    rows = to_frame([make_timed_row("fused", 2), make_timed_row("fused", 1)])
    write_rows("results/rows.csv", rows)
    assert run_gatbench("tables", "results/rows.csv", "--out", "results")[0] == 0
    pd.testing.assert_frame_equal(read_rows("results/rows.csv"), rows)
    assert list(pd.read_csv("results/time.csv")["fused"]) == [1]


@pytest.mark.parametrize("name", ["time.csv", "accuracy.csv", "summary.md", "rows.csv"])
def test_write_tables_onto_other_measurements_raises_and_keeps_them(tmp_path, name):
    runs = to_runs_frame([make_run()])
    write_rows(tmp_path / name, runs)
    with pytest.raises(InputError, match=name):
        write_tables(to_frame([make_timed_row("fused", 1)]), tmp_path, runs)
    pd.testing.assert_frame_equal(read_runs(tmp_path / name), runs)


def test_tables_command_shows_and_labels_both_library_versions(run_gatbench):
    for name, version, seconds, test in (("old", "2.4.0", 2, 0.7), ("new", "2.5.0", 1, 0.9)):
        append_row(f"{name}.jsonl", make_timed_row("pyg", seconds, versions=f"python 3.12, torch {version}"))
        write_rows(f"{name}.json", to_runs_frame([make_run(test=test, versions=f"python 3.12, torch {version}")]))
    assert run_gatbench("tables", "old.jsonl", "new.jsonl", "old.json", "new.json")[0] == 0
    time_table, accuracy_table = (Path(f"tables/{name}.md").read_text() for name in ("time", "accuracy"))
    assert re.search(
        r"toy \(train, cpu; torch 2.4.0\) .* 2.00 s.*\n.*toy \(train, cpu; torch 2.5.0\) .* 1.00 s", time_table
    )
    assert re.search(r"torch 2.4.0 .* 70.0 %.*\n.*torch 2.5.0 .* 90.0 %", accuracy_table)
    assert list(pd.read_csv("tables/time.csv")["environment"]) == ["torch 2.4.0", "torch 2.5.0"]
    assert len(read_rows("tables/rows.csv")) == len(read_runs("tables/runs.csv")) == 2


def test_gpu_tables_give_each_setting_and_environment_a_distinct_title(tmp_path):
    rows = [
        make_timed_row(
            name, seconds, device="cuda", gpu=f"{gpu}, 80 GiB", commit=commit, dtype=dtype, captured=captured
        )
        for gpu, commit in (("H100", "a"), ("H100", "b"), ("H200", "b"))
        for dtype in ("bfloat16", "float32")
        for captured in (False, True)
        for name, seconds in (("fused", 1), ("pyg", 2))
    ]
    write_tables(to_frame(rows), tmp_path)
    assert re.findall(r"^\| toy \((.*?)\)", (tmp_path / "time-cuda.md").read_text(), re.MULTILINE) == [
        f"train, cuda{setting}; {environment}"
        for setting in ("", ", captured", ", bfloat16", ", bfloat16, captured")
        for environment in ("H100, commit a", "H100, commit b", "H200, commit b")
    ]


def test_write_tables_limits_markdown_but_not_csv(tmp_path, monkeypatch):
    monkeypatch.setattr("gatbench.report.tables.MAX_MARKDOWN_WORKLOADS", 2)
    rows = [
        make_timed_row(name, seconds, dataset=f"graph{size}", edges=size)
        for size in range(1, 6)
        for name, seconds in (("fused", 1), ("dgl", 2))
    ]
    write_tables(to_frame(rows), tmp_path)
    time_table = (tmp_path / "time.md").read_text()
    assert re.findall(r"graph\d", time_table) == ["graph4", "graph5"] and "Only 2 of 5 workloads" in time_table
    assert list(pd.read_csv(tmp_path / "ratio.csv")["fused"]) == [2] * 5
    assert "fused is fastest in all 5 workloads" in (tmp_path / "summary.md").read_text()


def test_load_results_logs_superseded_row_count(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("gatbench"), "propagate", True)
    write_rows(tmp_path / "rows.jsonl", to_frame([make_timed_row("fused", 2), make_timed_row("fused", 1)]))
    with caplog.at_level(logging.INFO, "gatbench"):
        rows, _ = load_results([str(tmp_path / "rows.jsonl")])
    assert list(rows["seconds"]) == pytest.approx([1])
    assert "Omitting 1 superseded row" in caplog.text
