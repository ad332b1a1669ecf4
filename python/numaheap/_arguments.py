"""Checks numbers before they become C's, where some would wrap around or mean something else."""

import operator
import sys
from typing import SupportsIndex


def _whole(name: str, value: SupportsIndex, kind: str, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be {kind}, as an int, not {value!r}") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be {kind} from {least} to {most}, not {number}")
    return number


def byte_count(name: str, value: SupportsIndex, least: int = 0) -> int:
    return _whole(name, value, "a number of bytes", least, sys.maxsize)


def ordinal(name: str, value: SupportsIndex) -> int:
    """The number of a node or a GPU."""
    return _whole(name, value, "a number", 0, 2**31 - 1)


def seconds(name: str, value: float | None) -> float:
    """A time, of which None is for ever."""
    if value is None:
        return float("inf")
    if isinstance(value, str | bytes):
        raise TypeError(f"{name} must be a number of seconds or None, not {value!r}")
    if not value >= 0:
        raise ValueError(f"{name} must be zero or more seconds, or None for ever, not {value!r}")
    return float(value)
