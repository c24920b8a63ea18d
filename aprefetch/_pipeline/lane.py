"""One consumer's share of one pass, and the queue that its batches wait in.

A signal handler may run between any two lines of the consumer's code, and may raise, or call back
into the stream. So the consumer takes no lock here. Each change is one assignment or one deque
operation, followed by a wake-up; and each wait begins by waking the stages behind it, which repairs
a wake-up that an exception has cut off.

Invariant: a batch is in `staged`, with the transfer thread (`moving`), or in `ready`, and is
counted in the next place before it leaves the last. The producer fetches only while `held()` is
under the depth, so with the fetch in progress it never exceeds `max(depth, 1)`.
"""

import contextlib
import enum
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from .._batch.strays import Stray
from .._device.mover import Mover
from .._device.ordering import Fence, Handover
from .._observe import timeline
from .._observe.meter import Meter
from .._sources.reader import Receipt
from .._sync.overlap import Guard, current_guard
from .._sync.waiting import Condition
from .options import Options

_SLOW_TO_FREE = 4 * 2**20  # bytes; more than this is not freed on the consumer's thread


class Mark(NamedTuple):
    """The source's state after one batch."""

    batch: int  # how many the source had given in its epoch
    state: Any


class Parcel:
    """A batch on its way, or the error that stands in its place."""

    __slots__ = (
        "batch",
        "nbytes",
        "round",
        "marks",
        "offset",
        "late",
        "fence",
        "error",
        "fatal",
        "stray",
        "receipt",
    )

    def __init__(self, batch: Any, nbytes: int) -> None:
        self.batch = batch
        self.nbytes = nbytes
        self.round: int | None = None  # None for a fetch's error, which belongs to no round
        self.marks: list[Mark] | None = None  # of the round's batches so far, shared by its parcels
        self.offset = 0  # the bytes ever put in the queue, up to and including this
        self.late = False  # it is moved and transformed as it is delivered
        self.fence: Fence | Handover | None = None
        self.error: BaseException | None = None
        self.fatal = False  # the error ends the consumer's pass
        self.stray: Stray | None = None
        self.receipt: Receipt | None = None


class BatchQueue:
    """The batches read for one consumer. A source that cannot start again hands it on."""

    def __init__(self, room: Condition) -> None:
        self.staged: deque[Parcel] = deque()  # on the host, for the transfer thread
        self.moving = False
        self.ready: deque[Parcel] = deque()
        self.added = 0
        self.bytes_in = self.bytes_out = 0
        self.round_gone = -1  # the latest to have been delivered or dropped
        self.room = room  # wakes the producer
        self.work = Condition()  # wakes the transfer thread
        self.arrival = Condition()  # wakes the consumer

    def held(self) -> int:
        return len(self.staged) + self.moving + len(self.ready)

    def nbytes(self) -> int:
        return self.bytes_in - self.bytes_out

    def forget_rounds(self) -> None:
        self.round_gone = -1


class Standing(enum.Enum):
    """Where a lane's consumer stands. A lane only moves down this list."""

    EXPECTED = "has not asked for a batch yet"
    OPEN = "is reading"
    KEPT = "has left, and its batches wait for its next pass"
    DROPPED = "has left, and its batches are discarded"
    FINISHED = "has seen the source's end"


EXPECTED, OPEN, KEPT, DROPPED, FINISHED = Standing


