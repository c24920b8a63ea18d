"""A pass's supply of batches, and the kinds that need no workers of ours."""

from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from .._sources.reader import END
from .._sync.overlap import Trust, announce
from .iterables import open_iterable
from .order import Order
from .reads import Read
from .rngs import globals_restored
from .samples import MapFetcher
from .settings import Settings
from .work import Outcome, Progress, Work

SEEDS = "seeds the global generators for each sample"
Made = tuple[Outcome, Work | int]  # with its work, or the number of its iterable's worker


class TimedOut(RuntimeError):
    """Nothing came within the loader's `timeout`. The batch is still to come."""

    def __init__(self, timeout: float) -> None:
        super().__init__(f"DataLoader timed out after {timeout} seconds")


class WorkersFailed(RuntimeError):
    """The pass cannot go on."""


class Schedule:
    """One pass's supply of batches."""

    pins = False  # it has done for its batches what `pin_memory` asks

    def take(self) -> Made | None:
        """Return the next outcome, or None at the end."""
        return None

    def interrupt(self) -> None:
        """Make `take` raise `Interrupted`, where it can. Any thread may call this."""

    def close(self) -> None:
        """Stop whatever works for this pass alone."""


class LocalMap(Schedule):
    """Reads in this process. With `concurrency`, the reads of the next batches are under way."""

    def __init__(self, settings: Settings, order: Order, trust: Trust) -> None:
        self._settings, self._order = settings, order
        self._fetcher = MapFetcher(settings.recipe, None, trust)
        self._window: deque[tuple[Work, list[Read] | None]] = deque()

    def take(self) -> Made | None:
        fetcher, settings, window = self._fetcher, self._settings, self._window
        if fetcher.reads is None:
            if (work := self._order.take()) is None:
                return None
            fetcher.seeds = work.key is not None and announce(SEEDS)
            if not fetcher.seeds:
                return fetcher.finish(work, None), work
            with globals_restored():
                return fetcher.finish(work, None), work
        while (not window or len(window) <= settings.depth(window[-1][0].size)) and (
            work := self._order.take()
        ):
            window.append((work, fetcher.plan(work)))
        if not window:
            return None
        since, (work, reads) = perf_counter(), window[0]
        with fetcher.reads.consumer_waiting(settings.timeout):
            if not fetcher.reads.complete(reads or [], self._start_reads, settings.timeout):
                raise TimedOut(settings.timeout)
            waited = perf_counter() - since
            del reads  # which would make a cycle with the traceback of an error
            made = [fetcher.finish(*window.popleft())]
        made[0].wall += waited
        if fetcher.reads.may_run_ahead():
            self._start_reads()  # only now, or they would take the GIL from the collate function
        return made.pop(), work

    def _start_reads(self) -> None:
        for _, reads in self._window:
            if reads and not reads[-1].started:
                self._fetcher.start(reads)

    def interrupt(self) -> None:
        if self._fetcher.reads is not None:
            self._fetcher.reads.stop()

    def close(self) -> None:
        self._window.clear()
        if self._fetcher.reads is not None:
            self._fetcher.reads.close()


class LocalIterable(Schedule):
    """Reads an iterable dataset in this process."""

    def __init__(self, settings: Settings, start: Progress, trust: Trust) -> None:
        self._fetcher = open_iterable(settings.recipe, None, start, trust)
        self._ended = False

    def take(self) -> Made | None:
        if self._ended:
            return None
        made = [self._fetcher.fetch()]  # a local would make a cycle with its error's traceback
        self._ended = made[0].exhausted
        return made.pop(), 0

    def interrupt(self) -> None:
        if self._fetcher.reads is not None:
            self._fetcher.reads.stop()

    def close(self) -> None:
        self._fetcher.close()


class Delegated(Schedule):
    """Leaves the pass to PyTorch, which has its own ways to seed and shard a DataPipe."""

    pins = True

    def __init__(self, batches: Iterator[Any], skip: int) -> None:
        self._batches, self._count = batches, 0
        while self._count < skip and self.take():
            pass

    def take(self) -> Made | None:
        self._count += 1
        try:
            batch = next(self._batches, END)
        except Exception as error:
            return Outcome(error=error, progress=Progress(self._count)), 0
        return None if batch is END else (Outcome(batch, progress=Progress(self._count)), 0)

    def close(self) -> None:
        self._batches = iter(())
