"""Let a container's own `.to()` decide what moves, without letting it make the copies."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .tree import Flat, Node, build


def rebuild_moved(
    flat: Flat, before: Sequence[Tensor], after: Sequence[Tensor], device: torch.device
) -> Any:
    """Rebuild a batch whose leaves `before` have been copied to `device` as `after`."""
    if not flat.has_self_movers:
        return flat.rebuild(after)

    def move(node: Node) -> Any:
        container = build(node, before)  # a copy, since many a `.to()` works in place
        with _CopiesAtHand(before, after, device):
            moved = container.to(device)
        return container if moved is None else moved

    return flat.rebuild(after, move)


class _CopiesAtHand(TorchFunctionMode):
    """Answers `tensor.to(device)` with the copy that is already there."""

    def __init__(
        self, before: Sequence[Tensor], after: Sequence[Tensor], device: torch.device
    ) -> None:
        super().__init__()
        self._copies = {id(old): new for old, new in zip(before, after, strict=True)}
        self._device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and id(args[0]) in self._copies:
            target = kwargs.get("device", args[1] if len(args) > 1 else None)
            if isinstance(target, str | torch.device) and torch.device(target) == self._device:
                copied = self._copies[id(args[0])]
                if copied.device.type != self._device.type:  # keep_on_host overrules
                    return copied
                args = (copied, *args[1:])
        return func(*args, **kwargs)
