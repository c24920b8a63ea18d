"""Measure one setting, within a deadline."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from .._device.download import QueuedWork
from .._errors import Stalled
from .._loader.loader import DataLoader as OurLoader
from .._observe.machine import memory_of
from .._pipeline.stream import Stream, stream
from .._torch_private.loaders import WorkerPool, persistent_iterator
from .settings import Candidate, for_trial

_LATE, _ENDED = object(), object()
# The stream only keeps the deadline. Any help that it gave would be missing from the tuned loader.
_AS_THE_PLAIN_LOOP: dict[str, Any] = {"depth": 0, "pack": False, "snapshot": False, "timeout": 0.05}
_AS_THE_PLAIN_LOOP |= {"restart": True, "force_overlap": True, "sharded": True}


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One measured setting. If it failed, `error` says why and the rate is 0."""

    settings: dict[str, Any]  # keyword arguments for DataLoader
    batches_per_second: float = 0.0  # over an epoch, start-up included
    speedup: float = 0.0  # over the loader as it was given
    first_batch: float | None = None  # seconds
    memory: int | None = None  # bytes, of this process and its workers; Linux only
    busy: float | None = None  # the share of the time spent in `step`
    error: str | None = None


@dataclass
class _TimedPass:
    """The times of one pass of a trial."""

    started: float = field(default_factory=perf_counter)
    first_arrival: float = 0.0
    steps_ended: list[float] = field(default_factory=list)
    stepping: float = 0.0
    ended: float | None = None  # set only if the source came to its end


class Measurement:
    """Runs for about `seconds`, and gives up at `deadline`."""

    def __init__(
        self, loader: DataLoader[Any], settings: Candidate, step: Callable[[Any], object] | None
    ) -> None:
        self._loader = loader
        self._settings = settings
        self._step = step
        # Workers deliver in rounds, so a rate is taken from the end of one to the end of another.
        self._round = max(settings.num_workers, 1)
        self._passes: list[_TimedPass] = []
        self._other_children = set(multiprocessing.active_children())

    def run(self, seconds: float, deadline: float) -> Trial:
        keywords = self._settings.keywords(self._loader)
        try:
            with (
                for_trial(self._loader, self._settings) as loader,
                _workers_ended(loader),
                stream(loader, **_AS_THE_PLAIN_LOOP) as batches,
            ):
                self._read(batches, seconds, deadline)
                memory = self._measure_memory(batches, deadline)
            rate = self._rate()
        except _StepFailed as failed:
            raise failed.args[0] from None
        except Exception as error:
            lines = str(error).strip().splitlines() or [""]
            return Trial(settings=keywords, error=f"{type(error).__name__}: {lines[-1]}")
        first, last = self._passes[0], self._passes[-1]
        stepping = sum(each.stepping for each in self._passes)
        span = (last.ended or last.steps_ended[-1]) - first.first_arrival
        return Trial(
            settings=keywords,
            batches_per_second=rate,
            first_batch=first.first_arrival - first.started,
            memory=memory,
            busy=min(stepping / span, 1.0) if self._step else None,
        )

    def _read(self, batches: Stream[Any], seconds: float, deadline: float) -> None:
        started = perf_counter()
        while True:
            self._read_pass(batches, started + seconds, deadline)
            latest = self._passes[-1]
            if not latest.steps_ended:
                self._passes.pop()
                if self._passes:
                    return
                if latest.ended:
                    raise ValueError("the loader gave no batches")
                raise TimeoutError(f"no batch within {perf_counter() - started:.1f} s")
            # Persistent workers show their worth only from the second epoch on.
            again = self._settings.persistent_workers and len(self._passes) == 1
            fits = 2 * perf_counter() - latest.started < (deadline if again else started + seconds)
            if not (latest.ended and fits):
                return

    def _read_pass(self, batches: Stream[Any], enough_at: float, deadline: float) -> None:
        iterator, this = iter(batches), _TimedPass()
        self._passes.append(this)
        while (batch := _next_batch(iterator, deadline)) is not _LATE:
            if batch is _ENDED:
                this.ended = perf_counter()
                return
            this.first_arrival = this.first_arrival or perf_counter()
            self._take_step(batch, batches, this)
            rounds, rest = divmod(len(this.steps_ended), self._round)
            if rounds >= 3 and not rest and perf_counter() >= enough_at:
                return

    def _take_step(self, batch: Any, batches: Stream[Any], this: _TimedPass) -> None:
        began = perf_counter()
        if self._step is not None:
            try:
                self._step(batch)
            except Exception as error:
                raise _StepFailed(error) from None
            QueuedWork({batches.device}).wait()
        this.steps_ended.append(perf_counter())
        this.stepping += this.steps_ended[-1] - began

    def _measure_memory(self, batches: Stream[Any], deadline: float) -> int | None:
        # Only after the timing: workers would run ahead meanwhile, and seem faster than they are.
        if self._passes[-1].ended and not self._settings.persistent_workers:
            _next_batch(iter(batches), deadline)  # the workers went with the epoch
        workers = set(multiprocessing.active_children()) - self._other_children
        return memory_of([os.getpid(), *(worker.pid for worker in workers)])

    def _rate(self) -> float:
        persistent = self._settings.persistent_workers
        whole = [(len(p.steps_ended), p.ended - p.started) for p in self._passes if p.ended]
        if counted := whole[persistent:] or whole:
            return sum(batches for batches, _ in counted) / sum(time for _, time in counted)
        this = self._passes[0]
        rounds = this.steps_ended[self._round - 1 :: self._round]
        if len(rounds) < 2:
            raise TimeoutError(f"only {len(this.steps_ended)} batch(es) came in the time allowed")
        settled = rounds[len(rounds) // 3 :]  # the first rounds may have piled up during start-up
        steady = (len(settled) - 1) * self._round / (settled[-1] - settled[0])
        with contextlib.suppress(TypeError):  # an epoch of unknown length hides its start-up
            length = len(self._loader)
            if not persistent and length > self._round:
                return length / (rounds[0] - this.started + (length - self._round) / steady)
        return steady


def _next_batch(iterator: Iterator[Any], deadline: float) -> Any:
    while perf_counter() < deadline:
        with contextlib.suppress(Stalled):
            return next(iterator, _ENDED)
    return _LATE


class _StepFailed(Exception):
    """The fault is in the user's step, so no other setting would fare better."""


@contextlib.contextmanager
def _workers_ended(loader: DataLoader[Any]) -> Iterator[None]:
    try:
        yield
    finally:
        if isinstance(loader, OurLoader):
            loader.close()
        elif (pool := WorkerPool.behind(persistent_iterator(loader))) is not None:
            pool.shut_down(loader)
