"""Copy the objects in a batch that the walk does not open, where a source could change them."""

import array
import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from .reachable import ATOMS, SHARED, reachable
from .tensors import copy_leaf
from .tree import Flat, Opaque, Spec, flatten, is_branch, opaque_values

_MUTABLE = (SimpleNamespace, set, bytearray, array.array)


def with_own_objects(
    batch: Any, flat: Flat, convert: Callable[[Tensor], Tensor] = copy_leaf
) -> tuple[Any, Flat]:
    """Return the batch, and it taken apart, with copies of such objects and the same leaves."""
    objects = {id(value): value for value in opaque_values(flat.spec)}
    copies = {key: own_copy(value, convert) for key, value in objects.items()}
    if all(copies[key] is value for key, value in objects.items()):
        return batch, flat
    own = Flat(batch)
    own.spec = _replaced(own.spec, copies)
    batch = own.rebuild(own.leaves)
    return batch, flatten(batch)


def own_copy(value: Any, convert: Callable[[Tensor], Tensor] = copy_leaf) -> Any:
    """Copy an object that holds tensors or arrays. A model or a dataset in it stays shared."""
    if isinstance(value, np.void) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        return value.copy()
    if isinstance(value, memoryview) and not value.readonly:
        return np.array(value).data
    if isinstance(value, np.generic):
        return value
    parts = list(reachable(value, but=SHARED))
    data = [part for part in parts if isinstance(part, Tensor | np.ndarray)]
    if not (data or type(value) in _MUTABLE):
        return value
    memo: dict[int, Any] = {id(part): part for part in parts if isinstance(part, SHARED)}
    memo |= {id(part): convert(part) for part in data if isinstance(part, Tensor)}
    stale = {id(part) for part in data if memo.get(id(part)) is not part}
    try:
        copied = copy.deepcopy(value, memo)
        if not stale.isdisjoint(map(id, reachable(copied, but=SHARED))):
            raise TypeError("its copy holds the same tensors or arrays")
    except Exception as error:
        if not data:
            return copy.copy(value)
        raise TypeError(
            f"a {type(value).__name__} holds tensors or arrays, and cannot be copied; make it a "
            "dataclass, or pass snapshot=False if nothing changes it after it is handed over"
        ) from error
    return copied


def _replaced(spec: Spec, copies: dict[int, Any]) -> Spec:
    if isinstance(spec, Opaque) and type(spec.value) not in ATOMS:
        return Opaque(copies.get(id(spec.value), spec.value))
    if is_branch(spec):
        spec.children = [_replaced(child, copies) for child in spec.children]
    return spec
