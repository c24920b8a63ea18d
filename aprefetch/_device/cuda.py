"""Move batches to a GPU: pinned staging, packed copies, rotating streams."""

import contextlib
import itertools
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._batch.pack import Packing
from .._batch.reachable import reachable_tensors
from .._batch.self_moving import rebuild_moved
from .._batch.tensors import (
    SMALL,
    copy_leaf,
    dense_parts,
    dress_like,
    host_copy,
    is_dense,
    is_plain,
    undress,
)
from .._batch.tree import Flat
from .forks import protect_memory
from .mover import ForeignMover, Mover, ThreadSetup
from .ordering import Fence, Handover, made_current, one_per_storage, record

# The allocator pools memory per stream, so new streams for each pass would strand the old pools.
_streams: dict[tuple[torch.device, int], torch.cuda.Stream] = {}
# PyTorch deals streams out of a pool of 32 per priority. Users take 0 or -1, and NCCL the highest.
_PRIORITY = -2


def make_mover(device: torch.device, *, copy_streams: int, pin: bool) -> Mover:
    if device.type == "cuda":
        return CudaMover(device, copy_streams, pin)
    return Mover(device) if device.type == "cpu" else ForeignMover(device)


def _copy_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    key = (device, number)
    if key not in _streams:
        _streams.setdefault(key, torch.cuda.Stream(device, priority=_PRIORITY))
    return _streams[key]


class Staged:
    """A batch that no longer depends on its source. Any number of GPUs may copy from it."""

    def __init__(self, flat: Flat, snapshot: bool, shared: bool, pin: bool) -> None:
        self.shared = shared
        self.alone: dict[int, Tensor] = {}  # each gets a copy to itself
        self.unmoved: dict[int, Tensor] = {}  # stay on the host, or may
        self.borrowed: list[Tensor] = []  # pinned by the source
        self.dress: dict[int, Callable[[Tensor], Tensor]] = {}
        small: dict[int, Tensor] = {}
        on_gpu: list[Tensor] = []
        for index, leaf in enumerate(flat.leaves):
            stays = index in flat.on_host
            if stays or flat.has_self_movers:
                self.unmoved[index] = copy_leaf(leaf) if snapshot and leaf.is_cpu else leaf
                if stays:
                    self.unmoved[index] = self.unmoved[index].cpu()
                    continue
            if type(leaf) is not Tensor:
                self.dress[index] = dress_like(leaf)
                leaf = undress(leaf)
            if not (leaf.is_cpu and is_plain(leaf)):
                self.alone[index] = _stage_unusual(leaf, snapshot, pin)
                on_gpu.append(self.alone[index])
            elif leaf.nbytes < SMALL:
                small[index] = leaf if is_dense(leaf) else leaf.clone()
            elif not snapshot and is_dense(leaf) and (not pin or leaf.is_pinned()):
                self.alone[index] = leaf
                self.borrowed.append(leaf)
            else:
                self.alone[index] = host_copy(leaf, pin=pin)
        self.packing = Packing(small)
        self.buffers = self.packing.allocate(pin=pin)
        self.packing.fill(self.buffers, small)
        on_host = [tensor for tensor in self.alone.values() if tensor.is_cpu]
        protect_memory([*self.buffers.values(), *(p for t in on_host for p in dense_parts(t))])
        self.handover = Handover(on_gpu)
        self.count = len(flat.leaves)
        self.flat = flat.detached()


def _stage_unusual(tensor: Tensor, snapshot: bool, pin: bool) -> Tensor:
    if tensor.is_cpu and pin and not tensor.is_quantized:
        # pin_memory() returns a pinned tensor as it is, and the source may then overwrite it.
        return (tensor.clone() if tensor.is_pinned() else tensor).pin_memory()
    return tensor.clone() if snapshot else tensor


