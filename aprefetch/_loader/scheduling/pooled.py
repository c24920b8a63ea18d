"""Passes over our workers, in PyTorch's order of who makes which batch."""

import contextlib
import math
import warnings
from collections import deque
from functools import partial
from time import monotonic, perf_counter
from typing import Any

from ..._device.mover import Mover
from ..._device.resolve import CPU
from ..._sources.reader import Interrupted
from ..._sources.workers import PERSISTENT_GRACE
from ..._sync.executor import Executor
from ..._sync.threads import Jobs
from ..._torch_private.collate import pin_batch
from ..epochs.position import Position
from ..making.work import NEXT, Start, Task, Work, count_good
from ..settings import Settings
from ..workers.crew import Crew
from ..workers.pool import Began
from .faults import Blame
from .restarts import Restarts
from .supply import Supply, TimedOut, WorkersFailed

_DEEPEST = 4096  # batches asked of one worker's iterable


class Pooled(Supply):
    """Keeps tasks with the workers, and gives them back in order."""

    def __init__(self, settings: Settings, crew: Crew, to_gpu: bool, pin: bool) -> None:
        super().__init__()
        assert crew.pool is not None
        self._settings, self._crew, self._pool, self._to_gpu = settings, crew, crew.pool, to_gpu
        self._blame = Blame(settings.recipe)
        self._give_up_at = math.inf
        self._is_patient = self._is_stuck = False
        self.pins = pin
        self._pinning = _Pinning() if pin else None

    def begin(self, starts: list[Start], origin: Position) -> None:
        """A replay may take long, and must not be found wrong after a batch has been given."""
        for number, start in enumerate(starts):
            if start.progress is None:
                self._pool.tell(number, start)
            else:
                self._tasks.append(task := Task(start, number))
                task.is_first = True
                self._submit(task)
        while self._tasks:
            outcome = self._wait(math.inf).outcome
            self._tasks.popleft()
            if outcome is not None and (error := outcome.error) is not None:
                self._crew.stop()  # the others have moved on
                raise error if isinstance(error, BaseException) else error.rebuild()

    def take(self) -> Task | None:
        self.hand_out()
        if not self._tasks:
            return None
        task = self._next_task()
        self._tasks.remove(task)
        self._blame.note_success(task.worker)
        self._crew.memory.look(self._settings.recipe.dataset)
        if self._pinning is not None:
            self._pinning.finish(task)
        return task

    def in_hand(self) -> int | None:
        if self._pool.is_whole():
            self._poll(0)
        return count_good(self._tasks)

    def interrupt(self, patiently: bool) -> None:
        if self._give_up_at == math.inf:  # a reader that waits for stuck ones frees us of them
            self._is_patient = patiently and self._settings.persistent
            self._give_up_at = perf_counter() + PERSISTENT_GRACE * self._is_patient
        self._pool.wake()

    def close(self) -> None:
        # Batches that were asked for draw from the workers' RNGs, here as in PyTorch's.
        if self._is_stuck:
            self._crew.stop(0.05)
        elif self._tasks and self._settings.recipe.concurrency and self._pool.is_whole():
            self._crew.early.clear()  # their reads are called off too
            self._pool.call_off()
        super().close()

    def _next_task(self) -> Task:
        """With `retries`, it is the worker that times out, and not the consumer."""
        timeout = self._settings.timeout
        return self._wait(timeout if timeout and not self._settings.recipe.retries else math.inf)

    def _wants(self, task: Task) -> bool:
        return task in self._tasks or task in self._crew.early

    def _submit(self, task: Task) -> None:
        task.to_gpu = self._to_gpu
        if self._pool.is_whole():
            self._pool.submit(task.worker, task)

    def _ready(self) -> Task | None:
        if self._settings.in_order or self._tasks[0].is_first:
            return self._tasks[0] if self._tasks[0].outcome else None
        return next((task for task in self._tasks if task.outcome), None)

    def _wait(self, timeout: float) -> Task:
        if self._pinning is not None and self._pool.is_whole():
            self._poll(0)  # so that later batches are pinned during the step
        due, since = perf_counter() + timeout, monotonic()
        while (task := self._ready()) is None:
            if not self._pool.is_whole():
                raise WorkersFailed(
                    "the DataLoader's workers were stopped or interrupted; start a new pass"
                )
            if self._settings.timeout:
                self._end_hung_workers(since)
            if self._pool.lost:
                self._recover(next(iter(self._pool.lost)))
                due = perf_counter() + timeout
                continue
            if due <= (now := perf_counter()) and self._has_left_overs():
                due = now + timeout  # they end or are killed, each by its own clock
            if (left := min(due, self._give_up_at) - now) <= 0:
                if due < self._give_up_at:
                    raise TimedOut(timeout)
                self._is_stuck = self._is_patient
                raise Interrupted
            if self._poll(left):
                due = perf_counter() + timeout
            self.hand_out()
        return task

    def _poll(self, timeout: float) -> bool:
        done = self._pool.poll(timeout)
        for task in done if self._pinning is not None else ():
            self._pinning.start(task)  # type: ignore[union-attr]
        return bool(done)

    def _end_hung_workers(self, waiting_since: float) -> None:
        """One that hangs in an earlier pass's batch is replaced even with no `retries`."""
        for worker in self._pool.hung(self._settings.timeout, waiting_since):
            if self._settings.recipe.retries or self._is_left_over(self._pool.began(worker)):
                self._pool.kill_hung(worker, self._settings.timeout)

    def _has_left_overs(self) -> bool:
        return any(self._is_left_over(self._pool.began(worker)) for worker in self._pool.loads())

    def _is_left_over(self, began: Began | None) -> bool:
        return began is not None and not self._wants(began.task)

    def _recover(self, worker: int) -> None:
        lost = self._pool.lost[worker]
        tasks = [task for task in lost.tasks if self._wants(task)]
        for task in lost.tasks:  # one that is wanted later has to be sent again
            task.was_submitted = task in tasks
        is_excused = lost.stuck_at is not None and self._is_left_over(lost.began)
        if not is_excused and (failure := self._blame.judge(worker, lost, tasks)) is not None:
            raise WorkersFailed(failure + (lost.stuck_at or ""))
        self._replace(worker, tasks)
        if not lost.by_ctrl_c:
            how = lost.how + self._blame.sample_of(lost)
            message = f"{how}; it was replaced, and its batches are made again"
            warnings.warn(message + (lost.stuck_at or ""), RuntimeWarning, stacklevel=1)

    def _replace(self, worker: int, tasks: list[Task]) -> None:
        self._crew.replace(worker)
        for task in tasks:
            self._submit(task)


