"""Copy each sample into its row of a slot as soon as it is made.

The sample's own memory is then used again for the next one, while it is still in the cache. What
is left for `default_collate` is a list of rows that are already stacked. A sample that does not fit
is left as it is, and the usual stacking copies them all or raises PyTorch's error.
"""

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._batch.tensors import is_dense, is_numeric, is_plain, short_memmove
from ..._torch_private.collate import has_stock_collate_rule, stacking_with
from ..._transport.collate import Space as Space
from ..._transport.collate import stack_into

_WORTH_IT = 2**14  # bytes in one sample's tensor; smaller ones stack faster in one call


class Rows:
    """The large tensors of one batch, by their paths in a sample."""

    def __init__(self, space: Space | None, count: int) -> None:
        """With no `space`, or a `count` of 0, no sample is placed."""
        self.in_use = bool(count and space and space.has_slots) and all(
            map(has_stock_collate_rule, (Tensor, np.ndarray))
        )
        self._space = space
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

    def collate(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        if (space := self._space) is None:
            return collate_fn(samples)

        def stack(tensors: Sequence[Tensor]) -> Tensor | None:
            whole = self._stacked(tensors)
            return stack_into(space, tensors) if whole is None else whole

        with stacking_with(stack):
            return collate_fn(samples)

    def _stacked(self, tensors: Sequence[Tensor]) -> Tensor | None:
        for column in self._columns.values():
            if len(tensors) == self._count and column.is_made_of(tensors):
                return column.whole
        return None

    def _place(self, value: Any, path: tuple[Any, ...], row: int) -> Any:
        kind = type(value)
        if kind is Tensor or kind is np.ndarray:
            if not row and self._space and _is_worth_it(value):
                self._columns[path] = _Column(self._space, self._count, value)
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
        return is_numeric(value) and value.dtype.isnative and value.nbytes >= _WORTH_IT
    return value.is_cpu and is_plain(value) and value.nbytes >= _WORTH_IT


class _Column:
    """One tensor of the batch."""

    def __init__(self, space: Space, count: int, first: Any) -> None:
        self._kind, self._form = type(first), (first.shape, first.dtype)
        is_array = self._kind is np.ndarray
        dtype = torch.from_numpy(np.empty(0, first.dtype)).dtype if is_array else first.dtype
        self.whole = space.empty((count, *first.shape), dtype)
        # A row has its sample's type, so whichever rule `default_collate` picks sees what it would.
        self._rows: list[Any] = list(self.whole.numpy() if is_array else self.whole.unbind())
        self._address, self._nbytes = self.whole.data_ptr(), first.nbytes

    def fill(self, row: int, value: Any) -> Any:
        if type(value) is not self._kind:
            return value
        if self._kind is np.ndarray:
            # PyTorch refuses negative strides, and warns of an array that cannot be written.
            usual = value.flags.writeable and min(value.strides) >= 0
            if not (usual and (value.shape, value.dtype) == self._form):
                return value
            np.copyto(self._rows[row], value)
        elif not (is_plain(value) and value.is_cpu and (value.shape, value.dtype) == self._form):
            return value
        elif value.is_contiguous() and is_dense(value) and not value.is_neg():
            short_memmove(self._address + row * self._nbytes, value.data_ptr(), self._nbytes)
        else:
            self._rows[row].copy_(value)
        return self._rows[row]

    def is_made_of(self, tensors: Sequence[Tensor]) -> bool:
        if self._kind is Tensor:
            return all(map(is_, self._rows, tensors))
        row = self.whole[0]
        return all(
            type(each) is Tensor
            and each.data_ptr() == self._address + number * self._nbytes
            and (each.shape, each.stride(), each.dtype) == (row.shape, row.stride(), row.dtype)
            for number, each in enumerate(tensors)
        )
