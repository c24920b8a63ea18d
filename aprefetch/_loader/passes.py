"""One pass over a loader's batches on the host.

It has two sides. The consumer calls `request` and `settle`. Between the two, a reader calls `read`:
the same thread, or that of a pipeline, which may run ahead.

Any thread, or a signal handler, may close a pass. If someone is inside it, a read is cut short, and
the last to leave does the closing.
"""

import os
import threading
import traceback
import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

import anyio

from .._sources.reader import Interrupted
from .._sync.threads import CLOSE_WAIT
from .._sync.waiting import Condition, sleep_until
from .._torch_private.collate import pin_batch
from .epochs.history import History
from .epochs.ledger import Ledger
from .making.timing import Costs
from .making.work import Outcome, RemoteError, Task
from .opening import Opening, Purpose
from .scheduling.equal_steps import EqualSteps
from .scheduling.supply import TimedOut, WorkersFailed
from .scheduling.window import Substitutes
from .settings import Settings
from .workers.crew import Crew

T = TypeVar("T")


class Report:
    """What one pass has met. It outlasts the pass."""

    def __init__(self, *, to_gpu: bool = False) -> None:
        self.to_gpu = to_gpu
        self.bad_samples: list[tuple[Any, BaseException]] = []
        self.costs: Costs = {}  # of the batches that were timed
        self.held_back: Callable[[], str | None] = lambda: None


