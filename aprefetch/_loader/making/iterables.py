"""Make the batches of one copy of an iterable dataset, from its start or from where it was."""

import contextlib
import time
from collections.abc import MutableSequence
from functools import partial
from typing import Any

from ..._batch.digest import digest_of
from ..._data.seat import skip_listeners
from ..._frameworks import huggingface
from ..._sources.reader import END, Interrupted
from ..._sync import stopping
from ..._sync.rngs import mark
from ..._torch_private import loaders
from ..._transport.collate import Space, collate_into
from ..epochs import rngs
from ..epochs.attributes import Attributes
from ..settings import Recipe
from .resumable import Resumable, Spacing, Stateful
from .retries import pauses
from .timing import Timing
from .work import SINCE, Outcome, Progress, Snapshot, Start


class NotRepeated(RuntimeError):
    """A replay gave other batches."""

    @classmethod
    def after(cls, progress: Progress) -> "NotRepeated":
        return cls(
            f"the dataset's first {progress.batches} batches are not those that it gave before, so "
            "it cannot go on from there; make its samples depend only on the epoch (give any "
            "shuffle of its own a seed), pass seed= if it draws from the global generators, or "
            "give it state_dict and load_state_dict"
        )


def _note_life(vitals: MutableSequence[float]) -> None:
    vitals[SINCE] = time.monotonic()  # a replay is no hang


