"""Read many samples at once: on threads, or as tasks on a private loop.

Reads start in the order asked for, whichever batch they belong to. Memory is bounded by whoever
asks, since only so many batches are asked for at a time.
"""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from .._device.modes import Modes
from .._device.mover import Mover
from .._device.resolve import CPU
from .._errors import deliverable
from .._sources.reader import Interrupted
from .._sources.traits import inner_datasets
from .._sync.loop import PrivateLoop
from .._sync.threads import Jobs, join
from .._sync.waiting import Condition, call_on_loop, sleep_until

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0  # seconds


def pauses(retries: int) -> Iterator[float | None]:
    """Yield, for each attempt, the pause that follows its failure; None for the last."""
    for attempt in range(retries):
        yield min(_FIRST_PAUSE * 2 ** min(attempt, 20), _LONGEST_PAUSE)
    yield None


class CalledOff(Exception):
    """The pass that wanted a sample has ended."""


class Read:
    """One call to the dataset, and how it went."""

    __slots__ = ("call", "index", "started", "done", "value", "error", "retried")

    def __init__(self, call: Callable[[Any], Any], index: Any) -> None:
        self.call, self.index = call, index
        self.started = False
        self.done = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.retried: str | None = None  # the last error that another attempt followed


class Reads:
    """Runs reads on threads, which are started as they are needed."""

    def __init__(self, dataset: Any, concurrency: int, retries: int) -> None:
        self._dataset, self._concurrency, self._retries = dataset, concurrency, retries
        self._jobs = Jobs()
        self._modes = Modes.current(Mover(CPU))
        self._changed = Condition()
        self._stopping = Condition()
        self._stopped = False
        self._awaited: Read | None = None
        self._queue: SimpleQueue[Read | None] = SimpleQueue()
        self._readers = 0

    def start(self, reads: list[Read]) -> None:
        for read in reads:
            read.started = True
            self._queue.put(read)
            if self._readers < self._concurrency and not self._stopped:
                self._readers += 1
                self._jobs.spawn("sample reader", self._serve)

    def wait(self, read: Read, timeout: float = 0.0) -> bool:
        """Return whether a read ended in time. One thread at a time may wait."""
        if not read.done:
            self._awaited = read
            deadline = perf_counter() + timeout if timeout else None
            sleep_until(self._changed, lambda: read.done or self._stopped, deadline)
            self._awaited = None
        if self._stopped:
            raise Interrupted
        return read.done

    def call_off(self, reads: list[Read]) -> None:
        """Give up on some reads. Those that have not begun never will."""
        for read in reads:
            read.error = read.error or CalledOff()
            self._finish(read)

    def stop(self) -> None:
        """Call off every read. Any thread may."""
        self._stopped = True
        self._queue.put(None)
        self._stopping.notify()
        self._changed.notify()

    def close(self) -> None:
        self.stop()
        join(self._jobs.alive())

    def _finish(self, read: Read) -> None:
        read.done = True
        if read is self._awaited:
            self._changed.notify()

    def _serve(self) -> None:
        with self._modes.applied():
            while (read := self._queue.get()) is not None and not self._stopped:
                if not read.done:
                    self._attempt(read)
                    self._finish(read)
                del read  # which holds its sample
        self._queue.put(None)  # for the next thread

    def _attempt(self, read: Read) -> None:
        for pause in pauses(self._retries):
            try:
                read.value = read.call(read.index)
            except BaseException as error:
                if pause is None or not isinstance(error, Exception):
                    read.error = error
                    return
                read.retried = repr(error)
                if sleep_until(self._stopping, lambda: self._stopped, perf_counter() + pause):
                    return
            else:
                return


class AsyncReads(Reads):
    """Runs reads in lasting tasks, inside the dataset's `async with`.

    Each task ends by awaiting `at_exit`, so a generator can live and die in one task.
    """

    def __init__(
        self,
        dataset: Any,
        concurrency: int,
        retries: int,
        at_exit: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        super().__init__(dataset, concurrency, retries)
        self._at_exit = at_exit
        self._private = PrivateLoop()
        self._pending: asyncio.Queue[Read] = asyncio.Queue()
        self._news = asyncio.Event()
        self._main: asyncio.Task[None] | None = None
        self._jobs.spawn("sample loop", self._run)

    def start(self, reads: list[Read]) -> None:
        for read in reads:
            read.started = True
        call_on_loop(self._private.loop, self._enqueue, reads)

    def _enqueue(self, reads: list[Read]) -> None:
        for read in reads:
            self._pending.put_nowait(read)
        self._readers = min(self._readers + len(reads), self._concurrency)
        self._news.set()

    def stop(self) -> None:
        if not self._stopped:
            super().stop()
            call_on_loop(self._private.loop, self._cancel)

    def _cancel(self) -> None:
        if self._main is not None:
            self._main.cancel()

    def _run(self) -> None:
        try:
            with self._modes.applied(), contextlib.suppress(asyncio.CancelledError):
                self._private.run(self._serve_all())
        finally:
            self._private.close()

    async def _serve_all(self) -> None:
        self._main = asyncio.current_task()
        async with contextlib.AsyncExitStack() as stack:
            failure, tasks = None, list[asyncio.Task[None]]()
            try:
                if not self._stopped:
                    await stack.enter_async_context(entered(self._dataset))
            except Exception as error:
                failure = error
            with contextlib.suppress(asyncio.CancelledError):  # the dataset sees a normal exit
                while not self._stopped:
                    while len(tasks) < self._readers:
                        tasks.append(asyncio.create_task(self._serve_async(failure)))
                    await self._news.wait()
                    self._news.clear()
            self._main = None
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve_async(self, failure: Exception | None) -> None:
        try:
            while not self._stopped:
                read = await self._pending.get()
                if failure is not None:
                    read.error = failure
                elif not read.done:
                    await self._attempt_async(read)
                self._finish(read)
                del read  # which holds its sample
        finally:
            if (at_exit := self._at_exit) is not None:
                self._at_exit = None
                await at_exit()

    async def _attempt_async(self, read: Read) -> None:
        for pause in pauses(self._retries):
            try:
                value = read.call(read.index)
                read.value = await value if inspect.isawaitable(value) else value
            except BaseException as error:
                if pause is None or not isinstance(error, Exception):
                    read.error = deliverable(error, "the dataset")
                    return
                read.retried = repr(error)
                await asyncio.sleep(pause)
            else:
                return


@contextlib.asynccontextmanager
async def entered(dataset: Any) -> AsyncIterator[None]:
    """Enter a dataset, or those under PyTorch's wrappers, where they are context managers."""
    async with contextlib.AsyncExitStack() as stack:
        for part in [dataset] if hasattr(dataset, "__aenter__") else inner_datasets(dataset):
            if hasattr(part, "__aenter__"):
                await stack.enter_async_context(part)
        yield
