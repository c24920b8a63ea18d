"""Pinned memory of the size that is needed: registered slots, and a pool for staging.

PyTorch's pinned allocator rounds up to a power of two and frees nothing. It also tracks copies from
its own blocks, as it does not from these: whoever copies from them holds them until that is done.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._batch.tensors import SMALL
from .._sync import process
from .._sync.threads import Jobs
from .._transport.pool import SlotPool
from .._transport.receiver import for_gpu
from .._transport.slots import Slot, can_map, storage_over, tensor_on

_PORTABLE = 1  # the flag that pins for every GPU


class _Pinned:
    """What this process has pinned."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}  # by address
        self.lock = threading.Lock()
        self.staging = SlotPool(Slot)
        self.jobs = Jobs()


_state = _Pinned()
process.child_resets.append(_state.__init__)  # type: ignore[misc]


def pinned_bytes() -> int:
    return sum(_state.sizes.copy().values())


def slot_under(tensor: Tensor) -> Slot | None:
    """Return the worker's slot that a plain tensor lies in, if we may register it."""
    if not for_gpu:
        return None
    lease = for_gpu.get(tensor.data_ptr() - int(tensor.storage_offset()) * tensor.itemsize)
    return None if lease is None else lease.slot


class Pinner:
    """Pins memory for one GPU. Once registering has failed, it uses PyTorch's allocator."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._can_register = can_map()

    def register(self, slot: Slot) -> bool:
        """Return whether the slot is pinned."""
        if slot.unpin is None and self._can_register:
            with _state.lock:
                # A failure stays pending on its thread, and would surface in some later call.
                job = _state.jobs.spawn("pinning", partial(self._register, slot))
                job.thread.join()  # type: ignore[union-attr]
            self._can_register = slot.unpin is not None
        return slot.unpin is not None

    def empty_like(self, tensor: Tensor) -> Tensor:
        """Return dense pinned memory, with the tensor's order of dimensions."""
        stride = torch.empty_like(tensor, device="meta").stride()
        return self.empty(tensor.numel(), tensor.dtype).as_strided(tensor.shape, stride)

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        if (nbytes := size * dtype.itemsize) >= SMALL and self._can_register:
            lease = _state.staging.take(nbytes)
            if self.register(lease.slot):
                return tensor_on(storage_over(lease), dtype, [size])
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)

    def end_batch(self) -> None:
        _state.staging.end_batch()

    def _register(self, slot: Slot) -> None:
        if slot.unpin is not None:  # another GPU's thread came first
            return
        with contextlib.suppress(RuntimeError):
            torch.cuda.set_device(self._device)
            if not int(torch.cuda.cudart().cudaHostRegister(slot.address, slot.size, _PORTABLE)):
                _state.sizes[slot.address] = slot.size
                slot.note_pinned(partial(_unpin, os.getpid(), self._device, slot.address))


def _unpin(pid: int, device: torch.device, address: int, unmap: Callable[[], object]) -> None:
    """Called by a finalizer, on any thread. Unregistering is slow, and may wait for the GPU."""

    def unregister() -> None:
        torch.cuda.set_device(device)
        torch.cuda.cudart().cudaHostUnregister(address)
        del _state.sizes[address]
        unmap()

    if pid == os.getpid():  # a forked child may not even have the mapping
        with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
            _state.jobs.spawn("unpinning", unregister)
