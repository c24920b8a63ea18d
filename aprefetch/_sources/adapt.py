"""Check a user's source, and choose its adapter, once."""

import inspect
from collections.abc import AsyncIterable
from typing import Any

from torch.utils.data import DataLoader

from .loader import LoaderSource
from .source import Source
from .traits import is_sync


def adapt(value: Any, *, pack: bool) -> Source:
    _check(value)
    if (own := getattr(type(value), "__aprefetch_source__", None)) is not None:
        source: Source = own(value)
        return source
    return LoaderSource(value, pack) if isinstance(value, DataLoader) else Source(value)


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
