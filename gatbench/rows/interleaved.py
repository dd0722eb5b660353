"""The change in time between two versions of one case whose rounds were interleaved."""

from __future__ import annotations

from itertools import compress
from statistics import median

from gatbench.rows.intervals import TIE_MARGIN, Interval, Samples, estimate_ratio

LOAD_FACTOR = 1.5  # a slowdown of both versions by more than this is attributed to the machine's load
MIN_PROCESS_PAIRS = 3


def estimate_change(base: Samples, new: Samples) -> Interval:
    """Estimate the time of `new` divided by that of `base`, from the processes that other work did not disturb.

    Pairing the rounds cancels a steady load. But a thread that shares its core also makes the times erratic, so a pair
    of processes is omitted if both took more than `LOAD_FACTOR` times as long as the fastest process of their version.
    A slowdown of one version alone is never omitted. The `MIN_PROCESS_PAIRS` least disturbed pairs always remain.

    Args:
        base: Seconds per step, as one non-empty sequence for each process.
        new: The times of the other version in the same rounds.
    """
    base_seconds, new_seconds = (min(map(median, samples)) for samples in (base, new))
    loads = [min(median(a) / base_seconds, median(b) / new_seconds) for a, b in zip(base, new, strict=True)]
    max_load = max(LOAD_FACTOR, *sorted(loads)[:MIN_PROCESS_PAIRS])
    base, new = (list(compress(samples, (load <= max_load for load in loads))) for samples in (base, new))
    return estimate_ratio(new, base, paired=True)


def is_change_decided(ratio: Interval, threshold: float) -> bool:
    """Return whether sampling can stop: `ratio` excludes a slowdown by `threshold`, or is clearly such a slowdown.

    A slowdown is clear if its estimate exceeds `threshold` and its interval excludes half of `threshold`. The interval
    must also be narrow: sampling tests it after each process, so a wide one would often be wrong at least once.
    """
    is_slower = ratio.value > 1 + threshold and ratio.low > 1 + threshold / 2
    return ratio.precision <= TIE_MARGIN and (is_slower or ratio.high <= 1 + threshold)
