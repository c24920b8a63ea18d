"""`steps()`: a stream's batches across epochs, numbered."""

import operator
import warnings
from typing import Any, Generic, Self, TypeVar

from .._sources.reader import END
from .pipeline import Pipeline

T_co = TypeVar("T_co", covariant=True)


class Steps(Generic[T_co]):
    """Gives `(step, batch)`. It is no generator, so an error or a cancelled wait loses nothing."""

    def __init__(self, stream: Any, pipeline: Pipeline, stop: int | None) -> None:
        self._stream, self._pipeline, self._stop = stream, pipeline, stop
        self._batches: Any = None
        self._began_at = pipeline.step
        self._epoch_began_at: int | None = None  # None if the epoch may well have no batch left
        self._over = False

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, T_co]:
        try:
            while self._goes_on(iter):
                if (batch := next(self._batches, END)) is not END:
                    return self._numbered(batch)
                self._end_epoch()
        finally:
            del self  # or a traceback would keep the pass open
        raise StopIteration

    async def __anext__(self) -> tuple[int, T_co]:
        try:
            while self._goes_on(aiter):
                if (batch := await anext(self._batches, END)) is not END:
                    return self._numbered(batch)
                self._end_epoch()
        finally:
            del self
        raise StopAsyncIteration

    def _goes_on(self, iterate: Any) -> bool:
        pipeline = self._pipeline
        if self._over or (self._stop is not None and pipeline.step >= self._stop):
            self._batches, self._over = None, True
        elif self._batches is None:
            if pipeline.step == self._began_at > 0 and pipeline.was_left_early():
                self._rejoin_epoch()
            is_open = pipeline.latest.can_hand_over()
            self._epoch_began_at = None if is_open or pipeline.is_loaded() else pipeline.step
            (pipeline.move_to_epoch if is_open else pipeline.set_epoch)(pipeline.next_epoch())
            self._batches = iterate(self._stream)
            self._batches._cursor.reads_afresh = False  # the next epoch has to be set first
        return not self._over

    def _rejoin_epoch(self) -> None:
        """Go on where an earlier call stopped, as a run that was saved there would."""
        stream, options = self._stream, self._pipeline.options
        if options.checkpoint:
            stream.load_state_dict(stream.state_dict())
        elif options.restart is None and stream.stats().batches != operator.length_hint(stream, -1):
            warnings.warn(
                "steps() starts a new epoch, and skips the rest of the one that an earlier call "
                "stopped in; pass restart=False to go on with that, or restart=True to skip it",
                RuntimeWarning,
                stacklevel=4,
            )

    def _numbered(self, batch: Any) -> tuple[int, Any]:
        self._pipeline.step += 1
        return self._pipeline.step - 1, batch

    def _end_epoch(self) -> None:
        pipeline, self._batches = self._pipeline, None
        if pipeline.step != self._epoch_began_at:
            return
        self._over = True
        has_run_out = pipeline.step > self._began_at and pipeline.source.goes_on_when_reopened()
        if self._stop is not None or not has_run_out:
            cause = "cannot start again" if has_run_out else "is empty"
            raise ValueError(f"there is no batch for step {pipeline.step}: the source {cause}")
