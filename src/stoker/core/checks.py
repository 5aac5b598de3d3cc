"""Checks of arguments that several layers make."""

import operator
from collections.abc import Collection


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} must be one of {list(choices)}")


def check_count(name: str, value: int, least: int = 0) -> None:
    try:
        operator.index(value)
    except TypeError:
        raise TypeError(f"{name}={value!r} must be a whole number") from None
    if value < least:
        raise ValueError(f"{name}={value} must be at least {least}")
