"""A loader's batches on the host, from pass to pass.

Nothing here refers to the `DataLoader` object, so dropping that ends its workers at once.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from .._observe.meter import Meter
from .._sources.source import Source
from .._sync.threads import Jobs
from .._sync.waiting import on_a_loop
from .adapter import CoreSource, Purpose
from .history import History
from .opening import Opening
from .passes import HostIterator, LoaderPass
from .pool import Pool
from .settings import Settings


class Core:
    """The history and the persistent workers. It is also the source of the loader's pipelines."""

    settings: Settings  # as they were when the user last asked for anything
    parts: list[Any]  # the samplers and the dataset, for `set_epoch`
    by_pytorch: Callable[[], Iterator[Any]] | None = None  # for a DataPipe

    def __init__(self, history: History) -> None:
        self.history = history
        self._kept: list[Pool] = []
        self._passes: WeakSet[LoaderPass] = WeakSet()

    def __iter__(self) -> HostIterator:
        return self.open(Purpose())

    def set_epoch(self, epoch: int) -> None:
        self.history.set_epoch(epoch)
        for part in self.parts:
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)

    def open(self, how: Purpose, meter: Meter | None = None) -> HostIterator:
        settings, history = self.settings, self.history
        _check(settings)
        if settings.persistent:
            self._end_passes(
                RuntimeError(
                    "a newer pass has taken over this loader's persistent workers; give each "
                    "loop its own loader"
                )
            )
        if self._kept and not _serves(self._kept[0], settings):
            self._stop_workers()
        pin = _pins(settings) and not how.to_gpu
        make_opening = partial(Opening, settings, history, self.by_pytorch, how, pin)
        running = LoaderPass(settings, history, make_opening, self._kept, pin)
        self._passes.add(running)
        iterator = HostIterator(running, meter, self)
        # PyTorch draws here. A pass that draws nothing waits for a `set_epoch` that comes late.
        if settings.seed is None and history.resume is None:
            running.open()
        return iterator

    def close(self) -> None:
        self._end_passes(None)
        self._stop_workers()

    def __aprefetch_source__(self) -> Source:
        return CoreSource(self, lambda _: self, lambda _, how: self.open(how), fresh=True)

    def _end_passes(self, why: Exception | None) -> None:
        for running in list(self._passes):
            running.close(why)
        for running in list(self._passes):
            running.wait_until_closed()

    def _stop_workers(self) -> None:
        while self._kept:
            self._kept.pop().close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or not self._kept:
            return
        if not on_a_loop():
            self._stop_workers()
            return
        with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
            Jobs().spawn("clean-up", self._kept.pop().close)


def _serves(pool: Pool, settings: Settings) -> bool:
    def essentials(each: Settings) -> tuple[Any, ...]:
        recipe = each.recipe
        return (
            each.num_workers,
            each.seed,
            recipe.concurrency,
            recipe.retries,
            recipe.max_bad_samples,
        )

    return pool.is_usable() and essentials(pool.settings) == essentials(settings)


def _check(settings: Settings) -> None:
    """Raise what PyTorch's `iter()` raises."""
    if settings.timeout and not (settings.num_workers or settings.recipe.concurrency):
        raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
    if settings.num_workers and settings.prefetch_factor <= 0:
        raise AssertionError(
            "prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter"
        )


def _pins(settings: Settings) -> bool:
    if not settings.pin_memory:
        return False
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        warnings.warn(
            "'pin_memory' argument is set as true but no accelerator is found that can use it",
            stacklevel=1,
        )
        return False
    return True
