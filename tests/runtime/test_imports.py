"""Imports of optional libraries: missing ones, broken ones, and the patches for DGL and PyG."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import gatbench
from gatbench.errors import Unsupported
from gatbench.runtime import imports

ROOT = Path(__file__).resolve().parents[2]
MOCKED_PACKAGES = ("dgl", "torch_geometric", "mock_library")


@pytest.fixture
def write_package(tmp_path, monkeypatch):
    """A function that writes mock source files, which hide the real DGL and PyG for the duration of the test."""

    def remove_modules():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in MOCKED_PACKAGES}

    def write_sources(sources):
        for relative_path, source in sources.items():
            (tmp_path / relative_path).parent.mkdir(exist_ok=True)
            (tmp_path / relative_path).write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    monkeypatch.setattr(imports, "_load_errors", {})
    real_modules = remove_modules()
    yield write_sources
    remove_modules()
    sys.modules.update(real_modules)


# These bypass functools.cache, which holds the real libraries.
import_dgl_uncached, import_pyg_uncached = imports.import_dgl.__wrapped__, imports.import_pyg.__wrapped__


def test_import_required_missing_library_gives_install_command():
    with pytest.raises(Unsupported, match=r"No module named 'mock_library'.*Run: pip install mock-library$"):
        imports.import_required("mock_library.module", "mock-library")


def test_import_required_succeeds_after_library_is_installed(write_package):
    with pytest.raises(Unsupported):
        imports.import_required("mock_library", "mock-library")
    write_package({"mock_library/__init__.py": "VALUE = 3"})
    assert imports.import_required("mock_library", "mock-library").VALUE == 3


@pytest.mark.parametrize("error_type", ["OSError", "ImportError", "RuntimeError", "AttributeError"])
@pytest.mark.parametrize(
    ("package", "importer"), [("dgl", import_dgl_uncached), ("torch_geometric", import_pyg_uncached)]
)
def test_import_of_broken_library_raises_unsupported_with_loader_message(write_package, package, importer, error_type):
    write_package({f"{package}/__init__.py": f"raise {error_type}('libcublas.so.12: cannot open')"})
    with pytest.raises(Unsupported, match=f"{error_type}: libcublas.so.12: cannot open"):
        importer()


def test_import_required_repeats_first_error_after_partial_import(write_package):
    source = "import mock_library.first\nmock_library.first\nraise OSError('root cause')"
    write_package({"mock_library/__init__.py": source, "mock_library/first.py": ""})
    for _ in range(2):  # a second import would raise AttributeError on line 2
        with pytest.raises(Unsupported, match="OSError: root cause"):
            imports.import_required("mock_library", "mock-library")


def test_import_required_propagates_memory_error(write_package):
    write_package({"mock_library/__init__.py": "raise MemoryError"})
    with pytest.raises(MemoryError):
        imports.import_required("mock_library", "mock-library")


def test_import_dgl_missing_gives_install_dgl_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "dgl", None)
    with pytest.raises(Unsupported, match=r"Run: python -m gatbench install-dgl$"):
        import_dgl_uncached()


def test_import_dgl_with_missing_dependency_gives_reinstall_command(write_package):
    write_package({"dgl/__init__.py": "import mock_library"})
    with pytest.raises(Unsupported, match="pip uninstall dgl && python -m gatbench install-dgl"):
        import_dgl_uncached()


def test_import_dgl_leaves_working_graphbolt_importable(write_package):
    write_package({"dgl/__init__.py": "", "dgl/graphbolt.py": "VALUE = 3"})  # the layout of DGL 2.4
    import_dgl_uncached()
    import dgl.graphbolt

    assert dgl.graphbolt.VALUE == 3


def test_import_dgl_skips_broken_graphbolt_until_it_is_imported(write_package):
    sources = {"dgl/distributed.py": "from . import graphbolt", "dgl/graphbolt.py": "raise OSError('no build')"}
    write_package(sources | {"dgl/__init__.py": "from . import distributed"})  # the layout of DGL 2.1
    assert import_dgl_uncached().distributed
    with pytest.raises(OSError, match="no build"):
        import dgl.graphbolt  # noqa: F401


@pytest.mark.parametrize("original_script", [None, len])
def test_import_pyg_restores_torch_jit_script(write_package, monkeypatch, original_script):
    monkeypatch.setitem(vars(torch.jit), "script", original_script)
    if original_script is None:
        del vars(torch.jit)["script"]
    write_package({"torch_geometric/__init__.py": "import torch\nraise OSError(torch.jit.script([7]))"})
    with pytest.raises(Unsupported, match=r"OSError: 1\)" if original_script else r"OSError: \[7\]"):
        import_pyg_uncached()
    assert vars(torch.jit).get("script") is original_script


def test_import_pyg_raises_unsupported_if_layers_cannot_be_constructed(write_package):
    inspector_source = "def eval_type(*arguments): ...\ndef Inspector(cls): raise TypeError('changed')"
    write_package(
        {
            "torch_geometric/__init__.py": "from . import inspector, nn",
            "torch_geometric/inspector.py": inspector_source,
            "torch_geometric/nn.py": "class GATConv: ...",
        }
    )
    with pytest.raises(Unsupported, match=r"cannot construct a layer \(TypeError: changed\)"):
        import_pyg_uncached()
    assert sys.modules["torch_geometric.inspector"].eval_type.__module__ == "torch_geometric.inspector"


def test_public_importers_enable_stock_layers_without_changing_random_state():
    script = """
        import sys
        import gatbench
        assert "torch" not in sys.modules
        import torch
        random_state = torch.get_rng_state()
        gatbench.import_pyg(), gatbench.import_dgl()
        assert torch.equal(random_state, torch.get_rng_state())

        import dgl.nn
        from torch_geometric.nn import GATConv, Sequential
        x, edge_index = torch.randn(3, 4), torch.tensor([[0, 1, 2], [1, 2, 0]])
        assert Sequential("x, edges", [(GATConv(4, 5), "x, edges -> x")])(x, edge_index).shape == (3, 5)
        assert dgl.nn.GATConv(4, 5, 2)(dgl.graph(tuple(edge_index)), x).shape == (3, 2, 5)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_package_exports_resolve():
    assert [getattr(gatbench, name).__name__ for name in gatbench.__all__] == gatbench.__all__
