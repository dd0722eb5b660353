"""The asv environment that lets `asv run` work on a fresh clone, without machine prompts, downloads or builds."""

import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path
from typing import Any

from asv.environment import Environment, EnvironmentUnavailable
from asv.machine import Machine, MachineCollection
from asv.util import UserError

import gatbench
from gatbench.tracking.plugin import import_guard
from gatbench.tracking.plugin.discovery import load_config
from gatbench.tracking.sources import is_gatbench_repository

GUARD_MODULE = "gatbench_import_guard"


def register_machine() -> None:
    """Register this machine with default values, like `asv machine --yes`, unless it is registered."""
    machine_name = Machine.get_unique_machine_name()
    try:
        MachineCollection.load(machine_name)
    except UserError:
        MachineCollection.save(machine_name, Machine.get_defaults())


class SharedEnvironment(Environment):
    """Imports the repository's packages from asv's checkout of the commit, and the others from asv's own Python.

    All commits therefore use the same torch and DGL, which may be CUDA builds that pip would not select.

    Args:
        conf: asv's configuration.
        python: The Python version, as "X.Y".
        requirements: The package versions from asv's `matrix`.
        tagged_env_vars: The environment variables from asv's `matrix`.

    Raises:
        EnvironmentUnavailable: `python` is not the running version, or `requirements` is not empty.
    """

    tool_name = "shared"

    def __init__(self, conf: Any, python: str, requirements: dict[str, str], tagged_env_vars: dict[Any, str]) -> None:
        if python != sysconfig.get_python_version() or requirements:
            raise EnvironmentUnavailable(
                f'environment_type="shared" requires python={sysconfig.get_python_version()} and no requirements, '
                f"got {python=} and {requirements=}. Run asv in an environment that has these versions."
            )
        self._python, self._requirements = python, requirements
        super().__init__(conf, python, requirements, tagged_env_vars)

    def check_presence(self) -> bool:
        """Return False, so that asv recreates the environment: that is fast, and the host's paths may have changed."""
        return False

    def _setup(self) -> None:
        """Create a virtual environment whose import path is the checkout, followed by the host's site-packages."""
        venv.create(self._path, symlinks=os.name != "nt")
        host_directories = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
        # The checkout is first, so that it shadows an installed copy of the repository's packages.
        lines = [os.path.join(self._build_root, path) for path in load_config().import_paths]
        lines += [f"import site; site.addsitedir({path!a})" for path in host_directories]
        site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": self._path}))
        if not is_gatbench_repository(Path.cwd()):
            package_directory = Path(gatbench.__file__).resolve().parent
            (site_packages / "gatbench").symlink_to(package_directory)  # this copy, however it is installed
            shutil.copy(import_guard.__file__, site_packages / f"{GUARD_MODULE}.py")
            allowed_directories = [self._path, str(package_directory), sys.base_prefix, *host_directories]
            lines.append(
                f"import {GUARD_MODULE} as guard; guard.install_guard({os.getcwd()!a}, {allowed_directories!a})"
            )
        (site_packages / "shared.pth").write_text("\n".join(lines) + "\n")

    def run(self, args: list[str], **kwargs: Any) -> Any:
        """Run the environment's Python with `args`, and return the result of `asv.util.check_output(**kwargs)`."""
        return self.run_executable("python", args, **kwargs)
