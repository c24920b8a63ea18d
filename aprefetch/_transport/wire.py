"""Send a batch from a worker process with its small tensors inside the message.

PyTorch sends each tensor as a shared-memory file, with a socket handshake to pass its descriptor.
"""

import ctypes
import io
import pickle
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from .._batch.tensors import is_dense, is_plain, short_memmove
from .._torch_private import collate_with

_INLINE_BYTES = 2**18  # above this, a pipe costs more than the handshake


class Envelope:
    """Unpickles as the batch itself, so the loader's consumer never sees it."""

    def __init__(self, batch: Any) -> None:
        # Pickled here, where a failure reaches the consumer; in the queue's thread it would hang.
        message = io.BytesIO()
        _InlinePickler(message, pickle.HIGHEST_PROTOCOL).dump(batch)
        self._message = message.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._message,)


class _InlinePickler(ForkingPickler):
    """Puts small tensors in the message."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or not (value.is_cpu and is_plain(value)):
            return NotImplemented
        if value.nbytes > _INLINE_BYTES:
            return NotImplemented
        dense = value if is_dense(value) else value.clone()
        data = ctypes.string_at(dense.data_ptr(), dense.nbytes)
        return _rebuild, (data, dense.dtype, tuple(dense.shape), dense.stride())


def _rebuild(
    data: bytes, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]
) -> Tensor:
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device="cpu")
    short_memmove(tensor.data_ptr(), data, len(data))
    return tensor


def collate_unshared(samples: Any) -> Any:
    """Do as `default_collate`, but stack what will travel inline outside shared memory."""
    rules: dict[type, Any] = {Tensor: _stack, np.ndarray: _stack_arrays}
    return collate_with(samples, rules)


def _stack(tensors: Sequence[Tensor], **_: Any) -> Any:
    first = tensors[0]
    if is_plain(first) and first.nbytes * len(tensors) <= _INLINE_BYTES:
        try:
            stacked = torch.stack(list(tensors))
        except (RuntimeError, TypeError):
            pass
        else:
            if stacked.dtype is first.dtype and stacked.is_contiguous() and is_plain(stacked):
                return stacked
    # In a worker the default casts to the first dtype and has its own errors, so it decides.
    return default_collate(tensors)  # type: ignore[arg-type]


def _stack_arrays(arrays: Sequence[Any], **_: Any) -> Any:
    if arrays[0].dtype.kind not in "biufc":
        return default_collate(arrays)  # type: ignore[arg-type]
    return _stack([torch.as_tensor(array) for array in arrays])
