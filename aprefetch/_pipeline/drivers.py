"""Run a producer over a sync source: on a thread, or on the consumer's own.

A generator may hold a `with` block open across its yields, and what that block set up belongs to
one thread and one context. So a driver stays, parked, for as long as its producer is kept.
"""

import contextlib
import threading
from time import perf_counter

from .._device.modes import Modes
from .._sources import turns
from .._sync.threads import Job, Jobs
from .._sync.waiting import sleep, sleep_until
from .producer import POLL, Producer


class ThreadDriver:
    """Reads a sync source on a thread of its own."""

    job: Job | None = None

    def __init__(self, producer: Producer, jobs: Jobs, modes: Modes) -> None:
        self.modes = modes  # of the pass's first wait
        self._producer: Producer | None = producer
        self._jobs = jobs
        self._context, self._in_context = producer.source.context()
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
            with contextlib.ExitStack() as applied:
                self._serve(producer, applied)
        finally:
            self._running = False
            producer.finish()
            producer.wake()
            while not sleep_until(producer.audience.room, producer.may_exit, perf_counter() + POLL):
                producer.tidy()
            producer.tidy()
            producer.source.free_if_abandoned()

    def _serve(self, producer: Producer, applied: contextlib.ExitStack) -> None:
        modes = None
        while not producer.is_done():
            if (blocker := producer.blocker()) is not None:
                deadline, bell = perf_counter() + POLL, producer.reader.bell
                if producer.is_untidy() or not sleep([blocker], producer.has_work, deadline, bell):
                    producer.tidy()
                continue
            producer.enter()
            try:
                if modes != self.modes:  # or it would undo what a generator has set
                    applied.close()
                    applied.enter_context((modes := self.modes).applied())
                with self._in_context:
                    self._context.run(self._pump, producer)
            except BaseException as error:
                _explain_thread(error)
                producer.handle(error)
            finally:
                producer.rest()
        if producer.opened and not producer.exhausted:
            with self._in_context:
                self._context.run(producer.close)
        producer.close()

    def _pump(self, producer: Producer) -> None:
        audience, modes = producer.audience, self.modes
        if producer.is_wanted():
            producer.source.run_queued()
        producer.relay()
        while producer.may_fetch() and producer.audience is audience and self.modes is modes:
            producer.fetch()
            if self.modes is modes and producer.audience is audience:
                producer.relay()


def _explain_thread(error: BaseException) -> None:
    note = (
        "aprefetch read the source on a thread of its own. If it must stay on yours, pass depth=0 "
        "and use a plain `for` with no timeout."
    )
    with contextlib.suppress(Exception):  # its `__str__` may fail
        about_threads = "thread" in str(error).strip().rpartition("\n")[2].lower()
        if about_threads and note not in getattr(error, "__notes__", ()):
            error.add_note(note)


class InlineDriver:
    """Lets the consumer read on its own thread, as the plain loop does."""

    def __init__(self, producer: Producer) -> None:
        self._producer: Producer | None = producer

    def start(self) -> None:
        pass

    def wake(self) -> None:
        if (producer := self._producer) is not None and not producer.is_inside():
            self._producer = None  # the two are a cycle
            producer.close()
            producer.finish()

    def is_alive(self) -> bool:
        return False

    can_run = is_alive

    def step(self) -> None:
        """Open the source, or fetch one batch from it."""
        if (producer := self._producer) is None:
            return
        if not producer.opened:
            sleep_until(turns.changed, lambda: producer.blocker() is not turns.changed)
        producer.enter()
        try:
            if producer.is_wanted():
                producer.fetch()
        except Exception as error:
            producer.handle(error)
        finally:
            producer.rest()
            if producer.is_done():
                self.wake()
