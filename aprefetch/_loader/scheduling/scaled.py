"""A pass over workers whose number changes."""

from itertools import chain, islice
from time import perf_counter

from ..making.work import Task
from ..settings import Settings
from ..workers.crew import Crew
from .pooled import PooledMap
from .scaler import Scaler


class ScaledMap(PooledMap):
    """Gives each batch to the least busy worker, since `seed` makes it the same from any.

    The sampler is drawn as far ahead as the most workers would need, so that timing never changes
    what it sees. Only as many batches are made ahead as the present ones need.
    """

    def __init__(
        self, settings: Settings, crew: Crew, to_gpu: bool, pin: bool, scaler: Scaler
    ) -> None:
        super().__init__(settings, crew, to_gpu, pin)
        self._scaler, self._left_at = scaler, perf_counter()
        self._is_starting = True
        scaler.skip(1)

    def take(self) -> Task | None:
        slept = self._pool.slept
        if (task := super().take()) is None or task.outcome is None:
            return task
        scaler, wait = self._scaler, self._pool.slept - slept
        step = perf_counter() - self._left_at - wait  # with receiving it, which no worker can speed
        if self._is_starting or scaler.note(step, wait, task.outcome, self._crew.memory.gauges):
            scaler.skip(scaler.staffing.workers)
        self._left_at = perf_counter()
        return task

    def hand_out(self) -> None:
        super().hand_out()
        if not self._pool.is_whole():
            return
        count, loads = self._scaler.staffing.workers, self._pool.loads()
        if len(loads) != count or max(loads) >= count:
            self._crew.resize(count)
            loads = self._pool.loads()
        ready = [number for number in self._pool.ready() if number < count]
        self._is_starting = len(ready) < count
        tasks = chain(self._tasks, self._crew.early)
        depth = self._settings.depth(self._tasks[0].order.size if self._tasks else 1)
        for task in islice(tasks, (len(ready) or count) * depth + 1):
            if not task.was_submitted:
                task.worker = min(ready or range(count), key=loads.__getitem__)
                loads[task.worker] += 1
                self._submit(task)

    def _hand_out(self, task: Task) -> None:
        """It waits among the tasks for its turn."""
