"""How far one pass has got, by what its consumer has received and not by what was read ahead."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ..making.work import Progress, Task, Work
from .position import Position

Delivery = Callable[[], tuple[int, bool]]  # the batches and errors that a stream has given; its end


class _Entry(NamedTuple):
    """The position after one batch."""

    batch: int
    digest: int
    ahead: tuple[tuple[int, int | None], ...]  # later batches, with their digests
    workers: tuple[Progress, ...]
    turn: int


class Ledger:
    """The positions after a pass's latest batches. It holds nothing that needs closing."""

    def __init__(self, origin: Position, length: int | None, delivery: Delivery | None) -> None:
        self.origin = origin
        self.given = 0  # batches and errors
        self.ended = self.is_closed = False
        self.sampler_epoch = origin.sampler_epoch  # as the sampler itself has left it
        self._length, self._delivery = length, delivery
        ahead = tuple((number, None) for number in origin.ahead)
        self._now = _Entry(origin.batch, origin.digest, ahead, origin.workers, origin.turn)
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
        now = self._now
        if work.number == now.batch and not now.ahead:
            self._now = _Entry(work.number + 1, work.digest, (), now.workers, now.turn)
            return
        ahead, batch, digest = dict(now.ahead) | {work.number: work.digest}, now.batch, now.digest
        while (later := ahead.get(batch)) is not None:
            del ahead[batch]
            batch, digest = batch + 1, later
        self._now = now._replace(batch=batch, digest=digest, ahead=tuple(ahead.items()))

    def enter(self, task: Task) -> None:
        """Note that a task is done with, which may be only the end of one worker's iterable."""
        outcome, now, worker = task.outcome, self._now, task.worker
        assert outcome is not None
        if isinstance(task.order, Work):
            return self.passed(task.order)
        progress = outcome.progress or now.workers[worker]
        self._now = now._replace(
            batch=now.batch + (not outcome.exhausted),
            workers=(*now.workers[:worker], progress, *now.workers[worker + 1 :]),
            turn=(worker + 1) % len(now.workers),
        )
        return None

    def count(self) -> None:
        """Count something that the pass's consumer gets."""
        entries = self._entries
        entries.append((self.given + 1, self._now))
        self.given += 1
        delivered = self.given if self._delivery is None else self._delivery()[0]
        while len(entries) > 2 and entries[1][0] < delivered:
            entries.popleft()

    def end(self) -> None:
        self.ended = True

    def close(self) -> None:
        self.is_closed = True

    def is_over(self) -> bool:
        """Tell whether the consumer has seen the end."""
        return self.ended and (self._delivery is None or self._delivery()[1])

    def was_read(self) -> bool:
        return bool(self.given or self.ended)

    def position(self) -> Position:
        count = self.given if self._delivery is None else self._delivery()[0]
        entry = next(entry for given, entry in reversed(list(self._entries)) if given <= count)
        finished = self.origin.finished or (bool(count) and entry.batch == self._length)
        finished = finished or (
            self.ended and count >= self.given and (bool(count) or self.is_over())
        )
        return self.origin._replace(
            batch=entry.batch,
            digest=entry.digest,
            ahead=tuple(number for number, _ in entry.ahead),
            workers=self._now.workers if finished else entry.workers,
            turn=entry.turn,
            finished=finished,
        )
