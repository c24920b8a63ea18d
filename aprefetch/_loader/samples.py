"""Make one batch of a map-style dataset: read, seed, retry, replace bad samples, and collate."""

import contextlib
import inspect
import math
import operator
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from .._sources.reader import Interrupted
from .._sync import stopping
from .._sync.overlap import Trust
from .._torch_private.collate import stacking_with
from .._transport.collate import stack_into
from .._transport.sender import Sender
from .async_reads import AsyncReads
from .reads import CalledOff, Read, Reads, pauses
from .rngs import seed_globals
from .rows import Rows
from .settings import Recipe
from .work import Outcome, Work


class MapFetcher:
    """Makes batches in one process: in a worker, with its `sender`, or in the trainer's."""

    def __init__(self, recipe: Recipe, sender: Sender | None, trust: Trust | None = None) -> None:
        self.announce: Callable[[int], None] = lambda offset: None  # for careful work
        self.reads: Reads | None = None
        if recipe.concurrency:
            at_once = recipe.concurrency
            if recipe.reads_batches:
                at_once = math.ceil(at_once / (recipe.batch_size or 1))
            kind = AsyncReads if recipe.is_async else Reads
            self.reads = kind(recipe.dataset, at_once, recipe.retries, trust)
        self.seeds = not recipe.concurrency
        self._recipe = recipe
        self._sender = sender
        self._get_one: Callable[[Any], Any] = partial(operator.getitem, recipe.dataset)

    def plan(self, work: Work) -> list[Read] | None:
        """Return the batch's reads, if they run in the background."""
        if self.reads is None or work.careful:
            return None
        if self._recipe.reads_batches:
            return [Read(self._recipe.dataset.__getitems__, work.indices)]
        return [Read(self._get_one, index) for index in self._indices(work)]

    def start(self, reads: list[Read]) -> None:
        if self.reads is not None:
            self.reads.start([read for read in reads if not read.started])

    def finish(self, work: Work, reads: list[Read] | None) -> Outcome:
        outcome, recipe = Outcome(), self._recipe
        cpu, wall = time.thread_time(), time.perf_counter()
        rows = None
        if self._sender is not None and recipe.stacks and not recipe.reads_batches:
            rows = Rows(self._sender, work.size)
        try:
            if recipe.reads_batches:
                samples = self._read_together(work, reads, outcome)
            else:
                samples = self._read_each(work, reads, rows, outcome)
            outcome.index = None
            if work.key is not None and self.seeds:
                seed_globals(~work.key & (2**63 - 1), work.position)
            outcome.batch = self._collate(samples, rows)
        except Interrupted:
            raise
        except Exception as error:
            outcome.error = error
        outcome.cpu, outcome.wall = time.thread_time() - cpu, time.perf_counter() - wall
        try:
            return outcome
        finally:
            del outcome, reads  # or they would make a cycle with the traceback of the error

    def _indices(self, work: Work) -> Any:
        return work.indices if self._recipe.batched else [work.indices]

    def _collate(self, samples: Any, rows: Rows | None) -> Any:
        recipe, sender = self._recipe, self._sender
        argument = samples if recipe.batched else samples[0]
        if sender is None:
            return recipe.collate_fn(argument)

        def stack(tensors: Any) -> Any:
            whole = rows.stacked(tensors) if rows and rows.in_use else None
            return stack_into(sender, tensors) if whole is None else whole

        with stacking_with(stack):
            return recipe.collate_fn(argument)

    def _read_together(self, work: Work, reads: list[Read] | None, outcome: Outcome) -> Any:
        get_many, outcome.index = self._recipe.dataset.__getitems__, work.indices
        if not work.one_by_one:
            try:
                return self._read(
                    reads[0] if reads else Read(get_many, work.indices), work, 0, outcome
                )
            except (Interrupted, CalledOff):
                raise
            except Exception:
                if not self._recipe.max_bad_samples:
                    raise
        return self._read_each(work, None, None, outcome)  # to find the one at fault

    def _read_each(
        self, work: Work, reads: list[Read] | None, rows: Rows | None, outcome: Outcome
    ) -> list[Any]:
        recipe, samples = self._recipe, []
        indices, dataset = self._indices(work), recipe.dataset
        guarded = recipe.retries or recipe.max_bad_samples or recipe.concurrency
        for offset, outcome.index in enumerate(indices):
            stopping.check()
            if guarded:
                sample = self._read_or_replace(work, offset, reads and reads[offset], outcome)
            else:
                if work.key is not None and self.seeds:
                    seed_globals(work.key, work.position + offset)
                sample = dataset[outcome.index]
            if not offset and inspect.iscoroutine(sample):
                sample.close()
                raise TypeError("__getitem__ returned a coroutine; declare it with `async def`")
            samples.append(rows.place(sample, offset) if rows and rows.in_use else sample)
        return samples

    def _read_or_replace(self, work: Work, offset: int, read: Any, outcome: Outcome) -> Any:
        index, lethal = outcome.index, dict(work.lethal)
        try:
            if offset in lethal:
                raise RuntimeError(lethal[offset])
            if work.careful:
                self.announce(offset)
            return self._read_sample(index, work, offset, outcome, read)
        except (Interrupted, CalledOff):
            raise
        except Exception as error:
            if len(outcome.bad) >= self._recipe.max_bad_samples:
                raise
            indices = [*self._indices(work), *work.spares]
            others = [*range(offset + 1, work.size), *reversed(range(offset))]
            others += range(work.size, len(indices))
            for other in [n for n in others if n not in lethal][: self._recipe.max_bad_samples]:
                if work.careful:
                    self.announce(other)
                with contextlib.suppress(Exception):  # it is counted in its own place
                    sample = self._read_sample(indices[other], work, offset, Outcome())
                    outcome.bad.append((index, error))
                    return sample
            raise

    def _read_sample(
        self, index: Any, work: Work, offset: int, outcome: Outcome, read: Read | None = None
    ) -> Any:
        if not self._recipe.reads_batches:
            return self._read(read or Read(self._get_one, index), work, offset, outcome)
        (sample,) = self._read(
            Read(self._recipe.dataset.__getitems__, [index]), work, offset, outcome
        )
        return sample

    def _read(self, read: Read, work: Work, offset: int, outcome: Outcome) -> Any:
        if self.reads is None:
            self._attempt(read, work, offset)
        else:
            if not read.started:
                self.reads.start([read])
            self.reads.wait(read)
        if read.error is not None:
            errors, read.error = [read.error], None
            raise errors.pop()  # a local would make a cycle with the traceback
        if read.retried is not None:
            outcome.retried.append((read.index, read.retried))
        value, read.value = read.value, None
        return value

    def _attempt(self, read: Read, work: Work, offset: int) -> None:
        for pause in pauses(self._recipe.retries):
            if work.key is not None and self.seeds:
                seed_globals(work.key, work.position + offset)
            try:
                read.value = read.call(read.index)
            except Exception as error:
                if pause is None:
                    raise
                read.retried = repr(error)
                time.sleep(pause)
            else:
                return
