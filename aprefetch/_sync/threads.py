"""Start background work, and wait a bounded time for it to end.

Nothing here takes a lock that the work needs, so a finalizer or a signal handler may call it.
"""

import asyncio
import contextlib
import contextvars
import ctypes
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter

import anyio

from .waiting import Condition, running_loop, sleep_until, sleep_until_async

CLOSE_WAIT = 1.8  # seconds; the promise is 2


class Job:
    """A thread, or a task."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.thread: threading.Thread | None = None
        self.done = False
        self.ended = Condition()
        self.abandoned = False  # someone has given up waiting for it

    def finish(self, *_: object) -> None:
        self.done = True
        running.discard(self)
        self.ended.notify()

    def is_alive(self) -> bool:
        if self.thread is None:
            return not self.done
        # A start that was interrupted may yet take effect, or may never.
        return self.thread.is_alive() or (not self.done and self.thread in threading.enumerate())


running: set[Job] = set()  # the threads of all streams and batchers


class OurThread(threading.Thread):
    """A daemon, so that a source that never returns cannot keep the process from exiting."""


class Jobs:
    """The background work of one stream or batcher."""

    def __init__(self) -> None:
        self._jobs: set[Job] = set()

    def spawn(self, name: str, work: Callable[[], object]) -> Job:
        job = Job(name)
        pending = [work]  # popped, so that what the work holds is dropped before it counts as done
        context = context_for_a_thread()

        def run() -> None:
            running.add(job)
            try:
                with _parked_at_exit():
                    context.run(pending.pop())
            finally:
                job.finish()

        job.thread = OurThread(target=run, name=f"aprefetch {name}", daemon=True)
        self._add(job)
        job.thread.start()
        return job

    def adopt(self, name: str, task: asyncio.Task[None]) -> Job:
        job = Job(name)
        task.add_done_callback(job.finish)
        self._add(job)
        return job

    def alive(self) -> list[Job]:
        return [job for job in self._jobs.copy() if job.is_alive()]

    def _add(self, job: Job) -> None:
        self._jobs -= {old for old in self._jobs.copy() if old.done and not old.is_alive()}
        self._jobs.add(job)


def context_for_a_thread() -> contextvars.Context:
    """Copy the caller's, without the mark by which `anyio.run` would think itself nested."""
    context = contextvars.copy_context()
    if (sniffio := sys.modules.get("sniffio")) is not None:
        context.run(sniffio.current_async_library_cvar.set, None)
    return context


def join(jobs: Iterable[Job], seconds: float = CLOSE_WAIT, *, warn: bool = True) -> None:
    """Wait for the threads among `jobs`. A task cannot end while its loop's thread waits here."""
    deadline = perf_counter() + seconds
    threads = [job for job in _awaited(jobs) if job.thread and job.thread.ident]
    for job in threads:
        if sleep_until(job.ended, lambda job=job: job.done, deadline):  # type: ignore[misc]
            with contextlib.suppress(RuntimeError):  # we have interrupted its `start()`
                job.thread.join(0.05)  # type: ignore[union-attr]  # only its exit is left
    if warn:
        _abandon(threads)


async def join_async(jobs: Iterable[Job]) -> None:
    """Like `join`, for tasks too, without blocking the loop or being cancelled by a scope."""
    running_loop()
    deadline = perf_counter() + CLOSE_WAIT
    jobs = _awaited(jobs)
    with anyio.CancelScope(shield=True):
        await asyncio.sleep(0)
        for job in jobs:
            await wait_for_job(job, deadline)
    join([job for job in jobs if job.done], warn=False)
    _abandon(jobs)


async def wait_for_job(job: Job, deadline: float | None = None) -> None:
    await sleep_until_async(job.ended, lambda: job.done, deadline)


def _awaited(jobs: Iterable[Job]) -> list[Job]:
    return [j for j in jobs if not j.abandoned and j.thread is not threading.current_thread()]


def _abandon(jobs: Iterable[Job]) -> None:
    stuck = [job for job in jobs if not job.done]
    for job in stuck:
        job.abandoned = True
    if stuck:
        warnings.warn(
            f"aprefetch stopped waiting for its {' and '.join(job.name for job in stuck)}, stuck "
            "in a call that has not returned; the clean-up goes on when it does",
            RuntimeWarning,
            stacklevel=2,
        )


_libc = ctypes.PyDLL(None) if sys.platform == "linux" and sys.version_info < (3, 14) else None


@contextlib.contextmanager
def _parked_at_exit() -> Iterator[None]:
    """Make this thread sleep, should the interpreter try to end it.

    Before 3.14, CPython ends a daemon thread that asks for the GIL during finalization by unwinding
    its stack, which inside torch aborts the process. A pthread clean-up handler runs first.
    """
    if _libc is None or not hasattr(_libc, "_pthread_cleanup_push"):
        yield
        return
    record = ctypes.create_string_buffer(64)
    _libc._pthread_cleanup_push(record, _libc.pause, None)
    try:
        yield
    finally:
        _libc._pthread_cleanup_pop(record, 0)
