"""A file with no name, which ends with the last process that has it open."""

import os
import sys
import tempfile
from multiprocessing import reduction
from typing import Any, Self

from .._transport.slots import can_map, memory_file


class NamelessFile:
    """Owns a descriptor. It pickles only to a process that is being spawned."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def create(cls, directory: str | os.PathLike[str] | None = None) -> Self:
        if sys.platform == "win32":
            raise NotImplementedError("Cache and SharedList need Linux or macOS")
        if directory is None and can_map():
            file = cls(memory_file(b"cache or list of aprefetch"))
        else:
            with tempfile.TemporaryFile(dir=directory) as temporary:
                file = cls(os.dup(temporary.fileno()))
        os.fchmod(file.descriptor, 0o600)
        return file

    def write(self, data: Any, offset: int) -> None:
        left = memoryview(data).cast("B")
        while left:
            written = os.pwrite(self.descriptor, left, offset)
            left, offset = left[written:], offset + written

    def read_into(self, buffer: memoryview, offset: int) -> bool:
        """Return whether the file had enough."""
        while buffer and (count := os.preadv(self.descriptor, [buffer], offset)):
            buffer, offset = buffer[count:], offset + count
        return not buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (reduction.DupFd(self.descriptor),)

    def __del__(self, close: Any = os.close) -> None:
        close(self.descriptor)


def _inherited(duplicate: Any) -> NamelessFile:
    os.set_inheritable(descriptor := duplicate.detach(), False)
    return NamelessFile(descriptor)
