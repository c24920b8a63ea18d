"""Refuse a wrong argument at the call, naming it, what came and what would do."""

import inspect
import math
import numbers
from collections.abc import Collection
from typing import Any


def whole_number(name: str, value: Any, minimum: int) -> int:
    message = f"{name} must be a whole number of at least {minimum}, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(message)
    if int(value) < minimum:
        raise ValueError(message)
    return int(value)


def seconds(name: str, value: Any, *, zero_ok: bool) -> float:
    least = "0 or more" if zero_ok else "above 0"
    message = f"{name} must be a finite number of seconds, {least}, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    if not 0 <= float(value) < math.inf or (value == 0 and not zero_ok):
        raise ValueError(message)
    return float(value)


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def one_of(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def sync_function(name: str, value: Any, *, optional: bool = True) -> None:
    if value is None and optional:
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