class LoaderPass:
    """Gives tasks with their outcomes. After an error it goes on, unless `is_broken`."""

    def __init__(self, settings: Settings, history: History, crew: Crew, how: Purpose) -> None:
        self.settings, self.crew = settings, crew
        self.report = Report(to_gpu=how.to_gpu)
        self.is_broken = False
        self.steps: EqualSteps | None = None
        self._history, self._how = history, how
        self._opening: Opening | None = None
        self._ledger: Ledger | None = None
        self._taker: Any = None
        self._pid = os.getpid()
        self._inside: list[int] = []  # threads
        self._has_asked = self._is_closed = self._warned_of_retries = False
        self._settled = 0  # batches and errors
        self._why_closed: Exception | None = None
        self._left = Condition()

    def open(self) -> None:
        self._guarded(self._open)

    def is_open(self) -> bool:
        return self._opening is not None

    # The consumer's side.

    def request(self) -> None:
        """Draw what PyTorch draws as it gives the next batch."""
        if not self.is_broken:  # or `read` says why, after the batches that came before
            self._guarded(self._request)

    def settle(self, task: Task) -> Any:
        """Count a task as delivered, and return its batch or raise its error."""
        outcome, report = task.outcome, self.report
        assert outcome is not None
        if self._ledger is not None:
            self._ledger.enter(task)
        task.outcome = None
        if outcome.exhausted:
            return None
        self._settled += 1
        for name, value in (outcome.costs or {}).items():
            report.costs[name] = report.costs.get(name, 0) + value
        errors, outcome.error = [_rebuilt(outcome.error)], None
        if outcome.retried and not self._warned_of_retries:
            self._warned_of_retries = True
            _warn(
                "the sample at index {} raised {}, and was read again; further retries in this "
                "pass are not reported".format(*outcome.retried[0])
            )
        while outcome.bad:
            self._count_bad(outcome.bad)
        if errors[0] is not None:
            self._explain(errors[0], outcome)
            raise errors.pop()  # a local would make a cycle with the traceback
        self._check_length()
        return outcome.batch

    def count(self) -> None:
        """Note that the consumer gets a batch or an error."""
        if self._ledger is not None:
            self._ledger.count()

    def finish(self) -> None:
        if self._ledger is not None and self._why_closed is None:
            self._ledger.end()
        self.close(StopIteration())

    def has_finished(self) -> bool:
        return isinstance(self._why_closed, StopIteration)

    def is_at_its_length(self) -> bool:
        return self._ledger is not None and self._ledger.is_at_its_length()

    def wake_reader(self) -> None:
        if (opening := self._opening) is not None:
            opening.supply.wake()

    # The reader's side.

    def may_read(self) -> bool:
        opening, taker = self._opening, self._taker
        if opening is None or opening.window is None or self._why_closed is not None:
            return True
        return opening.window.has_ended or (taker is not None and bool(taker.has_tasks()))

    def read(self) -> Task | None:
        return self._guarded(self._read)

    def in_hand(self) -> int | None:
        opening = self._opening
        return None if opening is None else self._guarded(opening.supply.in_hand)

    # Anyone's.

    def interrupt(self, *, patiently: bool = False) -> None:
        if self.steps is not None:
            self.steps.interrupt()
        if (opening := self._opening) is not None:
            opening.supply.interrupt(patiently)

    def close(self, why: Exception | None = None) -> None:
        if self._pid != os.getpid():
            return
        self._why_closed = self._why_closed or why or anyio.ClosedResourceError("this pass is over")
        if self._inside:
            self.interrupt()
        if not self._inside:
            self._tear_down()

    def wait_until_closed(self) -> None:
        if threading.get_ident() not in self._inside:  # or a signal handler has interrupted it
            sleep_until(self._left, lambda: self._is_closed, perf_counter() + CLOSE_WAIT)

    def _guarded(self, call: Callable[[], T]) -> T:
        if self._pid != os.getpid():
            raise anyio.ClosedResourceError("this pass belongs to the process that forked this one")
        me = threading.get_ident()
        try:
            self._inside.append(me)
            if self._why_closed is None:
                return call()
        except Interrupted:
            if self._why_closed is None:
                raise
        finally:
            if me in self._inside:
                self._inside.remove(me)
            if self._why_closed is not None and not self._inside:
                self._tear_down()
        if self.has_finished():
            return None  # type: ignore[return-value]
        self.is_broken, why = True, self._why_closed
        raise type(why)(*why.args)

    def _open(self) -> Opening:
        self._opening = opening = Opening(self.settings, self._history, self.crew, self._how)
        try:
            opening.begin()
        except BaseException as error:
            self._fail(f"this pass could not start: {error!r}")
            raise
        self._ledger = opening.ledger
        self.report.held_back, self._taker = opening.trust.explain, opening.supply
        if opening.window is not None and (budget := self.settings.recipe.max_bad_samples):
            self._taker = Substitutes(opening.supply, opening.window, budget)
        return opening

    def _request(self) -> None:
        opening = self._opening or self._open()
        if not self._has_asked:
            self._has_asked, opening = True, self._follow_late_epoch(opening)
        if opening.window is not None:
            opening.window.fill(self._settled + 1)

    def _follow_late_epoch(self, opening: Opening) -> Opening:
        """Lightning sets the first epoch after `iter()`. With `seed`, that epoch is to be given."""
        settings, ledger = self.settings, opening.ledger
        was_set = self._history.asked_for is not None
        if settings.seed is not None and (
            was_set or settings.sampler_epoch() != ledger.sampler_epoch
        ):
            opening.supply.close()
            if opening.has_started_workers:
                self.crew.stop()
            return self._open()
        ledger.follow(settings.sampler_epoch())
        return opening

    def _read(self) -> Task | None:
        try:
            task: Task | None = self._taker.take()
            window = self._opening and self._opening.window
            if task is None and window and not window.has_ended and window.extend():
                task = self._taker.take()  # a signal handler has raised before one was settled
        except TimedOut as error:
            raise RuntimeError(*error.args) from None
        except WorkersFailed as error:
            self._fail(str(error))
            raise RuntimeError(*error.args) from None
        if (
            self._how.pin
            and task
            and task.outcome
            and self._opening
            and not self._opening.supply.pins
        ):
            task.outcome.batch = pin_batch(task.outcome.batch)
        return task

    def _explain(self, error: BaseException, outcome: Outcome) -> None:
        if outcome.index is not None and not self.settings.num_workers:
            error.add_note(f"It was reading the sample at index {outcome.index}.")
        if outcome.index is not None and (most := self.settings.recipe.max_bad_samples):
            error.add_note(f"Too many samples are bad for max_bad_samples={most}.")

    def _count_bad(self, found: list[tuple[Any, Any]]) -> None:
        index, error = found[0][0], _rebuilt(found.pop(0)[1])
        bad, most = self.report.bad_samples, self.settings.recipe.max_bad_samples
        if len(bad) >= most:
            error.add_note(
                f"The sample at index {index} is one more than max_bad_samples={most} allows; "
                "the loader's bad_samples lists the others."
            )
            try:
                raise error
            finally:
                del error  # or it would make a cycle with its traceback
        traceback.clear_frames(error.__traceback__)  # they hold the batch
        bad.append((index, error))
        last_line = str(error).strip().rpartition("\n")[2]
        _warn(
            f"the sample at index {index} is bad ({type(error).__name__}: {last_line}), and a "
            f"neighbour took its place; that is {len(bad)} of max_bad_samples={most}"
        )

    def _check_length(self) -> None:
        settings = self.settings
        if (length := settings.reported_length) is not None and self._settled > length:
            warnings.warn(
                f"Length of IterableDataset {settings.recipe.dataset} was reported to be {length}"
                f"(when accessing len(dataloader)), but {self._settled} samples have been fetched. "
                + "Each worker reads a whole copy, unless it shards itself."
                * bool(settings.num_workers),
                stacklevel=1,
            )

    def _fail(self, why: str) -> None:
        self.is_broken, self._why_closed = True, RuntimeError(why)

    def _tear_down(self) -> None:
        opening, self._opening, self._taker = self._opening, None, None
        if self.steps is not None:
            self.steps.interrupt()
            self.steps.leave()
        if opening is not None:
            if self._ledger is not None:
                self._ledger.close()
            opening.supply.close()
            if not (self.settings.persistent and (self.crew.is_running() or self.crew.pytorchs)):
                self.crew.stop()
        if opening is not None or self._ledger is None:  # or another thread is at it
            self._is_closed = True
            self._left.notify()


def _rebuilt(error: Any) -> Any:
    return error.rebuild() if isinstance(error, RemoteError) else error


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
