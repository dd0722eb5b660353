"""The asv plug-in that connects asv's commands to the benchmark suite. It runs in asv's own process.

asv has no hooks for this, so `setup` replaces a few of its names. pyproject.toml pins the version of asv.
"""

from functools import partial
from pathlib import Path

from asv.benchmarks import Benchmarks
from asv.commands import asv_profiling, compare, find, publish, run, show
from asv.commands.continuous import Continuous

from gatbench.tracking.initialization import create_results_directory
from gatbench.tracking.plugin.continuous import compare_commits
from gatbench.tracking.plugin.discovery import discover_benchmarks
from gatbench.tracking.plugin.environment import register_machine
from gatbench.tracking.plugin.results import BisectionResults, MergedBenchmarks, MergingResults
from gatbench.tracking.plugin.session import Session
from gatbench.tracking.plugin.site import publish_site


def setup() -> None:
    """Install the replacements. Called by asv when it loads the plug-in."""
    register_machine()
    create_results_directory(Path.cwd())
    session = Session()
    Benchmarks.discover = staticmethod(partial(discover_benchmarks, Benchmarks.discover))
    for command in (run, find, asv_profiling):
        command.run_benchmarks = session.run_benchmarks
    for command in (publish, compare, show):
        command.Benchmarks = MergedBenchmarks
    run.Results, find.Results = MergingResults, BisectionResults
    publish.Publish.run = staticmethod(partial(publish_site, publish.Publish.run))
    Continuous.run = staticmethod(partial(compare_commits, session))
