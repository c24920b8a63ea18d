"""Read one iterator over the source into the lanes.

This is what a fetch does, wherever it runs; a driver runs it on a thread, in a task, or on the
consumer's own thread. Over a source that cannot start again, a producer outlasts its pass, and the
next pass takes it on with its queues and threads.

Invariant: the source is touched only inside `working()`, or in `close`. The producer sets `_inside`
before it looks whether it is wanted, and a consumer leaves before it looks at `_inside`, so at
least one of them sees the other.
"""

import contextlib
import enum
import inspect
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol
from weakref import proxy, ref

from .._batch.normalize import Normalize
from .._batch.tree import Flat, flatten, opaque_values
from .._device.mover import Deferred
from .._errors import deliverable
from .._sources import turns
from .._sources.bookmark import Bookmark
from .._sources.reader import END, Interrupted
from .._sources.source import Reading
from .._sources.steward import Steward
from .._sources.workers import workers_released
from .._sync.overlap import CannotHold, Guard, Halted, Pause, Trust
from .._sync.threads import Job, Jobs
from .._sync.waiting import Condition
from .audience import Audience
from .lane import DROPPED, FINISHED, KEPT, Lane, Mark, Parcel
from .options import AWAIT_REMEDY, Options
from .router import ROUTERS
from .waits import SourceTurns

POLL = 1.0  # seconds between looks for a consumer whose finalizer was cut short by an exception
_UNGUARDED = contextlib.nullcontext()


class Driver(Protocol):
    """What runs a producer. The awaits of a sync source's driver never suspend."""

    job: Job | None
    is_beside_the_step: bool

    def start(self) -> None:
        """Begin running. A second call does no harm."""

    def wake(self) -> None:
        """React to the producer's being done."""

    def is_alive(self) -> bool:
        """Tell whether it runs in the background, and has not ended."""

    def can_run(self) -> bool: ...

    async def read(self, producer: "Producer") -> Any: ...

    async def close_reader(self, producer: "Producer") -> None: ...

    async def send(self, producer: "Producer", batch: Any, mark: Mark | None) -> None: ...


class Stage(enum.Enum):
    """How far the reader has got. Only the driver moves it, and only down this list."""

    UNOPENED = enum.auto()
    OPENED = enum.auto()
    READING = enum.auto()
    CLOSING = enum.auto()
    CLOSED = enum.auto()


UNOPENED, OPENED, READING, CLOSING, CLOSED = Stage


