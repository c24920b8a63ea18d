"""One pass over a loader's batches on the host, and the iterator that a user holds.

Any thread, or a signal handler, may close a pass. If its reader is inside `next`, the read is cut
short and the reader does the closing on its way out.
"""

import os
import sys
import traceback
import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn, Self

import anyio

from .._batch.tree import size_of
from .._observe.meter import Meter
from .._sources.reader import END, Interrupted
from .._sync.waiting import Condition, sleep_until
from .._torch_private.collate import pin_batch
from .history import History
from .opening import Opening
from .pool import Pool
from .schedules import Made, TimedOut, WorkersFailed
from .settings import Settings
from .work import Outcome, RemoteError, Work

_TAKEOVER_WAIT = 3.0  # seconds


class LoaderPass:
    """Gives batches, and then `END`. After an error it goes on, unless `is_broken`."""

    def __init__(
        self,
        settings: Settings,
        history: History,
        make_opening: Callable[[Pool | None], Opening],
        kept: list[Pool],
        pin: bool,
    ) -> None:
        self.settings = settings
        self.is_broken = False
        self._history, self._make_opening, self._pin = history, make_opening, pin
        self._kept = kept  # the loader's persistent workers, while no pass has them
        self._opening: Opening | None = None
        self._watches_sampler = any(  # it may count its own epochs
            hasattr(each, "epoch") and not type(each).__module__.startswith("torch.")
            for each in settings.samplers()
        )
        self._pid = os.getpid()
        self._inside = self._closed = self._warned_of_retries = False
        self._why_closed: Exception | None = None
        self._left = Condition()

    def open(self) -> None:
        self._guarded(self._open)

    def next(self) -> Any:
        return self._guarded(self._next)

    def interrupt(self) -> None:
        if (opening := self._opening) is not None:
            opening.schedule.interrupt()

    def close(self, why: Exception | None = None) -> None:
        if self._pid != os.getpid():
            return
        self._why_closed = self._why_closed or why or anyio.ClosedResourceError("this pass is over")
        self.interrupt()
        if not self._inside:
            self._tear_down()

    def wait_until_closed(self) -> None:
        sleep_until(self._left, lambda: self._closed, perf_counter() + _TAKEOVER_WAIT)

    def _guarded(self, call: Callable[[], Any]) -> Any:
        if self._pid != os.getpid():
            raise anyio.ClosedResourceError("this pass belongs to the process that forked this one")
        try:
            self._inside = True
            if self._why_closed is None:
                return call()
        except Interrupted:
            if self._why_closed is None:
                raise
        finally:
            self._inside = False
            if self._why_closed is not None:
                self._tear_down()
        if isinstance(why := self._why_closed, StopIteration):
            return END
        self.is_broken = True
        raise type(why)(*why.args)

    def _open(self) -> Opening:
        history = self._history
        history.bad_samples, history.cpu, history.wall = [], 0.0, 0.0
        self._opening = opening = self._make_opening(self._kept.pop() if self._kept else None)
        try:
            opening.begin()
        except BaseException as error:
            self._fail(f"this pass could not start: {error!r}")
            raise
        return opening

    def _next(self) -> Any:
        opening = self._opening or self._open()
        if not opening.trail.produced:
            opening.trail.follow(self.settings.sampler_epoch())
        while True:
            try:
                made = self._take(opening)
            except TimedOut as error:
                opening.trail.mark()
                raise RuntimeError(*error.args) from None
            except WorkersFailed as error:
                self._fail(str(error))
                raise RuntimeError(*error.args) from None
            if made is None and opening.may_be_empty and not opening.trail.produced:
                opening = self._reopen(opening)
                continue
            if made is None:
                opening.trail.ended, self._why_closed = True, StopIteration()
                return END
            outcomes, source = [made[0]], made[1]
            del made  # no local may hold an error, which would make a cycle with its traceback
            if isinstance(source, Work):
                opening.trail.passed(source)
            else:
                opening.trail.advanced(source, outcomes[0])
            if not outcomes[0].exhausted:
                opening.trail.mark()
                return self._deliver(outcomes.pop(), pinned=opening.schedule.pins)

    def _take(self, opening: Opening) -> Made | None:
        if not self._watches_sampler:
            return opening.schedule.take()
        before = self.settings.sampler_epoch()
        try:
            return opening.schedule.take()
        finally:
            if (after := self.settings.sampler_epoch()) != before:
                opening.trail.sampler_epoch = after

    def _reopen(self, spent: Opening) -> Opening:
        """An iterable that was loaded with the state of its end has nothing left. Read it anew."""
        spent.trail.ended = True
        self._history.resume = spent.trail.origin._replace(finished=True)
        self._release(spent)
        return self._open()

    def _deliver(self, outcome: Outcome, *, pinned: bool) -> Any:
        history = self._history
        history.cpu, history.wall = history.cpu + outcome.cpu, history.wall + outcome.wall
        errors, outcome.error = [_rebuilt(outcome.error)], None
        if outcome.retried and not self._warned_of_retries:
            self._warned_of_retries = True
            _warn(
                "the sample at index {} raised {}, and was read again; further retries in this "
                "pass are not reported".format(*outcome.retried[0])
            )
        for index, error in outcome.bad:
            self._count_bad(index, _rebuilt(error))
        if errors[0] is not None:
            if outcome.index is not None and not self.settings.num_workers:
                errors[0].add_note(f"It was reading the sample at index {outcome.index}.")
            if outcome.index is not None and (most := self.settings.recipe.max_bad_samples):
                errors[0].add_note(f"Too many samples are bad for max_bad_samples={most}.")
            raise errors.pop()
        return pin_batch(outcome.batch) if self._pin and not pinned else outcome.batch

    def _count_bad(self, index: Any, error: BaseException) -> None:
        bad, most = self._history.bad_samples, self.settings.recipe.max_bad_samples
        if len(bad) >= most:
            error.add_note(
                f"The sample at index {index} is one more than max_bad_samples={most} allows; "
                "the loader's bad_samples lists the others."
            )
            raise error
        traceback.clear_frames(error.__traceback__)  # they hold the batch
        bad.append((index, error))
        last_line = str(error).strip().rpartition("\n")[2]
        _warn(
            f"the sample at index {index} is bad ({type(error).__name__}: {last_line}), and a "
            f"neighbour took its place; that is {len(bad)} of max_bad_samples={most}"
        )

    def _fail(self, why: str) -> None:
        self.is_broken, self._why_closed = True, RuntimeError(why)

    def _tear_down(self) -> None:
        if (opening := self._opening) is not None:
            self._release(opening)
            self._opening = None
        self._closed = True
        self._left.notify()

    def _release(self, opening: Opening) -> None:
        opening.schedule.close()
        pool, opening.pool = opening.pool, None
        if pool is not None and self.settings.persistent and pool.is_usable() and not self._kept:
            self._kept.append(pool)
        elif pool is not None:
            pool.close()


