"""Follow the workers' anonymous memory, and warn before the system kills one for it."""

import contextlib
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from time import perf_counter
from typing import Any, NamedTuple

import psutil

from ..._observe.machine import anonymous_memory, free_memory, ranks_here
from ..making.work import FIRST_MEMORY, MEMORY

_LOOK_EVERY = 0.25  # seconds
_NOTABLE = 2**25  # bytes of growth in each worker
_MANY = 100_000  # items


class Gauge(NamedTuple):
    """One worker's readings, which it takes itself. They outlast it."""

    pid: int
    vitals: Any

    def latest(self) -> int:
        return int(self.vitals[MEMORY])

    def growth(self) -> int:
        return int(self.vitals[MEMORY] - self.vitals[FIRST_MEMORY])

    def now(self) -> int:
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self.pid) in psutil.Process().children(recursive=True):
                return anonymous_memory(self.pid) or self.latest()
        return self.latest()


def is_running_out(growth: Sequence[int], free: int) -> bool:
    """`growth` is that of all workers together, at each of the latest readings."""
    rises = [after - before for before, after in pairwise(growth[-3:])]
    if len(rises) < 2 or min(rises) <= 0 or growth[-1] < 2 * _NOTABLE:
        return False
    return free < max(growth[-1], 5 * rises[-1])


class MemoryWatch:
    """One loader's. It warns once."""

    def __init__(self) -> None:
        self.gauges: list[Gauge] = []  # of the current or last workers
        self._growth: deque[int] = deque(maxlen=3)
        self._due, self._has_warned = 0.0, False

    def follow(self, gauges: list[Gauge]) -> None:
        self.gauges = gauges

    def look(self, dataset: Any) -> None:
        if self._has_warned or (now := perf_counter()) < self._due:
            return
        self._due, growth = now + _LOOK_EVERY, sum(gauge.growth() for gauge in self.gauges)
        growth *= ranks_here()  # whose workers grow alike
        if self._growth and abs(growth - self._growth[-1]) <= max(growth / 50, 2**20):
            return
        self._growth.append(growth)
        if growth >= _NOTABLE and is_running_out([*self._growth], free := free_memory()):
            self._has_warned = True
            warnings.warn(
                f"the workers' memory keeps growing, by {growth / 2**20:.0f} MiB so far, and only "
                f"{free / 2**20:.0f} MiB is left. {_remedy(*largest_container(dataset))}",
                RuntimeWarning,
                stacklevel=1,
            )

    def advice(self, dataset: Any) -> str | None:
        if (growth := max((gauge.growth() for gauge in self.gauges), default=0)) < _NOTABLE:
            return None
        name, length = largest_container(dataset)
        grown = f"A worker has grown by {growth / 2**20:.0f} MiB."
        return f"{grown} {_remedy(name, length)}" if length >= _MANY else None


def largest_container(dataset: Any) -> tuple[str, int]:
    return max(_containers(dataset, "dataset", 4), key=lambda x: x[1], default=("dataset", 0))


def _containers(value: Any, path: str, depth: int) -> Iterator[tuple[str, int]]:
    parts: Any = ()
    if isinstance(value, dict):
        yield path, len(value)
        parts = [(f"[{key!r:.30}]", part) for key, part in islice(value.items(), 16)]
    elif isinstance(value, list | tuple | set | deque):
        yield path, len(value)
        parts = [(f"[{number}]", part) for number, part in enumerate(islice(value, 16))]
    elif not callable(value) and type(value).__name__ != "module":
        parts = [(f".{name}", part) for name, part in getattr(value, "__dict__", {}).items()]
    for step, part in parts if depth else ():
        yield from _containers(part, path + step, depth - 1)


def _remedy(name: str, length: int) -> str:
    if not length:
        return "If the dataset reads a long list, keep that in an aprefetch.SharedList."
    return (
        f"The largest container is {name}, with {length:,} items, and each worker copies those "
        "that it reads: keep them in an aprefetch.SharedList."
    )