class PooledMap(Pooled):
    """Gives batch `k` to worker `k % n`, as PyTorch does."""

    def __init__(self, settings: Settings, crew: Crew, to_gpu: bool, pin: bool) -> None:
        super().__init__(settings, crew, to_gpu, pin)
        self._inherited, crew.early = crew.early, deque()
        self._asked_early: deque[Task] = deque()

    def task_for(self, work: Work) -> Task:
        """Return the task that the last pass began for this work, or else a new one."""
        if self._inherited:
            early = self._inherited.popleft()
            with contextlib.suppress(Exception):  # indices may be anything
                if early.to_gpu == self._to_gpu and early.order[:6] == work[:6]:
                    return early
            self._inherited.clear()
        return Task(work)

    def _wants(self, task: Task) -> bool:
        return super()._wants(task) or task in self._inherited or task in self._asked

    def ask_early(self, task: Task) -> None:
        self._asked_early.append(task)

    def wake(self) -> None:
        self._pool.wake()

    def hand_out(self) -> None:
        super().hand_out()
        while self._asked_early:
            self._crew.early.append(task := self._asked_early.popleft())
            self._hand_out(task)

    def _hand_out(self, task: Task) -> None:
        if task.was_submitted:
            return
        if self._settings.in_order:
            task.worker = task.order.number % self._settings.num_workers
        else:
            loads = self._pool.loads()
            task.worker = min(loads, key=loads.__getitem__, default=0)
        self._submit(task)


class PooledIterable(Pooled):
    """Takes a batch from each worker's copy of the dataset in turn, until all have ended."""

    def begin(self, starts: list[Start], origin: Position) -> None:
        recipe, count, turn = self._settings.recipe, self._settings.num_workers, origin.turn
        self._restarts = [Restarts(recipe, *x) for x in zip(starts, origin.workers, strict=True)]
        super().begin(starts, origin)
        for number in range(turn, turn + count * min(self._settings.prefetch_factor, _DEEPEST)):
            self.ask(Task(NEXT, number % count))
        self.hand_out()

    def take(self) -> Task | None:
        if (task := super().take()) is None:
            return None
        self._restarts[task.worker].note(task.outcome)
        if task.outcome is not None and task.outcome.exhausted:
            self._tasks = deque(each for each in self._tasks if each.worker != task.worker)
        else:
            self.ask(Task(NEXT, task.worker))
            self.hand_out()
        return task

    def _next_task(self) -> Task:
        while self._restarts[(task := super()._next_task()).worker].will_retry(task.outcome):
            self._replace(task.worker, [])
        return task

    def _replace(self, worker: int, tasks: list[Task]) -> None:
        """Keep the good batches that have come, and ask a new worker for the rest."""
        if any(isinstance(task.order, Start) for task in tasks):
            return super()._replace(worker, tasks)
        pending = deque(task for task in self._tasks if task.worker == worker)
        while pending and (outcome := pending[0].outcome) and outcome.error is None:
            self._restarts[worker].note(pending.popleft().outcome)
        for task in pending:
            task.outcome = task.pinning = None
        self._crew.replace(worker)
        self._pool.tell(worker, self._restarts[worker].order())
        for task in pending:
            self._submit(task)
        return None

    def _hand_out(self, task: Task) -> None:
        if not task.was_submitted:
            self._submit(task)


class _Pinning:
    """Pins batches on a thread as they come, as PyTorch's loader does."""

    def __init__(self) -> None:
        self._executor = Executor(Jobs())
        self._set_up_thread = Mover(CPU).thread_setup()

    def start(self, task: Task) -> None:
        if task.outcome is not None and task.outcome.batch is not None:
            task.pinning = self._executor.submit("pinning", partial(self._pin, task.outcome.batch))

    def finish(self, task: Task) -> None:
        if (outcome := task.outcome) is not None and outcome.batch is not None:
            try:
                outcome.batch = task.pinning.result() if task.pinning else pin_batch(outcome.batch)
            except Exception as error:
                outcome.error = error

    def _pin(self, batch: Any) -> Any:
        self._set_up_thread()
        return pin_batch(batch)
