"""The iterator objects that users hold. Dropping one leaves its pass."""

import sys
from collections.abc import Sequence
from typing import Generic, NoReturn, Self, TypeVar

from .._frameworks import lightning
from .._sources.reader import END
from .._sync.threads import join, join_async
from .._torch_private.dynamo import untraced
from .cursor import Cursor
from .pipeline import Lifetime, Pipeline

T_co = TypeVar("T_co", covariant=True)


@untraced
class _Iterator:
    """What the sync and async iterators share.

    A traceback keeps the locals of its frames, so `__next__` and `__anext__` let go of `self` on
    the way out. Otherwise a stored exception would keep the pass, and its workers, alive.
    """

    cursor: Cursor

    def __init__(
        self, lifetime: Lifetime, members: Sequence[int], kind: type[Cursor], **how: bool
    ) -> None:
        self._lifetime = lifetime
        self.cursor = kind(lifetime.pipeline, members, self, **how)

    def close(self) -> None:
        """Leave the pass, and wait for its clean-up."""
        self.cursor.leave()
        pipeline = self.cursor.pipeline
        join(pipeline.clean_up_jobs())
        if pipeline.latest.can_hand_over():
            pipeline.wait_for_source()

    async def aclose(self) -> None:
        """Like `close`, without blocking the loop."""
        self.cursor.leave()
        await join_async(self.cursor.pipeline.clean_up_jobs())

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pass cannot be copied or pickled; save the stream's state_dict()")

    def __del__(self) -> None:
        if not sys.is_finalizing() and hasattr(self, "cursor"):
            self.cursor.leave()


@untraced
class BatchIterator(_Iterator, Generic[T_co]):
    """One pass, for `for`."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        try:
            batch: T_co = self.cursor.next()
        finally:
            del self
        if batch is END:
            raise StopIteration
        return batch


@untraced
class AsyncBatchIterator(_Iterator, Generic[T_co]):
    """One pass, for `async for`."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        try:
            batch: T_co = await self.cursor.next_async()
        finally:
            del self
        if batch is END:
            raise StopAsyncIteration
        return batch


def refuse_if_async_only(pipeline: Pipeline) -> None:
    if pipeline.steward.needs_a_loop:
        raise TypeError(
            f"the source ({type(pipeline.source.value).__name__}) is async-only: use `async for`, "
            "not `for`, or pass own_loop=True"
        )


def sync_iterator(
    lifetime: Lifetime, members: Sequence[int], kind: type[Cursor], **how: bool
) -> BatchIterator[T_co]:
    refuse_if_async_only(pipeline := lifetime.pipeline)
    source, options = pipeline.source, pipeline.options
    may_block = options.timeout is None and not source.is_async
    inline = may_block and options.depth == 0
    iterator: BatchIterator[T_co] = BatchIterator(lifetime, members, kind, inline=inline, **how)
    # Lightning calls `iter()` once more on what is no DataLoader, only to see that it can.
    may_block = may_block and not lightning.is_calling()
    is_single = len(members) == len(pipeline.movers)
    if inline or (may_block and is_single and source.has_work_in_iter()):
        try:
            iterator.cursor.open()
        except BaseException:
            iterator.cursor.leave()
            raise
    return iterator
