"""The quick look: what `gatbench compare` measures when no data set is named."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from gatbench.implementations import DEFAULT_IMPLEMENTATIONS, Variants
from gatbench.measure.comparison import compare, load_default_dataset

logger = logging.getLogger(__name__)

QUICK_LOOK_BUDGET = 1.5  # seconds per row
# Compiling PyG takes most of a minute, and a step of dense takes seconds.
SLOW_IMPLEMENTATIONS = ("dense", "pyg_compiled")
FAST_IMPLEMENTATIONS = tuple(name for name in DEFAULT_IMPLEMENTATIONS if name not in SLOW_IMPLEMENTATIONS)


def run_quick_look(
    variants: Variants | None = None,
    stages: Sequence[str] | None = None,
    *,
    on_dataset_finished: Callable[[pd.DataFrame], None] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Compare a training step on Cora and PPI, in an order that gives a first result early.

    Args:
        variants: Implementations for both data sets. None selects `FAST_IMPLEMENTATIONS` on PPI and all the default
            implementations on Cora.
        stages: None selects "train".
        on_dataset_finished: Called with the rows of each comparison. If `variants` is None, it first receives a
            preview: `FAST_IMPLEMENTATIONS` on Cora. The preview is neither saved nor returned, so that Cora's final
            rows all come from one interleaved run.
        options: Other keywords of `compare`.

    Returns:
        The rows of Cora, then those of PPI.

    Raises:
        InputError: An argument is invalid.
    """
    options = {"stages": stages or "train", "on_dataset_finished": on_dataset_finished, **options}
    cora = load_default_dataset("cora")
    if variants is not None:
        return compare([cora, load_default_dataset("ppi")], variants, **options)
    if on_dataset_finished is not None:
        preview_options: dict[str, Any] = {**options, "out": None, "profile": None}
        compare(cora, FAST_IMPLEMENTATIONS, **preview_options)
    ppi_rows = compare(load_default_dataset("ppi"), FAST_IMPLEMENTATIONS, **options)
    logger.info(f"Adding {' and '.join(SLOW_IMPLEMENTATIONS)} on {cora.name}. Compiling PyG can take a minute.")
    return pd.concat([compare(cora, DEFAULT_IMPLEMENTATIONS, **options), ppi_rows], ignore_index=True)
