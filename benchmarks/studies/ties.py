"""Measures the error rates of the ranking: a variant should tie with its copy, and beat a copy that is 15 % slower.

python benchmarks/studies/ties.py [--runs 20] [--budget 3] [--variant fused]
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from statistics import median
from typing import Any

import click

from gatbench import compare
from gatbench.datasets import generate
from gatbench.report import estimate_speedup
from gatbench.variants.registry import find_variant

SLOWDOWN_PERCENT = 15


def _make_slower_variant(variant: str, percent: int) -> Callable[..., Any]:
    """Return an `attend` function that computes `percent` % of its calls twice."""
    attend, call_count = find_variant(variant), 0

    def attend_with_repeats(*arguments: Any) -> Any:
        nonlocal call_count  # not itertools.count, which Python 3.14 cannot pickle for the workers
        call_count += 1
        # Unlike a sleep, extra computation scales with the system load. One sample averages many calls.
        if call_count * percent % 100 < percent:
            attend(*arguments)
        return attend(*arguments)

    return attend_with_repeats


@contextmanager
def _occupy_core() -> Iterator[None]:
    """Run a busy loop on the last available core until the context or this process exits."""
    program = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        try:
            os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
            yield
        finally:
            process.kill()


@click.command(context_settings={"show_default": True})
@click.option("--runs", type=click.IntRange(1), default=20, help="Comparisons under each load.")
@click.option("--budget", type=float, default=3.0, help="Seconds of sampling for each row.")
@click.option("--variant", default="fused", help="The variant to copy.")
@click.option("--threads", type=int, help="CPU threads. The default is that of `gatbench compare`.")
def run_study(runs: int, budget: float, variant: str, threads: int | None) -> None:
    """Compare a variant with an identical copy and a slower copy, on an idle machine and with one busy core."""
    percent_by_name = {"original": 0, "copy": 0, "slower": SLOWDOWN_PERCENT}
    variants = {name: _make_slower_variant(variant, percent) for name, percent in percent_by_name.items()}
    dataset = generate(2000, 12, features=1)
    for load_name, load_context in (("idle machine", nullcontext()), ("one busy core", _occupy_core())):
        copy_ratios, slower_ratios, thread_count = [], [], threads
        with load_context:
            for _ in range(runs):
                rows = compare(dataset, variants, "attention_forward", "arxiv", threads=thread_count, budget=budget)
                original_row, copy_row, slower_row = rows.itertuples()
                thread_count = int(original_row.threads)  # the first run selects it for the others
                copy_ratios.append(estimate_speedup(original_row, copy_row))
                slower_ratios.append(estimate_speedup(original_row, slower_row))
        tie_count = sum(ratio.tie for ratio in copy_ratios)
        false_difference_count = sum(not ratio.low <= 1 <= ratio.high for ratio in copy_ratios)
        win_count = sum(ratio.low > 1 for ratio in slower_ratios)
        click.echo(
            f"{load_name}, {thread_count} threads, {runs} runs. Against its copy: {tie_count} ties, "
            f"{runs - tie_count - false_difference_count} inconclusive, {false_difference_count} false differences. "
            f"Against the {SLOWDOWN_PERCENT} % slower copy: {win_count} wins, "
            f"median ratio {median(ratio.value for ratio in slower_ratios):.3f}."
        )


if __name__ == "__main__":
    run_study()
