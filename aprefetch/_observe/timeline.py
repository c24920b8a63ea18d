"""Time the stages, and show them to whoever is watching: a trace, the profiler, Nsight."""

from collections import deque
from contextlib import ExitStack
from time import perf_counter
from typing import NamedTuple, TypeAlias

import torch

from .._device import nvtx
from .._torch_private.tensors import PROFILER_FLAG, PROFILER_STATE


class Span(NamedTuple):
    """One stretch of one stage."""

    track: str
    stage: str
    start: float
    end: float
    batch: int


class Level(NamedTuple):
    """How many batches a queue held."""

    track: str
    time: float
    queued: int


class Decision(NamedTuple):
    """A change that aprefetch has made by itself."""

    track: str
    time: float
    what: str
    why: str


Recording: TypeAlias = deque[Span | Level | Decision]
recordings: list[Recording] = []  # one per open `trace`


def watched() -> bool:
    return bool(recordings or nvtx.UNDER_NSIGHT or PROFILER_STATE.get(PROFILER_FLAG))


def record(event: Span | Level | Decision) -> None:
    for recording in tuple(recordings):
        recording.append(event)


class Stopwatch:
    """Adds up the time in one stage. One thread runs it; any may read it."""

    __slots__ = ("track", "stage", "total", "since", "batch", "_ranges")

    def __init__(self, track: str, stage: str) -> None:
        self.track = track
        self.stage = stage
        self.total = 0.0
        self.since = 0.0  # 0 while stopped
        self.batch = 0  # the number that the next span gets
        self._ranges: ExitStack | None = None

    def start(self) -> None:
        if watched():
            name = f"aprefetch.{self.stage}"
            self._ranges = ExitStack()
            self._ranges.callback(nvtx.open_range(name))
            if PROFILER_STATE.get(PROFILER_FLAG):
                self._ranges.enter_context(torch.profiler.record_function(name))
        self.since = perf_counter()

    def stop(self, *_: object) -> None:
        now = perf_counter()
        start, self.since = self.since or now, 0.0
        self.total += now - start
        if (ranges := self._ranges) is not None:
            self._ranges = None
            ranges.close()
            record(Span(self.track, self.stage, start, now, self.batch))
        self.batch += 1

    __enter__ = start
    __exit__ = stop

    def read(self) -> float:
        total, since = self.total, self.since
        return total + perf_counter() - since if since else total
