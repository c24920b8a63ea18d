"""A source and its consumers, from pass to pass. A `stream` is a feed with one member."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from .._device.cuda import make_mover
from . import process
from .lane import Lane, Port
from .meter import Meter, ProducerTimes
from .options import Options
from .pipeline import Pipeline, free_elsewhere
from .position import Bookmark, Position
from .sources import is_one_shot, may_own_workers, set_epoch
from .threads import Crew, Job
from .waiting import call_from_finalizer

_serial = itertools.count(1)
_inherited: list[Any] = []  # freeing these in a forked child would stop the parent's workers


class Seat:
    """One member's place in one pass."""

    __slots__ = ("member", "number", "asked", "lane", "left", "finished")

    def __init__(self, member: int, number: int, *, left: bool = False) -> None:
        self.member = member
        self.number = number  # of the pass
        self.asked = False
        self.lane: Lane | None = None  # while the member is in the running pass
        self.left = left
        self.finished = False  # it left at the end of the batches, or at an error


class Feed:
    def __init__(self, source: Any, devices: Sequence[torch.device], options: Options) -> None:
        self.source = source
        self.options = options
        self.lock = threading.Lock()
        self.bookmark = Bookmark()
        self._name = f"stream {next(_serial)}"
        self.ports = [
            Port(
                f"{self._name}{f'[{member}]' * (len(devices) > 1)} ({device})",
                make_mover(device, copy_streams=options.copy_streams, pin=options.pin),
            )
            for member, device in enumerate(devices)
        ]
        self.meters = self._new_meters()
        for meter in self.meters:
            meter.ended = meter.started
        self._seats = [Seat(member, 0, left=True) for member in range(len(devices))]
        self._number = 0  # of the latest pass to have begun
        self._pipeline: Pipeline | None = None
        self._crew = Crew()
        process.residents.add(self)

    # These take the lock.

    def take_seats(self, members: Sequence[int]) -> list[Seat]:
        """Put some members in their next pass, which ends their part in the one before."""
        with self.lock:
            # An iterator that was never used gives up its place: tqdm makes one and sets it aside.
            old = [self._seats[member] for member in members]
            number = max(seat.number + (seat.asked or seat.left) for seat in old)
            for seat in old:
                if seat.number < number:
                    self.leave(seat)
                seat.left = True
                self._seats[seat.member] = Seat(seat.member, number)
            return [self._seats[member] for member in members]

    def leave_seats(self, seats: Sequence[Seat]) -> list[Job]:
        """Take members out of their pass. If they were the last, return the clean-up jobs."""
        with self.lock:
            for seat in seats:
                self.leave(seat)
            pipeline = self._pipeline
            if pipeline is not None and pipeline.is_attended():
                return []
            paused = pipeline is not None and not pipeline.stopped
            return [job for job in self._crew.jobs() if job.thread or not paused]

    def leave_as(self, member: int) -> list[Job]:
        """Take a member out of the pass that it is in, or that the others expect it in."""
        with self.lock:
            expected_in = max(1, *(seat.number for seat in self._seats))
            if self._seats[member].left and self._seats[member].number < expected_in:
                self._seats[member] = Seat(member, self._seats[member].number + 1)
        return self.leave_seats([self._seats[member]])

    def close(self) -> list[Job]:
        with self.lock:
            self._end_pass()
            if self._pipeline is not None:
                self._pipeline.stop()
            return self._crew.jobs()

    def begin_epoch(self, epoch: int) -> None:
        with self.lock:
            self._end_pass()
            if self._pipeline is None or not self._pipeline.keeps_batches:
                self._retire_pipeline()
            position = self.bookmark.position
            if epoch != position.epoch and not is_one_shot(self.source):
                position = position.for_new_pass()
            self.bookmark.position = position._replace(epoch=epoch)
            self.bookmark.epoch_was_set = True
        set_epoch(self.source, epoch)

    def position(self) -> Position:
        with self.lock:
            position = self._position()
        if position.at == "start" and position.state is None:
            return position._replace(state=self.bookmark.initial_state(self.source))
        return position

    def restore(self, position: Position) -> None:
        """Load a position. The caller has closed the feed, and waited for that."""
        if any(job.thread for job in self._crew.jobs()):
            raise RuntimeError("cannot load a state while the last pass is stuck in the source")
        self.bookmark.load(self.source, position)
        with self.lock:
            self._pipeline = None

    def abandon(self) -> None:
        """Clean up once no user can reach this feed."""
        source, self.source = [self.source], None
        was_read = self._pipeline is not None
        self.close()
        if was_read and may_own_workers(source[0]):
            free_elsewhere(self._crew, source)

    def _abort(self) -> None:
        self.close()

    def _in_forked_child(self) -> None:
        _inherited.append((self._pipeline, self.source))
        self.lock, self._crew, self._pipeline = threading.Lock(), Crew(), None
        for port in self.ports:
            port.arrival.waiters.clear()
        for seat in self._seats:
            seat.lane, seat.left = None, True

    # These run under the lock.

    def admit(self, seat: Seat) -> None:
        """Give a seat its lane, unless the pass before is still going on."""
        seat.asked = True
        if seat.number > self._number:
            if self._stragglers(seat.number):
                return
            self._begin_pass(seat.number)
        if seat.number < self._number or self._pipeline is None:  # first_free went on without it
            seat.left = seat.finished = True
            return
        seat.lane = self._pipeline.lanes[seat.member]
        seat.lane.started = True
        if self.options.transform is not None:  # it may read tensors that the consumer has made
            seat.lane.port.mover.catch_up()
        self._pipeline.room.notify()

    def leave(self, seat: Seat, *, at_end: bool = False) -> None:
        if seat.left:
            return
        seat.left, seat.lane = True, None
        if seat.number == self._number and self._pipeline is not None:
            self.meters[seat.member].end()
            self._pipeline.leave(self._pipeline.lanes[seat.member], at_end=at_end)
        for other in self._seats:  # its own waiters, and those waiting for the next pass
            if other.lane is None:
                self.ports[other.member].arrival.notify()

    def absentee(self, seat: Seat) -> int | None:
        """Return a member that never started, and that this seat's wait depends on."""
        if seat.lane is None:
            behind = self._stragglers(seat.number)
            return next((s.member for s in behind if s.left or not s.asked), None)
        full = self._pipeline and not self._pipeline.ended and self._pipeline.router.full_lane()
        if full and not full.started:
            return self.ports.index(full.port)
        return None

    def _stragglers(self, number: int) -> list[Seat]:
        """Return the seats of the members that have not done with the pass before `number`."""
        behind = [seat for seat in self._seats if seat.number + seat.left < number]
        if self.options.mode == "first_free":
            return [seat for seat in behind if seat.lane is not None]
        return behind

    def _begin_pass(self, number: int) -> None:
        if self._pipeline is not None and not self._pipeline.keeps_batches:
            self._retire_pipeline()
        self._number = number
        self.meters = self._new_meters()
        pipeline = self._pipeline = self._pipeline or Pipeline(
            self.source, self.options, self.ports, self.meters, self.lock, self._crew, self.bookmark
        )
        try:
            pipeline.start(self.source, self.meters, self.meters[0].producer)
        except BaseException:
            self._end_pass()
            raise
        for seat in self._seats:
            if seat.number + seat.left > number:
                self.meters[seat.member].end()
                pipeline.leave(pipeline.lanes[seat.member], at_end=False)

    def _end_pass(self) -> None:
        """End every member's pass, begun or not, and bring their counts level."""
        number = max(seat.number for seat in self._seats)
        for seat in self._seats:
            self.leave(seat)
            if seat.number < number:
                self._seats[seat.member] = Seat(seat.member, number, left=True)
        if self._pipeline is not None:
            for lane in self._pipeline.lanes:
                lane.meter.end()
                if not (lane.parked or lane.dropping):
                    self._pipeline.leave(lane, at_end=False)

    def _retire_pipeline(self) -> None:
        if self._pipeline is not None:
            self._pipeline.stop()
            position = self._position()
            keeps_place = is_one_shot(self.source)
            self.bookmark.position = position if keeps_place else position.for_new_pass()
            self._pipeline = None

    def _position(self) -> Position:
        base, pipeline = self.bookmark.position, self._pipeline
        if pipeline is None:
            return base
        if all(lane.completed for lane in pipeline.lanes):
            if (last := pipeline.router.last_mark) is None:
                return base.for_new_pass()._replace(epoch=base.epoch + 1)
            return Position(base.epoch + 1, "end", last.state)
        mark = pipeline.delivered_mark()
        return base if mark is None else Position(base.epoch, "middle", mark.state)

    def _new_meters(self) -> list[Meter]:
        times = ProducerTimes(self._name)
        return [Meter(port.name, times) for port in self.ports]


class Keeper:
    """Held by everything that a user holds, and by no thread, so its end is the feed's."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    def __del__(self) -> None:
        call_from_finalizer(self.feed.lock, self.feed.abandon)
