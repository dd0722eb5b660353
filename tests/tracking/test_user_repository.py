"""`asv run` with a real measurement in a repository other than gatbench's own."""

import json
import subprocess

import pytest

from gatbench.rows import read_rows
from gatbench.tracking.initialization import initialize_tracking

from .conftest import PROJECT_DIRECTORY

pytest.importorskip("asv")

from gatbench.tracking.plugin.site import SCRIPT_REPLACEMENTS

LIBRARY_FILES = {
    "src/library/__init__.py": "",
    "src/library/constants.py": "SCALE = 1",
    "src/library/base.py": "from gatbench.variants.reference import attend",
    "src/library/kernel.py": """
from library.constants import SCALE
from . import base

def attend(*arguments, edge_terms=None, edge_values=None):
    return SCALE * base.attend(*arguments, edge_terms=edge_terms, edge_values=edge_values)

attend.supports_dot = True
""",
    "ring.csv": "".join(f"{node},{(node + 1) % 20}\n" for node in range(20)),
}


@pytest.fixture(scope="module")
def asv_run(make_clone):
    """Return the repository, the commit hash and the output of `asv run`."""
    clone = make_clone(has_project=False, PYTHONPATH=str(PROJECT_DIRECTORY))
    settings = {"datasets": ["ring.csv"], "variants": ["mine=src/library/kernel.py", "uncommitted.py"]}
    settings |= {"stages": ["attention"], "scores": ["dot"], "dtypes": ["float64"], "edge_features": [2]}
    initialize_tracking(clone.directory, settings | {"budget": 0.1, "threads": 1})
    commit_hash = clone.commit_files(LIBRARY_FILES)
    for name in ("src/library/constants.py", "src/library/base.py", "src/library/kernel.py", "uncommitted.py"):
        (clone.directory / name).write_text("raise RuntimeError('working tree')")
    return clone, commit_hash, clone.run_asv("run", "--bench", r"\.Step.track_time\(")


def test_run_measures_committed_package_with_options(asv_run):
    clone, commit_hash, output = asv_run
    (row,) = read_rows(*clone.list_row_files()).itertuples()
    assert (row.variant, row.status, row.commit) == ("mine", "ok", commit_hash)
    assert (row.score, row.dtype, row.edge_features) == ("dot", "float64", 2)
    assert "Skipping uncommitted.py: the commit has no such file." in output
    assert ".asv" not in clone.run_command("git", "status", "--short")


def test_site_lists_commit_and_only_measured_cases(asv_run):
    clone, commit_hash, _ = asv_run
    clone.run_asv("publish")
    index = json.loads((clone.directory / ".asv/html/index.json").read_text())
    assert list(index["revision_to_hash"].values()) == [commit_hash]
    (benchmark,) = index["benchmarks"].values()
    assert benchmark["params"] == [["'ring'"], ["'mine'"], ["'attention, dot, float64, 2 edge features'"], ["'cpu'"]]
    for name, replacements in SCRIPT_REPLACEMENTS.items():
        script = (clone.directory / ".asv/html" / name).read_text()
        assert all(replacement in script for replacement in replacements.values())


def test_environment_rejects_module_of_editable_installation(asv_run):
    clone, _, _ = asv_run
    (python,) = clone.directory.glob(".asv/env/*/bin/python")
    program = f"import sys; sys.path.append({str(clone.directory)!r}); import library.constants, uncommitted"
    process = subprocess.run([python, "-I", "-c", program], capture_output=True, text=True)
    assert "ModuleNotFoundError: The measured commit has no module 'uncommitted'" in process.stderr
