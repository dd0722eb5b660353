"""Measures the error rates of `gatbench check --measure` while another process loads one core during half of each run.

python benchmarks/studies/check_measure.py [--runs 20] [--slowdown 0.15]
"""

import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click
import psutil

from gatbench.datasets import Dataset, generate
from gatbench.tracking.commit_check import check_commits
from gatbench.tracking.sources import run_git

INITIAL_RUN_SECONDS = 12.0  # the load's period in the first run; after that, the duration of the previous run
KERNEL = """
import time
from gatbench.variants import fused

def attend(graph, src_terms, dst_terms, values, score, dropout):
    start_time = time.perf_counter()
    out = fused.attend(graph, src_terms, dst_terms, values, score, dropout)
    end_time = start_time + (1 + {slowdown}) * (time.perf_counter() - start_time)
    while time.perf_counter() < end_time:
        pass
    return out
"""
# Busy during half of each period, until its parent exits. Like other programs, it may run on any core.
LOAD_PROGRAM = """
import os, sys, time
parent_pid, period, phase = map(float, sys.argv[1:])
start_time = time.monotonic()
while os.getppid() == parent_pid:
    sum(range(10**5)) if ((time.monotonic() - start_time) / period + phase) % 1 < 0.5 else time.sleep(0.01)
"""


def _commit_file(name: str, text: str, tag: str) -> None:
    """Commit a file to the repository in the working directory, and tag the commit."""
    Path(name).write_text(text)
    run_git(Path(), "add", name)
    run_git(Path(), "-c", "user.name=study", "-c", "user.email=study@example.com", "commit", "--no-gpg-sign", "-m", tag)
    run_git(Path(), "update-ref", f"refs/tags/{tag}", "HEAD")


@contextlib.contextmanager
def _load_core(period_seconds: float, phase: float) -> Iterator[psutil.Process]:
    """Run `LOAD_PROGRAM` until the context exits. `phase` is the fraction of its period at which it starts."""
    with subprocess.Popen(
        [sys.executable, "-c", LOAD_PROGRAM, *map(str, (os.getpid(), period_seconds, phase))]
    ) as load:
        try:
            yield psutil.Process(load.pid)
        finally:
            load.kill()


def _run_checks(new: str, dataset: Dataset, run_count: int, threads: int | None) -> int:
    """Check the commit `new` against "base" `run_count` times, print each verdict, and return the count of failures."""
    period_seconds, failure_count, verdict_counts = INITIAL_RUN_SECONDS, 0, Counter[str]()
    for index in random.Random(0).sample(range(run_count), run_count):  # the phases are spread evenly
        start_time = time.monotonic()
        with _load_core(period_seconds, (index + 0.5) / run_count) as load:
            options = {"stages": "attention_forward", "recipe": "arxiv", "threads": threads}
            result = check_commits("base", new, datasets=[dataset], variants=["kernel.py"], **options)
            period_seconds, load_seconds = time.monotonic() - start_time, load.cpu_times().user
        failure_count += result.regression_count > 0
        verdict_counts.update(change.kind for change in result.changes)
        verdicts = "; ".join(f"{change.kind}, {change.detail}" for change in result.changes)
        click.echo(f"  {new}: {verdicts}. {period_seconds:.1f} s, with {load_seconds:.1f} s of CPU time in the load.")
    click.echo(f"  {new}: {', '.join(f'{count} {kind}' for kind, count in verdict_counts.most_common())}.")
    return failure_count


@click.command(context_settings={"show_default": True})
@click.option("--runs", type=click.IntRange(1), default=20, help="Checks of each of the two commits.")
@click.option("--slowdown", type=click.FloatRange(0), default=0.15, help="The slower kernel's relative extra time.")
@click.option("--threads", type=int, help="CPU threads. The default is that of `gatbench check`.")
def run_study(runs: int, slowdown: float, threads: int | None) -> None:
    """Check a commit that leaves a kernel unchanged, and one that slows it, with the default sampling options."""
    dataset, start_time = generate(5000, 12, features=1), time.monotonic()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        run_git(Path(), "init")
        _commit_file("kernel.py", KERNEL.format(slowdown=0), "base")
        _commit_file("README", "A change that does not affect the kernel.\n", "unchanged")
        _commit_file("kernel.py", KERNEL.format(slowdown=slowdown), "slower")
        false_alarm_count, detection_count = (
            _run_checks(new, dataset, runs, threads) for new in ("unchanged", "slower")
        )
    click.echo(
        f"{false_alarm_count} false alarms in {runs} runs. A {slowdown:.0%} slowdown was found in {detection_count} of "
        f"{runs} runs. The study took {time.monotonic() - start_time:.0f} s."
    )


if __name__ == "__main__":
    run_study()
