"""End every rank's pass with the shortest rank's.

Each rank votes for the number of good batches that it has given or has in hand, and all may give
the least of those. The next vote is cast as the last of them is given, so it runs during the step.

Ranks that leave a pass at different moments cast different numbers of votes. So a vote names its
pass: one from an earlier pass is ignored, and one from a later pass means that its rank has left.
"""

import threading
from collections.abc import Callable
from typing import Any

from ..._sources.reader import END, Interrupted
from ..._sync.ballot import Ballot, Vote


class EqualSteps:
    """Holds each batch of one pass until all ranks are known to have one."""

    def __init__(self, ballot: Ballot) -> None:
        self.held: list[Any] = []  # a batch, or END; a wait that is cut short leaves it here
        self._ballot, self._number = ballot, 0
        self._given = self._agreed = 0
        self._vote: Vote | None = None
        self._all_look_ahead = self._is_over = self._has_left = self._is_interrupted = False
        self._lock = threading.Lock()  # a cancelled `async for` leaves its wait running

    def has_begun(self) -> bool:
        return bool(self._number)

    def begin(self) -> None:
        """Count the pass before its first batch is read, since that may raise on this rank only."""
        with self._lock:
            self._number = self._number or self._ballot.begin_pass()

    def is_settled(self) -> bool:
        """Tell whether `release` can be called with no `settle` before it."""
        if self._vote is not None and self._vote.wait(0) and self._lock.acquire(blocking=False):
            try:
                self._count_vote()
            finally:
                self._lock.release()
        return self._is_over or self._given < self._agreed

    def settle(self, in_hand: int | None) -> None:
        """Wait for the other ranks. `in_hand` is None if nothing is read ahead here."""
        with self._lock:
            while not (self._is_over or self._given < self._agreed):
                if self._vote is None:
                    self._cast(None if self.held[0] is END else 1 + (in_hand or 0), in_hand)
                elif self._vote.wait_for_ranks(lambda: self._is_interrupted):
                    self._count_vote()
                else:
                    raise Interrupted

    def release(self, in_hand: Callable[[], int | None]) -> Any:
        """Return the batch that is held, or END."""
        if self._given >= self._agreed or self.held[0] is END:
            return END
        self._given += 1
        if self._given == self._agreed and self._all_look_ahead:
            self._cast((count := in_hand()) or 0, count)
        return self.held.pop()

    def interrupt(self) -> None:
        self._is_interrupted = True

    def leave(self) -> None:
        """Tell the others, without waiting for them, that this rank will ask for no more."""
        if self._number and not (self._is_over or self._has_left):
            self._has_left = True
            self._ballot.cast([self._number, -self._number, 0, 0, 0])

    def _cast(self, more: int | None, in_hand: int | None) -> None:
        if self._has_left:  # which was this vote
            self._is_over = True
            return
        count, goes_on = self._given + (more or 0), more is not None
        numbers = [self._number, -self._number, count, goes_on, in_hand is not None]
        self._vote = self._ballot.cast(numbers)

    def _count_vote(self) -> None:
        if self._vote is None:
            return
        (earliest, latest, count, all_go_on, look_ahead), self._vote = self._vote.result(), None
        if -latest > self._number or (earliest == self._number and not all_go_on):
            self._is_over = True
        elif earliest == self._number:
            self._agreed, self._all_look_ahead = count, bool(look_ahead)
