"""Wait for a GPU without blocking the loop."""

from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from .._batch.tree import flatten
from .._sync import process
from .._sync.executor import Executor
from .._sync.threads import Jobs
from .._sync.waiting import wait_for_future
from .download import Download, QueuedWork
from .resolve import DeviceLike, resolve_device

T = TypeVar("T")
_executor = Executor(Jobs(), linger=0.5)  # a training loop calls again within that
process.services.add(_executor)


def to_host(batch: T) -> Coroutine[Any, Any, T]:
    """Start copying a batch to the CPU now, and return a coroutine for the detached result.

    The copies follow the work queued on each tensor's current stream.
    """
    download = Download(flatten(batch))
    return _finish(download.work, download.finish)


def synchronize(device: DeviceLike = None) -> Coroutine[Any, Any, None]:
    """Return a coroutine that ends after the work now queued on the device's current stream."""
    work = QueuedWork({resolve_device(device)})
    return _finish(work, work.wait)


async def _finish(work: QueuedWork, finish: Callable[[], T]) -> T:
    if work.queue:
        finished = _executor.submit("device waiter", finish, work.queue)
    else:
        finished = Future()
        finished.set_result(finish())
    try:
        await wait_for_future(finished)
        return finished.result()
    finally:
        del finished  # or it would make a cycle with the traceback of its error
