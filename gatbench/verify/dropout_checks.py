"""Reads the dropout mask from an output, and tests it as a random sample.

In a dropout case only a few probe sources have non-zero values, each in a column of its own. That column of the output
is the attention weight of the probe source after dropout. Given the mask, the output and the gradients are checked
with the usual tolerances.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gatbench.verify.cases import Case
from gatbench.verify.inputs import Tensors
from gatbench.verify.oracle import OUTPUT, compute_expected
from gatbench.verify.probes import select_probe_columns, select_probe_sources
from gatbench.verify.results import CheckFailedError
from gatbench.verify.tolerance import compute_tolerance

# In standard deviations. The second threshold is higher because it must hold for each of up to a million shifts.
RATE_THRESHOLD, CORRELATION_THRESHOLD = 6.5, 12.0
MIN_SAMPLE_COUNT = 200


@dataclass(frozen=True)
class MaskReader:
    """Recovers the dropout mask of the probe sources from the output of `case`."""

    case: Case
    probe_index: Tensor  # [edges]: the index of the edge's source among the probes; else, or if masked, the probe count
    edge_counts: Tensor  # [num_dst, 1, probes]: the number of edges from each probe source to each destination
    undropped_weights: Tensor  # [num_dst, heads, probes]: the probe columns of the output without dropout

    @classmethod
    def from_case(cls, case: Case, inputs: Tensors) -> Self:
        """Return the reader for a dropout `case` whose tensors are `inputs`."""
        graph, sources = case.graph, select_probe_sources(case)
        count = len(sources)
        probe_index = torch.full((graph.num_src,), count).index_copy(0, sources, torch.arange(count))[graph.src]
        if "edge_mask" in inputs:
            probe_index = probe_index.where(inputs["edge_mask"], count)
        edge_counts = (graph.dst * (count + 1) + probe_index).bincount(minlength=graph.num_dst * (count + 1))
        edge_counts = edge_counts.view(graph.num_dst, 1, count + 1)[..., :count].double()
        undropped_weights = select_probe_columns(case, compute_expected(case, inputs)[OUTPUT].value)
        return cls(case, probe_index, edge_counts, undropped_weights)

    @property
    def keep_probability(self) -> float:
        """The probability that dropout keeps a weight."""
        return 1 - self.case.dropout

    def _read_factors(self, output: Tensor) -> Tensor:
        """Return the factors [num_dst, heads, probes] by which the kernel multiplied the weights."""
        return (select_probe_columns(self.case, output) / self.undropped_weights).nan_to_num(0, 0, 0)

    def _count_kept_edges(self, output: Tensor) -> Tensor:
        """Return the number of edges [num_dst, heads, probes] that dropout kept."""
        counts = self._read_factors(output) * self.keep_probability * self.edge_counts
        return counts.round().clamp(min=0).minimum(self.edge_counts)

    def read_mask(self, output: Tensor) -> Tensor:
        """Return the dropout factors [edges, heads] behind `output`. Duplicate edges get the mean of their factors."""
        factors = (self._count_kept_edges(output) / (self.edge_counts * self.keep_probability)).nan_to_num(0)
        return F.pad(factors, (0, 1))[self.case.graph.dst, :, self.probe_index]

    def diagnose_output(self, output: Tensor) -> str:
        """Return the likely reason that no valid mask produces `output`, or "" if the unique edges do not show one."""
        factors = self._read_factors(output)[(self.edge_counts == 1).expand_as(self.undropped_weights)]
        tolerance = max(1e-3, 4 * compute_tolerance(self.case.dtype, 1))
        kept_factors = factors[factors.abs() > tolerance]
        if len(kept_factors) == 0:
            return ""
        if (kept_factors - 1).abs().max() <= tolerance:
            has_dropped_edges = len(kept_factors) < len(factors)
            return "The kept weights are not divided by 1 - p." if has_dropped_edges else "Dropout is ignored."
        if (kept_factors * self.keep_probability - 1).abs().max() <= tolerance:
            return "Dropout is applied to the values or the output. It must drop each weight α for the whole width."
        if kept_factors.max() - kept_factors.min() <= tolerance * kept_factors.max():
            return f"The kept weights are multiplied by {kept_factors.mean():.3g}, not by 1 / (1 - p)."
        return "Dropout is applied before the softmax, or the weights are normalised again after it."

    def check_randomness(self, output: Tensor, next_output: Tensor, replayed_output: Tensor) -> None:
        """Test that the masks are reproducible, independent and drawn at the requested rate.

        Args:
            output: The output of a call after `torch.manual_seed`.
            next_output: The output of the following call.
            replayed_output: The output of a call after the same `torch.manual_seed`.
        Raises:
            CheckFailedError: A test fails. A sample of fewer than `MIN_SAMPLE_COUNT` weights is not tested.
        """
        # [calls, num_dst, heads, probes]
        kept_counts = torch.stack([self._count_kept_edges(output), self._count_kept_edges(next_output)])
        edge_counts = self.edge_counts.expand_as(kept_counts)
        sample_count = int((edge_counts > 0).sum())
        if sample_count < MIN_SAMPLE_COUNT or self.keep_probability == 0:
            return
        changed_count = (self._count_kept_edges(replayed_output) != kept_counts[0]).sum()
        if changed_count > sample_count / 100:
            raise CheckFailedError(
                "seed",
                f"after the same torch.manual_seed, {changed_count:,} of {sample_count // 2:,} mask elements differ",
                "The mask does not come from torch's generator, so a seeded run is not reproducible.",
            )
        variance, edge_count = self.keep_probability * self.case.dropout, edge_counts.sum().item()
        keep_rate = kept_counts.sum().item() / edge_count
        # Centre on the observed rate, so that a wrong rate is not reported as a correlation.
        z_scores = ((kept_counts - edge_counts * keep_rate) / (edge_counts * variance).sqrt()).nan_to_num(0)
        _check_autocorrelation(z_scores, sample_count)
        self._check_rate(keep_rate, edge_count, variance)
        _check_duplicate_edges(z_scores[edge_counts > 1], variance)

    def _check_rate(self, keep_rate: float, edge_count: float, variance: float) -> None:
        if abs(keep_rate - self.keep_probability) > RATE_THRESHOLD * math.sqrt(variance / edge_count):
            raise CheckFailedError(
                "rate",
                f"{1 - keep_rate:.1%} of {edge_count:,.0f} weights were dropped, expected {self.case.dropout:.0%}",
                "Weights are dropped at the wrong rate. `dropout` is the probability of dropping a weight.",
            )


def _check_autocorrelation(z_scores: Tensor, sample_count: int) -> None:
    """Test the autocorrelation of the mask at every shift along calls, destinations, heads and sources."""
    correlation = torch.fft.ifftn(torch.fft.fftn(z_scores).abs().square()).real / z_scores.square().sum()
    correlation[0, 0, 0, 0] = 0
    max_correlation = correlation.abs().max()
    if max_correlation > CORRELATION_THRESHOLD / math.sqrt(sample_count):
        shifts = (correlation.abs() >= 0.99 * max_correlation).nonzero()
        shift = shifts[(shifts != 0).sum(1).argmin()]
        axis_names = ("calls", "destinations", "heads", "sources")
        axes = " and ".join(name for name, offset in zip(axis_names, shift, strict=True) if offset)
        raise CheckFailedError(
            "correlation",
            f"the masks of different {axes} have a correlation of {correlation[tuple(shift)]:.2f}",
            f"The dropout mask repeats across {axes}. Each call, edge and head needs its own random number.",
        )


def _check_duplicate_edges(z_scores: Tensor, variance: float) -> None:
    """Test that `z_scores` has variance 1. If n copies of an edge share one random number, the variance is n."""
    if len(z_scores) < MIN_SAMPLE_COUNT:
        return
    variance_ratio = z_scores.square().mean()
    if variance_ratio - 1 > CORRELATION_THRESHOLD * math.sqrt((2 + 0.5 / variance) / len(z_scores)):
        raise CheckFailedError(
            "duplicates",
            f"the number of kept copies of an edge has {variance_ratio:.1f} times the expected variance",
            "Duplicate edges are dropped together. Derive the random number from the edge index, not from src and dst.",
        )
