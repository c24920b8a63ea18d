"""Take one lane's batches from the host to its device, and transform them there."""

from _thread import LockType
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .._device.mover import Deferred, Mover
from .._device.ordering import Fence
from .._torch_private import default_device
from .errors import deliverable
from .lane import End, Lane, Parcel
from .meter import Meter
from .waiting import Condition, wait


class Transfer:
    """The work of a lane's transfer thread, which ends when the lane's consumer leaves."""

    def __init__(
        self, lane: Lane, transform: Callable[[Any], Any] | None, lock: LockType, room: Condition
    ) -> None:
        self._lane = lane
        self._mover = lane.port.mover
        self._transform = transform
        self._lock = lock
        self._room = room
        self._set_up_thread = self._mover.thread_setup()
        self._set_default_device = default_device()

    def run(self) -> None:
        try:
            self._set_up_thread()
            self._set_default_device()
            while job := wait(self._lock, self._blocked, self._take):
                if isinstance(job, Fence):
                    self._retire(job)
                else:
                    self._move(job)
                del job
            self._mover.finish()
        except BaseException as error:  # the device has failed
            with self._lock:
                self._lane.has_thread = False
                self._publish(End(deliverable(error, "the device"), from_source=False))

    def _device_is_full(self) -> bool:
        lane, slots = self._lane, self._mover.slots
        return slots is not None and len(lane.ready) + lane.in_flight() >= slots

    def _blocked(self) -> Condition | None:
        lane = self._lane
        if lane.parked or lane.dropping or (lane.staged and isinstance(lane.staged[0], End)):
            return None
        has_work = lane.port.released if self._device_is_full() else lane.staged
        return None if has_work else lane.work

    def _take(self) -> Parcel | Fence | None:
        lane = self._lane
        if lane.staged and isinstance(lane.staged[0], End) and not lane.parked:
            self._publish(lane.staged.popleft())
        elif not (lane.parked or lane.dropping):
            if self._device_is_full():
                return lane.port.released[0]
            lane.moving += 1
            return lane.staged.popleft()
        lane.has_thread = False
        return None

    def _retire(self, fence: Fence) -> None:
        """Sleep until the device has done with a delivered batch, which makes room for another."""
        with self._lane.meter.device_copying:
            fence.wait_until_copied()
        with self._lane.meter.device_transforming:
            fence.wait_until_transformed()
        with self._lane.meter.device_stepping:
            fence.wait_until_used()
        with self._lock:
            released = self._lane.port.released
            if released and released[0] is fence:
                released.popleft()
            self._room.notify()

    def _move(self, parcel: Parcel) -> None:
        try:
            if type(parcel.batch) is not Deferred:
                move_and_transform(parcel, self._mover, self._lane.meter, self._transform)
        except BaseException as error:
            parcel.batch = None
            parcel.error = deliverable(error, "the transform")
        with self._lock:
            self._lane.moving -= 1
            self._publish(parcel)

    def _publish(self, parcel: Parcel) -> None:
        if self._lane.dropping:
            self._lane.drop(parcel)
        else:
            self._lane.ready.append(parcel)
            self._lane.port.arrival.notify()


def move_and_transform(
    parcel: Parcel, mover: Mover, meter: Meter, transform: Callable[[Any], Any] | None
) -> None:
    on_consumer = type(parcel.batch) is Deferred
    with meter.copy:
        parcel.batch = mover.move(parcel.batch)
    if transform is None:
        parcel.fence = mover.seal(parcel.batch, False, None)
        return
    copied, before = mover.mark_copied(), meter.transform.total
    with meter.transform, torch.no_grad(), ExitStack() as stack:
        if on_consumer:  # which may be under autocast
            for kind in filter(torch.amp.is_autocast_available, {"cpu", mover.device.type}):
                stack.enter_context(torch.autocast(kind, enabled=False))
        parcel.batch = transform(parcel.batch)
    parcel.fence = fence = mover.seal(parcel.batch, True, copied)
    if copied is not None and isinstance(fence, Fence):
        meter.transform_on_device.add(copied, fence.ready, meter.transform.total - before)
