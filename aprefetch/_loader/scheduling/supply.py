"""A pass's supply of batches, and the kinds that need no workers of ours."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from ..._batch.digest import digest_of
from ..._sources.reader import END, Interrupted
from ..._sync.overlap import Trust
from ..epochs.position import Position
from ..making.makers import maker_for
from ..making.work import NEXT, Outcome, Progress, Start, Task, Work
from ..settings import Settings
from .restarts import Restarts


class TimedOut(RuntimeError):
    """Nothing came within the loader's `timeout`. The batch is still to come."""

    def __init__(self, timeout: float) -> None:
        super().__init__(f"DataLoader timed out after {timeout} seconds")


class WorkersFailed(RuntimeError):
    """The pass cannot go on."""


class Supply:
    """Turns tasks into outcomes. One thread may `ask` while another takes."""

    pins = False  # it has done for its batches what `pin_memory` asks

    def __init__(self) -> None:
        self._asked: deque[Task] = deque()  # and not yet handed to whoever makes them
        self._tasks: deque[Task] = deque()

    def begin(self, starts: list[Start], origin: Position) -> None:
        """Bring each copy of the dataset to its place, or raise."""

    def in_hand(self) -> int | None:
        """Count the good batches that come next and are ready. None if there never are any."""
        return None

    def progress_now(self) -> Progress | None:
        """Take a snapshot of the dataset, if it is in this process and that can be done."""
        return None

    def task_for(self, work: Work) -> Task:
        return Task(work)

    def ask_early(self, task: Task) -> None:
        """Begin a batch of the next epoch."""

    def wake(self) -> None:
        """Have a `take` on another thread see what has been asked."""

    def ask(self, task: Task) -> None:
        self._asked.append(task)

    def hand_out(self) -> None:
        while self._asked:
            # Each step can be repeated, should a signal handler raise between them.
            if not self._tasks or self._tasks[-1] is not self._asked[0]:
                self._tasks.append(self._asked[0])
            self._hand_out(self._asked[0])
            self._asked.popleft()

    def has_tasks(self) -> bool:
        return bool(self._asked or self._tasks)

    def take(self) -> Task | None:
        """Return the next task, with its outcome. Return None if there is none."""
        return None

    def remake(self, task: Task) -> None:
        """Put a task before all others."""
        task.is_first = True
        self._tasks.appendleft(task)
        self._hand_out(task)

    def interrupt(self, patiently: bool) -> None:
        """Make `take` raise `Interrupted`, where it can. Any thread may call this."""

    def close(self) -> None:
        """Stop whatever works for this pass alone."""
        self._asked.clear()
        self._tasks.clear()

    def _hand_out(self, task: Task) -> None:
        pass


class Local(Supply):
    """Reads in this process."""

    def __init__(self, settings: Settings, trust: Trust, first: dict[str, int]) -> None:
        super().__init__()
        self._maker = maker_for(settings.recipe, None, trust, [0, 0, 0], first)
        self._recipe = settings.recipe
        self._maker.timeout = settings.timeout

    def begin(self, starts: list[Start], origin: Position) -> None:
        for start in starts:
            self._maker.make(start)

    def progress_now(self) -> Progress | None:
        return self._maker.progress_now()

    def interrupt(self, patiently: bool) -> None:
        self._maker.interrupt()

    def close(self) -> None:
        super().close()
        self._maker.close()


class LocalMap(Local):
    """With `concurrency`, the reads of the next batches are under way."""

    def take(self) -> Task | None:
        self.hand_out()
        if not self._tasks:
            return None
        try:
            self._tasks[0].outcome = self._maker.make(self._tasks[0].order)
        except TimeoutError:
            raise TimedOut(self._maker.timeout) from None
        return self._tasks.popleft()

    def _hand_out(self, task: Task) -> None:
        self._maker.prepare(task.order)


class LocalIterable(Local):
    """Reads only what is asked for, unless the dataset is async."""

    _has_ended = False

    def begin(self, starts: list[Start], origin: Position) -> None:
        super().begin(starts, origin)
        self._restarts = Restarts(self._recipe, starts[0], origin.workers[0])

    def take(self) -> Task | None:
        if self._has_ended:
            return None
        self._tasks.append(Task(NEXT))  # a local would make a cycle with its error's traceback
        self._tasks[-1].outcome = self._maker.make(NEXT)
        while self._restarts.will_retry(self._tasks[-1].outcome):
            self._tasks[-1].outcome = self._make_again()
        if self._recipe.retries:
            self._restarts.note(self._tasks[-1].outcome)
        self._has_ended = self._tasks[-1].outcome.exhausted
        return self._tasks.pop()

    def _make_again(self) -> Outcome:
        try:
            self._maker.make(self._restarts.order())
        except Interrupted:
            raise
        except Exception as error:
            return Outcome(error=error)
        return self._maker.make(NEXT)


class Delegated(Supply):
    """Leaves the pass to PyTorch, which has its own ways to seed and shard a DataPipe."""

    pins = True

    def __init__(self, batches: Iterator[Any]) -> None:
        super().__init__()
        self._batches, self._count, self._digest = batches, 0, 0

    def replay(self, progress: Progress) -> bool:
        while self._count < progress.batches and self.take():
            pass
        return self._count == progress.batches and progress.digest in (None, self._digest)

    def take(self) -> Task | None:
        task, outcome = Task(NEXT), Outcome()
        try:
            if (batch := next(self._batches, END)) is END:
                return None
            outcome.batch, self._digest = batch, digest_of(batch, self._digest)
        except Exception as error:
            outcome.error = error
        self._count += 1
        task.outcome, outcome.progress = outcome, Progress(self._count, digest=self._digest)
        return task

    def close(self) -> None:
        self._batches = iter(())
