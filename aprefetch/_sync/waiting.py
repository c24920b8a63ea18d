"""Waiting that serves threads and tasks alike, and needs no turn of the loop to make progress.

A sleeper registers with a condition and only then looks whether it still has to sleep; whoever
changes the state notifies afterwards. So no wake-up is lost, with a lock or without one. A waiter
is woken before it is struck off, so an exception inside `notify` can only delay it to the next.

Nothing is taken until the waiter is running again, which is why a cancelled wait loses nothing.
"""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, TypeAlias

Bell: TypeAlias = SimpleQueue[None]  # wakes a thread; safe to ring from anywhere, with no lock


class Condition:
    """The threads and tasks that wait for one kind of change."""

    __slots__ = ("waiters",)

    def __init__(self) -> None:
        self.waiters: dict[object, Callable[[None], object]] = {}  # one key per sleep

    def notify(self) -> None:
        if waiters := self.waiters:
            for key in list(waiters):
                if (wake := waiters.get(key)) is not None:
                    wake(None)
                    waiters.pop(key, None)


def sleep(
    conditions: Sequence[Condition],
    is_ready: Callable[[], object],
    deadline: float | None = None,
    bell: Bell | None = None,
) -> bool:
    """Sleep until a condition is notified, unless `is_ready()`. Return False at the deadline."""
    bell, key = bell or SimpleQueue(), object()
    try:
        for condition in conditions:
            condition.waiters[key] = bell.put
        return bool(is_ready()) or _wait_for_bell(bell, deadline)
    finally:
        for condition in conditions:
            condition.waiters.pop(key, None)


async def sleep_async(
    conditions: Sequence[Condition], is_ready: Callable[[], object], deadline: float | None = None
) -> None:
    """Like `sleep`. Other tasks always get a turn."""
    woken = running_loop().create_future()
    try:
        for condition in conditions:
            condition.waiters[woken] = partial(wake_task, woken)
        await (asyncio.sleep(0) if is_ready() else _sleep(woken, deadline))
    finally:
        for condition in conditions:
            condition.waiters.pop(woken, None)


def sleep_until(
    changes: Condition | Sequence[Condition],
    is_ready: Callable[[], object],
    deadline: float | None = None,
) -> bool:
    """Return whether `is_ready()` came true before the deadline."""
    while not is_ready():
        if deadline is not None and perf_counter() >= deadline:
            return False
        sleep([changes] if isinstance(changes, Condition) else changes, is_ready, deadline)
    return True


async def sleep_until_async(
    condition: Condition, is_ready: Callable[[], object], deadline: float | None = None
) -> None:
    while not is_ready() and (deadline is None or perf_counter() < deadline):
        await sleep_async([condition], is_ready, deadline)


async def wait_for_future(future: concurrent.futures.Future[Any]) -> None:
    """Wait until a future is done. Cancelling leaves the future alone."""
    woken = running_loop().create_future()
    future.add_done_callback(partial(wake_task, woken))
    await woken


def running_loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError(
            "aprefetch awaits only on asyncio or uvloop, and neither is running here; "
            "trio is not supported (with anyio, choose backend='asyncio')"
        ) from None


def on_a_loop() -> bool:
    """Tell whether blocking this thread would stall an event loop."""
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def call_on_loop(loop: asyncio.AbstractEventLoop, call: Callable[..., object], *args: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed, and its tasks with it
        loop.call_soon_threadsafe(call, *args)


def _wait_for_bell(bell: Bell, deadline: float | None) -> bool:
    try:
        bell.get(True, None if deadline is None else _seconds_until(deadline))
    except Empty:
        return False
    return True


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


def wake_task(woken: asyncio.Future[None], _: object) -> None:
    call_on_loop(woken.get_loop(), _resolve, woken)


def _resolve(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)
