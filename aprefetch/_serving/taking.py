"""Wait until a queue has a group ready, and take it under the queue's lock."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from .._sync.waiting import Bell, Condition, sleep, sleep_async

T = TypeVar("T")
NOW, NEVER = 0.0, math.inf


class Taker(NamedTuple):
    """`due` gives the time at which there is something to take, unless `changed` comes first."""

    lock: AbstractContextManager[Any]
    changed: Condition
    due: Callable[[], float]

    def wait(self, take: Callable[[], T], bell: Bell | None = None) -> T:
        while True:
            with self.lock:
                if (due := self.due()) <= perf_counter():
                    return take()
            sleep([self.changed], self._differs_from(due), None if due == NEVER else due, bell)

    async def wait_async(self, take: Callable[[], T]) -> T:
        """Other tasks always get a turn, and get it before anything is taken."""
        with self.lock:
            due = self.due()
        while True:
            await sleep_async(
                [self.changed], self._differs_from(due), None if due == NEVER else due
            )
            with self.lock:
                if (due := self.due()) <= perf_counter():
                    return take()

    def _differs_from(self, due: float) -> Callable[[], bool]:
        def differs() -> bool:
            with self.lock:
                return self.due() != due or due <= perf_counter()

        return differs
