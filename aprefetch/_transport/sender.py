"""Turn a batch into a message: small tensors inside it, and large ones in shared slots.

PyTorch sends each tensor as a new shared file, with a socket handshake to pass its descriptor.
What is not a plain CPU tensor still goes that way, and so do large ones where there are no slots.
"""

import ctypes
import errno
import io
import math
import os
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._batch.reachable import reachable_tensors
from .._batch.tensors import SMALL, is_dense, is_numeric, is_plain
from .._batch.tree import Flat, opaque_values
from .message import Block, Leaf, Message, leaf
from .pool import SlotPool
from .slots import FREE, SENT, Lease, Slot, can_share, storage_over, tensor_on

INLINE_WITHOUT_SLOTS = 2**18  # bytes; above this, a pipe costs more than PyTorch's handshake
_WIDEST_SPAN = 4  # times its views' bytes; a wider stretch of a storage is not worth sending


class Sender:
    """One process's end of a link to one `Receiver`."""

    def __init__(self, *, by_value: bool = False) -> None:
        """With `by_value`, unusual tensors are copied too, and never shared as PyTorch would."""
        self._by_value = by_value
        self.pid = os.getpid()
        self.has_slots = can_share(self.pid)
        self.pool = SlotPool(Slot.create)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a tensor that can be sent without copying, if it is large."""
        if (lease := self.lease(math.prod(shape) * dtype.itemsize)) is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return tensor_on(storage_over(lease), dtype, shape)

    def pack(self, batch: Any, *, pins: bool = False) -> Message:
        """With `pins`, the receiver wants to know of hidden tensors even if they are small."""
        body = io.BytesIO()
        pickler = _BatchPickler(body, self.has_slots)
        if self._by_value:
            rules = pickler.dispatch_table.items()
            pickler.dispatch_table = {k: r for k, r in rules if not _is_torchs_sharing(r)}
        pickler.dump(batch)
        values, layout = pickler.values, _Layout(self)
        leaves = layout.place(values)
        for lease in layout.leases:  # only now, when nothing more can fail
            lease.slot.state = SENT
        self.pool.end_batch()
        hidden = bool(layout.leases or pins) and _hides_some(batch, values)
        return body.getvalue(), leaves, layout.blocks, hidden

    def lease(self, nbytes: int) -> Lease | None:
        if nbytes < SMALL or not self.has_slots:
            return None
        try:
            return self.pool.take(nbytes)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.EPERM):
                return None  # it goes inside the message
            raise RuntimeError(
                f"no shared memory for a tensor of {nbytes / 2**20:.1f} MiB ({error.strerror}); "
                "use smaller batches, fewer workers or a lower prefetch_factor"
            ) from error


class _BatchPickler(ForkingPickler):
    """Sets aside the tensors and arrays that we carry ourselves."""

    def __init__(self, file: io.BytesIO, has_slots: bool) -> None:
        super().__init__(file)
        self.values: list[Any] = []
        self._has_slots = has_slots

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor:
            ours = value.is_cpu and is_plain(value)
            ours = ours and (self._has_slots or value.nbytes <= INLINE_WITHOUT_SLOTS)
        elif type(value) is np.ndarray:
            ours = value.nbytes >= SMALL and is_numeric(value) and value.dtype.isnative
            ours = ours and self._has_slots
        else:
            ours = False
        if not ours:
            return NotImplemented
        self.values.append(value)
        return leaf, (len(self.values) - 1,)


class _Layout:
    """Where the memory of one batch goes. Views of one storage arrive as views of one."""

    def __init__(self, sender: Sender) -> None:
        self.blocks: list[Block] = []
        self.leases: list[Lease] = []
        self._sender = sender

    def place(self, values: list[Any]) -> list[Leaf]:
        leaves: dict[int, Leaf] = {}
        groups: dict[tuple[int, torch.dtype], dict[int, Tensor]] = {}
        for index, value in enumerate(values):
            if type(value) is not Tensor:
                leaves[index] = self._array(value)
            elif not value.nbytes or value.is_neg() or value.is_conj():
                leaves[index] = self._alone(value.clone())
            else:
                start = value.data_ptr() - int(value.storage_offset()) * value.itemsize
                groups.setdefault((start, value.dtype), {})[index] = value
        for (start, _), views in groups.items():
            if len(views) == 1:
                ((index, only),) = views.items()
                if only.nbytes < SMALL and only.is_contiguous():
                    leaves[index] = self._alone(only)
                    continue
            leaves |= self._together(start, views)
        return [leaves[index] for index in range(len(values))]

    def _alone(self, dense: Tensor) -> Leaf:
        address, nbytes = dense.data_ptr(), dense.nbytes
        memory = (
            ctypes.string_at(address, nbytes) if nbytes < SMALL else self._copy(address, nbytes)
        )
        return memory, dense.dtype, tuple(dense.shape), dense.stride(), 0

    def _together(self, start: int, views: dict[int, Tensor]) -> dict[int, Leaf]:
        tensors = list(views.values())
        lease = self._sender.pool.leases.get(start)
        if lease is not None and lease.slot.state == FREE and lease not in self.leases:
            first, block = 0, self._add(lease)
        else:
            itemsize = tensors[0].itemsize
            first = min(int(tensor.storage_offset()) for tensor in tensors)
            nbytes = (max(map(_end_of, tensors)) - first) * itemsize
            if nbytes > _WIDEST_SPAN * sum(tensor.nbytes for tensor in tensors):
                return {i: self._alone(t if is_dense(t) else t.clone()) for i, t in views.items()}
            block = self._copy(start + first * itemsize, nbytes)
        return {
            index: (block, t.dtype, tuple(t.shape), t.stride(), int(t.storage_offset()) - first)
            for index, t in views.items()
        }

    def _array(self, array: np.ndarray[Any, Any]) -> Leaf:
        if not array.flags.forc:
            array = np.ascontiguousarray(array)
        block = self._copy(array.ctypes.data, array.nbytes)
        return block, array.dtype, array.shape, array.strides, 0

    def _copy(self, address: int, nbytes: int) -> int:
        if (lease := self._sender.lease(nbytes)) is None:
            self.blocks.append(ctypes.string_at(address, nbytes))
            return len(self.blocks) - 1
        ctypes.memmove(lease.slot.address, address, nbytes)
        return self._add(lease)

    def _add(self, lease: Lease) -> int:
        slot = lease.slot
        self.leases.append(lease)
        self.blocks.append((slot.descriptor, slot.inode, slot.size, lease.nbytes))
        return len(self.blocks) - 1


def _is_torchs_sharing(reducer: Any) -> bool:
    return getattr(reducer, "__module__", None) == "torch.multiprocessing.reductions"


def _end_of(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + last + 1


def _hides_some(batch: Any, values: list[Any]) -> bool:
    if type(batch) in (dict, list, tuple):  # the usual batch, with no walk
        parts = batch.values() if type(batch) is dict else batch
        if list(map(id, parts)) == list(map(id, values)):
            return False
    try:
        flat = Flat(batch)
    except ValueError:  # it contains itself, which the plain loop allows
        return True
    found = set(map(id, flat.leaves))
    if not found.issuperset(map(id, values)):
        return True
    attributes = [getattr(each, "__dict__", None) for each in flat.leaves]
    return bool(reachable_tensors([*opaque_values(flat.spec), attributes], arrays=True)[0])