def _rebuilt(error: Any) -> Any:
    return error.rebuild() if isinstance(error, RemoteError) else error


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


class HostIterator:
    """One pass, read on the caller's thread. Dropping it ends the pass.

    A traceback keeps the locals of its frames, so `__next__` lets go of `self` on the way out.
    """

    def __init__(self, running: LoaderPass, meter: Meter | None, keep_alive: object) -> None:
        self._pass, self._meter, self._keep_alive = running, meter, keep_alive

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        running, meter = self._pass, self._meter
        try:
            batch = running.next() if meter is None else _timed(running, meter)
        finally:
            del self
        if batch is END:
            raise StopIteration
        return batch

    def __len__(self) -> int:
        return len(self._pass.settings.index_sampler) - self._pass.settings.skipped

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pass cannot be copied or pickled; save the loader's state_dict()")

    def close(self) -> None:
        """End the pass, and wait for its clean-up."""
        if self._meter is not None:
            self._meter.end()
        self._pass.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.close()

    def interrupt(self) -> None:
        self._pass.interrupt()

    def goes_on(self) -> bool:
        return not self._pass.is_broken


def _timed(running: LoaderPass, meter: Meter) -> Any:
    if meter.step.since:
        meter.step.stop()
    meter.wait.start()
    try:
        batch = running.next()
    finally:
        meter.wait.stop()
        meter.producer.fetch.total = meter.wait.total
    if batch is END:
        meter.end()
    else:
        meter.count_delivery(size_of(batch))
    return batch
