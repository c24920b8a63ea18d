"""Measure a loader's pace for `num_workers="auto"`, and keep a record of what was decided."""

from collections import Counter, deque
from statistics import median
from time import perf_counter

from ..._batch.tree import size_of
from ..._observe import timeline
from ..._observe.machine import ranks_here, spare_memory, usable_cores
from ..making.work import Outcome
from ..settings import most_workers
from ..workers.memory import Gauge
from .scaling import Pace, Room, Staffing, decide

_SECONDS, _BATCHES = 0.4, 4  # the least in one reading
_LEAST_MEMORY = 2**25  # that a worker is taken to need


class Scaler:
    """One loader's. What it has learnt lasts from pass to pass."""

    def __init__(self) -> None:
        self.staffing = Staffing()
        self.record: deque[str] = deque(maxlen=20)
        self._cores = self._batches = self._to_skip = 0
        self._making: Counter[str] = Counter()  # the latest costs
        self._begin_reading()

    def skip(self, batches: int) -> None:
        """Leave out those that show how workers start, and not how they run."""
        self._to_skip = batches

    def note(self, step: float, wait: float, outcome: Outcome, gauges: list[Gauge]) -> bool:
        """Count a batch. Return whether the number of workers is to change."""
        self._batches += 1
        costs = Counter[str]()
        if outcome.costs:  # which only some batches have
            costs.update({k: outcome.costs[k] for k in ("wall", "cpu", "core wait")}, timed=1)
        if self._to_skip:
            self._to_skip, self._making = self._to_skip - 1, self._making or costs
            return False
        self._steps.append(step)
        self._waited += wait
        self._seconds += step + wait
        self._costs.update(costs)
        count, taken = self.staffing.workers, len(self._steps)
        # Batches come in waves, one from each worker.
        if self._seconds < _SECONDS or taken < max(_BATCHES, 2 * count) or taken % count:
            return False
        self._making = self._costs or self._making
        if self._making:
            self._decide(self._pace(), self._room(outcome, gauges))
        self._begin_reading()
        return self.staffing.workers != count

    def _begin_reading(self) -> None:
        self._steps: list[float] = []
        self._waited = self._seconds = 0.0
        self._costs: Counter[str] = Counter()

    def _pace(self) -> Pace:
        step, costs = median(self._steps), self._making
        seconds = max(self._seconds - max(self._steps) + step, 1e-9)
        on_a_core, queued = costs["cpu"] / costs["wall"], costs["core wait"] / costs["wall"]
        making = costs["wall"] / costs["timed"]
        return Pace(
            len(self._steps) / seconds,
            self._waited / seconds,
            step,
            making,
            1 - on_a_core - queued,
            on_a_core,
        )

    def _room(self, outcome: Outcome, gauges: list[Gauge]) -> Room:
        self._cores = self._cores or usable_cores()
        each = max([_LEAST_MEMORY, *map(Gauge.latest, gauges)]) + 4 * size_of(outcome.batch)
        spare = spare_memory() // ranks_here()
        return Room(self._cores, most_workers(), spare // (2 * each))  # they may yet grow

    def _decide(self, pace: Pace, room: Room) -> None:
        before = self.staffing.workers
        self.staffing, why = decide(self.staffing, pace, room)
        if why is not None:
            change = f"from {before} to {self.staffing.workers} workers"
            self.record.append(f"at batch {self._batches}, {change}: {why}")
            timeline.record(timeline.Decision("loader workers", perf_counter(), change, why))
