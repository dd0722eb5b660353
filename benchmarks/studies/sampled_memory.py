"""Measures how the peak memory of sampled training depends on the batch size and on the graph size.

python benchmarks/studies/sampled_memory.py [SCALE ...]
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil
import torch
from tabulate import tabulate

from gatbench.datasets import Split, generate
from gatbench.measure.memory import poll_peak_bytes, release_memory
from gatbench.training import train
from gatbench.training.sampling import Sampler, build_in_edge_index

NODE_COUNT, MEAN_DEGREE, FEATURE_COUNT = 169_343, 13.7, 128  # those of ogbn-arxiv
FANOUT, BATCH_SIZES, STEP_COUNT = (10, 10), (256, 1024, 4096), 16
EVALUATION_NODE_COUNT = 1000  # in each of the validation and test sets
MIB = 2**20


def _measure_peak_increase(function: Callable[[], Any]) -> int:
    """Return the peak increase of the process's private resident memory during `function`, in bytes.

    Pages of mapped files are excluded, because the kernel reclaims them under memory pressure. The kernel's high-water
    mark includes them, so the memory is polled instead.
    """
    process = psutil.Process()

    def get_private_bytes() -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared

    release_memory(torch.device("cpu"))
    initial_bytes = get_private_bytes()
    return poll_peak_bytes(get_private_bytes, function) - initial_bytes


def _measure_scale(scale: float, directory: Path) -> list[dict[str, str]]:
    """Return one table row for each batch size, on a graph of `scale` times ogbn-arxiv's size."""
    dataset = generate(round(scale * NODE_COUNT), MEAN_DEGREE, features=1)
    graph, generator = dataset.graph, np.random.default_rng(0)
    features = np.lib.format.open_memmap(directory / "features.npy", "w+", np.float32, (graph.num_src, FEATURE_COUNT))
    for chunk in np.array_split(features, 64):
        generator.standard_normal(out=chunk, dtype=np.float32)
    dataset = replace(dataset, features=torch.from_numpy(features))
    sampler = Sampler(graph, FANOUT)  # builds the in-edge index, which the graph caches
    graph_bytes = sum(ids.nbytes for ids in (graph.src, graph.dst, *graph.cached(build_in_edge_index)))

    def make_training_call(batch_size: int) -> Callable[[], Any]:
        seed_nodes = torch.from_numpy(generator.permutation(dataset.split.train.numpy())[: STEP_COUNT * batch_size])
        evaluation_nodes = (nodes[:EVALUATION_NODE_COUNT] for nodes in (dataset.split.validation, dataset.split.test))
        subset = replace(dataset, split=Split(seed_nodes, *evaluation_nodes))
        return partial(train, subset, fanout=FANOUT, batch_size=batch_size, epochs=1)

    make_training_call(BATCH_SIZES[1])()  # warm-up, so that imports and compilation are not measured
    return [
        {
            "nodes": f"{graph.num_src:,}",
            "edges": f"{graph.num_edges:,}",
            "graph and index, MiB": f"{graph_bytes / MIB:,.0f}",
            "feature file, MiB": f"{features.nbytes / MIB:,.0f}",
            "batch": f"{batch_size:,}",
            "nodes in a step": f"{len(sampler.sample(dataset.split.train[:batch_size])[0]):,}",
            "peak above the graph, MiB": f"{_measure_peak_increase(make_training_call(batch_size)) / MIB:,.0f}",
        }
        for batch_size in BATCH_SIZES
    ]


@click.command()
@click.argument("scales", metavar="[SCALE]...", nargs=-1, type=click.FloatRange(0, min_open=True))
def run_study(scales: tuple[float, ...]) -> None:
    """Train on generated graphs of SCALE times ogbn-arxiv's size (default: 1 and 10), and print a Markdown table.

    Each run has memory-mapped features, up to 16 steps, and an exact validation and test. Requires Linux.
    """
    rows = []
    for scale in scales or (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            rows += _measure_scale(scale, Path(directory))
    click.echo(tabulate(rows, "keys", "pipe", stralign="right", disable_numparse=True))


if __name__ == "__main__":
    run_study()
