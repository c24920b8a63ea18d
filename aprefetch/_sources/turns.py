"""Who is reading which object, across all streams.

A pass that has ended may still be inside its source, in a last fetch or in tearing down. Whatever
comes next, from this stream or another, must not overlap that. Two live passes over one object are
the user's own affair, as they are with plain loops.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol
from weakref import ref

from .._sync import process
from .._sync.waiting import Condition


class Owner(Protocol):
    """Whoever reads a source; a pipeline's producer."""

    def is_wanted(self) -> bool:
        """Tell whether a consumer may still ask for its batches in this pass."""

    def is_done(self) -> bool:
        """Tell whether it will never fetch again."""

    def is_leaving(self) -> bool:
        """Tell whether it is no longer wanted, and has yet to get out of the source."""

    def keeps_batches(self) -> bool:
        """Tell whether its consumers have left, and what it has read waits for their return."""

    def can_run(self) -> bool:
        """Tell whether waiting for it could help. A task's loop may have stopped."""

    def delivery(self) -> Callable[[], tuple[int, bool]] | None:
        """Return what counts the parcels that a lone consumer has had, and sees its end."""

    def fail(self, error: BaseException) -> None:
        """Stop reading, and give the consumers this error after the batches so far."""


class ReadAhead(NamedTuple):
    """A pipeline that takes batches before its consumers ask for them."""

    pipeline: int  # an id
    is_drained: Callable[[], bool]
    outer: "ReadAhead | None"  # another, which is its consumer


read_ahead_by = ContextVar[ReadAhead | None]("read_ahead_by", default=None)  # where it reads
changed = Condition()  # some owner has got out of its source
_owners: dict[ref[Owner], int] = {}  # with the id of what each reads, oldest first
process.child_resets += [_owners.clear, changed.waiters.clear]


def enter(owner: Owner, value: Any) -> None:
    _owners[ref(owner, _owners.pop)] = id(value)  # a built-in, which no signal can cut short


def owners(value: Any, before: Owner | None = None) -> list[Owner]:
    found = []
    for weak in list(_owners):  # `copy()` can go wrong if the collector removes one meanwhile
        if _owners.get(weak) == id(value) and (owner := weak()) is not None:
            if owner is before:
                break
            found.append(owner)
    return found
