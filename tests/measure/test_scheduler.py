"""The rule that stops sampling, and the default thread count."""

import os

import psutil
import pytest
import torch

from gatbench.implementations import Implementation
from gatbench.measure.scheduler import MAX_PROCESSES, MeasurementState, is_sampling_finished
from gatbench.measure.settings import choose_thread_count
from gatbench.measure.workload import MeasurementConfig

STABLE, NOISY = [1.0, 1.001, 0.999], [0.5, 1.0, 2.0]


def make_state(name, process_seconds):
    return MeasurementState(Implementation(name, name), samples=[[seconds] * 5 for seconds in process_seconds])


@pytest.mark.parametrize(
    ("name", "process_seconds", "precision", "elapsed_seconds", "expected"),
    [
        pytest.param("dgl", STABLE, 0.03, 1, True, id="tie"),
        pytest.param("dgl", NOISY, 100, 1, False, id="inconclusive-despite-precision"),
        pytest.param("dgl", NOISY, 0.03, 19, False, id="inconclusive-with-budget-left"),
        pytest.param("dgl", NOISY, 0.03, 21, True, id="inconclusive-after-budget"),
        pytest.param("dgl", [50, 100, 200], 0.03, 1, False, id="imprecise-and-iteration-fits"),
        pytest.param("dgl", [50, 100, 200], 0.03, 19, True, id="imprecise-and-iteration-exceeds-budget"),
        pytest.param("no_attention", NOISY, 100, 1, True, id="ablation-is-not-compared"),
    ],
)
def test_sampling_continues_within_budget_until_conclusive(name, process_seconds, precision, elapsed_seconds, expected):
    states = [make_state("fused", STABLE), make_state(name, process_seconds)]
    config = MeasurementConfig(budget=10, precision=precision)
    assert is_sampling_finished(states, config, elapsed_seconds, iteration_seconds=5) == expected


def test_sampling_respects_minimum_and_maximum_process_counts():
    assert not is_sampling_finished([make_state("fused", STABLE[:2])], MeasurementConfig(), 1000, 1)
    assert is_sampling_finished([make_state("fused", NOISY * (MAX_PROCESSES // 3))], MeasurementConfig(), 0, 0)


@pytest.mark.parametrize(
    ("loads", "expected"), [([3, 9, 0, 5], 3), ([100, 2, 0, 99], 2), ([45, 45, 0, 0], 2), ([100] * 4, 1)]
)
def test_choose_thread_count_excludes_busy_cores(loads, expected, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: loads)
    assert choose_thread_count() == expected


@pytest.mark.parametrize(("new_seconds", "expected"), [([0.4, 0.8, 1.6], True), ([0.55, 1.09, 2.2], False)])
def test_sampling_with_threshold_compares_only_commits_of_one_case(new_seconds, expected):
    states = [make_state("udf", NOISY[::-1]), make_state("fused", NOISY), make_state("fused", new_seconds)]
    assert is_sampling_finished(states, MeasurementConfig(), 1, 1, threshold=0.1) == expected


@pytest.mark.parametrize(("process_count", "expected"), [(3, False), (5, False), (6, True)])
def test_sampling_with_threshold_confirms_slowdown_in_twice_as_many_processes(process_count, expected):
    states = [make_state("fused", [seconds] * process_count) for seconds in (1.0, 1.3)]
    assert is_sampling_finished(states, MeasurementConfig(), 1, 1, threshold=0.1) == expected