class Producer:
    """One reading of a source, from `iter()` to its end, its error or its being called off."""

    driver: Driver | None = None

    def __init__(
        self, steward: Steward, options: Options, start: Bookmark, audience: Audience, jobs: Jobs
    ) -> None:
        source, forced = steward.source, options.force_overlap
        self.steward = steward
        self.audience = audience
        self.stage = UNOPENED
        self.stopped = False  # by closing
        self.ended = False  # no batch will follow those in the queues
        self.exhausted = False  # because the source ran out
        self.error: BaseException | None = None  # or because of this, until the pass is over
        self.last_mark: Mark | None = None
        self.pauses: deque[Pause] = deque()  # for a waiting consumer to take
        self.transfers: dict[int, Job] = {}  # by member
        trust = Trust("the source", known=source.is_harmless, forced=forced)
        self.guard = Guard(trust, SourceTurns(proxy(self)))
        is_ours = type(options.transform) is Normalize
        self.transform_trust = Trust("the transform", forced=forced or is_ours)
        to_gpu = options.pin and all(lane.mover.device.type == "cuda" for lane in audience.lanes)
        self.reader = source.reader(Reading(self, jobs, to_gpu, (trust, self.transform_trust)))
        is_safe = source.fresh and not (source.lends and options.transform is not None)
        snapshot = not is_safe if options.snapshot is None else options.snapshot
        self.router = ROUTERS[options.mode](len(audience.lanes), options, snapshot, start.ahead)
        self._options = options
        self._start = start
        self._count = start.batch
        self._inside = self._has_noted_loss = False
        turns.enter(self, source.value)

    # Questions, which any thread may ask.

    def was_opened(self) -> bool:
        return self.stage is not UNOPENED

    def keeps(self) -> bool:
        """Tell whether a consumer that leaves will find its batches in the next pass."""
        finished = any(lane.state is FINISHED for lane in self.audience.lanes)
        return self.steward.keeps and not (finished or self.stopped)

    def keeps_batches(self) -> bool:
        is_paused = not self.audience.present and self.keeps()
        return is_paused and (self._inside or any(map(Lane.is_owed, self.audience.lanes)))

    def is_wanted(self) -> bool:
        return bool(self.audience.present) and not (self.ended or self.stopped)

    def is_over(self) -> bool:
        return self.stopped or not (self.audience.present or self.keeps())

    def is_done(self) -> bool:
        return self.ended or self.exhausted or self.is_over()

    def is_leaving(self) -> bool:
        if self.stage is CLOSED or self.driver is None or not self.driver.is_alive():
            return False
        return not self.is_wanted() if self._inside else self.was_opened() and self.is_done()

    def can_run(self) -> bool:
        if self.guard.is_parked and not self.is_done():
            return False
        return self.driver is not None and self.driver.can_run()

    def delivery(self) -> Callable[[], tuple[int, bool]] | None:
        lane, *others = self.audience.lanes
        if others or self.steward.keeps or self._outer() is not None:
            return None
        return lambda: (lane.taken, lane.state is FINISHED)

    def _outer(self) -> turns.ReadAhead | None:
        """Call this where the source is read. Return the pipeline that reads this one ahead."""
        reader = turns.read_ahead_by.get()
        return reader.outer if reader and reader.pipeline == id(self.steward) else reader

    def _announce(self) -> None:
        """Let a loader anywhere under the source know that its batches wait in our queues."""
        outer, lanes = self._outer(), [ref(lane) for lane in self.audience.lanes]

        def is_drained() -> bool:
            states = (getattr(lane(), "state", FINISHED) for lane in lanes)
            return all(s is FINISHED for s in states) and (outer is None or outer.is_drained())

        turns.read_ahead_by.set(turns.ReadAhead(id(self.steward), is_drained, outer))

    def blocker(self) -> Condition | None:
        """Return what the next fetch has to wait for, if anything."""
        if self.stage is UNOPENED:
            if any(each.is_leaving() and each.can_run() for each in self._earlier_readers()):
                return turns.changed
            if not self.audience.was_asked:  # the consumer waits only for `iter()`
                return None if self.is_wanted() and self._may_call() else self.audience.room
        return None if self.may_fetch() else self.audience.room

    def may_fetch(self) -> bool:
        audience = self.audience
        if not (self.is_wanted() and audience.was_asked):
            return False
        lanes = audience.lanes
        # A dropping lane always has room, and is struck off the audience only a moment later.
        if self.router.full_lane(lanes) is not None or all(map(Lane.is_dropping, lanes)):
            return False
        return self._may_call() and self.reader.may_read()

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
        if self.is_over():
            self.reader.recall()
        self.audience.discard(keeps=self.keeps(), slow_too=slow_too)
        self._note_loss()
        self.wake()

    def tidy(self) -> None:
        """Do, on one of our threads, what the consumers that have left did not."""
        audience = self.audience
        if self.steward.is_abandoned():
            audience.leave(audience.lanes, DROPPED)
            self.stopped = True
        audience.leave(filter(Lane.is_deserted, audience.lanes), KEPT)
        if (lane := self._lane_in_the_way()) is not None:
            lane.leave(DROPPED)
        self.settle(slow_too=True)

    def wake(self) -> None:
        self.audience.wake()
        if not self.is_wanted():
            self.reader.interrupt(self.is_done())
        if self.is_done():
            turns.changed.notify()
            if self.is_over():
                self.error = None  # or its traceback would lead back to it
            if self.driver is not None:
                self.driver.wake()

    # The driver's steps.

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        try:
            self._inside = True
            yield
        finally:
            if not (self.is_wanted() or self.is_done()):
                self.steward.leave()
            self._inside = False
            turns.changed.notify()

    def is_inside(self) -> bool:
        return self._inside

    async def fetch(self, driver: Driver) -> None:
        """Open the source, or read one batch from it and send that."""
        if self.stage is UNOPENED:
            if self._options.depth:  # so it has a context of its own
                self._announce()
            with self.guard.starting() if driver.is_beside_the_step else _UNGUARDED:
                return self._open()
        with self.audience.times.fetch, self.guard if driver.is_beside_the_step else _UNGUARDED:
            batch = await (driver.read(self) if self.stage is READING else self._read_first(driver))
            self._count += batch is not END
            wants_mark = self._options.checkpoint and batch is not END
            mark = Mark(self._count, self.steward.source.save()) if wants_mark else None
        if batch is not END:
            return await driver.send(self, batch, mark)
        self.exhausted = True
        await self.close(driver)  # first, so that the source is free once the consumer sees the end
        return self.finish()

    def send(self, batch: Any, flat: Flat | None, mark: Mark | None) -> None:
        router, audience = self.router, self.audience
        chosen = router.choose(audience.lanes)
        with audience.times.staging:
            flat = flat or flatten(batch)
            if flat.has_objects:
                _refuse_coroutines(flat)
            if not audience.times.staging.batch:
                audience.times.describe(flat.leaves)
            parcels = router.stage(batch, flat, audience.lanes, chosen)
        self.last_mark = mark
        if (receipt := self.reader.receipt) is not None:
            for parcel in filter(None, parcels):
                parcel.receipt, receipt.holders = receipt, receipt.holders + 1
            if not (receipt.holders or self.is_over()):
                receipt.failed()
        self._put(router.number(audience.lanes, chosen, parcels, mark))

    def handle(self, error: BaseException) -> None:
        """Deal with what a fetch raised: in the place of a batch, or as the end."""
        if isinstance(error, Halted):
            self.steward.note_lost_batches()
        if isinstance(error, Interrupted | Halted):
            return
        if self.reader.receipt is not None:
            self.reader.receipt.failed()
        may_go_on = isinstance(error, Exception) and not isinstance(error, CannotHold)
        survives = self.was_opened() and may_go_on and self.reader.survives(error)  # type: ignore[arg-type]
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

    async def close(self, driver: Driver) -> None:
        """Get out of the source for good."""
        if self.stage in (CLOSING, CLOSED):
            return
        was_opened = self.was_opened()
        try:
            self.stage = CLOSING
            await driver.close_reader(self)
        except Exception as error:  # the pass is over, so there is no consumer to raise it in
            message = f"closing the source's iterator raised {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        finally:
            self._note_loss()  # before the next reader looks
            if was_opened:
                self.steward.leave()
            self.stage = CLOSED
            turns.changed.notify()

    def _may_call(self) -> bool:
        driver = self.driver
        return driver is None or not driver.is_beside_the_step or self.guard.may_call()

    def _earlier_readers(self) -> list[turns.Owner]:
        return turns.owners(self.steward.source.value, before=self)

    def _open(self) -> None:
        start = self._start
        if start.loaded and start.at == "last":  # this epoch comes once more, with no batches
            self.exhausted = True
            return self.finish()
        if any(each.keeps_batches() for each in self._earlier_readers()):
            self.steward.refuse_gap()
        with self.audience.times.start_up:
            self.steward.open(self.reader, start if self._options.checkpoint else None)
        self.stage = OPENED
        return self.audience.lanes[0].queue.arrival.notify()

    async def _read_first(self, driver: Driver) -> Any:
        """After a load, the first read may belong to the epoch before."""
        resumer, batch, self.stage = self.steward.resumer, END, READING
        with contextlib.suppress(*[Exception] * resumer.finishes_abandoned_epoch()):
            batch = await driver.read(self)
        if not resumer.must_reopen(batch):
            return batch
        await driver.close_reader(self)
        resumer.reopen(self.reader, batch)
        return await driver.read(self)

    def _note_loss(self) -> None:
        if not self._has_noted_loss and self.audience.was_cut_short():
            self._has_noted_loss = True
            self.steward.note_lost_batches()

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


def _refuse_coroutines(flat: Flat) -> None:
    if coroutines := list(filter(inspect.iscoroutine, opaque_values(flat.spec))):
        for coroutine in coroutines:
            coroutine.close()
        raise TypeError(f"the source yields coroutines, {AWAIT_REMEDY}")
