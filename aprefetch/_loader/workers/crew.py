"""A loader's workers from pass to pass. Its iterators hold this, so the workers end with them."""

import contextlib
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from ..._sync.threads import Jobs
from ..._sync.waiting import on_a_loop
from ..making.work import Task
from ..settings import Settings
from .memory import MemoryWatch
from .pool import Pool
from .process import Identity


class Crew:
    """The pool, and the settings and seed that it was started with."""

    def __init__(self, memory: MemoryWatch) -> None:
        self.memory = memory
        self.pool: Pool | None = None
        self.settings: Settings | None = None
        self.base_seed = 0
        self.early: deque[Task] = deque()  # the first batches of the next epoch
        self.pytorchs: Any = None  # the iterator that owns a DataPipe's workers
        self._replaced = 0

    def is_running(self) -> bool:
        return self.pool is not None and self.pool.is_usable()

    def start(self, settings: Settings, base_seed: int) -> None:
        self.stop()
        self.settings, self.base_seed, self._replaced = settings, base_seed, 0
        self.pool = Pool(settings.recipe, settings.context, shows_stacks=settings.timeout > 0)
        self.resize(settings.num_workers)

    def resize(self, count: int) -> None:
        """Have the workers below `count`. The others go once they have no tasks."""
        assert self.pool is not None
        loads = self.pool.loads()
        spare = [number for number in loads if number >= count and not loads[number]]
        spare = [number for number in spare if number not in self.pool.lost]
        for number in spare:
            self.pool.retire(number)
        for number in (missing := [n for n in range(count) if n not in loads]):
            self.pool.add(self._identity(number))
        if spare or missing:
            self.memory.follow(self.pool.gauges())

    def replace(self, number: int) -> None:
        """The dead one's seed would repeat the augmentation of the epoch's first batches.

        An iterable has to repeat its draws, to get back to where it was.
        """
        assert self.pool is not None and self.settings is not None
        self._replaced += not self.settings.recipe.iterable
        self.pool.replace(self._identity(number))
        self.memory.follow(self.pool.gauges())

    def _identity(self, number: int) -> Identity:
        assert self.settings is not None
        count = self.settings.most_workers()
        return Identity(number, count, self.base_seed + self._replaced * count + number)

    def stop(self, *patience: float) -> None:
        pool, self.pool, self.settings, self.pytorchs = self.pool, None, None, None
        self.early.clear()
        if pool is not None:
            pool.close(*patience)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or self.pool is None:
            return
        if not on_a_loop():
            self.stop()
            return
        with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
            Jobs().spawn("clean-up", self.pool.close)
