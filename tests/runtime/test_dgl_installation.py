"""`gatbench install-dgl` in an empty virtual environment, with local mock wheels in place of the package index."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest

from gatbench.runtime import dgl_installation
from gatbench.runtime.host import describe_host
from gatbench.runtime.imports import CUDA_DGL, import_dgl

ROOT = Path(__file__).resolve().parents[2]
PLATFORM_TAG = sysconfig.get_platform().replace("-", "_").replace(".", "_")
needs_compiler = pytest.mark.skipif(not shutil.which("c++") or sys.platform != "linux", reason="needs c++ on Linux")


def write_wheel(directory, name, version, tag="py3-none-any", requirement=""):
    info_directory = f"{name}-{version}.dist-info"
    requirement_line = f"Requires-Dist: {requirement}\n" if requirement else ""
    source_directory = directory / "source" / f"{name}-{version}"
    files = {
        f"{name}/__init__.py": "",
        f"{name}/_ffi/_cy3/core.cpython-311-x86_64-linux-gnu.so": "",
        f"{info_directory}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requirement_line}",
        f"{info_directory}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
    }
    for relative_path, content in files.items():
        (source_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (source_directory / relative_path).write_text(content)
    command = [sys.executable, "-m", "wheel", "pack", f"--dest-dir={directory}", source_directory]
    subprocess.run(command, check=True, capture_output=True)


class VirtualEnvironment:
    """An environment with only the installer's dependencies, whose pip installs only from `wheel_directory`."""

    def __init__(self, directory):
        venv.create(directory / "venv", symlinks=True)
        self.directory, self.wheel_directory = directory, directory / "wheels"
        self.wheel_directory.mkdir()
        (self.site_packages,) = directory.glob("venv/lib/python*/site-packages")
        for name in ("click", "gatbench", "packaging", "pip", "wheel"):
            (self.site_packages / name).symlink_to(Path(find_spec(name).origin).parent)

    def run_module(self, *arguments):
        variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.wheel_directory), "PIP_CONFIG_FILE": os.devnull}
        variables |= {"PYTHONPATH": "", "CXX": "missing-compiler"}
        command = [self.directory / "venv/bin/python", "-m", *arguments]
        return subprocess.run(command, cwd=self.directory, env=os.environ | variables, capture_output=True, text=True)

    def add_dgl(self, version):
        write_wheel(self.directory, "dgl", version)
        with zipfile.ZipFile(self.directory / f"dgl-{version}-py3-none-any.whl") as wheel:
            wheel.extractall(self.site_packages)

    def get_versions(self):
        return {item.name: item.version for item in metadata.distributions(path=[str(self.site_packages)])}


@pytest.fixture
def environment(tmp_path):
    return VirtualEnvironment(tmp_path)


def test_install_dgl_replaces_obsolete_version_and_installs_dependencies(environment):
    environment.add_dgl("0.1.3")
    write_wheel(environment.wheel_directory, "dgl", "2.1.0", f"cp312-cp312-{PLATFORM_TAG}", "dependency")
    write_wheel(environment.wheel_directory, "dependency", "1.0")
    result = environment.run_module("gatbench", "install-dgl")
    assert (result.returncode, result.stdout) == (0, "Installed DGL 2.1.0.\n"), result.stderr
    assert environment.get_versions() == {"dgl": "2.1.0", "dependency": "1.0"}
    assert "dgl==2.1.0" in environment.run_module("pip", "freeze").stdout.split()
    if sys.version_info >= (3, 13):
        assert "Cannot run missing-compiler" in result.stderr and "slower ctypes FFI" in result.stderr
        assert list(environment.site_packages.glob("dgl/_ffi/_cy3/core.*")) == []


def test_install_dgl_keeps_cuda_build(environment):
    environment.add_dgl("2.4.0+cu124")
    result = environment.run_module("gatbench", "install-dgl")
    assert result.returncode == 0 and "already installed" in result.stdout
    assert environment.get_versions() == {"dgl": "2.4.0+cu124"}


def test_install_dgl_without_wheel_exits_2_with_pip_message(environment):
    (environment.directory / "dgl").mkdir()  # importable as a namespace package, but not an installed DGL
    result = environment.run_module("gatbench", "install-dgl")
    assert result.returncode == 2
    assert "No matching distribution found for dgl==2.1.0" in result.stderr and "Traceback" not in result.stderr


def test_cuda_dgl_command_replaces_cpu_build(environment):
    environment.add_dgl("2.1.0")
    write_wheel(environment.wheel_directory, "dgl", "2.4.0+cu124")
    arguments = shlex.split(CUDA_DGL.partition(" (")[0])
    environment.run_module(*(environment.wheel_directory if "://" in argument else argument for argument in arguments))
    assert environment.get_versions() == {"dgl": "2.4.0+cu124"}


@pytest.fixture
def dgl_copy(tmp_path, monkeypatch):
    """A package directory with the installed DGL's library and Cython source, but no compiled FFI module."""
    if metadata.version("dgl") != dgl_installation.DGL_VERSION:
        pytest.skip("dgl_abi.h describes another version of DGL")
    installed_directory, directory = Path(find_spec("dgl").origin).parent, tmp_path / "dgl"
    (directory / "_ffi/_cy3").mkdir(parents=True)
    (directory / "libdgl.so").symlink_to(installed_directory / "libdgl.so")
    shutil.copytree(installed_directory / "_ffi/_cython", directory / "_ffi/_cython")
    monkeypatch.setattr(dgl_installation, "_find_dgl_directory", lambda: directory)
    monkeypatch.delenv("DGL_FFI", raising=False)
    return directory


@needs_compiler
def test_compile_ffi_builds_loadable_module_from_real_source(dgl_copy, tmp_path):
    assert dgl_installation.get_dgl_ffi() == "ctypes"
    dgl_installation._compile_ffi(dgl_copy, tmp_path / "include")
    assert dgl_installation.get_dgl_ffi() == "cython"


@needs_compiler
def test_compile_ffi_removes_module_that_does_not_load(dgl_copy, tmp_path, caplog):
    (dgl_copy / "_ffi/_cython/core.cpp").write_text("extern int undefined_value; int* pointer = &undefined_value;")
    dgl_installation._compile_ffi(dgl_copy, tmp_path / "include")
    assert dgl_installation.get_dgl_ffi() == "ctypes"
    assert "undefined symbol: undefined_value" in caplog.text


def test_describe_host_records_ffi_in_use_and_torch_build(monkeypatch):
    import torch

    ffi = "cython" if "_cy3" in import_dgl()._ffi.function._FunctionBase.__module__ else "ctypes"
    versions = describe_host()["versions"].split(", ")
    assert f"dgl {metadata.version('dgl')} ({ffi} FFI)" in versions and f"torch {torch.__version__}" in versions
    monkeypatch.setenv("DGL_FFI", "ctypes")
    assert "(ctypes FFI)" in describe_host()["versions"]


def test_package_data_includes_abi_header():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["*"]
    assert any(dgl_installation.ABI_HEADER.match(pattern) for pattern in patterns)
