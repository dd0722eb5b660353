"""Times and time ratios with 95 % confidence intervals.

Samples are given as one sequence for each process. A process's memory layout and thread placement shift all its
samples equally, so the process is the independent unit: its median counts once, regardless of its sample count. All
statistics are computed on logarithms, because noise is proportional to the time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

type Samples = Sequence[Sequence[float]]

MIN_RATIO_HALF_WIDTH = 0.03  # A smaller difference is not reproducible after a process restart.
TIE_MARGIN = 0.10  # A tie requires the whole interval of the ratio to lie within this relative distance of 1.
SINGLE_PROCESS_DEVIATION = 0.05  # the assumed standard deviation between processes when only one ran
SINGLE_SAMPLE_DEVIATION = 0.10  # the same, when that process took only one sample


@dataclass(frozen=True)
class Interval:
    """An estimate `value` with its 95 % confidence interval [`low`, `high`].

    For a ratio, exactly one of `significant`, `tie` and `inconclusive` is true. The properties also work element
    by element on the arrays that `estimate_ratios` returns, and are false for NaN.
    """

    value: float
    low: float
    high: float

    @property
    def precision(self) -> float:
        """The relative half-width: 0.05 is ±5 %."""
        return self.high / self.value - 1

    @property
    def significant(self) -> bool:
        """Whether the interval excludes 1."""
        return (self.low > 1) | (self.high < 1)

    @property
    def tie(self) -> bool:
        """Whether the interval contains 1 and excludes any difference larger than `TIE_MARGIN`."""
        return self._contains_one & (self.low >= 1 / (1 + TIE_MARGIN)) & (self.high <= 1 + TIE_MARGIN)

    @property
    def inconclusive(self) -> bool:
        """Whether the interval contains both 1 and a difference larger than `TIE_MARGIN`."""
        return self._contains_one ^ self.tie

    @property
    def _contains_one(self) -> bool:
        return (self.low <= 1) & (self.high >= 1)


@dataclass(frozen=True)
class _RaggedArray:
    """Non-empty segments of the given `lengths`, which are stored consecutively in `values`."""

    values: np.ndarray
    lengths: np.ndarray

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def select_segments(self, indices: np.ndarray) -> _RaggedArray:
        lengths = self.lengths[indices]
        shifts = self.offsets[indices] - (np.cumsum(lengths) - lengths)
        return _RaggedArray(self.values[np.repeat(shifts, lengths) + np.arange(lengths.sum())], lengths)

    def compute_medians(self) -> np.ndarray:
        medians = np.empty(len(self.lengths))
        for length, indices in _group_by_length(self.lengths):
            medians[indices] = _compute_row_medians(sliding_window_view(self.values, length)[self.offsets[indices]])
        return medians

    def estimate_means(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each segment's mean and the variance of that mean, which is 0 for a single value."""
        means = np.add.reduceat(self.values, self.offsets) / self.lengths
        squares = np.add.reduceat((self.values - np.repeat(means, self.lengths)) ** 2, self.offsets)
        return means, squares / np.maximum(self.lengths - 1, 1) / self.lengths


@dataclass(frozen=True)
class _LogSamples:
    """The logarithms of the samples of several measurements.

    Attributes:
        rounds: A segment of logarithms for each process.
        medians: The median of each process.
        processes: A segment of process indices for each measurement.
    """

    rounds: _RaggedArray
    medians: np.ndarray
    processes: _RaggedArray

    @classmethod
    def from_samples(cls, measurements: Sequence[Samples]) -> _LogSamples:
        processes = list(chain.from_iterable(measurements))
        round_counts = np.fromiter(map(len, processes), int, len(processes))
        seconds = np.fromiter(chain.from_iterable(processes), float, round_counts.sum())
        measurement_indices = np.repeat(np.arange(len(measurements)), np.fromiter(map(len, measurements), int))
        process_counts = np.bincount(measurement_indices[round_counts > 0], minlength=len(measurements))
        if not (process_counts.all() and (seconds > 0).all()):
            raise ValueError("samples must hold at least one time, and every time must be positive.")
        rounds = _RaggedArray(np.log(seconds), round_counts[round_counts > 0])
        return cls(rounds, rounds.compute_medians(), _RaggedArray(np.arange(len(rounds.lengths)), process_counts))

    def estimate_means(self) -> np.ndarray:
        """Return [3, measurements]: the mean of the process medians, its variance and its degrees of freedom."""
        means, variances = _RaggedArray(self.medians, self.processes.lengths).estimate_means()
        is_single = self.processes.lengths == 1
        rounds = self.rounds.select_segments(self.processes.offsets[is_single])
        deviations = np.where(rounds.lengths == 1, SINGLE_SAMPLE_DEVIATION, SINGLE_PROCESS_DEVIATION)
        variances[is_single] = deviations**2 + rounds.estimate_means()[1]
        return np.array([means, variances, np.where(is_single, np.inf, self.processes.lengths - 1)])

    def estimate_differences(self, indices_a: np.ndarray, indices_b: np.ndarray) -> np.ndarray:
        """As `estimate_means`, for the differences between pairs of measurements with equal process counts."""
        processes_a, processes_b = (self.processes.select_segments(indices) for indices in (indices_a, indices_b))
        a, b = processes_a.values, processes_b.values
        # Subtract round by round, or subtract the medians if a slow implementation skipped its later rounds.
        # Truncating the longer list would let one outlier decide the ratio.
        differences = self.medians[a] - self.medians[b]
        lengths, offsets = self.rounds.lengths, self.rounds.offsets
        aligned_lengths = np.where(lengths[a] == lengths[b], lengths[a], 0)
        for length, indices in _group_by_length(aligned_lengths):
            rounds = sliding_window_view(self.rounds.values, length)
            differences[indices] = _compute_row_medians(rounds[offsets[a[indices]]] - rounds[offsets[b[indices]]])
        return np.array([*_RaggedArray(differences, processes_a.lengths).estimate_means(), processes_a.lengths - 1])


