"""Tracks a git repository's kernels and models with asv. docs/asv.md describes it.

`config`, `sources` and `initialization` work without asv. `plugin` runs in asv's process, and `asv_suite` in the
process that measures a commit.
"""

from gatbench.tracking.config import TrackingConfig, read_tracking_config
from gatbench.tracking.sources import resolve_source

__all__ = ["TrackingConfig", "read_tracking_config", "resolve_source"]
