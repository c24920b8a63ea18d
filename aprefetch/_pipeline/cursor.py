"""The consumer's side of a pass: wait for the next batch.

A wait has three parts. `_request` says that a batch is wanted, and may start the pass. `is_ready`
only looks. `_take` runs in the same step that returns the batch, so a wait that is cancelled or
times out has taken nothing.
"""

import asyncio
import contextlib
import warnings
from collections.abc import Sequence
from time import perf_counter
from typing import Any, Final, Literal
from weakref import ref

import anyio

from .._errors import Stalled
from .._sources.reader import END
from .._sync.waiting import Condition, running_loop, sleep, sleep_async
from .drivers import InlineDriver
from .lane import EXPECTED, FINISHED, OPEN, Lane, Parcel
from .passes import Joining
from .pipeline import Pipeline
from .transfer import move_on_delivery

NOT_YET: Final = object()
ABSENCE_WARNING = 10.0  # seconds


class Cursor:
    """Gives one member's batches, and then `END`."""

    def __init__(
        self,
        pipeline: Pipeline,
        members: Sequence[int],
        holder: object,
        *,
        inline: bool = False,
        reads_afresh: bool = True,
    ) -> None:
        """With `reads_afresh`, a pass that took over only the source's end calls `iter()` again."""
        self.pipeline = pipeline
        self._members = members
        self._holder = ref(holder, lambda _: None)  # with a callback, it is one of its own
        self._how = Joining(inline, together=len(members) == len(pipeline.movers))
        self._reads_afresh = reads_afresh
        self._started = self._steady = False  # steady: a ready batch needs no more than taking
        self._is_alone = len(pipeline.movers) == 1 and not (inline or pipeline.options.timeout)
        self._warn_at: float | None = None
        joined = pipeline.next_pass(members, self._holder)
        self._outcome: Literal["ended", "failed"] | None = None if joined else "ended"
        self._pass = joined or pipeline.latest
        self._lanes = [self._pass.lanes[member] for member in members]
        self._lane = self._lanes[0]

    def open(self) -> None:
        """Call `iter()` on the source now, as the plain loop does, since that may draw or fork."""
        for lane in self._lanes:
            lane.open()
        if not self.pipeline.start(self._pass, self._how._replace(asks=False)):
            return
        producer, lane, wait = self._pass.producer, self._lane, object()

        def is_open() -> bool:
            return producer.was_opened() or producer.ended or self.is_out()

        try:
            lane.begin_wait(wait)
            while not is_open():
                if not self._work_while_waiting():
                    sleep([lane.queue.arrival], lambda: is_open() or producer.pauses)
        finally:
            lane.end_wait(wait)
        if producer.error is not None and not self._pass.resumed:
            self._end()

    def leave(self) -> None:
        if self._lane.holder is self._holder:
            self._pass.leave(self._lanes)

    def next(self) -> Any:
        lane = self._lane
        if self._steady and lane.state is OPEN:
            lane.release()
            if (parcel := lane.take() or self._wait_simply()) is not None:
                return self._deliver(parcel)
        wait = _Wait(self)
        try:
            while True:
                self._request()
                if self.is_ready():
                    wait.end()
                    if (batch := self._take()) is not NOT_YET:
                        return batch
                else:
                    deadline = wait.deadline()
                    if not (self._started and self._work_while_waiting()):
                        sleep(self._conditions(), self._should_wake, deadline)
        finally:
            wait.end()

    def _wait_simply(self) -> Parcel | None:
        """Sleep once, where there is no deadline to keep and no other member to watch."""
        if not self._is_alone:
            return None
        lane, wait = self._lane, object()
        lane.ask()
        try:
            lane.begin_wait(wait)
            sleep((lane.queue.arrival,), self._should_wake)
        finally:
            lane.end_wait(wait)
        return lane.take() if lane.state is OPEN else None

    async def next_async(self) -> Any:
        """Like `next`. Other tasks always get a turn, and get it before anything is taken."""
        lane = self._lane
        if self._steady and lane.queue.ready:
            lane.release()
            await (self._timed_turn() if self.pipeline.steward.needs_a_loop else asyncio.sleep(0))
            if lane.state is OPEN and (parcel := lane.take()) is not None:
                return self._deliver(parcel)
        running_loop()
        wait = _Wait(self)
        try:
            while True:
                self._request()
                if self.is_ready():
                    await asyncio.sleep(0)
                else:
                    deadline = wait.deadline()
                    if self._started:
                        self._work_while_waiting()
                    await sleep_async(self._conditions(), self._should_wake, deadline)
                if self.is_ready():
                    wait.end()
                    if (batch := self._take()) is not NOT_YET:
                        return batch
        finally:
            wait.end()

    async def _timed_turn(self) -> None:
        """The source's task works in this turn, and that is the consumer's waiting."""
        meter, wait = self._lane.meter, object()
        try:
            meter.begin_wait(wait)
            await asyncio.sleep(0)
        finally:
            meter.end_wait(wait)

    def _work_while_waiting(self) -> bool:
        """Stand still for a fork, or fetch inline. Return whether there was anything to do."""
        producer = self._pass.producer
        if producer.pauses:
            with contextlib.suppress(IndexError):
                producer.pauses.popleft().take()
        elif type(producer.driver) is InlineDriver:
            producer.driver.step()
        else:
            return False
        return True

    def _should_wake(self) -> bool:
        return self.is_ready() or (self._started and bool(self._pass.producer.pauses))

    def is_ready(self) -> bool:
        """Tell whether there is anything to do but wait."""
        if self.is_out():
            return True
        if not self._started:
            return not self.pipeline.barrier.stragglers(self._pass)
        return self._has_news()

    def _has_news(self) -> bool:
        return bool(self._lane.queue.ready) or self._is_drained(self._lane)

    def _is_drained(self, lane: Lane) -> bool:
        """Tell whether a lane has ended, or else has to be asked again."""
        ended = self._pass.producer.ended  # read first: no batch is added after it
        return not lane.queue.held() and (ended or not lane.is_starved())

    def is_out(self) -> bool:
        lane = self._lane
        return bool(self._outcome) or lane.holder is not self._holder or not lane.is_attended()

    def _conditions(self) -> list[Condition]:
        if not self._started:
            return [self.pipeline.barrier.changed]
        return [lane.queue.arrival for lane in self._lanes]

    def _request(self) -> None:
        if self.is_out():
            return
        if not self._started:
            # A transform may read what was just computed, as soon as its thread starts.
            if self.pipeline.options.transform is not None:
                for lane in self._lanes:
                    lane.mover.catch_up()
            for lane in self._lanes:
                lane.open()
            if not self.pipeline.start(self._pass, self._how):
                return
            self._started = True
        for lane in self._lanes:
            lane.release()
            lane.ask()

    def _take(self) -> Any:
        if self.is_out():
            return self._after_the_end()
        if not self._started:
            return NOT_YET
        if not self._steady and any(lane.queue.ready for lane in self._lanes):
            self._steady = type(self) is Cursor
        return self._take_ready()

    def _take_ready(self) -> Any:
        parcel = self._lane.take()
        return self._end() if parcel is None else self._deliver(parcel)

    def _deliver(self, parcel: Parcel) -> Any:
        lane = self._lane
        try:
            if parcel.late:
                move_on_delivery(parcel, lane, self.pipeline.options)
            if parcel.error is None:
                return lane.deliver(parcel)
        except BaseException:  # from a signal handler
            lane.put_back(parcel)
            raise
        raise self._error_of([(lane, parcel)])

    def _error_of(self, parcels: list[tuple[Lane, Parcel]]) -> BaseException:
        """Give up a round in which some parcel is an error, and return that error."""
        error, fatal = next((p.error, p.fatal) for _, p in parcels if p.error is not None)
        if fatal:
            self._steady, self._outcome = False, "failed"
        for lane, parcel in parcels:
            if parcel.receipt is not None:
                parcel.receipt.failed()
            lane.drop(parcel) if fatal else lane.skip(parcel)
        if fatal:
            self._pass.leave(self._lanes)
        return error

    def _end(self) -> Any:
        """End the pass, if the source has and nothing is left."""
        producer = self._pass.producer
        if not producer.ended or any(lane.queue.held() for lane in self._lanes) or self.is_out():
            return NOT_YET
        is_spent = self._reads_afresh and self._pass.only_the_end_was_kept()
        if is_spent or producer is not self._pass.producer:
            self._started = False
            self.pipeline.read_afresh(self._pass)
            return NOT_YET
        errors = [producer.error]
        self._steady, self._outcome = False, "ended" if errors[0] is None else "failed"
        self._pass.leave(self._lanes, FINISHED)
        if errors[0] is None:
            return END
        raise errors.pop()  # type: ignore[misc]  # a local would make a cycle with the traceback

    def _after_the_end(self) -> Any:
        self.leave()
        if self._outcome == "failed" and self.pipeline.options.after_error == "stop":
            self._outcome = "ended"
            warnings.warn(
                "an error ended this pass, so its remaining batches will not come; to go on after "
                "errors, as a DataLoader's iterator does, leave out after_error='stop'",
                RuntimeWarning,
                stacklevel=5,
            )
        if self._outcome or self._lane.overtaken:
            return END
        raise anyio.ClosedResourceError(
            "this pass is over: it was closed, a newer pass replaced it, or the process forked"
        )

    def _watch_for_absentee(self, now: float) -> float:
        """Warn of a member that never started and holds this one up; return when to look again."""
        if self._warn_at is None:
            self._warn_at = now + ABSENCE_WARNING
        elif now >= self._warn_at:
            absentee = self._absentee()
            self._warn_at = now + ABSENCE_WARNING if absentee is None else float("inf")
            if absentee is not None:
                warnings.warn(
                    f"fan[{self._members[0]}] has waited {ABSENCE_WARNING:g} s for fan[{absentee}] "
                    f"({self.pipeline.movers[absentee].device}), which never started; iterate all "
                    "members at once, or use lockstep() or mode='first_free'",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return self._warn_at

    def _absentee(self) -> int | None:
        if not self._started:
            behind = self.pipeline.barrier.stragglers(self._pass)
            return next((member for member, has_started in behind if not has_started), None)
        producer, lanes = self._pass.producer, self._pass.lanes
        full = None if producer.ended else producer.router.full_lane(lanes)
        return lanes.index(full) if full is not None and full.state is EXPECTED else None


class _Wait:
    """One wait: its deadline, and the time that it takes."""

    __slots__ = ("_cursor", "_since", "_timed")

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._since: float | None = None
        self._timed: list[Lane] = []

    def deadline(self) -> float | None:
        """Count the time from now on, and return when to wake. Raise if the timeout has passed."""
        cursor = self._cursor
        if cursor._started and not self._timed:
            self._timed = list(cursor._lanes)
            for lane in reversed(self._timed):
                lane.begin_wait(self)
        timeout, is_fan = cursor.pipeline.options.timeout, len(cursor.pipeline.movers) > 1
        if timeout is None and not is_fan:
            return None
        now = perf_counter()
        if self._since is None:
            self._since, cursor._warn_at = now, cursor._warn_at if timeout else None
        elif timeout is not None and now >= self._since + timeout:
            raise Stalled(f"no batch came within {timeout} s; the pass is still open")
        deadlines = [cursor._watch_for_absentee(now)] if is_fan else []
        return min(deadlines if timeout is None else [*deadlines, self._since + timeout])

    def end(self) -> None:
        while self._timed:
            self._timed.pop().end_wait(self)
