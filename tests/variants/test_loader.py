"""Loading `file.py:function` from plain directories and from packages that are not installed."""

import sys

import pytest

from gatbench.errors import InputError
from gatbench.measure.resume import compute_plugin_fingerprint
from gatbench.variants.loader import load_function
from gatbench.variants.registry import find_variant

RELATIVE_IMPORT, ABSOLUTE_IMPORT = "from ..constants import VALUE", "from user_library.constants import VALUE"


@pytest.fixture(autouse=True)
def restore_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__file__")):
            del sys.modules[name]


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_package(directory, value, statement):
    """Write a package whose kernel runs the import `statement` when it is called, and return the kernel's path."""
    kernel = f"def attend():\n    {statement}\n    return VALUE\n"
    files = {"__init__.py": "", "constants.py": f"VALUE = {value}", "ops/__init__.py": "", "ops/kernel.py": kernel}
    write_files(directory / "user_library", files)
    return str(directory / "user_library/ops/kernel.py")


@pytest.mark.parametrize("statement", [RELATIVE_IMPORT, ABSOLUTE_IMPORT])
def test_package_file_imports_own_checkout_before_importable_copy(tmp_path, statement):
    write_package(tmp_path / "installed", 1, statement)
    sys.path.insert(0, str(tmp_path / "installed"))
    assert find_variant(write_package(tmp_path / "checkout", 2, statement))() == 2


def test_two_checkouts_with_relative_imports_stay_separate(tmp_path):
    functions = [find_variant(write_package(tmp_path / f"v{value}", value, RELATIVE_IMPORT)) for value in (1, 2)]
    assert [function() for function in functions] == [1, 2]


def test_second_checkout_with_absolute_import_raises(tmp_path):
    find_variant(write_package(tmp_path / "first", 1, ABSOLUTE_IMPORT))
    with pytest.raises(InputError, match=r"already imported that package from .*first"):
        find_variant(write_package(tmp_path / "second", 2, ABSOLUTE_IMPORT))


@pytest.mark.parametrize("module", ["user_helper", ".user_helper"])
def test_plain_files_import_own_siblings(tmp_path, module):
    for value in (1, 2):
        files = {"model.py": f"from {module} import VALUE\nbuild = lambda: VALUE", "user_helper.py": f"VALUE = {value}"}
        write_files(tmp_path / f"v{value}", files)
        assert load_function(f"{tmp_path}/v{value}/model.py", "build", "model")() == value


def test_sibling_does_not_shadow_library(tmp_path):
    sys.modules.pop("colorsys", None)
    write_files(tmp_path, {"colorsys.py": "from colorsys import rgb_to_hls as attend"})
    assert find_variant(f"{tmp_path}/colorsys.py")(0, 0, 0) == (0, 0, 0)


def test_fingerprint_covers_relatively_imported_file(tmp_path):
    source = write_package(tmp_path, 1, RELATIVE_IMPORT)
    find_variant(source)()
    fingerprint = compute_plugin_fingerprint(source, {})
    (tmp_path / "user_library/constants.py").write_text("VALUE = 2")
    assert compute_plugin_fingerprint(source, {}) != fingerprint


@pytest.mark.parametrize(
    ("source", "message"),
    [("missing.py", "Cannot load the model .*FileNotFoundError"), ("math:pi", "is a float"), ("net", "file.py:build")],
)
def test_invalid_source_raises(source, message):
    with pytest.raises(InputError, match=message):
        load_function(source, "build", "model")
