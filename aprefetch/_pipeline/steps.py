"""`steps()`: a stream's batches across epochs, numbered."""

import operator
from typing import Any, Generic, Self, TypeVar

from .._sources.reader import END
from .._torch_private.dynamo import untraced
from .cursor import Cursor
from .handle import Handle
from .iterators import AsyncBatchIterator, BatchIterator, refuse_if_async_only, sync_iterator
from .pipeline import Lifetime

T_co = TypeVar("T_co", covariant=True)


class OpenEpoch:
    """The pass that `steps()` is in. The stream holds it, so that a later call can go on."""

    batches: BatchIterator[Any] | AsyncBatchIterator[Any] | None = None
    began_at: int | None = None  # the step; None if the epoch may well have had no batch left


@untraced
class Steps(Generic[T_co]):
    """Gives `(step, batch)`. It is no generator, so an error or a cancelled wait loses nothing."""

    def __init__(
        self, stream: Handle, lifetime: Lifetime, epoch: OpenEpoch, stop: int | None
    ) -> None:
        self._stream, self._lifetime, self._epoch, self._stop = stream, lifetime, epoch, stop
        self._pipeline = lifetime.pipeline
        self._began_at = self._pipeline.step
        self._is_new, self._over = True, False

    def __iter__(self) -> Self:
        refuse_if_async_only(self._pipeline)
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, T_co]:
        try:
            while (cursor := self._cursor(blocking=True)) is not None:
                if (batch := cursor.next()) is not END:
                    return self._numbered(batch)
                self._end_epoch()
        finally:
            del self  # or a traceback would keep the stream, and so its pass
        raise StopIteration

    async def __anext__(self) -> tuple[int, T_co]:
        try:
            while (cursor := self._cursor(blocking=False)) is not None:
                if (batch := await cursor.next_async()) is not END:
                    return self._numbered(batch)
                self._end_epoch()
        finally:
            del self
        raise StopAsyncIteration

    def _cursor(self, *, blocking: bool) -> Cursor | None:
        pipeline, epoch = self._pipeline, self._epoch
        if self._over or (self._stop is not None and pipeline.step >= self._stop):
            self._over = True
            return None
        if self._is_new and (epoch.batches is None or epoch.batches.cursor.is_out()):
            epoch.batches = None
            if pipeline.step and pipeline.was_left_early():
                self._rejoin_epoch()
        self._is_new = False
        if epoch.batches is None:
            is_open = pipeline.latest.can_hand_over()
            epoch.began_at = None if is_open or pipeline.is_loaded() else pipeline.step
            (pipeline.move_to_epoch if is_open else pipeline.set_epoch)(pipeline.next_epoch())
            # A pass that has only the source's end left must not read on before `set_epoch`.
            make: Any = sync_iterator if blocking else AsyncBatchIterator
            epoch.batches = make(self._lifetime, [0], Cursor, reads_afresh=False)
        return epoch.batches.cursor

    def _rejoin_epoch(self) -> None:
        """Go on in an epoch whose pass has been closed, as a run that was saved there would."""
        stream, pipeline = self._stream, self._pipeline
        delivered = pipeline.latest.lanes[0].meter.batches
        if pipeline.options.checkpoint:
            stream.load_state_dict(stream.state_dict())
        elif pipeline.options.restart is None and delivered != operator.length_hint(stream, -1):
            raise RuntimeError(
                "steps() would skip the rest of an epoch whose pass has been closed; keep the "
                "stream open between calls, or pass checkpoint=True to go on in that epoch, or "
                "restart=True to start the next"
            )

    def _numbered(self, batch: Any) -> tuple[int, Any]:
        self._pipeline.step += 1
        return self._pipeline.step - 1, batch

    def _end_epoch(self) -> None:
        pipeline, self._epoch.batches = self._pipeline, None
        if pipeline.step != self._epoch.began_at:
            return
        self._over = True
        has_run_out = pipeline.step > self._began_at and pipeline.steward.goes_on_when_reopened()
        if self._stop is not None or not has_run_out:
            cause = "cannot start again" if has_run_out else "is empty"
            raise ValueError(f"there is no batch for step {pipeline.step}: the source {cause}")
