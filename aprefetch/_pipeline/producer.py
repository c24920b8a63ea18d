"""Read one iterator over the source into the lanes.

This is what a fetch does, wherever it runs; `drivers.py` runs it on a thread, in a task, or on the
consumer's own thread. Over a source that cannot start again, a producer outlasts its pass, and the
next pass takes it on with its queues.

Invariant: the source is touched only between `enter()` and `rest()`, or in `close`. The producer
sets `_inside` before it looks whether it is wanted, and a consumer leaves before it looks at
`_inside`, so at least one of them sees the other.
"""

import contextlib
import inspect
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

from .._batch.tree import Flat, bytes_if_simple, flatten, opaque_values
from .._device.mover import Deferred
from .._errors import deliverable
from .._observe.timeline import watched
from .._sources import turns
from .._sources.position import Position
from .._sources.reader import END, Interrupted
from .._sources.source import Source
from .._sources.workers import workers_released
from .._sync.threads import Jobs
from .._sync.waiting import Condition, sleep
from .audience import Audience
from .lane import DROPPED, FINISHED, KEPT, OPEN, Lane, Mark, Parcel
from .options import Options, warn_of_coroutines
from .router import ROUTERS, Router

POLL = 1.0  # seconds between looks for a consumer whose finalizer was cut short by an exception


class Driver(Protocol):
    """What runs a producer."""

    def start(self) -> None:
        """Begin running. A second call does no harm."""

    def wake(self) -> None:
        """React to the producer's being done."""

    def is_alive(self) -> bool:
        """Tell whether it runs in the background, and has not ended."""

    def can_run(self) -> bool: ...


