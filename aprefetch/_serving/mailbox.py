"""A channel's items, and the line of those who wait to add one.

Each freed place is reserved for the first in line, who alone is woken, so nobody is overtaken and
the cost of an item does not depend on how many wait. The item is added only once its putter runs
again, which is why a cancelled `put` has added nothing.

Invariant: under "wait", items and reserved places together never exceed the capacity, and nobody
is in line while a place is free.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from time import perf_counter
from typing import TypeAlias

import anyio

from .._errors import Overloaded, deliverable
from .._sync.waiting import Condition
from .item import Item
from .taking import NEVER, NOW, Taker

Turn: TypeAlias = Callable[[], bool]  # wakes its putter; False if that can never run again


class Mailbox:
    """The state of one channel. Everything but `withdraw` and `close` needs `lock` held."""

    def __init__(self, capacity: int, overflow: str) -> None:
        self.lock = threading.Lock()
        self.items: deque[tuple[float, Item]] = deque()  # with the time each was added
        self.added = Condition()
        self.closed = False
        self.dropped = 0
        self.capacity = capacity
        self._overflow = overflow
        self._error: BaseException | None = None
        self._line: OrderedDict[Turn, None] = OrderedDict()
        self._reserved: set[Turn] = set()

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

    def add(self, item: Item, turn: Turn | None = None) -> None:
        self._reserved.discard(turn)
        if self.closed:
            raise anyio.ClosedResourceError("the channel is closed")
        if len(self.items) >= self.capacity:
            if self._overflow == "raise":
                raise Overloaded(f"the channel is full, at its capacity of {self.capacity}")
            self.items.popleft()
            self.dropped += 1
        self.items.append((perf_counter(), item))
        self.added.notify()

    def withdraw(self, turn: Turn) -> None:
        with self.lock:
            self._line.pop(turn, None)
            self._reserved.discard(turn)
            self._serve_line()

    def due(self, size: int, max_wait: float | None) -> float:
        if self.closed or len(self.items) >= size:
            return NOW
        return self.items[0][0] + max_wait if self.items and max_wait is not None else NEVER

    def taker(self, due: Callable[[], float]) -> Taker:
        return Taker(self.lock, self.added, due)

    def take(self, size: int) -> list[Item]:
        if not self.items and self._error is not None:
            raise deliverable(self._error, "a producer of the channel")
        taken = [self.items.popleft()[1] for _ in range(min(size, len(self.items)))]
        self._serve_line()
        return taken

    def pop(self) -> Item:
        """Take the oldest item, of which there must be one."""
        item = self.items.popleft()[1]
        self._serve_line()
        return item

    def close(self, error: BaseException | None) -> None:
        with self.lock:
            if not self.closed:
                self.closed, self._error = True, error
                self.added.notify()
                self._serve_line()

    def forget_putters(self) -> None:
        """In a forked child, which has none of the parent's threads or tasks."""
        self.lock, self.added, self._line, self._reserved = (
            threading.Lock(),
            Condition(),
            OrderedDict(),
            set(),
        )

    def _serve_line(self) -> None:
        while self._line and self.has_room():
            turn, _ = self._line.popitem(last=False)
            if turn():
                self._reserved.add(turn)
