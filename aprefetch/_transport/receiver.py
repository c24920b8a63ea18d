"""Turn a message back into a batch, whose large tensors lie in the sender's slots.

Invariant: a delivered tensor's memory is never written again while any view of it lives, in this
process or in one forked from it. And no user sees a slot that is registered with CUDA, because
PyTorch does not track copies from such memory: it could be reused under their `non_blocking` copy.
"""

import ctypes
import io
import os
import pickle
import sys
from collections.abc import Callable, Container
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from .._batch.tensors import tensor_over
from .._sync import process
from .._torch_private.tensors import without_leak
from .message import Block, Leaf, Message, Place, leaf
from .slots import FREE, RETIRED, Lease, Slot, storage_over, tensor_on

_MOST_KEPT = 32  # batches in one sender's slots; a user who keeps more gets copies

# The leases, by address, that only the copy to a GPU will see.
for_gpu: WeakValueDictionary[int, Lease] = WeakValueDictionary()
_NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in (
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
    )
}
_forks = [0]  # counted before and after each, so that a lease taken in between is caught too


def _count_fork() -> None:
    _forks[0] += 1


process.before_forks.append(_count_fork)
process.after_forks.append(_count_fork)


class _Received(Lease):
    """A lease that goes back to another process."""

    def __init__(self, slot: Slot, nbytes: int) -> None:
        self._pid, self._forks = os.getpid(), _forks[0]
        super().__init__(slot, nbytes)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and os.getpid() == self._pid:
            self.slot.leased = False
            self.slot.state = FREE if _forks[0] == self._forks else RETIRED  # a child may have it


class Receiver:
    """The other end of one `Sender`. Its idle slots go when it does."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._slots: dict[int, Slot] = {}  # by inode

    def unpack(self, message: Message, *, to_gpu: bool = False) -> Any:
        """With `to_gpu`, the caller promises that only a CUDA mover gets the batch."""
        body, leaves, blocks, hidden = message
        to_gpu = to_gpu and not hidden
        # PyTorch pickles arrays, so a process forked later cannot write to them.
        private = () if to_gpu else {x[0] for x in leaves if not isinstance(x[1], torch.dtype)}
        memory = self._open(blocks, to_gpu, private) if blocks else []
        return _Unpickler(body, [_rebuild(each, memory) for each in leaves]).load()

    def _open(
        self, blocks: list[Block], to_gpu: bool, private: Container[Any]
    ) -> list[torch.UntypedStorage]:
        self._slots = {inode: s for inode, s in self._slots.items() if s.state != RETIRED}
        crowded = sum(slot.leased for slot in self._slots.values()) >= _MOST_KEPT * len(blocks)
        opened = []
        for index, block in enumerate(blocks):
            if isinstance(block, bytes):
                opened.append(_copy_of(block, len(block)))
                continue
            lease = _Received(slot := self._slot(block), block[-1])
            if crowded or index in private or (slot.is_pinned() and not to_gpu):
                opened.append(_copy_of(slot.address, lease.nbytes))
                continue
            if to_gpu:
                for_gpu[slot.address] = lease
            opened.append(storage_over(lease))
        return opened

    def _slot(self, place: Place) -> Slot:
        descriptor, inode, size, _ = place
        if inode not in self._slots:
            self._slots[inode] = Slot.open(self._pid, descriptor, inode, size)
        return self._slots[inode]


def _copy_of(source: bytes | int, nbytes: int) -> torch.UntypedStorage:
    copied = torch.empty(nbytes, dtype=torch.uint8, device="cpu")  # aligned, as NumPy's is not
    ctypes.memmove(copied.data_ptr(), source, nbytes)
    return storage_over(copied.numpy())


def _rebuild(described: Leaf, memory: list[torch.UntypedStorage]) -> Any:
    block, dtype, shape, stride, offset = described
    if isinstance(block, bytes):
        if (native := _NUMPY_DTYPES.get(dtype)) is None or not block:
            return tensor_on(_copy_of(block, len(block)), dtype, shape, stride)
        steps = [step * native.itemsize for step in stride]
        return tensor_over(np.ndarray(shape, native, bytearray(block), 0, steps))
    if isinstance(dtype, torch.dtype):
        return tensor_on(memory[block], dtype, shape, stride, offset)
    flat = tensor_on(memory[block], torch.uint8, [memory[block].nbytes()]).numpy()
    return np.ndarray(shape, dtype, flat, offset, stride)


class _Unpickler(pickle.Unpickler):
    """Puts the leaves back in their places."""

    def __init__(self, body: bytes, leaves: list[Any]) -> None:
        super().__init__(io.BytesIO(body))
        self._leaves = leaves

    def find_class(self, module: str, name: str) -> Any:
        if module == leaf.__module__ and name == leaf.__name__:
            return self._leaves.__getitem__
        return without_leak(super().find_class(module, name))
