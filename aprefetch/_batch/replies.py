"""Cut a model's result into one reply per request.

Invariant: no reply holds, or keeps alive, another request's data, unless a warning has said that it
may. Whatever is not cut goes to every request, so each such part is looked at.
"""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .reachable import ATOMS, reachable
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
                if _may_be_columns(node):
                    doubts[path] = "is cut into its items, but each may be a column of all requests"
                return [build(child, ()) for child in node.children]
            if len(node.children) != rows:
                columns.add(path)
            elif rows > 1 and not node.by_attribute and not _has_rows(node, flat.leaves):
                doubts[path] = "may have one item per request, but goes whole to each"
            elif node.keys is None and _may_be_one_each(node, flat.leaves):
                doubts[path] = "may have one item per request, but each of its items is being cut"
            return None

        cutter = _ReplyCutter(flat, rows, range(rows), cut_tensor, cut_sequence)
        cutter.doubts = doubts
        replies = cutter.cut(flat.spec, "result", expected)
        if not cutter.found_rows:
            raise ValueError(
                f"the result, a {type(flat.rebuild(flat.leaves)).__name__}, has no tensor or list "
                f"with rows, but {expected}"
            )
        self._settled |= columns
        self._warn(doubts)
        return replies

    def separate(self, replies: list[Any]) -> list[Any]:
        """Give memory of its own to each of the replies that `unbatch` has made."""
        doubts: dict[str, str] = {}
        replies = [_in_own_memory(reply, doubts) for reply in replies]
        self._warn(doubts)
        return replies

    def check_stacking(self, batch: Any) -> None:
        """Look at what the default collate made of several requests."""
        for leaf in Flat(batch).leaves:
            kind = type(leaf).__name__
            if (
                type(leaf) is not Tensor
                and getattr(leaf, "__dict__", None)
                and kind not in self._settled
            ):
                warnings.warn(
                    f"the default collate gives every {kind} in a batch the first one's metadata; "
                    "give the Batcher that library's own `collate`, as MONAI has one",
                    RuntimeWarning,
                    stacklevel=1,
                )
                self._settled.add(kind)

    def _warn(self, doubts: dict[str, str]) -> None:
        for path in doubts.keys() - self._settled:
            warnings.warn(
                f"{path} {doubts[path]}, so a reply may hold other requests' data; {_REMEDY}",
                RuntimeWarning,
                stacklevel=1,
            )
            self._settled.add(path)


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


def _in_own_memory(reply: Any, doubts: dict[str, str]) -> Any:
    def own(spec: Spec) -> Spec:
        if isinstance(spec, Node):
            spec.children = list(map(own, spec.children))
        elif isinstance(spec, Opaque) and type(value := spec.value) not in ATOMS:
            try:
                return Opaque(_own_object(value))
            except Exception:
                doubts[f"a {type(value).__name__}"] = "holds tensors, and cannot be copied"
        return spec

    flat = Flat(reply)
    return build(own(flat.spec), [_own_leaf(leaf) for leaf in flat.leaves])


def _own_object(value: Any) -> Any:
    """Copy an object that we cannot walk, if it holds tensors. A model in it stays shared."""
    if isinstance(value, np.ndarray | np.void):
        return value.copy()
    parts = list(reachable(value, but=torch.nn.Module))
    copies = {id(x): _own_leaf(x).cpu() for x in parts if isinstance(x, Tensor)}
    if not (copies or any(isinstance(x, np.ndarray) for x in parts)):
        return value
    return copy.deepcopy(
        value, copies | {id(x): x for x in parts if isinstance(x, torch.nn.Module)}
    )


def _own_row(row: Any) -> Any:
    return row.copy() if isinstance(row, np.ndarray | np.void) else row


def _own_leaf(leaf: Any) -> Any:
    copied = copy_leaf(leaf)
    if isinstance(leaf, Tensor) and undress(leaf) is not leaf:  # its metadata may be views too
        vars(copied).update(_in_own_memory(dict(vars(leaf)), {}))
    return copied


def _may_have_rows(value: Any, rows: int) -> bool:
    if type(value) in ATOMS or isinstance(value, Enum | torch.Size | str | bytes):
        return False
    with contextlib.suppress(TypeError):
        if 1 < len(value) == rows:
            return True
    return any(
        isinstance(part, Tensor | np.ndarray)
        or (isinstance(part, list | tuple | set | frozenset) and 1 < len(part) == rows)
        for part in reachable(value)
    )


def _has_rows(spec: Spec, leaves: list[Any]) -> bool:
    """Tell whether any part of a container will be cut."""
    if isinstance(spec, int):
        return bool(leaves[spec].dim())
    if isinstance(spec, Opaque):
        return isinstance(spec.value, np.ndarray)
    is_list = spec.make is list and next(leaf_indices(spec), None) is None
    return is_list or is_flat_sequence(spec) or any(_has_rows(x, leaves) for x in spec.children)


def _may_be_columns(node: Node) -> bool:
    """Spot a square like `[labels, scores]`, or the strings that the default collate transposes."""
    inner = [x for x in node.children if isinstance(x, Node) and is_flat_sequence(x)]
    if len(inner) < 2 or any(len(each.children) != len(node.children) for each in inner):
        return False
    kinds = [{type(build(child, ())) for child in each.children} for each in inner]
    if len(inner) != len(node.children) or any(len(each) > 1 for each in kinds):
        return False
    return len(set().union(*kinds)) > 1 or (inner[0].make is tuple and kinds[0] == {str})


def _may_be_one_each(node: Node, leaves: list[Any]) -> bool:
    """Models return their outputs in tuples, so a tuple is suspect only if its items are alike."""
    if node.make is not tuple:  # unless it is one of torch's named tuples, as `topk` gives
        return not hasattr(type(build(node, leaves)), "n_fields")

    def kind(spec: Spec) -> object:
        if isinstance(spec, int):
            return leaves[spec].dtype, leaves[spec].dim()
        return type(spec.value) if isinstance(spec, Opaque) else tuple(spec.keys or ())

    return len(node.children) > 1 and len(set(map(kind, node.children)) - {type(None)}) == 1
