"""A pass's supply of batches, and the kinds that need no workers of ours."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from ..._sources.reader import END
from ..._sync.overlap import Trust
from ..making.iterables import IterableMaker
from ..making.samples import MapMaker
from ..making.work import NEXT, Outcome, Progress, Task, Work
from ..settings import Settings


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
        task.is_remade = True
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


class LocalMap(Supply):
    """Reads in this process. With `concurrency`, the reads of the next batches are under way."""

    def __init__(self, settings: Settings, trust: Trust) -> None:
        super().__init__()
        self._maker = MapMaker(settings.recipe, None, trust, [0])
        self._maker.timeout = settings.timeout

    def take(self) -> Task | None:
        self.hand_out()
        if not self._tasks:
            return None
        try:
            self._tasks[0].outcome = self._maker.make(self._tasks[0].order)
        except TimeoutError:
            raise TimedOut(self._maker.timeout) from None
        return self._tasks.popleft()

    def interrupt(self, patiently: bool) -> None:
        self._maker.interrupt()

    def close(self) -> None:
        super().close()
        self._maker.close()

    def _hand_out(self, task: Task) -> None:
        self._maker.prepare(task.order)


class LocalIterable(Supply):
    """Reads an iterable dataset in this process."""

    def __init__(self, settings: Settings, trust: Trust, start: Progress) -> None:
        super().__init__()
        self._maker = IterableMaker(settings.recipe, None, trust)
        self._maker.make(start)
        self._has_ended = False

    def take(self) -> Task | None:
        if self._has_ended:
            return None
        self._tasks.append(Task(NEXT))  # a local would make a cycle with its error's traceback
        self._tasks[-1].outcome = self._maker.make(NEXT)
        self._has_ended = self._tasks[-1].outcome.exhausted
        return self._tasks.pop()

    def interrupt(self, patiently: bool) -> None:
        self._maker.interrupt()

    def close(self) -> None:
        self._maker.close()


class Delegated(Supply):
    """Leaves the pass to PyTorch, which has its own ways to seed and shard a DataPipe."""

    pins = True

    def __init__(self, batches: Iterator[Any], skip: int) -> None:
        super().__init__()
        self._batches, self._count = batches, 0
        while self._count < skip and self.take():
            pass

    def take(self) -> Task | None:
        self._count += 1
        task, outcome = Task(NEXT), Outcome(progress=Progress(self._count))
        try:
            outcome.batch = next(self._batches, END)
        except Exception as error:
            outcome.error = error
        task.outcome = outcome
        return None if outcome.batch is END else task

    def close(self) -> None:
        self._batches = iter(())