class _Moving(threading.local):
    """Per thread, because the thread of a pass that is ending may overlap that of the next."""

    def __init__(self) -> None:
        self.memory: list[Tensor] = []  # of the batch between `move` and `seal`
        self.rebuilt = False  # its own `.to()` may have made other tensors
        self.borrowed: deque[tuple[torch.cuda.Event, list[Tensor]]] = deque()


class CudaMover(Mover):
    """Moves batches to one GPU, on copy streams in rotation."""

    def __init__(self, device: torch.device, copy_streams: int, pin: bool) -> None:
        super().__init__(device)
        self.slots = copy_streams + 2
        self._pin = pin
        self._copy_streams = copy_streams
        self._turns = itertools.cycle(range(copy_streams))
        self._moving = _Moving()

    def thread_setup(self) -> ThreadSetup:
        return ThreadSetup(self.device.index, torch.cuda.current_stream(self.device))

    @contextlib.contextmanager
    def settings_restored(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            try:
                yield
            finally:
                torch.cuda.set_stream(stream)

    def stage(self, batch: Any, flat: Flat, snapshot: bool, shared: bool) -> Staged:
        return Staged(flat, snapshot, shared, self._pin)

    def catch_up(self) -> None:
        queued = record(torch.cuda.current_stream(self.device))
        for number in range(self._copy_streams):
            queued.wait(_copy_stream(self.device, number))

    def move(self, staged: Staged) -> Any:
        """Start the copies. The copy stream stays this thread's current one."""
        turn = next(self._turns)
        stream = _copy_stream(self.device, turn)
        torch.cuda.set_stream(stream)
        # A copy between GPUs runs on the source GPU's current stream.
        others = {t.device for t in staged.alone.values() if t.is_cuda} - {self.device}
        with made_current(_copy_stream(other, turn) for other in others):
            staged.handover.accept()
            buffers = {
                dtype: buffer.to(self.device, non_blocking=True)
                for dtype, buffer in staged.buffers.items()
            }
            moved = {
                index: tensor.to(self.device, non_blocking=True, copy=staged.shared)
                for index, tensor in staged.alone.items()
            }
        self._hold_until_copied(staged.borrowed, stream)
        self._moving.memory = one_per_storage([*buffers.values(), *moved.values()])
        self._moving.rebuilt = staged.flat.has_self_movers

        moved |= staged.packing.unpack(buffers)
        for index, dress in staged.dress.items():
            moved[index] = dress(moved[index])
        unmoved = staged.unmoved
        if staged.shared:
            unmoved = {i: copy_leaf(t) if t.is_cpu else t for i, t in unmoved.items()}
        after = [moved[i] if i in moved else unmoved[i] for i in range(staged.count)]
        before = [moved[i] if t.is_cuda else t for i, t in unmoved.items()]
        return rebuild_moved(staged.flat, before, after, self.device)

    def mark_copied(self) -> torch.cuda.Event:
        return record(torch.cuda.current_stream(self.device), timed=True)

    def seal(self, batch: Any, transformed: bool, copied: torch.cuda.Event | None) -> Fence:
        memory, self._moving.memory = self._moving.memory, []
        if transformed or self._moving.rebuilt:
            outputs, sealed = reachable_tensors(batch)
            memory = one_per_storage(outputs if sealed is None else outputs + memory)
            if sealed is not None and transformed:
                warnings.warn(
                    f"the transform's result holds a {sealed.__name__}, which hides any CUDA "
                    "tensor inside, so its memory could be reused while your step reads it; "
                    "build that object in your loop instead",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return Fence(torch.cuda.current_stream(self.device), memory, copied)

    def finish(self) -> None:
        while self._moving.borrowed:
            self._moving.borrowed[0][0].synchronize()
            self._moving.borrowed.popleft()

    def _hold_until_copied(self, tensors: list[Tensor], stream: torch.cuda.Stream) -> None:
        # PyTorch tracks its own pinned blocks, but not one reached through NumPy or registered.
        borrowed = self._moving.borrowed
        while borrowed and borrowed[0][0].query():
            borrowed.popleft()
        if tensors:
            borrowed.append((record(stream), tensors))
