"""Saving, resuming and loading checkpoints."""

import json
import shutil
import signal
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from gatbench import Graph
from gatbench.datasets import Dataset, Split, generate
from gatbench.errors import InputError
from gatbench.training import load_model, loop, train
from gatbench.training.checkpoint import Checkpoint
from gatbench.training.recipes import Recipe
from gatbench.variants import reference
from tests.training.helpers import assert_checkpoints_close

SMALL_RECIPE = Recipe("small", 4, (2, 1), 0.03, dropout=0.3, weight_decay=1e-3, patience=4)
STORED_DIRECTORY = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def dataset():
    return generate(30, 4, graphs=8, features=6, classes=3)


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": 2}, {"fanout": [2, 2], "batch_size": 50}, {"variant": "fused", "features": "sparse"}],
    ids=str,
)
def test_resumed_run_equals_uninterrupted_run_bitwise(dataset, options, tmp_path):
    options = {"variant": "reference", **options}
    train(dataset, recipe=SMALL_RECIPE, epochs=7, save=tmp_path / "uninterrupted", **options)
    train(dataset, recipe=SMALL_RECIPE, epochs=3, save=tmp_path / "interrupted", **options)
    assert train(dataset, recipe=SMALL_RECIPE, epochs=7, resume=tmp_path / "interrupted", **options).epochs[0] == 7
    assert_checkpoints_close(tmp_path / "uninterrupted", tmp_path / "interrupted")


@pytest.mark.parametrize("repeated_options", [{}, {"width": 4}], ids=str)
def test_resumed_run_uses_saved_recipe(dataset, repeated_options, tmp_path):
    dataset = replace(dataset, recipe="ppi")
    train(dataset, "reference", recipe="ppi", width=4, epochs=2, runs=2, save=tmp_path / "uninterrupted")
    train(dataset, "reference", recipe="ppi", width=4, epochs=1, runs=2, save=tmp_path / "interrupted")
    runs = train(dataset, "reference", epochs=2, runs=2, resume=tmp_path / "interrupted", **repeated_options)
    assert list(runs.recipe) == ["ppi-3x4x4"] * 2
    assert_checkpoints_close(tmp_path / "uninterrupted.seed1", tmp_path / "interrupted.seed1")
    with pytest.raises(InputError, match="'ppi-3x4x4', not 'ppi-3x4x5'"):
        train(dataset, "reference", width=5, runs=2, resume=tmp_path / "interrupted")


def test_interrupted_job_resumes_seeds_and_early_stopping_state(dataset, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loop, "SAVE_INTERVAL_SECONDS", 0)
    call_count, interrupt_at_call = 0, None

    def attend(*operands):
        nonlocal call_count
        if (call_count := call_count + 1) == interrupt_at_call:
            raise KeyboardInterrupt
        return reference.attend(*operands)

    options = {"recipe": replace(SMALL_RECIPE, learning_rate=0.2), "runs": 3}
    uninterrupted = train(dataset, attend, save=tmp_path / "uninterrupted.st", **options)
    call_count, interrupt_at_call = (
        0,
        4 * (uninterrupted.epochs[0] + uninterrupted.epochs[1]) - 4,
    )  # in the second seed's last epochs original_bytes early stopping
    with pytest.raises(KeyboardInterrupt):
        train(dataset, attend, save=tmp_path / "interrupted.st", **options)
    assert f"--resume {tmp_path / 'interrupted.st'}" in caplog.text
    assert Checkpoint.from_file(tmp_path / "interrupted.seed1.st").history.epochs_without_improvement == 2
    resumed = train(dataset, attend, resume=tmp_path / "interrupted.st", **options)
    assert resumed.drop(columns="seconds").equals(uninterrupted.drop(columns="seconds"))
    for seed in range(3):
        assert_checkpoints_close(tmp_path / f"uninterrupted.seed{seed}.st", tmp_path / f"interrupted.seed{seed}.st")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a file size interrupt_at_call")
