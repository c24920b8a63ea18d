"""The steps that take a batch to a device, and their plain form for anything but CUDA."""

import contextlib
import threading
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from .._batch.reachable import reachable_tensors
from .._batch.self_moving import rebuild_moved
from .._batch.strays import Stray, find_stray
from .._batch.tensors import copy_leaf
from .._batch.tree import Flat
from .._sync.threads import OurThread
from .download import Download
from .ordering import Event, Fence, Handover


class ThreadSetup(NamedTuple):
    """Call this on a new thread, which would otherwise start on GPU 0 and give it a context."""

    gpu: int | None
    stream: torch.cuda.Stream | None = None

    def __call__(self) -> None:
        if self.gpu is not None:
            torch.cuda.set_device(self.gpu)
        if self.stream is not None:
            torch.cuda.set_stream(self.stream)


class Deferred:
    """A batch that is moved, and transformed, on the consumer's thread as it is delivered."""

    def __init__(self, flat: Flat, copy: bool) -> None:
        on_mps = any(leaf.is_mps for leaf in flat.leaves)
        if copy and on_mps and isinstance(threading.current_thread(), OurThread):
            raise TypeError(
                "the source yields MPS tensors, and MPS is not safe to use from the thread that "
                "reads ahead; yield CPU tensors, or pass depth=0, or snapshot=False if the source "
                "never uses MPS itself"
            )
        self._flat = flat.detached() if copy else flat
        self._leaves = [copy_leaf(leaf) if copy else leaf for leaf in flat.leaves]

    def move(self, device: torch.device) -> Any:
        flat = self._flat
        moved = [x if i in flat.on_host else x.to(device) for i, x in enumerate(self._leaves)]
        return rebuild_moved(flat, self._leaves, moved, device)


class Mover:
    """Moves batches to the CPU. Each step runs on the thread named in its docstring."""

    slots: int | None = None  # most batches on the device, where that is bounded
    warned_of_strays = False
    keeps_arrays = False  # on the CPU, where they would otherwise become tensors
    moves_on_delivery = False  # every batch is `Deferred`

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.released: deque[Fence] = deque()  # of earlier batches that the device may still use
        self._in_use: Fence | None = None  # of the last batch, until the next is asked for

    def thread_setup(self) -> ThreadSetup:
        """Return what a new thread must call to see the device as this thread does."""
        # User code may say "cuda". GPU 0 is a thread's default, and choosing it makes a context.
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        return ThreadSetup(current or None)

    def settings_restored(self) -> contextlib.AbstractContextManager[None]:
        """Let a consumer's thread take the transfer thread's steps."""
        return contextlib.nullcontext()

    def stage(self, batch: Any, flat: Flat, snapshot: bool, shared: bool) -> Any:
        """Producer: take all that is needed before the source advances.

        `flat` is `batch` taken apart, with tensors for leaves. `shared` says that other consumers
        get the same memory.
        """
        for leaf in flat.leaves:
            if not leaf.is_cpu and not leaf.is_meta:
                if any(leaf.is_mps for leaf in flat.leaves):
                    return Deferred(flat, snapshot or shared)
                return Download(flat, copy_host=snapshot or shared).finish()
        if self.keeps_arrays and flat.has_arrays:
            if not snapshot:
                return batch
            flat = Flat(batch)
        if snapshot or shared:
            return flat.rebuild([copy_leaf(leaf) for leaf in flat.leaves])
        return flat.rebuild(flat.leaves) if flat.has_arrays else batch

    def find_stray(self, batch: Any, flat: Flat, keep: Collection[str | int]) -> Stray | None:
        """Producer: look for a tensor that the move will miss, until one has been reported."""
        if flat.has_objects and self.device.type != "cpu" and not self.warned_of_strays:
            return find_stray(batch, flat, keep)
        return None

    def report(self, stray: Stray) -> None:
        if not self.warned_of_strays:
            self.warned_of_strays = True
            stray.warn()

    def catch_up(self) -> None:
        """Consumer: order the transfer thread's later work after what has been queued so far."""

    def move(self, staged: Any) -> Any:
        """Transfer thread: return the batch on the device."""
        return staged.move(self.device) if type(staged) is Deferred else staged

    def mark_copied(self) -> Event | None:
        """Transfer thread: mark the end of the copies, before a transform."""
        return None

    def seal(self, batch: Any, transformed: bool, copied: Event | None) -> Fence | Handover | None:
        """Transfer thread: mark the end of the work on the batch that was moved last."""
        if transformed and torch.cuda.is_initialized():  # the transform may have used a GPU
            return Handover(reachable_tensors(batch)[0])
        return None

    def finish(self) -> None:
        """Transfer thread: wait until nothing is being read from the host."""

    def deliver(self, fence: Fence | Handover) -> None:
        """Consumer: make a batch safe on the current stream."""
        fence.accept()
        if type(fence) is Fence:
            self._in_use = fence

    def release(self) -> bool:
        """Consumer: mark the end of its work on the last batch. Return whether there was one."""
        if (fence := self._in_use) is None:
            return False
        fence.release()
        self.released.append(fence)
        self._in_use = None
        return True

    def in_flight(self) -> int:
        """Count the delivered batches that the device may still be working on."""
        return len(self.released) + (self._in_use is not None)

    def oldest_released(self) -> Fence | None:
        with contextlib.suppress(IndexError):
            return self.released[0]
        return None

    def retire(self, fence: Fence) -> None:
        with contextlib.suppress(ValueError, RuntimeError):  # the last pass's thread has done it
            self.released.remove(fence)
            fence.retire()


class ForeignMover(Mover):
    """Prefetches on the host only: other backends make no promises about threads."""

    moves_on_delivery = True

    def stage(self, batch: Any, flat: Flat, snapshot: bool, shared: bool) -> Deferred:
        return Deferred(flat, snapshot or shared)
