"""`Channel`: a bounded source that tasks, threads and other processes push into."""

import asyncio
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal, NoReturn, TypeVar
from weakref import finalize

import anyio
from torch.utils.data import default_collate

from .. import _checks
from .._batch.reachable import ATOMS
from .._batch.tree import Flat
from .._sync import process
from .._sync.waiting import running_loop, wake_task
from .item import Item
from .mailbox import Mailbox
from .outlets import Batches, Outlet
from .post import Post
from .remote import ChannelSender

T = TypeVar("T")


class Channel(Outlet[T]):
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
        self._unclaimed: list[Any] = []
        self._is_inherited = False
        self._hooks = process.Hooks(self._abort, self._in_forked_child)

    @property
    def dropped(self) -> int:
        """How many items "drop_oldest" has pushed out, or an error has taken the place of."""
        return self._up_to_date().dropped

    @property
    def pending(self) -> int:
        """How many items wait for the consumer."""
        return len(self._up_to_date().items)

    async def put(self, item: T) -> None:
        """Add an item. If this is cancelled, the item was not added."""
        box, taken = self._for_putting(), self._take_from_caller(item)
        woken = running_loop().create_future()
        turn = partial(_wake_task, woken)
        try:
            with box.lock:
                has_room = box.ask(turn)
            await (asyncio.sleep(0) if has_room else woken)  # other tasks always get a turn
            with box.lock:
                box.add(taken, turn)
        except BaseException:
            box.withdraw(turn)
            raise

    def put_sync(self, item: T) -> None:
        """Add an item from a thread, blocking it while `put` would wait."""
        box, taken, bell = self._for_putting(), self._take_from_caller(item), SimpleQueue[None]()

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
        if self._is_inherited and self._post is not None:  # which still leads to the parent
            return self._post.sender()
        with self._mailbox().lock:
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
        if self._is_inherited and error is None:
            return
        box = self._mailbox()
        if self._post is not None:
            self._post.seal()
        box.close(error)
        self._abort()

    def batches(
        self,
        size: int,
        *,
        max_wait: float | None = None,
        collate: Callable[[list[T]], Any] | None = None,
    ) -> Batches:
        """Group the items. A short batch goes once its oldest item is `max_wait` seconds old."""
        if _checks.whole_number("size", size, 1) > self._box.capacity:
            raise ValueError(
                f"size={size} is more than the channel's capacity of {self._box.capacity}, so no "
                "batch could fill; raise the capacity"
            )
        if max_wait is not None:
            max_wait = _checks.seconds("max_wait", max_wait, zero_ok=True)
        _checks.sync_function("collate", collate)
        return Batches(
            self, size, max_wait, default_collate if collate is None else collate, self._unclaimed
        )

    async def __anext__(self) -> T:
        box = self._mailbox()
        if box.items:
            await asyncio.sleep(0)
            with box.lock:
                if box.items:
                    return box.pop().accept()  # type: ignore[no-any-return]
        if not (items := await box.taker(lambda: box.due(1, None)).wait_async(lambda: box.take(1))):
            raise StopAsyncIteration
        item: T = items[0].item.accept()
        return item

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Channel cannot be pickled; give another process channel.sender()")

    def _mailbox(self) -> Mailbox:
        if self._is_inherited:
            raise RuntimeError(
                "this is a forked copy of the Channel, which is cut off from the process that made "
                "it; call channel.sender() there, and give that to the actor instead"
            )
        return self._box

    def _take_from_caller(self, item: T) -> Item:
        if type(item) in ATOMS:
            return Item.arrived(item)
        return Item(item, Flat(item), snapshot=self._snapshot)

    def _for_putting(self) -> Mailbox:
        box = self._mailbox()
        return box if self._post is None else self._up_to_date()

    def _up_to_date(self) -> Mailbox:
        if self._post is not None and not self._is_inherited:
            self._post.collect()
        return self._box

    def _abort(self) -> None:
        if self._post is not None:
            self._post.abort()

    def _in_forked_child(self) -> None:
        self._is_inherited = True


def _wake_task(woken: asyncio.Future[None]) -> bool:
    if woken.done() or (loop := woken.get_loop()).is_closed():  # cancelled, and yet to withdraw
        return False
    if asyncio._get_running_loop() is loop:
        woken.set_result(None)
    else:
        wake_task(woken, None)
    return True
