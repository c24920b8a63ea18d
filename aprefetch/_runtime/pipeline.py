"""One reading of a source: its lanes and its threads. Methods run under the feed's lock.

Over a source that cannot start again, a pipeline outlasts its pass. The threads end, the batches
stay, and the next pass starts new threads.
"""

import contextlib
from _thread import LockType
from collections.abc import Callable
from typing import Any

from .lane import End, Lane, Port
from .meter import Meter, ProducerTimes
from .options import Options
from .position import Bookmark, Mark
from .producer import Producer, TaskProducer, ThreadProducer
from .router import ROUTERS
from .sources import is_one_shot, is_sync, yields_fresh_batches
from .threads import Crew
from .transfer import Transfer
from .waiting import Condition

_SLOW_TO_FREE = 4 * 2**20  # bytes


class Pipeline:
    def __init__(
        self,
        source: Any,
        options: Options,
        ports: list[Port],
        meters: list[Meter],
        lock: LockType,
        crew: Crew,
        bookmark: Bookmark,
    ) -> None:
        self.options = options
        self.lock = lock
        self.crew = crew
        self.bookmark = bookmark
        self.room = Condition()  # wakes the producer
        self.lanes = [Lane(*pair, options, self.room) for pair in zip(ports, meters, strict=True)]
        snapshot = options.snapshot
        if snapshot is None:
            snapshot = not yields_fresh_batches(source)
        self.router = ROUTERS[options.mode](self.lanes, options, snapshot)
        self.uses_gpu = any(port.mover.slots for port in ports)

        self.keeps_batches = is_one_shot(source)  # for the next pass, when a consumer leaves
        self.opened = False  # the source is its own iterator, and has been started
        self.ended = False  # the source has no more
        self.stopped = False
        self.producers: set[Producer] = set()  # the running one, and halted ones in a last fetch

    def start(self, source: Any, meters: list[Meter], times: ProducerTimes) -> None:
        self._halt(for_good=False)  # an absent member of a first_free fan may have kept it going
        for lane, meter in zip(self.lanes, meters, strict=True):
            was_dropping = lane.dropping
            lane.meter = meter
            lane.started = lane.parked = lane.dropping = lane.skipped = False
            if was_dropping and self.ended:
                lane.put(End(None))
            if lane.needs_thread and not lane.has_thread:
                transfer = Transfer(lane, self.options.transform, self.lock, self.room)
                self.crew.spawn(f"transfer to {lane.port.mover.device}", transfer.run)
                lane.has_thread = True
        if not self.ended:
            producer = ThreadProducer if is_sync(source) else TaskProducer
            self.producers.add(producer(self, source, times))

    def thread_setup(self) -> Callable[[], None]:
        movers = [lane.port.mover for lane in self.lanes]
        return max(movers, key=lambda mover: mover.slots is not None).thread_setup()

    def note_iterator(self, *, is_source: bool) -> None:
        self.opened = is_source
        self.keeps_batches &= is_source

    def end(self, error: BaseException | None) -> None:
        """Tell every lane that the source has no more."""
        self.router.drop_incomplete_round()
        if not (self.ended or self.stopped):
            self.ended = True
            for lane in self.lanes:
                lane.put(End(error))

    def leave(self, lane: Lane, *, at_end: bool) -> None:
        """Let a lane's consumer out of the pass."""
        if at_end:  # so the share of those who left early is not for the next pass either
            self.keeps_batches = False
            for other in self.lanes:
                if other.parked:
                    self._discard(other)
        if self.keeps_batches:
            lane.parked, lane.starved = True, False
            lane.work.notify()
            self.room.notify()
        else:
            self._discard(lane)
        if not self.is_attended():
            if self.keeps_batches:
                self._halt(for_good=False)
            else:
                self.stop()

    def is_attended(self) -> bool:
        return not all(lane.parked or lane.dropping for lane in self.lanes)

    def evict_if_in_the_way(self, parked: Lane) -> bool:
        """Give up a parked lane's batches if another lane's consumer is waiting for its room."""
        if in_the_way := any(lane.starved for lane in self.lanes):
            self._discard(parked)
        return in_the_way

    def stop(self) -> None:
        self.stopped, self.keeps_batches = True, False
        for lane in self.lanes:
            self._discard(lane)
        self.router.drop_incomplete_round()
        self._halt(for_good=True)

    def delivered_mark(self) -> Mark | None:
        """Return the latest mark up to which every batch has been delivered."""
        owed = [lane for lane in self.lanes if lane.held or lane.skipped or not self.ended]
        marks = [lane.mark for lane in owed or self.lanes]
        return (min if owed else max)(marks, key=lambda mark: mark.round if mark else -1)

    def _halt(self, *, for_good: bool) -> None:
        for producer in self.producers:
            producer.halt(for_good=for_good)

    def _discard(self, lane: Lane) -> None:
        parcels = lane.discard()
        if sum(parcel.nbytes for parcel in parcels) >= _SLOW_TO_FREE:
            free_elsewhere(self.crew, parcels)


def free_elsewhere(crew: Crew, garbage: list[Any]) -> None:
    """Empty a list on another thread, so that the loop does not wait for finalizers."""
    with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
        crew.spawn("clean-up", garbage.clear)
