"""How far the sampler is drawn ahead of the consumer, and what stands in for a hollow batch."""

import threading
from collections import deque
from collections.abc import Callable

from ..epochs.order import Order
from ..making.work import Task, Work
from .supply import Supply


class Window:
    """Draws on the consumer's thread as each batch is asked for, which is when PyTorch does.

    So a pipeline that reads ahead of the consumer takes only what had been drawn anyway.
    """

    def __init__(
        self, order: Order, supply: Supply, size_for: Callable[[int], int], following: Order | None
    ) -> None:
        """`size_for` gives the batches to have asked for, by the samples in one."""
        self.has_ended = False  # all of the order has been asked for
        self._order, self._supply, self._following = order, supply, following
        self._size_for, self._samples = size_for, 1
        self._asked = 0
        self._is_torn = False
        self._drawing = threading.RLock()  # only a search for a good batch draws on another thread

    def fill(self, wanted: int) -> None:
        """Ask for the first `wanted` batches, and those that are to be ahead of them."""
        while self._asked < wanted + self._size_for(self._samples) and self.extend():
            pass

    def extend(self) -> bool:
        with self._drawing:
            if self._is_torn:  # such as by Ctrl-C, after which a sampler would seem to have run out
                raise RuntimeError("an exception interrupted the sampler; start a new pass")
            self._is_torn = True
            try:
                has_asked = self._ask()
            except Exception:
                self._is_torn = False
                raise
            self._asked, self._is_torn = self._asked + has_asked, False
            return has_asked

    def _ask(self) -> bool:
        if not self.has_ended and (work := self._order.take()) is not None:
            self._samples = work.size
            self._supply.ask(self._supply.task_for(work))
            return True
        self.has_ended = True
        if self._following is None or (work := self._following.take()) is None:
            return False
        self._supply.ask_early(Task(work))
        return True


class Substitutes:
    """Takes from a supply, and fills each batch that has no good sample with a good batch."""

    def __init__(self, supply: Supply, window: Window, budget: int) -> None:
        self._supply, self._window, self._budget = supply, window, budget
        self._good: Work | None = None
        self._is_flawless = False  # that batch had no bad sample
        self._taken: deque[Task] = deque()  # during the search for one
        self._is_remaking = False

    def has_tasks(self) -> bool:
        return bool(self._taken) or self._supply.has_tasks()

    def take(self) -> Task | None:
        if not (self._taken or self._take_one()):
            return None
        outcome = self._taken[0].outcome
        if outcome is not None and outcome.is_hollow:
            while self._good is None and self._bad_in_hand() <= self._budget:
                if not self._supply.has_tasks():
                    self._window.extend()
                if not (self._supply.has_tasks() and self._take_one()):
                    break
            self._fill(self._taken[0])
        return self._taken.popleft()

    def _take_one(self) -> bool:
        if (task := self._supply.take()) is None or (outcome := task.outcome) is None:
            return False
        self._taken.append(task)
        if not (outcome.is_hollow or outcome.error or (outcome.bad and self._is_flawless)):
            self._good, self._is_flawless = task.order, not outcome.bad
        return True

    def _bad_in_hand(self) -> int:
        return sum(len(task.outcome.bad) for task in self._taken if task.outcome)

    def _fill(self, task: Task) -> None:
        hollow, outcome = task.order, task.outcome
        assert outcome is not None
        if self._good is not None:
            if not self._is_remaking:  # or a timeout has cut this wait short before
                self._is_remaking = True
                work = self._good._replace(number=hollow.number, position=hollow.position)
                self._supply.remake(Task(work))
            again = self._supply.take()
            self._is_remaking = False
            if again and again.outcome and not again.outcome.is_hollow:
                outcome.batch, outcome.error = again.outcome.batch, again.outcome.error
                return
        outcome.index, outcome.error = outcome.bad.pop()
