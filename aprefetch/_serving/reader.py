"""One request's share of a generator's results."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from .._sync.waiting import Condition, call_on_loop, sleep_async


class ReplyQueue:
    """Stands where a `submit` has a future. It has no bound, so a slow reader holds up nobody."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.rows: deque[Any] = deque()
        self.errors: list[BaseException] = []
        self.changed = Condition()
        self.on_leaving: Callable[[], None] | None = None
        self.task = asyncio.current_task()  # that asked for them
        self._loop = loop
        self._done = False

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._loop

    def done(self) -> bool:
        return self._done or self._loop.is_closed()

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
            return rows.rows.popleft()
        raise rows.errors.pop() if rows.errors else StopAsyncIteration

    async def aclose(self) -> None:
        """Leave the batch. Its generator is closed once all its readers have."""
        self._rows.leave()
        await asyncio.sleep(0)

    def __del__(self) -> None:
        self._rows.leave()
