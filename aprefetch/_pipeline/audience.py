"""The lanes of one pass, taken together: all that a producer knows of the pass that it serves."""

from collections.abc import Iterable, Sequence

from .._device.mover import Mover
from .._observe.meter import Meter, ProducerTimes
from .._sync.waiting import Condition
from .lane import DROPPED, KEPT, BatchQueue, Lane, State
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
        self.takes_as_is = False  # one lane, on the CPU, with no transform
        self.moves_late = False  # the consumer's thread does
        self._has_transform = options.transform is not None
        self._left = left  # wakes those who wait for this pass to end

    @property
    def room(self) -> Condition:
        return self.lanes[0].queue.room

    def begin(self, before: "Audience | None", *, inline: bool) -> None:
        """Take over the queues of `before`, if given."""
        for lane, old in zip(self.lanes, (before or self).lanes, strict=True):
            lane.begin(lane.queue if before is None else old.leftovers())
        has_work = [lane.mover.device.type != "cpu" or self._has_transform for lane in self.lanes]
        self.takes_as_is = has_work == [False]
        self.moves_late = inline and has_work[0]
        self.transfers = [
            work and not (inline or lane.mover.moves_on_delivery)
            for work, lane in zip(has_work, self.lanes, strict=True)
        ]

    def leave(self, lanes: Iterable[Lane], state: State) -> None:
        for lane in lanes:
            lane.leave(state)
        self.present.difference_update([lane for lane in self.lanes if not lane.is_attended()])
        self._left.notify()

    def disown(self) -> None:
        self.present.clear()
        for lane in self.lanes:
            lane.disown()

    def discard(self, *, keeps: bool, slow_too: bool) -> None:
        """Drop the batches of those who have left."""
        for lane in self.lanes:
            if lane.state is KEPT and not keeps:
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
