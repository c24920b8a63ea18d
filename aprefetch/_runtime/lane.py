"""The queues between the producer and one consumer. Everything here runs under the feed's lock.

Invariant: `held` counts every batch that has been taken from the source for this lane, or is
being taken, and is neither delivered nor dropped. It never exceeds `max(depth, 1)`.
"""

from collections import deque
from time import perf_counter
from typing import Any

from .._device.mover import Mover
from .._device.ordering import Fence, Handover
from . import timeline
from .meter import Meter
from .options import Options
from .position import Mark
from .waiting import Condition


class Parcel:
    """A batch on its way, or the error that stands in its place."""

    __slots__ = ("batch", "nbytes", "mark", "fence", "error")

    def __init__(self, batch: Any, nbytes: int) -> None:
        self.batch = batch
        self.nbytes = nbytes
        self.mark: Mark | None = None
        self.fence: Fence | Handover | None = None
        self.error: BaseException | None = None

    def take_error(self) -> BaseException | None:
        error, self.error = self.error, None  # or its traceback would lead back to it
        return error


class End(Parcel):
    """Follows the last batch, with the error of the source or the device if there was one."""

    def __init__(self, error: BaseException | None, *, from_source: bool = True) -> None:
        super().__init__(None, 0)
        self.from_source = from_source
        self.error = error


class Port:
    """What one consumer keeps from pass to pass."""

    def __init__(self, name: str, mover: Mover) -> None:
        self.name = name
        self.mover = mover
        self.arrival = Condition()
        self.in_use: Fence | None = None  # the batch delivered last, until the next is asked for
        self.released: deque[Fence] = deque()  # earlier ones that the device may still be using


class Lane:
    def __init__(self, port: Port, meter: Meter, options: Options, room: Condition) -> None:
        self.port = port
        self.meter = meter
        self.staged: deque[Parcel] = deque()  # on the host, for the transfer thread
        self.moving = 0  # in that thread's hands
        self.ready: deque[Parcel] = deque()
        self.held = 0
        self.bytes = 0
        self.mark: Mark | None = None  # of the batch delivered last

        self.started = False  # its consumer has asked for a batch in this pass
        self.starved = False  # its consumer is waiting, and nothing is on its way
        self.parked = False  # its consumer has left, and the batches are kept for the next pass
        self.dropping = False  # its consumer has left, and the batches are not
        self.skipped = False  # some batch of the pass will never be delivered
        self.completed = False  # its consumer has seen the end, with no error

        on_cpu = port.mover.device.type == "cpu"
        has_work = not on_cpu or options.transform is not None
        self.needs_thread = has_work and not port.mover.moves_on_delivery
        self.has_thread = False
        self.work = Condition()  # wakes the transfer thread
        self._room = room  # wakes the producer
        self._depth = options.depth
        self._max_bytes = options.max_bytes or float("inf")

    def has_room(self) -> bool:
        if self.held:
            return self.dropping or (self.held < self._depth and self.bytes < self._max_bytes)
        return self._depth > 0 or self.starved

    def in_flight(self) -> int:
        """Count the delivered batches that the device may still be working on."""
        return len(self.port.released) + (self.port.in_use is not None)

    def put(self, parcel: Parcel) -> None:
        self.starved = False
        self.bytes += parcel.nbytes
        if self.dropping:
            self.drop(parcel)
            return
        if self.bytes > self.meter.peak_bytes:
            self.meter.peak_bytes = self.bytes
        if self.needs_thread:
            self.staged.append(parcel)
            self.work.notify()
        else:
            self.ready.append(parcel)
            self.port.arrival.notify()
        if timeline.recordings:
            self._record_level()

    def request(self) -> Condition | None:
        """Note that the consumer wants a batch. Return what to wait for, if none is ready."""
        port = self.port
        if self.meter.step.since:
            self.meter.step.stop()
        if port.in_use is not None:
            port.in_use.release()
            port.released.append(port.in_use)
            port.in_use = None
            self.work.notify()
        if self.ready:
            return None
        if not (self.starved or self.staged or self.moving):
            self.starved = True
            self._room.notify()
        return port.arrival

    def deliver(self) -> Parcel:
        """Hand over the next parcel, which is a batch."""
        parcel = self.ready[0]
        if parcel.fence is not None:
            parcel.fence.accept()
            if isinstance(parcel.fence, Fence):
                self.port.in_use = parcel.fence
        self.ready.popleft()
        self.held -= 1
        self.bytes -= parcel.nbytes
        self.mark = parcel.mark
        self.meter.count_delivery(parcel.nbytes)
        self._room.notify()
        if timeline.recordings:
            self._record_level()
        return parcel

    def drop(self, parcel: Parcel) -> None:
        parcel.take_error()
        if not isinstance(parcel, End):
            self.held -= 1
            self.bytes -= parcel.nbytes
            self.meter.dropped += 1
            self.skipped = True

    def discard(self) -> list[Parcel]:
        """Drop what is queued and all that follows. Return it, to be freed somewhere suitable."""
        self.parked, self.dropping, self.starved = False, True, False
        parcels = [*self.ready, *self.staged]
        self.ready.clear()
        self.staged.clear()
        for parcel in parcels:
            self.drop(parcel)
        self.work.notify()
        self._room.notify()
        return parcels

    def _record_level(self) -> None:
        queued = len(self.staged) + self.moving + len(self.ready)
        timeline.record(timeline.Level(self.port.name, perf_counter(), queued))
