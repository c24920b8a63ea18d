"""Run calls off the loop, without taking a place in the application's own thread pools."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from time import perf_counter
from typing import Any, TypeVar

from .._errors import deliverable
from .threads import Jobs
from .waiting import Condition, sleep_until

T = TypeVar("T")


class Executor:
    """Runs calls in order within a queue, each queue on a thread of its own.

    A thread ends once it has had no work for `linger` seconds.
    """

    def __init__(self, jobs: Jobs, linger: float = 0.0) -> None:
        self._jobs = jobs
        self._linger = linger
        self.in_forked_child()

    def submit(self, name: str, call: Callable[[], T], queue: Hashable = None) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if queue not in self._queues:
                self._jobs.spawn(name, lambda: self._serve(name, queue))
            self._queues.setdefault(queue, deque()).append((call, future))
        self._submitted.notify()
        return future

    def _serve(self, name: str, queue: Hashable) -> None:
        def has_news() -> bool:
            return bool(self._queues.get(queue)) or not self._linger

        while True:
            sleep_until(self._submitted, has_news, perf_counter() + self._linger)
            with self._lock:
                if not self._queues[queue]:
                    del self._queues[queue]
                    return
                call, future = self._queues[queue].popleft()
            run_here(name, call, future)
            del call, future

    def abort(self) -> None:
        self._linger = 0.0
        self._submitted.notify()

    def in_forked_child(self) -> None:
        self._lock, self._submitted = threading.Lock(), Condition()
        self._queues: dict[Hashable, deque[tuple[Callable[[], Any], Future[Any]]]] = {}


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
