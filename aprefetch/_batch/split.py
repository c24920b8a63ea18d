"""Cut each batch into ranges of rows, one for each device.

A list, a tuple or an array of strings may hold one item for each row, or be the same for all. The
first batch that has such a place decides which, so a later length that happens to match changes
nothing.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .reachable import SHARED, reachable
from .rows import check_rows, rows_of
from .tree import Flat, Node, Opaque, Spec, build, is_branch

_MOST_PLACES = 2**16


def count_rows(flat: Flat) -> int:
    for tensor in flat.leaves:
        if tensor.dim():
            return int(tensor.size(0))
    raise ValueError("the batch cannot be split: it has no tensor with a dimension to cut")


class Splitter:
    """Cuts one pass's batches as `tensor_split` cuts a tensor. The parts are views."""

    def __init__(self, parts: int) -> None:
        self._parts = parts
        self._has_rows: dict[str, bool] = {}  # by path

    def split(self, flat: Flat) -> list[Any]:
        if self._parts == 1:
            return [flat.rebuild(flat.leaves)]
        self._leaves, self._rows = flat.leaves, count_rows(flat)
        size, longer = divmod(self._rows, self._parts)
        edges = [part * size + min(part, longer) for part in range(self._parts + 1)]
        self._ranges = list(map(slice, edges, edges[1:]))
        self._pieces: dict[int, list[Tensor]] = {}
        try:
            return self._cut(flat.spec, "batch")
        finally:
            self._leaves, self._pieces = [], {}

    def _cut(self, spec: Spec, path: str) -> list[Any]:
        if isinstance(spec, int):
            return self._cut_tensor(spec, path)
        if isinstance(spec, Opaque):
            return self._cut_object(spec.value, path)
        if spec.keys is None and path != "batch" and self._lists_rows(spec, path):
            self._check(len(spec.children), path)
            items = [build(child, self._leaves) for child in spec.children]
            return [spec.build(items[rows]) for rows in self._ranges]
        whole = build(spec, self._leaves) if spec.moves_itself else None
        if isinstance(size := getattr(whole, "batch_size", None), torch.Size) and size:
            self._check(size[0], path)  # a TensorDict
            return [whole[rows] for rows in self._ranges]  # type: ignore[index]
        if not is_branch(spec):
            return [build(spec, ()) for _ in self._ranges]
        columns = [self._cut(child, path + spec.step(n)) for n, child in enumerate(spec.children)]
        return [spec.build([column[part] for column in columns]) for part in range(self._parts)]

    def _cut_tensor(self, index: int, path: str) -> list[Tensor]:
        if not (tensor := self._leaves[index]).dim():
            return [tensor] * self._parts
        self._check(tensor.size(0), path)
        if index not in self._pieces:
            self._pieces[index] = [rows_of(tensor, rows) for rows in self._ranges]
        return self._pieces[index]

    def _cut_object(self, value: Any, path: str) -> list[Any]:
        if isinstance(value, np.ndarray):
            if value.ndim and self._decide(path, len(value) == self._rows):
                self._check(len(value), path)
                return [value[rows] for rows in self._ranges]
        elif any(
            isinstance(x, Tensor | np.ndarray) and x.ndim for x in reachable(value, but=SHARED)
        ):
            raise ValueError(
                f"{path} is a {type(value).__name__}, whose tensors cannot be cut; make it a "
                "dataclass or a dict"
            )
        return [value] * self._parts

    def _lists_rows(self, node: Node, path: str) -> bool:
        if path in self._has_rows:
            return self._has_rows[path]
        items = node.children
        if len(items) != self._rows:
            return self._decide(path, False)
        columns = [self._is_column(item) for item in items]
        if all(columns):
            raise ValueError(
                f"{path} has as many items as the batch has rows, {self._rows}, and so has each "
                "item, so either could be its rows; stack it into a tensor, or make it a dict"
            )
        if any(columns) and not _are_alike(items):  # such as a tensor and a name for all of it
            return self._decide(path, False)
        return self._decide(path, True)

    def _is_column(self, spec: Spec) -> bool:
        """Tell whether a part could have the batch's rows."""
        if isinstance(spec, int):
            return bool(self._leaves[spec].dim() and self._leaves[spec].size(0) == self._rows)
        if isinstance(spec, Opaque):
            return isinstance(spec.value, np.ndarray) and spec.value.shape[:1] == (self._rows,)
        if spec.keys is None and len(spec.children) == self._rows:
            return True
        inner = [x for x in spec.children if not isinstance(x, Opaque)]
        return bool(inner) and all(map(self._is_column, inner))

    def _decide(self, path: str, has_rows: bool) -> bool:
        if len(self._has_rows) >= _MOST_PLACES and path not in self._has_rows:
            raise ValueError(f"the batches have had lists in more than {_MOST_PLACES} places")
        return self._has_rows.setdefault(path, has_rows)

    def _check(self, found: int, path: str) -> None:
        check_rows(found, self._rows, path, f"the batch's first tensor has {self._rows}")


def _are_alike(items: Sequence[Spec]) -> bool:
    return len({Node if isinstance(item, Node) else type(item) for item in items}) == 1
