"""The consumer's side of a pass: wait for the next batch, or for the next round of them."""

import asyncio
import warnings
from collections.abc import Sequence
from time import perf_counter
from typing import Any, Final

import anyio

from .._device.mover import Deferred
from .errors import Stalled, deliverable
from .feed import Feed, Seat
from .lane import End, Lane, Parcel
from .meter import Meter
from .transfer import move_and_transform
from .waiting import Condition, wait, wait_async

FINISHED: Final = object()
ABSENCE_WARNING = 10.0  # seconds


class Cursor:
    """Gives one member's batches."""

    def __init__(self, feed: Feed, members: Sequence[int]) -> None:
        self.feed = feed
        self.seats = feed.take_seats(members)
        self.waiting_on = self.seats[0]
        self.warn_at: float | None = None

    def next(self) -> Any:
        """Return the next batch, or FINISHED."""
        with self.feed.lock:
            if ready := self.blocked() is None:
                taken = self.take()
        if ready:
            return self._move_late(taken)
        request = _Request(self)
        try:
            taken = wait(self.feed.lock, request.blocked, self.take)
        finally:
            request.end()
        return self._move_late(taken)

    async def next_async(self) -> Any:
        lane = self.waiting_on.lane
        if lane is not None and lane.ready:  # skip setting up a wait
            with self.feed.lock:
                self.blocked()  # ends the consumer's step before other tasks get their turn
            await asyncio.sleep(0)
            with self.feed.lock:
                if ready := self.blocked() is None:
                    taken = self.take()
            if ready:
                return self._move_late(taken)
        request = _Request(self)
        try:
            taken = await wait_async(self.feed.lock, request.blocked, self.take)
        finally:
            request.end()
        return self._move_late(taken)

    def blocked(self) -> Condition | None:
        seat = self.waiting_on
        return self._join(seat) if seat.lane is None else seat.lane.request()

    def take(self) -> Any:
        lane = self.waiting_on.lane
        if lane is None:
            return FINISHED
        if type(head := lane.ready[0]) is End or head.error is not None:
            return self._finish(lane)
        self.warn_at = None
        return lane.deliver().batch

    def _join(self, seat: Seat) -> Condition | None:
        if not seat.left:
            self.feed.admit(seat)
        if seat.lane is not None:
            return seat.lane.request()
        if seat.finished:
            return None
        if seat.left:
            raise anyio.ClosedResourceError(
                "this pass is over: it was closed, a newer pass replaced it, or the process forked"
            )
        return self.feed.ports[seat.member].arrival

    def _finish(self, lane: Lane) -> Any:
        """End the pass at the parcel that heads `lane`, raising its error if it has one."""
        parcel = lane.ready.popleft()
        at_end = isinstance(parcel, End) and parcel.from_source
        errors = [parcel.take_error()]
        lane.drop(parcel)
        for seat in self.seats:
            if seat.lane is not None:
                seat.lane.completed = at_end and errors[0] is None
        self._leave(at_end)
        if errors[0] is None:
            return FINISHED
        raise errors.pop()  # type: ignore[misc]  # a local would make a cycle with the traceback

    def _leave(self, at_end: bool) -> None:
        for seat in self.seats:
            seat.finished = True
            self.feed.leave(seat, at_end=at_end)

    def _move_late(self, staged: Any) -> Any:
        return staged if staged is FINISHED else self._move_here(self.waiting_on, staged)

    def _move_here(self, seat: Seat, staged: Any) -> Any:
        port = self.feed.ports[seat.member]
        if type(staged) is not Deferred:
            return staged
        parcel = Parcel(staged, 0)
        meter = self.feed.meters[seat.member]
        try:
            move_and_transform(parcel, port.mover, meter, self.feed.options.transform)
        except BaseException as error:
            with self.feed.lock:
                self._leave(at_end=False)
            raise deliverable(error, "the transform")  # noqa: B904 - mostly `error` itself
        return parcel.batch


class RoundCursor(Cursor):
    """Gives a tuple with one batch per member, all taken at once."""

    def blocked(self) -> Condition | None:
        first = None
        for seat in self.seats:
            condition = self._join(seat) if seat.lane is None else seat.lane.request()
            if first is None and condition is not None:
                first, self.waiting_on = condition, seat
        return first

    def take(self) -> Any:
        lanes = [seat.lane for seat in self.seats if seat.lane is not None]
        if not lanes:
            return FINISHED
        running = [lane for lane in lanes if type(lane.ready[0]) is not End]
        for lane in lanes:
            head = lane.ready[0]
            # The source's error comes after the incomplete round before it; a lane's own does not.
            if head.error is not None and not (running and type(head) is End and head.from_source):
                for other in running:  # or a later pass would pair their batches with the next's
                    if other is not lane:
                        other.drop(other.ready.popleft())
                return self._finish(lane)
        if not running:
            return self._finish(lanes[0])
        self.warn_at = None
        return tuple(lane.deliver().batch if lane in running else None for lane in lanes)

    def _move_late(self, staged: Any) -> Any:
        return staged if staged is FINISHED else tuple(map(self._move_here, self.seats, staged))


class _Request:
    """One wait: its deadline, and the time that it takes."""

    __slots__ = ("_cursor", "_since", "_meters")

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._since: float | None = None
        self._meters: list[Meter] = []

    def blocked(self) -> Condition | None:
        cursor = self._cursor
        condition = cursor.blocked()
        if condition is None:
            self.end()
            return None
        if not self._meters:
            self._meters = [seat.lane.meter for seat in cursor.seats if seat.lane is not None]
            for meter in self._meters:
                meter.begin_wait(self)
        timeout = cursor.feed.options.timeout
        if timeout is None and len(cursor.feed.ports) == 1:
            return condition

        now = perf_counter()
        deadlines = [self._watch_for_absentee(now)] if len(cursor.feed.ports) > 1 else []
        if timeout is not None:
            if self._since is None:
                self._since = now
            elif now >= self._since + timeout:
                raise Stalled(f"no batch came within {timeout} s; the pass is still open")
            deadlines.append(self._since + timeout)
        return condition.until(min(deadlines))

    def end(self) -> None:
        while self._meters:
            self._meters.pop().end_wait(self)

    def _watch_for_absentee(self, now: float) -> float:
        cursor = self._cursor
        if cursor.warn_at is None:
            cursor.warn_at = now + ABSENCE_WARNING
        elif now >= cursor.warn_at:
            absentee = cursor.feed.absentee(cursor.waiting_on)
            cursor.warn_at = now + ABSENCE_WARNING if absentee is None else float("inf")
            if absentee is not None:
                warnings.warn(
                    f"fan[{cursor.waiting_on.member}] has waited {ABSENCE_WARNING:g} s for "
                    f"fan[{absentee}] ({cursor.feed.ports[absentee].mover.device}), which never "
                    "started; iterate all members at once, or use lockstep() or mode='first_free'",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return cursor.warn_at
