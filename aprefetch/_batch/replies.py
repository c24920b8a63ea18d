"""Cut a model's result into one reply per request.

Invariant: no reply holds, or keeps alive, another request's data, unless a warning has said that it
may. Whatever is not cut goes to every request, so each such part is looked at.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .reachable import reachable
from .rows import Cutter, check_rows, is_flat_sequence, rows_of
from .tensors import copy_leaf, is_plain, undress
from .tree import Flat, Node, Opaque, Spec, build, leaf_indices

_REMEDY = (
    "give the Batcher an `unbatch` function from the result to one reply per request, such as "
    "unbatch=list for a list of them"
)


class Replies:
    """Cuts one model's results, and remembers what it has learnt of them."""

    def __init__(self) -> None:
        self._settled: set[str] = set()  # paths that have been warned of, or cannot be misread

    def cut(self, flat: Flat, rows: int) -> list[Any]:
        """A list with no tensor in it always counts as rows. Repeating it would show them all."""
        expected = f"the batch had {rows} requests; {_REMEDY}"
        doubts: dict[str, str] = {}
        columns: set[str] = set()

        def cut_tensor(tensor: Tensor) -> list[Any]:
            if tensor.dim() and is_plain(tensor):
                return list(torch.ops.aten.unbind_copy.int(tensor))
            picks = [rows_of(tensor, row) if tensor.dim() else tensor for row in range(rows)]
            for name, value in vars(picks[0]).items() if rows > 1 else ():
                if value is vars(picks[1]).get(name) and _may_have_rows(value, rows):
                    doubts[f"a {type(tensor).__name__}'s {name}"] = "goes whole to every request"
            return [_own_leaf(pick) for pick in picks]

        def cut_sequence(node: Node, path: str) -> list[Any] | None:
            is_list = node.make is list and next(leaf_indices(node), None) is None
            if is_list or (path != "result" and is_flat_sequence(node)):
                check_rows(len(node.children), rows, path, expected)
                return [build(child, ()) for child in node.children]
            if node.keys is None and len(node.children) != rows:
                columns.add(path)
            elif node.keys is None and _may_be_one_each(node, flat.leaves):
                doubts[path] = "may have one item per request, but each of its items is being cut"
            return None

        cutter = _ReplyCutter(flat, rows, range(rows), cut_tensor, cut_sequence)
        cutter.doubts = doubts
        replies = cutter.cut(flat.spec, "result", expected)
        if not cutter.found_rows:
            raise ValueError(f"the result has no tensor or list with rows, but {expected}")
        self._settled |= columns
        for path in doubts.keys() - self._settled:
            warnings.warn(
                f"{path} {doubts[path]}, so a reply may hold other requests' data; {_REMEDY}",
                RuntimeWarning,
                stacklevel=1,
            )
            self._settled.add(path)
        return replies


class _ReplyCutter(Cutter):
    """Gives a row of an array memory of its own, and notes the objects that it has to repeat."""

    doubts: dict[str, str]

    def cut_object(self, value: Any, path: str, expected: str) -> list[Any]:
        if isinstance(value, np.ndarray) and value.ndim:
            check_rows(len(value), self._rows, path, expected)
            self.found_rows = True
            return [_own_row(row) for row in value]
        if _may_have_rows(value, self._rows):
            self.doubts[path] = f"is a {type(value).__name__}, which goes whole to every request"
        return [value] * self._rows


def unbatched(unbatch: Callable[[Any], Iterable[Any]], result: Any, rows: int) -> list[Any]:
    if unbatch in (list, tuple) and isinstance(result, Mapping):
        raise TypeError("the result is a mapping, so unbatch=list would give its keys as replies")
    if len(replies := list(unbatch(result))) != rows:
        raise ValueError(f"unbatch gave {len(replies)} replies, but the batch had {rows} requests")
    return replies


def in_own_memory(reply: Any) -> Any:
    flat = Flat(reply)
    spec = _with_own_arrays(flat.spec)
    return build(spec, [_own_leaf(leaf) for leaf in flat.leaves])


def _with_own_arrays(spec: Spec) -> Spec:
    if isinstance(spec, Opaque):
        return Opaque(_own_row(spec.value))
    if isinstance(spec, Node):
        spec.children = list(map(_with_own_arrays, spec.children))
    return spec


def _own_row(row: Any) -> Any:
    return row.copy() if isinstance(row, np.ndarray | np.void) else row


def _own_leaf(leaf: Any) -> Any:
    copied = copy_leaf(leaf)
    if isinstance(leaf, Tensor) and undress(leaf) is not leaf:  # its metadata may be views too
        vars(copied).update(in_own_memory(dict(vars(leaf))))
    return copied


def _may_have_rows(value: Any, rows: int) -> bool:
    return not isinstance(value, Enum | torch.Size) and any(
        isinstance(part, Tensor | np.ndarray)
        or (isinstance(part, list | tuple | set | frozenset) and 1 < len(part) == rows)
        for part in reachable(value)
    )


def _may_be_one_each(node: Node, leaves: list[Any]) -> bool:
    """Models return their outputs in tuples, so a tuple is suspect only if its items are alike."""
    if node.make is not tuple:
        return True

    def kind(spec: Spec) -> object:
        if isinstance(spec, int):
            return leaves[spec].dtype, leaves[spec].dim()
        return type(spec.value) if isinstance(spec, Opaque) else tuple(spec.keys or ())

    return len(node.children) > 1 and len(set(map(kind, node.children)) - {type(None)}) == 1
