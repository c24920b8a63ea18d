"""How far one pass has got, by what its consumer has received and not by what was read ahead."""

from collections import deque
from collections.abc import Callable

from .state import Position
from .work import Outcome, Progress, Work


class Trail:
    """The positions after a pass's latest batches. It holds nothing that needs closing."""

    def __init__(self, origin: Position, length: int | None) -> None:
        self.origin = origin
        self.produced = 0  # batches and errors
        self.ended = False
        self.delivery: Callable[[], tuple[int, bool]] | None = None  # a pipeline's count, and end
        self.sampler_epoch = origin.sampler_epoch  # as the sampler itself has left it
        self._length = length
        self._batch, self._digest = origin.batch, origin.digest
        self._ahead: dict[int, int | None] = dict.fromkeys(origin.ahead)  # with their digests
        self._workers, self._turn = origin.workers, origin.turn
        self._marks: deque[tuple[int, int, int, tuple[int, ...], tuple[Progress, ...], int]]
        self._marks = deque()

    def rebase(self, digest: int, rank: int) -> None:
        """A state from another rank goes on with this rank's order."""
        self.origin, self._digest = self.origin._replace(digest=digest, rank=rank), digest

    def follow(self, sampler_epoch: int | None) -> None:
        """Take on an epoch that was set between `iter()` and the first batch, as Lightning's is."""
        if sampler_epoch is not None and sampler_epoch != self.sampler_epoch:
            self.origin = self.origin._replace(epoch=sampler_epoch, sampler_epoch=sampler_epoch)
            self.sampler_epoch = sampler_epoch

    def passed(self, work: Work) -> None:
        """Note that a batch of a map-style dataset is done with."""
        if work.number != self._batch:
            self._ahead[work.number] = work.digest
            return
        self._batch, self._digest = work.number + 1, work.digest
        while (digest := self._ahead.get(self._batch)) is not None:
            del self._ahead[self._batch]
            self._batch, self._digest = self._batch + 1, digest

    def advanced(self, worker: int, outcome: Outcome) -> None:
        """Note the same of an iterable dataset, or that one worker's copy has ended."""
        if outcome.progress is not None:
            before = self._workers
            self._workers = (*before[:worker], outcome.progress, *before[worker + 1 :])
        self._batch += not outcome.exhausted
        self._turn = (worker + 1) % len(self._workers)

    def mark(self) -> None:
        """Count something that the consumer will get."""
        self.produced += 1
        ahead = tuple(self._ahead)
        self._marks.append(
            (self.produced, self._batch, self._digest, ahead, self._workers, self._turn)
        )
        delivered = self.produced if self.delivery is None else self.delivery()[0]
        while len(self._marks) > 1 and self._marks[1][0] < delivered:
            self._marks.popleft()

    def is_over(self) -> bool:
        """Tell whether the consumer has seen the end."""
        return self.ended and (self.delivery is None or self.delivery()[1])

    def was_read(self) -> bool:
        return bool(self.produced or self.ended)

    def position(self) -> Position:
        count = self.produced if self.delivery is None else self.delivery()[0]
        mark = next((mark for mark in reversed(self._marks.copy()) if mark[0] <= count), None)
        if mark is None:
            return self.origin
        _, batch, digest, ahead, workers, turn = mark
        finished = batch == self._length or (self.ended and count >= self.produced)
        return self.origin._replace(
            batch=batch,
            digest=digest,
            ahead=ahead,
            workers=self._workers if finished else workers,
            turn=turn,
            finished=finished,
        )
