"""Downloads the published files into the data directory, and verifies their checksums."""

import hashlib
import os
from pathlib import Path

from gatbench.errors import GatbenchError, InputError, Unsupported
from gatbench.runtime.imports import import_required

TIMEOUT_SECONDS = (5, 30)  # seconds to connect, and between bytes
CHECKSUMS = dict(line.split()[::-1] for line in Path(__file__).with_name("checksums.sha256").read_text().splitlines())


class Unavailable(GatbenchError):
    """A data set with a known name is not on this machine and cannot be downloaded."""


def get_data_directory() -> Path:
    """Return the download directory: GATBENCH_DATA, or else `gatbench` in the user's cache directory."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("GATBENCH_DATA") or cache / "gatbench").expanduser()


def has_published_checksum(path: Path) -> bool:
    """Return whether the SHA-256 of `path` is that of the published file with the same name."""
    if path.name not in CHECKSUMS:
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == CHECKSUMS[path.name]


def fetch_file(url: str, directory: Path, dataset: str, synthetic_name: str) -> Path:
    """Download a published file atomically, unless it is already present.

    Args:
        url: The file's address.
        directory: The destination.
        dataset: The data set's name, for error messages.
        synthetic_name: The synthetic data set that error messages suggest instead.
    Returns:
        The path of the verified file.
    Raises:
        InputError: The file is present, and its checksum is wrong.
        Unavailable: The download is disabled or failed.
    """
    path = directory / url.rpartition("/")[2]
    if path.exists():
        if not has_published_checksum(path):
            raise InputError(
                f"{path} is not the published file: it is truncated or was changed (its SHA-256 differs). "
                "Delete it, and it will be downloaded again."
            )
        return path
    try:
        if os.environ.get("GATBENCH_OFFLINE", "").lower() not in ("", "0", "false", "no"):
            raise Unsupported("GATBENCH_OFFLINE forbids downloads")
        pooch = import_required("pooch", "pooch")
        pooch.get_logger().setLevel("WARNING")
        downloader = pooch.HTTPDownloader(progressbar=True, timeout=TIMEOUT_SECONDS)
        pooch.retrieve(url, CHECKSUMS[path.name], path.name, directory, downloader=downloader)
    except (Unsupported, OSError, ValueError) as error:
        raise Unavailable(
            f"{dataset} is not in {directory}, and {_describe_failure(error)}. Save {url} there, "
            "set GATBENCH_DATA to a directory that has it, pass the path of a copy, "
            f"or use the generated {synthetic_name}."
        ) from error
    return path


def _describe_failure(error: Exception) -> str:
    """Return a clause that states why the download failed."""
    error_type = type(error).__name__
    if isinstance(error, Unsupported):
        return str(error)
    if error_type in ("ValueError", "ChunkedEncodingError"):  # pooch: wrong checksum; requests: truncated
        return "the download was truncated or altered, so it was discarded"
    if error_type.endswith(("ConnectionError", "Timeout", "ProxyError")):
        return "the server cannot be reached"
    return f"the download failed ({error})"
