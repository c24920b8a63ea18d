"""Make the batches of one copy of an iterable dataset, from its start or from where it was."""

import contextlib
import copy
import inspect
import pickle
import time
from collections import deque
from typing import Any

from ..._frameworks.huggingface import forget_loaded_state
from ..._sources.reader import END, Interrupted
from ..._sync import stopping
from ..._sync.overlap import Trust
from ..._transport.collate import Space, collate_into
from ..settings import Recipe
from .async_reads import AsyncReads
from .reads import Read, Reads
from .work import NEXT, Maker, Outcome, Progress

_AHEAD = 2  # batches that an async dataset is read ahead by


def has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class IterableFetcher:
    """One iteration of the dataset."""

    reads: Reads | None = None

    def __init__(
        self, recipe: Recipe, space: Space | None, start: Progress, trust: Trust | None
    ) -> None:
        self._trust = trust
        self._recipe, self._space = recipe, space
        self._size = (recipe.batch_size or 1) if recipe.batched else 1
        self._batches, self._ended = start.batches, start.ended
        self._state = start.state
        self._to_replay = 0 if start.state or start.ended else start.batches
        self._may_be_spent = bool(start.state) and not start.batches  # it is the last epoch's
        self._is_loaded = False
        self._iterator: Any = None
        if not start.ended:
            self._open()

    def fetch(self) -> Outcome:
        while self._to_replay:
            self._to_replay, self._batches = self._to_replay - 1, self._batches - 1
            self._fetch()
        return self._fetch()

    def close(self) -> None:
        self._iterator = None

    def _fetch(self) -> Outcome:
        outcome, recipe = Outcome(), self._recipe
        cpu, wall = time.thread_time(), time.perf_counter()
        try:
            samples = [] if self._ended else self._take()
            self._ended = len(samples) < self._size
            if not samples or (self._ended and recipe.drop_last):
                outcome.exhausted = True
            else:
                outcome.batch = self._collate(samples if recipe.batched else samples[0])
        except Interrupted:
            raise
        except Exception as error:
            outcome.error = error
        self._batches += not outcome.exhausted
        outcome.progress = Progress(self._batches, self._state, self._ended)
        outcome.cpu, outcome.wall = time.thread_time() - cpu, time.perf_counter() - wall
        try:
            return outcome
        finally:
            del outcome  # or it would make a cycle with the traceback of its error

    def _collate(self, samples: Any) -> Any:
        if self._space is None:
            return self._recipe.collate_fn(samples)
        return collate_into(self._space, self._recipe.collate_fn, samples)

    def _open(self) -> None:
        self._begin(iter)

    def _begin(self, iterate: Any) -> None:
        dataset, state = self._recipe.dataset, copy.deepcopy(self._state or {})
        if "dataset" in state:
            dataset.load_state_dict(state["dataset"])
            self._is_loaded = True
        self._iterator = iterate(dataset)
        if "iterator" in state:
            self._iterator.load_state_dict(state["iterator"])
        holders = {"dataset": dataset, "iterator": self._iterator}
        if self._iterator is dataset:
            del holders["iterator"]
        self._holders = {name: holder for name, holder in holders.items() if has_state(holder)}

    def _take(self) -> list[Any]:
        samples: list[Any] = []
        while len(samples) < self._size and (sample := next(self._iterator, END)) is not END:
            samples.append(sample)
            stopping.check()
        if self._must_reopen(samples, iter):
            return self._take()
        self._state = self._save()
        return samples

    def _must_reopen(self, samples: list[Any], iterate: Any) -> bool:
        if self._is_loaded:
            self._is_loaded = False
            forget_loaded_state(self._recipe.dataset)
        is_spent, self._may_be_spent = self._may_be_spent and not samples, False
        if is_spent:
            self._state = None
            self._begin(iterate)
        return is_spent

    def _save(self) -> Any:
        """A dataset that cannot give its state is replayed, with a warning, if it is resumed."""
        if self._holders:
            with contextlib.suppress(Exception):
                return pickle.loads(
                    pickle.dumps({k: v.state_dict() for k, v in self._holders.items()})
                )
        return None


class AsyncIterableFetcher(IterableFetcher):
    """One iteration of a dataset with `__aiter__`, in one task on a private loop."""

    def close(self) -> None:
        if self.reads is not None:
            self.reads.close()

    def _open(self) -> None:
        self.reads = AsyncReads(
            self._recipe.dataset, 1, 0, self._trust, at_exit=self._close_iterator
        )
        self._ran_out = False
        self._asked: deque[Read] = deque()
        self._ask_ahead()

    def _ask_ahead(self) -> None:
        while self.reads and self.reads.may_run_ahead() and len(self._asked) < _AHEAD:
            self._ask()

    def _ask(self) -> None:
        assert self.reads is not None
        self._asked.append(read := Read(self._take_async, None))
        self.reads.start([read])

    def _start_first(self) -> None:
        if self.reads is not None and not self._asked[0].started:
            self.reads.start([self._asked[0]])

    def _take(self) -> list[Any]:
        assert self.reads is not None
        if not self._asked:
            self._asked.append(Read(self._take_async, None))
        with self.reads.consumer_waiting():
            self.reads.complete([self._asked[0]], self._start_first, 0)
        read = self._asked.popleft()
        self._ask_ahead()
        if read.error is not None:
            self._ended = self._iterator is None or self.reads.is_broken
            errors, read.error = [read.error], None
            raise errors.pop()  # a local would make a cycle with the traceback
        samples, self._state = read.value
        return list(samples)

    async def _take_async(self, _: None) -> tuple[list[Any], Any]:
        if self._iterator is None:
            self._begin(aiter)
        samples: list[Any] = []
        while not self._ran_out and len(samples) < self._size:
            if (sample := await anext(self._iterator, END)) is END:
                self._ran_out = True
            else:
                samples.append(sample)
        if self._must_reopen(samples, aiter):
            self._ran_out = False
            return await self._take_async(None)
        return samples, self._save()

    async def _close_iterator(self) -> None:
        if inspect.isasyncgen(self._iterator):
            await self._iterator.aclose()


class IterableMaker(Maker):
    """Reads this process's copy of the dataset, pass after pass."""

    def __init__(self, recipe: Recipe, space: Space | None, trust: Trust | None) -> None:
        self._recipe, self._space, self._trust = recipe, space, trust
        self._fetcher: IterableFetcher | None = None
        self._failure: Exception | None = None  # of opening, which the first batch reports
        self._is_interrupted = False
        self.reads_ahead = recipe.is_async

    def make(self, order: Any) -> Outcome:
        if self._is_interrupted:
            raise Interrupted
        if order != NEXT:
            return self._open(order)
        if self._fetcher is not None:
            return self._fetcher.fetch()
        failure, self._failure = self._failure, None
        return Outcome(error=failure, exhausted=failure is None)

    def interrupt(self) -> None:
        self._is_interrupted = True
        if (fetcher := self._fetcher) is not None and fetcher.reads is not None:
            fetcher.reads.stop()

    def close(self) -> None:
        fetcher, self._fetcher, self._failure = self._fetcher, None, None
        if fetcher is not None:
            fetcher.close()

    def _open(self, start: Progress) -> Outcome:
        self.close()
        kind = AsyncIterableFetcher if self._recipe.is_async else IterableFetcher
        try:
            self._fetcher = kind(self._recipe, self._space, start, self._trust)
        except Exception as error:
            if self._trust is not None:  # with no workers, PyTorch's `iter()` raises it
                raise
            self._failure = error
        return Outcome()
