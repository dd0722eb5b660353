"""`gatbench asv-init`, and reading the configuration that it writes."""

import json
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from gatbench.cli import main
from gatbench.errors import InputError
from gatbench.tracking import TrackingConfig, read_tracking_config

KERNEL = "def attend(graph, src_terms, dst_terms, values, score, dropout): ..."


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "-q"], check=True)
    return tmp_path


def run_asv_init(*arguments, expected_status=0):
    result = CliRunner().invoke(main, ["asv-init", *arguments])
    assert result.exit_code == expected_status, result.output
    return result.output


def read_files(repository):
    return {path.name: path.read_bytes() for path in repository.iterdir() if path.is_file()}


def test_init_without_options_tracks_kernels_added_later(repository):
    assert read_tracking_config(repository) is None
    run_asv_init()
    assert read_tracking_config(repository) == TrackingConfig()
    files = {"kernel.py": KERNEL, "test_kernel.py": KERNEL, "meeting.py": "def attend(person): ..."}
    for name, text in files.items():
        Path(name).write_text(text)
    subprocess.run(["git", "add", "."], check=True)
    Path("untracked.py").write_text(KERNEL)
    assert read_tracking_config(repository).variants == ("kernel.py", "dgl", "pyg")


def test_init_in_subdirectory_stores_paths_relative_to_root(repository, monkeypatch):
    (repository / "lib").mkdir()
    monkeypatch.chdir(repository / "lib")
    Path('gr"äph.csv').write_text("0,1")
    run_asv_init(
        *("--variant", "mine=kernel.py:attend", "--variant", "fused", "--model", "../model.py:build"),
        *("--dataset", 'gr"äph.csv', "--dataset", "cora", "--score", "dot", "--edge-features", "8", "--budget", "2"),
    )
    assert read_tracking_config(repository) == TrackingConfig(
        variants=("mine=lib/kernel.py:attend", "fused"),
        models=("model.py:build",),
        datasets=('lib/gr"äph.csv', "cora"),
        scores=("dot",),
        edge_features=(8,),
        budget=2,
    )


def test_repeated_init_changes_no_file(repository):
    run_asv_init("--threads", "1")
    files = read_files(repository)
    assert "Kept asv.conf.json" in run_asv_init()
    assert "never overwritten" in run_asv_init("--threads", "2", expected_status=2)
    assert read_files(repository) == files


def test_init_beside_other_asv_suite_uses_own_config_and_directories(repository):
    Path("asv.conf.json").write_text('{"html_dir": ".asv/html"}')
    assert "asv run --config asv.gatbench.json" in run_asv_init()
    assert Path("asv.conf.json").read_text() == '{"html_dir": ".asv/html"}'
    assert json.loads(Path("asv.gatbench.json").read_text())["html_dir"] == ".asv/gatbench/html"


@pytest.mark.parametrize("url", ["git@github.com:owner/name.git", "https://user:secret@github.com/owner/name"])
def test_init_links_commits_without_credentials(repository, url):
    subprocess.run(["git", "remote", "add", "origin", url], check=True)
    run_asv_init()
    assert json.loads(Path("asv.conf.json").read_text())["show_commit_url"] == "https://github.com/owner/name/commit/"


@pytest.mark.parametrize("option", ["--variant", "--model", "--stage", "--score", "--dtype"])
def test_init_with_unknown_name_writes_nothing(repository, option):
    assert "'typo'" in run_asv_init(option, "typo", expected_status=2)
    assert not read_files(repository)


def test_init_outside_repository_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "not a git repository" in run_asv_init(expected_status=2)


def test_variables_override_file(repository, monkeypatch):
    Path("gatbench.toml").write_text('variants = ["dgl"]\nstages = "train"\nthreads = 2')
    for name, value in {"VARIANTS": "fused, pyg,fused", "STAGES": " ", "EDGE_FEATURES": "0,8", "BUDGET": "1.5"}.items():
        monkeypatch.setenv(f"GATBENCH_{name}", value)
    expected = TrackingConfig(variants=("fused", "pyg"), stages=("train",), edge_features=(0, 8), budget=1.5, threads=2)
    assert read_tracking_config(repository) == expected
    monkeypatch.setenv("GATBENCH_THREADS", "many")
    with pytest.raises(InputError, match=r"GATBENCH_THREADS .* 'many'"):
        read_tracking_config(repository)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("variants = [", "not valid TOML"),
        ("variant = []", "Unknown setting 'variant'"),
        ("stages = [1]", "stages in .* list of non-empty strings"),
        ("edge_features = [-1]", "non-negative integers"),
        ("threads = 1.5", "threads in .* positive integer, got 1.5"),
        ("budget = 0", "positive number"),
    ],
)
def test_invalid_file_raises(repository, text, message):
    Path("gatbench.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_tracking_config(repository)
