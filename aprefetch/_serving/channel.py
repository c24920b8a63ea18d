"""`Channel`: a bounded source that tasks and threads push into."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from typing import Any, Generic, Literal, Self, TypeVar

import anyio
from torch.utils.data import default_collate

from .. import _checks
from .._batch.tree import Flat
from .._device.mover import Mover
from .._device.resolve import CPU
from .._errors import Overloaded, deliverable
from .._sources.ours import Pushed
from .._sources.reader import Interrupted
from .._sync.executor import Executor, run_here
from .._sync.threads import Jobs
from .._sync.waiting import Bell, Condition, wait, wait_async, wait_for_future
from .item import Item

T = TypeVar("T")


class _Receiver(Pushed, Generic[T]):
    """Serves `for`, `async for` and `stream` alike."""

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        item: T = self._read(lambda: False, None)
        return item


class Channel(_Receiver[T]):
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
        self._capacity = _checks.whole_number("capacity", capacity, 1)
        _checks.one_of("overflow", overflow, ("wait", "drop_oldest", "raise"))
        _checks.flag("snapshot", snapshot)
        self._overflow = overflow
        self._snapshot = snapshot
        self._lock = threading.Lock()
        self._items: deque[tuple[float, Item]] = deque()  # with the time each was added
        self._added = Condition()
        self._removed = Condition()
        self._closed = False
        self._error: BaseException | None = None
        self._dropped = 0

    @property
    def dropped(self) -> int:
        """How many items "drop_oldest" has pushed out."""
        return self._dropped

    async def put(self, item: T) -> None:
        """Add an item. If this is cancelled, the item was not added."""
        taken = Item(item, Flat(item), snapshot=self._snapshot)
        await wait_async(self._lock, self._blocked_by_room, lambda: self._add(taken))

    def put_sync(self, item: T) -> None:
        """Add an item from a thread, blocking it while `put` would wait."""
        taken = Item(item, Flat(item), snapshot=self._snapshot)
        wait(self._lock, self._blocked_by_room, lambda: self._add(taken))

    def close(self, error: BaseException | None = None) -> None:
        """End the channel: its consumer gets what is queued, and then the end or `error`."""
        if error is not None and not isinstance(error, BaseException):
            raise TypeError(f"error must be an exception object or None, not {error!r}")
        with self._lock:
            if not self._closed:
                self._closed, self._error = True, error
                self._added.notify()
                self._removed.notify()

    def batches(
        self,
        size: int,
        *,
        max_wait: float | None = None,
        collate: Callable[[list[T]], Any] | None = None,
    ) -> "_Batches":
        """Group the items. A short batch goes once its oldest item is `max_wait` seconds old."""
        if _checks.whole_number("size", size, 1) > self._capacity:
            raise ValueError(
                f"size={size} is more than the channel's capacity of {self._capacity}, so no "
                "batch could fill; raise the capacity"
            )
        if max_wait is not None:
            max_wait = _checks.seconds("max_wait", max_wait, zero_ok=True)
        _checks.sync_function("collate", collate)
        return _Batches(self, size, max_wait, default_collate if collate is None else collate)

    async def __anext__(self) -> T:
        items = await wait_async(self._lock, lambda: self._blocked(1, None), lambda: self._take(1))
        if not items:
            raise StopAsyncIteration
        item: T = items[0].accept()
        return item

    def _read(self, called_off: Callable[[], bool], bell: Bell | None) -> Any:
        return self._read_some(1, None, called_off, bell)[0].accept()

    def _read_some(
        self, size: int, max_wait: float | None, called_off: Callable[[], bool], bell: Bell | None
    ) -> list[Item]:
        def blocked() -> Condition | None:
            if called_off():
                raise Interrupted
            return self._blocked(size, max_wait)

        if items := wait(self._lock, blocked, lambda: self._take(size), bell):
            return items
        raise StopIteration

    def _blocked_by_room(self) -> Condition | None:
        must_wait = self._overflow == "wait" and len(self._items) >= self._capacity
        return self._removed if must_wait and not self._closed else None

    def _add(self, item: Item) -> None:
        if self._closed:
            raise anyio.ClosedResourceError("the channel is closed")
        if len(self._items) >= self._capacity:
            if self._overflow == "raise":
                raise Overloaded(f"the channel is full, at its capacity of {self._capacity}")
            self._items.popleft()
            self._dropped += 1
        self._items.append((perf_counter(), item))
        self._added.notify()

    def _blocked(self, size: int, max_wait: float | None) -> Condition | None:
        if self._closed or len(self._items) >= size:
            return None
        if not self._items or max_wait is None:
            return self._added
        due = self._items[0][0] + max_wait
        return None if perf_counter() >= due else self._added.until(due)

    def _take(self, size: int) -> list[Item]:
        if not self._items and self._error is not None:
            raise deliverable(self._error, "a producer of the channel")
        self._removed.notify()
        return [self._items.popleft()[1] for _ in range(min(size, len(self._items)))]


class _Batches(_Receiver[Any]):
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
        # Batches are queued here as they leave the channel, so a cancelled wait loses none.
        self._collating: deque[Future[Item]] = deque()

    def _read(self, called_off: Callable[[], bool], bell: Bell | None) -> Any:
        if self._collating:
            return self._collating.popleft().result().accept()
        items = self._channel._read_some(self._size, self._max_wait, called_off, bell)
        return self._collated([item.accept() for item in items])

    async def __anext__(self) -> Any:
        while True:
            if not await wait_async(self._channel._lock, self._blocked, self._start_collating):
                raise StopAsyncIteration
            oldest = self._collating[0]
            await wait_for_future(oldest)
            is_still_there = self._collating and self._collating[0] is oldest  # tasks may share
            del oldest  # or it would make a cycle with the traceback of its error
            if is_still_there:
                return self._collating.popleft().result().accept()

    def _blocked(self) -> Condition | None:
        return None if self._collating else self._channel._blocked(self._size, self._max_wait)

    def _start_collating(self) -> bool:
        if not self._collating and (items := self._channel._take(self._size)):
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
