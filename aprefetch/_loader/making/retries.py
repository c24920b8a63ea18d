"""Try a read again, with a growing pause."""

import asyncio
import inspect
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..._sync import stopping
from ..._sync.run import run_now

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0  # seconds


def pauses(retries: int) -> Iterator[float | None]:
    """Yield, for each attempt, the pause that follows its failure; None for the last."""
    for attempt in range(retries):
        yield min(_FIRST_PAUSE * 2 ** min(attempt, 20), _LONGEST_PAUSE)
    yield None


class Retries:
    """Wraps the functions that read, and notes each read that needed another attempt."""

    def __init__(self, count: int, *, awaits: bool) -> None:
        self.notes: list[tuple[Any, str]] = []  # an index, and the last error that it had
        self.sleep: Callable[[float], object] = time.sleep  # gives True if nobody wants the read
        self._count, self._awaits = count, awaits

    def around(self, read: Callable[..., Any]) -> Callable[..., Any]:
        """The function's first argument is the index."""
        if not self._count:
            return read
        return partial(self._attempts, read) if self._awaits else partial(self._now, read)

    def _now(self, read: Callable[..., Any], *args: Any) -> Any:
        try:
            return run_now(self._attempts, read, *args)
        except RuntimeError as error:  # which a coroutine makes of a StopIteration
            if isinstance(error.__cause__, StopIteration) and str(error).startswith("coroutine"):
                raise error.__cause__ from None
            raise

    async def _attempts(self, read: Callable[..., Any], *args: Any) -> Any:
        waits, failure = pauses(self._count), list[tuple[Any, str]]()
        try:
            while True:
                try:
                    value = read(*args)
                    return await value if self._awaits and inspect.isawaitable(value) else value
                except Exception as error:
                    failure.clear()
                    if (pause := next(waits)) is None or stopping.was_asked():
                        raise
                    failure.append((args[0], repr(error)))
                    if self._awaits:
                        await asyncio.sleep(pause)
                    elif self.sleep(pause):
                        raise
        finally:
            self.notes += failure
