"""Inspection and installation of DGL, without importing it.

DGL has no wheel for CPython after 3.12. `libdgl` is a plain C library, so only the Cython module of its foreign
function interface (FFI) depends on the Python version. The installer recompiles that module and retags the wheel.
"""

import logging
import os
import shlex
import subprocess
import sys
import sysconfig
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.tags import sys_tags

from gatbench.errors import GatbenchError
from gatbench.runtime.imports import INSTALL_DGL_COMMAND

logger = logging.getLogger(__name__)

DGL_VERSION = "2.1.0"  # dgl_abi.h declares this version's C ABI
ABI_HEADER = Path(__file__).with_name("dgl_abi.h")
FFI_MODULE = "_ffi/_cy3/core"


def get_dgl_ffi() -> str:
    """Return the FFI that the installed DGL uses: "cython", or "ctypes", whose calls are slower."""
    directory = _find_dgl_directory()
    is_compiled = directory and any((directory / f"{FFI_MODULE}{suffix}").exists() for suffix in EXTENSION_SUFFIXES)
    return "cython" if is_compiled and os.environ.get("DGL_FFI") != "ctypes" else "ctypes"


def install_dgl() -> str:
    """Install DGL's CPU build and its dependencies into the running Python's environment.

    An installed DGL, which may be a CUDA build, is kept. The exception is version 0.1.x, which `pip install dgl`
    selects on a Python that has no newer wheel. If the FFI module cannot be compiled, DGL is installed without it.

    Returns:
        A message with the version that was installed, or the directory of the existing DGL.

    Raises:
        GatbenchError: If downloading, repacking or installing the wheel fails.
    """
    installed_version = next((distribution.version for distribution in metadata.distributions(name="dgl")), "")
    if (directory := _find_dgl_directory()) and not installed_version.startswith("0.1."):
        return f"DGL is already installed in {directory}, with the {get_dgl_ffi()} FFI. Nothing was changed."
    with TemporaryDirectory() as build_directory:
        wheel_path = _download_wheel(Path(build_directory))
        if sys.version_info >= (3, 13):
            _rebuild_wheel(wheel_path)
        logger.info("Installing DGL and its dependencies.")
        # By name, because `pip freeze` would otherwise report the wheel's temporary path.
        _run_module("pip", "install", f"--find-links={build_directory}", f"dgl=={DGL_VERSION}")
    return f"Installed DGL {DGL_VERSION}."


def _find_dgl_directory() -> Path | None:
    """Return the directory of the `dgl` package, or None. A directory without `__init__.py` does not count."""
    spec = find_spec("dgl")
    return Path(spec.origin).parent if spec and spec.origin else None


def _download_wheel(output_directory: Path) -> Path:
    """Download DGL's CPython 3.12 wheel for this platform into the empty `output_directory`, and return its path."""
    logger.info("Downloading DGL %s.", DGL_VERSION)
    options = ("--no-deps", "--only-binary=:all:", "--python-version=3.12", f"--dest={output_directory}")
    _run_module("pip", "download", *options, f"dgl=={DGL_VERSION}")
    (wheel_path,) = output_directory.glob("*.whl")
    return wheel_path


def _rebuild_wheel(wheel_path: Path) -> None:
    """Replace the CPython 3.12 wheel at `wheel_path` with one for the running Python, in the same directory."""
    build_directory = wheel_path.parent
    _run_module("wheel", "unpack", f"--dest={build_directory}", wheel_path)
    wheel_path.unlink()
    wheel_root = build_directory / f"dgl-{DGL_VERSION}"
    for extension_path in (wheel_root / "dgl").glob(f"{FFI_MODULE}.*"):
        extension_path.unlink()
    _compile_ffi(wheel_root / "dgl", build_directory / "include")
    tag = next(iter(sys_tags()))
    metadata_path = wheel_root / f"dgl-{DGL_VERSION}.dist-info/WHEEL"
    metadata_path.write_text(metadata_path.read_text().replace("cp312-cp312", f"{tag.interpreter}-{tag.abi}"))
    _run_module("wheel", "pack", f"--dest-dir={build_directory}", wheel_root)


def _compile_ffi(package_directory: Path, include_directory: Path) -> None:
    """Compile the wheel's Cython-generated `core.cpp`. On failure, log a warning and leave no extension module."""
    logger.info("Compiling DGL's Cython FFI.")
    # The wheel omits the three headers that core.cpp includes. ABI_HEADER has their declarations.
    header_directory = include_directory / "dgl/runtime"
    header_directory.mkdir(parents=True)
    for name in ("c_runtime_api.h", "c_object_api.h", "dlpack_convert.h"):
        (header_directory / name).touch()
    output_path = package_directory / f"{FFI_MODULE}{EXTENSION_SUFFIXES[0]}"
    try:
        _run_command(
            *shlex.split(os.environ.get("CXX", "c++")),
            *("-std=c++17", "-O2", "-DNDEBUG", "-fwrapv", "-w", "-shared", "-fPIC"),
            *("-include", ABI_HEADER, f"-I{include_directory}", f"-I{sysconfig.get_path('include')}"),
            *(package_directory / "_ffi/_cython/core.cpp", f"-L{package_directory}", "-ldgl", "-o", output_path),
        )
        # DGL silently falls back to ctypes if the module does not load, and get_dgl_ffi would then be wrong.
        load_script = "import ctypes, sys; [ctypes.CDLL(path) for path in sys.argv[1:]]"
        _run_command(sys.executable, "-P", "-c", load_script, package_directory / "libdgl.so", output_path)
    except GatbenchError as error:
        output_path.unlink(missing_ok=True)
        logger.warning(
            "%s\nDGL will use its slower ctypes FFI. To use the Cython FFI, install a C++ compiler and the Python "
            "headers, then run: pip uninstall dgl && %s",
            error,
            INSTALL_DGL_COMMAND,
        )


def _run_module(module: str, *arguments: str | Path) -> None:
    """Run `python -m module` in this environment. `-P` stops the working directory from shadowing the module."""
    _run_command(sys.executable, "-P", "-m", module, *arguments)


def _run_command(*arguments: str | Path) -> None:
    """Run a command silently, or raise GatbenchError with its output."""
    command = [str(argument) for argument in arguments]
    try:
        subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    except OSError as error:
        raise GatbenchError(f"Cannot run {command[0]}: {error.strerror}.") from error
    except subprocess.CalledProcessError as error:
        raise GatbenchError(
            f"{shlex.join(command)} exited with status {error.returncode}:\n{error.output.strip()}"
        ) from error