def test_kill_during_save_preserves_previous_checkpoint(dataset, tmp_path):
    train(dataset, "reference", recipe=SMALL_RECIPE, epochs=2, save=(path := tmp_path / "run"))
    original_bytes = path.read_bytes()
    # The kernel kills the process when it has written half of the new file.
    script = f"""
import resource, signal, sys
from gatbench.training.checkpoint import Checkpoint
checkpoint = Checkpoint.from_file(sys.argv[1])
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({len(original_bytes) // 2},) * 2)
checkpoint.write_file(sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGXFSZ
    assert [file.stat().st_size for file in tmp_path.iterdir() if file != path] == [len(original_bytes) // 2]
    assert path.read_bytes() == original_bytes
    assert train(dataset, "reference", recipe=SMALL_RECIPE, epochs=3, resume=path).epochs[0] == 3


def test_checkpoint_of_different_run_is_not_overwritten_or_resumed(dataset, tmp_path):
    options = {"dataset": dataset, "variant": "reference", "recipe": SMALL_RECIPE, "epochs": 1}
    train(**options, save=(path := tmp_path / "run"))
    original_bytes = path.read_bytes()
    with pytest.raises(InputError, match="exists"):
        train(**options, save=path)
    changes = {
        "seed 0, not 1": {"seed": 1},
        "score 'gat'": {"score": "const"},
        "recipe 'small', not 'cora'": {"recipe": "cora"},
        "different data set": {"dataset": generate(30, 4, graphs=8, features=6, classes=3, seed=1)},
    }
    for message, change in changes.items():
        with pytest.raises(InputError, match=message):
            train(**options | change, resume=path)
    with pytest.raises(InputError, match="no checkpoint"):
        train(**options, resume=tmp_path / "missing")
    assert path.read_bytes() == original_bytes


def test_save_overwrites_only_checkpoint_without_epochs(dataset, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(dataset, lambda *_: 1 / 0, save=tmp_path / "run")
    assert train(dataset, "reference", epochs=1, save=tmp_path / "run").epochs[0] == 1
    (tmp_path / "notes").write_text("user content")
    with pytest.raises(InputError, match="exists"):
        train(dataset, "reference", epochs=1, save=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "user content"


def make_format_1_checkpoint(version=1):
    """Return the bytes of a format 1 checkpoint: a one-layer Const-GAT whose best weights swap two features."""
    recipe = {"name": "tiny", "width": 2, "heads": [1], "learning_rate": 0.01, "residual": False, "dropout": 0.0}
    recipe |= {"weight_decay": 0.0, "graphs_per_batch": None, "patience": 100, "max_epochs": 10000}
    settings = {"dataset": "three", "fingerprint": "f", "in_features": 2, "classes": 2, "recipe": recipe}
    settings |= {"score": "const", "variant": "reference", "seed": 0, "fanout": "", "batch_size": None}
    header = {
        "format_version": version,
        "settings": settings,
        "history": [[0.9, 0.1, 1.0], [0.8, 0.2, 1.0]],
        "timings": {"total": 100.0, "sampling": 0.0, "prepare": 0.0, "compute": 0.0},
    }
    tensors = {}
    for name, shape, best in (("layers.0.project.src.weight", [2, 2], [0, 1, 1, 0]), ("layers.0.bias", [2], [0, 0])):
        tensors[f"best/{name}"], tensors[f"adam/{name}/step"] = (shape, best), ([], [2])
        for key in (f"weights/{name}", f"adam/{name}/exp_avg", f"adam/{name}/exp_avg_sq"):
            tensors[key] = shape, [0.5] * len(best)
    index, payload = {"__metadata__": {"gatbench": json.dumps(header)}}, b""
    for key, (shape, values) in tensors.items():
        index[key] = {"dtype": "F32", "shape": shape, "data_offsets": [len(payload), len(payload) + 4 * len(values)]}
        payload += struct.pack(f"<{len(values)}f", *values)
    text = json.dumps(index).encode()
    return struct.pack("<Q", len(text)) + text + payload


def test_format_1_checkpoint_without_optional_keys_loads_and_resumes(tmp_path):
    (path := tmp_path / "run").write_bytes(make_format_1_checkpoint())
    graph, x = Graph([], [], 3), torch.tensor([[1.0, 2], [4, 3], [5, 6]])
    assert load_model(path, "reference")(graph, x).equal(x.flip(1))
    dataset = Dataset("three", "arxiv", graph, x, torch.tensor([0, 1, 0]), 2, Split(*torch.arange(3)[:, None]), "f")
    run = train(dataset, "reference", "const", recipe=Recipe("tiny", 2, (1,), 0.01), epochs=3, resume=path).iloc[0]
    assert (run.epochs, run.best_epoch, run.test) == (3, 1, 1.0) and run.seconds > 100
    assert Checkpoint.from_file(path).adam["layers.0.bias/step"] == 3


def test_released_checkpoint_loads_and_resumes_to_released_result(dataset, tmp_path):
    """The stored files are one run of the first release, with the reference variant, after 3 and after 6 epochs."""
    shutil.copy(STORED_DIRECTORY / "format1_epoch3.safetensors", path := tmp_path / "run")
    stored = Checkpoint.from_file(path)
    assert stored.settings.recipe == Recipe("stored", 2, (2, 1), 0.03, weight_decay=1e-3, graphs_per_batch=2)
    is_correct = load_model(path, "reference")(dataset.graph, dataset.features).argmax(1) == dataset.labels
    expected_accuracy = stored.history.epochs[stored.history.best_epoch - 1].validation_metric
    assert is_correct[dataset.split.validation].double().mean() == pytest.approx(expected_accuracy)

    run = train(dataset, "reference", epochs=6, resume=path).iloc[0]
    assert run.epochs == 6 and run.seconds > stored.timings.total
    assert_checkpoints_close(path, STORED_DIRECTORY / "format1_epoch6.safetensors", rtol=1e-4, atol=1e-5)


def test_checkpoint_with_sampled_fingerprint_resumes_and_stores_full_fingerprint(dataset, tmp_path):
    train(replace(dataset, fingerprint="sampled"), "reference", recipe=SMALL_RECIPE, epochs=1, save=tmp_path / "run")
    runs = train(replace(dataset, sampled_fingerprint="sampled"), "reference", epochs=2, resume=tmp_path / "run")
    assert runs.fingerprint[0] == Checkpoint.from_file(tmp_path / "run").settings.fingerprint == dataset.fingerprint


def test_resume_beyond_epoch_limit_reports_completed_epochs_as_limit(dataset, tmp_path):
    expected = train(dataset, "reference", recipe=SMALL_RECIPE, epochs=4, save=tmp_path / "run")
    actual = train(dataset, "reference", epochs=2, resume=tmp_path / "run")
    assert actual.max_epochs[0] == 4 and actual.equals(expected)


def test_load_model_rejects_pickles_corrupt_files_and_newer_formats(tmp_path):
    class FileCreatingPickle:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    torch.save(FileCreatingPickle(), path := tmp_path / "run")
    for content in (
        path.read_bytes(),
        b"",
        make_format_1_checkpoint()[:-5],
        make_format_1_checkpoint().replace(b"gatbench", b"someone2"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match="not a gatbench checkpoint"):
            load_model(path)
    assert not (tmp_path / "unpickled").exists()
    path.write_bytes(make_format_1_checkpoint(version=2))
    with pytest.raises(InputError, match="format 2"):
        load_model(path)
