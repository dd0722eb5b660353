import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from gatbench.rows.intervals import MIN_RATIO_HALF_WIDTH, Interval, estimate_interval, estimate_ratio, estimate_ratios


def get_log_half_width(interval):
    return np.log(interval.high / interval.value)


@pytest.mark.parametrize("process_count", [2, 3, 4, 7, 13, 50])
def test_estimate_interval_matches_student_interval_of_process_medians(process_count):
    samples = np.random.default_rng(process_count).lognormal(0, 0.1, (process_count, 5))
    medians = np.log(np.median(samples, axis=1))
    low, high = stats.ttest_1samp(medians, 0).confidence_interval()
    time = estimate_interval(samples.tolist())
    assert time.value == pytest.approx(stats.gmean(np.exp(medians)))
    assert get_log_half_width(time) == pytest.approx((high - low) / 2)


def test_estimate_ratio_unpaired_matches_welch_interval():
    generator = np.random.default_rng(0)
    a, b = generator.normal(1, 0.2, 6), generator.normal(0, 0.1, 4)
    low, high = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    result = estimate_ratio(np.exp(a)[:, None].tolist(), np.exp(b)[:, None].tolist())
    assert np.log(result.value) == pytest.approx((low + high) / 2)
    assert get_log_half_width(result) == pytest.approx(np.hypot((high - low) / 2, MIN_RATIO_HALF_WIDTH))


def test_estimate_ratio_paired_cancels_shared_load_changes():
    generator = np.random.default_rng(0)
    ties = false_positives = wins = unpaired_wins = 0
    for _ in range(200):
        load = generator.normal(0, 0.15, (5, 1)) + generator.normal(0, 0.1, (5, 10))
        original, copy, slow = (
            (scale * np.exp(load + generator.normal(0, 0.03, (5, 1)) + generator.normal(0, 0.05, (5, 10)))).tolist()
            for scale in (1, 1, 1.15)
        )
        ties += estimate_ratio(copy, original, paired=True).tie
        false_positives += estimate_ratio(copy, original, paired=True).significant
        wins += estimate_ratio(slow, original, paired=True).low > 1
        unpaired_wins += estimate_ratio(slow, original).low > 1
    assert false_positives <= 10
    assert ties > 100  # the other comparisons are inconclusive
    assert wins >= 180
    assert unpaired_wins < 50


def test_estimate_ratio_paired_matches_student_interval_of_round_differences():
    a, b = np.random.default_rng(0).normal(0, 0.2, (2, 4, 6))
    low, high = stats.ttest_1samp(np.median(a - b, axis=1), 0).confidence_interval()
    result = estimate_ratio(np.exp(a).tolist(), np.exp(b).tolist(), paired=True)
    assert np.log(result.value) == pytest.approx((low + high) / 2)
    assert get_log_half_width(result) == pytest.approx(np.hypot((high - low) / 2, MIN_RATIO_HALF_WIDTH))


SAMPLES = st.lists(st.lists(st.floats(0.5, 2), max_size=3), max_size=3).filter(any)


@given(st.lists(SAMPLES, min_size=1, max_size=4), st.booleans())
def test_estimate_ratios_of_ragged_samples_are_independent(measurements, paired):
    pairs = list(np.ndindex(len(measurements), len(measurements)))
    results = estimate_ratios(measurements, *zip(*pairs, strict=True), [paired] * len(pairs))
    for (a, b), result in zip(pairs, results.T, strict=True):
        expected = estimate_ratio(measurements[a], measurements[b], paired)
        assert result == pytest.approx([expected.value, expected.low, expected.high])


def test_estimate_ratio_of_single_samples_is_significant_only_if_large():
    assert estimate_ratio([[1.15]], [[1.0]]).inconclusive
    assert estimate_ratio([[40.0]], [[1.0, 1.1], [1.0]], paired=True).significant


def test_estimate_ratio_with_unequal_round_counts_ignores_outlier():
    slow, fast = [[2900.0], [2700.0], [2800.0]], [[39, 37, 35], [40, 37, 41], [528, 58, 41]]
    expected = stats.gmean([2900 / 37, 2700 / 40, 2800 / 58])
    assert estimate_ratio(slow, fast, paired=True).value == pytest.approx(expected)
    assert estimate_ratio(fast, slow, paired=True).value == pytest.approx(1 / expected)
    assert estimate_ratio(slow, fast, paired=True).low > 20


def test_estimate_ratio_contradicting_time_order_is_inconclusive():
    a, b = [[1.2, 2.4, 2.4, 2.4, 10.8]] * 3, [[1.0, 2.0, 9.0, 5.0, 9.0]] * 3
    assert estimate_interval(a).value < estimate_interval(b).value
    assert estimate_ratio(a, b, paired=True).value == pytest.approx(1.2)
    assert estimate_ratio(a, b, paired=True).inconclusive


def test_estimate_ratio_without_variance_has_minimum_width():
    result = estimate_ratio([[1.0], [1.0]], [[1.02], [1.02]])
    assert result.tie
    assert get_log_half_width(result) == pytest.approx(MIN_RATIO_HALF_WIDTH)


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0.95, 1.05, "tie"),
        (0.92, 1.1, "tie"),
        (0.9, 1.02, "inconclusive"),
        (0.99, 1.11, "inconclusive"),
        (0.0000011, 203, "inconclusive"),
        (1.01, 1.07, "significant"),
        (0.1, 0.99, "significant"),
    ],
)
def test_interval_has_exactly_one_verdict(low, high, expected):
    interval = Interval((low * high) ** 0.5, low, high)
    assert [name for name in ("tie", "inconclusive", "significant") if getattr(interval, name)] == [expected]
