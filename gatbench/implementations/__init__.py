"""Everything that `verify` and `compare` can run: variants, plug-ins, baselines and ablations."""

from gatbench.implementations.registry import DEFAULT_IMPLEMENTATIONS, Implementation, Variants, find_implementations

__all__ = ["DEFAULT_IMPLEMENTATIONS", "Implementation", "Variants", "find_implementations"]
