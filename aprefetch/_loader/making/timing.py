"""Time a small share of the batches, and watch a smaller share of the samples."""

from collections.abc import Callable
from time import perf_counter, process_time, thread_time
from typing import Any

from ..._observe.breakdown import Breakdown
from ..._observe.machine import core_wait
from ..._sync import rngs

_SHARE = 0.004  # of the time, which each of the two may take

Costs = dict[Any, float]  # they add up over batches; `advice.py` reads them


class Timing:
    """One maker's. A batch that is not timed costs one look at the clock."""

    def __init__(self, *, has_threads: bool) -> None:
        self._has_threads = has_threads
        self._cpu = process_time if has_threads else thread_time
        self._costs: Costs | None = None
        self._watched: list[Breakdown] = []
        self._batch_due = self._lap = self._overhead = 0.0
        self._read_due: float | None = None  # the first read is slow, and says little

    def begin(self) -> None:
        self._costs = None
        if (since := perf_counter()) >= self._batch_due:
            queued, cpu = core_wait(of_all_threads=self._has_threads), self._cpu()
            self._lap = perf_counter()
            self._costs = {"wall": -self._lap, "cpu": -cpu, "core wait": -queued}
            self._overhead = 3 * (self._lap - since)

    def lap(self, stage: str) -> None:
        """Put the time since the last lap down to a stage."""
        if self._costs is not None:
            since, self._lap = self._lap, perf_counter()
            self._costs[stage] = self._costs.get(stage, 0) + self._lap - since

    def end(self, samples: int) -> Costs | None:
        if (costs := self._costs) is None:
            return None
        costs["wall"] += (now := perf_counter())
        costs["cpu"] += self._cpu()
        costs["core wait"] += core_wait(of_all_threads=self._has_threads)
        costs["samples"] = samples
        self._costs, self._batch_due = None, now + min(self._overhead, 1e-3) / _SHARE
        while self._watched:
            watched = self._watched.pop()
            for kind, found in (("part", watched.parts), ("fact", watched.facts | {"reads": 1})):
                for name, value in found.items():
                    costs[kind, name] = costs.get((kind, name), 0) + value
        return costs

    def around(self, read: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            if self._read_due is None:
                self._read_due = 0.0
            elif perf_counter() >= self._read_due:
                return self._watch(read, *arguments)
            return read(*arguments)

        return timed

    def _watch(self, read: Callable[..., Any], *arguments: Any) -> Any:
        self._read_due, cpu = perf_counter() + 1, thread_time()  # other threads pass meanwhile
        before, breakdown = rngs.fingerprints(), Breakdown()
        value = breakdown.watch(read, *arguments)
        breakdown.facts["draws"] = bool(rngs.used_since(before))
        self._watched += [breakdown] * breakdown.is_whole
        self._read_due = perf_counter() + (thread_time() - cpu) / _SHARE
        return value
