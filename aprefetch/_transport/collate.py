"""Make `default_collate`, whoever calls it in a worker, stack straight into slots."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from .._batch.tensors import is_plain
from .._torch_private.collate import stacking_with
from .sender import INLINE_WITHOUT_SLOTS


class Space(Protocol):
    """Memory for batches that are to be sent."""

    has_slots: bool

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...


def collate_into(space: Space, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
    with stacking_with(partial(stack_into, space)):
        return collate_fn(samples)


def stack_into(space: Space, tensors: Sequence[Tensor]) -> Tensor | None:
    """Return None where PyTorch's own rule is to decide, as it does all errors."""
    first = tensors[0]
    if not (is_plain(first) and first.is_cpu):
        return None
    if not space.has_slots and first.nbytes * len(tensors) > INLINE_WITHOUT_SLOTS:
        return None
    out = space.empty((len(tensors), *first.shape), first.dtype)
    try:
        return torch.stack(tensors, out=out)  # type: ignore[arg-type]
    except (RuntimeError, TypeError):
        return None
