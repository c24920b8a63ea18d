"""Read many samples at once, as tasks on a private loop, inside the dataset's `async with`."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import anyio

from ..._errors import deliverable
from ..._sources.traits import inner_datasets
from ..._sync import process
from ..._sync.loop import PrivateLoop
from ..._sync.overlap import Trust
from ..._sync.waiting import call_on_loop
from .reads import Read, Reads
from .retries import pauses

_entered: dict[int, "AsyncReads"] = {}  # by the dataset's id
process.child_resets.append(_entered.clear)


class AsyncReads(Reads):
    """Runs reads in lasting tasks.

    If the dataset's context fails, on entering or later, that is retried as a sample is. Then the
    waiting reads get its error, and the next read enters it anew.

    A task ends by awaiting `at_exit`, so a generator can live and die in one task. Such a
    generator cannot outlast the context, so with `at_exit` a failure is final.
    """

    def __init__(
        self,
        dataset: Any,
        concurrency: int,
        retries: int,
        trust: Trust | None,
        at_exit: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        super().__init__(dataset, concurrency, retries, trust)
        self._at_exit = at_exit
        self._private = PrivateLoop()
        self._pending: asyncio.Queue[Read] = asyncio.Queue()
        self._busy: dict[Read, asyncio.Task[Any] | None] = {}
        self._news = asyncio.Event()
        self._is_entered = self._has_served = False
        self._sleeper: asyncio.Task[Any] | None = None  # `stop` may cancel it, but not in its exit
        self._jobs.spawn("sample loop", self._run)

    def start(self, reads: list[Read]) -> None:
        for read in reads:
            self._begin(read)
        call_on_loop(self._private.loop, self._enqueue, reads)

    def call_off(self) -> None:
        super().call_off()
        call_on_loop(self._private.loop, self._cancel_reads)

    def is_stopped(self) -> bool:
        return self._stopped

    def stop(self) -> None:
        if not self._stopped:
            super().stop()
            call_on_loop(self._private.loop, self._wake)

    def _enqueue(self, reads: list[Read]) -> None:
        for read in reads:
            self._pending.put_nowait(read)
        self._readers = min(self._readers + len(reads), self._concurrency)
        self._news.set()

    def _cancel_reads(self) -> None:
        for read in [read for read in self._busy if read.done]:
            if (task := self._busy.pop(read)) is not None:
                task.cancel()

    def _wake(self) -> None:
        if self._sleeper is not None:
            self._sleeper.cancel()

    def _run(self) -> None:
        try:
            with self._set_up_thread(), contextlib.suppress(asyncio.CancelledError):
                self._private.run(self._serve_all())
        finally:
            self._private.close()

    async def _serve_all(self) -> None:
        failure: BaseException | None = None
        while not self._stopped:
            waits = iter(pauses(self._retries))
            pause = None if self.is_broken else 0.0
            while pause is not None:
                self._sleeper, self._has_served = None, False
                failure = await asyncio.create_task(self._visit())
                self._sleeper = asyncio.current_task()
                if self._stopped:
                    return
                if self._has_served:  # so this is a new failure, not the last one again
                    waits = iter(pauses(self._retries))
                await asyncio.sleep((pause := next(waits)) or 0)
            self.is_broken = self._at_exit is not None
            await self._until_asked()
            while not self._pending.empty():
                (read := self._pending.get_nowait()).error = failure
                self._finish(read)
            await self._until_asked()

    async def _until_asked(self) -> None:
        while self._pending.empty():
            self._news.clear()
            await self._news.wait()

    async def _visit(self) -> BaseException:
        """Serve reads inside the context, and return what ended that."""
        dataset, self._sleeper = self._dataset, asyncio.current_task()
        parts = [dataset] if hasattr(dataset, "__aenter__") else inner_datasets(dataset)
        try:
            async with contextlib.AsyncExitStack() as stack:
                for part in parts:
                    if hasattr(part, "__aenter__") and not self._stopped:
                        stack.enter_context(self._claim(part))
                        await stack.enter_async_context(part)
                await self._keep_readers()
        except BaseException as error:
            if self._stopped and isinstance(error, Exception):  # in its exit, with nobody to tell
                raise
            return deliverable(error, "the dataset")
        return RuntimeError("the dataset's context cancelled the task that had entered it")

    @contextlib.contextmanager
    def _claim(self, part: Any) -> Iterator[None]:
        """Refuse if another loop is inside this dataset, whose client it would replace."""
        other = _entered.setdefault(id(part), self)
        if other is not self and not other.is_stopped():
            raise RuntimeError(
                f"two loaders have entered one {type(part).__name__} at once, each on its own "
                "event loop, so they would share or close each other's client; give each loader "
                "its own dataset object, or use workers"
            )
        try:
            yield
        finally:
            if other is self:
                _entered.pop(id(part), None)

    async def _keep_readers(self) -> None:
        tasks, self._is_entered = list[asyncio.Task[None]](), True
        with contextlib.suppress(asyncio.CancelledError):  # the dataset sees a normal exit
            while not self._stopped:
                while len(tasks) < self._readers:
                    tasks.append(asyncio.create_task(self._serve_async()))
                await self._news.wait()
                self._news.clear()
        self._sleeper, self._is_entered = None, False
        for task in tasks:
            task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve_async(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        try:
            while self._is_entered and not self._stopped:
                try:
                    read = await self._pending.get()
                except asyncio.CancelledError:  # perhaps by a timer that an earlier read left
                    task.uncancel()
                    continue
                if not read.done:
                    self._busy[read] = task
                    await self._attempt_async(read)
                    if self._busy.pop(read, None) is None:
                        task.uncancel()
                if self._is_entered or read.error is None:
                    self._has_served = self._has_served or read.error is None
                    self._finish(read)
                else:  # the context's failure has cut it short
                    read.error = None
                    self._pending.put_nowait(read)
                del read  # which holds its sample
        finally:
            if self._at_exit is not None:
                await self._at_exit()

    async def _attempt_async(self, read: Read) -> None:
        try:
            value = read.call(read.index)
            read.value = await value if inspect.isawaitable(value) else value
        except BaseException as error:
            read.error = read.error or deliverable(error, "the dataset")
