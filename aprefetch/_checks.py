"""Refuse a wrong argument at the call, naming it, what came and what would do."""

import inspect
import math
import numbers
import warnings
from collections.abc import AsyncIterable, Collection
from dataclasses import replace
from typing import Any

from ._runtime.options import Options
from ._runtime.sources import is_from_accelerate, is_sync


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


def stream_options(source: Any, options: Options) -> Options:
    """Check a source and the options for it, and return those in their plain types."""
    _source(source)
    sync_function("transform", options.transform)
    flag("pin", options.pin)
    flag("checkpoint", options.checkpoint)
    if options.snapshot is not None:
        flag("snapshot", options.snapshot)
    max_bytes, timeout = options.max_bytes, options.timeout
    options = replace(
        options,
        depth=whole_number("depth", options.depth, 0),
        max_bytes=None if max_bytes is None else whole_number("max_bytes", max_bytes, 1),
        copy_streams=whole_number("copy_streams", options.copy_streams, 1),
        keep_on_host=_keys(options.keep_on_host),
        timeout=None if timeout is None else seconds("timeout", timeout, zero_ok=False),
    )
    has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
    if options.checkpoint and not has_state:
        raise TypeError(
            "checkpoint=True needs a source with state_dict() and load_state_dict(), which "
            f"{type(source).__name__} lacks; torchdata's StatefulDataLoader is a DataLoader "
            "that has them"
        )
    if options.depth and is_from_accelerate(source):
        warnings.warn(
            "a loader prepared by Accelerate flags the end of the epoch as it is read, so reading "
            "ahead moves gradient-accumulation steps; use depth=0 to keep the run the same",
            stacklevel=3,
        )
    return options


def _source(source: Any) -> None:
    if isinstance(source, type):
        advice = f"pass an instance: {source.__name__}(...)"
    elif is_sync(source) or isinstance(source, AsyncIterable):
        return
    elif inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
        advice = f"call the generator function: {getattr(source, '__name__', 'function')}()"
    elif inspect.isawaitable(source):
        advice = "await it first"
    else:
        advice = "pass a DataLoader, or anything else that `for` or `async for` accepts"
    raise TypeError(f"source must be iterable, and {source!r} is not; {advice}")


def _keys(keys: Any) -> tuple[str | int, ...]:
    if (
        isinstance(keys, str | bytes)
        or not isinstance(keys, Collection)
        or not all(isinstance(key, str | int) for key in keys)
    ):
        raise TypeError(
            f"keep_on_host must be a list of keys or positions, such as ['names'], not {keys!r}"
        )
    return tuple(keys)
