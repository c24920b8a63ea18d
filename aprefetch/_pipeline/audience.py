"""The lanes of one pass, taken together: all that a producer knows of the pass that it serves."""

from collections.abc import Iterable, Sequence
from typing import Any

from .._device.mover import Mover
from .._observe.meter import Meter, ProducerTimes
from .._sync.waiting import Condition
from .lane import DROPPED, KEPT, BatchQueue, Lane, Standing
from .options import Options


class Audience:
    """Who is in a pass, and how their batches reach them."""

    def __init__(
        self, movers: Sequence[Mover], options: Options, name: str, left: Condition
    ) -> None:
        self.times = ProducerTimes(name)
        room = Condition()
        self.lanes = [
            Lane(mover, options, BatchQueue(room), Meter(label, self.times))
            for member, mover in enumerate(movers)
            for label in [f"{name}{f'[{member}]' * (len(movers) > 1)} ({mover.device})"]
        ]
        self.present = set(self.lanes)  # it only shrinks, so threads cannot undo each other
        self.transfers = [False] * len(movers)  # per lane: a transfer thread moves its batches
        self.moves_late = False  # the consumer's thread does
        self.together = True  # one loop reads every lane
        self.was_asked = False  # for a batch, and not only to open the source
        self.default_device: tuple[Any, ...] = ()  # the consumer's, for the transform
        self.shares_leftovers = options.mode == "first_free"  # of a member that has left
        self._has_transform = options.transform is not None
        self._left = left  # wakes those who wait for this pass to end

    @property
    def room(self) -> Condition:
        return self.lanes[0].queue.room

    def begin(self, before: "Audience | None", *, inline: bool, together: bool) -> None:
        """Take over the queues of `before`, if given."""
        self.together = together
        for lane, old in zip(self.lanes, (before or self).lanes, strict=True):
            lane.begin(lane.queue if before is None else old.leftovers())
        has_work = [lane.mover.device.type != "cpu" or self._has_transform for lane in self.lanes]
        self.moves_late = inline and has_work[0]
        self.transfers = [
            work and not (inline or lane.mover.moves_on_delivery)
            for work, lane in zip(has_work, self.lanes, strict=True)
        ]

    def leave(self, lanes: Iterable[Lane], state: Standing) -> None:
        for lane in lanes:
            lane.leave(state)
        self.present.difference_update([lane for lane in self.lanes if not lane.is_attended()])
        self._left.notify()

    def wants_batches_of(self, lane: Lane) -> bool:
        is_shared = self.shares_leftovers and lane.state is KEPT
        return lane.is_attended() or (is_shared and bool(self.present))

    def wake(self) -> None:
        """Wake the producer and the transfer threads."""
        self.room.notify()
        for lane in self.lanes:
            lane.queue.work.notify()

    def disown(self) -> None:
        self.present.clear()
        for lane in self.lanes:
            lane.disown()

    def discard(self, *, keeps: bool, slow_too: bool) -> None:
        """Drop the batches of those who have left."""
        for lane in self.lanes:
            if lane.state is KEPT and not (keeps or self.wants_batches_of(lane)):
                lane.leave(DROPPED)
            if lane.is_dropping() and (slow_too or not lane.is_slow_to_free()):
                lane.discard()

    def has_garbage(self) -> bool:
        return any(
            lane.is_dropping() and (lane.queue.ready or lane.queue.staged) for lane in self.lanes
        )

    def was_cut_short(self) -> bool:
        """Tell whether everyone has left early, and batches that were read are lost."""
        all_left = all(lane.state is DROPPED for lane in self.lanes)
        return all_left and any(map(Lane.is_owed, self.lanes))
