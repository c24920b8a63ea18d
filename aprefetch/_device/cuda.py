"""Move batches to a GPU, with packed copies on rotating streams."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._batch.reachable import reachable_tensors
from .._batch.self_moving import rebuild_moved
from .._batch.tensors import copy_leaf
from .._batch.tree import Flat
from .mover import ForeignMover, Mover, ThreadSetup
from .ordering import Event, Fence, made_current, one_per_storage, record, recycle
from .pinned import Pinner
from .staging import Staged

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


class _Moving(threading.local):
    """Per thread, because the thread of a pass that is ending may overlap that of the next."""

    def __init__(self) -> None:
        self.memory: list[Tensor] = []  # of the batch between `move` and `seal`
        self.rebuilt = False  # its own `.to()` may have made other tensors
        # Host memory that must not be reused before each event.
        self.borrowed: deque[tuple[Event, list[Tensor]]] = deque()


class CudaMover(Mover):
    """Moves batches to one GPU, on copy streams in rotation."""

    def __init__(self, device: torch.device, copy_streams: int, pin: bool) -> None:
        super().__init__(device)
        self.slots = copy_streams + 2
        self._pinner = Pinner(device) if pin else None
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
        if self._pinner is not None:
            self._pinner.end_batch()
        return Staged(flat, snapshot, shared, self._pinner)

    def catch_up(self) -> None:
        queued = record(torch.cuda.current_stream(self.device))
        for number in range(self._copy_streams):
            queued.wait(_copy_stream(self.device, number))

    def move(self, staged: Staged) -> Any:
        """Start the copies. The copy stream stays this thread's current one."""
        turn = next(self._turns)
        stream = _copy_stream(self.device, turn)
        torch.cuda.set_stream(stream)
        self._let_go_of_copied()
        staged.pin()
        try:
            if staged.handover is None:
                buffers, moved = self._copy(staged)
            else:  # a copy between GPUs runs on the source GPU's current stream
                others = {t.device for t in staged.alone.values() if t.is_cuda} - {self.device}
                with made_current(_copy_stream(other, turn) for other in others):
                    staged.handover.accept()
                    buffers, moved = self._copy(staged)
        finally:
            if staged.untracked:
                self._moving.borrowed.append((record(stream), staged.untracked))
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

    def mark_copied(self) -> Event:
        return record(torch.cuda.current_stream(self.device), timed=True)

    def seal(self, batch: Any, transformed: bool, copied: Event | None) -> Fence:
        memory, self._moving.memory = self._moving.memory, []
        if transformed or self._moving.rebuilt:
            outputs, sealed = reachable_tensors(batch)
            memory = one_per_storage(outputs if sealed is None else outputs + memory)
            if sealed is not None and transformed:
                raise TypeError(
                    f"the transform's result holds a {sealed.__name__}, which hides any CUDA "
                    "tensor inside, so its memory could be reused while your step reads it; "
                    "build that object in your loop instead"
                )
        return Fence(torch.cuda.current_stream(self.device), memory, copied)

    def finish(self) -> None:
        while self._moving.borrowed:
            self._moving.borrowed[0][0].synchronize()
            recycle(self._moving.borrowed.popleft()[0], self.device)

    def _copy(self, staged: Staged) -> tuple[dict[torch.dtype, Tensor], dict[int, Tensor]]:
        buffers = {
            dtype: buffer.to(self.device, non_blocking=True)
            for dtype, buffer in staged.buffers.items()
        }
        return buffers, {
            index: tensor.to(self.device, non_blocking=True, copy=staged.shared)
            for index, tensor in staged.alone.items()
        }

    def _let_go_of_copied(self) -> None:
        borrowed = self._moving.borrowed
        while borrowed and borrowed[0][0].query():
            recycle(borrowed.popleft()[0], self.device)
