"""Find every tensor that an object keeps alive, however it is wrapped.

`tree.Flat` opens only what it can rebuild. Finding needs no rebuilding, so this follows the
references that the garbage collector sees: attributes, closures, partials, sets, generators.
"""

import gc
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .tensors import is_numeric

ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None)})
_NOT_DATA = (type, ModuleType, CodeType, FrameType)  # through these, everything is reachable


def reachable_tensors(root: Any, *, arrays: bool = False) -> tuple[list[Tensor], type | None]:
    """Return the tensors, and the type of a native object that may hold others out of sight.

    With `arrays`, numeric NumPy arrays count as tensors.
    """
    tensors: list[Tensor] = []
    sealed = None
    seen: dict[int, Any] = {}  # the values keep their ids from being used again
    pending = [root]
    while pending:
        value = pending.pop()
        cls = type(value)
        if cls in ATOMS or id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(cls, Tensor):
            tensors.append(value)
            pending += vars(value).values()
        elif cls is torch.UntypedStorage:
            tensors.append(torch.empty(0, dtype=torch.uint8, device=value.device).set_(value))
        elif cls is FunctionType:  # all but its globals
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        elif issubclass(cls, np.ndarray):
            if value.dtype.hasobject:
                pending += value.ravel().tolist()
            elif arrays and is_numeric(value):
                tensors.append(value)
        elif not issubclass(cls, _NOT_DATA):
            pending += gc.get_referents(value)
            if _is_sealed(cls):
                sealed = cls
    return tensors, sealed


def _is_sealed(cls: type) -> bool:
    return (
        cls.__name__ == "PyCapsule"  # as `to_dlpack` returns
        or type(cls).__name__ == "pybind11_type"
        or hasattr(cls, "__cuda_array_interface__")
    )
