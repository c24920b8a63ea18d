"""The iterator objects that users hold. Dropping one leaves its pass."""

import sys
from collections.abc import Sequence
from typing import Generic, NoReturn, Self, TypeVar

from .._sources.reader import END
from .._sync.threads import join, join_async
from .cursor import Cursor
from .pipeline import Lifetime

T_co = TypeVar("T_co", covariant=True)


class _Iterator:
    """What the sync and async iterators share.

    A traceback keeps the locals of its frames, so `__next__` and `__anext__` let go of `self` on
    the way out. Otherwise a stored exception would keep the pass, and its workers, alive.
    """

    _cursor: Cursor

    def __init__(
        self, lifetime: Lifetime, members: Sequence[int], kind: type[Cursor], inline: bool = False
    ) -> None:
        self._lifetime = lifetime
        self._cursor = kind(lifetime.pipeline, members, self, inline=inline)

    def close(self) -> None:
        """Leave the pass, and wait for its clean-up."""
        self._leave()
        pipeline = self._cursor.pipeline
        join(pipeline.clean_up_jobs())
        if pipeline.latest.can_hand_over():
            pipeline.wait_for_source()

    async def aclose(self) -> None:
        """Like `close`, without blocking the loop."""
        self._leave()
        await join_async(self._cursor.pipeline.clean_up_jobs())

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pass cannot be copied or pickled; save the stream's state_dict()")

    def __del__(self) -> None:
        if not sys.is_finalizing() and hasattr(self, "_cursor"):
            self._leave()

    def _leave(self) -> None:
        self._cursor.leave()


class BatchIterator(_Iterator, Generic[T_co]):
    """One pass, for `for`."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        try:
            batch: T_co = self._cursor.next()
        finally:
            del self
        if batch is END:
            raise StopIteration
        return batch


class AsyncBatchIterator(_Iterator, Generic[T_co]):
    """One pass, for `async for`."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        try:
            batch: T_co = await self._cursor.next_async()
        finally:
            del self
        if batch is END:
            raise StopAsyncIteration
        return batch


def sync_iterator(
    lifetime: Lifetime, members: Sequence[int], kind: type[Cursor] = Cursor
) -> BatchIterator[T_co]:
    source, options = lifetime.pipeline.source, lifetime.pipeline.options
    if source.needs_a_loop():
        raise TypeError(
            f"the source ({type(source.value).__name__}) is async-only: use `async for`, not "
            "`for`, or pass own_loop=True"
        )
    inline = options.depth == 0 and options.timeout is None and not source.is_async
    iterator: BatchIterator[T_co] = BatchIterator(lifetime, members, kind, inline)
    if inline:
        iterator._cursor.open()
    return iterator
