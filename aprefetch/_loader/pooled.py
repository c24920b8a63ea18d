"""Passes over our workers, in PyTorch's order of who makes which batch."""

from collections import deque
from functools import partial
from time import perf_counter
from typing import Any

from .._device.mover import Mover
from .._device.resolve import CPU
from .._sources.reader import Interrupted
from .._sources.workers import PERSISTENT_GRACE
from .._sync.executor import Executor
from .._sync.threads import Jobs
from .._torch_private.collate import pin_batch
from .order import Order
from .pool import Pool
from .schedules import Made, Schedule, TimedOut, WorkersFailed
from .settings import Settings
from .tasks import Task
from .work import Outcome, Progress, Work
from .worker import NEXT


class Pooled(Schedule):
    """Keeps a window of tasks with the workers, and gives their outcomes in order."""

    def __init__(self, settings: Settings, pool: Pool, to_gpu: bool, pin: bool) -> None:
        self._settings, self._pool, self._to_gpu = settings, pool, to_gpu
        self._window: deque[Task] = deque()
        self._give_up_at: float | None = None
        self.pins = pin
        pool.on_outcome = _Pinning() if pin else None

    def interrupt(self) -> None:
        if self._give_up_at is None:  # persistent workers are worth waiting for
            self._give_up_at = perf_counter() + PERSISTENT_GRACE * self._settings.persistent
        self._pool.wake()

    def close(self) -> None:
        self._window.clear()
        self._pool.on_outcome = None

    def _task(self, order: Any) -> Task:
        task = Task(order)
        task.to_gpu = self._to_gpu
        return task

    def _ready(self) -> Task | None:
        if self._settings.in_order:
            return self._window[0] if self._window[0].outcome else None
        return next((task for task in self._window if task.outcome), None)

    def _while_waiting(self) -> None:
        pass

    def _wait(self) -> Task:
        pool, timeout = self._pool, self._settings.timeout
        if pool.changing:
            pool.failure = "an exception interrupted the DataLoader's workers; start a new pass"
        elif self.pins and not pool.failure:
            pool.poll(0)  # so that later batches are pinned during the step
        since = perf_counter()
        while (task := self._ready()) is None:
            if pool.failure:
                raise WorkersFailed(pool.failure)
            deadlines = [since + timeout if timeout else since + 1e9, self._give_up_at or 1e99]
            if (left := min(deadlines) - perf_counter()) <= 0:
                if deadlines[0] < deadlines[1]:
                    raise TimedOut(timeout)
                pool.failure = "the DataLoader's workers were stuck when the pass ended"
                pool.is_stuck = self._settings.persistent  # which have had their time
                raise Interrupted
            self._while_waiting()
            if pool.poll(left):
                since = perf_counter()
        return task

    def _outcome_of(self, task: Task) -> Outcome:
        self._window.remove(task)
        outcome, task.outcome = task.outcome, None
        assert outcome is not None
        if self.pins and outcome.error is None and not outcome.exhausted:
            try:
                outcome.batch = task.pinning.result() if task.pinning else pin_batch(outcome.batch)
            except Exception as error:
                outcome.error = error
        return outcome


class _Pinning:
    """Pins batches on a thread as they come, as PyTorch's loader does."""

    def __init__(self) -> None:
        self._executor = Executor(Jobs())
        self._set_up_thread = Mover(CPU).thread_setup()

    def __call__(self, task: Task) -> None:
        if task.outcome is not None and task.outcome.batch is not None:
            task.pinning = self._executor.submit("pinning", partial(self._pin, task.outcome.batch))

    def _pin(self, batch: Any) -> Any:
        self._set_up_thread()
        return pin_batch(batch)


class PooledIterable(Pooled):
    """Takes a batch from each worker's copy of the dataset in turn, until all have ended."""

    def begin(self, starts: tuple[Progress, ...], turn: int) -> None:
        count = self._settings.num_workers
        for number, start in enumerate(starts):
            self._pool.send(number, start)
        for number in range(turn, turn + count * self._settings.prefetch_factor):
            self._ask(number % count)

    def take(self) -> Made | None:
        if not self._window:
            return None
        task = self._wait()
        if task.outcome is not None and task.outcome.exhausted:
            self._window = deque(t for t in self._window if t is task or t.worker != task.worker)
        else:
            self._ask(task.worker)
        return self._outcome_of(task), task.worker

    def _ask(self, number: int) -> None:
        self._window.append(task := self._task(NEXT))
        if not self._pool.failure:
            self._pool.submit(task, number)


class PooledMap(Pooled):
    """Gives batch `k` to worker `k % n`, as PyTorch does."""

    def begin(self, order: Order, epoch: int) -> None:
        self._order, self._epoch = order, epoch
        self._size = 1  # of the latest batch
        self._fill()
        self._pool.start_all()

    def take(self) -> Made | None:
        if not self._window:
            return None
        task = self._wait()
        self._fill(1)
        return self._outcome_of(task), task.order

    def close(self) -> None:
        # Batches that were asked for draw from the workers' RNGs, here as in PyTorch's.
        if self._window and self._settings.recipe.concurrency and self._pool.is_usable():
            self._pool.call_off()
        super().close()

    def _room(self) -> int:
        return self._settings.num_workers * self._settings.depth(self._size) - len(self._window)

    def _fill(self, extra: int = 0) -> bool:
        """Return whether the order has run out."""
        while self._room() + extra > 0:
            if (work := self._order.take()) is None:
                return True
            self._size = work.size
            self._window.append(self._ask(work))
        return False

    def _ask(self, work: Work) -> Task:
        task, settings = self._task(work), self._settings
        if not self._pool.failure:
            in_turn = settings.in_order and settings.seed is None
            self._pool.submit(
                task, work.number % settings.num_workers if in_turn else self._freest()
            )
        return task

    def _freest(self) -> int:
        loads = self._pool.loads()
        return loads.index(min(loads))
