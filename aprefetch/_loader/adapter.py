"""The adapter through which a stream reads our loader."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._frameworks import lightning
from .._observe.machine import free_memory, usable_cores
from .._pipeline.nested import StreamReader
from .._sources.loader import judge_loader
from .._sources.reader import Reader
from .._sources.source import Reading, Source
from .._sources.traits import has_state
from .advice import SampleTime, Setup, best_change
from .core import Core, Reception
from .epochs.position import Position
from .epochs.state import encode
from .iterator import LoaderIterator
from .settings import length_of

Begin = Callable[[Any, Reception], LoaderIterator]


class OurSource(Source):
    """Our loader knows by itself what follows the state of a finished epoch."""

    starts_next_epoch = keeps_loaded_state = packs = True

    def __init__(self, loader: Any, core: Core, begin: Begin | None) -> None:
        """`begin` is None for a subclass that has its own way to iterate."""
        super().__init__(loader)
        self._core, self._begin = core, begin
        if begin is not None:
            settings, is_plain = core.settings(loader), core.extras.transform is None
            self.fresh = is_plain and (settings.num_workers > 0 or settings.recipe.stacks)
            self.restart, is_harmless = judge_loader(loader)
            self.is_harmless = is_harmless and is_plain

    def before_pass(self) -> None:
        if lightning.is_calling():
            self._core.note_epochs(self.value)
            self._core.history.expect_epochs()

    def reader(self, reading: Reading) -> Reader:
        return super().reader(reading) if self._begin is None else _OurReader(reading, self._begin)

    def may_own_workers(self) -> bool:
        return True

    def parts(self) -> list[Any]:
        return [self.value]

    def save(self) -> Any:
        """Return the position after the last batch read, whoever has received it."""
        if type(self.value).state_dict.__module__ != f"{__package__}.loader":
            return super().save()
        return _Unencoded(self._core.history.position(self._core.settings(self.value), 0))

    def finish_epoch(self) -> bool:
        self._core.history.finish_epoch()
        return True

    def has_moved_on(self) -> bool:
        resume, now = self._core.history.resume, self._core.settings(self.value).sampler_epoch()
        return resume is not None and now not in (None, resume.sampler_epoch or 0)

    def findings(self) -> dict[str, Any]:
        sample = SampleTime.of(self._core.costs())
        waits = {"store_wait": sample.store_wait, "core_wait": sample.core_wait}
        memory = tuple(gauge.now() for gauge in self._core.memory.gauges)
        workers = {"worker_memory": memory, "scaling": tuple(self._core.scaler.record)}
        return {"sample": sample.parts, **waits, **workers}

    def caution(self) -> str | None:
        return self._core.memory.advice(self.value.dataset)

    def advice(self) -> str | None:
        core, settings = self._core, self._core.settings(self.value)
        recipe = settings.recipe
        setup = Setup(
            workers=self.value.num_workers,
            cores=usable_cores(),
            concurrency=recipe.concurrency,
            torch_threads=torch.get_num_threads(),
            is_map=not recipe.iterable,
            is_auto=settings.is_auto,
            may_be_auto=not (recipe.iterable or has_state(recipe.dataset)),
            to_gpu=core.report.to_gpu,
            is_read_again=core.history.has_run(),
            sample_bytes=core.meter.bytes / max(core.meter.batches, 1) / (recipe.batch_size or 1),
            room=free_memory() / (length_of(recipe.dataset) or math.inf),
        )
        return best_change(SampleTime.of(core.costs()), setup)


class _Unencoded:
    """A stream keeps one state for each batch, and deep-copies the few that are asked for."""

    def __init__(self, position: Position) -> None:
        self._position = position

    def __deepcopy__(self, memo: Any) -> dict[str, Any]:
        return encode(self._position)


class _OurReader(StreamReader):
    """Tells the loader who reads it, and stops only when it cannot go on."""

    def __init__(self, reading: Reading, begin: Begin) -> None:
        super().__init__(reading.owner)
        self._to_gpu, self._begin = reading.to_gpu, begin

    def open(self, value: Any) -> None:
        reception = Reception(False, self._to_gpu, self._owner.delivery(), reads_ahead=True)
        self.iterator = self._begin(value, reception)

    def survives(self, error: Exception) -> bool | None:
        return None if self.iterator.goes_on() else False

    def _cut_short(self, iterator: Any) -> None:
        iterator.interrupt()
