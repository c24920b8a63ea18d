"""When it is the turn of a source, or of a transform: the moment of its call in the plain loop.

Each test reads the queues first and the wait last. A consumer ends its wait before it takes a
batch, so a wait that is seen after an empty queue is a wait for the next one.
"""

from typing import Any

from .._sources import turns
from .._sync.overlap import Guard, Pause
from .._sync.waiting import Condition
from .lane import Lane


class _Consumers:
    """The consumers of a producer's current pass."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer

    def is_single(self) -> bool:
        return bool(self._producer.audience.together)

    def changed(self) -> Condition:
        room: Condition = self._producer.audience.room
        return room

    def outer(self) -> Guard | None:
        waits = (list(lane.waits.values()) for lane in self._producer.audience.lanes)
        return next((guard for each in waits for guard in each), None)

    def request(self, pause: Pause) -> None:
        self._producer.pauses.append(pause)
        for lane in self._producer.audience.lanes:
            lane.queue.arrival.notify()

    def note_parking(self) -> None:
        turns.changed.notify()


class SourceTurns(_Consumers):
    """A fetch comes once all earlier batches have been transformed, and its own is waited for."""

    def turn(self) -> object | None:
        producer = self._producer
        audience = producer.audience
        lanes = audience.lanes
        if not producer.was_opened():
            return _wait_of(lanes)
        if audience.together:
            if any(map(_is_being_moved, lanes)):
                return None
            if all(lanes[member].queue.held() for member in producer.router.choose(lanes)):
                return None
        return _wait_of(lanes) if audience.was_asked else None

    def is_gone(self) -> bool:
        return bool(self._producer.is_done())


class TransformTurns(_Consumers):
    """A transform comes once its batch is waited for, and after those of earlier members."""

    def __init__(self, producer: Any, member: int) -> None:
        super().__init__(producer)
        self._member = member
        self.queue = producer.audience.lanes[member].queue  # of the batch in hand

    def turn(self) -> object | None:
        audience = self._producer.audience
        lanes = audience.lanes
        if audience.together and (
            self.queue.ready or any(map(_is_being_moved, lanes[: self._member]))
        ):
            return None
        return _wait_of(lanes) if audience.was_asked else None

    def is_gone(self) -> bool:
        lane = self._producer.audience.lanes[self._member]
        return bool(lane.is_dropping() or lane.queue is not self.queue or self._producer.is_over())


def _is_being_moved(lane: Lane) -> bool:
    queue = lane.queue
    return bool(queue.staged or queue.moving) and not queue.ready


def _wait_of(lanes: list[Lane]) -> object | None:
    for lane in lanes:
        for wait in list(lane.waits):
            if lane.is_attended():
                return wait
    return None
