"""Memory that is mapped once, leased to one tensor at a time, and used again.

Fresh memory is what makes a large batch slow: each page is faulted in by both processes and then
unmapped. A slot pays that once. Its first page is a header that both sides can see, so a receiver
gives a slot back by writing one byte, and nobody ever waits for one.

Invariant: a slot is written only while it is `FREE` and no lease of it lives in either process.
"""

import ctypes
import errno
import functools
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from .._batch.tensors import tensor_over

FREE, SENT, RETIRED = range(3)  # the header's first byte; a retired slot is never used again
_STATE, _MAPPED, _PINNED = range(3)  # the header's bytes
_PR_GET_DUMPABLE = 3
_HEADER = mmap.PAGESIZE
_holding_descriptors: WeakSet["Slot"] = WeakSet()
_libc: Any = None
if sys.platform == "linux":
    # Python's own mmap holds a descriptor, and some of its builds lack os.memfd_create.
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def can_map() -> bool:
    return _libc is not None


def can_share(pid: int) -> bool:
    """Tell whether this process can make nameless files that another can open through /proc."""
    try:
        os.close(memory_file())
        is_ours = os.readlink("/proc/self") == str(pid)
        return is_ours and _libc.prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1  # changing user clears it
    except (OSError, AttributeError):
        return False


def memory_file(label: bytes = b"aprefetch") -> int:
    """Return the descriptor of a nameless file in memory, closed on exec. /proc shows `label`."""
    return _checked(_libc.memfd_create(label, 1))


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


class Slot:
    """One mapping. It is unmapped when the last reference to it goes."""

    address = 0
    descriptor = -1  # the sender's, until the receiver has mapped the slot
    inode = 0
    leased = False  # in this process
    unpin: Callable[[Callable[[], object]], None] | None = None  # gets what unmaps the slot

    def __init__(self, size: int, descriptor: int = -1) -> None:
        """Map a file, or nameless memory. Neither is copy-on-write, which CUDA cannot follow."""
        kind = mmap.MAP_SHARED | (0 if descriptor >= 0 else mmap.MAP_ANONYMOUS)
        access, length = mmap.PROT_READ | mmap.PROT_WRITE, _HEADER + size
        start = _checked(_libc.mmap(None, length, access, kind | mmap.MAP_POPULATE, descriptor, 0))
        self.size = size
        self._unmap = functools.partial(_libc.munmap, start, length)
        self._header = (ctypes.c_uint8 * 3).from_address(start)
        self.address = start + _HEADER

    @classmethod
    def create(cls, size: int) -> "Slot":
        """Make a slot that another process can `open`."""
        # Most of the descriptors must stay free for the dataset.
        if 4 * len(_holding_descriptors) >= os.sysconf("SC_OPEN_MAX"):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not can_share(os.getpid()):  # any longer
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))
        descriptor = memory_file()
        try:
            os.posix_fallocate(descriptor, 0, _HEADER + size)  # or a shortage is a later SIGBUS
            slot = cls(size, descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        slot.descriptor, slot.inode = descriptor, os.fstat(descriptor).st_ino
        _holding_descriptors.add(slot)
        return slot

    @classmethod
    def open(cls, pid: int, descriptor: int, inode: int, size: int) -> "Slot":
        """Map another process's slot."""
        gone = ConnectionError(
            f"process {pid} ended, or changed its user, before its batch was received"
        )
        try:
            own = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR)
        except (FileNotFoundError, ProcessLookupError, PermissionError) as error:
            raise gone from error
        try:
            if os.fstat(own).st_ino != inode:
                raise gone
            slot = cls(size, own)
        finally:
            os.close(own)
            del gone  # or it would make a cycle with its traceback
        slot.note_mapped()
        return slot

    @property
    def state(self) -> int:
        return int(self._header[_STATE])

    @state.setter
    def state(self, state: int) -> None:
        self._header[_STATE] = state

    def note_mapped(self) -> None:
        self._header[_MAPPED] = True

    def is_pinned(self) -> bool:
        """Tell whether either process has registered the slot with CUDA."""
        return bool(self._header[_PINNED])

    def note_pinned(self, unpin: Callable[[Callable[[], object]], None]) -> None:
        self.unpin, self._header[_PINNED] = unpin, True

    def close_descriptor_once_mapped(self) -> None:
        if self.descriptor >= 0 and self._header[_MAPPED]:
            descriptor, self.descriptor = self.descriptor, -1
            _holding_descriptors.discard(self)
            os.close(descriptor)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self.address or is_finalizing():
            return
        if self.descriptor >= 0:
            os.close(self.descriptor)
        self._header = (ctypes.c_uint8 * 3)(RETIRED)  # in a cycle, a lease may be finalized later
        if self.unpin is None:
            self._unmap()
        else:
            self.unpin(self._unmap)


class Lease:
    """The use of a slot, which lasts as long as any tensor, array or view over it."""

    def __init__(self, slot: Slot, nbytes: int) -> None:
        self.slot = slot
        self.nbytes = nbytes
        slot.leased = True

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = self.slot.address, False
        return {"data": data, "shape": (self.nbytes,), "typestr": "|u1", "version": 3}

    def __del__(self) -> None:
        self.slot.leased = False


def storage_over(owner: Any) -> torch.UntypedStorage:
    """Return a storage over a lease, or an array of bytes, which it keeps alive."""
    return tensor_over(np.asarray(owner)).untyped_storage()


def tensor_on(
    storage: torch.UntypedStorage, dtype: torch.dtype, shape: Any, stride: Any = (), offset: int = 0
) -> torch.Tensor:
    """Return a tensor over a storage. It is no view, and has a version counter of its own."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, stride)
