"""Adapters for this package's own objects, whose reads can be called off."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import anyio

from .._errors import Stalled
from .._sync.threads import Jobs, OurThread
from .._sync.waiting import Bell
from .position import Position
from .reader import END, Interrupted, Reader
from .source import Source
from .turns import Owner


class Pushed(ABC):
    """Filled by others, as a `Channel` is, so a read may wait for ever."""

    _fresh = True

    @abstractmethod
    def _read(self, called_off: Callable[[], bool], bell: Bell | None) -> Any:
        """Return the next item, or raise StopIteration or `Interrupted`.

        Whoever calls the read off rings `bell`.
        """


class Prefetched(ABC):
    """Has a pipeline of its own, as a `Stream` has. Its iterators have `_leave()`."""

    @abstractmethod
    def _inner_source(self) -> Source:
        """Return the adapter that its pipeline reads."""


class Reading(NamedTuple):
    """Who reads a pass of our `DataLoader`."""

    threaded: bool = False  # not the trainer's thread
    to_gpu: bool = False  # only CUDA movers get the batches
    # Gives how many batches and errors the consumer has had, and whether it has seen the end.
    delivery: Callable[[], tuple[int, bool]] | None = None


class Loads:
    """Has workers and epochs of its own, as our `DataLoader` has."""

    def _open(self, how: Reading) -> Any:
        """Return an iterator, which has `_leave()` and `close()`."""
        raise NotImplementedError

    def _is_fresh(self) -> bool:
        raise NotImplementedError

    def _finish_epoch(self) -> None:
        """Count the epoch of a state that was just loaded as over."""
        raise NotImplementedError

    def _has_moved_on(self) -> bool:
        """Tell whether the sampler has been given another epoch than a loaded state's."""
        return False

    def _idle_share(self) -> float | None:
        """Return how much of the time that making batches took was spent waiting."""
        return None


class PushedSource(Source):
    """A `Channel`, or its batches."""

    def __init__(self, value: Pushed, restart: bool | None) -> None:
        super().__init__(value, restart)
        self.fresh = value._fresh

    def reader(self, owner: Owner, jobs: Jobs) -> Reader:
        return _PushedReader(owner)

    def may_own_workers(self) -> bool:
        return False


class _PushedReader(Reader):
    """Takes nothing from the channel once nobody wants it."""

    def read(self) -> Any:
        try:
            return self.iterator._read(lambda: not self._owner.is_wanted(), self.bell)
        except StopIteration:
            return END

    def interrupt(self, for_good: bool) -> None:
        self.bell.put(None)


class PrefetchedSource(Source):
    """A stream, read as another's source. It starts again only if its own source does."""

    def reader(self, owner: Owner, jobs: Jobs) -> Reader:
        if self.is_async:
            return super().reader(owner, jobs)
        return _PrefetchedReader(owner)

    def warn_of_going_on(self) -> None:
        """The inner stream knows its source, and warns if need be."""

    def _parts(self) -> list[Any]:
        return [self.value]  # which passes `set_epoch` on, when its own source is idle

    def _is_async(self) -> bool:
        return bool(self.value._inner_source().needs_a_loop())

    def _is_one_shot(self) -> bool:
        return bool(self.value._inner_source().keeps)


class _PrefetchedReader(Reader):
    """Leaves the inner pass with the outer one, and passes the inner one's timeouts on."""

    def read(self) -> Any:
        try:
            self.interrupt(self._owner.is_done())  # in case that was asked for while it was opening
            return super().read()
        except anyio.ClosedResourceError:
            if self._owner.is_done():
                raise Interrupted from None
            raise

    def survives(self, error: Exception) -> bool | None:
        return True if isinstance(error, Stalled) else None

    def interrupt(self, for_good: bool) -> None:
        if for_good and (iterator := self.iterator) is not None:
            iterator._leave()

    def close(self) -> None:
        if (iterator := self._let_go()[0]) is not None:
            iterator.close()


class LoadsSource(Source):
    """Our `DataLoader`. It knows by itself what follows the state of a finished epoch."""

    starts_next_epoch = True

    def __init__(self, value: Loads, restart: bool | None) -> None:
        super().__init__(value, restart)
        self.fresh = value._is_fresh()
        self._guessing = False

    def reader(self, owner: Owner, jobs: Jobs) -> Reader:
        return _LoadsReader(owner, self.to_gpu)

    def may_own_workers(self) -> bool:
        return True

    def open(self, reader: Reader, start: Position | None) -> None:
        self.run_queued()
        if start is not None and start.loaded and start.at in ("end", "abandoned"):
            self.value._finish_epoch()
        super().open(reader, start and start._replace(loaded=False))

    def must_reopen(self, start: Position, first: Any) -> bool:
        return False

    def has_moved_on(self) -> bool:
        return bool(self.value._has_moved_on())

    def _parts(self) -> list[Any]:
        return [self.value]


class _LoadsReader(_PrefetchedReader):
    """Tells the loader who reads it, and stops only when it cannot go on."""

    def __init__(self, owner: Owner, to_gpu: bool) -> None:
        super().__init__(owner)
        self._to_gpu = to_gpu

    def open(self, value: Any) -> None:
        threaded = isinstance(threading.current_thread(), OurThread)
        self.iterator = value._open(Reading(threaded, self._to_gpu, self._owner.delivery()))

    def survives(self, error: Exception) -> bool | None:
        goes_on = getattr(self.iterator, "_goes_on", None)
        return None if goes_on is None or goes_on() else False
