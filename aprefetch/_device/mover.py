"""The steps that take a batch to a device, and their plain form for anything but CUDA."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._batch.self_moving import rebuild_moved
from .._batch.tensors import copy_leaf
from .._batch.tree import Flat
from .download import Download
from .ordering import Fence


class Mover:
    """Moves batches to the CPU. Each step runs on the thread named in its docstring."""

    slots: int | None = None  # most batches on the device, where that is bounded
    moves_on_delivery = False  # `move`, and the transform, run on the consumer's thread

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def thread_setup(self) -> Callable[[], None]:
        """Return what a new thread must call to see the device as this thread does."""
        # User code may say "cuda". GPU 0 is a thread's default, and choosing it makes a context.
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        return partial(torch.cuda.set_device, current) if current else lambda: None

    def stage(self, batch: Any, flat: Flat, snapshot: bool, shared: bool) -> Any:
        """Producer: take all that is needed before the source advances.

        `flat` is `batch` taken apart, with tensors for leaves. `shared` says that other consumers
        get the same memory.
        """
        for leaf in flat.leaves:
            if not leaf.is_cpu and not leaf.is_meta:
                return Download(flat, copy_host=snapshot or shared).finish()
        if snapshot or shared:
            return flat.rebuild([copy_leaf(leaf) for leaf in flat.leaves])
        return flat.rebuild(flat.leaves) if flat.has_arrays else batch

    def catch_up(self) -> None:
        """Transfer thread: order its work after what the consumer had queued before the pass."""

    def move(self, staged: Any) -> Any:
        """Transfer thread: return the batch on the device."""
        return staged

    def seal(self, batch: Any, transformed: bool) -> Fence | None:
        """Transfer thread: mark the end of the work on the batch that was moved last."""
        return None

    def finish(self) -> None:
        """Transfer thread: wait until nothing is being read from the host."""


class ForeignMover(Mover):
    """Prefetches on the host only: other backends make no promises about threads."""

    moves_on_delivery = True

    def stage(self, batch: Any, flat: Flat, snapshot: bool, shared: bool) -> Any:
        if snapshot or shared:
            return flat.detached(), [copy_leaf(leaf) for leaf in flat.leaves]
        return flat, flat.leaves

    def move(self, staged: Any) -> Any:
        flat, leaves = staged
        moved = [
            leaf if index in flat.on_host else leaf.to(self.device)
            for index, leaf in enumerate(leaves)
        ]
        return rebuild_moved(flat, leaves, moved, self.device)
