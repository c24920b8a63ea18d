"""Take one lane's batches from the host to its device, and transform them there."""

import contextlib
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from .._device.modes import autocast_off
from .._device.ordering import Fence
from .._device.pinned import pinned_bytes
from .._errors import deliverable
from .._sync.waiting import sleep
from .._torch_private import default_device, default_device_set
from .lane import Lane, Parcel
from .options import Options
from .producer import POLL


class Transfer:
    """The work of a lane's transfer thread, which ends when the lane's consumer leaves."""

    def __init__(self, lane: Lane, options: Options, tidy: Callable[[], None]) -> None:
        self._lane = lane
        self._options = options
        self._tidy = tidy
        self._set_up_thread = lane.mover.thread_setup()
        self._default_device = default_device()

    def run(self) -> None:
        lane = self._lane
        with lane.queue.transferring:  # the last pass's thread may still have a batch in hand
            try:
                self._set_up_thread()
                with default_device_set(self._default_device):
                    while lane.is_attended():
                        self._step()
                lane.mover.finish()
            except BaseException as error:
                with contextlib.suppress(RuntimeError):
                    lane.mover.finish()
                parcel = Parcel(None, 0)
                parcel.error, parcel.fatal = deliverable(error, "the device"), True
                lane.finish_moving(parcel)
            if lane.is_dropping():
                lane.discard()

    def _step(self) -> None:
        lane = self._lane
        if not self._has_work():
            if lane.is_deserted():
                self._tidy()
            sleep([lane.queue.work], self._has_work, perf_counter() + POLL)
        elif _device_is_full(lane):
            _retire(lane)
        elif lane.is_attended() and (parcel := lane.start_moving()) is not None:
            if not parcel.late:
                _move(parcel, lane, self._options)
            lane.finish_moving(parcel)

    def _has_work(self) -> bool:
        lane = self._lane
        waiting = lane.mover.released if _device_is_full(lane) else lane.queue.staged
        return bool(waiting) or not lane.is_attended()


def move_on_delivery(parcel: Parcel, lane: Lane, options: Options) -> None:
    """Do the transfer thread's work on the consumer's thread."""
    with lane.mover.settings_restored(), autocast_off():
        while _device_is_full(lane) and lane.mover.released:
            _retire(lane)
        _move(parcel, lane, options)
        lane.mover.finish()
    parcel.late = False


def _device_is_full(lane: Lane) -> bool:
    slots = lane.mover.slots
    return slots is not None and len(lane.queue.ready) + lane.mover.in_flight() >= slots


def _retire(lane: Lane) -> None:
    """Sleep until the device has done with a delivered batch, which makes room for another."""
    if lane.is_attended() and (fence := lane.mover.oldest_released()) is not None:
        with lane.meter.device_copying:
            fence.wait_until_copied()
        with lane.meter.device_transforming:
            fence.wait_until_transformed()
        with lane.meter.device_stepping:
            fence.wait_until_used()
        lane.mover.retire(fence)
        lane.queue.room.notify()


def _move(parcel: Parcel, lane: Lane, options: Options) -> None:
    if parcel.error is not None:
        return
    try:
        with lane.meter.copy:
            parcel.batch = lane.mover.move(parcel.batch)
        if lane.mover.slots is not None:
            lane.meter.peak_pinned = max(lane.meter.peak_pinned, pinned_bytes())
        if options.transform is None:
            parcel.fence = lane.mover.seal(parcel.batch, False, None)
        else:
            _transform(parcel, lane, options.transform)
    except BaseException as error:
        parcel.batch, parcel.error = None, deliverable(error, "the transform")
        parcel.fatal = options.after_error == "stop" or not isinstance(error, Exception)


def _transform(parcel: Parcel, lane: Lane, transform: Callable[[Any], Any]) -> None:
    meter = lane.meter
    copied, before = lane.mover.mark_copied(), meter.transform.total
    with meter.transform, torch.no_grad():
        parcel.batch = transform(parcel.batch)
    if parcel.stray is not None and parcel.stray.is_in(parcel.batch):
        lane.mover.report(parcel.stray)
    parcel.fence = fence = lane.mover.seal(parcel.batch, True, copied)
    if copied is not None and isinstance(fence, Fence):
        meter.transform_on_device.add(copied, fence.ready, meter.transform.total - before)
