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
from .._sync.overlap import CannotHold, Guard, watch_this_thread
from .._sync.waiting import sleep
from .._torch_private.tensors import default_device_set
from .lane import Lane, Parcel
from .options import Options
from .producer import POLL, Producer
from .waits import TransformTurns


class Transfer:
    """The work of one member's transfer thread, which lasts as long as its producer."""

    def __init__(self, producer: Producer, member: int, options: Options) -> None:
        self._producer, self._member, self._options = producer, member, options
        self._turns = TransformTurns(producer, member)
        self._guard = Guard(producer.transform_trust, self._turns)
        self._set_up_thread = self._lane().mover.thread_setup()

    def run(self) -> None:
        mover = self._lane().mover
        try:
            self._set_up_thread()
            if self._options.transform is not None:
                watch_this_thread(self._guard.trust)
            while not self._producer.is_over():
                self._step(self._lane())
            mover.finish()
        except BaseException as error:
            with contextlib.suppress(RuntimeError):
                mover.finish()
            parcel = Parcel(None, 0)
            parcel.error, parcel.fatal = deliverable(error, "the device"), True
            self._lane().finish_moving(parcel)
        self._discard_if_unwanted()

    def _lane(self) -> Lane:
        return self._producer.audience.lanes[self._member]

    def _step(self, lane: Lane) -> None:
        if not self._has_work(lane):
            if not lane.is_attended():
                lane.mover.finish()
            elif lane.is_deserted():
                self._producer.tidy()
            sleep([lane.queue.work], self._has_news, perf_counter() + POLL)
        elif _device_is_full(lane):
            _retire(lane)
        elif not self._producer.is_over() and (parcel := lane.start_moving()) is not None:
            self._turns.queue = lane.queue
            if not parcel.late:
                with default_device_set(self._producer.audience.default_device):
                    _move(parcel, lane, self._options, self._guard)
            lane.finish_moving(parcel)
            self._discard_if_unwanted()

    def _has_work(self, lane: Lane) -> bool:
        waiting = lane.mover.released if _device_is_full(lane) else lane.queue.staged
        return bool(waiting) and self._producer.audience.wants_batches_of(lane)

    def _has_news(self) -> bool:
        return self._has_work(self._lane()) or self._producer.is_over()

    def _discard_if_unwanted(self) -> None:
        if (lane := self._lane()).is_dropping():
            lane.discard()


def move_on_delivery(parcel: Parcel, lane: Lane, options: Options) -> None:
    """Do the transfer thread's work on the consumer's thread."""
    with lane.mover.settings_restored(), autocast_off():
        while _device_is_full(lane) and lane.mover.released:
            _retire(lane)
        _move(parcel, lane, options, None)
        lane.mover.finish()
    parcel.late = False


def _device_is_full(lane: Lane) -> bool:
    slots = lane.mover.slots
    return slots is not None and len(lane.queue.ready) + lane.mover.in_flight() >= slots


def _retire(lane: Lane) -> None:
    """Sleep until the device has done with a delivered batch, which makes room for another."""
    if (fence := lane.mover.oldest_released()) is not None:
        with lane.meter.device_copying:
            fence.wait_until_copied()
        with lane.meter.device_transforming:
            fence.wait_until_transformed()
        with lane.meter.device_stepping:
            fence.wait_until_used()
        lane.mover.retire(fence)
        lane.queue.room.notify()


def _move(parcel: Parcel, lane: Lane, options: Options, guard: Guard | None) -> None:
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
            _transform(parcel, lane, options.transform, guard)
    except BaseException as error:
        parcel.batch, parcel.error = None, deliverable(error, "the transform")
        may_go_on = isinstance(error, Exception) and not isinstance(error, CannotHold)
        parcel.fatal = options.after_error == "stop" or not may_go_on


def _transform(
    parcel: Parcel, lane: Lane, transform: Callable[[Any], Any], guard: Guard | None
) -> None:
    meter = lane.meter
    if guard is not None:
        guard.wait_until_it_may_call()
    copied, before = lane.mover.mark_copied(), meter.transform.total
    with meter.transform, torch.no_grad(), guard or contextlib.nullcontext():
        parcel.batch = transform(parcel.batch)
    if parcel.stray is not None and parcel.stray.is_in(parcel.batch):
        lane.mover.report(parcel.stray)
    parcel.fence = fence = lane.mover.seal(parcel.batch, True, copied)
    if copied is not None and isinstance(fence, Fence):
        meter.transform_on_device.add(copied, fence.ready, meter.transform.total - before)
