"""What may follow a pass that was left with batches read ahead."""

import contextlib
import enum
import gc
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any
from weakref import WeakValueDictionary

from .traits import is_collection, is_indexed


class Restart(enum.Enum):
    """What is known of a source's next `iter()`."""

    AFRESH = "starts from the beginning, so the batches are discarded"
    GOES_ON = "goes on, so the batches are kept"
    UNKNOWN = "may do either"


AFRESH, GOES_ON, UNKNOWN = Restart

# The objects, by id, whose last pass discarded batches. Often each pass has a stream of its own.
_cut_short: WeakValueDictionary[int, Any] = WeakValueDictionary()
_cut_short_builtins: dict[int, Any] = {}  # which take no weak reference


def restart_of(value: Any) -> Restart:
    if isinstance(value, Iterator | AsyncIterator):
        package = type(value).__module__.partition(".")[0]
        is_known = package in sys.stdlib_module_names or package in ("torch", "torchdata")
        return GOES_ON if is_known else UNKNOWN
    return AFRESH if is_collection(value) or is_indexed(value) else UNKNOWN


def note_lost_batches(value: Any) -> None:
    for each in _innermost(value):
        try:
            _cut_short[id(each)] = each
        except TypeError:
            _cut_short_builtins[id(each)] = each


def forgive(value: Any) -> None:
    """The user has said where this source is to go on."""
    for each in _innermost(value):
        _cut_short.pop(id(each), None)
        _cut_short_builtins.pop(id(each), None)


def was_cut_short(value: Any) -> bool:
    return any(id(x) in _cut_short or id(x) in _cut_short_builtins for x in _innermost(value))


def gap_error(value: Any) -> RuntimeError:
    return RuntimeError(
        f"an earlier pass over this {type(value).__name__} was left with batches read ahead, which "
        "this one might skip. If each iter() starts afresh, or the gap does not matter, pass "
        "restart=True. If it goes on where it was, keep one stream open for all passes, with "
        "restart=False"
    )


def drop_unreachable() -> None:
    """Let go of the built-ins that only this module holds."""
    for key in list(_cut_short_builtins):
        with contextlib.suppress(KeyError):
            if sys.getrefcount(_cut_short_builtins[key]) <= 2:
                del _cut_short_builtins[key]


def _innermost(value: Any) -> list[Any]:
    """Look through `enumerate`, `zip`, `islice` and the like, to the iterators that they read."""
    found, pending, seen = [], [value], set()
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        inner: list[Any] = []
        if type(each).__module__ == "itertools" or type(each) in (enumerate, zip, map, filter):
            held = (x if type(x) is tuple else [x] for x in gc.get_referents(each))
            inner = [x for some in held for x in some if isinstance(x, Iterator)]
        pending += inner
        found += [] if inner else [each]
    return found
