"""The adapter through which a pipeline reads our loader."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from .._observe.machine import usable_cores
from .._pipeline.nested import StreamReader
from .._sources.reader import Reader
from .._sources.restart import AFRESH, UNKNOWN
from .._sources.source import Reading, Source
from .._sources.traits import has_stock_order
from .._sync.threads import OurThread


class Purpose(NamedTuple):
    """Who reads a pass."""

    threaded: bool = False  # not the trainer's thread
    to_gpu: bool = False  # only CUDA movers get the batches
    # Gives how many batches and errors the consumer has had, and whether it has seen the end.
    delivery: Callable[[], tuple[int, bool]] | None = None


class CoreSource(Source):
    """Our loader knows by itself what follows the state of a finished epoch."""

    starts_next_epoch = keeps_loaded_state = packs = True

    def __init__(self, value: Any, core_of: Any, opener: Any, *, fresh: bool) -> None:
        super().__init__(value)
        self._core_of, self._opener = core_of, opener
        settings = core_of(value).settings
        recipe, has_workers = settings.recipe, settings.num_workers > 0
        self.fresh = fresh and (has_workers or recipe.stacks)
        self.restart = UNKNOWN if recipe.iterable and not has_workers else AFRESH
        is_stock = recipe.iterable or has_stock_order(settings.index_sampler)
        self.is_harmless = fresh and has_workers and is_stock

    def reader(self, reading: Reading) -> Reader:
        return _CoreReader(reading, self._opener)

    def may_own_workers(self) -> bool:
        return True

    def parts(self) -> list[Any]:
        return [self.value]

    def finish_epoch(self) -> bool:
        self._core_of(self.value).history.finish_epoch()
        return True

    def has_moved_on(self) -> bool:
        core = self._core_of(self.value)
        resume = core.history.resume
        return resume is not None and core.settings.sampler_epoch() != resume.sampler_epoch

    def advice(self) -> str | None:
        core = self._core_of(self.value)
        history, settings = core.history, core.settings
        idle = 1 - history.cpu / history.wall if history.wall else 0.0
        if idle <= 0.5 or settings.num_workers > usable_cores() or settings.recipe.iterable:
            return None
        concurrency = settings.recipe.concurrency
        return f"Reading a sample is {idle:.0%} waiting: " + (
            f"raise concurrency from {concurrency}." if concurrency else "set concurrency=64."
        )


class _CoreReader(StreamReader):
    """Tells the loader who reads it, and stops only when it cannot go on."""

    def __init__(self, reading: Reading, opener: Any) -> None:
        super().__init__(reading.owner)
        self._to_gpu, self._opener = reading.to_gpu, opener

    def open(self, value: Any) -> None:
        threaded = isinstance(threading.current_thread(), OurThread)
        self.iterator = self._opener(value, Purpose(threaded, self._to_gpu, self._owner.delivery()))

    def survives(self, error: Exception) -> bool | None:
        goes_on = getattr(self.iterator, "goes_on", None)
        return super().survives(error) if goes_on is None else None if goes_on() else False

    def _cut_short(self, iterator: Any) -> None:
        iterator.cursor.leave() if hasattr(iterator, "cursor") else iterator.interrupt()
