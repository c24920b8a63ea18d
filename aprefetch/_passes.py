"""What a `Stream` and a `FanOut` have in common: closing, epochs and checkpoints."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from . import _checks
from ._runtime.feed import Feed, Keeper
from ._runtime.threads import Job, join, join_async
from ._state import decode, encode


class Passes:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper

    @property
    def source(self) -> Any:
        return self._keeper.feed.source

    def close(self) -> None:
        """End the pass and wait, 2 s at most, for its clean-up. A later pass is allowed."""
        join(self._end_pass())

    async def aclose(self) -> None:
        """Like `close`, without blocking the loop."""
        await join_async(self._end_pass())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def epochs(self, stop: int, *, start: int | None = None) -> Iterator[tuple[int, Self]]:
        """Yield `(epoch, self)` up to `stop`, calling `set_epoch` wherever the source has it.

        `start` defaults to the loaded epoch, else 0.
        """
        feed = self._own_feed("epochs()")
        stop = _checks.whole_number("stop", stop, 0)
        first = feed.bookmark.loaded_epoch if start is None else start
        first = _checks.whole_number("start", first, 0)

        def count() -> Iterator[tuple[int, Self]]:
            for epoch in range(first, stop):
                feed.begin_epoch(epoch)
                yield epoch, self

        return count()

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and the position after the last batch delivered."""
        return encode(self._checkpointed_feed("state_dict()").position())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """End the current pass, and make the next one go on from `state`."""
        feed = self._checkpointed_feed("load_state_dict()")
        position = decode(state)
        self.close()
        feed.restore(position)

    def _end_pass(self) -> list[Job]:
        return self._keeper.feed.close()

    def _own_feed(self, method: str) -> Feed:
        return self._keeper.feed

    def _checkpointed_feed(self, method: str) -> Feed:
        feed = self._own_feed(method)
        if not feed.options.checkpoint:
            raise RuntimeError(f"{method} needs checkpoint=True, given when the stream is made")
        return feed
