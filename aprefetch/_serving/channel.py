"""`Channel`: a bounded source that tasks, threads and other processes push into."""

import asyncio
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, Literal, NoReturn, Self, TypeVar
from weakref import finalize

import anyio
from torch.utils.data import default_collate

from .. import _checks
from .._batch.reachable import ATOMS
from .._batch.tree import Flat
from .._device.mover import Mover
from .._device.resolve import CPU
from .._errors import deliverable
from .._sources.reader import END, Interrupted, Reader
from .._sources.restart import GOES_ON
from .._sources.source import Reading, Source
from .._sync import process
from .._sync.executor import Executor, run_here
from .._sync.threads import Jobs
from .._sync.waiting import (
    Bell,
    running_loop,
    wait_for_future,
    wake_task,
)
from .item import Item
from .mailbox import Mailbox
from .post import Post
from .remote import ChannelSender
from .taking import NOW

T = TypeVar("T")


class _ChannelSource(Source):
    """A `Channel`, or its batches."""

    is_shared = True

    def __init__(self, value: "_Outlet[Any]") -> None:
        super().__init__(value)
        self.fresh = self.is_harmless = value._fresh
        self.restart = GOES_ON

    def reader(self, reading: Reading) -> Reader:
        return _ChannelReader(reading.owner)

    def may_own_workers(self) -> bool:
        return False

    def advice(self) -> str:
        return "The channel's producers are too slow: add more of them."


class _ChannelReader(Reader):
    """Takes nothing from the channel once nobody wants it."""

    def read(self) -> Any:
        try:
            return self.iterator._read(lambda: not self._owner.is_wanted(), self.bell)
        except StopIteration:
            return END

    def survives(self, error: Exception) -> bool | None:
        return False if self.iterator._has_ended() else None  # it would raise that for ever

    def interrupt(self, for_good: bool) -> None:
        self.bell.put(None)


class _Outlet(Generic[T]):
    """Serves `for`, `async for` and `stream` alike."""

    _fresh = True

    def _read(self, called_off: Callable[[], bool], bell: Bell | None) -> Any:
        raise NotImplementedError

    def _has_ended(self) -> bool:
        raise NotImplementedError

    def __aprefetch_source__(self) -> Source:
        return _ChannelSource(self)

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        item: T = self._read(lambda: False, None)
        return item


class Channel(_Outlet[T]):
    """A queue of at most `capacity` items, to be read with `stream`, `async for` or `for`.

    Args:
        capacity: Most items queued.
        overflow: When it is full, a `put` should "wait", "drop_oldest" or "raise" `Overloaded`.
        snapshot: Copy each item's tensors and arrays, so that the caller may reuse them.
    """

    def __init__(
        self,
        capacity: int,
        *,
        overflow: Literal["wait", "drop_oldest", "raise"] = "wait",
        snapshot: bool = True,
    ) -> None:
        capacity = _checks.whole_number("capacity", capacity, 1)
        _checks.one_of("overflow", overflow, ("wait", "drop_oldest", "raise"))
        _checks.flag("snapshot", snapshot)
        self._box = Mailbox(capacity, overflow)
        self._snapshot = snapshot
        self._post: Post | None = None
        # Batches that have left the queue, by size. They outlast a wait that is cancelled.
        self._collating: dict[int, deque[Future[Item]]] = {}
        self._is_inherited = False
        self._hooks = process.Hooks(self._abort, self._in_forked_child)

    @property
    def dropped(self) -> int:
        """How many items "drop_oldest" has pushed out."""
        return self._box.dropped

    @property
    def pending(self) -> int:
        """How many items wait for the consumer."""
        return len(self._box.items)

    async def put(self, item: T) -> None:
        """Add an item. If this is cancelled, the item was not added."""
        box, taken = self._box, self._take_from_caller(item)
        woken = running_loop().create_future()
        turn = partial(_wake_task, woken)
        try:
            with box.lock:
                has_room = box.ask(turn)
            await (asyncio.sleep(0) if has_room else woken)  # other tasks always get a turn
            with box.lock:
                box.add(taken, turn)
        except BaseException as error:
            if not isinstance(error, GeneratorExit) or not box.lock.locked():  # the collector's
                box.withdraw(turn)
            raise

    def put_sync(self, item: T) -> None:
        """Add an item from a thread, blocking it while `put` would wait."""
        box, taken, bell = self._box, self._take_from_caller(item), SimpleQueue[None]()

        def turn() -> bool:
            bell.put(None)
            return True

        try:
            with box.lock:
                if box.ask(turn):
                    return box.add(taken, turn)
            bell.get()
            with box.lock:
                return box.add(taken, turn)
        except BaseException:
            box.withdraw(turn)
            raise

    def sender(self) -> ChannelSender[T]:
        """Return a picklable end, with `put`, `put_sync` and `close`, for another process."""
        if self._post is None:  # an inherited one still leads to the parent
            self._warn_if_inherited()
        with self._box.lock:
            if self._box.closed:
                raise anyio.ClosedResourceError("the channel is closed")
            if self._post is None:
                self._post = Post(self._box)
                finalize(self, self._post.abort)
            return self._post.sender()

    def close(self, error: BaseException | None = None) -> None:
        """End the channel: its consumer gets what is queued, and then the end or `error`."""
        if error is not None and not isinstance(error, BaseException):
            raise TypeError(f"error must be an exception object or None, not {error!r}")
        if error is not None:
            self._warn_if_inherited()
        self._box.close(error)
        self._abort()

    def batches(
        self,
        size: int,
        *,
        max_wait: float | None = None,
        collate: Callable[[list[T]], Any] | None = None,
    ) -> "_Batches":
        """Group the items. A short batch goes once its oldest item is `max_wait` seconds old."""
        if _checks.whole_number("size", size, 1) > self._box.capacity:
            raise ValueError(
                f"size={size} is more than the channel's capacity of {self._box.capacity}, so no "
                "batch could fill; raise the capacity"
            )
        if max_wait is not None:
            max_wait = _checks.seconds("max_wait", max_wait, zero_ok=True)
        _checks.sync_function("collate", collate)
        return _Batches(self, size, max_wait, default_collate if collate is None else collate)

    async def __anext__(self) -> T:
        box = self._box
        if box.items:
            await asyncio.sleep(0)
            with box.lock:
                if box.items:
                    return box.pop().accept()  # type: ignore[no-any-return]
        if not (items := await box.taker(lambda: box.due(1, None)).wait_async(lambda: box.take(1))):
            raise StopAsyncIteration
        item: T = items[0].accept()
        return item

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Channel cannot be pickled; give another process channel.sender()")

    def _warn_if_inherited(self, stacklevel: int = 3) -> None:
        if self._is_inherited:
            warnings.warn(
                "this is a forked copy of the Channel, so its items never reach the process that "
                "made it; call channel.sender() there, and give that to the actor instead",
                RuntimeWarning,
                stacklevel=stacklevel,
            )
            self._is_inherited = False

    def _take_from_caller(self, item: T) -> Item:
        self._warn_if_inherited(stacklevel=4)
        if type(item) in ATOMS:
            return Item.arrived(item)
        return Item(item, Flat(item), snapshot=self._snapshot)

    def _read(self, called_off: Callable[[], bool], bell: Bell | None) -> Any:
        return self._read_some(1, None, called_off, bell)[0].accept()

    def _has_ended(self) -> bool:
        return self._box.closed and not self._box.items

    def _read_some(
        self, size: int, max_wait: float | None, called_off: Callable[[], bool], bell: Bell | None
    ) -> list[Item]:
        def due() -> float:
            if called_off():
                raise Interrupted
            return self._box.due(size, max_wait)

        if items := self._box.taker(due).wait(lambda: self._box.take(size), bell):
            return items
        raise StopIteration

    def _abort(self) -> None:
        if self._post is not None:
            self._post.abort()

    def _in_forked_child(self) -> None:
        self._is_inherited = True
        self._box.forget_putters()


