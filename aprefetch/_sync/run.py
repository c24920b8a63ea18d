"""`run`: the fastest event loop at hand, with no change to the loop policy."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Do as `asyncio.run`, on uvloop except on Windows."""
    if not asyncio.iscoroutine(coroutine):
        raise TypeError(
            f"coroutine must be a called async function, like main(), not {coroutine!r}"
        )
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        coroutine.close()
        raise RuntimeError("an event loop is already running, as in a notebook; use `await` here")
    with asyncio.Runner(loop_factory=loop_factory()) as runner:
        return runner.run(coroutine)


def loop_factory() -> Callable[[], asyncio.AbstractEventLoop]:
    if sys.platform == "win32":
        return asyncio.new_event_loop
    import uvloop

    return uvloop.new_event_loop


def run_now(function: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
    """Call code that is written once for threads and tasks, where it never suspends."""
    try:
        function(*args).send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("it has awaited something that suspends")
