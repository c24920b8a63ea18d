"""Which pass each member of a fan is in, and when the next one may begin.

A member's k-th iteration joins the fan's k-th pass, and a pass begins once every member has done
with those before it. A stream has one member, which leaves a pass by asking for the next, so it
never waits here.

Invariant: the passes are listed oldest first, and those that still expect a member come last.
"""

from collections.abc import Callable, Sequence

from .._sync.waiting import Condition
from .lane import EXPECTED, OPEN
from .passes import Pass


class Barrier:
    """The passes that are running, or that some member has asked for."""

    def __init__(self, make: Callable[[Condition], Pass], members: int, first_free: bool) -> None:
        self.changed = Condition()
        self.passes: list[Pass] = []
        self._make = make
        self._first_free = first_free  # members that never started hold nobody up
        self._missed = [0] * members  # passes that went on without each, for that reason
        self._joined: list[Pass | None] = [None] * members  # since each was last closed

    def next_pass(self, members: Sequence[int]) -> Pass | None:
        """Take some members out of their passes, and return the next; None if it is over already.

        An iterator that was never used gives up its place: tqdm makes one and sets it aside.
        """
        if len(members) == 1 and self._missed[members[0]]:
            self._missed[members[0]] -= 1
            return None
        for each in self.passes:
            lanes = [each.lanes[member] for member in members]
            if all(lane.state is EXPECTED for lane in lanes):
                following = each
                break
            each.leave(lanes)
        else:
            following = self._make(self.changed)
            self.passes = [*(each for each in self.passes if each.is_attended()), following]
        for member in members:
            self._joined[member] = following
        return following

    def leave(self, member: int) -> None:
        """Take a member out of the pass that it is in, or that the others expect it in."""
        joined, self._joined[member] = self._joined[member], None
        if joined is not None:  # even if it has finished, and the others have gone on to the next
            return joined.leave([joined.lanes[member]])
        if not self.passes:
            self.next_pass([member])
            self._joined[member] = None
        for each in self.passes:
            if each.lanes[member].is_attended():
                return each.leave([each.lanes[member]])
        return None

    def end_all(self) -> None:
        self._missed, self._joined = [0] * len(self._missed), [None] * len(self._joined)
        for each in self.passes:
            each.leave(each.lanes)

    def stragglers(self, waiting: Pass) -> list[tuple[int, bool]]:
        """Return the members who keep a pass from beginning, and whether each has started."""
        found: list[tuple[int, bool]] = []
        for each in self.passes:
            if each is waiting:
                return found
            for member, lane in enumerate(each.lanes):
                if lane.state is OPEN or (lane.state is EXPECTED and not self._first_free):
                    found.append((member, lane.state is OPEN))
        return []

    def go_on_to(self, beginning: Pass) -> None:
        """End the earlier passes, which can expect only absent members of a "first_free" fan."""
        for each in self.passes[: self.passes.index(beginning)] if beginning in self.passes else ():
            for member, lane in enumerate(each.lanes):
                if lane.state is EXPECTED:
                    self._missed[member] += lane.holder is None
                    lane.overtake()
            each.leave(each.lanes)
