"""Let a user's code run beside the step only once it has been seen to be harmless.

Code in this process shares the global generators and the process groups with the step. So its first
calls run in their *turn*: while the consumer waits for their result, as in the plain loop. If they
touch neither, later calls run at any time. Otherwise each keeps to its turn.

A hook sees a draw from torch's generators, or a collective, before it happens, and holds it until
its turn. Draws from NumPy and `random` show only afterwards, in their states.
"""

import contextlib
import enum
import threading
from collections.abc import Iterator
from time import perf_counter
from typing import Protocol

import torch

from .._torch_private import dispatch
from . import rngs
from .waiting import Condition, sleep, sleep_until

REMEDY = (
    "run it in a worker (num_workers of 1 or more), draw from a generator of your own, or pass "
    "force_overlap=True if it is safe beside your step"
)
_LOOK_RATIO = 50  # the time between looks at the generators, over the time that one takes
_POLL = 1.0  # seconds, for a wake-up that an exception has cut off


class Verdict(enum.Enum):
    """What is known of some code."""

    UNTRIED = "has not been called"
    SUSPECT = "drew in its first call, perhaps only to shuffle"
    FREE = "may run at any time"
    HELD = "runs only in its turn"


UNTRIED, SUSPECT, FREE, HELD = Verdict


class Halted(BaseException):
    """Unwinds a call whose turn will never come."""


class CannotHold(RuntimeError):
    """The code has to keep to its turn, and its consumers never all wait at once."""


class Trust:
    """What one piece of code has shown so far in a pass."""

    def __init__(self, name: str, *, known: bool = False, forced: bool = False) -> None:
        """`known` code draws only as it starts. `forced` code is declared safe by the user."""
        self.name, self.known, self.forced = name, known, forced
        self.verdict = FREE if forced else UNTRIED
        self.uses: list[str] = []  # of the last call that had any

    def note(self, uses: list[str]) -> None:
        """Judge one call."""
        self.uses = uses or self.uses
        if self.verdict is UNTRIED:
            self.verdict = SUSPECT if uses and not self.known else FREE
        elif self.verdict is not HELD:
            self.verdict = HELD if uses else FREE

    def explain(self) -> str | None:
        if self.verdict is not HELD:
            return None
        return (
            f"{self.name.capitalize()} {self.uses[0]}, so it runs only while your loop waits. "
            f"To read ahead, {REMEDY}."
        )


class Pause:
    """A request that a waiting consumer's thread do nothing, and so neither its loop's tasks."""

    def __init__(self) -> None:
        self._taken = self._over = False
        self._changed = Condition()

    def take(self) -> None:
        """Consumer: stand still until the pause is over."""
        with consumer_paused():  # it may itself be reading for another
            self._taken = True
            self._changed.notify()
            sleep_until(self._changed, lambda: self._over)

    def waive(self) -> None:
        self._taken = True

    @contextlib.contextmanager
    def made(self, guard: "Guard") -> Iterator[None]:
        consumer = guard.consumer
        try:
            consumer.request(self)
            changes = [self._changed, consumer.changed()]
            with guard.parked():
                while not sleep_until(changes, lambda: self._taken or consumer.is_gone(), _soon()):
                    pass
            yield
        finally:
            self._over = True
            self._changed.notify()


class Consumer(Protocol):
    """Whoever wants some code's results, as that code's thread sees it."""

    def turn(self) -> object | None:
        """Return what stands for the wait that makes it the code's turn now, if any does."""

    def is_single(self) -> bool:
        """Tell whether one loop takes all the results, so that no step runs while it waits."""

    def is_gone(self) -> bool:
        """Tell whether no turn will come again."""

    def changed(self) -> Condition: ...

    def outer(self) -> "Guard | None":
        """Return the guard of the thread that waits, if that reads for a further consumer."""

    def request(self, pause: Pause) -> None: ...

    def note_parking(self) -> None:
        """The code is about to sleep until its turn."""


