"""Read many samples at once, on threads.

Reads start in the order asked for, whichever batch they belong to. Memory is bounded by whoever
asks, since only so many batches are asked for at a time.
"""

import contextlib
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from ..._device.modes import Modes
from ..._device.mover import Mover
from ..._device.resolve import CPU
from ..._sources.reader import Interrupted
from ..._sync.overlap import HELD, UNTRIED, Trust, watch_this_thread
from ..._sync.threads import Jobs, join
from ..._sync.waiting import Condition, sleep_until
from .gate import Gate

_ALONE = 2.0  # seconds


class CalledOff(Exception):
    """The pass that wanted a sample has ended."""


class Read:
    """One call to the dataset, and how it went."""

    __slots__ = ("call", "index", "started", "done", "value", "error")

    def __init__(self, call: Callable[[Any], Any], index: Any) -> None:
        self.call, self.index = call, index
        self.started = False
        self.done = False
        self.value: Any = None
        self.error: BaseException | None = None


class Reads:
    """Runs reads on threads, which are started as they are needed."""

    is_broken = False  # every later read will fail

    def __init__(self, dataset: Any, concurrency: int, retries: int, trust: Trust | None) -> None:
        """`trust` is given where the reads share their process with the step."""
        self._gate = None if trust is None else Gate(trust)
        self._dataset, self._concurrency, self._retries = dataset, concurrency, retries
        self._jobs = Jobs()
        self._modes = Modes.current(Mover(CPU))
        self._changed = Condition()
        self._stopping = Condition()
        self._stopped = False
        self._awaited: Read | None = None
        self._queue: SimpleQueue[Read | None] = SimpleQueue()
        self._readers = 0
        self._under_way: set[Read] = set()

    def may_run_ahead(self) -> bool:
        return self._gate is None or self._gate.is_open()

    @contextlib.contextmanager
    def consumer_waiting(self, timeout: float = 0.0) -> Iterator[None]:
        if (gate := self._gate) is None:
            yield
            return
        with gate.waiting():
            yield
        if gate.guard.trust.verdict is HELD and self._under_way:  # one may just have been let go
            with gate.waiting():
                all(self.wait(read, timeout) for read in self._under_way.copy())

    def complete(self, reads: list[Read], start_ahead: Callable[[], None], timeout: float) -> bool:
        """Wait for some reads, which run one by one until `start_ahead` may be called.

        Return whether each came in time.
        """
        guard = contextlib.nullcontext() if self._gate is None else self._gate.guard
        pending = (read for read in reads if not read.done)
        while not self.may_run_ahead() and (read := next(pending, None)) is not None:
            is_first = self._gate is not None and self._gate.guard.trust.verdict is UNTRIED
            with guard:
                self.start([read] * (not read.started))
                # A client that gathers its requests in groups would never answer a lone one.
                if is_first and not self.wait(read, min(timeout or _ALONE, _ALONE)):
                    start_ahead()
                if not self.wait(read, timeout):
                    return False
        if all(read.done for read in reads):
            return True
        start_ahead()
        with guard:
            return all(self.wait(read, timeout) for read in reads)

    def _set_up_thread(self) -> contextlib.AbstractContextManager[None]:
        if self._gate is not None:
            watch_this_thread(self._gate.guard.trust, self._gate.guard)
        return self._modes.applied()

    def start(self, reads: list[Read]) -> None:
        for read in reads:
            self._begin(read)
            self._queue.put(read)
            if self._readers < self._concurrency and not self._stopped:
                self._readers += 1
                self._jobs.spawn("sample reader", self._serve)

    def wait(self, read: Read, timeout: float = 0.0) -> bool:
        """Return whether a read ended in time. One thread at a time may wait."""
        if not read.done:
            self._awaited = read
            deadline = perf_counter() + timeout if timeout else None
            sleep_until(self._changed, lambda: read.done or self._stopped, deadline)
            self._awaited = None
        if self._stopped:
            raise Interrupted
        return read.done

    def pause(self, seconds: float) -> bool:
        """Sleep between two attempts. Return whether the reads have been stopped."""
        return sleep_until(self._stopping, lambda: self._stopped, perf_counter() + seconds)

    def call_off(self) -> None:
        """Give up on the reads under way. Those that have not begun never will."""
        for read in self._under_way.copy():
            read.error = read.error or CalledOff()
            self._finish(read)

    def stop(self) -> None:
        """Call off every read. Any thread may."""
        self._stopped = True
        if self._gate is not None:
            self._gate.close()
        self._queue.put(None)
        self._stopping.notify()
        self._changed.notify()

    def close(self) -> None:
        self.stop()
        join(self._jobs.alive())

    def _begin(self, read: Read) -> None:
        read.started = True
        self._under_way.add(read)

    def _finish(self, read: Read) -> None:
        read.done = True
        self._under_way.discard(read)
        if read is self._awaited:
            self._changed.notify()

    def _serve(self) -> None:
        with self._set_up_thread():
            while (read := self._queue.get()) is not None and not self._stopped:
                if not read.done:
                    try:
                        read.value = read.call(read.index)
                    except BaseException as error:
                        read.error = error
                    self._finish(read)
                del read  # which holds its sample
        self._queue.put(None)  # for the next thread
