"""Waiting that serves threads and tasks alike, and needs no turn of the loop to make progress.

A wait is two functions, both called under one lock. `blocked` returns the condition to sleep on,
or None; `take` then changes the state. Nothing is taken until the waiter is running again, which
is why a cancelled wait loses nothing.
"""

import asyncio
import concurrent.futures
import contextlib
import sys
from _thread import LockType, start_new_thread
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Bell: TypeAlias = SimpleQueue[None]  # wakes a thread; safe to ring from anywhere, with no lock


class Condition:
    __slots__ = ("waiters", "deadline")

    def __init__(self) -> None:
        self.waiters: dict[Callable[[None], object], None] = {}
        self.deadline: float | None = None

    def until(self, deadline: float | None) -> "Condition":
        """Return this condition with a time, on `perf_counter`, at which to look again anyway."""
        timed = Condition()
        timed.waiters, timed.deadline = self.waiters, deadline
        return timed

    def notify(self) -> None:
        if self.waiters:
            waiters = list(self.waiters)
            self.waiters.clear()
            for wake in waiters:
                wake(None)


Blocked: TypeAlias = Callable[[], Condition | None]


def wait(lock: LockType, blocked: Blocked, take: Callable[[], T], bell: Bell | None = None) -> T:
    while True:
        with lock:
            condition = blocked()
            if condition is None:
                return take()
            if bell is None:
                bell = SimpleQueue()
            wake = bell.put
            condition.waiters[wake] = None
        try:
            if condition.deadline is None:
                bell.get()
            else:
                bell.get(timeout=_seconds_until(condition.deadline))
        except Empty:
            pass
        finally:
            condition.waiters.pop(wake, None)


async def wait_async(lock: LockType, blocked: Blocked, take: Callable[[], T]) -> T:
    """Like `wait`. Other tasks always get a turn, and get it before anything is taken."""
    loop = running_loop()
    had_turn = False
    while True:
        with lock:
            condition = blocked()
            if condition is not None:
                woken = loop.create_future()
                wake = partial(_wake_task, woken)
                condition.waiters[wake] = None
            elif had_turn:
                return take()
        had_turn = True
        if condition is None:
            await asyncio.sleep(0)
            continue
        try:
            await _sleep(woken, condition.deadline)
        finally:
            condition.waiters.pop(wake, None)


async def wait_for_future(
    future: concurrent.futures.Future[Any], deadline: float | None = None
) -> None:
    """Wait until a future is done or the deadline passes. Cancelling leaves the future alone."""
    woken = running_loop().create_future()
    future.add_done_callback(partial(_wake_task, woken))
    await _sleep(woken, deadline)


def running_loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError(
            "aprefetch awaits only on asyncio or uvloop, and neither is running here; "
            "trio is not supported (with anyio, choose backend='asyncio')"
        ) from None


def call_on_loop(loop: asyncio.AbstractEventLoop, call: Callable[..., object], *args: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed, and its tasks with it
        loop.call_soon_threadsafe(call, *args)


async def _sleep(woken: asyncio.Future[None], deadline: float | None) -> None:
    if deadline is None:
        return await woken
    # uvloop rounds timers to a millisecond, so a shorter one would fire at once, over and over.
    timer = woken.get_loop().call_later(max(_seconds_until(deadline), 1e-3), _resolve, woken)
    try:
        return await woken
    finally:
        timer.cancel()


def _seconds_until(deadline: float) -> float:
    return min(max(deadline - perf_counter(), 0.0), 86_400.0)


def _wake_task(woken: asyncio.Future[None], _: object) -> None:
    call_on_loop(woken.get_loop(), _resolve, woken)


def _resolve(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)


def call_from_finalizer(lock: LockType, action: Callable[[], object]) -> None:
    """Run an action that takes `lock`, though the garbage collector may have struck inside it."""
    if sys.is_finalizing():
        return
    if lock.acquire(timeout=0.05):
        lock.release()
        action()
    else:
        start_new_thread(action, ())
