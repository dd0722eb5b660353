"""Atomic writes and file locks."""

import os

import pytest
from filelock import Timeout

from gatbench.runtime.files import lock_file, write_atomically


def test_write_atomically_creates_parents_and_follows_symlink(tmp_path):
    target_path, link_path = tmp_path / "new/rows.csv", tmp_path / "link.csv"
    link_path.symlink_to(target_path)
    write_atomically(link_path, "é")
    assert link_path.is_symlink() and target_path.read_bytes() == b"\xc3\xa9"


def test_write_atomically_keeps_previous_content_on_failure(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    path = tmp_path / "rows.csv"
    path.write_text("previous")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, "new")
    assert path.read_text() == "previous" and list(tmp_path.iterdir()) == [path]


def test_lock_file_excludes_only_paths_of_same_file(tmp_path):
    (tmp_path / "link.csv").symlink_to(tmp_path / "rows.csv")
    with lock_file(tmp_path / "rows.csv"), lock_file(tmp_path / "other.csv").acquire(timeout=0), pytest.raises(Timeout):
        lock_file(tmp_path / "link.csv").acquire(timeout=0)
