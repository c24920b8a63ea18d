"""What samplers and datasets carry from pass to pass without a `state_dict`.

That is their generators, and the counters that have moved and the lists that have been shuffled
since the loader first met them.
"""

import copy
import random
from typing import Any

import numpy as np

from ..._batch.digest import digest_of
from . import rngs


def is_epoch(key: str) -> bool:
    return key.endswith("epoch") and "per_" not in key


class Attributes:
    """Saves and restores those of some objects, as `{"holder.attribute": value}`."""

    def __init__(
        self, holders: dict[str, Any], counting: dict[str, Any], first: dict[str, int]
    ) -> None:
        """Only `counting` have counters. `first` lasts, and has each one's earliest value."""
        self._holders, self._counting, self._first = holders, counting, first
        for name in counting.keys() - first.keys():
            counters = self.counters().items()
            first.update({key: n for key, n in counters if key.startswith(f"{name}.")} | {name: 0})
            for key, value in self._orders().items():
                first.setdefault(key, digest_of(value))
                first.setdefault(f"{key} length", len(value))

    def generators(self) -> dict[str, Any]:
        return {
            f"{name}.{key}": value
            for name, holder in self._holders.items()
            for key, value in getattr(holder, "__dict__", {}).items()
            if isinstance(value, rngs.GENERATORS) and not isinstance(value, random.SystemRandom)
        }

    def counters(self) -> dict[str, int]:
        return {
            f"{name}.{key}": value
            for name, holder in self._counting.items()
            if hasattr(holder, "__dict__")
            for kind in (*reversed(type(holder).__mro__), holder)
            for key, value in vars(kind).items()
            if type(value) is int and value >= 0 and not key.startswith("__")
        }

    def save(self) -> dict[str, Any]:
        moved = {
            key: value
            for key, value in self.counters().items()
            if self._first.get(key, value) != value or is_epoch(key)
        }
        shuffled = {
            key: copy.deepcopy(rngs.plain(value))
            for key, value in self._orders().items()
            if self._first.get(f"{key} length") == len(value)
            and self._first[key] != digest_of(value)
        }
        return moved | shuffled | rngs.save(self.generators())

    def restore(self, saved: dict[str, Any]) -> None:
        """Those that an object lacks, it makes anew as it is iterated."""
        rngs.load(self.generators(), saved)
        for key, value in self.counters().items():
            if type(saved.get(key)) is int and saved[key] != value:
                name, _, attribute = key.partition(".")
                vars(self._counting[name])[attribute] = saved[key]
        for key, value in self._orders().items():
            if isinstance(order := saved.get(key), list) and len(order) == len(value):
                value[:] = copy.deepcopy(order)

    def _orders(self) -> dict[str, Any]:
        return {
            f"{name}.{key}": value
            for name, holder in self._counting.items()
            if not hasattr(holder, "state_dict")
            for key, value in getattr(holder, "__dict__", {}).items()
            if _is_order(value)
        }


def _is_order(value: Any) -> bool:
    """Tell a list of indices or names, or of such lists."""
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind in "iu" and value.flags.writeable
    if type(value) is not list or not value:
        return False
    return type(value[0]) in (int, str) or (type(value[0]) is list and _is_order(value[0]))