def estimate_interval(samples: Samples) -> Interval:
    """Estimate the time per step as the geometric mean of the process medians, with Student's t interval.

    Args:
        samples: Positive times in seconds, one sequence for each process. At least one must be non-empty.

    Returns:
        The time and its interval, in seconds.
    """
    mean, variance, degrees_of_freedom = _LogSamples.from_samples([samples]).estimate_means()
    half_width = _compute_t_quantiles(degrees_of_freedom) * np.sqrt(variance)
    return Interval(*np.exp([mean, mean - half_width, mean + half_width])[:, 0].tolist())


def estimate_ratio(numerator: Samples, denominator: Samples, paired: bool = False) -> Interval:
    """Estimate the ratio of two times.

    Args:
        numerator: Positive times in seconds, one sequence for each process.
        denominator: The times to divide by, in the same form.
        paired: Whether the rounds of the two were interleaved. The ratio is then taken round by round, so that shared
            changes in system load cancel. Otherwise the interval is Welch's.

    Returns:
        The ratio and its interval, which is at least ±`MIN_RATIO_HALF_WIDTH` wide.
    """
    return Interval(*estimate_ratios([numerator, denominator], [0], [1], [paired])[:, 0].tolist())


def estimate_ratios(
    measurements: Sequence[Samples], numerator_indices: ArrayLike, denominator_indices: ArrayLike, paired: ArrayLike
) -> np.ndarray:
    """Estimate many ratios at once, each as in `estimate_ratio`.

    Args:
        measurements: The samples of each measurement.
        numerator_indices: Indices into `measurements`, [pairs].
        denominator_indices: Indices into `measurements`, [pairs].
        paired: Whether the rounds of each pair were interleaved, [pairs].

    Returns:
        The ratios, their lower bounds and their upper bounds, [3, pairs].

    Raises:
        ValueError: A measurement has no sample, or one that is not positive.
    """
    a, b = np.asarray(numerator_indices, int), np.asarray(denominator_indices, int)
    logs = _LogSamples.from_samples(measurements)
    estimates, process_counts = logs.estimate_means(), logs.processes.lengths
    (mean_a, variance_a, degrees_a), (mean_b, variance_b, degrees_b) = estimates[:, a], estimates[:, b]
    quotient, variance = mean_a - mean_b, variance_a + variance_b
    welch_denominator = variance_a**2 / degrees_a + variance_b**2 / degrees_b
    welch_degrees = np.divide(variance**2, welch_denominator, out=np.full(len(a), np.inf), where=welch_denominator > 0)

    differences = np.array([quotient, variance, welch_degrees])
    is_paired = np.asarray(paired, bool) & (process_counts[a] == process_counts[b]) & (process_counts[a] > 1)
    differences[:, is_paired] = logs.estimate_differences(a[is_paired], b[is_paired])
    mean, variance, degrees_of_freedom = differences
    half_width = np.hypot(_compute_t_quantiles(degrees_of_freedom) * np.sqrt(variance), MIN_RATIO_HALF_WIDTH)
    # Include the quotient of the two estimates, so that a significant ratio never contradicts the order of the times.
    return np.exp([mean, np.minimum(mean - half_width, quotient), np.maximum(mean + half_width, quotient)])


def _group_by_length(lengths: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each positive value in `lengths`, with the indices at which it occurs."""
    for length in np.flatnonzero(np.bincount(lengths)[1:]) + 1:
        yield int(length), np.flatnonzero(lengths == length)


def _compute_row_medians(matrix: np.ndarray) -> np.ndarray:
    """Equal to `np.median(matrix, axis=1)`, and several times faster for short rows."""
    matrix, length = np.sort(matrix), matrix.shape[1]
    return (matrix[:, (length - 1) // 2] + matrix[:, length // 2]) / 2


def _compute_t_quantiles(degrees_of_freedom: np.ndarray) -> np.ndarray:
    """Return the two-sided 95 % critical values of Student's t distribution."""
    from scipy.special import stdtrit  # imported here, as timing workers load this package and do not need SciPy

    distinct_degrees, indices = np.unique(degrees_of_freedom, return_inverse=True)
    return stdtrit(np.minimum(distinct_degrees, 1e9), 0.975)[indices]  # older SciPy releases return NaN for infinity
