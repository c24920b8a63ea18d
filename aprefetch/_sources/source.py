"""The adapter through which everything reaches a user's source.

The plain loop does one thing at a time to its source: fetch, set the epoch, load a state, start
again. With read-ahead, a fetch of the pass that just ended may still be running when the user does
the next of these, and a caller on an event loop must not wait for it.

Invariant: these never overlap, and happen in the order asked for. What cannot be done at once is
queued, and the reader does it as it leaves the source or, failing that, before the next one opens.
"""

import contextlib
import contextvars
import copy
import threading
import warnings
from _thread import LockType
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sized
from functools import partial
from typing import Any
from weakref import WeakSet, WeakValueDictionary, ref

from .._sync.loop import PrivateLoop
from .._sync.threads import Jobs
from . import turns
from .position import Position
from .reader import END, AsyncReader, Reader
from .traits import held_iterators, is_sync, may_rewind, parts_of

# The objects, by id, whose last pass discarded batches that it had read. Often each pass has a
# stream of its own.
_cut_short: WeakValueDictionary[int, Any] = WeakValueDictionary()
_REMEDY = "pass restart=True if each pass starts afresh, or restart=False if it goes on"


class Source:
    """Any iterable or async iterable. Subclasses know more about their kind."""

    fresh = False  # it never writes to a batch that it has yielded
    pack = True  # a DataLoader's workers are to use our transport
    own_loop = False  # an async source is read on a private loop
    to_gpu = False  # only CUDA movers that pin get its batches
    starts_next_epoch: bool | None = None  # when loaded with a finished one; None is unknown

    def __init__(self, value: Any, restart: bool | None) -> None:
        self.value = value
        self.is_async = self._is_async()
        # Whether an early end keeps the iterator and its read-ahead for the next pass.
        self.keeps = self._is_one_shot() if restart is None else not restart
        self._guessing = restart is None
        self._queued: deque[Callable[[], None]] = deque()
        self._epoch: int | None = None  # as set since the last load
        self._as_loaded = False  # nothing has touched the source since then
        self._initial: list[Any] = []  # its state from before the first read
        self._lock = threading.RLock()  # a signal handler may interrupt its holder
        self._context: tuple[contextvars.Context, LockType] | None = None
        self._user: Callable[[], object] = object  # gives None once no user can reach it
        self._loop: PrivateLoop | None = None
        self._lossy: WeakSet[turns.Owner] = WeakSet()
        self._cut_short_here = False
        self._suspects: dict[str, Any] = {}  # iterators that it held after such a pass

    def reader(self, owner: turns.Owner, jobs: Jobs) -> Reader:
        return (AsyncReader if self.is_async else Reader)(owner)

    def may_own_workers(self) -> bool:
        """Tell whether freeing the object might have to wait for a DataLoader's workers."""
        return isinstance(self.value, Iterator) or self._loop is not None

    def length(self) -> int | None:
        """Return how many batches an epoch has. An iterator's length may be what is left."""
        if isinstance(self.value, Sized) and not isinstance(self.value, Iterator | AsyncIterator):
            with contextlib.suppress(TypeError, NotImplementedError):
                return len(self.value)
        return None

    def has_epochs(self) -> bool:
        return any(callable(getattr(part, "set_epoch", None)) for part in self._parts())

    def context(self) -> tuple[contextvars.Context, LockType]:
        """Return the context to read in: the caller's, but always the same for one iterator.

        A thread holds the lock while it is in that context, which only one can be.
        """
        if self._context is None or not self.goes_on_when_reopened():
            self._context = contextvars.copy_context(), threading.Lock()
        return self._context

    def needs_a_loop(self) -> bool:
        return self.is_async and not self.own_loop

    def private_loop(self) -> PrivateLoop:
        """Return one loop for all passes, since the source's clients may be bound to it."""
        if self._loop is None:
            self._loop = PrivateLoop()
        return self._loop

    def goes_on_when_reopened(self) -> bool:
        return self.keeps and self._is_one_shot()

    def has_moved_on(self) -> bool:
        """Tell whether a framework has begun a later epoch than the loaded one, behind our back."""
        return False

    def is_idle(self) -> bool:
        return not any(owner.is_leaving() for owner in turns.owners(self.value))

    # The consumer's side.

    def set_epoch(self, epoch: int) -> None:
        self._when_idle(partial(self._set_epoch, epoch))

    def load(self, position: Position) -> None:
        self._when_idle(partial(self._load, position))

    def initial_state(self) -> Any:
        with self._lock:
            if not self._initial and self.is_idle():
                self.run_queued()
            return self._initial[0] if self._initial else self._save_unread()

    def read_inline(self) -> None:
        """With no read-ahead to keep there is no need to guess: each pass calls `iter()`."""
        if self._guessing and may_rewind(self.value):
            self.keeps = False

    def warn_of_going_on(self) -> None:
        """A pass is about to deliver what the one before had read ahead."""
        if self._guessing and (self._epoch is not None or may_rewind(self.value)):
            self._warn(
                "goes on where the last one stopped, but the source's __iter__ or set_epoch may be "
                f"meant to rewind it; {_REMEDY}"
            )

    def note_lost_batches(self, owner: turns.Owner) -> None:
        if self._guessing and owner not in self._lossy:
            self._lossy.add(owner)
            self._cut_short_here = True
            with contextlib.suppress(TypeError):  # a built-in, which holds no iterator
                _cut_short[id(self.value)] = self.value

    def belongs_to(self, user: object) -> None:
        self._user = ref(user)

    def abandon(self) -> None:
        self._user = type(None)

    def is_abandoned(self) -> bool:
        return self._user() is None

    def in_forked_child(self) -> None:
        self._lock, self._context, self._loop = threading.RLock(), None, None

    # The reader's side.

    def run_queued(self) -> None:
        if self._queued:
            with self._lock:
                while self._queued:
                    self._queued.popleft()()

    def leave(self) -> None:
        """Do what was queued behind the reader. What fails stays, for the next one to raise."""
        if self._queued and self._lock.acquire(blocking=False):
            with contextlib.suppress(Exception):
                while self._queued:
                    self._queued[0]()
                    self._queued.popleft()
            self._lock.release()

    def free_if_abandoned(self) -> None:
        """Let go of the object here, in its own context: its finalizer may be slow."""
        if self.is_abandoned():
            with contextlib.suppress(RuntimeError):  # a stuck reader is in it, and will do this
                self.context()[0].run(setattr, self, "value", None)
            loop, self._loop = self._loop, None
            if loop is not None:
                loop.close()

    @contextlib.contextmanager
    def teardown_errors_as_warnings(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the pass is over, so there is no consumer to raise it in
            message = f"closing the source's iterator raised {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def open(self, reader: Reader, start: Position | None) -> None:
        """Open a reader. `start` is given if checkpoints are on, for the first reader of a pass."""
        self.run_queued()
        if _cut_short.pop(id(self.value), None) is not None and self._guessing:
            self._suspects = {} if start and start.loaded else self._held_iterators()
        if start is not None and start.loaded and not self._as_loaded:  # set_epoch may rewind
            self._reload(start, then_epoch=start.at == "start")
        self._as_loaded = False
        if start is not None and start.at == "start" and start.state is None:
            with self._lock:
                self._initial = [self._save_and_open(reader)]
        else:
            reader.open(self.value)
        if self._guessing and isinstance(self.value, Iterator | AsyncIterator):
            self.keeps = self.keeps and reader.iterator is self.value

    def must_reopen(self, start: Position, first: Any) -> bool:
        """Judge the first read after loading the state of an epoch that was over.

        Most sources then yield nothing, or the rest of an abandoned epoch, and have to be opened
        again. Some have started the next epoch by themselves, which will do unless it was to be
        preceded by `set_epoch`.
        """
        return not self._began_next(start, first) or self._epoch is not None

    def before_reopening(self, start: Position, first: Any) -> None:
        if self._began_next(start, first):
            self._reload(start, then_epoch=True)
        elif self._epoch is not None:  # the old epoch's state has undone it
            self._set_epoch(self._epoch)

    def save(self) -> Any:
        return copy.deepcopy(self.value.state_dict())

    def check_for_lost_batches(self) -> None:
        """After a first read, warn if it drew on an iterator whose batches were discarded."""
        before, self._suspects = self._suspects, {}
        for name, iterator in self._held_iterators().items() if before else ():
            if before.get(name) is iterator:
                return self._warn(
                    f"may skip batches, because the last one read ahead on {name} and was left "
                    f"early; use one stream for all passes, and {_REMEDY}"
                )
        return None

    def _held_iterators(self) -> dict[str, Any]:
        if self._is_one_shot() and not may_rewind(self.value):
            # Whoever closed this stream, and goes on with it, has asked for the loss.
            return {} if self._cut_short_here else {"the same iterator": self.value}
        return held_iterators(self.value)

    def _warn(self, what: str) -> None:
        self._guessing = False  # once is enough
        warnings.warn(f"this pass {what}", RuntimeWarning, stacklevel=2)

    def _when_idle(self, call: Callable[[], None]) -> None:
        self._queued.append(call)
        if self.is_idle():
            self.run_queued()

    def _set_epoch(self, epoch: int) -> None:
        for part in self._parts():
            if callable(getattr(part, "set_epoch", None)):
                self._epoch, self._as_loaded = epoch, False
                part.set_epoch(epoch)

    def _load(self, position: Position) -> None:
        self._epoch, self._initial = None, []
        self._reload(position, then_epoch=False)
        self._as_loaded = True

    def _reload(self, position: Position, *, then_epoch: bool) -> None:
        if position.state is not None:
            self.value.load_state_dict(copy.deepcopy(position.state))
        if then_epoch and self._epoch is not None:
            self._set_epoch(self._epoch)

    def _began_next(self, start: Position, first: Any) -> bool:
        return first is not END and start.at == "end" and self.starts_next_epoch is not False

    def _save_unread(self) -> Any:
        return self.save()

    def _save_and_open(self, reader: Reader) -> Any:
        state = self.save()
        reader.open(self.value)
        return state

    def _parts(self) -> list[Any]:
        return parts_of(self.value)

    def _is_async(self) -> bool:
        return not is_sync(self.value)

    def _is_one_shot(self) -> bool:
        return isinstance(self.value, AsyncIterator if self.is_async else Iterator)
