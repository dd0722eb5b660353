"""Checks implementations against the reference and times them, each in its own worker processes."""

from gatbench.measure.comparison import compare
from gatbench.measure.gpu_suite import run_gpu_suite
from gatbench.measure.quick_look import QUICK_LOOK_BUDGET, run_quick_look
from gatbench.measure.sweeps import SweepPoint, make_axis_points, run_sweep, sample_points

__all__ = [
    "QUICK_LOOK_BUDGET",
    "SweepPoint",
    "compare",
    "make_axis_points",
    "run_gpu_suite",
    "run_quick_look",
    "run_sweep",
    "sample_points",
]
