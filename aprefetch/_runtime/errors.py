"""The package's exceptions, and the carrying of others from user code across threads."""

import asyncio
import contextlib
import traceback

from .._torch_private import owns_workers

# Raised in a consumer, these would pass for the end of the batches, or of its task.
_SILENT = (StopIteration, StopAsyncIteration, GeneratorExit, asyncio.CancelledError)


class Stalled(TimeoutError):
    """No batch came within the stream's `timeout`. The pass goes on: the next wait may get it."""


class Overloaded(RuntimeError):
    """A `Batcher` or `Channel` was full, and did not accept the item."""


def deliverable(error: BaseException, origin: str) -> BaseException:
    """Return what a consumer should get for an exception that `origin` raised."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__package__") == __package__:
            continue  # still running, and a copy of its locals would hold the error
        # The workers would live as long as the error. Other frames keep their locals, for pdb.
        if any(map(owns_workers, list(frame.f_locals.values()))):
            with contextlib.suppress(RuntimeError):  # the frame is still running
                frame.clear()
            _ = frame.f_locals  # before 3.13 this is a copy, which a read brings up to date
    return wrapped(error, origin) if isinstance(error, _SILENT) else error


def wrapped(error: BaseException, origin: str) -> RuntimeError:
    wrapper = RuntimeError(f"{origin} raised {type(error).__name__}")
    wrapper.__cause__ = error
    return wrapper
