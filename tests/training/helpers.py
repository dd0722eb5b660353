"""Assertions that the training tests share."""

import torch

from gatbench.training.checkpoint import Checkpoint


def assert_checkpoints_close(actual_path, expected_path, rtol=0.0, atol=0.0):
    """Compare the histories, weights and Adam states of two checkpoints. By default they must be bitwise equal."""
    actual, expected = Checkpoint.from_file(actual_path), Checkpoint.from_file(expected_path)
    assert actual.weights and actual.best and actual.adam
    torch.testing.assert_close(actual.history.epochs, expected.history.epochs, rtol=rtol, atol=atol)
    for group in ("weights", "best", "adam"):
        torch.testing.assert_close(getattr(actual, group), getattr(expected, group), rtol=rtol, atol=atol)
