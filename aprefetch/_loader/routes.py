"""How a pass's batches get to the consumer: at once, or through a pipeline to its device."""

from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from .._batch.tree import size_of
from .._observe.meter import Meter, ProducerTimes
from .._pipeline.cursor import Cursor
from .._pipeline.iterators import BatchIterator
from .._pipeline.options import Options
from .._pipeline.pipeline import Lifetime, Pipeline
from .._sources.reader import END, Reader
from .._sources.restart import AFRESH
from .._sources.source import Reading, Source
from .._sync.overlap import Trust
from .._sync.threads import join, join_async
from .making.work import Task, count_good
from .passes import LoaderPass


class Direct:
    """Reads on the consumer's thread."""

    def __init__(self, running: LoaderPass) -> None:
        self.meter = Meter("loader", ProducerTimes("loader"))
        self._running = running

    def next(self) -> Any:
        running, meter = self._running, self.meter
        if meter.step.since:
            meter.step.stop()
        meter.wait.start()
        try:
            running.request()
            while (task := running.read()) and task.outcome and task.outcome.exhausted:
                running.settle(task)
        finally:
            meter.wait.stop()
            meter.producer.fetch.total = meter.wait.total
        if task is None:
            return END
        batch = running.settle(task)
        meter.count_delivery(size_of(batch))
        return batch

    def in_hand(self) -> int | None:
        """Count the good batches that come next and are ready. None if there never are any."""
        return self._running.in_hand()

    def drop_the_rest(self) -> None:
        """Count the last batch, which is not to be delivered after all, and those behind it."""
        self.meter.batches -= 1
        self.meter.dropped += 1 + (self.in_hand() or 0)

    def held_back(self) -> Callable[[], list[str]]:
        return list

    def leave(self) -> None:
        self.meter.end()

    def join(self) -> None:
        pass


class _NoBatch(Exception):
    """Takes the place of a task whose error only the consumer can word."""


class Piped:
    """Reads through a pipeline, which moves and transforms each batch.

    The tasks go beside it, grouped by parcel, and are settled as their parcels are taken.
    """

    def __init__(self, running: LoaderPass, device: Any, depth: int, *, blocking: bool) -> None:
        extras = running.settings.extras
        options = Options(
            depth=depth,
            transform=extras.transform,
            keep_on_host=extras.keep_on_host,
            force_overlap=extras.force_overlap,
            restart=True,
            keeps_arrays=True,
        )
        self._running, self._feed = running, _Feed(running, is_patient=not blocking)
        self._pipeline = pipeline = Pipeline(self._feed, [device], options)
        inline = blocking and not depth
        self._batches = BatchIterator[Any](Lifetime(pipeline), [0], Cursor, inline=inline)
        self._lane = pipeline.barrier.passes[-1].lanes[0]
        self._settled, self._reads_ahead = 0, depth > 0
        self.meter = self._lane.meter

    def next(self) -> Any:
        self._request()
        try:
            batch = self._batches.cursor.next()
        except Exception as error:
            return self._settle(None, [error])
        return self._settle(batch, [])

    async def next_async(self) -> Any:
        if self._feed.has_begun:  # or the reader opens the pass, off the loop
            self._request()
        try:
            batch = await self._batches.cursor.next_async()
        except Exception as error:
            return self._settle(None, [error])
        return self._settle(batch, [])

    def in_hand(self) -> int | None:
        if not self._reads_ahead:
            return None
        count = count_good(task for group in list(self._feed.groups) for task in list(group))
        if self._running.settings.extras.transform is None:
            return count
        ready = list(self._lane.queue.ready)[:count]  # until it has run, the transform may raise
        return len(list(takewhile(lambda parcel: not parcel.late and parcel.error is None, ready)))

    def drop_the_rest(self) -> None:
        self.meter.batches -= 1
        self.meter.dropped += 1  # the pipeline counts its own

    def held_back(self) -> Callable[[], list[str]]:
        """Return what says, also after the pass, what has had to keep to its turn."""
        trusts = self._feed.trusts
        return lambda: [reason for trust in trusts if (reason := trust.explain())]

    def leave(self) -> None:
        self._batches.cursor.leave()

    def join(self) -> None:
        join(self._pipeline.clean_up_jobs())

    async def join_async(self) -> None:
        await join_async(self._pipeline.clean_up_jobs())

    def _request(self) -> None:
        self._running.request()
        self._feed.has_begun = True
        self._running.wake_reader()
        self._lane.queue.room.notify()

    def _settle(self, batch: Any, errors: list[Exception]) -> Any:
        groups = self._feed.groups
        try:
            while groups and (self._settled < self._lane.taken or batch is END):
                self._settled += 1
                for task in groups.popleft():
                    self._running.settle(task)
            if errors:
                raise errors[0]
        except BaseException as error:
            if isinstance(error.__context__, _NoBatch):
                error.__context__ = None
            raise
        finally:
            errors.clear()  # or it would make a cycle with the traceback
        return batch


class _Feed(Source):
    """A pass, as the source of the loader's own pipeline."""

    def __init__(self, running: LoaderPass, *, is_patient: bool) -> None:
        super().__init__([])
        self.is_patient = is_patient  # with persistent workers, and ends those that are stuck
        settings = running.settings
        self.running, self.restart, self.has_begun = running, AFRESH, False
        self.fresh = settings.num_workers > 0 or settings.recipe.stacks
        self.is_harmless = settings.num_workers > 0
        self.trusts: list[Trust] = []
        self.groups: deque[list[Task]] = deque()

    def reader(self, reading: Reading) -> Reader:
        self.trusts += reading.trusts
        return _FeedReader(reading, self)


class _FeedReader(Reader):
    """Takes only what the consumer's requests have drawn."""

    def __init__(self, reading: Reading, feed: _Feed) -> None:
        super().__init__(reading.owner)
        self._feed, self._running = feed, feed.running

    def open(self, value: Any) -> None:
        if not self._feed.has_begun:
            self._running.request()
            self._feed.has_begun = True

    def may_read(self) -> bool:
        return self._running.may_read()

    def read(self) -> Any:
        self._feed.groups.append(group := list[Task]())
        while (task := self._running.read()) is not None:
            group.append(task)
            if (outcome := task.outcome) is not None and not outcome.exhausted:
                if outcome.error is not None:
                    raise _NoBatch
                batch, outcome.batch = outcome.batch, None
                return batch
        return END

    def survives(self, error: Exception) -> bool | None:
        return not self._running.is_broken

    def interrupt(self, for_good: bool) -> None:
        if for_good:
            self._running.interrupt(patiently=self._feed.is_patient)