class Guard:
    """Goes around each call of some code on one thread of ours."""

    def __init__(self, trust: Trust, consumer: Consumer) -> None:
        self.trust, self.consumer = trust, consumer
        self.is_parked = False  # asleep until its turn
        self._heard: list[str] = []
        self._before: dict[str, object] | None = None
        self._verdict = trust.verdict  # as the call began
        self._turn: object = None
        self._trial = contextlib.ExitStack()
        self._waited: tuple[torch.Tensor, torch.Tensor] | None = (
            None  # torch's state, then and after
        )
        self._around: Guard | None = None
        self._next_look = float("inf") if trust.known or trust.forced else 0.0

    def may_call(self) -> bool:
        verdict, consumer = self.trust.verdict, self.consumer
        if verdict is FREE or not (verdict is UNTRIED or consumer.is_single()):
            return True
        return consumer.turn() is not None

    def wait_until_it_may_call(self) -> None:
        while not self.may_call():
            self._sleep()

    def hold(self, use: str) -> None:
        """Return once it is safe to make this use of what the step shares."""
        trust, consumer = self.trust, self.consumer
        if trust.forced:
            return
        self._heard = [use]
        if trust.verdict is FREE:
            trust.note([use])
        if trust.verdict is not UNTRIED and not consumer.is_single():
            raise Halted
        if consumer.turn() is None:
            early = torch.get_rng_state()
            while consumer.turn() is None and trust.verdict is not FREE:
                self._sleep()
            self._waited = early, torch.get_rng_state()
        if (outer := consumer.outer()) is not None:
            outer.hold(use)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Go around what comes before the first call, and is not judged."""
        _here.guard = self
        try:
            yield
        finally:
            _here.guard, self._heard = None, []

    @contextlib.contextmanager
    def parked(self) -> Iterator[None]:
        """Go around a wait for the consumer, so that nobody waits for this thread meanwhile."""
        self.is_parked = True
        try:
            self.consumer.note_parking()
            yield
        finally:
            self.is_parked = False

    def __enter__(self) -> None:
        trust = self.trust
        verdict = self._verdict = trust.verdict
        if verdict is FREE:
            if (started := perf_counter()) >= self._next_look:
                self._look_if_alone(started)
        elif verdict is HELD:
            self._refuse_unless_single()
        elif not trust.known:
            self._before = rngs.fingerprints()
            self._trial.enter_context(rngs.hearing_restores(announce))
        self._around, _here.guard = _here.guard, self

    def __exit__(self, raised: object, *_: object) -> None:
        _here.guard, self._around = self._around, None
        if self._verdict is FREE and self._before is None and not self._heard:
            return
        self._trial.close()
        self._undo_stale_restore()
        uses, before, self._heard, self._before = self._heard, self._before, [], None
        if before is not None:
            uses = uses + [use for use in rngs.used_since(before) if self._is_its_doing(use)]
        is_telling = uses or raised is None or self.trust.known  # it may fail before its draws
        if is_telling and self.trust.verdict is self._verdict:  # or another thread has decided
            self.trust.note(uses)
        if self.trust.verdict is HELD:
            self._refuse_unless_single()

    def _undo_stale_restore(self) -> None:
        """A `fork_rng` around a held draw puts back a state from before the steps in between."""
        waited, self._waited = self._waited, None
        if waited is not None and torch.equal(torch.get_rng_state(), waited[0]):
            torch.set_rng_state(waited[1])

    def _look_if_alone(self, started: float) -> None:
        self._turn = self.consumer.turn() if self.consumer.is_single() else None
        if self._turn is not None:
            self._before = rngs.fingerprints()
        self._next_look = started + _LOOK_RATIO * 2 * (perf_counter() - started)

    def _is_its_doing(self, use: str) -> bool:
        if self._verdict is FREE:
            return self.consumer.turn() is self._turn
        if self.consumer.is_single():
            return True
        # Other members may be at work. The hook has seen what this thread did with torch.
        return use != dispatch.DRAWS and (self._verdict is UNTRIED or use in self.trust.uses)

    def _refuse_unless_single(self) -> None:
        if not self.consumer.is_single():
            raise CannotHold(
                f"{self.trust.name} {self.trust.uses[0]}, so it must not run beside a step, and "
                f"the members of this fan run on their own; use lockstep(), or {REMEDY}"
            ) from None

    def _sleep(self) -> None:
        consumer = self.consumer
        if consumer.is_gone() or (self.trust.verdict is HELD and not consumer.is_single()):
            raise Halted
        with self.parked():
            sleep([consumer.changed()], self._has_news, _soon())

    def _has_news(self) -> bool:
        consumer = self.consumer
        return consumer.turn() is not None or consumer.is_gone() or self.trust.verdict is FREE


class _Here(threading.local):
    """The guard of the call that this thread is in."""

    guard: Guard | None = None


_here = _Here()


def current_guard() -> Guard | None:
    return _here.guard


def announce(use: str) -> bool:
    """Wait until this use is safe here. Return False if the user wants overlap in spite of it."""
    if (guard := _here.guard) is None:
        return True
    guard.hold(use)
    return not guard.trust.forced


def watch_this_thread(trust: Trust, guard: Guard | None = None) -> None:
    """Hear this thread's draws. With `guard`, all that it does is one of that guard's calls."""
    _here.guard = guard
    if not trust.forced:
        dispatch.listen_on_this_thread(announce)  # type: ignore[arg-type]


def consumer_paused() -> contextlib.AbstractContextManager[None]:
    """Wait until the consumer that this thread reads for stands still, and keep it so."""
    guard = _here.guard
    return contextlib.nullcontext() if guard is None else Pause().made(guard)


def reset_in_forked_child() -> None:
    _here.guard = None
    rngs.reset_in_forked_child()
    dispatch.reset_in_forked_child()


def _soon() -> float:
    return perf_counter() + _POLL
