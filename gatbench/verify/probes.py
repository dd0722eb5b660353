"""The probe sources of a dropout case. Each sends 1 in its own column, so the output shows its dropout mask."""

import torch
from torch import Tensor

from gatbench.verify.cases import Case
from gatbench.verify.graphs import count_degrees


def _count_probes(case: Case) -> int:
    """Return the number of probe sources. The last column is a checksum, and averaged heads share the others."""
    return min(case.graph.num_src, (case.width - 1) // (1 if case.concat else case.heads))


def select_probe_sources(case: Case) -> Tensor:
    """Return the ids [probes] of the sources whose dropout mask the output of `case` shows: those with most edges."""
    return count_degrees(case.graph)[1].argsort(descending=True, stable=True)[: _count_probes(case)]


def select_probe_columns(case: Case, output: Tensor) -> Tensor:
    """Return the view [rows, heads, probes] of `output` [rows, ...] that holds the weight of each probe source."""
    probe_count = _count_probes(case)
    if case.concat:
        return output.view(len(output), case.heads, case.width)[..., :probe_count]
    return output[:, : case.heads * probe_count].view(len(output), case.heads, probe_count)


def make_probe_values(case: Case) -> Tensor:
    """Return the values [probes, heads, width] of the probe sources: 1 in their own column and in the checksum."""
    probe_count = _count_probes(case)
    probes, heads = torch.arange(probe_count)[:, None], torch.arange(case.heads)
    values = torch.zeros(probe_count, case.heads, case.width)
    values[probes, heads, probes if case.concat else probes + heads * probe_count] = 1
    values[..., -1] = 1
    return values


def find_unobserved_sources(case: Case) -> Tensor:
    """Return a mask [num_src] of the sources that are not probes."""
    return torch.ones(case.graph.num_src, dtype=torch.bool).index_fill(0, select_probe_sources(case), False)
