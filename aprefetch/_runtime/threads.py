"""Start background work, and wait a bounded time for it to end."""

import asyncio
import contextvars
import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from time import perf_counter
from typing import Any, TypeVar

import anyio

from .errors import deliverable
from .waiting import running_loop, wait_for_future

T = TypeVar("T")
CLOSE_WAIT = 1.8  # seconds; the promise is 2


class Job:
    """A thread, or a task."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.thread: threading.Thread | None = None
        self.done: Future[None] = Future()
        self.abandoned = False


running: set[Job] = set()


class OurThread(threading.Thread):
    """A daemon, so that a source that never returns cannot keep the process from exiting."""


class Crew:
    """The jobs of one stream or batcher. It takes no lock, so finalizers may use it."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []

    def spawn(self, name: str, work: Callable[[], object]) -> None:
        job = Job(name)
        context = contextvars.copy_context()
        pending = [work]  # popped, so that what the work holds is dropped before it counts as done

        def run() -> None:
            try:
                context.run(pending.pop())
            finally:
                running.discard(job)
                job.done.set_result(None)

        job.thread = OurThread(target=run, name=f"aprefetch {name}", daemon=True)
        running.add(job)
        try:
            job.thread.start()
        except RuntimeError:
            running.discard(job)
            raise
        self._jobs = [*self.jobs(), job]

    def adopt(self, name: str, task: asyncio.Task[None]) -> None:
        job = Job(name)
        task.add_done_callback(lambda _: job.done.set_result(None))
        self._jobs = [*self.jobs(), job]

    def jobs(self) -> list[Job]:
        return [j for j in self._jobs if (j.thread.is_alive() if j.thread else not j.done.done())]


def join(jobs: Iterable[Job], seconds: float = CLOSE_WAIT, *, warn: bool = True) -> None:
    """Wait for the threads among `jobs`. A task cannot end while its loop's thread waits here."""
    deadline = perf_counter() + seconds
    threads = {job: job.thread for job in _awaited(jobs) if job.thread and job.thread.ident}
    for thread in threads.values():
        thread.join(max(deadline - perf_counter(), 0))
    if warn:
        _abandon(threads)


async def join_async(jobs: Iterable[Job]) -> None:
    running_loop()
    deadline = perf_counter() + CLOSE_WAIT
    jobs = _awaited(jobs)
    with anyio.CancelScope(shield=True):
        await asyncio.sleep(0)
        for job in jobs:
            await wait_for_future(job.done, deadline)
    join([job for job in jobs if job.done.done()], 0.05, warn=False)  # only their exit is left
    _abandon(jobs)


def _awaited(jobs: Iterable[Job]) -> list[Job]:
    return [j for j in jobs if not j.abandoned and j.thread is not threading.current_thread()]


def _abandon(jobs: Iterable[Job]) -> None:
    stuck = [job for job in jobs if not job.done.done()]
    for job in stuck:
        job.abandoned = True
    if stuck:
        warnings.warn(
            f"aprefetch stopped waiting for its {' and '.join(job.name for job in stuck)}, stuck "
            "in a call that has not returned; the clean-up goes on when it does",
            RuntimeWarning,
            stacklevel=2,
        )


class Errands:
    """Runs calls off the loop, in order within a queue, on a thread that lives while it has work.

    The application's own thread pools stay free, and no queue waits for another.
    """

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self.forget()

    def forget(self) -> None:
        """Start with no queues, as a forked child must."""
        self._lock = threading.Lock()
        self._queues: dict[Hashable, deque[tuple[Callable[[], Any], Future[Any]]]] = {}

    def submit(self, name: str, call: Callable[[], T], queue: Hashable = None) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if queue not in self._queues:
                self._crew.spawn(name, lambda: self._serve(name, queue))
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
