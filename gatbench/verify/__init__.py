"""The conformance suite: checks the output and gradients of an implementation against the float64 reference."""

from gatbench.verify.isolation import verify_in_workers
from gatbench.verify.results import Fault, Verdict
from gatbench.verify.suite import verify

__all__ = ["Fault", "Verdict", "verify", "verify_in_workers"]
