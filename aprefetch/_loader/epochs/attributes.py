"""What samplers and datasets carry from pass to pass without a `state_dict`.

That is their generators, and the counters that have moved since the loader first met them.
"""

import random
from typing import Any

from . import rngs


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
            if self._first.get(key, value) != value or key.endswith("epoch")
        }
        return moved | rngs.save(self.generators())

    def restore(self, saved: dict[str, Any]) -> None:
        """Those that an object lacks, it makes anew as it is iterated."""
        rngs.load(self.generators(), saved)
        for key, value in self.counters().items():
            if type(saved.get(key)) is int and saved[key] != value:
                name, _, attribute = key.partition(".")
                vars(self._counting[name])[attribute] = saved[key]
