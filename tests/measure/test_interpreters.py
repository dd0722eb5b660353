"""Implementations that run in another interpreter."""

import site
import sysconfig
import venv
from pathlib import Path

import pytest

from gatbench.datasets import generate
from gatbench.errors import GatbenchError
from gatbench.measure import compare, environments
from gatbench.measure.resume import StoredRows
from gatbench.measure.runner import open_runner
from gatbench.report.environments import parse_versions
from gatbench.training.recipes import RECIPES


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    """The package directory of the empty environment `old`, in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("old", symlinks=True)
    return Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "old"}))


def add_distribution(site_packages, name, version):
    (directory := site_packages / f"{name}-{version}.dist-info").mkdir()
    (directory / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def test_other_interpreter_shares_run_and_is_measured_again_after_change(site_packages, monkeypatch):
    # A path in a .pth file does not activate the .pth files there, so an editable gatbench is not importable.
    (site_packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    (site_packages / "torch_geometric.py").write_text("raise RuntimeError('needs an older torch')")
    add_distribution(site_packages, "torch_geometric", "2.6.1")
    monkeypatch.setattr(environments, "_list_preloaded_libraries", lambda _: [])  # this stage needs none of them
    variants = ["new=reference", "old=reference@old/bin/python", "old_pyg=pyg@old"]
    with open_runner(variants, threads=1, out="rows.jsonl", processes=1, budget=0.01) as runner:

        def resume_measurement():
            runner._stored_rows = StoredRows(runner.output_path)
            vars(runner).pop("_environment_infos", None)
            return runner.measure_workloads(runner.plan_workloads(generate(40, 3), RECIPES["arxiv"], ["attention"]))

        new, old, old_pyg = resume_measurement().itertuples()
        assert (new.status, old.status, old_pyg.status) == ("ok", "ok", "unsupported")
        assert "needs an older torch" in old_pyg.reason
        assert (new.baseline, old.baseline, old_pyg.baseline) == ("", "", "pyg")
        assert new.run == old.run == old_pyg.run != ""
        assert parse_versions(old.versions) == parse_versions(new.versions) | {"torch_geometric": "2.6.1"}
        assert old.versions != new.versions

        runner.implementations.pop()  # a failed row is never reused
        assert set(resume_measurement().run) == {new.run}
        add_distribution(site_packages, "torch_scatter", "2.1.2")
        (run_id,) = set(resume_measurement().run)
        assert run_id != new.run


def test_interpreter_without_dependencies_raises_with_install_command(site_packages):
    with pytest.raises(GatbenchError, match=r"old/bin/python\. It lacks .* pip install torch numba"):
        compare(generate(40, 3), "old=pyg@old", threads=1)


@pytest.mark.parametrize(
    ("script", "cause"), [("#!/bin/sh\necho 'libpython is missing' >&2", "libpython is missing"), ("text", "format")]
)
def test_broken_interpreter_raises_with_cause(tmp_path, script, cause):
    (path := tmp_path / "python").write_text(script)
    path.chmod(0o755)
    with pytest.raises(GatbenchError, match=f"Cannot run workers in {path}.*{cause}"):
        compare(generate(40, 3), f"pyg@{path}", threads=1)