class Producer:
    """One reading of a source, from `iter()` to its end, its error or its being called off."""

    driver: Driver | None = None

    def __init__(
        self, source: Source, options: Options, start: Position, audience: Audience, jobs: Jobs
    ) -> None:
        self.source = source
        self.audience = audience
        self.stopped = False  # by closing
        self.ended = False  # no batch will follow those in the queues
        self.exhausted = False  # because the source ran out
        self.error: BaseException | None = None  # or because of this, until the pass is over
        self.last_mark: Mark | None = None
        self.opened = False
        self.reader = source.reader(self, jobs)
        self._options = options
        self._start = start
        self._count = start.batch
        self._first = True  # read
        self._inside = self._closing = self._closed = False
        snapshot = not source.fresh if options.snapshot is None else options.snapshot
        self.router = ROUTERS[options.mode](len(audience.lanes), options, snapshot)
        has_work = snapshot or options.checkpoint or options.keep_on_host
        self._may_relay = not has_work and type(self.router) is Router
        turns.enter(self, source.value)

    # Questions, which any thread may ask.

    def keeps(self) -> bool:
        """Tell whether a consumer that leaves will find its batches in the next pass."""
        finished = any(lane.state is FINISHED for lane in self.audience.lanes)
        return self.source.keeps and not (finished or self.stopped)

    def is_wanted(self) -> bool:
        return bool(self.audience.present) and not (self.ended or self.stopped)

    def is_over(self) -> bool:
        return self.stopped or not (self.audience.present or self.keeps())

    def is_done(self) -> bool:
        return self.ended or self.exhausted or self.is_over()

    def is_leaving(self) -> bool:
        if self._closed or self.driver is None or not self.driver.is_alive():
            return False
        return not self.is_wanted() if self._inside else self.opened and self.is_done()

    def can_run(self) -> bool:
        return self.driver is not None and self.driver.can_run()

    def delivery(self) -> Callable[[], tuple[int, bool]] | None:
        lane, *others = self.audience.lanes
        if others or self._options.checkpoint or self.source.keeps:  # a mark is of what was read
            return None
        return lambda: (lane.taken, lane.state is FINISHED)

    def blocker(self) -> Condition | None:
        """Return what the next fetch has to wait for, if anything."""
        if not self.opened:
            for earlier in turns.owners(self.source.value, before=self):
                if earlier.is_leaving() and earlier.can_run():
                    return turns.changed
        return None if self.may_fetch() else self.audience.room

    def may_fetch(self) -> bool:
        lanes = self.audience.lanes
        if not self.is_wanted() or self.router.full_lane(lanes) is not None:
            return False
        # A dropping lane always has room, and is struck off the audience only a moment later.
        return not all(map(Lane.is_dropping, lanes))

    def has_work(self) -> bool:
        return self.is_done() or self.blocker() is None or self.is_untidy()

    def is_untidy(self) -> bool:
        audience = self.audience
        if len(audience.present) == len(audience.lanes):
            return False
        return audience.has_garbage() or self._lane_in_the_way() is not None

    def may_exit(self) -> bool:
        """Tell whether nothing is left that would be slow for a consumer to free."""
        return self.is_over() or not any(map(Lane.is_slow_to_free, self.audience.lanes))

    # Orders, which any thread may give.

    def serve(self, audience: Audience) -> None:
        self.audience = audience

    def stop(self) -> None:
        self.stopped = True
        self.settle()

    def fail(self, error: BaseException) -> None:
        if not self.is_done():
            self.error = deliverable(error, "the source")
            self.finish()
            self.wake()

    def settle(self, *, slow_too: bool = False) -> None:
        """Draw the consequences of the lanes' states, and wake whoever they concern."""
        self.audience.discard(keeps=self.keeps(), slow_too=slow_too)
        if self.audience.was_cut_short():
            self.source.note_lost_batches(self)
        self.wake()

    def tidy(self) -> None:
        """Do, on one of our threads, what the consumers that have left did not."""
        audience = self.audience
        if self.source.is_abandoned():
            audience.leave(audience.lanes, DROPPED)
            self.stopped = True
        audience.leave(filter(Lane.is_deserted, audience.lanes), KEPT)
        if (lane := self._lane_in_the_way()) is not None:
            lane.leave(DROPPED)
        self.settle(slow_too=True)

    def wake(self) -> None:
        self.audience.room.notify()
        if not self.is_wanted():
            self.reader.interrupt(self.is_done())
        if self.is_done():
            turns.changed.notify()
            if self.is_over():
                self.error = None  # or its traceback would lead back to it
            if self.driver is not None:
                self.driver.wake()

    # The driver's steps.

    def enter(self) -> None:
        self._inside = True

    def rest(self) -> None:
        if not (self.is_wanted() or self.is_done()):
            self.source.leave()
        self._inside = False
        turns.changed.notify()

    def is_inside(self) -> bool:
        return self._inside

    def open(self) -> None:
        start = self._start
        if start.loaded and start.at == "last":  # this epoch comes once more, with no batches
            self.exhausted = True
            return self.finish()
        with self.audience.times.start_up:
            self.source.open(self.reader, start if self._options.checkpoint else None)
        self.opened = True
        return None

    def unless_abandoned(self) -> contextlib.suppress:
        """Ignore an error of the first read, if that is only to finish an abandoned epoch."""
        is_old = self._first and self._start.loaded and self._start.at == "abandoned"
        return contextlib.suppress(*[Exception] * is_old)

    def must_reopen(self, batch: Any) -> bool:
        """Look at what a read gave. After a load, the first may belong to the epoch before."""
        if not self._first:
            return False
        self._first = False
        self.source.check_for_lost_batches()
        is_old = self._start.loaded and self._start.at in ("end", "abandoned")
        return is_old and self.source.must_reopen(self._start, batch)

    def reopen(self, first: Any) -> None:
        self.source.before_reopening(self._start, first)
        self.reader.open(self.source.value)

    def mark(self) -> Mark | None:
        self._count += 1
        return Mark(self._count, self.source.save()) if self._options.checkpoint else None

    def fetch(self) -> None:
        """Read one batch from a sync source, and send it."""
        if not self.opened:
            return self.open()
        reader = self.reader
        with self.audience.times.fetch:
            batch = self._read_first() if self._first else reader.read()
            mark = None if batch is END else self.mark()
        return self._finish_fetch(batch, mark)

    def relay(self) -> None:
        """Fetch as `fetch` does, in fewer steps, for as long as batches need no work at all."""
        audience, router, read = self.audience, self.router, self.reader.read
        lane, watch = audience.lanes[0], audience.times.fetch
        if not (self._may_relay and audience.takes_as_is and lane.meter.batches) or self._first:
            return None

        def has_news() -> bool:
            return lane.has_room() or lane.state is not OPEN or self.ended or self.stopped

        while lane.state is OPEN and not (self.ended or self.stopped or watched()):
            if not lane.has_room():
                if sleep((audience.room,), has_news, perf_counter() + POLL, self.reader.bell):
                    continue
                return None
            watch.since = started = perf_counter()
            try:
                batch = read()
            finally:
                watch.since = 0.0
                watch.total += perf_counter() - started
            watch.batch += 1
            if (nbytes := bytes_if_simple(batch)) is None or self.audience is not audience:
                return self._finish_fetch(batch, None)
            parcel = Parcel(batch, nbytes)
            parcel.round = router.routed
            router.routed += 1
            lane.put(parcel, False)
        return None

    def send(self, batch: Any, flat: Flat | None, mark: Mark | None) -> None:
        router, audience = self.router, self.audience
        chosen = router.choose(audience.lanes)
        with audience.times.staging:
            flat = flat or flatten(batch)
            if not audience.times.staging.batch:
                audience.times.describe(flat.leaves)
                if any(map(inspect.iscoroutine, opaque_values(flat.spec))):
                    warn_of_coroutines("the source yields coroutines")
            parcels = router.stage(batch, flat, audience.lanes, chosen)
        self.last_mark = mark
        self._put(router.number(audience.lanes, chosen, parcels, mark))

    def handle(self, error: BaseException) -> None:
        """Deal with what a fetch raised: in the place of a batch, or as the end."""
        if isinstance(error, Interrupted):
            return
        survives = self.opened and isinstance(error, Exception) and self.reader.survives(error)
        with workers_released(error):
            if survives or (survives is None and self._options.after_error == "continue"):
                self._send_error(deliverable(error, "the source"))
            else:
                self.fail(error)

    def finish(self) -> None:
        self.router.drop_incomplete_round(self.audience.lanes)
        self.ended = True
        for lane in self.audience.lanes:
            lane.queue.arrival.notify()

    def close(self) -> None:
        """Get out of the source for good."""
        if self._closing:
            return
        try:
            self._closing = True
            with self.source.teardown_errors_as_warnings():
                self.reader.close()
        finally:
            self.settle()  # notes any lost batches, before the next reader looks
            if self.opened:
                self.source.leave()
            self._closed = True
            turns.changed.notify()

    def _finish_fetch(self, batch: Any, mark: Mark | None) -> None:
        if batch is not END:
            return self.send(batch, None, mark)
        self.exhausted = True
        self.close()  # first, so that the source is free once the consumer sees the end
        return self.finish()

    def _read_first(self) -> Any:
        batch = END
        with self.unless_abandoned():
            batch = self.reader.read()
        if not self.must_reopen(batch):
            return batch
        self.reader.close()
        self.reopen(batch)
        return self.reader.read()

    def _lane_in_the_way(self) -> Lane | None:
        """Return a lane whose kept batches block the fetch that another consumer waits for."""
        lanes = self.audience.lanes
        if self.ended or self._options.mode == "first_free" or not any(map(Lane.is_starved, lanes)):
            return None
        full = self.router.full_lane(lanes)
        return full if full is not None and full.state is KEPT else None

    def _send_error(self, error: BaseException) -> None:
        self._count += 1
        chosen = self.router.choose(self.audience.lanes)
        parcels = [Parcel(None, 0) for _ in chosen]
        for parcel in parcels:
            parcel.error = error
        if len(chosen) == 1:  # the next batch takes its turn
            self._put([(chosen[0], parcels[0])])
        else:
            self._put(self.router.number(self.audience.lanes, chosen, parcels, None))

    def _put(self, parcels: list[tuple[int, Parcel]]) -> None:
        audience = self.audience
        for member, parcel in parcels:
            parcel.late = audience.moves_late or type(parcel.batch) is Deferred
            audience.lanes[member].put(parcel, audience.transfers[member])
