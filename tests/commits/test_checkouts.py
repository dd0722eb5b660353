"""The temporary checkouts of two commits, and the redirection of imports to them."""

import sys
from pathlib import Path

import pytest

from gatbench.errors import InputError
from gatbench.tracking.checkouts import open_checkouts
from gatbench.tracking.sources import run_git
from gatbench.workers.bootstrap import CheckoutFinder
from gatbench.workers.fork_server import PROTOCOL_VERSION


def test_checkouts_have_committed_files_and_share_untracked_ones(commit_files, caplog):
    repository = Path.cwd()
    run_git(repository, "init", "vendor")
    commit_files({"version": "1"}, repository / "vendor")
    commit_files({"kernel.py": "base", ".gitattributes": "kernel.py export-ignore", ".gitignore": "data\n__pycache__"})
    commit_files({"version": "2"}, repository / "vendor")
    commit_files({"kernel.py": "new", "added.py": "", "data/edges.csv": "0,1", "__pycache__/kernel.pyc": ""})
    Path("kernel.py").write_text("uncommitted")
    Path("wrapper.py").write_text("untracked")
    with open_checkouts(repository, ["HEAD~1", "HEAD"], []) as checkouts:

        def read_files(name):
            paths = [checkout.directory / name for checkout in checkouts]
            return [path.read_text() if path.exists() else None for path in paths]

        assert read_files("kernel.py") == ["base", "new"] and read_files("vendor/version") == ["1", "2"]
        assert read_files("added.py") == [None, ""] and read_files("__pycache__/kernel.pyc") == [None, None]
        assert read_files("data/edges.csv") == ["0,1"] * 2 and read_files("wrapper.py") == ["untracked"] * 2
        base = checkouts[0]
        assert base.map_source(f"{repository}/kernel.py:attend") == f"{base.directory}/kernel.py:attend"
        assert base.map_source("../kernel.py") == f"{repository.parent}/kernel.py"
        assert base.map_source("package.kernel:attend") == "package.kernel:attend"
    assert not base.directory.exists() and Path("data/edges.csv").exists()
    assert "uncommitted changes" in caplog.text and "1 untracked code file, such as wrapper.py" in caplog.text


@pytest.mark.parametrize(
    ("base", "message"),
    [("HEAD~3", "too old"), ("HEAD~2", "too old"), ("HEAD~1", "too new"), ("--all", "must be commits"), ("x", "'x'")],
)
def test_open_checkouts_rejects_unknown_revision_and_other_gatbench_protocol(commit_files, base, message):
    commit_files({"README.md": ""})
    commit_files({"gatbench/__init__.py": ""})
    for version in (PROTOCOL_VERSION + 1, PROTOCOL_VERSION):
        commit_files({"gatbench/workers/fork_server.py": f"PROTOCOL_VERSION = {version}\n"})
    with pytest.raises(InputError, match=message), open_checkouts(Path.cwd(), [base, "HEAD"], []):
        pass


def test_checkout_finder_redirects_working_tree_but_not_its_virtual_environment(tmp_path, monkeypatch):
    for name in (
        "tree/lib/package/__init__",
        "commit/lib/package/__init__",
        "tree/lib/added",
        "tree/site-packages/dep",
    ):
        (path := tmp_path / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "tree/lib"), str(tmp_path / "tree/site-packages")])
    finder = CheckoutFinder(str(tmp_path / "tree"), str(tmp_path / "commit"))
    assert finder.find_spec("package", None).submodule_search_locations == [str(tmp_path / "commit/lib/package")]
    assert finder.find_spec("dep", None).origin == str(tmp_path / "tree/site-packages/dep.py")
    with pytest.raises(ModuleNotFoundError, match="'added' in this commit"):
        finder.find_spec("added", None)
