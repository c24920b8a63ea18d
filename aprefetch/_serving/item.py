"""Take an item from a caller, so that another thread can use it later."""

from collections.abc import Hashable
from typing import Any, Self

from torch import Tensor

from .._batch.objects import with_own_objects
from .._batch.tensors import copy_leaf, dress_like, undress
from .._batch.tree import Flat
from .._device.ordering import Handover


class Item:
    """Detached, copied if asked, and ordered after the caller's current CUDA streams."""

    __slots__ = ("value", "_handover", "on_mps", "form")

    def __init__(self, value: Any, flat: Flat, *, snapshot: bool) -> None:
        if snapshot and flat.has_objects:
            value, flat = _with_own_objects(value, flat)
        self.form: Hashable = None  # once a batch has needed it
        leaves = [_detached(leaf) for leaf in flat.leaves]
        if snapshot:
            leaves = [copy_leaf(leaf) for leaf in leaves]
        unchanged = not snapshot and all(a is b for a, b in zip(leaves, flat.leaves, strict=True))
        self.value = value if unchanged else flat.rebuild(leaves)
        on_gpu = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_cuda]
        self._handover = Handover(on_gpu) if on_gpu else None
        self.on_mps = any(isinstance(leaf, Tensor) and leaf.is_mps for leaf in leaves)

    @classmethod
    def arrived(cls, value: Any) -> Self:
        """Wrap a scalar, or what has come from another process. Neither needs any care."""
        item = cls.__new__(cls)
        item.value, item._handover, item.on_mps, item.form = value, None, False, None
        return item

    def accept(self) -> Any:
        """Return the item, safe to use on this thread's current streams."""
        if self._handover is not None:
            self._handover.accept()
        return self.value


def in_new_containers(value: Any) -> Any:
    """A `collate` may pop a key, and the item may yet be needed again."""
    flat = Flat(value)
    return value if flat.has_objects else flat.rebuild(flat.leaves)


def _with_own_objects(value: Any, flat: Flat) -> tuple[Any, Flat]:
    copied, _ = with_own_objects(value, flat, lambda tensor: copy_leaf(_detached(tensor)))
    return copied, flat if copied is value else Flat(copied)  # with its arrays as they were


def _detached(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.requires_grad:
        return dress_like(leaf)(undress(leaf).detach())
    return leaf