class IterableFetcher(Resumable[Outcome]):
    """One pass over the dataset.

    In a worker, or with `seed`, the global generators are the dataset's, and part of a snapshot.
    Otherwise it shares them with the step, and only their states at the start are of any use.
    """

    def __init__(
        self,
        recipe: Recipe,
        space: Space | None,
        attributes: Attributes,
        timing: Timing,
        seeded: Any,
        vitals: MutableSequence[float],
    ) -> None:
        """`seeded` has the states that a new worker's generators have, or is None elsewhere."""
        super().__init__(Stateful(recipe.dataset))
        self._recipe, self._space, self._attributes = recipe, space, attributes
        self._size = (recipe.batch_size or 1) if recipe.batched else 1
        self._seeded, self._is_worker = seeded, seeded is not None
        self._vitals, self._is_exact = vitals, self.stateful.is_exact()
        if self._is_worker:
            skip_listeners[:] = [partial(_note_life, vitals)]
        self._samples: list[Any] = []  # of the batch being read
        self._read_draws = False
        self._before_failure: bytes | None = None  # the state before the batch being read
        self._replay_error: Exception | None = None
        self._unused: object = None  # the generators' mark, if they are as they were seeded
        self._expected = (0, 0)  # see `Start.taken`
        self._timing, self._next = timing, timing.around(next)
        self._apart: Any = contextlib.nullcontext()
        self._iterator: Any = None
        self._spacing = Spacing()
        self._ended = self._is_reading = self._is_replaying = self._on_demand = False
        self._state: Snapshot | None = None
        self._start = Progress(is_past=True)
        self._unproved: Snapshot | None = None
        self._held: list[Outcome] = []
        self._sent: tuple[Any, Any] = (None, None)
        self._watched: dict[str, Any] | None = None  # the shared generators, at the start

    def begin(self, start: Start, last: Progress | None) -> None:
        """`last` is where this copy's previous pass left it."""
        progress = start.progress
        self._on_demand = start.on_demand and not self._recipe.is_async
        self._expected = start.taken
        if start.seed is not None and not self._is_worker:
            self._apart = rngs.Apart()
        elif start.seed is not None:
            loaders.reseed_worker_info(start.seed)
        if progress is not None and not progress.is_past:
            return self._resume(start, progress)
        if progress is not None:
            with self._replaying(), self._apart_from_the_step():
                self.follow(progress)
            self._attributes.restore(start.told or {})
        before = (progress or last or Progress())._replace(start=None, is_past=True)
        with self._apart:
            self._seed(start.seed)
            saved = before.state or Snapshot()
            saved = saved._replace(rngs=self._used_rngs(), attributes=self._attributes.save())
            self._start = before._replace(state=saved)
            self._watched = rngs.save() if self._seeded is None else None
            self.open()
            if self._recipe.retries and not (self._is_worker or self._is_exact):
                self._unproved = Snapshot(own=self.stateful.save())  # there is no fresh copy
            return None

    def fetch(self) -> Outcome:
        made = self._held
        if not made:
            if self.batches == 1 and self._seeded is None and self.stateful.has_state():
                self._watched = rngs.save()
            with self._apart:
                made.append(self._make())
        if self._watched is not None:
            self._note_shared_draws(self._watched)
        progress = self.progress()
        if self._is_worker:
            sent, self._sent = self._sent, (progress.state, progress.start)
            progress = progress._replace(
                state=None if progress.state is sent[0] else progress.state,
                start=None if progress.start is sent[1] else progress.start,
            )
        made[0].progress = progress
        return made.pop(0)

    def progress(self) -> Progress:
        return Progress(self.batches, self._state, self._ended, self.digest, self._start)

    def progress_now(self) -> Progress | None:
        if self._is_reading or self._held or not self._on_demand:
            return None
        if (own := None if self._read_draws else self.stateful.save()) is not None or self._ended:
            with self._apart:
                used = self._used_rngs()
            self._state = Snapshot(self.batches, self.digest, 0, own, used, self._attributes.save())
        return self.progress()

    def follow(self, past: Progress) -> None:
        if not huggingface.is_stream(self._recipe.dataset):  # each pass over which starts afresh
            super().follow(past)
        if self._is_exact:
            return
        # With no `start`, the attributes were saved after the pass, and have counted it already.
        if past.start and not (past.state and past.state.own) and past.batches and not past.ended:
            self._rewind(past.start)  # it has counted the pass, if it counts them as they begin
            self.open()
            self._read()
        self.close_iterator()

    def open(self, saved: Snapshot | None = None) -> None:
        super().open(saved)
        self.close_iterator()
        self._ended = False
        if saved is not None and saved.rngs:
            rngs.load(rngs.GLOBALS, saved.rngs)
        self._iterate(saved and saved.own)

    def close_iterator(self) -> None:
        self._iterator = None

    def close(self) -> None:
        self._iterator = None

    def interrupt(self) -> None:
        pass

    def _resume(self, start: Start, progress: Progress) -> None:
        self._state, self._start = progress.state, progress.start or self._start
        saved = self._start.state
        is_drawn_again = saved is not None and saved.rngs and start.seed is None
        with self._replaying(), self._apart_from_the_step() if is_drawn_again else self._apart:
            self._seed(start.seed)
            if progress.ended:
                self._rewind(self._start)
                self.follow(progress)
                self.batches, self.digest = progress.batches, progress.digest or 0
                self._ended = True
            else:
                is_retry = start.pause > 0  # whose failure the supply counts
                self._find(progress, 0 if is_retry else self._recipe.retries)
                if is_drawn_again and self._state and self._state.batches == self.batches:
                    self._held.append(self._make())  # a generator shuffles only as it is first read
        if progress.state and progress.state.own and huggingface.is_stream(self._recipe.dataset):
            if not (self._ended or self._held):  # it takes up a loaded state only as it is read
                self._held.append(self._make())
            huggingface.forget_loaded_state(self._recipe.dataset)

    def _find(self, progress: Progress, retries: int) -> None:
        """A replay that meets an error has not shown that the dataset gives other samples."""
        for pause in pauses(retries):
            if self.go_to(progress):
                return
            if self._replay_error is None:
                raise NotRepeated.after(progress)
            if pause is None:
                self._replay_error.add_note("The dataset was being read again, to find its place.")
                raise self._replay_error
            self._replay_error = None
            time.sleep(pause)

    @contextlib.contextmanager
    def _replaying(self) -> Any:
        self._is_replaying = True
        try:
            yield
        finally:
            self._is_replaying, self._replay_error = False, None

    def _apart_from_the_step(self) -> Any:
        return contextlib.nullcontext() if self._is_worker else rngs.Apart()

    def _seed(self, seed: int | None) -> None:
        if seed is not None:
            rngs.seed_globals(seed, 0)
            self._seeded, self._unused = rngs.save(), None

    def _used_rngs(self) -> dict[str, Any] | None:
        if self._seeded is None or (marked := mark()) == self._unused:
            return None
        now = rngs.save()
        used = {name: now[name] for name in rngs.changed(self._seeded, now)}
        self._unused = None if used else marked
        return used or None

    def _note_shared_draws(self, before: dict[str, Any]) -> None:
        """A dataset that has drawn in this batch is opened from the states before it again.

        One with a state, which draws in its second batch too, goes on with the user's generators.
        """
        self._watched, saved = None, self._start.state
        if saved is not None and (used := rngs.changed(before, rngs.save())):
            states = {name: before[name] for name in used} if self.batches <= 1 else None
            self._start = self._start._replace(state=saved._replace(rngs=states))

    def _restore(self, saved: Snapshot) -> None:
        self.close_iterator()  # whose clean-up may change the dataset
        self._attributes.restore(saved.attributes or {})
        rngs.load(rngs.GLOBALS, (self._seeded or {}) | (saved.rngs or {}))

    def _read(self) -> Outcome | None:
        _note_life(self._vitals)
        made = [self._make()]
        self._replay_error = made[0].error or self._replay_error
        return None if made[0].exhausted else made.pop()

    def _make(self) -> Outcome:
        outcome, recipe, own = Outcome(), self._recipe, None
        self._timing.begin()
        self._is_reading, was_over = True, self._ended
        try:
            samples, own = ([], None) if was_over else self._take()
            self._timing.lap("reading")
            self._check_retry(samples)
            self._ended = len(samples) < self._size
            if not samples or (self._ended and recipe.drop_last):
                outcome.exhausted = True
            else:
                if not recipe.stacks:  # another collate function may draw, or change the samples
                    self.digest = digest_of(samples, self.digest)
                outcome.batch = self._collate(samples if recipe.batched else samples[0])
                if recipe.stacks:
                    self.digest = digest_of(outcome.batch, self.digest)
        except Interrupted:
            raise
        except Exception as error:
            outcome.error = error
            if self._before_failure is not None:  # the error ends this pass, but not a resumed one
                own = None if self._read_draws else self._before_failure
                self._before_failure, self._on_demand = None, False
            if self._recipe.retries and not (self.batches or self._is_exact):
                outcome.taken = len(self._samples), digest_of(self._samples)
        self._samples = []
        self.batches += not outcome.exhausted
        self._is_reading = False
        self._timing.lap("collating")
        if not (was_over or self._is_replaying) and self._keep(own):
            self._timing.lap("snapshots")
        outcome.costs = self._timing.end(self._size * (not outcome.exhausted))
        try:
            return outcome
        finally:
            del outcome  # or it would make a cycle with the traceback of its error

    def _check_retry(self, samples: list[Any]) -> None:
        """No batch came before this one, so only its own samples can show that none was lost."""
        (count, digest), self._expected = self._expected, (0, 0)
        if count and digest_of(samples[:count]) != digest:
            raise NotRepeated.after(Progress(1))

    def _keep(self, own: bytes | None) -> bool:
        """A snapshot waits for one more batch, whose replay then shows that it was restored."""
        self._state, self._unproved = self._unproved or self._state, None
        if self.batches == 1 and self._on_demand and self._used_rngs():
            self._on_demand = False
        if own is not None or (self._ended and not self._on_demand):
            used, attributes = self._used_rngs(), self._attributes.save()
            saved = Snapshot(self.batches, self.digest, 0, own, used, attributes)
            if not (self._ended or self._is_exact or huggingface.is_stream(self._recipe.dataset)):
                self._unproved = saved
            else:
                self._state = saved
        return own is not None

    def _own_if_due(self, has_ended: bool) -> bytes | None:
        if self._on_demand or self._is_replaying or not self.stateful.has_state():
            return None
        if has_ended:
            return self.stateful.save() if self._recipe.outlasts else None
        if huggingface.is_stream(self._recipe.dataset):  # a shuffled one cannot be replayed
            return self.stateful.save()
        if self._is_exact:
            return None if self._read_draws else self.stateful.save()
        return self._spacing.save(self.stateful)

    def _collate(self, samples: Any) -> Any:
        if self._space is None:
            return self._recipe.collate_fn(samples)
        return collate_into(self._space, self._recipe.collate_fn, samples)

    def _iterate(self, own: Any) -> None:
        self._iterator = self.stateful.iterate(own)

    def _take(self) -> tuple[list[Any], bytes | None]:
        """Return a batch's samples, and the dataset's state after them if one is due."""
        samples = self._samples
        before = mark() if self._is_exact else None
        self._before_failure = self.stateful.save() if self._is_exact else None
        try:
            while len(samples) < self._size:
                if (sample := self._next(self._iterator, END)) is END:
                    break
                samples.append(sample)
                stopping.check()
        finally:  # to reach a position, `read` runs again, and would then draw other numbers
            self._read_draws |= before is not None and mark() != before
        self._before_failure = None
        self._timing.lap("reading")
        if (own := self._own_if_due(len(samples) < self._size)) is not None:
            self._timing.lap("snapshots")
        return samples, own
