"""The package's exceptions, and the carrying of others from user code across threads."""

import asyncio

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
