"""Bring a sampler or a dataset back to where it was, and make sure that it is there."""

import contextlib
import pickle
from collections.abc import Callable
from time import perf_counter
from typing import Any, Generic, TypeVar

from ..._sources.traits import exact_signature, has_state
from ..epochs import rngs
from .work import Progress, Snapshot

T = TypeVar("T")
_SHARE = 0.02  # of the time, which snapshots may take


class Stateful:
    """An object and its current iterator, either of which may have a state."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self._iterator: Any = None  # only if it has one, so that a generator is not kept alive
        self._position: Callable[[], Any] | None = None  # of this pass over an exact holder

    def has_state(self) -> bool:
        return self._iterator is not None or has_state(self.holder)

    def is_exact(self) -> bool:
        """Tell whether its state is known to hold the position, as those of our own datasets do."""
        return exact_signature(self.holder) is not None

    def save(self) -> bytes | None:
        """What cannot give its state just now is replayed."""
        if self._position is not None:  # the holder's own is that of whichever pass began last
            return pickle.dumps({"dataset": self._position()})
        holders = {"dataset": self.holder, "iterator": self._iterator}
        with contextlib.suppress(Exception):
            states = {name: each.state_dict() for name, each in holders.items() if has_state(each)}
            return pickle.dumps(states) if states else None
        return None

    def load(self, own: bytes | None) -> None:
        if own is not None and "dataset" in (states := pickle.loads(own)):
            self.holder.load_state_dict(states["dataset"])

    def iterate(self, own: bytes | None, iterate: Callable[[Any], Any] = iter) -> Any:
        self.load(own)
        iterator = iterate(self.holder)
        self._position = iterator.position if self.is_exact() else None
        self._iterator = iterator if iterator is not self.holder and has_state(iterator) else None
        if iterator is self.holder:  # whose `__iter__` may have rewound it
            self.load(own)
        elif own and self._iterator is not None and "iterator" in (states := pickle.loads(own)):
            iterator.load_state_dict(states["iterator"])
        return iterator


class Spacing:
    """Says when the next snapshot can be afforded."""

    _due = 0.0

    def save(self, stateful: Stateful) -> bytes | None:
        """Return None if it is too early."""
        if (since := perf_counter()) < self._due:
            return None
        own = stateful.save()
        self._due = since + (perf_counter() - since) / _SHARE
        return own


class Resumable(Generic[T]):
    """Gives a pass's batches one by one, and counts and digests them."""

    _fresh_tries = 1  # at replaying it from the start

    def __init__(self, stateful: Stateful) -> None:
        self.stateful = stateful
        self.batches = self.digest = 0

    def open(self, saved: Snapshot | None = None) -> None:
        """Begin to iterate, at a snapshot or afresh."""
        self.batches, self.digest = (saved.batches, saved.digest) if saved else (0, 0)

    def go_to(self, progress: Progress) -> bool:
        """Try the latest snapshot, and then a replay from the start. Return whether one led there.

        A state need not hold the position, or all that decides the order.
        """
        saved, start = progress.state, progress.start
        if saved is None or saved.own is None:
            return self._replay_all(progress, None)
        if self.stateful.is_exact():
            self._rewind(start)
            return self._replay(saved, progress)
        pristine = self.stateful.save()
        # The global generators may shuffle once, as it is opened, or be drawn from all along.
        tries = [saved, saved._replace(rngs=None)] if saved.rngs else [saved]
        for each in tries if self._holds_the_position(saved, progress) else ():
            self._rewind(start)
            if self._replay(each, progress):
                return True
        if self._replay_all(progress, pristine):
            return True
        self._rewind(start)
        return self._replay(Snapshot(own=saved.own), progress)

    def follow(self, past: Progress) -> None:
        """Leave it as an earlier pass did, so that a plain `iter()` begins the next one.

        Loading a state makes most objects start from there, even if the pass was over.
        """
        if (saved := past.state) is None:
            return
        if self.stateful.is_exact():  # no pass leaves anything in it
            saved = saved._replace(own=None)
        if saved.own is not None and past.batches > saved.batches and not past.ended:
            self.go_to(past)
            return
        if saved.own is not None:
            self._disarm(saved, past)
        self._restore(saved)

    def _disarm(self, saved: Snapshot, past: Progress) -> None:
        def digests(opening: Snapshot | None, count: int) -> list[int]:
            self.open(opening)
            found = []
            for _ in range(count):
                self.digest = 0
                found += [] if self._read() is None else [self.digest]
            return found

        def goes_on(rest: list[int]) -> bool:
            """Tell whether an `iter()` after a break takes up where that left off."""
            if len(rest) == 2:
                return digests(saved, 1) + digests(None, 1) == rest
            following = digests(None, 2)
            digests(saved, 2)
            return digests(None, 1) + digests(None, 1) == following

        if past.ended or past.batches:
            if not (rest := digests(saved, 1 if past.ended else 2)):
                return
            if not (past.ended or goes_on(rest)):
                digests(saved, 1)
                return
        self.stateful.load(saved.own)

    def _replay_all(self, progress: Progress, pristine: bytes | None) -> bool:
        start = progress.start
        if start is not None and start.state is not None and start.state.own is not None:
            self.follow(start)
        else:
            self.stateful.load(pristine)
        for _ in range(2 if pristine else self._fresh_tries):  # a load may move the first's start
            self._rewind(start)
            if self._replay(None, progress):
                return True
        return False

    def _replay(self, saved: Snapshot | None, progress: Progress) -> bool:
        self.open(saved)
        while self.batches < progress.batches and self._read() is not None:
            pass
        return self.batches == progress.batches and progress.digest in (None, self.digest)

    def _holds_the_position(self, saved: Snapshot, progress: Progress) -> bool:
        """Tell whether the state changes from batch to batch, and not only as a pass is opened."""
        if progress.digest is None or not progress.batches:
            return True
        states = [saved.own]
        with rngs.globals_restored():
            self._rewind(progress.start)
            self.open(saved)
            while len(states) < 3 and self._read() is not None:
                states.append(self.stateful.save())
        before, now = states[-2:] if len(states) > 1 else (b"", b"at its end")
        if now is None or before is None or now == before:
            return False
        with contextlib.suppress(Exception):  # arrays have no plain equality
            return bool(pickle.loads(now) != pickle.loads(before))
        return True

    def _rewind(self, start: Progress | None) -> None:
        if start is not None and start.state is not None:
            self._restore(start.state)

    def _restore(self, saved: Snapshot) -> None:
        """Put back all that a snapshot holds but the object's own state."""

    def _read(self) -> T | None:
        raise NotImplementedError