def _wake_task(woken: asyncio.Future[None]) -> bool:
    if woken.done() or (loop := woken.get_loop()).is_closed():  # cancelled, and yet to withdraw
        return False
    if asyncio._get_running_loop() is loop:
        woken.set_result(None)
    else:
        wake_task(woken, None)
    return True


class _Batches(_Outlet[Any]):
    """A channel's items, collated in groups."""

    def __init__(
        self, channel: Channel[Any], size: int, max_wait: float | None, collate: Callable[..., Any]
    ) -> None:
        self._channel = channel
        self._size = size
        self._max_wait = max_wait
        self._collate = collate
        self._fresh = collate is default_collate  # another may refill one buffer
        self._executor = Executor(Jobs())
        self._collating = channel._collating.setdefault(size, deque())

    def _read(self, called_off: Callable[[], bool], bell: Bell | None) -> Any:
        if self._collating:
            return self._collating.popleft().result().accept()
        items = self._channel._read_some(self._size, self._max_wait, called_off, bell)
        return self._collated([item.accept() for item in items])

    async def __anext__(self) -> Any:
        while True:
            if not await self._channel._box.taker(self._due).wait_async(self._start_collating):
                raise StopAsyncIteration
            oldest = self._collating[0]
            await wait_for_future(oldest)
            is_still_there = self._collating and self._collating[0] is oldest  # tasks may share
            del oldest  # or it would make a cycle with the traceback of its error
            if is_still_there:
                return self._collating.popleft().result().accept()

    def _has_ended(self) -> bool:
        return self._channel._has_ended()

    def _due(self) -> float:
        return NOW if self._collating else self._channel._box.due(self._size, self._max_wait)

    def _start_collating(self) -> bool:
        if not self._collating and (items := self._channel._box.take(self._size)):
            set_up_thread = Mover(CPU).thread_setup()

            def collate() -> Item:
                set_up_thread()
                batch = self._collated([item.accept() for item in items])
                return Item(batch, Flat(batch), snapshot=False)

            if any(item.on_mps for item in items):  # which is not safe to use from two threads
                self._collating.append(run_here("collate", collate))
            else:
                self._collating.append(self._executor.submit("collate", collate))
        return bool(self._collating)

    def _collated(self, items: list[Any]) -> Any:
        try:
            return self._collate(items)
        except (StopIteration, StopAsyncIteration) as error:
            raise deliverable(error, "collate") from error
