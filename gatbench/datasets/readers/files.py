"""Opens input files as text, rejects pickles, and converts library exceptions to InputError."""

import bz2
import codecs
import csv
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from gatbench.errors import GatbenchError, InputError

DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle", ".gpickle", ".p", ".joblib")
_READ_ERRORS = (ValueError, KeyError, EOFError, OSError, csv.Error, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def open_text(path: Path) -> TextIO:
    """Open a text file as UTF-8, or as UTF-16 if it has that byte-order mark.

    Args:
        path: The file. It is decompressed if its suffix is in DECOMPRESSORS.
    Returns:
        A text stream. Invalid bytes become backslash escapes, so that ids in other encodings stay distinct.
    """
    open_file = DECOMPRESSORS.get(path.suffix.lower(), open)
    with open_file(path, "rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return open_file(path, "rt", encoding="utf-16" if is_utf16 else "utf-8-sig", errors="backslashreplace")


@contextmanager
def convert_read_errors(path: Path) -> Iterator[None]:
    """Convert the parsing and I/O exceptions of a `with` block to InputError.

    Args:
        path: The file or directory that the block reads.
    Raises:
        InputError: `path` does not exist, is a pickle, or cannot be parsed.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.suffix.lower() in PICKLE_SUFFIXES and path.is_file():
        raise InputError(
            f"{path} is a pickle, and opening one can run code. Load it yourself and pass the object to "
            "gatbench.load_dataset, or save it as text, .npy or .npz."
        )
    try:
        yield
    except GatbenchError:
        raise
    except _READ_ERRORS as error:
        raise InputError(f"{path} is corrupt, truncated or in another format: {error}") from error
