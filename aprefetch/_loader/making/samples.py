"""Make one batch of a map-style dataset: read, replace bad samples, and collate."""

import contextlib
import math
import operator
from collections.abc import Callable, MutableSequence
from functools import partial
from types import CoroutineType
from typing import Any

from ..._sources.reader import Interrupted
from ..._sync import stopping
from ..._sync.overlap import Trust, announce
from ..epochs.rngs import SEEDS, globals_restored, seed_globals
from ..settings import Recipe
from .async_reads import AsyncReads
from .reads import CalledOff, Read, Reads
from .retries import Retries
from .rows import Rows, Space
from .timing import Timing
from .work import Maker, Outcome, Work

_NOT_THE_SAMPLES = (Interrupted, CalledOff, stopping.Stopped)
_BAD = object()


class MapMaker(Maker):
    """With `space` it is in a worker, and with `trust` in the trainer's process."""

    def __init__(
        self, recipe: Recipe, space: Space | None, trust: Trust | None, at: MutableSequence[float]
    ) -> None:
        """`at[0]` is kept at the offset of the sample that is being read."""
        self._recipe, self._space, self._at = recipe, space, at
        self._is_local = trust is not None
        self._retries = Retries(recipe.retries, awaits=recipe.is_async)
        self._reads: Reads | None = None
        self._planned: dict[int, tuple[Work, list[Read]]] = {}  # by the work's id, oldest first
        self._key: int | None = None  # of the batch being made, if its samples are seeded
        if at_once := recipe.concurrency:
            if recipe.reads_batches:
                at_once = math.ceil(at_once / (recipe.batch_size or 1))
            kind = AsyncReads if recipe.is_async else Reads
            self._reads = kind(recipe.dataset, at_once, recipe.retries, trust)
            self._retries.sleep, self.reads_ahead = self._reads.pause, True
        dataset = recipe.dataset
        get = dataset.__getitems__ if recipe.reads_batches else partial(operator.getitem, dataset)
        self._timing = Timing(has_threads=self._is_local or self.reads_ahead)
        get = get if recipe.is_async else self._timing.around(get)
        self._get: Callable[..., Any] = self._retries.around(
            get if self.reads_ahead else partial(self._seeded, get)
        )

    def prepare(self, order: Work) -> None:
        if self._reads is not None and not order.careful and id(order) not in self._planned:
            indices = [order.indices] if self._recipe.reads_batches else self._indices(order)
            self._planned[id(order)] = order, [Read(self._get, index) for index in indices]
            if not self._is_local:
                self._reads.start(self._planned[id(order)][1])

    def make(self, order: Work) -> Outcome:
        self._timing.begin()
        made = [self._make_in_turn(order)]
        made[0].costs = self._timing.end(order.size)
        return made.pop()

    def _make_in_turn(self, order: Work) -> Outcome:
        if self._reads is None:
            self._key = order.key
            if order.key is None or not self._is_local:
                return self._make(order, [])
            self._key = order.key if announce(SEEDS) else None
            with contextlib.nullcontext() if self._key is None else globals_restored():
                return self._make(order, [])
        _, reads = self._planned.get(id(order), (order, []))
        with self._reads.consumer_waiting(self.timeout):
            if not self._reads.complete(reads, self._start_reads, self.timeout):
                raise TimeoutError
            self._planned.pop(id(order), None)
            made = [self._make(order, reads)]
            del reads, _  # which would make a cycle with the traceback of an error
        if self._reads.may_run_ahead():
            self._start_reads()  # only now, or they would take the GIL from the collate function
        return made.pop()

    def call_off(self) -> None:
        if self._reads is not None:
            self._reads.call_off()

    def interrupt(self) -> None:
        if self._reads is not None:
            self._reads.stop()

    def close(self) -> None:
        self._planned.clear()
        self._get = operator.getitem  # the wrappers make a cycle with this object
        if self._reads is not None:
            self._reads.close()

    def _start_reads(self) -> None:
        for _, reads in self._planned.values() if self._is_local else ():
            if self._reads is not None and reads and not reads[-1].started:
                self._reads.start([read for read in reads if not read.started])

    def _indices(self, work: Work) -> Any:
        return work.indices if self._recipe.batched else [work.indices]

    def _make(self, work: Work, reads: list[Read]) -> Outcome:
        outcome, recipe = Outcome(), self._recipe
        rows = Rows(self._space, work.size if recipe.stacks and not recipe.reads_batches else 0)
        try:
            samples = self._read_all(work, reads, rows, outcome)
            outcome.index, self._at[0] = None, -1
            self._timing.lap("reading")
            if self._key is not None:
                seed_globals(~self._key & (2**63 - 1), work.position)
            if not outcome.is_hollow:
                outcome.batch = rows.collate(
                    recipe.collate_fn, samples if recipe.batched else samples[0]
                )
        except Interrupted:
            raise
        except Exception as error:
            outcome.error = error
        while self._retries.notes:
            outcome.retried.append(self._retries.notes.pop(0))
        self._timing.lap("collating")
        try:
            return outcome
        finally:
            del outcome, reads  # or they would make a cycle with the traceback of the error

    def _read_all(self, work: Work, reads: list[Read], rows: Rows, outcome: Outcome) -> Any:
        recipe, samples = self._recipe, []
        if recipe.reads_batches and not work.one_by_one:
            try:
                outcome.index = work.indices
                return self._read(work.indices, work.position, *reads)
            except Exception as error:
                if isinstance(error, _NOT_THE_SAMPLES) or not recipe.max_bad_samples:
                    raise
            reads = []  # read them one by one, to find those at fault
        lethal, at, first = dict(work.lethal), self._at, work.position
        get = self._sample if self._reads or recipe.reads_batches else self._get
        for offset, outcome.index in enumerate(self._indices(work)):
            at[0] = offset
            try:
                if offset in lethal:
                    raise RuntimeError(lethal[offset])
                stopping.check()
                if offset < len(reads):
                    sample = self._sample(outcome.index, first + offset, reads[offset])
                else:
                    sample = get(outcome.index, first + offset)
            except Exception as error:
                if (
                    isinstance(error, _NOT_THE_SAMPLES)
                    or len(outcome.bad) >= recipe.max_bad_samples
                ):
                    raise
                outcome.bad.append((outcome.index, error))
                samples.append(_BAD)
            else:
                samples.append(rows.place(sample, offset) if rows.in_use else sample)
        outcome.is_hollow = bool(samples) and len(outcome.bad) == len(samples)
        if outcome.bad and not outcome.is_hollow:
            self._replace_bad(work, samples)
        return samples

    def _replace_bad(self, work: Work, samples: list[Any]) -> None:
        """Read a good neighbour again for each, so that it gets augmentation of its own."""
        indices = list(self._indices(work))
        good = [offset for offset, sample in enumerate(samples) if sample is not _BAD]
        for offset in [n for n, sample in enumerate(samples) if sample is _BAD]:
            self._at[0] = other = next((n for n in good if n > offset), good[-1])
            try:
                samples[offset] = self._sample(indices[other], work.position + offset)
            except _NOT_THE_SAMPLES:
                raise
            except Exception:
                samples[offset] = samples[other]

    def _sample(self, index: Any, position: int, read: Read | None = None) -> Any:
        if self._recipe.reads_batches:
            (sample,) = self._read([index], position)
            return sample
        return self._read(index, position, read)

    def _read(self, index: Any, position: int, read: Read | None = None) -> Any:
        stopping.check()
        if self._reads is None:
            return self._get(index, position)
        if read is None:
            self._reads.start([read := Read(self._get, index)])
        self._reads.wait(read)
        errors, value, read.error, read.value = [read.error], read.value, None, None
        if errors[0] is not None:
            raise errors.pop()  # type: ignore[misc]  # a local would make a cycle with the traceback
        return value

    def _seeded(self, get: Callable[[Any], Any], index: Any, position: int) -> Any:
        if self._key is not None:
            seed_globals(self._key, position)
        if type(sample := get(index)) is CoroutineType:
            sample.close()
            raise TypeError("__getitem__ returned a coroutine; declare it with `async def`")
        return sample
