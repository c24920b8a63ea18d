"""One request's share of a generator's results."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, Self

from .._sync.waiting import Condition, call_on_loop, sleep_async, sleep_until

_MOST_BYTES, _ROW_BYTES = 64 * 2**20, 2**10  # of one reader's unread rows; what any row counts for
_GRACE = 0.25  # seconds, in which a reader that was only waiting for the GIL catches up


class ReplyQueue:
    """Stands where a `submit` has a future. A slow reader holds up nobody, and is cut off."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.rows: deque[Any] = deque()
        self.errors: list[BaseException] = []
        self.changed = Condition()
        self.on_leaving: Callable[[], None] | None = None
        self.task = asyncio.current_task()  # that asked for them
        self._loop = loop
        self._done = False
        self._sizes: deque[int] = deque()  # of the unread rows, some still on their way
        self._sent = self._read = 0  # bytes; each has one writer
        self._was_read = Condition()

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._loop

    def done(self) -> bool:
        return self._done or self._loop.is_closed()

    def make_room(self, nbytes: int, may_wait: bool) -> bool:
        """Count a row that is about to be sent, or return False."""
        if self._sent - self._read > _MOST_BYTES:
            deadline = perf_counter() + _GRACE * may_wait

            def has_caught_up() -> bool:
                return self._done or self._sent - self._read <= _MOST_BYTES // 2

            if not sleep_until(self._was_read, has_caught_up, deadline):
                return False
        self._sizes.append(nbytes + _ROW_BYTES)
        self._sent += nbytes + _ROW_BYTES
        return True

    def take(self) -> Any:
        self._read += self._sizes.popleft()
        self._was_read.notify()
        return self.rows.popleft()

    def add(self, row: Any) -> None:
        self.rows.append(row)
        self.changed.notify()

    def set_result(self, _: None) -> None:
        self._done, self.on_leaving = True, None
        self.changed.notify()

    def set_exception(self, error: BaseException) -> None:
        self.errors.append(error)
        self.set_result(None)

    def leave(self) -> None:
        on_leaving = self.on_leaving
        self.set_result(None)
        self.rows.clear()
        self.errors.clear()
        if on_leaving is not None:
            call_on_loop(self._loop, on_leaving)  # a finalizer must take no lock


class ReplyReader:
    """What `iterate` returns. Closing or dropping it leaves the batch."""

    def __init__(self, rows: ReplyQueue) -> None:
        self._rows = rows

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        rows = self._rows
        try:
            await sleep_async([rows.changed], lambda: rows.rows or rows.done())
            while not (rows.rows or rows.done()):
                await sleep_async([rows.changed], lambda: rows.rows or rows.done())
        finally:
            del self  # or a traceback would keep the request in its batch
        if rows.rows:
            return rows.take()
        raise rows.errors.pop() if rows.errors else StopAsyncIteration

    async def aclose(self) -> None:
        """Leave the batch. Its generator is closed once all its readers have."""
        self._rows.leave()
        await asyncio.sleep(0)

    def __del__(self) -> None:
        self._rows.leave()
