"""A hash table in one file, which many processes fill and read.

The file holds a header, a sparse table of buckets, and entries, which are chained from those. An
entry's room is reserved under the lock, filled outside it, and linked in last. So a process that is
killed at any moment wastes some room at worst, and the kernel gives its lock back.

No offset is used twice, even after `clear`. So a slow writer cannot spoil another's entry.
"""

import contextlib
import os
import shutil
import stat
import struct
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from .._observe.machine import spare_memory
from .._sync import process
from .nameless import NamelessFile

if sys.platform != "win32":
    import fcntl

_HEADER, _LINK, _ENTRY = struct.Struct("7q"), struct.Struct("q"), struct.Struct("2q32s")
_TABLE = 4096  # its offset
_LOOK_EVERY = 2**23  # bytes, between two looks at what the machine has left
_OPEN, _FULL, _CLOSED = range(3)

_arenas: WeakValueDictionary[str, "Arena"] = WeakValueDictionary()
# The kernel's lock belongs to the whole process. One for all arenas, or it would see deadlocks.
_threads = [threading.RLock()]
process.child_resets.append(lambda: _threads.__setitem__(0, threading.RLock()))


class Header(NamedTuple):
    """What all processes know of an arena."""

    start: int  # entries before this offset have been cleared
    end: int
    hits: int = 0
    misses: int = 0
    status: int = _OPEN
    looked_at: int = 0  # the `end` up to which the machine is known to have room
    nbytes: int = 0


