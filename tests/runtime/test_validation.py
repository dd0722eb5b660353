"""Argument checks."""

import math

import pytest

from gatbench.errors import InputError
from gatbench.runtime.validation import check_choice, check_positive, check_probability


def test_check_choice_error_names_parameter_value_and_choices():
    assert check_choice("score", "gat", ["gat", "mlp"]) == "gat"
    with pytest.raises(InputError, match=r"Unknown score 'dot'\. Choose from gat, mlp\."):
        check_choice("score", "dot", ["gat", "mlp"])


@pytest.mark.parametrize(
    ("check", "valid_values", "invalid_values"),
    [(check_positive, [None, 1e-9], [0, -1, math.nan]), (check_probability, [0, 1], [-0.1, 1.5, math.nan])],
)
def test_range_checks_reject_only_invalid_values(check, valid_values, invalid_values):
    for value in valid_values:
        check("rate", value)
    for value in invalid_values:
        with pytest.raises(InputError, match=f"rate must be .*, got {value}"):
            check("rate", value)
