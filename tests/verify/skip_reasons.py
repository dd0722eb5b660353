"""Separates the cases that a kernel rejects from those of the edge keywords that it does not declare."""


def get_kernel_skips(verdict):
    """Return `verdict.skipped` without the reasons for undeclared edge keywords."""
    return {reason: count for reason, count in verdict.skipped.items() if "no keyword parameter edge_" not in reason}