class Arena:
    """Values by keys of 32 bytes. Each process has one such object for one file."""

    def __init__(
        self, max_bytes: int, directory: Any, name: str = "", file: NamelessFile | None = None
    ) -> None:
        self._max_bytes, self._directory = max_bytes, directory
        self._buckets = min(max(max_bytes // 2048, 512), 2**21)
        self._name, self._owner = name or os.urandom(16).hex(), None if file else os.getpid()
        first = _TABLE + self._buckets * _LINK.size
        self._latest = Header(first, first)
        self._file: NamelessFile | None = file or NamelessFile.create(directory)
        if file is None:
            self._file.write(_HEADER.pack(*self._latest) + self._name.encode(), 0)
        _arenas[self._name] = self

    def header(self) -> Header:
        with self._locked():
            return self._latest

    def has_room(self) -> bool:
        """Tell whether it had at the last call, which is enough to spare encoding a value."""
        return self._latest.status == _OPEN and self._file is not None

    def get(self, key: bytes) -> memoryview | None:
        """Return a private copy."""
        with self._locked() as file:
            if file is None:
                return None
            header, found = self._latest, self._find(file, key)[1]
            hits, misses = header.hits + bool(found), header.misses + (not found)
            with contextlib.suppress(OSError):  # some file systems need room even for this
                self._save(file, header._replace(hits=hits, misses=misses))
        if found is None:
            return None
        value = np.empty(found[1], np.uint8).data
        is_whole = file.read_into(value, found[0])
        return value if is_whole and _read(file, _HEADER, 0)[0] == header.start else None

    def put(self, key: bytes, parts: Sequence[Any]) -> None:
        """Keep the bytes of some buffers, if there is room."""
        length = sum(memoryview(part).nbytes for part in parts)
        try:
            if (offset := self._reserve(key, _ENTRY.size + length)) is not None:
                self._fill(key, offset, parts, length)
        except OSError as error:
            self._stop(error.strerror or str(error))

    def clear(self, status: int = _OPEN) -> None:
        with self._locked() as file:
            if file is not None:
                header = self._latest
                counts = (header.hits, header.misses) if status == _CLOSED else (0, 0)
                self._save(file, Header(header.end + 1, header.end + 1, *counts, status))
                os.ftruncate(file.descriptor, _TABLE)

    def close(self) -> None:
        """In the process that made it, this frees the memory for all."""
        if self._owner == os.getpid():
            self.clear(_CLOSED)
        self._file = None  # which is closed when no thread is using it

    def __reduce__(self) -> tuple[Any, ...]:
        way: Any = (file := self._file)
        if file is not None and get_spawning_popen() is None:
            status = os.fstat(file.descriptor)
            way = f"/proc/{os.getpid()}/fd/{file.descriptor}", status.st_ino, status.st_dev
        return _found_again, (self._max_bytes, self._directory, self._name, way)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[NamelessFile | None]:
        """Bring `_latest` up to date. Give the file, or None if the arena is closed."""
        if (file := self._file) is None:
            yield None
            return
        with _threads[0]:
            try:
                fcntl.lockf(file.descriptor, fcntl.LOCK_EX)
                self._latest = Header(*_read(file, _HEADER, 0))
                yield None if self._latest.status == _CLOSED else file
            finally:
                fcntl.lockf(file.descriptor, fcntl.LOCK_UN)

    def _save(self, file: NamelessFile, header: Header) -> None:
        file.write(_HEADER.pack(*header), 0)
        self._latest = header

    def _bucket(self, key: bytes) -> int:
        return _TABLE + int.from_bytes(key[:8]) % self._buckets * _LINK.size

    def _find(self, file: NamelessFile, key: bytes) -> tuple[int, tuple[int, int] | None]:
        """Return the chain's first entry, and the value's offset and length."""
        (first,) = (offset,) = _read(file, _LINK, self._bucket(key))
        while offset >= self._latest.start:
            following, length, found = _read(file, _ENTRY, offset)
            if found == key:
                return first, (offset + _ENTRY.size, length)
            offset = following
        return first, None

    def _reserve(self, key: bytes, size: int) -> int | None:
        with self._locked() as file:
            header = self._latest
            if file is None or header.status != _OPEN or self._find(file, key)[1]:
                return None
            if size > (room := self._max_bytes - header.nbytes):
                if room < self._max_bytes / 50:  # or smaller values may yet fit
                    self._save(file, header._replace(status=_FULL))
                return None
            if (end := header.end + size) > header.looked_at:
                self._check_the_machine(size + _LOOK_EVERY)
                header = header._replace(looked_at=end + _LOOK_EVERY)
            self._save(file, header._replace(end=end, nbytes=header.nbytes + size))
            return header.end

    def _fill(self, key: bytes, offset: int, parts: Sequence[Any], length: int) -> None:
        if (writer := self._file) is None:
            return
        at = offset + _ENTRY.size
        for part in parts:
            writer.write(part, at)
            at += memoryview(part).nbytes
        with self._locked() as file:
            if file is not None and offset >= self._latest.start:
                first, found = self._find(file, key)
                if found is None:
                    file.write(_ENTRY.pack(first, length, key), offset)
                    file.write(_LINK.pack(offset), self._bucket(key))

    def _check_the_machine(self, size: int) -> None:
        if self._directory is None:
            if spare_memory() < size:
                raise OSError("memory is near its limit")
            return
        disk = shutil.disk_usage(self._directory)
        if disk.free - size < min(disk.total / 50, 2**30):  # which is left for checkpoints
            raise OSError("the disk is nearly full")

    def _stop(self, why: str) -> None:
        with self._locked() as file:
            if file is None or (header := self._latest).status != _OPEN:
                return
            self._latest = header._replace(status=_FULL)
            with contextlib.suppress(OSError):
                self._save(file, self._latest)
        warnings.warn(
            f"a Cache has stopped growing at {header.nbytes / 2**20:.0f} MiB ({why}); other "
            "results are computed each time",
            RuntimeWarning,
            stacklevel=1,
        )


def _read(file: NamelessFile, layout: struct.Struct, offset: int) -> tuple[Any, ...]:
    """What lies past the file's end has never been written."""
    return layout.unpack(os.pread(file.descriptor, layout.size, offset).ljust(layout.size, b"\0"))


def _found_again(max_bytes: int, directory: Any, name: str, way: Any) -> Arena:
    """Unpickle an arena. One that has gone, as from an earlier run, starts empty."""
    if (arena := _arenas.get(name)) is not None:
        return arena
    if way is None:  # it was closed, and each worker must not fill one of its own
        (arena := Arena(max_bytes, None, name)).close()
        return arena
    if isinstance(way, tuple):
        (path, *identity), way = way, None
        with contextlib.suppress(OSError):
            status = os.stat(path)
            is_nameless = stat.S_ISREG(status.st_mode) and not status.st_nlink
            if is_nameless and [status.st_ino, status.st_dev] == identity:
                file = NamelessFile(os.open(path, os.O_RDWR))
                way = file if os.pread(file.descriptor, 32, _HEADER.size) == name.encode() else None
    return Arena(max_bytes, directory, name, way)
