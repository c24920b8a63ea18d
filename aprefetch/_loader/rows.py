"""Copy each sample into its row of a slot as soon as it is made.

The sample's own memory is then used again for the next one, while it is still in the cache. What
is left for `default_collate` is a list of rows that are already stacked. A sample that does not fit
is left as it is, and the usual stacking copies them all or raises PyTorch's error.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._batch.tensors import is_numeric, is_plain
from .._torch_private import has_stock_collate_rule
from .._transport.sender import Sender

_WORTH_IT = 2**14  # bytes in one sample's tensor; smaller ones stack faster in one call


class Rows:
    """The large tensors of one batch, by their paths in a sample."""

    def __init__(self, sender: Sender, count: int) -> None:
        self.in_use = sender.has_slots and all(map(has_stock_collate_rule, (Tensor, np.ndarray)))
        self._sender = sender
        self._count = count
        self._columns: dict[tuple[Any, ...], tuple[Tensor, Sequence[Tensor], bool]] = {}

    def place(self, sample: Any, row: int) -> Any:
        """Return the sample, with its large tensors and arrays replaced by their rows."""
        placed = self._place(sample, (), row)
        self.in_use = bool(self._columns)
        return placed

    def stacked(self, tensors: Sequence[Tensor]) -> Tensor | None:
        for whole, rows, _ in self._columns.values():
            if list(map(id, rows)) == list(map(id, tensors)):
                return whole
        return None

    def _place(self, value: Any, path: tuple[Any, ...], row: int) -> Any:
        kind = type(value)
        if kind is tuple or kind is list:
            if len(value) > 64 or len(path) > 8:
                return value
            return kind([self._place(part, (*path, n), row) for n, part in enumerate(value)])
        if kind is dict and len(path) <= 8:
            return {key: self._place(part, (*path, key), row) for key, part in value.items()}
        is_array = kind is np.ndarray and is_numeric(value)
        if not (is_array or (kind is Tensor and value.is_cpu and is_plain(value))):
            return value
        if not row and value.nbytes >= _WORTH_IT:
            whole = self._sender.empty((self._count, *value.shape), torch.as_tensor(value).dtype)
            self._columns[path] = whole, whole.unbind(), is_array
        if (column := self._columns.get(path)) is None or (is_array and not column[2]):
            return value
        tensor, target = torch.as_tensor(value), column[1][row]
        if tensor.shape != target.shape or tensor.dtype is not target.dtype:
            return tensor
        if tensor.is_contiguous() and not tensor.is_complex():
            ctypes.memmove(target.data_ptr(), tensor.data_ptr(), tensor.nbytes)
            return target
        return target.copy_(tensor)
