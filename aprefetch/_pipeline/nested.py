"""The adapter for a stream that is another's source."""

from typing import Any

import anyio

from .._errors import Stalled
from .._sources.reader import Interrupted, Reader
from .._sources.restart import AFRESH, GOES_ON
from .._sources.source import Reading, Source
from .pipeline import Pipeline


class StreamSource(Source):
    """It starts again only if its own source does."""

    def __init__(self, stream: Any, inner: Pipeline) -> None:
        super().__init__(stream)
        self.is_async, self.is_one_shot = inner.steward.needs_a_loop, inner.steward.keeps
        declared = GOES_ON if inner.steward.keeps else AFRESH
        is_known = inner.options.restart is not None
        self.restart = declared if is_known else inner.source.restart
        self._has_work_in_iter = inner.source.has_work_in_iter()

    def reader(self, reading: Reading) -> Reader:
        return super().reader(reading) if self.is_async else StreamReader(reading.owner)

    def has_work_in_iter(self) -> bool:
        return self._has_work_in_iter

    def parts(self) -> list[Any]:
        return [self.value]  # which passes `set_epoch` on, when its own source is idle


class StreamReader(Reader):
    """Leaves the inner pass with the outer one, and passes the inner one's timeouts on."""

    def read(self) -> Any:
        try:
            self.interrupt(self._owner.is_done())  # in case that was asked for while it was opening
            return super().read()
        except anyio.ClosedResourceError:
            if self._owner.is_done():
                raise Interrupted from None
            raise

    def survives(self, error: Exception) -> bool | None:
        if isinstance(error, anyio.ClosedResourceError):
            return False
        return True if isinstance(error, Stalled) else None

    def interrupt(self, for_good: bool) -> None:
        if for_good and (iterator := self.iterator) is not None:
            self._cut_short(iterator)

    def close(self) -> None:
        if (iterator := self.let_go()[0]) is not None:
            iterator.close()

    def _cut_short(self, iterator: Any) -> None:
        iterator.cursor.leave()