class Lane:
    """One consumer's part in one pass. Only these methods change it."""

    def __init__(self, mover: Mover, options: Options, queue: BatchQueue, meter: Meter) -> None:
        self.mover = mover
        self.queue = queue
        self.meter = meter
        self.state = EXPECTED
        self.holder: Callable[[], object] | None = None  # a weak reference to the user's iterator
        self.waits: dict[object, Guard | None] = {}  # those going on, with their threads' guards
        self.taken = 0  # parcels, whether batches or errors
        self.last: tuple[int, list[Mark]] | None = None  # the round and marks delivered last
        self.skipped = False  # some batch of the pass will never be delivered
        self.overtaken = False  # the next pass began before its consumer came
        self._asked_for = 0  # the parcel, by `queue.added`, that the consumer is waiting for
        self._depth = options.depth
        self._max_bytes = options.max_bytes or float("inf")

    def is_attended(self) -> bool:
        return self.state is OPEN or self.state is EXPECTED

    def is_dropping(self) -> bool:
        return self.state is DROPPED or self.state is FINISHED

    def is_deserted(self) -> bool:
        """Tell whether the user's iterator has gone without leaving."""
        return self.is_attended() and self.holder is not None and self.holder() is None

    def is_owed(self) -> bool:
        """Tell whether some batch that was read for the lane has not been delivered."""
        return bool(self.queue.held()) or self.skipped

    def is_slow_to_free(self) -> bool:
        return self.queue.nbytes() >= _SLOW_TO_FREE

    def head(self) -> Parcel | None:
        with contextlib.suppress(IndexError):
            return self.queue.ready[0]
        return None

    def leftovers(self) -> BatchQueue:
        """Return the queue for the next pass. A dropped lane's may still be being emptied."""
        if self.state is KEPT:
            return self.queue
        fresh = BatchQueue(self.queue.room)
        fresh.round_gone, fresh.work = self.queue.round_gone, self.queue.work
        return fresh

    def is_starved(self) -> bool:
        """Tell whether the consumer has asked for a batch, and none is on its way."""
        return self._asked_for > self.queue.added and self.state is OPEN

    def has_room(self) -> bool:
        queue = self.queue
        if held := len(queue.staged) + queue.moving + len(queue.ready):
            fits = held < self._depth and queue.bytes_in - queue.bytes_out < self._max_bytes
            return fits or self.is_dropping()
        return self._depth > 0 or self.is_starved()

    # Transitions.

    def hold(self, holder: Callable[[], object]) -> None:
        self.holder = holder

    def begin(self, queue: BatchQueue) -> None:
        self.queue = queue
        self.meter.begin()

    def overtake(self) -> None:
        self.overtaken = True

    def disown(self) -> None:
        self.state, self.queue = DROPPED, BatchQueue(Condition())

    def open(self) -> None:
        self.state = OPEN if self.state is EXPECTED else self.state  # one step, for `close`'s sake

    def leave(self, state: Standing) -> None:
        if self.is_attended() or (self.state is KEPT and state is DROPPED):
            self.state = state
        self.meter.end()
        self.queue.arrival.notify()
        self.queue.work.notify()

    # The producer's and the transfer thread's side.

    def put(self, parcel: Parcel, for_transfer: bool) -> None:
        queue = self.queue
        parcel.offset = queue.bytes_in = queue.bytes_in + parcel.nbytes
        if (nbytes := parcel.offset - queue.bytes_out) > self.meter.peak_bytes:
            self.meter.peak_bytes = nbytes
        (queue.staged if for_transfer else queue.ready).append(parcel)
        queue.added += 1
        if for_transfer:
            queue.work.notify()
        if not (for_transfer and self._depth):  # with no depth, a request may have been miscounted
            queue.arrival.notify()
        if self.state is not OPEN and self.is_dropping():
            self.discard()
        if timeline.recordings:
            self._record_level()

    def pass_over(self, number: int) -> None:
        """Count a batch that was read for this lane, and never put in its queue."""
        self.meter.dropped += 1
        if self.is_dropping():
            self.skipped, self.queue.round_gone = True, number

    def leave_out(self, number: int, marks: list[Mark] | None) -> None:
        """Go past a round that the consumer had before its state was saved."""
        self.queue.round_gone = number
        if marks is not None:
            self.last = number, marks

    def start_moving(self) -> Parcel | None:
        self.queue.moving = True
        with contextlib.suppress(IndexError):
            return self.queue.staged.popleft()
        self.queue.moving = False
        return None

    def finish_moving(self, parcel: Parcel) -> None:
        queue = self.queue
        queue.ready.append(parcel)
        queue.moving = False
        queue.arrival.notify()
        queue.room.notify()  # the producer may have counted the batch twice

    def discard(self) -> None:
        """Drop what is queued. Any thread may."""
        for parcels in (self.queue.ready, self.queue.staged):
            while parcels:
                self.skipped = True  # first, so that a checkpoint never sees the lane as even
                with contextlib.suppress(IndexError):
                    self.drop(parcels.popleft())

    def drop(self, parcel: Parcel) -> None:
        """Count a parcel that has left the queue, and will never be delivered."""
        self.skipped = True
        self.meter.dropped += parcel.round is not None
        parcel.error = None  # or its traceback would lead back to it
        if parcel.receipt is not None:
            parcel.receipt.dropped()
        self.queue.bytes_out = max(self.queue.bytes_out, parcel.offset)
        self.queue.round_gone = max(
            self.queue.round_gone, -1 if parcel.round is None else parcel.round
        )

    # The consumer's side.

    def release(self) -> None:
        """Note that the consumer has done with its last batch."""
        if self.meter.step.since:
            self.meter.step.stop()
        if self.mover.slots and self.mover.release():
            self.queue.work.notify()

    def ask(self) -> None:
        """Note that the consumer is about to wait."""
        queue = self.queue
        added = queue.added  # read first, so that a batch that arrives now is not asked for twice
        if not queue.held():
            self._asked_for = added + 1
        queue.room.notify()
        queue.work.notify()

    def begin_wait(self, wait: object) -> None:
        self.meter.begin_wait(wait)
        self.waits[wait] = current_guard()
        self.queue.room.notify()

    def end_wait(self, wait: object) -> None:
        self.waits.pop(wait, None)
        self.meter.end_wait(wait)

    def take(self) -> Parcel | None:
        queue = self.queue
        if not queue.ready:
            return None
        try:
            parcel = queue.ready.popleft()
        except IndexError:  # another thread that shares the iterator has just taken it
            return None
        queue.bytes_out = parcel.offset
        if parcel.round is not None:
            queue.round_gone = parcel.round
        self.taken += 1
        if queue.room.waiters:
            queue.room.notify()
        if timeline.recordings:
            self._record_level()
        return parcel

    def deliver(self, parcel: Parcel) -> Any:
        if parcel.fence is not None:
            self.mover.deliver(parcel.fence)
        self.meter.count_delivery(parcel.nbytes)
        if parcel.receipt is not None:
            parcel.receipt.delivered()
        if parcel.marks is not None:
            self.last = parcel.round or 0, parcel.marks
        return parcel.batch

    def skip(self, parcel: Parcel) -> None:
        """Go on past a parcel that was taken, and is not delivered."""
        self.meter.dropped += parcel.round is not None
        if parcel.receipt is not None:
            parcel.receipt.dropped()
        parcel.error = None
        if parcel.marks is not None:
            self.last = parcel.round or 0, parcel.marks

    def put_back(self, parcel: Parcel) -> None:
        self.queue.ready.appendleft(parcel)

    def _record_level(self) -> None:
        timeline.record(timeline.Level(self.meter.name, perf_counter(), self.queue.held()))
