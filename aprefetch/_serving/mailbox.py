"""A channel's items, and the line of those who wait to add one.

Each freed place is reserved for the first in line, who alone is woken, so nobody is overtaken and
the cost of an item does not depend on how many wait. The item is added only once its putter runs
again, which is why a cancelled `put` has added nothing.

Invariant: under "wait", only items that a reader gives back can take the queue past its capacity,
and nobody is in line while a place is free.
"""

import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable
from time import perf_counter
from typing import NamedTuple, TypeAlias

import anyio

from .._errors import Overloaded, deliverable
from .._sync.waiting import Condition
from .item import Item
from .taking import NEVER, NOW, Taker

Turn: TypeAlias = Callable[[], bool]  # wakes its putter; False if that can never run again


class Letter(NamedTuple):
    """An item in a channel."""

    number: int
    since: float
    item: Item


class Mailbox:
    """The state of one channel. Everything but `withdraw` and `close` needs `lock` held."""

    def __init__(self, capacity: int, overflow: str) -> None:
        self.lock = threading.RLock()  # a finalizer may give items back
        self.items: deque[Letter] = deque()
        self.added = Condition()
        self.closed = False
        self.dropped = 0
        self.capacity = capacity
        self._overflow = overflow
        self._error: BaseException | None = None
        self._line: OrderedDict[Turn, None] = OrderedDict()
        self._reserved: set[Turn] = set()
        self._promised: set[Turn] = set()  # whose items can no longer be refused
        self._numbers = itertools.count()

    def has_room(self) -> bool:
        is_full = len(self.items) + len(self._reserved) >= self.capacity
        return not is_full or self._overflow != "wait" or self.closed

    def ask(self, turn: Turn) -> bool:
        """Reserve a place, or else join the line. Return whether the item may be added now."""
        if has_room := self.has_room():
            self._reserved.add(turn)
        else:
            self._line[turn] = None
        return has_room

    def promise(self, turn: Turn) -> None:
        """Raise now what `add` would."""
        self._check(turn)
        self._promised.add(turn)

    def add(self, item: Item, turn: Turn) -> None:
        if self._promised and turn in self._promised:
            self._promised.discard(turn)
        elif self.closed or self._overflow == "raise":
            self._check(turn)
        self._reserved.discard(turn)
        while self._overflow == "drop_oldest" and len(self.items) >= self.capacity:
            self.items.popleft()
            self.dropped += 1
        self.items.append(Letter(next(self._numbers), perf_counter(), item))
        self.added.notify()

    def give_back(self, entries: Iterable[Letter]) -> None:
        """Put items where they were, which is at the front or near it."""
        if merged := sorted(entries):
            last = merged[-1].number
            while self.items and self.items[0].number < last:
                merged.append(self.items.popleft())
            self.items.extendleft(sorted(merged, reverse=True))
            self.added.notify()

    def withdraw(self, turn: Turn) -> None:
        with self.lock:
            self._line.pop(turn, None)
            self._reserved.discard(turn)
            self._promised.discard(turn)
            self._serve_line()

    def due(self, size: int, max_wait: float | None) -> float:
        if self.closed or len(self.items) >= size:
            return NOW
        return self.items[0].since + max_wait if self.items and max_wait is not None else NEVER

    def taker(self, due: Callable[[], float]) -> Taker:
        return Taker(self.lock, self.added, due)

    def take(self, size: int, form_of: Callable[[Item], Hashable] | None = None) -> list[Letter]:
        """Take the oldest items, or those of the oldest one's form."""
        if not self.items and self._error is not None:
            raise deliverable(self._error, "a producer of the channel")
        taken, others = list[Letter](), list[Letter]()
        while self.items and len(taken) < size:
            fits = not (form_of and taken) or form_of(self.items[0].item) == form_of(taken[0].item)
            (taken if fits else others).append(self.items.popleft())
        self.items.extendleft(reversed(others))
        self._serve_line()
        return taken

    def pop(self) -> Item:
        """Take the oldest item, of which there must be one."""
        item = self.items.popleft().item
        self._serve_line()
        return item

    def close(self, error: BaseException | None) -> None:
        with self.lock:
            if not self.closed:
                self.closed, self._error = True, error
                self.added.notify()
                self._serve_line()

    def _check(self, turn: Turn) -> None:
        is_full = len(self.items) + len(self._promised) >= self.capacity
        if self.closed or (is_full and self._overflow == "raise"):
            self._reserved.discard(turn)
            if self.closed:
                raise anyio.ClosedResourceError("the channel is closed")
            raise Overloaded(f"the channel is full, at its capacity of {self.capacity}")

    def _serve_line(self) -> None:
        while self._line and self.has_room():
            turn, _ = self._line.popitem(last=False)
            if turn():
                self._reserved.add(turn)
