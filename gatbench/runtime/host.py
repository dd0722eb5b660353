"""Descriptions of the hardware and software that produced a result."""

import contextlib
import platform
import re
import subprocess
import tomllib
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from gatbench.runtime.dgl_installation import get_dgl_ffi

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
OPTIONAL_LIBRARIES = ("dgl", "torch_geometric", "numba", "triton")


def describe_host() -> dict[str, Any]:
    """Return the `hardware`, `versions` and `commit` columns of a result row."""
    memory_gib = psutil.virtual_memory().total / 2**30
    return {
        "hardware": f"{_get_processor_name()}, {psutil.cpu_count()} cores, {memory_gib:.0f} GiB",
        "versions": describe_versions(get_gatbench_version()),
        "commit": _get_commit_hash(),
    }


def describe_gpu(device: torch.device) -> str:
    """Return the `gpu` column of a result row: the model and total memory of the CUDA `device`."""
    properties = torch.cuda.get_device_properties(device)
    return f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB"


def _get_processor_name() -> str:
    """Return the CPU's model name, or its architecture if the system reports no model."""
    cpuinfo_path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*:\s*(.+)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else None
    return match[1].strip() if match else platform.processor() or platform.machine()


def describe_versions(gatbench_version: str) -> str:
    """Return the comma-separated names and versions of gatbench, Python and the installed libraries."""
    # torch's package metadata can omit the build suffix, such as "+cu132".
    versions = {"gatbench": gatbench_version, "python": platform.python_version(), "torch": torch.__version__}
    for library in OPTIONAL_LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    if "dgl" in versions:
        versions["dgl"] += f" ({get_dgl_ffi()} FFI)"
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def get_gatbench_version() -> str:
    """Return the version in the checkout's pyproject.toml, else in the package metadata, else "unknown"."""
    project_path = PACKAGE_DIRECTORY.parent / "pyproject.toml"  # a checkout need not be installed
    project = tomllib.loads(project_path.read_text()).get("project", {}) if project_path.exists() else {}
    if project.get("name") == "gatbench":
        return project["version"]
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version("gatbench")
    return "unknown"


def _get_commit_hash() -> str:
    """Return the checkout's HEAD commit, or "" outside a git checkout."""
    if not (PACKAGE_DIRECTORY.parent / ".git").exists():
        return ""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", str(PACKAGE_DIRECTORY), "rev-parse", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return ""
