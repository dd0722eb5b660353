"""docs/api.md lists the public names with their actual signatures and attributes."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import gatbench

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
# An entry is a list item that starts with `path` or `path(parameters)`, and continues on indented lines.
ENTRIES = re.findall(r"^- `([\w.]+)(\([^`]*\))?`(.*(?:\n  .*)*)", PAGE.read_text(encoding="utf-8"), re.MULTILINE)


def normalize_parameters(parameters):
    """Return a parameter list in parentheses with canonical quotes and whitespace."""
    return ast.unparse(ast.parse(f"def function{parameters}: pass").body[0].args)


def format_parameters(function):
    """Return the parameter list of `function`, with defaults but without annotations or `self`."""
    parameters = inspect.signature(function).parameters.values()
    unannotated = [
        parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"
    ]
    return normalize_parameters(str(inspect.Signature(unannotated)))


def test_entries_include_every_package_export():
    assert {f"gatbench.{name}" for name in gatbench.__all__} <= {path for path, _, _ in ENTRIES}


def test_entry_pattern_matches_every_list_item():
    assert len(ENTRIES) == PAGE.read_text(encoding="utf-8").count("\n- ")


def test_entries_import_and_have_listed_parameters():
    for path, parameters, _ in ENTRIES:
        target = pkgutil.resolve_name(path)
        if parameters:
            assert normalize_parameters(parameters) == format_parameters(target), path
        else:
            assert inspect.isclass(target), f"{path} is a function, so its entry must list its parameters"


def test_entries_have_listed_attributes():
    for path, _, description in ENTRIES:
        for name in re.findall(r"`(\w+)`", description.partition("Attributes:")[2]):
            target = pkgutil.resolve_name(path)
            assert hasattr(target, name) or name in inspect.get_annotations(target), f"{path}.{name}"
