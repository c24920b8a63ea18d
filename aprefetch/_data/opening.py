"""Open shards one after another. Those of an async `read` are opened ahead of their turn.

The event loop turns only while somebody waits for a sample, so `read` never runs beside the step.
"""

import asyncio
import contextlib
import inspect
import os
from collections import deque
from collections.abc import (
    AsyncIterable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._errors import deliverable
from .._sync.loop import PrivateLoop
from .._sync.waiting import on_a_loop

_FEWEST_AHEAD, _MOST_AHEAD = 2, 16  # shards
_BURST = 16  # samples, which share the cost of turning the loop


def opened(
    read: Callable[[Any], Any], shards: Sequence[Any]
) -> Generator[Iterator[Any], None, None]:
    """Yield an iterator for each shard."""
    for number, shard in enumerate(shards):
        samples = read(shard)
        if isinstance(samples, AsyncIterable) and not isinstance(samples, Iterable):
            yield from _opened_ahead(samples, read, deque(shards[number + 1 :]))
            return
        if isinstance(samples, str | bytes | Mapping) or not isinstance(samples, Iterable):
            if inspect.iscoroutine(samples):
                samples.close()
            kind = type(samples).__name__
            raise TypeError(f"read must yield a shard's samples, and it returned a {kind}")
        yield iter(samples)


def _opened_ahead(
    first: AsyncIterable[Any], read: Callable[[Any], Any], later: deque[Any]
) -> Generator[Iterator[Any], None, None]:
    loop, ahead, is_first = _BlockingLoop(), _FEWEST_AHEAD, True
    window = deque([_AsyncShard(loop, lambda _: first, None)])
    try:
        while window:
            if not is_first:
                loop.run(asyncio.sleep(0))  # take in what has come
                ahead = ahead if window[0].has_answered() else min(2 * ahead, _MOST_AHEAD)
            while later and len(window) <= ahead:
                window.append(_AsyncShard(loop, read, later.popleft()))
            yield window[0].samples()
            window.popleft()
            is_first = False
    finally:
        loop.close([shard.task for shard in window])


class _BlockingLoop:
    """A private loop, for callers that block."""

    def __init__(self) -> None:
        self.private, self._pid = PrivateLoop(), os.getpid()

    def run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._call(self.private.run, coroutine)

    def close(self, tasks: list[asyncio.Task[None]]) -> None:
        if self._pid == os.getpid():  # a forked child shares the parent's connections
            for task in tasks:
                task.cancel()
            self._call(self.private.close)

    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        if not on_a_loop():
            return function(*arguments)
        with ThreadPoolExecutor(1) as helper:  # a thread can run only one loop, as in a notebook
            return helper.submit(function, *arguments).result()


class _AsyncShard:
    """Lives in one task, as cancel scopes need. Before its turn it reads only one sample."""

    def __init__(self, loop: _BlockingLoop, read: Callable[[Any], Any], shard: Any) -> None:
        self._loop, self._ready, self._room = loop, deque[Any](), 1
        self._news, self._wanted = asyncio.Event(), asyncio.Event()
        self._errors: list[BaseException] = []
        self.task = loop.private.loop.create_task(self._fill(read, shard))
        self.task.add_done_callback(lambda _: self._news.set())

    def has_answered(self) -> bool:
        return bool(self._ready) or self.task.done()

    def samples(self) -> Iterator[Any]:
        self._room = _BURST
        while self._ready or not self.task.done():
            if self._ready:
                yield self._ready.popleft()
            else:
                self._loop.run(self._wait())
        if self._errors:
            raise self._errors.pop()

    async def _wait(self) -> None:
        self._wanted.set()
        while not self.has_answered():
            self._news.clear()
            await self._news.wait()

    async def _fill(self, read: Callable[[Any], Any], shard: Any) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                if inspect.isasyncgen(samples := read(shard)):
                    stack.push_async_callback(samples.aclose)
                async for sample in samples:
                    self._ready.append(sample)
                    self._news.set()
                    while len(self._ready) >= self._room:
                        self._wanted.clear()
                        await self._wanted.wait()
        except (Exception, asyncio.CancelledError) as error:
            self._errors.append(deliverable(error, "read"))
