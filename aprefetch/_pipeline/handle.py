"""What a `Stream` and a `FanOut` have in common: closing, epochs, checkpoints and copying."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Self

from .. import _checks
from .._frameworks import lightning
from .._sources.adapt import adapt
from .._sync.threads import join, join_async
from .._torch_private.dynamo import untraced
from .pipeline import Lifetime, Pipeline
from .state import decode, encode


@untraced
class Handle:
    """A user's hold on a pipeline."""

    def __init__(self, lifetime: Lifetime) -> None:
        self._lifetime = lifetime
        self._pipeline = lifetime.pipeline

    @property
    def source(self) -> Any:
        """The object that the batches come from."""
        return self._pipeline.source.value

    def close(self) -> None:
        """End the pass and wait, 2 s at most, for its clean-up. A later pass is allowed."""
        self._end_pass()
        join(self._pipeline.clean_up_jobs())

    async def aclose(self) -> None:
        """Like `close`, without blocking the loop."""
        self._end_pass()
        await join_async(self._pipeline.clean_up_jobs())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def epochs(self, stop: int | None, *, start: int | None = None) -> Iterator[tuple[int, Self]]:
        """Yield `(epoch, self)` up to `stop`, calling `set_epoch` wherever the source has it.

        `start` defaults to the loaded epoch, else 0. With None for `stop` there is no last epoch.
        """
        pipeline = self._own_pipeline("epochs()")
        stop = None if stop is None else _checks.whole_number("stop", stop, 0)
        first = _checks.whole_number("start", pipeline.loaded_epoch if start is None else start, 0)

        def count() -> Iterator[tuple[int, Self]]:
            for epoch in itertools.count(first) if stop is None else range(first, stop):
                pipeline.set_epoch(epoch)
                yield epoch, self
            if stop and first < stop and not pipeline.latest.is_attended():
                pipeline.move_to_epoch(stop)  # the last one is over, even if it was left early

        return count()

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and the position after the last batch delivered."""
        pipeline = self._checkpointed("state_dict()")
        if lightning.held_batches(lightning.saving_trainer(), self):
            raise RuntimeError(
                "Lightning has fetched a batch ahead, as this stream has no length, so a "
                "checkpoint in mid-epoch would skip it; give it an aprefetch.DataLoader itself"
            )
        return encode(pipeline.position(), pipeline.step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """End the current pass, and make the next one go on from `state`."""
        pipeline = self._checkpointed("load_state_dict()")
        position, step = decode(state, len(pipeline.movers))
        self.close()
        pipeline.load(position)
        pipeline.step = step

    def __reduce__(self) -> tuple[Any, ...]:
        pipeline = self._own_pipeline("copying")
        latest = pipeline.latest
        has_place = latest.is_attended() or pipeline.steward.keeps or pipeline.options.checkpoint
        if (latest.begun and has_place) or pipeline.is_loaded():
            raise TypeError(
                "this stream cannot be copied or pickled, because its source is not where its "
                "batches are; copy it before its first pass, or save its state_dict()"
            )
        devices = [mover.device for mover in pipeline.movers]
        return _remake, (type(self), self.source, devices, pipeline.options)

    def _end_pass(self) -> None:
        self._pipeline.close()

    def _own_pipeline(self, method: str) -> Pipeline:
        return self._pipeline

    def _checkpointed(self, method: str) -> Pipeline:
        pipeline = self._own_pipeline(method)
        if not pipeline.options.checkpoint:
            raise NotOffered(f"{method} needs checkpoint=True, given when the stream is made")
        return pipeline


def _remake(kind: type[Handle], source: Any, devices: Any, options: Any) -> Handle:
    return kind(Lifetime(Pipeline(adapt(source, pack=options.pack), devices, options)))


class NotOffered(RuntimeError, AttributeError):
    """A member that this object lacks. `hasattr` says so, and a call gets the reason."""


@untraced
class WithoutState(Handle):
    """Hides the checkpoint methods from frameworks, which save whatever has them.

    Protocols look in the class, where None means absent; `hasattr` asks the object.
    """

    state_dict = load_state_dict = None  # type: ignore[assignment]

    def __getattribute__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict"):
            self._checkpointed(f"{name}()")
        return super().__getattribute__(name)
