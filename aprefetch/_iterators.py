"""The iterator objects that users hold. Dropping one leaves its pass."""

from functools import partial
from typing import Generic, Self, TypeVar

from ._runtime.cursor import FINISHED, Cursor
from ._runtime.feed import Keeper
from ._runtime.sources import is_sync
from ._runtime.threads import join, join_async
from ._runtime.waiting import call_from_finalizer

T_co = TypeVar("T_co", covariant=True)


class _Handle:
    # A traceback keeps the locals of its frames, so `__next__` and `__anext__` let go of `self` on
    # the way out. Otherwise a stored exception would keep the pass, and its workers, alive.

    def __init__(self, keeper: Keeper, cursor: Cursor) -> None:
        self._keeper = keeper
        self._cursor = cursor

    def close(self) -> None:
        """Leave the pass, and wait for its clean-up."""
        join(self._cursor.feed.leave_seats(self._cursor.seats))

    async def aclose(self) -> None:
        """Like `close`, without blocking the loop."""
        await join_async(self._cursor.feed.leave_seats(self._cursor.seats))

    def __del__(self) -> None:
        feed = self._cursor.feed
        call_from_finalizer(feed.lock, partial(feed.leave_seats, self._cursor.seats))


class BatchIterator(_Handle, Generic[T_co]):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        try:
            batch: T_co = self._cursor.next()
        finally:
            del self
        if batch is FINISHED:
            raise StopIteration
        return batch


class AsyncBatchIterator(_Handle, Generic[T_co]):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        try:
            batch: T_co = await self._cursor.next_async()
        finally:
            del self
        if batch is FINISHED:
            raise StopAsyncIteration
        return batch


def require_sync(source: object) -> None:
    if not is_sync(source):
        raise TypeError(
            f"the source ({type(source).__name__}) is async-only: use `async for`, not `for`"
        )
