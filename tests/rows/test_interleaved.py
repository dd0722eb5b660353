"""The change between two interleaved versions, and the rule that stops sampling it."""

import numpy as np
import pytest

from gatbench.rows import Interval, estimate_ratio
from gatbench.rows.interleaved import estimate_change, is_change_decided


def simulate_processes(generator, ratio, is_loaded):
    """Return both versions' samples, [2, processes, rounds]. A load multiplies each by a random factor from 2 to 10."""
    shape = (2, len(is_loaded), 5)
    noise = np.exp(generator.normal(0, 0.02, (*shape[:2], 1)) + generator.normal(0, 0.02, shape))
    load = np.where(np.array(is_loaded)[:, None], generator.uniform(2, 10, shape), 1)
    return (np.array([1, ratio])[:, None, None] * noise * load).tolist()


@pytest.mark.parametrize("ratio", [1.0, 1.15])
def test_estimate_change_is_accurate_with_load_in_half_of_processes(ratio):
    generator = np.random.default_rng(0)
    runs = [simulate_processes(generator, ratio, generator.permutation([True, False] * 4)) for _ in range(50)]
    assert max(abs(estimate_change(base, new).value / ratio - 1) for base, new in runs) < 0.05
    assert max(abs(estimate_ratio(new, base, paired=True).value / ratio - 1) for base, new in runs) > 0.2


def test_estimate_change_keeps_slowdown_of_some_processes_of_one_version():
    assert estimate_change([[1.0]] * 8, [[1.0], [4.0]] * 4).value == pytest.approx(2)


def test_estimate_change_keeps_three_least_disturbed_pairs_if_fewer_are_undisturbed():
    base, new = [[9.0], [1.0], [2.0], [3.0]], [[8.0], [1.0], [4.0], [6.0]]
    assert estimate_change(base, new) == estimate_ratio(new[1:], base[1:], paired=True)


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [
        (Interval(1.0, 0.95, 1.05), True),
        (Interval(1.15, 1.07, 1.24), True),
        (Interval(1.08, 1.04, 1.12), False),
        (Interval(1.11, 1.03, 1.20), False),
        (Interval(0.8, 0.6, 1.07), False),
    ],
)
def test_is_change_decided_needs_narrow_interval_on_one_side(ratio, expected):
    assert is_change_decided(ratio, 0.1) == expected
