from pathlib import Path

import pytest

from gatbench.tracking.sources import run_git


@pytest.fixture
def commit_files(tmp_path, monkeypatch):
    """Makes a new repository the working directory. Returns a function that writes files and commits them."""
    (repository := tmp_path / "my repository").mkdir()
    monkeypatch.chdir(repository)
    run_git(repository, "init")

    def write_and_commit(files, directory=repository):
        for name, text in files.items():
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, name).write_text(text)
        run_git(directory, "add", "--all")
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        run_git(directory, *identity, "commit", "--no-gpg-sign", "--message=change")

    return write_and_commit
