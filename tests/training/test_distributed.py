"""Training with two ranks on the loopback interface. Each rank runs this file as a script."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gatbench.datasets import Split, generate
from gatbench.errors import GatbenchError, InputError
from gatbench.training import train
from gatbench.training.batches import SampledBlockLoader, WholeGraphLoader
from gatbench.training.checkpoint import Checkpoint
from gatbench.training.distributed import join_process_group
from gatbench.training.recipes import Recipe

SMALL_RECIPE = Recipe("small", 4, (2, 1), 0.03)
CRASHING_KERNEL = """
import itertools, os, signal
from gatbench.variants import reference

call_counter = itertools.count()

def attend(graph, src_terms, dst_terms, values, score, dropout):
    if dropout and next(call_counter) == 4 and os.environ.get("RANK") == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return reference.attend(graph, src_terms, dst_terms, values, score, dropout)
"""


def run_torchrun(output_directory, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "TMPDIR": str(output_directory)}
    command = [*launcher, f"--master-port={port}", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def make_uneven_dataset():
    """Return a data set with 57 training nodes, distributed unevenly over five graphs, and one validation node."""
    dataset = generate(20, 4, graphs=9, features=6, classes=3)
    nodes = torch.cat([20 * graph + torch.arange(count) for graph, count in enumerate((20, 3, 11, 16, 7))])
    return replace(dataset, split=Split(nodes, dataset.split.validation[:1], dataset.split.test[:-1]))


def compute_gradients_and_logits(context):
    """Return one epoch's gradients and the logits. Each loader has a step with one item, so rank 1's shard is empty."""
    dataset, results = make_uneven_dataset(), {}
    loaders = {
        "graphs": WholeGraphLoader(dataset, 2, False, context),
        "sampled": SampledBlockLoader(dataset, (-1, -1), 7, False, context),
    }
    for name, loader in loaders.items():
        torch.manual_seed(0)
        model = SMALL_RECIPE.make_model(6, 3, "reference")
        distributed_model = context.wrap_model(model)
        for step, batch in enumerate(loader.iterate_batches(np.random.default_rng(0))):
            model.zero_grad()
            batch.compute_weighted_loss(distributed_model).backward()
            results[f"{name} {step}"] = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        for split in ("validation", "test"):
            results[f"{name} {split}"] = loader.predict_split(model, split)[0].detach()
    return results


def run_rank(output_directory):
    torch.distributed.init_process_group("gloo")
    with join_process_group("cpu") as context:
        save_file(compute_gradients_and_logits(context), output_directory / f"rank{context.rank}")
    dataset = make_uneven_dataset()
    options = {"variant": "reference", "recipe": replace(SMALL_RECIPE, dropout=0.3), "fanout": [2, 2], "batch_size": 7}
    train(dataset, epochs=4, save=output_directory / "uninterrupted", out=output_directory / "runs.jsonl", **options)
    train(dataset, epochs=2, save=output_directory / "interrupted", **options)
    train(dataset, epochs=4, resume=output_directory / "interrupted", **options)
    with pytest.raises(InputError, match="cannot be split"):
        train(dataset, "reference")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def rank_output_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("distributed")
    result = run_torchrun(output_directory, __file__, output_directory)
    assert result.returncode == 0, result.stderr
    return output_directory


def test_two_ranks_match_single_process_on_uneven_batches(rank_output_directory):
    with join_process_group("cpu") as context:
        expected = compute_gradients_and_logits(context)
    assert len(expected) == 3 + 9 + 4
    for rank in range(2):
        torch.testing.assert_close(load_file(rank_output_directory / f"rank{rank}"), expected, rtol=1e-5, atol=1e-6)


def test_two_ranks_resume_bitwise_and_write_one_row(rank_output_directory):
    uninterrupted, interrupted = (
        Checkpoint.from_file(rank_output_directory / name) for name in ("uninterrupted", "interrupted")
    )
    assert len(uninterrupted.history.epochs) == 4
    torch.testing.assert_close(interrupted.weights, uninterrupted.weights, rtol=0, atol=0)
    assert json.loads((rank_output_directory / "runs.jsonl").read_text())["processes"] == 2


def test_killed_rank_ends_job_with_message_and_checkpoint(tmp_path):
    (kernel := tmp_path / "kernel.py").write_text(CRASHING_KERNEL)
    command = ["-m", "gatbench", "train", "cora-like", "--variant", kernel, "--fanout", "2,2", "--epochs", 3]
    failed_job = run_torchrun(tmp_path, *command)
    assert failed_job.returncode != 0 and not failed_job.stdout
    assert "another process of" in failed_job.stderr
    path = re.search(r"Training was interrupted.* --resume (.*)", failed_job.stderr)[1]
    assert len(Checkpoint.from_file(path).history.epochs) >= 1

    resumed = run_torchrun(tmp_path, *command, "--resume", path, "--format", "json")
    assert resumed.returncode == 0, resumed.stderr
    assert [(row["epochs"], row["processes"]) for row in json.loads(resumed.stdout)] == [(3, 2)]
    assert resumed.stderr.count("2,708 nodes") == 1


def test_sigterm_after_lost_connection_is_ignored_once(monkeypatch):
    received = []
    for name, return_value in {"is_initialized": True, "get_rank": 0, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda return_value=return_value: return_value)
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: received.append("signal"))
    try:
        with pytest.raises(GatbenchError, match="Lost the connection"), join_process_group("cpu"):
            raise RuntimeError("[gloo] Connection closed by peer")
        signal.raise_signal(signal.SIGTERM)
        assert received == []
        signal.raise_signal(signal.SIGTERM)
        assert received == ["signal"]
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
