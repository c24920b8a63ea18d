"""Refuse a wrong argument at the call, naming it, what came and what would do."""

import inspect
import math
import numbers
import sys
from collections.abc import Collection
from typing import Any


def whole_number(name: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
    message = f"{name} must be a whole number {bounds}, not {value!r:.60}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(message)
    if not minimum <= int(value) <= maximum:
        raise ValueError(message)
    return int(value)


def whole_number_or_none(
    name: str, value: Any, minimum: int, maximum: float = math.inf
) -> int | None:
    return None if value is None else whole_number(name, value, minimum, maximum)


def seconds(name: str, value: Any, *, zero_ok: bool) -> float:
    least = "0 or more" if zero_ok else "above 0"
    message = f"{name} must be a finite number of seconds, {least}, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    if value < 0 or not value <= sys.float_info.max or (value == 0 and not zero_ok):
        raise ValueError(message)
    return float(value)


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def one_of(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def sync_function(name: str, value: Any) -> None:
    if value is None:
        return
    if not callable(value):
        raise TypeError(f"{name} must be a function or other callable, not {value!r}")
    if inspect.iscoroutinefunction(value) or inspect.iscoroutinefunction(type(value).__call__):
        raise TypeError(f"{name} runs on a thread, so it must be a plain def, not async: {value!r}")


def keys(name: str, value: Any) -> tuple[str | int, ...]:
    if (
        isinstance(value, str | bytes)
        or not isinstance(value, Collection)
        or not all(isinstance(key, str | int) for key in value)
    ):
        raise TypeError(
            f"{name} must be a list of keys or positions, such as ['names'], not {value!r}"
        )
    return tuple(value)
