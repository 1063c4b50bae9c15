"""Checking the numbers that stores and guards are given."""

import math


def check_count(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}.")


def check_seconds(name: str, value: object, *, zero: bool = False) -> None:
    number = value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan
    if not (0 < number < math.inf or (zero and number == 0)):
        raise ValueError(f"{name} must be {'0 or ' if zero else ''}a positive number of seconds; got {value!r}.")
