"""Give each reply memory of its own, so that it neither holds nor keeps alive another's data."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._batch.reachable import ATOMS, reachable
from .._batch.rows import rows_of
from .._batch.tensors import copy_leaf, is_plain, undress
from .._batch.tree import Flat, Node, Opaque, Spec, build, opaque_values

REMEDY = "give the Batcher an `unbatch` function from the result to one reply per request"


class Misfit(ValueError):
    """The result cannot be shared out. The message holds nobody's data."""


def unbatched(unbatch: Callable[[Any], Iterable[Any]], result: Any, rows: int) -> list[Any]:
    if unbatch in (list, tuple) and isinstance(result, Mapping):
        raise Misfit("the result is a mapping, so unbatch=list would give its keys as replies")
    if len(replies := list(unbatch(result))) != rows:
        raise Misfit(f"unbatch gave {len(replies)} replies, but the batch had {rows} requests")
    return replies


def hides_tensors(value: Any) -> bool:
    """Tell whether any tensor or array lies inside an object that we cannot walk."""
    objects = (x for x in opaque_values(Flat(value).spec) if not isinstance(x, np.ndarray))
    return any(isinstance(part, Tensor | np.ndarray) for part in reachable(list(objects)))


def rows_of_tensor(tensor: Tensor, path: str) -> list[Any]:
    if is_plain(tensor):
        return list(torch.ops.aten.unbind_copy.int(tensor))
    rows = [rows_of(tensor, row) for row in range(tensor.size(0))]
    for name, value in vars(rows[0]).items() if len(rows) > 1 else ():
        if value is vars(rows[1]).get(name) and _may_have_rows(value, len(rows)):
            raise Misfit(f"{path}.{name} would go whole to every request; {REMEDY}")
    return list(map(_own_leaf, rows))


def rows_of_array(array: Any) -> list[Any]:
    if isinstance(array, np.ndarray):
        return list(map(own_copy, array))
    return [array[row].clone() for row in range(len(array))]


def own_copy(reply: Any) -> Any:
    def own(spec: Spec) -> Spec:
        if isinstance(spec, Node):
            spec.children = list(map(own, spec.children))
        elif isinstance(spec, Opaque) and type(spec.value) not in ATOMS:
            return Opaque(_own_object(spec.value))
        return spec

    if type(reply) in ATOMS:
        return reply
    flat = Flat(reply)
    spec = own(flat.spec) if flat.has_objects else flat.spec
    return build(spec, [_own_leaf(leaf) for leaf in flat.leaves])


def _own_object(value: Any) -> Any:
    """Copy an object that we cannot walk, if it holds tensors. A model in it stays shared."""
    if isinstance(value, np.ndarray | np.void) and not value.dtype.hasobject:
        return value.copy()
    parts = list(reachable(value, but=torch.nn.Module))
    copies = {id(x): _own_leaf(x).cpu() for x in parts if isinstance(x, Tensor)}
    if not (copies or any(isinstance(x, np.ndarray) for x in parts)):
        return value
    models = {id(x): x for x in parts if isinstance(x, torch.nn.Module)}
    try:
        return copy.deepcopy(value, copies | models)
    except Exception:
        kind = type(value).__name__
    raise Misfit(
        f"a {kind} in a reply holds tensors, and cannot be copied; leave it out in `unbatch`"
    )


def _own_leaf(leaf: Any) -> Any:
    copied = copy_leaf(leaf)
    if isinstance(leaf, Tensor) and undress(leaf) is not leaf:  # its metadata may be views too
        vars(copied).update(own_copy(dict(vars(leaf))))
    return copied


def _may_have_rows(value: Any, rows: int) -> bool:
    return any(
        isinstance(part, Tensor | np.ndarray)
        or (isinstance(part, list | tuple | set | frozenset) and len(part) == rows)
        for part in reachable(value)
    )
