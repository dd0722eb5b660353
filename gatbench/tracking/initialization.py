"""Creates the files that make asv track a repository. An existing file is never changed."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gatbench.errors import InputError
from gatbench.tracking.config import CONFIG_FILE, TrackingConfig, check_settings

PLUGIN = ".gatbench.tracking.plugin"  # asv imports a name with a leading dot, and searches its own plug-ins otherwise
ASV_CONFIG_FILES = ("asv.conf.json", "asv.conf.jsonc")
SECOND_ASV_CONFIG_FILE = "asv.gatbench.json"  # for a repository that already has an asv suite
RESULTS_DIRECTORY = ".asv"
# Omits the user name and password that an HTTPS remote may contain.
HOSTED_REMOTE = re.compile(r"(?:\w+://)?(?:[^/]*@)?(github\.com|gitlab\.com|codeberg\.org)[:/]([\w./-]+?)(?:\.git)?/?")

SETTING_COMMENTS = {
    "variants": "Built-in names and [NAME=]path/to/kernel.py:attend. Unset: each file in git that defines `attend`,\n"
    "# and the installed baselines.",
    "models": "[NAME=]path/to/model.py:build, where build() returns (model, inputs).",
    "datasets": "Names or paths. The names that end in -like are generated, and need no network.",
    "stages": "attention, attention_forward, layer, inference, train. Models run inference and train.",
    "scores": "gat, gatv2, dot, const, mlp.",
    "dtypes": "float32, float64, float16, bfloat16.",
    "edge_features": "Numbers of features of each edge.",
    "devices": "A device that the machine lacks is skipped.",
    "import_paths": "The directories from which each commit's packages are imported.",
    "budget": "Seconds for each case.",
    "threads": "CPU threads. Unset: chosen from the system load by each asv command.",
}
EXAMPLE_VALUES = {
    "variants": ["kernel.py:attend", "fused", "dgl"],
    "models": ["model.py:build"],
    "budget": 6,
    "threads": 4,
}


class TrackingFiles(NamedTuple):
    """The result of `initialize_tracking`.

    Attributes:
        asv_config_path: asv's configuration file.
        created_paths: The files that did not exist before.
    """

    asv_config_path: Path
    created_paths: list[Path]


def initialize_tracking(repository: Path, settings: Mapping[str, Any], remote_url: str = "") -> TrackingFiles:
    """Create `gatbench.toml` and asv's configuration, unless they exist.

    Args:
        repository: The root of the working tree.
        settings: Values for fields of `TrackingConfig`.
        remote_url: The URL of the repository's git remote, from which the site's links to commits are derived.

    Raises:
        InputError: A setting is invalid, `settings` is not empty and `gatbench.toml` exists, or both names for asv's
            configuration are taken by other files. Nothing is written.
    """
    config_path, settings = repository / CONFIG_FILE, check_settings(settings)
    if settings and os.path.lexists(config_path):
        raise InputError(f"{config_path} exists, and is never overwritten. Set {', '.join(settings)} in that file.")
    asv_config_path = _choose_asv_config_path(repository)
    # `asv publish` deletes html_dir, so it must not be the directory of another suite.
    has_other_suite = asv_config_path.name == SECOND_ASV_CONFIG_FILE or any(
        (repository / RESULTS_DIRECTORY / name).exists() for name in ("env", "results", "html")
    )
    directory = f"{RESULTS_DIRECTORY}/gatbench" if has_other_suite else RESULTS_DIRECTORY
    contents = {
        config_path: _render_config(settings),
        asv_config_path: _render_asv_config(repository.name, remote_url, directory),
    }
    return TrackingFiles(asv_config_path, [path for path, text in contents.items() if _create_file(path, text)])


def create_results_directory(repository: Path) -> None:
    """Create `.asv` in `repository`, ignored by git, unless it exists."""
    with contextlib.suppress(FileExistsError):
        (repository / RESULTS_DIRECTORY).mkdir()
        _create_file(repository / RESULTS_DIRECTORY / ".gitignore", "*\n")


def _choose_asv_config_path(repository: Path) -> Path:
    """Return the asv configuration that loads the plug-in, or else a free path that does not hide another suite's."""
    paths = [repository / name for name in (*ASV_CONFIG_FILES, SECOND_ASV_CONFIG_FILE)]
    for path in paths:
        if path.is_file() and PLUGIN.encode() in path.read_bytes():
            return path
    if not any(os.path.lexists(repository / name) for name in ASV_CONFIG_FILES):
        return paths[0]
    if os.path.lexists(paths[-1]):
        raise InputError(f"{paths[-1]} exists, and does not list {PLUGIN!r} in plugins. Rename it.")
    return paths[-1]


def _create_file(path: Path, text: str) -> bool:
    """Write `text` to `path` and return True, or return False if `path` exists."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True


def _render_config(settings: Mapping[str, Any]) -> str:
    """Return the text of `gatbench.toml`. A setting without a value is commented out."""
    values = vars(TrackingConfig(**settings))
    sections = [
        "# The cases that `asv run` measures at each commit. Paths are relative to this file.\n"
        "# An environment variable such as GATBENCH_STAGES=train,inference overrides a setting for one command."
    ]
    for name, comment in SETTING_COMMENTS.items():
        # JSON's strings, numbers and arrays are also valid TOML.
        value = json.dumps(values[name] or EXAMPLE_VALUES[name], ensure_ascii=False)
        sections.append(f"# {comment}\n{'' if values[name] else '# '}{name} = {value}")
    return "\n\n".join(sections) + "\n"


def _render_asv_config(project: str, remote_url: str, directory: str) -> str:
    """Return the text of asv's configuration, which stores its environment, results and site in `directory`."""
    match = HOSTED_REMOTE.fullmatch(remote_url)
    url = f"https://{match[1]}/{match[2]}" if match else ""
    config = {
        "version": 1,
        "project": project,
        **({"project_url": url, "show_commit_url": f"{url}/commit/"} if url else {}),
        "repo": ".",
        "branches": ["HEAD"],
        "plugins": [PLUGIN],
        "environment_type": "shared",
        "build_command": [],
        "install_command": [],
        "uninstall_command": [],
        "launch_method": "forkserver",
        **{f"{name}_dir": f"{directory}/{name}" for name in ("env", "results", "html")},
    }
    lines = [f"    {json.dumps(name)}: {json.dumps(value)}" for name, value in config.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"
