"""One iterator over a source: open it, read it, cut a read short, and tear it down."""

from inspect import isasyncgen, isasyncgenfunction, isgenerator, isgeneratorfunction
from queue import SimpleQueue
from typing import Any, Final
from weakref import proxy

from .._sync.threads import Job
from .._sync.waiting import Bell
from .turns import Owner

END: Final = object()  # what a read returns when the source has no more


class Interrupted(Exception):
    """A read was called off before it took anything."""


class Receipt:
    """For a batch that its source wants back unless a consumer gets it."""

    holders = 0  # parcels that are still on their way

    def delivered(self) -> None:
        pass

    def failed(self) -> None:
        """An error has taken the batch's place, or it is of no use to anyone."""

    def give_back(self) -> None:
        pass

    def dropped(self) -> None:
        self.holders -= 1
        if self.holders <= 0:
            self.give_back()


class Reader:
    """One iterator over a sync source. All but `interrupt` run on the owner's thread."""

    receipt: Receipt | None = None  # for the batch just read

    def __init__(self, owner: Owner) -> None:
        self.bell: Bell = SimpleQueue()  # the owner's thread sleeps on this, in a read or not
        self.iterator: Any = None
        self._owner: Owner = proxy(owner)  # which holds this reader
        self._value: Any = None  # the source, while it is open

    def open(self, value: Any) -> None:
        self.iterator, self._value = iter(value), value

    def read(self) -> Any:
        return next(self.iterator, END)

    def may_read(self) -> bool:
        """Tell whether a read could begin. Whoever changes that wakes the producer."""
        return True

    def survives(self, error: Exception) -> bool | None:
        """Tell whether reading goes on after this error; None leaves it to `after_error`."""
        return False if isgenerator(self.iterator) or isasyncgen(self.iterator) else None

    def interrupt(self, for_good: bool) -> None:
        """Cut short a read that is no longer wanted, where that can be done."""

    def recall(self) -> None:
        """Take back the batches with a receipt, as no consumer will get any more."""

    def close(self) -> None:
        """Tear down what `open` made. An iterator that the source had before stays the user's."""
        iterator, value = self.let_go()
        if iterator is not None and isgeneratorfunction(getattr(type(value), "__iter__", None)):
            iterator.close()

    def jobs(self) -> list[Job]:
        """Return the threads that live as long as the reader is open."""
        return []

    def let_go(self) -> tuple[Any, Any]:
        held, self.iterator, self._value = (self.iterator, self._value), None, None
        return held


class AsyncReader(Reader):
    """One iterator over an async source."""

    def open(self, value: Any) -> None:
        self.iterator, self._value = aiter(value), value

    def read(self) -> Any:
        return anext(self.iterator)

    async def aclose(self) -> None:
        iterator, value = self.let_go()
        if iterator is not None and isasyncgenfunction(getattr(type(value), "__aiter__", None)):
            await iterator.aclose()
