"""Keep concurrent reads in this process to their turn, until they are seen to be harmless."""

import contextlib
from collections.abc import Iterator

from ..._sync import overlap
from ..._sync.overlap import FREE, Guard, Pause, Trust
from ..._sync.waiting import Condition


class Gate:
    """Stands between the reading threads and whoever asks the loader for a batch."""

    def __init__(self, trust: Trust) -> None:
        self.guard = Guard(trust, self)
        self._wait: object | None = None
        self._outer: Guard | None = None
        self._changed = Condition()
        self._is_closed = False

    def is_open(self) -> bool:
        return self.guard.trust.verdict is FREE

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        try:
            self._outer, self._wait = overlap.current_guard(), object()
            self._changed.notify()
            yield
        finally:
            self._wait = self._outer = None

    def close(self) -> None:
        self._is_closed = True
        self._changed.notify()

    # What a guard asks of its consumer.

    def turn(self) -> object | None:
        return self._wait

    def is_single(self) -> bool:
        return True

    def is_gone(self) -> bool:
        return self._is_closed

    def changed(self) -> Condition:
        return self._changed

    def outer(self) -> Guard | None:
        return self._outer

    def request(self, pause: Pause) -> None:
        pause.waive()

    def note_parking(self) -> None:
        pass
