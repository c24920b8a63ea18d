"""The rules of `default_collate`, and a loader's pinning."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate, pin_memory

_RULES: dict[Any, Any] = collate.default_collate_fn_map
_STOCK_RULES: dict[type, Any] = {
    torch.Tensor: collate.collate_tensor_fn,
    np.ndarray: collate.collate_numpy_array_fn,
}


@contextlib.contextmanager
def stacking_with(stack: Callable[[Any], torch.Tensor | None]) -> Iterator[None]:
    """Let `stack` try first whenever `default_collate` meets tensors on this thread."""
    if not has_stock_collate_rule(torch.Tensor):
        yield
        return

    def rule(tensors: Any, **options: Any) -> Any:
        stacked = stack(tensors) if threading.get_ident() == thread else None
        return _STOCK_RULES[torch.Tensor](tensors, **options) if stacked is None else stacked

    _RULES[torch.Tensor], thread = rule, threading.get_ident()
    try:
        yield
    finally:
        if _RULES.get(torch.Tensor) is rule:
            _RULES[torch.Tensor] = _STOCK_RULES[torch.Tensor]


def has_stock_collate_rule(kind: type) -> bool:
    """Tell whether `default_collate` treats a type as it does when nobody has changed it."""
    return kind in _RULES and _RULES[kind] is _STOCK_RULES[kind]


def pin_batch(batch: Any) -> Any:
    """Do to a batch what a loader's `pin_memory=True` does."""
    return pin_memory.pin_memory(batch)
