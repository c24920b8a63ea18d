"""`Cache`: results that all workers share."""

import inspect
import os
from collections.abc import Callable
from typing import ParamSpec, Self, TypeVar

from .. import _checks
from .arena import Arena
from .memo import Memo

P = ParamSpec("P")
T = TypeVar("T")


class Cache:
    """One arena that all workers share, under any loader and start method.

    It fills and never evicts, which is the best policy for shuffled epochs.

    Args:
        max_bytes: The most that it may hold. Memory is taken as it fills.
        directory: Keep it in a nameless file there, and not in memory.
    """

    def __init__(
        self, max_bytes: float, *, directory: str | os.PathLike[str] | None = None
    ) -> None:
        if isinstance(max_bytes, float) and max_bytes.is_integer():  # such as 20e9
            max_bytes = int(max_bytes)
        max_bytes = _checks.whole_number("max_bytes", max_bytes, 1, 2**50)
        if directory is not None and not os.path.isdir(directory := os.path.abspath(directory)):
            raise ValueError(f"directory must be a folder that exists, not {directory!r}")
        self._arena = Arena(max_bytes, directory)

    def memoize(self, function: Callable[P, T]) -> Callable[P, T]:
        """Return a picklable function, sync or async, that keeps a deterministic one's results.

        Its arguments are numbers, strings, bytes, paths or tuples of them. A hit is the caller's
        own, free to change. Each call of `memoize` has its own entries.
        """
        if not callable(function):
            raise TypeError(f"memoize takes a function, not {function!r:.60}")
        if inspect.isfunction(function) and function.__code__.co_varnames[:1] == ("self",):
            name = function.__name__
            raise TypeError(
                "memoize cannot decorate a method, as each object needs its own entries; write "
                f"`self.{name} = cache.memoize(self.{name})` in __init__"
            )
        return Memo(self._arena, function).memoized()

    @property
    def nbytes(self) -> int:
        """The bytes that its entries take."""
        return self._arena.header().nbytes

    @property
    def hits(self) -> int:
        """The calls, in all processes, that have found an entry."""
        return self._arena.header().hits

    @property
    def misses(self) -> int:
        """The calls, in all processes, that have not."""
        return self._arena.header().misses

    def clear(self) -> None:
        """Forget all entries and counts, in all processes, and give the memory back."""
        self._arena.clear()

    def close(self) -> None:
        """Give the memory back for good. Memoized functions then compute every result."""
        self._arena.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
