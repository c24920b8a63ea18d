"""Copy each sample into its row of a slot as soon as it is made.

The sample's own memory is then used again for the next one, while it is still in the cache. What
is left for `default_collate` is a list of rows that are already stacked. A sample that does not fit
is left as it is, and the usual stacking copies them all or raises PyTorch's error.
"""

from collections.abc import Sequence
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._batch.tensors import is_numeric, is_plain, short_memmove
from .._torch_private.collate import has_stock_collate_rule
from .._transport.sender import Sender

_WORTH_IT = 2**14  # bytes in one sample's tensor; smaller ones stack faster in one call


class Rows:
    """The large tensors of one batch, by their paths in a sample."""

    def __init__(self, sender: Sender, count: int) -> None:
        self.in_use = sender.has_slots and all(map(has_stock_collate_rule, (Tensor, np.ndarray)))
        self._sender = sender
        self._count = count
        self._columns: dict[tuple[Any, ...], _Column] = {}
        self._positions: list[tuple[int, _Column]] = []  # spares the walk of `(image, label)`

    def place(self, sample: Any, row: int) -> Any:
        """Return the sample, with its large tensors and arrays replaced by their rows."""
        if self._positions and type(sample) is tuple and len(sample) > self._positions[-1][0]:
            parts = list(sample)
            for position, column in self._positions:
                if type(part := parts[position]) is Tensor or type(part) is np.ndarray:
                    parts[position] = column.fill(row, part)
            return tuple(parts)
        placed = self._place(sample, (), row)
        self.in_use = bool(self._columns)
        if not row and type(sample) is tuple and all(len(path) == 1 for path in self._columns):
            self._positions = [(path[0], column) for path, column in self._columns.items()]
        return placed

    def stacked(self, tensors: Sequence[Tensor]) -> Tensor | None:
        for column in self._columns.values():
            if len(tensors) == self._count and all(map(is_, column.rows, tensors)):
                return column.whole
        return None

    def _place(self, value: Any, path: tuple[Any, ...], row: int) -> Any:
        kind = type(value)
        if kind is Tensor or kind is np.ndarray:
            if not row and _is_worth_it(value):
                self._columns[path] = _Column(self._sender, self._count, value)
            column = self._columns.get(path)
            return value if column is None else column.fill(row, value)
        if kind is tuple or kind is list:
            if len(value) > 64 or len(path) > 8:
                return value
            return kind([self._place(part, (*path, n), row) for n, part in enumerate(value)])
        if kind is dict and len(path) <= 8:
            return {key: self._place(part, (*path, key), row) for key, part in value.items()}
        return value


def _is_worth_it(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return is_numeric(value) and value.nbytes >= _WORTH_IT
    return value.is_cpu and is_plain(value) and value.nbytes >= _WORTH_IT


class _Column:
    """One tensor of the batch."""

    def __init__(self, sender: Sender, count: int, first: Any) -> None:
        self._takes_arrays = isinstance(first, np.ndarray)  # as `default_collate` then does
        first = torch.as_tensor(first, device="cpu")
        self.whole = sender.empty((count, *first.shape), first.dtype)
        self.rows = self.whole.unbind()
        self._form = first.shape, first.dtype
        self._address, self._nbytes = self.whole.data_ptr(), first.nbytes
        self._is_real = not first.is_complex()  # so its bytes are its values

    def fill(self, row: int, value: Any) -> Any:
        if type(value) is not Tensor:
            if not (self._takes_arrays and is_numeric(value)):
                return value
            value = torch.as_tensor(value, device="cpu")
        if not (is_plain(value) and value.is_cpu and (value.shape, value.dtype) == self._form):
            return value
        if not (self._is_real and value.is_contiguous()):
            return self.rows[row].copy_(value)
        short_memmove(self._address + row * self._nbytes, value.data_ptr(), self._nbytes)
        return self.rows[row]
