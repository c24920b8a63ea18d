"""The requests that wait for a `Batcher`. Everything here runs under its lock."""

import asyncio
from collections.abc import Hashable, Iterator
from time import perf_counter
from typing import Any, TypeAlias

from .item import Item
from .reader import ReplyQueue

Reply: TypeAlias = asyncio.Future[Any] | ReplyQueue


class Request:
    """One sample, and the future for its reply."""

    __slots__ = ("item", "form", "reply", "streams", "since")

    def __init__(self, item: Item, form: Hashable, reply: Reply) -> None:
        self.item = item
        self.form = form  # requests of one form can be stacked
        self.reply: Reply | None = reply
        self.streams = isinstance(reply, ReplyQueue)
        self.since = perf_counter()

    def is_wanted(self) -> bool:
        return (reply := self.reply) is not None and not reply.done()

    def take_reply(self) -> Reply | None:
        reply, self.reply = self.reply, None  # an error's traceback holds the request
        return reply


class RequestQueue:
    """First in, first out, except that a batch takes only requests of the oldest one's form.

    So malformed requests gather into batches of their own, and cost one call between them.
    """

    def __init__(self, *, by_form: bool) -> None:
        self._by_form = by_form
        self._all: dict[Request, None] = {}  # dicts as ordered sets, for quick removal
        self._groups: dict[Hashable, dict[Request, None]] = {}

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._all)

    def oldest(self) -> Request:
        return next(iter(self._all))

    def add(self, request: Request) -> None:
        self._all[request] = None
        self._groups.setdefault(self._group_of(request), {})[request] = None

    def remove(self, request: Request) -> None:
        if request in self._all:
            del self._all[request]
            group = self._groups[self._group_of(request)]
            del group[request]
            if not group:
                del self._groups[self._group_of(request)]

    def take(self, most: int) -> list[Request]:
        group = self._groups[self._group_of(self.oldest())]
        taken: list[Request] = []
        while group and len(taken) < most:
            request = next(iter(group))
            self.remove(request)
            if request.is_wanted():
                taken.append(request)
        return taken

    def _group_of(self, request: Request) -> Hashable:
        return request.streams, request.form if self._by_form else None
