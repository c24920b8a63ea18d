"""The package's exceptions, and the carrying of others from user code across threads."""

import asyncio
import contextlib
from collections.abc import Iterator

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
def naming(place: str) -> Iterator[None]:
    """Have an error say what was being read, and keep its type."""
    try:
        yield
    except Exception as error:
        if [*map(type, error.args)] == [str] and error.args[0] == str(error):
            error.args = (f"{error}, in {place}",)
        if place not in str(error):
            error.add_note(f"It was reading {place}.")
        raise
