"""A source between and across passes: whose turn it is, and where it is read.

The plain loop does one thing at a time to its source: fetch, set the epoch, load a state, start
again. With read-ahead, a fetch of the pass that just ended may still be running when the user does
the next of these, and a caller on an event loop must not wait for it.

Invariant: these never overlap, and happen in the order asked for. What cannot be done at once is
queued, and the reader does it as it leaves the source or, failing that, before the next one opens.
"""

import contextlib
import contextvars
import threading
from _thread import LockType
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

from .._sync.loop import PrivateLoop
from .._sync.threads import context_for_a_thread
from . import restart as restarts
from . import turns
from .bookmark import Bookmark
from .reader import Reader
from .restart import AFRESH, GOES_ON
from .resume import Resumer
from .source import Source


class Steward:
    """Looks after one pipeline's source."""

    _context: tuple[contextvars.Context, LockType] | None
    _loop: PrivateLoop | None

    def __init__(self, source: Source, restart: bool | None, own_loop: bool) -> None:
        self.source = source
        self.resumer = Resumer(source)
        # Whether an early end keeps the iterator and its read-ahead for the next pass.
        self.keeps = source.restart is GOES_ON if restart is None else not restart
        self.needs_a_loop = source.is_async and not own_loop
        self._refuses_gaps = (
            restart is None and source.restart is not AFRESH and not source.is_shared
        )
        self._queued: deque[Callable[[], None]] = deque()
        self._user: Callable[[], object] = object  # gives None once no user can reach it
        self.in_forked_child()

    def goes_on_when_reopened(self) -> bool:
        return self.keeps and self.source.is_one_shot

    def context(self) -> tuple[contextvars.Context, LockType]:
        """Return the context to read in: the caller's, but always the same for one iterator.

        A thread holds the lock while it is in that context, which only one can be.
        """
        if self._context is None or not self.goes_on_when_reopened():
            self._context = context_for_a_thread(), threading.Lock()
        return self._context

    def private_loop(self) -> PrivateLoop:
        """Return one loop for all passes, since the source's clients may be bound to it."""
        if self._loop is None:
            self._loop = PrivateLoop()
        return self._loop

    def is_slow_to_free(self) -> bool:
        return self._loop is not None or self.source.may_own_workers()

    def belongs_to(self, user: object) -> None:
        self._user = ref(user)

    def abandon(self) -> None:
        self._user = type(None)

    def is_abandoned(self) -> bool:
        return self._user() is None

    def in_forked_child(self) -> None:
        self._lock = threading.RLock()  # a signal handler may interrupt its holder
        self._context = self._loop = None

    # The consumer's side.

    def set_epoch(self, epoch: int) -> None:
        self._when_idle(partial(self.resumer.set_epoch, epoch))

    def load(self, position: Bookmark) -> None:
        self._when_idle(partial(self.resumer.load, position))

    def initial_state(self) -> Any:
        with self._lock:
            if not self.resumer.knows_initial_state() and self._is_idle():
                self.run_queued()
            return self.resumer.initial_state()

    # The reader's side.

    def open(self, reader: Reader, start: Bookmark | None) -> None:
        """Open a reader. `start` is given if checkpoints are on."""
        self.run_queued()
        restarts.drop_unreachable()
        if restarts.was_cut_short(self.source.value) and not (start and start.loaded):
            self.refuse_gap()
        restarts.forgive(self.source.value)
        if start is None:
            return reader.open(self.source.value)
        with self._lock if start.at == "start" else contextlib.nullcontext():
            return self.resumer.open(reader, start)

    def refuse_gap(self) -> None:
        if self._refuses_gaps:
            raise restarts.gap_error(self.source.value)

    def note_lost_batches(self) -> None:
        if self._refuses_gaps and self.source.value is not None:
            restarts.note_lost_batches(self.source.value)

    def run_queued(self) -> None:
        if self._queued:
            with self._lock:
                while self._queued:
                    self._queued.popleft()()

    def leave(self) -> None:
        """Do what was queued behind the reader. What fails stays, for the next one to raise."""
        if self._queued and self._lock.acquire(blocking=False):
            try:
                while self._queued:
                    self._queued[0]()
                    self._queued.popleft()
            except Exception:
                pass
            finally:
                self._lock.release()

    def free_if_abandoned(self) -> None:
        """Let go of the object here, in its own context: its finalizer may be slow."""
        if self.is_abandoned():
            with contextlib.suppress(RuntimeError):  # a stuck reader is in it, and will do this
                self.context()[0].run(setattr, self.source, "value", None)
            restarts.drop_unreachable()
            loop, self._loop = self._loop, None
            if loop is not None:
                loop.close()

    def _is_idle(self) -> bool:
        return not any(owner.is_leaving() for owner in turns.owners(self.source.value))

    def _when_idle(self, call: Callable[[], None]) -> None:
        self._queued.append(call)
        if self._is_idle():
            self.run_queued()
