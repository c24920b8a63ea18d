"""Run a producer over a sync source: on a thread, or on the consumer's own.

A generator may hold a `with` block open across its yields, and what that block set up belongs to
one thread and one context. So a driver stays, parked, for as long as its producer is kept.
"""

import contextlib
import threading
from time import perf_counter
from typing import Any

from .._device.modes import Modes
from .._sources import turns
from .._sync.overlap import watch_this_thread
from .._sync.run import run_now
from .._sync.threads import Job, Jobs
from .._sync.waiting import Condition, sleep, sleep_until
from .lane import Mark
from .producer import POLL, Producer

_THREAD_NOTE = (
    "aprefetch read the source on a thread of its own. If it must stay on yours, pass depth=0 and "
    "use a plain `for` with no timeout."
)


class _SyncDriver:
    """Does each step of a fetch at once."""

    job: Job | None = None

    async def read(self, producer: Producer) -> Any:
        return producer.reader.read()

    async def close_reader(self, producer: Producer) -> None:
        producer.reader.close()

    async def send(self, producer: Producer, batch: Any, mark: Mark | None) -> None:
        producer.send(batch, None, mark)


class ThreadDriver(_SyncDriver):
    """Reads a sync source on a thread of its own."""

    is_beside_the_step = True

    def __init__(self, producer: Producer, jobs: Jobs, modes: Modes) -> None:
        self.modes = modes  # of the pass's first wait
        self._producer: Producer | None = producer
        self._jobs = jobs
        self._context, self._in_context = producer.steward.context()
        self._claim = threading.Lock()  # an interrupted `start` is repeated, and both may succeed
        self._running = False

    def start(self) -> None:
        if self.job is None:
            self.job = self._jobs.spawn("source reader", self._run)

    def wake(self) -> None:
        pass

    def is_alive(self) -> bool:
        return self._running

    can_run = is_alive

    def _run(self) -> None:
        if not self._claim.acquire(blocking=False) or (producer := self._producer) is None:
            return
        self._running, self._producer = True, None  # the two would be a cycle
        try:
            watch_this_thread(producer.guard.trust)
            with contextlib.ExitStack() as applied:
                self._serve(producer, applied)
        finally:
            self._running = False
            producer.finish()
            producer.settle()
            while not sleep_until(producer.audience.room, producer.may_exit, perf_counter() + POLL):
                producer.tidy()
            producer.tidy()
            producer.steward.free_if_abandoned()

    def _serve(self, producer: Producer, applied: contextlib.ExitStack) -> None:
        modes = None
        while not producer.is_done():
            if (blocker := producer.blocker()) is not None:
                self._sleep(producer, blocker)
                continue
            with producer.working():
                try:
                    if modes != self.modes:  # or it would undo what a generator has set
                        applied.close()
                        applied.enter_context((modes := self.modes).applied())
                    with self._in_context:
                        self._context.run(self._pump, producer, modes)
                except BaseException as error:
                    if type(error).__module__ == "sqlite3" and not hasattr(error, "__notes__"):
                        error.add_note(_THREAD_NOTE)
                    producer.handle(error)
        if producer.was_opened() and not producer.exhausted:
            with self._in_context:
                self._context.run(run_now, producer.close, self)
        run_now(producer.close, self)

    def _sleep(self, producer: Producer, blocker: Condition) -> None:
        deadline, bell = perf_counter() + POLL, producer.reader.bell
        if producer.is_untidy() or not sleep([blocker], producer.has_work, deadline, bell):
            producer.tidy()

    def _pump(self, producer: Producer, modes: Modes) -> None:
        """Fetch until the pass or its modes change."""
        audience = producer.audience
        if producer.is_wanted():
            producer.steward.run_queued()
        while producer.blocker() is None and producer.audience is audience and self.modes == modes:
            run_now(producer.fetch, self)


class InlineDriver(_SyncDriver):
    """Lets the consumer read on its own thread, as the plain loop does."""

    is_beside_the_step = False

    def __init__(self, producer: Producer) -> None:
        self._producer: Producer | None = producer

    def start(self) -> None:
        pass

    def wake(self) -> None:
        if (producer := self._producer) is not None and not producer.is_inside():
            self._producer = None  # the two are a cycle
            run_now(producer.close, self)
            producer.finish()

    def is_alive(self) -> bool:
        return False

    can_run = is_alive

    def step(self) -> None:
        """Open the source, or fetch one batch from it."""
        if (producer := self._producer) is None:
            return
        if not producer.was_opened():
            sleep_until(turns.changed, lambda: producer.blocker() is not turns.changed)
        try:
            with producer.working():
                try:
                    if producer.is_wanted():
                        run_now(producer.fetch, self)
                except Exception as error:
                    producer.handle(error)
        finally:
            if producer.is_done():
                self.wake()
