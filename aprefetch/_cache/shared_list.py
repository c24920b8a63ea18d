"""`SharedList`: a long list that workers read without copying it."""

import mmap
import operator
import pickle
from array import array
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any, SupportsIndex, TypeVar, overload

from .encoding import pickled
from .nameless import NamelessFile

T = TypeVar("T")


class SharedList(Sequence[T]):
    """A read-only sequence whose items lie pickled in one buffer, which all workers share.

    Reading a list's item writes its reference count, so a forked worker copies the list page by
    page. Here each read gives a new copy of one item, and writes nothing that is shared.
    """

    def __init__(self, items: Iterable[T]) -> None:
        if isinstance(items, str | bytes | Mapping) or not (
            isinstance(items, Iterable) or hasattr(items, "__getitem__")
        ):
            raise TypeError(f"items must be a list or another iterable, not {items!r:.60}")
        file, edges = NamelessFile.create(), array("q", [0])
        with open(file.descriptor, "wb", closefd=False) as writer:
            for item in items:
                try:
                    edges.append(edges[-1] + writer.write(pickled(item)))
                except (pickle.PicklingError, TypeError, AttributeError) as error:
                    raise TypeError(f"item {len(edges) - 1} cannot be pickled: {error}") from error
            writer.write(bytes(-edges[-1] % edges.itemsize))
            writer.write(edges)
        self.__setstate__((file, len(edges) - 1))

    def __len__(self) -> int:
        return len(self._edges) - 1

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        number, length = operator.index(index), len(self._edges) - 1
        if not -length <= number < length:
            raise IndexError(f"index {number} is out of range for a SharedList of {length} items")
        number %= length
        item: T = pickle.loads(self._buffer[self._edges[number] : self._edges[number + 1]])
        return item

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SharedList | list):
            return NotImplemented
        return other is self or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __repr__(self) -> str:
        return f"<SharedList of {len(self)} items, in {len(self._buffer):,} bytes>"

    def __deepcopy__(self, memo: Any) -> "SharedList[T]":
        return self

    def __getstate__(self) -> tuple[NamelessFile | bytes, int]:
        return self._buffer[:] if get_spawning_popen() is None else self._file, len(self)

    def __setstate__(self, state: tuple[NamelessFile | bytes, int]) -> None:
        contents, length = state
        self._file = contents if isinstance(contents, NamelessFile) else NamelessFile.create()
        if isinstance(contents, bytes):
            self._file.write(contents, 0)
        self._buffer = mmap.mmap(self._file.descriptor, 0, access=mmap.ACCESS_READ)
        self._edges = memoryview(self._buffer)[-8 * (length + 1) :].cast("q")
