"""Argument checks whose errors name the parameter and the value."""

from collections.abc import Collection

from gatbench.errors import InputError


def check_choice(name: str, value: str, choices: Collection[str]) -> str:
    """Check that `value` is one of `choices`.

    Args:
        name: The parameter's name, for the error message.
        value: The value received.
        choices: The valid values, in the order in which the message lists them.

    Returns:
        `value`.

    Raises:
        InputError: If `value` is not in `choices`.
    """
    if value not in choices:
        raise InputError(f"Unknown {name} {value!r}. Choose from {', '.join(choices)}.")
    return value


def check_positive(name: str, value: float | None) -> None:
    """Check that `value` is greater than 0.

    Args:
        name: The parameter's name, for the error message.
        value: The value received. None, for an optional parameter that is not set, is valid.

    Raises:
        InputError: If `value` is 0, negative or NaN.
    """
    if value is not None and not value > 0:
        raise InputError(f"{name} must be greater than 0, got {value}.")


def check_probability(name: str, value: float) -> None:
    """Check that `value` is in [0, 1].

    Args:
        name: The parameter's name, for the error message.
        value: The value received.

    Raises:
        InputError: If `value` is outside [0, 1], or NaN.
    """
    if not 0 <= value <= 1:
        raise InputError(f"{name} must be in [0, 1], got {value}.")
