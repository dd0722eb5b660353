"""`gatbench check --measure`."""

from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from gatbench.cli import main
from gatbench.measure import environments
from gatbench.rows import to_frame
from gatbench.tracking import commit_check
from tests.support.row_factories import make_timed_row, make_untimed_row

KERNEL = """
from gatbench.variants import reference
from constants import SCALE

def attend(graph, src_terms, dst_terms, values, score, dropout):
    return SCALE * reference.attend(graph, src_terms, dst_terms, values, score, dropout)
"""


def run_check(*arguments):
    result = CliRunner().invoke(main, ["check", *arguments], catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


def read_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_check_measures_each_commit_and_leaves_repository_unchanged(commit_files, monkeypatch):
    config = 'datasets = ["ring.csv"]\nstages = ["attention_forward"]\nthreads = 1\nbudget = 0.01'
    edges = "".join(f"{node},{(node + 1) % 30}\n" for node in range(30))
    commit_files({"kernel.py": KERNEL, "lib/constants.py": "SCALE = 1", "gatbench.toml": config, "ring.csv": edges})
    commit_files({"lib/constants.py": "SCALE = 2", "added.py": "from gatbench.variants.reference import attend"})
    Path("lib/constants.py").write_text("raise RuntimeError('the working tree was imported')")
    monkeypatch.syspath_prepend(Path("lib").resolve())  # as an editable installation does
    monkeypatch.setattr(environments, "_list_preloaded_libraries", lambda _: [])  # this stage needs none of them
    files_before = read_tree()
    variants = ("--variant", "mine=kernel.py", "--variant", "added.py")
    exit_code, output = run_check("--measure", "HEAD~1", *variants, "--processes", "1", "--device", "cpu")
    assert exit_code == 1 and "1 regression in 2 cases" in output, output
    assert "broken mine on ring (attention_forward, cpu, recipe arxiv): was ok, now wrong" in output
    assert "repaired added.py" in output
    assert read_tree() == files_before


@pytest.fixture
def mock_compare(commit_files, monkeypatch):
    """Returns a function that makes `compare` return the given rows. It returns the list that records the calls."""
    commit_files({"src/kernel.py": KERNEL})
    commit_files({"README.md": ""})
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)

    def set_rows(*rows):
        calls = []

        def record_call(datasets, variants, commits, **options):
            calls.append({"datasets": datasets, "variants": variants, **options})
            return to_frame([replace(row, score=options["score"]) for row in rows])

        monkeypatch.setattr(commit_check, "compare", record_call)
        return calls

    return set_rows


def make_row(*process_seconds):
    return make_timed_row("mine", 1.0, samples=tuple((seconds,) for seconds in process_seconds))


@pytest.mark.parametrize(
    ("new_row", "expected_status", "message"),
    [
        (make_row(1.0, 2.0, 4.0), 0, "same mine"),
        (make_row(1.15, 2.3, 4.6), 1, "1.15x the time"),
        (make_row(0.5, 1.0, 2.0), 0, "faster mine"),
        (make_row(0.7, 2.0, 8.0), 0, "unsure mine"),
        (make_untimed_row("mine", "crashed", "KeyError"), 1, "was ok, now crashed: KeyError"),
    ],
)
def test_check_compares_commits_round_by_round(mock_compare, new_row, expected_status, message):
    mock_compare(make_row(1.0, 2.0, 4.0), new_row)
    exit_code, output = run_check("--measure", "HEAD~1")
    assert exit_code == expected_status and message in output


def test_check_does_not_pass_if_nothing_was_timed(mock_compare):
    mock_compare(*[make_untimed_row("mine", "crashed", "KeyError")] * 2)
    assert run_check("--measure", "HEAD~1") == (2, "Error: Nothing was timed at HEAD. mine is crashed: KeyError")


def test_options_override_configuration_one_by_one(mock_compare, commit_files, monkeypatch):
    calls, kernel_path = mock_compare(make_row(1.0), make_row(1.0)), str(Path("src/kernel.py").resolve())
    run_check("--measure", "HEAD~1")
    assert calls.pop()["variants"] == {"src/kernel.py": kernel_path}

    config = (
        'variants = ["mine=src/kernel.py", "pyg"]\nscores = ["gat", "dot"]\nstages = ["train", "accuracy"]\nbudget = 2'
    )
    commit_files({"gatbench.toml": config})
    monkeypatch.chdir("src")
    run_check("--measure", "HEAD~1", "--dataset", "edges.csv", "--no-header", "--dtype", "float64")
    expected = {
        "datasets": ["edges.csv"],
        "variants": {"mine": kernel_path},
        "stages": ("train",),
        "device": "cpu",
        "dtype": "float64",
        "edge_features": None,
        "budget": 2,
        "threads": None,
        "read_options": {"header": False},
    }
    assert calls == [expected | {"score": "gat"}, expected | {"score": "dot"}]


def test_configured_models_get_only_their_options(mock_compare, commit_files, monkeypatch):
    calls = mock_compare(make_row(1.0), make_row(1.0))
    monkeypatch.setattr(
        commit_check,
        "compare_model",
        lambda source, commits, **options: calls.append({"source": source, **options}) or to_frame([make_row(1.0)] * 2),
    )
    commit_files({"gatbench.toml": 'variants = []\nmodels = ["net=net.py:build"]'})
    assert run_check("--measure", "HEAD~1", "--heads", "2", "--processes", "4")[0] == 0
    options = {"stages": ["train"], "device": "cpu", "processes": 4, "budget": 15, "threads": None}
    assert calls == [{"source": f"{Path.cwd()}/net.py:build", "name": "net", **options}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["HEAD", "--variant", "fused"], "--variant can be used only with --measure"),
        (["--measure", "HEAD", "--model", "net.py", "--dataset", "cora"], "--dataset cannot be combined with --model"),
        (["--measure", "HEAD"], "There is nothing to measure"),
        (["--measure", "rows.jsonl", "--variant", "fused"], "must be commits"),
    ],
)
def test_check_rejects_invalid_arguments(commit_files, arguments, message):
    commit_files({"README.md": ""})
    exit_code, output = run_check(*arguments)
    assert exit_code == 2 and message in output
