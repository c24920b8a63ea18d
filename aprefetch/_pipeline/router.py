"""Decide which lanes get the next batch, and make each one's parcel. Only the producer routes.

A round is one batch for each lane: `n` batches under "round_robin", and one otherwise.
"""

import copy
from collections.abc import Sequence
from typing import Any

from .._batch.objects import with_own_objects
from .._batch.parts import mark_on_host
from .._batch.split import Splitter, count_rows
from .._batch.tree import Flat, flatten
from .lane import OPEN, Lane, Mark, Parcel
from .options import Options

Parcels = Sequence[Parcel | None]  # one per chosen lane; None where the batch is dropped


class Router:
    """Gives batch `i` to lane `i % n`."""

    def __init__(
        self, members: int, options: Options, snapshot: bool, ahead: Sequence[int]
    ) -> None:
        self.routed = 0
        self._options = options
        self._snapshot = snapshot
        self.ahead = ahead  # per member, the first rounds that it has had already
        self._everyone = range(members)
        self._alone = [(member,) for member in self._everyone]
        self._per_round = members  # batches
        self._marks: list[Mark] | None = None
        self._withheld: list[tuple[int, Parcel]] = []  # an incomplete round, for `drop_last`

    def choose(self, lanes: list[Lane]) -> Sequence[int]:
        """Return the members who get the next batch."""
        return self._alone[self.routed % self._per_round]

    def full_lane(self, lanes: list[Lane]) -> Lane | None:
        """Return a lane that keeps the next fetch from starting, if any does."""
        for member in self.choose(lanes):
            if not lanes[member].has_room():
                return lanes[member]
        return None

    def stage(self, batch: Any, flat: Flat, lanes: list[Lane], chosen: Sequence[int]) -> Parcels:
        return (self._parcel(batch, flat, lanes[chosen[0]], False),)

    def number(
        self, lanes: list[Lane], chosen: Sequence[int], parcels: Parcels, mark: Mark | None
    ) -> list[tuple[int, Parcel]]:
        """Put the parcels in their round, and return those that may go out now."""
        number, place = divmod(self.routed, self._per_round)
        if not place:
            self._marks = None if mark is None else []
        if mark is not None and self._marks is not None:
            self._marks.append(mark)
        self.routed += 1
        for member, parcel in zip(chosen, parcels, strict=True):
            if self.ahead and number < self.ahead[member]:
                lanes[member].leave_out(number, self._marks)
            elif parcel is None:
                lanes[member].pass_over(number)
            else:
                parcel.round, parcel.marks = number, self._marks
                self._withheld.append((member, parcel))
        if self._options.drop_last and place + 1 < self._per_round:
            return []
        going, self._withheld = self._withheld, []
        return going

    def drop_incomplete_round(self, lanes: list[Lane]) -> None:
        while self._withheld:
            lanes[self._withheld.pop()[0]].pass_over(self.routed // self._per_round)

    def _parcel(self, batch: Any, flat: Flat, lane: Lane, shared: bool) -> Parcel:
        if flat.has_objects and (self._snapshot or shared):
            batch, flat = with_own_objects(batch, flat)
        if self._options.keep_on_host and not flat.on_host:
            mark_on_host(flat, self._options.keep_on_host, must_exist=not self.routed)
        staged = lane.mover.stage(batch, flat, self._snapshot, shared)
        parcel = Parcel(staged, flat.count_bytes())
        if stray := lane.mover.find_stray(batch, flat, self._options.keep_on_host):
            if self._options.transform is None:
                lane.mover.report(stray)
            else:
                parcel.stray = stray  # the transform may yet move it
        return parcel


class FirstFree(Router):
    """Gives each batch to the open lane with the least to do."""

    def __init__(
        self, members: int, options: Options, snapshot: bool, ahead: Sequence[int]
    ) -> None:
        super().__init__(members, options, snapshot, ahead)
        self._per_round = 1
        self._chosen = self._alone[0]

    def choose(self, lanes: list[Lane]) -> Sequence[int]:
        # Asked again once the batch has come. If no lane is free by then, the first choice stands.
        if free := self._free(lanes):
            self._chosen = self._alone[min(free, key=lambda member: _backlog(lanes[member]))]
        return self._chosen

    def full_lane(self, lanes: list[Lane]) -> Lane | None:
        if self._free(lanes):
            self.choose(lanes)
            return None
        return max(lanes, key=lambda lane: lane.state is OPEN)

    def _free(self, lanes: list[Lane]) -> list[int]:
        slots = self._options.copy_streams + 2
        return [
            member
            for member, lane in enumerate(lanes)
            if lane.state is OPEN
            and lane.has_room()
            and lane.queue.held() + lane.mover.in_flight() < slots
        ]


def _backlog(lane: Lane) -> tuple[int, bool, int]:
    return lane.queue.held(), not lane.is_starved(), lane.meter.batches


class Broadcast(Router):
    """Gives each batch to every lane. GPUs share one staged copy."""

    def __init__(
        self, members: int, options: Options, snapshot: bool, ahead: Sequence[int]
    ) -> None:
        super().__init__(members, options, snapshot, ahead)
        self._per_round = 1

    def choose(self, lanes: list[Lane]) -> Sequence[int]:
        return self._everyone

    def stage(self, batch: Any, flat: Flat, lanes: list[Lane], chosen: Sequence[int]) -> Parcels:
        parcels: list[Parcel | None] = []
        for_gpus: Parcel | None = None
        for lane in lanes:
            if lane.is_dropping():
                parcels.append(None)
            elif lane.mover.device.type == "cuda":
                for_gpus = for_gpus or self._parcel(batch, flat, lane, shared=True)
                parcels.append(copy.copy(for_gpus))
            else:
                parcels.append(self._parcel(batch, flat, lane, shared=True))
        return parcels


class Split(Broadcast):
    """Gives every lane some rows of each batch."""

    def __init__(
        self, members: int, options: Options, snapshot: bool, ahead: Sequence[int]
    ) -> None:
        super().__init__(members, options, snapshot, ahead)
        self._splitter = Splitter(members)

    def stage(self, batch: Any, flat: Flat, lanes: list[Lane], chosen: Sequence[int]) -> Parcels:
        if (rows := count_rows(flat)) < len(lanes):
            if self._options.drop_last:
                return [None] * len(lanes)
            raise ValueError(
                f"a batch of {rows} rows cannot be split over {len(lanes)} devices; "
                "use drop_last=True to drop such batches"
            )
        return [
            None if lane.is_dropping() else self._parcel(part, flatten(part), lane, shared=True)
            for lane, part in zip(lanes, self._splitter.split(flat), strict=True)
        ]


ROUTERS: dict[str, type[Router]] = {
    "round_robin": Router,
    "first_free": FirstFree,
    "broadcast": Broadcast,
    "split": Split,
}
