"""Decide which lanes get the next batch, and make each one's parcel."""

from collections.abc import Sequence
from typing import Any

from .._batch.parts import mark_on_host
from .._batch.rows import count_rows, split
from .._batch.tensors import count_bytes
from .._batch.tree import Flat, flatten
from .lane import Lane, Parcel
from .options import Options
from .position import Mark

Parcels = Sequence[Parcel | None]  # one per lane; None where the batch is dropped


class Router:
    """Gives batch `i` to lane `i % n`. All but `stage` run under the feed's lock."""

    def __init__(self, lanes: list[Lane], options: Options, snapshot: bool) -> None:
        self.lanes = lanes
        self.last_mark: Mark | None = None
        self._options = options
        self._snapshot = snapshot
        self._alone = [[lane] for lane in lanes]
        self._routed = 0
        self._per_round = len(lanes)  # batches
        self._withheld: list[tuple[Lane, Parcel]] = []  # an incomplete round, for `drop_last`

    def next_lanes(self) -> list[Lane]:
        return self._alone[self._routed % self._per_round]

    def full_lane(self) -> Lane | None:
        """Return a lane that keeps the next fetch from starting, if any does."""
        for lane in self.next_lanes():
            if not lane.has_room():
                return lane
        return None

    def reserve(self) -> list[Lane]:
        lanes = self.next_lanes()
        for lane in lanes:
            lane.held += 1
        return lanes

    def reconsider(self, lanes: list[Lane]) -> list[Lane]:
        """Return the lanes for a batch that has now arrived."""
        return lanes

    def unreserve(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            lane.held -= 1

    def stage(self, batch: Any, flat: Flat, lanes: list[Lane]) -> Parcels:
        return [self._parcel(batch, flat, lanes[0], shared=False)]

    def commit(self, lanes: list[Lane], parcels: Parcels, state: Any) -> None:
        if self._options.checkpoint:
            number = self._routed // self._per_round
            if self.last_mark is None or self.last_mark.round != number:
                self.last_mark = Mark(number)
            self.last_mark.state = state
        self._routed += 1
        for lane, parcel in zip(lanes, parcels, strict=True):
            if parcel is None:
                self._pass_over(lane)
                continue
            parcel.mark = self.last_mark
            if self._options.drop_last:
                self._withheld.append((lane, parcel))
            else:
                lane.put(parcel)
        if self._withheld and not self._routed % self._per_round:
            while self._withheld:
                lane, parcel = self._withheld.pop()
                lane.put(parcel)

    def drop_incomplete_round(self) -> None:
        while self._withheld:
            self._pass_over(self._withheld.pop()[0])

    def _pass_over(self, lane: Lane) -> None:
        lane.held -= 1
        lane.meter.dropped += 1
        lane.skipped |= lane.dropping

    def _parcel(self, batch: Any, flat: Flat, lane: Lane, shared: bool) -> Parcel:
        if self._options.keep_on_host and not flat.on_host:
            mark_on_host(flat, self._options.keep_on_host, must_exist=not self._routed)
        staged = lane.port.mover.stage(batch, flat, self._snapshot, shared)
        return Parcel(staged, count_bytes(flat.leaves))


class FirstFree(Router):
    def __init__(self, lanes: list[Lane], options: Options, snapshot: bool) -> None:
        super().__init__(lanes, options, snapshot)
        self._per_round = 1

    def next_lanes(self) -> list[Lane]:
        slots = self._options.copy_streams + 2
        free = [
            lane
            for lane in self.lanes
            if lane.started
            and not (lane.parked or lane.dropping)
            and lane.has_room()
            and lane.held + lane.in_flight() < slots
        ]
        return [min(free, key=_backlog)] if free else []

    def full_lane(self) -> Lane | None:
        if self.next_lanes():
            return None
        return max(self.lanes, key=lambda lane: lane.started and not lane.parked)

    def reconsider(self, lanes: list[Lane]) -> list[Lane]:
        self.unreserve(lanes)
        if self.next_lanes():
            return self.reserve()
        lanes[0].held += 1
        return lanes


def _backlog(lane: Lane) -> tuple[int, bool, int]:
    return lane.held, not lane.starved, lane.meter.batches


class Broadcast(Router):
    def __init__(self, lanes: list[Lane], options: Options, snapshot: bool) -> None:
        super().__init__(lanes, options, snapshot)
        self._per_round = 1

    def next_lanes(self) -> list[Lane]:
        return self.lanes

    def stage(self, batch: Any, flat: Flat, lanes: list[Lane]) -> Parcels:
        parcels: list[Parcel | None] = []
        for_gpus: Parcel | None = None
        for lane in lanes:
            if lane.dropping:
                parcels.append(None)
            elif lane.port.mover.device.type == "cuda":
                for_gpus = for_gpus or self._parcel(batch, flat, lane, shared=True)
                parcels.append(Parcel(for_gpus.batch, for_gpus.nbytes))
            else:
                parcels.append(self._parcel(batch, flat, lane, shared=True))
        return parcels


class Split(Broadcast):
    def stage(self, batch: Any, flat: Flat, lanes: list[Lane]) -> Parcels:
        if (rows := count_rows(flat)) < len(lanes):
            if self._options.drop_last:
                return [None] * len(lanes)
            raise ValueError(
                f"a batch of {rows} rows cannot be split over {len(lanes)} devices; "
                "use drop_last=True to drop such batches"
            )
        return [
            None if lane.dropping else self._parcel(part, flatten(part), lane, shared=True)
            for lane, part in zip(lanes, split(flat, len(lanes)), strict=True)
        ]


ROUTERS: dict[str, type[Router]] = {
    "round_robin": Router,
    "first_free": FirstFree,
    "broadcast": Broadcast,
    "split": Split,
}
