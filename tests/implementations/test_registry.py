"""Resolving names and callables to implementations."""

import sys

import pytest

from gatbench.errors import InputError
from gatbench.implementations import Implementation, find_implementations
from gatbench.variants import reference
from gatbench.workers import Environment


def test_find_implementations_suffixes_repeated_and_built_in_names():
    def fused(*arguments):
        return reference.attend(*arguments)

    implementations = find_implementations(["dgl", "dgl", fused, "fused"], include_ablations=True)
    assert [(item.name, item.is_plugin, item.is_ablation) for item in implementations] == [
        ("dgl", False, False),
        ("dgl#2", False, False),
        ("fused#2", True, False),
        ("fused", False, False),
        ("no_attention", False, True),
        ("neighbour_sum", False, True),
    ]


@pytest.fixture
def interpreter(tmp_path, monkeypatch):
    """The path of an interpreter in the working directory, with both separators in its name."""
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "py@3=x" / "bin" / "python").parent.mkdir(parents=True)
    path.symlink_to(sys.executable)
    (tmp_path / "lr=1.py").touch()
    return str(path)


@pytest.mark.parametrize(
    ("variant", "name", "source", "has_interpreter"),
    [
        ("old=pyg", "old", "pyg", False),
        ("pyg=dgl", "pyg#2", "dgl", False),
        ("PyG 2.6=pyg@py@3=x/bin/python", "PyG 2.6", "pyg", True),
        ("pyg@py@3=x", "pyg@py@3=x", "pyg", True),
        ("new=me@host/kernel.py:attend@py@3=x", "new", "me@host/kernel.py:attend", True),
        ("new=kernel.py@py@3=x", "new", "kernel.py", True),
        ("new=package.module:attend@py@3=x", "new", "package.module:attend", True),
        ("runs/lr=1/me@host/kernel.py", "runs/lr=1/me@host/kernel.py", "runs/lr=1/me@host/kernel.py", False),
        ("lr=1.py:attend", "lr=1.py:attend", "lr=1.py:attend", False),
    ],
)
def test_find_implementations_splits_label_and_interpreter(interpreter, variant, name, source, has_interpreter):
    expected = Implementation(name, source, Environment(interpreter if has_interpreter else ""))
    assert find_implementations(variant) == [expected]


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("old=pyg@missing/python", "The interpreter 'missing/python' does not exist"),
        ("old=pyg@", "The interpreter '' does not exist"),
        ("old=pyg@lr=1.py", "'lr=1.py' does not exist or is not executable"),
        ("old=", "NAME=SOURCE"),
        ("=pyg", "NAME=SOURCE"),
        ("old=pygg@python", "Unknown variant 'pygg@python'"),
    ],
)
def test_find_implementations_rejects_invalid_variant(interpreter, variant, message):
    with pytest.raises(InputError, match=message):
        find_implementations(variant)


def test_load_rejects_implementation_of_other_interpreter(interpreter):
    (implementation,) = find_implementations({"old": f"reference@{interpreter}"})
    with pytest.raises(InputError, match="old names the interpreter"):
        implementation.load()
