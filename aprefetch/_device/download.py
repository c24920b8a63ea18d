"""Bring a batch back to the host in two halves: start the copies, then sleep until they end.

Another thread may run the second half. MPS is not safe to use from two threads, so its work is
all done in the first.
"""

from typing import Any

import torch
from torch import Tensor

from .._batch.pack import Buffers, Packing
from .._batch.self_moving import rebuild_moved
from .._batch.tensors import SMALL, copy_leaf, dress_like, host_copy, is_dense, is_plain, undress
from .._batch.tree import Flat
from .forks import protect_memory
from .ordering import record
from .resolve import CPU


class QueuedWork:
    """The work queued so far on some devices' current streams."""

    def __init__(self, devices: set[torch.device]) -> None:
        if any(device.type == "mps" for device in devices):
            torch.mps.synchronize()
        self._others = [d for d in devices if d.type not in ("cpu", "cuda", "meta", "mps")]
        streams = [torch.cuda.current_stream(device) for device in devices if device.type == "cuda"]
        self._events = [(stream.device, record(stream)) for stream in streams]
        # Work on equal queues ends in order, so one thread can wait for all of it.
        self.queue: frozenset[object] = frozenset([*streams, *self._others])

    def wait(self) -> None:
        """Sleep until the work is done. This sets the thread's current device."""
        for device, event in self._events:
            torch.cuda.set_device(device)
            event.synchronize()
        for device in self._others:
            torch.accelerator.synchronize(device)


class Download:
    """Starts copying at once, on each tensor's current stream, so later writes come after it."""

    def __init__(self, flat: Flat, *, copy_host: bool = False) -> None:
        self._flat = flat
        self._done: dict[int, Tensor] = {}
        self._pinned: dict[int, Tensor] = {}
        self._unusual: dict[int, Tensor] = {}
        small: dict[torch.device, dict[int, Tensor]] = {}
        for index, leaf in enumerate(flat.leaves):
            tensor = undress(leaf).detach()
            if tensor.is_cpu:
                self._done[index] = copy_leaf(tensor) if copy_host else tensor
            elif tensor.is_mps:
                self._done[index] = tensor.cpu()
            elif not (tensor.is_cuda and is_plain(tensor)):
                self._unusual[index] = tensor.clone()
            elif tensor.nbytes < SMALL:
                small.setdefault(tensor.device, {})[index] = _dense(tensor)
            else:
                self._pinned[index] = _start_copy(_dense(tensor))
        self._packed = [_start_packed(device, tensors) for device, tensors in small.items()]
        self.work = QueuedWork({leaf.device for leaf in flat.leaves if not leaf.is_mps})

    def finish(self) -> Any:
        """Return the batch in ordinary memory: a caller may keep many, and pinned is scarce."""
        self.work.wait()
        done = self._done
        done |= {index: host_copy(tensor) for index, tensor in self._pinned.items()}
        done |= {index: tensor.cpu() for index, tensor in self._unusual.items()}
        for packing, buffers in self._packed:
            done |= packing.unpack({dtype: host_copy(buffer) for dtype, buffer in buffers.items()})
        before = self._flat.leaves
        after = [dress_like(leaf)(done[index]) for index, leaf in enumerate(before)]
        return rebuild_moved(self._flat, before, after, CPU)


def _dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else tensor.clone()


def _start_copy(tensor: Tensor) -> Tensor:
    pinned = tensor.to(CPU, non_blocking=True)
    protect_memory([pinned])
    return pinned


def _start_packed(device: torch.device, tensors: dict[int, Tensor]) -> tuple[Packing, Buffers]:
    packing = Packing(tensors)
    if len(tensors) == 1:  # a lone loss, mostly: there is nothing to gather
        with torch.cuda.device(device):
            buffers = packing.allocate(pin=True)
    else:
        buffers = packing.allocate(device)
    for index, slot in packing.unpack(buffers).items():
        slot.copy_(tensors[index], non_blocking=True)
    return packing, {dtype: _start_copy(buffer) for dtype, buffer in buffers.items()}
