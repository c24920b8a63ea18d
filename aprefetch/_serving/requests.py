"""The requests that wait for a `Batcher`. Everything here runs under its lock."""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from time import perf_counter
from typing import Any, TypeAlias

from .item import Item
from .reader import ReplyQueue

Reply: TypeAlias = asyncio.Future[Any] | ReplyQueue


class _Key:
    """A form is slow to hash."""

    __slots__ = ("_value", "_hash")

    def __init__(self, value: Hashable) -> None:
        self._value, self._hash = value, hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._value == other._value


class Request:
    """One sample, and the future for its reply."""

    __slots__ = ("item", "key", "reply", "streams", "since", "goes_alone")

    def __init__(self, item: Item, form: Hashable, key: Hashable, reply: Reply) -> None:
        self.item = item
        self.reply: Reply | None = reply
        self.streams = isinstance(reply, ReplyQueue)
        self.key = _Key((self.streams, form, key))  # such requests share batches, and a layout
        self.since = perf_counter()
        self.goes_alone = False

    def is_wanted(self) -> bool:
        return (reply := self.reply) is not None and not reply.done()

    def take_reply(self) -> Reply | None:
        reply, self.reply = self.reply, None  # an error's traceback holds the request
        return reply


class RequestQueue:
    """First in, first out, except that a batch takes only requests of the oldest one's group.

    So malformed requests gather into batches of their own, and cost one call between them.
    """

    def __init__(self) -> None:
        # Ordered sets. A plain dict takes ever longer to find its first key as they are removed.
        self._all = OrderedDict[Request, OrderedDict[Request, None]]()  # each with its group
        self._groups: dict[Hashable, OrderedDict[Request, None]] = {}

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._all)

    def oldest(self) -> Request:
        return next(iter(self._all))

    def add(self, request: Request) -> None:
        if (group := self._groups.get(request.key)) is None:
            group = self._groups[request.key] = OrderedDict()
        self._all[request], group[request] = group, None

    def remove(self, request: Request) -> None:
        if (group := self._all.pop(request, None)) is not None:
            del group[request]
            if not group:
                del self._groups[request.key]

    def take(self, most: int) -> list[Request]:
        group, taken = self._all[self.oldest()], list[Request]()
        while group and len(taken) < most:
            self.remove(request := next(iter(group)))
            if request.is_wanted():
                taken.append(request)
        return taken
