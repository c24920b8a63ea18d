"""The makers that keep a dataset's state, and the choice of one for a dataset."""

import time
from collections.abc import MutableSequence
from contextlib import nullcontext
from typing import Any

from ..._sources.reader import Interrupted
from ..._sources.traits import has_state
from ..._sync.overlap import Trust
from ..._transport.collate import Space
from ..epochs import rngs
from ..epochs.attributes import Attributes
from ..settings import Recipe
from .async_iterables import AsyncIterableFetcher
from .iterables import IterableFetcher
from .resumable import Spacing, Stateful
from .samples import MapMaker
from .timing import Timing
from .work import Maker, Outcome, Progress, Snapshot, Start, Work


def maker_for(
    recipe: Recipe,
    space: Space | None,
    trust: Trust | None,
    at: MutableSequence[float],
    first: dict[str, int],
) -> Maker:
    """With `space` it is in a worker, and with `trust` in the trainer's process."""
    if recipe.iterable:
        return IterableMaker(recipe, space, trust, dataset_attributes(recipe, first), at)
    return (StatefulMapMaker if has_state(recipe.dataset) else MapMaker)(recipe, space, trust, at)


def dataset_attributes(recipe: Recipe, first: dict[str, int]) -> Attributes:
    holders = {"dataset": recipe.dataset} if recipe.iterable else {}
    return Attributes(holders, holders, first)


class IterableMaker(Maker):
    """Reads this process's copy of the dataset, pass after pass."""

    def __init__(
        self,
        recipe: Recipe,
        space: Space | None,
        trust: Trust | None,
        attributes: Attributes,
        vitals: MutableSequence[float],
    ) -> None:
        timing = Timing(has_threads=trust is not None or recipe.is_async)
        seeded = rngs.save() if trust is None else None
        self._arguments = recipe, space, attributes, timing, seeded, vitals
        self._trust = trust
        self._fetcher: IterableFetcher | None = None
        self._failure: Exception | None = None  # of opening, which the first batch reports
        self._is_open = self._is_interrupted = False
        self.reads_ahead = recipe.is_async

    def make(self, order: Any) -> Outcome:
        if self._is_interrupted:
            raise Interrupted
        if isinstance(order, Start):
            return self._open(order)
        if self._fetcher is not None and self._is_open:
            return self._fetcher.fetch()
        failure, self._failure = self._failure, None
        return Outcome(error=failure, exhausted=failure is None)

    def progress_now(self) -> Progress | None:
        return self._fetcher.progress_now() if self._fetcher and self._is_open else None

    def interrupt(self) -> None:
        self._is_interrupted = True
        if (fetcher := self._fetcher) is not None:
            fetcher.interrupt()

    def close(self) -> None:
        fetcher, self._fetcher, self._failure, self._is_open = self._fetcher, None, None, False
        if fetcher is not None:
            fetcher.close()

    def _open(self, start: Start) -> Outcome:
        last = self._fetcher.progress() if self._fetcher else None
        self.close()
        time.sleep(start.pause)
        try:
            if self.reads_ahead:
                self._fetcher = AsyncIterableFetcher(self._trust, *self._arguments)
            else:
                self._fetcher = IterableFetcher(*self._arguments)
            self._fetcher.begin(start, last)
            self._is_open = True
        except Interrupted:
            raise
        except Exception as error:
            if self._trust is not None:  # with no workers, PyTorch's `iter()` raises it
                raise
            self._failure = error
        return Outcome(error=self._failure)


class StatefulMapMaker(MapMaker):
    """Makes the batches of a map-style dataset that has `state_dict`."""

    def __init__(self, recipe: Recipe, *arguments: Any) -> None:
        super().__init__(recipe, *arguments)
        self._stateful, self._spacing = Stateful(recipe.dataset), Spacing()
        self._at_first = None if self._is_local else rngs.save()
        self._on_demand = self._is_making = False

    def prepare(self, order: Any) -> None:
        if isinstance(order, Work):
            super().prepare(order)

    def make(self, order: Any) -> Outcome:
        if isinstance(order, Start):
            return self._open(order)
        self._is_making = True
        self._timing.begin()
        made = [self._make_in_turn(order)]
        self._is_making = False
        if not self._on_demand and (own := self._spacing.save(self._stateful)) is not None:
            now = rngs.save()
            used = rngs.changed(self._at_first, now) if self._at_first and order.key is None else ()
            made[0].progress = Progress(state=Snapshot(own=own, rngs={k: now[k] for k in used}))
            self._timing.lap("snapshots")
        made[0].costs = self._timing.end(order.size)
        return made.pop()

    def progress_now(self) -> Progress | None:
        own = self._stateful.save() if self._on_demand and not self._is_making else None
        return None if own is None else Progress(state=Snapshot(own=own))

    def _open(self, start: Start) -> Outcome:
        self._on_demand = start.on_demand and not self.reads_ahead
        progress = start.progress or Progress()
        try:
            if progress.state is not None:
                self._stateful.load(progress.state.own)
                rngs.load(rngs.GLOBALS, progress.state.rngs or {})
        except Exception as error:
            if self._is_local:
                raise
            return Outcome(error=error)
        with rngs.globals_restored() if self._is_local else nullcontext():
            for work in progress.works:
                super().make(work)
        return Outcome()
