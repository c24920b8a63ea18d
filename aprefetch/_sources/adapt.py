"""Check a user's source, and choose its adapter, once."""

import inspect
from collections.abc import AsyncIterable
from typing import Any

from torch.utils.data import DataLoader

from .loader import LoaderSource
from .ours import Loads, LoadsSource, Prefetched, PrefetchedSource, Pushed, PushedSource
from .source import Source
from .traits import is_from_accelerate, is_sync


def adapt(value: Any, restart: bool | None) -> Source:
    _check(value)
    if isinstance(value, Pushed):
        return PushedSource(value, restart)
    if isinstance(value, Prefetched):
        return PrefetchedSource(value, restart)
    if isinstance(value, Loads) and not is_from_accelerate(value):  # which poses as what it wraps
        return LoadsSource(value, restart)
    if isinstance(value, DataLoader):
        return LoaderSource(value, restart)
    return Source(value, restart)


def _check(value: Any) -> None:
    if isinstance(value, type):
        advice = f"pass an instance: {value.__name__}(...)"
    elif is_sync(value) or isinstance(value, AsyncIterable):
        return
    elif inspect.isgeneratorfunction(value) or inspect.isasyncgenfunction(value):
        advice = f"call the generator function: {getattr(value, '__name__', 'function')}()"
    elif inspect.isawaitable(value):
        advice = "await it first"
    else:
        advice = "pass a DataLoader, or anything else that `for` or `async for` accepts"
    raise TypeError(f"source must be iterable, and {value!r} is not; {advice}")
