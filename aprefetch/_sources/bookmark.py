"""Where a source stood after the last batch that was delivered."""

from typing import Any, Literal, NamedTuple, Self, TypeAlias

# start: not read yet. middle: inside an epoch. last: after its last batch, before its end was seen.
# end: the state is from an epoch that ran out. abandoned: from one that was left early.
Phase: TypeAlias = Literal["start", "middle", "last", "end", "abandoned"]


class Bookmark(NamedTuple):
    """The epoch to go on with, and the source's own state."""

    epoch: int = 0
    at: Phase = "start"
    state: Any = None
    batch: int = 0  # how many of the epoch's batches come before
    loaded: bool = False  # it came from `load_state_dict`, and nothing has been delivered since
    ahead: tuple[int, ...] = ()  # per member of a fan, the later rounds that it has had too

    def for_new_pass(self) -> Self:
        """Return the position from which a source that starts again is read next."""
        if self.at not in ("middle", "last"):
            return self._replace(ahead=())
        return self._replace(at="end" if self.at == "last" else "abandoned", batch=0, ahead=())
