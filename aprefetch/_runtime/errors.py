"""The package's exceptions, and the carrying of others from user code across threads."""

import asyncio
import contextlib
import traceback
from collections.abc import Iterator

from .._torch_private import owns_workers

# Raised in a consumer, these would pass for the end of the batches, or of its task.
_SILENT = (StopIteration, StopAsyncIteration, GeneratorExit, asyncio.CancelledError)


class Stalled(TimeoutError):
    """No batch came within the stream's `timeout`. The pass goes on: the next wait may get it."""


class Overloaded(RuntimeError):
    """A `Batcher` or `Channel` was full, and did not accept the item."""


def deliverable(error: BaseException, origin: str) -> BaseException:
    """Return what a consumer should get for an exception that `origin` raised."""
    return wrapped(error, origin) if isinstance(error, _SILENT) else error


def wrapped(error: BaseException, origin: str) -> RuntimeError:
    wrapper = RuntimeError(f"{origin} raised {type(error).__name__}")
    wrapper.__cause__ = error
    return wrapper


@contextlib.contextmanager
def workers_released(error: BaseException | None) -> Iterator[None]:
    """After the block, clear the frames of a traceback that would keep DataLoader workers alive.

    That may wait for the workers. Other frames keep their locals, for a debugger.
    """
    frames = [
        frame
        for frame, _ in traceback.walk_tb(None if error is None else error.__traceback__)
        # Ours are still running, and a copy of their locals would hold the error.
        if frame.f_globals.get("__package__") != __package__
        and any(map(owns_workers, list(frame.f_locals.values())))
    ]
    yield
    for frame in frames:
        with contextlib.suppress(RuntimeError):  # the frame is still running
            frame.clear()
        _ = frame.f_locals  # before 3.13 this is a copy, which a read brings up to date
