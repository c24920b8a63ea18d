"""The ways out of a channel. What a reader has taken is on loan until a consumer has it."""

import contextlib
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, Self, TypeVar

from torch.utils.data import default_collate

from .._batch.forms import any_number, exact_form
from .._batch.tree import Flat
from .._device.mover import Mover
from .._device.resolve import CPU
from .._errors import deliverable
from .._sources.reader import END, Interrupted, Reader, Receipt
from .._sources.restart import AFRESH
from .._sources.source import Reading, Source
from .._sync.executor import Executor, run_here
from .._sync.threads import Jobs
from .._sync.waiting import wait_for_future
from .item import Item, in_new_containers
from .mailbox import Letter, Mailbox

T = TypeVar("T")


class Made(NamedTuple):
    """A batch of the first `count` items, or the first one's error."""

    count: int  # type: ignore[assignment]
    batch: Any
    errors: list[BaseException]


class Loan(Receipt):
    """Some items that have left the queue. Only the first of its endings counts."""

    def __init__(self, box: Mailbox, entries: list[Letter]) -> None:
        self.entries, self._box = entries, box

    def keep(self, count: int) -> None:
        with self._box.lock:
            self._box.give_back(self.entries[count:])
            del self.entries[count:]

    def delivered(self) -> None:
        self.entries = []

    def failed(self) -> None:
        with self._box.lock:
            self._box.dropped += len(self.entries)
            self.entries = []

    def give_back(self) -> None:
        if self.entries:
            self.keep(0)


class Outlet(Generic[T]):
    """Serves `for`, `async for` and `stream` alike."""

    _size, _max_wait = 1, None
    _is_fresh = True  # nothing writes to a batch later
    _is_the_items = True  # so whoever changes a batch changes what would be given back

    def _mailbox(self) -> Mailbox:
        raise NotImplementedError

    def _take(self) -> Loan:
        return Loan(box := self._mailbox(), box.take(self._size))

    def _make(self, items: list[Item]) -> Made:
        return Made(1, items[0].accept(), [])

    def _due(self) -> float:
        return self._mailbox().due(self._size, self._max_wait)

    def __aprefetch_source__(self) -> Source:
        return _ChannelSource(self)

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if not (loan := self._mailbox().taker(self._due).wait(self._take)).entries:
            raise StopIteration
        try:
            batch: T = _settled(loan, self._make([entry.item for entry in loan.entries]))
            loan.delivered()
            return batch
        finally:
            loan.give_back()


def _settled(loan: Loan, made: Made) -> Any:
    if made.count < len(loan.entries):
        loan.keep(made.count)
    if made.errors:
        loan.failed()
        raise made.errors.pop()  # a local would make a cycle with the traceback
    return made.batch


class Batches(Outlet[Any]):
    """A channel's items, collated in groups."""

    def __init__(
        self,
        channel: Outlet[Any],
        size: int,
        max_wait: Any,
        collate: Callable[..., Any],
        unclaimed: list[Any],
    ) -> None:
        """`unclaimed` is the channel's, and has what a cancelled wait had begun to collate."""
        self._channel, self._size, self._max_wait = channel, size, max_wait
        self._collate, self._unclaimed = collate, unclaimed
        self._is_fresh = collate is default_collate  # another may refill one buffer
        self._is_the_items = not self._is_fresh
        self._executor = Executor(Jobs())

    async def __anext__(self) -> Any:
        if not (loan := await self._mailbox().taker(self._due).wait_async(self._take)).entries:
            raise StopAsyncIteration
        try:
            items = [entry.item for entry in loan.entries]
            future = self._claim(items) or self._start(items)
            self._unclaimed[:] = self._collate, items, future
            await wait_for_future(future)
            self._unclaimed.clear()
            batch = _settled(loan, future.result()).accept()
            loan.delivered()
            return batch
        finally:
            loan.give_back()

    def _mailbox(self) -> Mailbox:
        return self._channel._mailbox()

    def _take(self) -> Loan:
        form_of = _form_of if self._collate is default_collate else None
        return Loan(box := self._mailbox(), box.take(self._size, form_of))

    def _claim(self, items: list[Item]) -> Future[Made] | None:
        """Or waits that are all shorter than `collate` would never get a batch."""
        collate, earlier, future = self._unclaimed or (None, [], None)
        return future if collate is self._collate and earlier == items else None

    def _start(self, items: list[Item]) -> Future[Made]:
        set_up_thread = Mover(CPU).thread_setup()

        def collate() -> Made:
            set_up_thread()
            made = self._make(items)
            return made._replace(batch=Item(made.batch, Flat(made.batch), snapshot=False))

        if any(item.on_mps for item in items):  # which is not safe to use from two threads
            return run_here("collate", collate)
        return self._executor.submit("collate", collate)

    def _make(self, items: list[Item]) -> Made:
        """If `collate` raises, try the first half, so that only a bad item is lost."""
        while True:
            values = [item.accept() for item in items]
            try:
                return Made(
                    len(items),
                    self._collate(
                        values if self._is_fresh else list(map(in_new_containers, values))
                    ),
                    [],
                )
            except Exception as error:
                if len(items) == 1:
                    return Made(1, None, [deliverable(error, "collate")])
            items = items[: len(items) // 2]


def _form_of(item: Item) -> Hashable:
    if item.form is None:
        item.form = item  # one that cannot be walked goes alone
        with contextlib.suppress(Exception):
            item.form = exact_form(Flat(item.value), any_number)
    return item.form


class _ChannelSource(Source):
    """A `Channel`, or its batches. What a pass has not delivered is there for the next."""

    is_shared = True

    def __init__(self, value: Outlet[Any]) -> None:
        super().__init__(value)
        self.fresh = self.is_harmless = value._is_fresh
        self.lends, self.restart, self.is_one_shot = value._is_the_items, AFRESH, False

    def reader(self, reading: Reading) -> Reader:
        return _ChannelReader(reading.owner)

    def has_work_in_iter(self) -> bool:
        return False

    def may_own_workers(self) -> bool:
        return False

    def advice(self) -> str:
        return "The channel's producers are too slow: add more of them."


class _ChannelReader(Reader):
    """Takes nothing once nobody wants it, and gives back what it has lent as the pass ends."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        self._loans: list[Loan] = []
        self._box: Mailbox | None = None
        self._is_over = False

    def read(self) -> Any:
        outlet: Outlet[Any] = self.iterator

        def due() -> float:
            if self._is_over or not self._owner.is_wanted():
                raise Interrupted
            return outlet._due()

        def take() -> list[Item]:
            self.receipt = loan = outlet._take()
            self._loans = [*(each for each in self._loans if each.entries), loan]
            return [entry.item for entry in loan.entries]

        self.receipt, self._box = None, outlet._mailbox()
        if not (items := self._box.taker(due).wait(take, self.bell)):
            return END
        return _settled(self._loans[-1], outlet._make(items))

    def survives(self, error: Exception) -> bool | None:
        return None if self.receipt else False  # the channel's own error would come for ever

    def interrupt(self, for_good: bool) -> None:
        self.bell.put(None)

    def recall(self) -> None:
        self._is_over = True
        if self._box is not None:
            with self._box.lock:  # so that nobody sees half of them back
                for loan in reversed(self._loans):
                    loan.give_back()
