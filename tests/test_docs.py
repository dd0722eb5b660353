"""Every `python` and `sh` example in the docs runs as written, and every relative link has a target."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A small default budget: beside other tests, no measurement reaches its precision, and each would use all of it.
COMMAND_SCRIPT = f"""#!{sys.executable}
from gatbench.cli import main

if __name__ == "__main__":
    main(default_map=dict.fromkeys(["compare", "sweep"], dict(budget=0.3)))
"""


def extract_examples(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.fixture
def checkout_environment(tmp_path_factory):
    """Environment variables with which `python` and `gatbench` run this checkout, whether or not it is installed."""
    script_directory = tmp_path_factory.mktemp("bin")
    script = script_directory / "gatbench"
    script.write_text(COMMAND_SCRIPT)
    script.chmod(0o755)
    search_path = os.pathsep.join([str(script_directory), str(Path(sys.executable).parent), os.environ["PATH"]])
    return os.environ | {"PATH": search_path, "PYTHONPATH": str(ROOT)}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_examples(page, "(?:sh|python)")], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, checkout_environment):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for interpreter, language in ((["bash", "-ec"], "sh"), ([sys.executable, "-c"], "python")):
        command = [*interpreter, extract_examples(page, language)]
        result = subprocess.run(command, cwd=tmp_path, env=checkout_environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
