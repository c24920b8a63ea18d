"""Bring a source to a saved position, whatever it makes of `set_epoch` and of a finished epoch."""

from typing import Any

from .bookmark import Bookmark
from .reader import END, Reader
from .source import Source


class Resumer:
    """Sets one source's epoch, loads its state, and opens it there."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._epoch: int | None = None  # as set since the last load
        self._as_loaded = False  # nothing has touched the source since then
        self._initial: list[Any] = []  # its state from before the first read
        self._spent: Bookmark | None = None  # the epoch that the next read may still belong to

    def epoch_setters(self) -> list[Any]:
        setters = (getattr(part, "set_epoch", None) for part in self._source.parts())
        return list(filter(callable, setters))

    def set_epoch(self, epoch: int) -> None:
        for setter in self.epoch_setters():
            self._epoch, self._as_loaded = epoch, False
            setter(epoch)

    def load(self, position: Bookmark) -> None:
        self._epoch, self._initial = None, []
        self._source.load(position.state)
        self._as_loaded = True

    def knows_initial_state(self) -> bool:
        return bool(self._initial)

    def initial_state(self) -> Any:
        return self._initial[0] if self._initial else self._source.save_unread()

    def open(self, reader: Reader, start: Bookmark) -> None:
        source, is_over = self._source, start.at in ("end", "abandoned")
        if start.loaded and not (self._as_loaded or source.keeps_loaded_state):
            source.load(start.state)  # `set_epoch` may have rewound it
            if start.at == "start":
                self._set_epoch_again()
        self._as_loaded = False
        self._spent = start if start.loaded and is_over and not source.finish_epoch() else None
        if start.at == "start" and start.state is None:
            self._initial = [source.save_and_open(reader)]
        else:
            reader.open(source.value)

    def finishes_abandoned_epoch(self) -> bool:
        """Tell whether nobody wants what the first read gives, or raises."""
        return self._spent is not None and self._spent.at == "abandoned"

    def must_reopen(self, first: Any) -> bool:
        """Judge the first read.

        Loaded with the state of an epoch that was over, most sources yield nothing, or the rest of
        an abandoned epoch, and have to be opened again. Some have started the next epoch by
        themselves, which will do unless it was to be preceded by `set_epoch`.
        """
        return self._spent is not None and (self._epoch is not None or not self._began_next(first))

    def reopen(self, reader: Reader, first: Any) -> None:
        if self._spent is not None and self._began_next(first):
            self._source.load(self._spent.state)
        self._set_epoch_again()  # the old epoch's state has undone it
        reader.open(self._source.value)

    def _set_epoch_again(self) -> None:
        if self._epoch is not None:
            self.set_epoch(self._epoch)

    def _began_next(self, first: Any) -> bool:
        ran_out = self._spent is not None and self._spent.at == "end"
        return first is not END and ran_out and self._source.starts_next_epoch is not False
