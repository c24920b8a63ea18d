"""How far one pass has got, by what its consumer has received and not by what was read ahead."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._sources import turns
from ..making.work import Progress, Snapshot, Task, Work
from .order import Tally
from .position import Position

Delivery = Callable[[], tuple[int, bool]]  # the batches and errors that a stream has given; its end
_clock = itertools.count(1)


class _Entry(NamedTuple):
    """The position after one batch."""

    batch: int
    digest: int
    ahead: tuple[tuple[int, int | None], ...]  # later batches, with their digests
    workers: tuple[Progress, ...]
    turn: int
    sampler: Snapshot | None
    works: tuple[Any, ...]  # for each worker, `(earlier ones, Work)` since its snapshot, or None


class Ledger:
    """The positions after a pass's latest batches. It holds nothing that needs closing."""

    def __init__(
        self, origin: Position, length: int | None, delivery: Delivery | None, tally: Tally
    ) -> None:
        self.origin = origin
        self.given = 0  # batches and errors
        self.given_at = 0  # by a clock that all passes share
        self.ended = self.is_closed = False
        self.ends_with_others = False  # and they cannot tell the last batch by this length
        self.sampler_epoch = origin.sampler_epoch  # as the sampler itself has left it
        self.progress_now: Callable[[], Progress | None] = lambda: None  # of a local dataset
        self._length, self._delivery, self._tally = length, delivery, tally
        self._read_ahead_by: turns.ReadAhead | None = None  # that does not tell us its deliveries
        ahead = tuple((number, None) for number in origin.ahead)
        saved = origin.sampler.state if origin.sampler and not origin.sampler.is_past else None
        works = (None,) * len(origin.workers)
        self._now = _Entry(
            origin.batch, origin.digest, ahead, origin.workers, origin.turn, saved, works
        )
        self._entries: deque[tuple[int, _Entry]] = deque([(0, self._now)])  # by `given`

    def follow(self, sampler_epoch: int | None) -> None:
        """Take on an epoch that was set between `iter()` and the first batch, as Lightning's is."""
        if sampler_epoch is not None and sampler_epoch != self.sampler_epoch:
            self.origin = self.origin._replace(
                epoch=sampler_epoch, key=(), sampler_epoch=sampler_epoch, is_told=True
            )
            self.sampler_epoch = sampler_epoch

    def note_own_epoch(self, sampler_epoch: int | None) -> None:
        self.sampler_epoch = sampler_epoch

    def passed(self, work: Work) -> None:
        """Note that a batch of a map-style dataset is done with."""
        now, snapshots = self._now, self._tally.snapshots
        if work.number == now.batch and not now.ahead:
            saved = snapshots.pop(work.number + 1, now.sampler)
            self._now = _Entry(work.number + 1, work.digest, (), *now[3:5], saved, now.works)
            return
        ahead, batch, digest = dict(now.ahead) | {work.number: work.digest}, now.batch, now.digest
        while (later := ahead.get(batch)) is not None:
            del ahead[batch]
            batch, digest = batch + 1, later
            now = now._replace(sampler=snapshots.pop(batch, now.sampler))
        self._now = now._replace(batch=batch, digest=digest, ahead=tuple(ahead.items()))

    def enter(self, task: Task) -> None:
        """Note that a task is done with, which may be only the end of one worker's iterable."""
        outcome, now, worker = task.outcome, self._now, task.worker
        assert outcome is not None
        workers, news = now.workers, outcome.progress
        if news is not None:
            workers = _with(workers, worker, workers[worker].then(news))
        if not isinstance(task.order, Work):
            batch, turn = now.batch + (not outcome.exhausted), (worker + 1) % len(workers)
            self._now = _Entry(batch, 0, (), workers, turn, None, now.works)
            return
        if workers:
            works = None if news is not None else (now.works[worker], task.order)
            self._now = now._replace(workers=workers, works=_with(now.works, worker, works))
        self.passed(task.order)

    def count(self) -> None:
        """Count something that the pass's consumer gets."""
        entries = self._entries
        entries.append((self.given + 1, self._now))
        self.given, self.given_at = self.given + 1, next(_clock)
        if self._delivery is None:
            delivered, self._read_ahead_by = self.given, turns.read_ahead_by.get()
        else:
            delivered = self._delivery()[0]
        while len(entries) > 2 and entries[1][0] < delivered:
            entries.popleft()

    def end(self) -> None:
        self.ended, self.given_at = True, next(_clock)

    def close(self) -> None:
        """An iterator's clean-up may change a state, so one that was left early is taken now."""
        if not (self.ended or self.is_closed):
            self._take_snapshots()
        self.is_closed, self.progress_now, self._tally.on_demand = True, lambda: None, None

    def is_over(self) -> bool:
        """Tell whether the consumer has seen the end."""
        return self.ended and (self._delivery is None or self._delivery()[1])

    def is_at_its_length(self) -> bool:
        return self._now.batch == self._length and self._tally.drawn <= self._now.batch

    def ran_out(self) -> bool:
        """With `equal_steps`, a pass may end at a batch that was read and never given."""
        return self.ended and self._entries[-1][1].batch == self._now.batch

    def was_read(self) -> bool:
        return bool(self.given or self.ended)

    def is_ahead_of_its_consumer(self) -> bool:
        """Tell whether batches that we count as given may yet be in some stream's queue."""
        reader = self._read_ahead_by
        return not (reader is None or reader is turns.read_ahead_by.get() or reader.is_drained())

    def position(self, lag: int | None = None, *, exact: bool = False) -> Position:
        """Return the position before the last `lag` batches, or by default the consumer's.

        With `exact`, take the snapshots that have waited to be asked for.
        """
        if exact and not lag:
            self._take_snapshots()
        is_own = lag is not None or self._delivery is None
        count = self.given - (lag or 0) if is_own else self._delivery()[0]  # type: ignore[misc]
        entry = next(entry for given, entry in reversed(list(self._entries)) if given <= count)
        tally = self._tally
        finished = self.origin.finished or (
            bool(count)
            and not self.ends_with_others
            and entry.batch == self._length
            and tally.drawn <= entry.batch
        )
        if self.ended and count >= self.given and (bool(count) or self.is_over()):
            finished, entry = True, entry._replace(workers=self._now.workers)
        return self.origin._replace(
            batch=entry.batch,
            digest=entry.digest,
            ahead=tuple(number for number, _ in entry.ahead),
            workers=tuple(map(_with_works, entry.workers, entry.works)),
            turn=entry.turn,
            finished=finished,
            sampler=self._samplers_progress(entry),
            drawn=tally.drawn,
        )

    def _samplers_progress(self, entry: _Entry) -> Progress | None:
        start, saved = self.origin.sampler, entry.sampler
        if saved is None and not entry.batch:
            return start
        start = start if start is None or start.is_past else start.start
        ended = self._tally.ran_out and self._tally.drawn == entry.batch
        return Progress(entry.batch, saved, ended, entry.digest, start) if saved or start else None

    def _take_snapshots(self) -> None:
        """Unless a signal handler has interrupted a batch, nothing is ahead of the consumer."""
        now, tally = self._now, self._tally
        if self._entries[-1][1] is not now or tally.is_drawing:
            return
        sampler = tally.on_demand if tally.drawn == now.batch > 0 else None
        if sampler is not None and (own := sampler.save()) is not None:
            now = now._replace(sampler=tally.latest._replace(own=own))
        if (progress := self.progress_now()) is not None:
            is_iterable = self.origin.layout["kind of dataset"] == "iterable"
            if (progress.batches if is_iterable else tally.drawn) == now.batch:
                now = now._replace(workers=(progress,), works=(None,))
        self._now = now
        self._entries[-1] = self.given, now


def _with(values: tuple[Any, ...], place: int, value: Any) -> tuple[Any, ...]:
    return (*values[:place], value, *values[place + 1 :])


def _with_works(progress: Progress, chain: Any) -> Progress:
    works: deque[Work] = deque()
    while chain is not None:
        chain, work = chain
        works.appendleft(work)
    return progress._replace(works=(*progress.works, *works)) if works else progress
