"""Find every tensor that an object keeps alive, however it is wrapped.

`tree.Flat` opens only what it can rebuild. Finding needs no rebuilding, so this follows the
references that the garbage collector sees: attributes, closures, partials, sets, generators.
"""

import array
import asyncio
import gc
import logging
import sys
import threading
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .tensors import count_bytes, is_numeric

ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None)})
_NOT_DATA = (type, ModuleType, CodeType, FrameType)  # through these, everything is reachable
# A batch that links to one of these does not own what lies behind it.
SHARED = (
    *(torch.nn.Module, torch.utils.data.Dataset, torch.utils.data.DataLoader),
    *(logging.Logger, threading.Thread, asyncio.AbstractEventLoop, asyncio.Future),
)


def reachable(root: Any, *, but: type | tuple[type, ...] = ()) -> Iterable[Any]:
    """Return the objects, other than atoms, that `root` holds, not looking inside any `but`."""
    seen: dict[int, Any] = {}  # the values keep their ids from being used again
    pending = [root]
    while pending:
        value = pending.pop()
        cls = type(value)
        if cls in ATOMS or id(value) in seen or issubclass(cls, _NOT_DATA):
            continue
        seen[id(value)] = value
        if issubclass(cls, but):
            continue
        if issubclass(cls, Tensor):
            pending += vars(value).values()
        elif cls is FunctionType:  # all but its globals
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        elif issubclass(cls, np.ndarray):
            pending += value.ravel().tolist() if value.dtype.hasobject else ()
        elif cls is not torch.UntypedStorage:
            pending += gc.get_referents(value)
    return seen.values()


def reachable_tensors(root: Any, *, arrays: bool = False) -> tuple[list[Tensor], type | None]:
    """Return the tensors, and the type of a native object that may hold others out of sight.

    With `arrays`, numeric NumPy arrays count as tensors.
    """
    tensors: list[Tensor] = []
    sealed = None
    for value in reachable(root):
        cls = type(value)
        if issubclass(cls, Tensor):
            tensors.append(value)
        elif cls is torch.UntypedStorage:
            tensors.append(torch.empty(0, dtype=torch.uint8, device=value.device).set_(value))
        elif issubclass(cls, np.ndarray):
            tensors += [value] * (arrays and is_numeric(value))
        elif _is_sealed(cls):
            sealed = cls
    return tensors, sealed


def bytes_held(root: Any) -> int:
    """Count the tensors, arrays, bytes and strings in an object."""
    total = 0
    for value in reachable(root, but=SHARED):
        if isinstance(value, Tensor):
            total += count_bytes([value])
        elif isinstance(value, bytes | str | bytearray | array.array):
            total += sys.getsizeof(value)
        elif hasattr(type(value), "nbytes") and type(nbytes := value.nbytes) is int:
            total += nbytes
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            total += text_bytes(value.ravel())
        elif not isinstance(value, (*SHARED, Tensor, FunctionType)):
            total += text_bytes(gc.get_referents(value))
    return total


def text_bytes(values: Iterable[Any]) -> int:
    return sum(len(value) for value in values if type(value) is str or type(value) is bytes)


def _is_sealed(cls: type) -> bool:
    return (
        cls.__name__ == "PyCapsule"  # as `to_dlpack` returns
        or type(cls).__name__ == "pybind11_type"
        or hasattr(cls, "__cuda_array_interface__")
    )
