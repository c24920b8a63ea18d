"""Run calls off the loop, without taking a place in the application's own thread pools."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from .._errors import deliverable
from .threads import Jobs

T = TypeVar("T")


class Executor:
    """Runs calls in order within a queue, each queue on a thread that lives while it has work."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self.forget()

    def forget(self) -> None:
        """Start with no queues, as a forked child must."""
        self._lock = threading.Lock()
        self._queues: dict[Hashable, deque[tuple[Callable[[], Any], Future[Any]]]] = {}

    def submit(self, name: str, call: Callable[[], T], queue: Hashable = None) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if queue not in self._queues:
                self._jobs.spawn(name, lambda: self._serve(name, queue))
            self._queues.setdefault(queue, deque()).append((call, future))
        return future

    def _serve(self, name: str, queue: Hashable) -> None:
        while True:
            with self._lock:
                if not self._queues[queue]:
                    del self._queues[queue]
                    return
                call, future = self._queues[queue].popleft()
            run_here(name, call, future)
            del call, future


def run_here(name: str, call: Callable[[], T], future: Future[T] | None = None) -> Future[T]:
    """Make a call on this thread, and return its outcome as a future."""
    future = Future() if future is None else future
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(deliverable(error, name))
    try:
        return future
    finally:
        del future  # or it would make a cycle with the traceback of its error
