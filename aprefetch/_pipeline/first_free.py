"""The consumer's side of a "first_free" member, which also takes what others leave behind."""

from typing import Any

import torch

from .._batch.objects import with_own_objects
from .._batch.parts import mark_on_host
from .._batch.self_moving import rebuild_moved
from .._batch.tree import flatten
from .._sync.waiting import Condition
from .cursor import NOT_YET, Cursor
from .lane import KEPT, Lane, Parcel
from .transfer import move_on_delivery


class FirstFreeCursor(Cursor):
    """Ends only when no lane has a batch, since the member that has one may yet leave."""

    def _conditions(self) -> list[Condition]:
        if not self._started:
            return super()._conditions()
        return [lane.queue.arrival for lane in self._pass.lanes]

    def _has_news(self) -> bool:
        return self._donor() is not None or (super()._has_news() and not self._waits_for_others())

    def _take_ready(self) -> Any:
        if (donor := self._donor()) is not None and (parcel := donor.take()) is not None:
            try:
                self._bring_over(parcel, donor)
            except BaseException:
                donor.put_back(parcel)
                raise
            return self._deliver(parcel)
        return NOT_YET if self._waits_for_others() else super()._take_ready()

    def _others(self) -> list[Lane]:
        return [x for x in self._pass.lanes if x is not self._lane and not x.is_dropping()]

    def _has_run_out(self) -> bool:
        return self._pass.producer.ended and not self._lane.queue.held()

    def _donor(self) -> Lane | None:
        has_run_out = self._has_run_out()
        donors = (lane for lane in self._others() if has_run_out or lane.state is KEPT)
        return next((lane for lane in donors if lane.queue.ready), None)

    def _waits_for_others(self) -> bool:
        return self._has_run_out() and any(lane.queue.held() for lane in self._others())

    def _bring_over(self, parcel: Parcel, donor: Lane) -> None:
        old, new, options = donor.mover.device, self._lane.mover.device, self.pipeline.options
        if parcel.late:
            move_on_delivery(parcel, donor, options)
        if parcel.fence is not None:
            parcel.fence.accept()
        if parcel.error is None and old != new:

            def move(tensor: torch.Tensor) -> torch.Tensor:
                return tensor.to(new) if tensor.device == old else tensor

            flat = flatten(parcel.batch)
            if flat.has_objects and options.transform is not None:
                _, flat = with_own_objects(parcel.batch, flat, move)
            mark_on_host(flat, options.keep_on_host, must_exist=False)
            moved = [x if i in flat.on_host else move(x) for i, x in enumerate(flat.leaves)]
            parcel.batch = rebuild_moved(flat, flat.leaves, moved, new)
        parcel.fence = None
