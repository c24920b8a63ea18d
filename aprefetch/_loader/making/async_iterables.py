"""One pass over a dataset with `__aiter__`, in one task on a private loop."""

import inspect
from collections import deque
from collections.abc import Callable
from typing import Any

from ..._sources.reader import END
from ..._sync.overlap import Trust
from .async_reads import AsyncReads
from .iterables import IterableFetcher
from .reads import Read

_AHEAD = 2  # batches


class AsyncIterableFetcher(IterableFetcher):
    """Reads ahead, except while it looks for its place."""

    def __init__(self, trust: Trust | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._reads = AsyncReads(self._recipe.dataset, 1, 0, trust, at_exit=self._aclose)
        self._asked: deque[Read] = deque()
        self._own: bytes | None = None  # to open it with
        self._ran_out = False

    def close_iterator(self) -> None:
        if self._iterator is not None:
            self._asked.append(Read(self._aclose, None))
            self._next_read()

    def close(self) -> None:
        self._reads.close()

    def interrupt(self) -> None:
        self._reads.stop()

    def _iterate(self, own: Any) -> None:
        self._own, self._ran_out = own, False
        self._ask_ahead()

    def _take(self) -> tuple[list[Any], bytes | None]:
        if not self._asked:
            self._asked.append(Read(self._take_async, None))
        read = self._next_read()
        self._ask_ahead()
        if read.error is not None:
            self._ended = self._iterator is None or self._reads.is_broken
            errors, read.error = [read.error], None
            raise errors.pop()  # a local would make a cycle with the traceback
        samples, own = read.value
        return samples, own

    def _next_read(self) -> Read:
        with self._reads.consumer_waiting():
            self._reads.complete([self._asked[0]], self._start_first, 0)
        return self._asked.popleft()

    def _ask_ahead(self) -> None:
        while not self._is_replaying and self._reads.may_run_ahead() and len(self._asked) < _AHEAD:
            self._asked.append(read := Read(self._take_async, None))
            self._reads.start([read])

    def _start_first(self) -> None:
        if not self._asked[0].started:
            self._reads.start([self._asked[0]])

    async def _take_async(self, _: None) -> tuple[list[Any], bytes | None]:
        if self._iterator is None:
            iterate: Callable[[Any], Any] = aiter
            self._iterator = self.stateful.iterate(self._own, iterate)
        samples: list[Any] = []
        while not self._ran_out and len(samples) < self._size:
            if (sample := await anext(self._iterator, END)) is END:
                self._ran_out = True
            else:
                samples.append(sample)
        return samples, self._own_if_due(self._ran_out)

    async def _aclose(self, _: None = None) -> None:
        iterator, self._iterator = self._iterator, None
        if inspect.isasyncgen(iterator):
            await iterator.aclose()
