"""Make a batch independent of its source, and ready for copies that need not be waited for."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from .._batch.pack import Packing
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
from .ordering import Handover
from .pinned import Pinner, slot_under


class Staged:
    """A batch that no longer depends on its source. Any number of GPUs may copy from it.

    The producer makes it, and copies only what the source might overwrite. The transfer thread
    calls `pin`, so that the next fetch waits neither for that nor for freeing the source's batch.
    """

    def __init__(self, flat: Flat, snapshot: bool, shared: bool, pinner: Pinner | None) -> None:
        self.shared = shared
        self.alone: dict[int, Tensor] = {}  # each gets a copy to itself
        self.unmoved: dict[int, Tensor] = {}  # stay on the host, or may
        self.untracked: list[Tensor] = []  # PyTorch may not know when a copy from these has ended
        self.dress: dict[int, Callable[[Tensor], Tensor]] = {}
        self._pinner = pinner
        self._unpinned: list[int] = []
        self._pinning = threading.Lock()
        small: dict[int, Tensor] = {}
        on_gpu: list[Tensor] = []
        for index, leaf in enumerate(flat.leaves):
            stays = index in flat.on_host
            if stays or flat.has_self_movers:
                must_copy = leaf.is_cpu and (snapshot or (is_plain(leaf) and slot_under(leaf)))
                self.unmoved[index] = copy_leaf(leaf) if must_copy else leaf
                if stays:
                    self.unmoved[index] = self.unmoved[index].cpu()
                    continue
            if type(leaf) is not Tensor:
                self.dress[index] = dress_like(leaf)
                leaf = undress(leaf)
            if not (leaf.is_cpu and is_plain(leaf)):
                self.alone[index] = unusual = _stage_unusual(leaf, snapshot, pinner is not None)
                protect_memory(dense_parts(unusual) if unusual.is_cpu else ())
                on_gpu.append(unusual)
            elif leaf.nbytes < SMALL:
                small[index] = leaf if is_dense(leaf) else leaf.clone()
            elif snapshot:
                self._keep(index, self._copy(leaf))
            else:
                self.alone[index] = leaf
                self._unpinned.append(index)
        self.packing = Packing(small)
        self.buffers = self.packing.allocate() if pinner is None else self._pinned_buffers(pinner)
        self.packing.fill(self.buffers, small)
        self.handover = Handover(on_gpu) if on_gpu else None
        self.count = len(flat.leaves)
        self.flat = flat.detached()

    def pin(self) -> None:
        with self._pinning:
            while self._unpinned:
                tensor = self.alone[index := self._unpinned[-1]]
                self._keep(index, tensor if self._can_copy_from(tensor) else self._copy(tensor))
                self._unpinned.pop()

    def _can_copy_from(self, tensor: Tensor) -> bool:
        if not is_dense(tensor) or self._pinner is None:
            return is_dense(tensor)
        slot = slot_under(tensor)
        return tensor.is_pinned() if slot is None else self._pinner.register(slot)

    def _copy(self, tensor: Tensor) -> Tensor:
        return host_copy(tensor, self._pinner.empty_like if self._pinner else torch.empty_like)

    def _keep(self, index: int, tensor: Tensor) -> None:
        protect_memory([tensor])
        self.alone[index] = tensor
        self.untracked.append(tensor)

    def _pinned_buffers(self, pinner: Pinner) -> dict[torch.dtype, Tensor]:
        buffers = {dtype: pinner.empty(size, dtype) for dtype, size in self.packing.sizes.items()}
        protect_memory(buffers.values())
        self.untracked += [buffer for buffer in buffers.values() if buffer.nbytes >= SMALL]
        return buffers


def _stage_unusual(tensor: Tensor, snapshot: bool, pin: bool) -> Tensor:
    if tensor.is_cpu and pin and not tensor.is_quantized:
        # pin_memory() returns a pinned tensor as it is, and the source may then overwrite it.
        return (tensor.clone() if tensor.is_pinned() else tensor).pin_memory()
    return tensor.clone() if snapshot else tensor
