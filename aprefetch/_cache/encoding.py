"""Turn a value into bytes and back, with one copy of its arrays, and tell two values apart."""

import ctypes
import io
import pickle
import struct
import sys
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from .._batch.tensors import is_dense, is_plain, undress
from .._torch_private.tensors import without_leak

_ALIGNMENT = 16


class _ValuePickler(pickle.Pickler):
    """PyTorch would pickle all of the storage under a view, and Pillow repack every pixel."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.is_cpu and is_plain(value) and not vars(value):
            dense = value if is_dense(value) else value.resolve_conj().resolve_neg().clone()
            form = dense.dtype, tuple(dense.shape), dense.stride()
            return _tensor, (pickle.PickleBuffer(_bytes_of(dense).data), *form)
        if type(value) is torch.Tensor and value.layout is not torch.strided:
            rebuild, *rest = value.__reduce_ex__(5)
            return without_leak(rebuild), *rest
        if _only_adds_attributes(type(value)) and is_plain(plain := undress(value)):
            return _dressed, (plain, type(value), vars(value))
        if type(value) is np.ndarray and not value.dtype.isnative:
            return value.copy().__reduce_ex__(5)  # NumPy would swap the bytes of a strided one
        if type(value) is np.ndarray and not value.flags.writeable:
            return np.array(value).__reduce_ex__(5)
        if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
            from .._image.stored import reduced

            return reduced(value)
        return NotImplemented


def _only_adds_attributes(kind: Any) -> bool:
    if kind is torch.Tensor or not issubclass(kind, torch.Tensor) or hasattr(kind, "__slots__"):
        return False
    names = "__reduce_ex__", "__getstate__", "__setstate__"
    return all(getattr(kind, name) is getattr(torch.Tensor, name) for name in names)


def pickled(value: Any, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    keep = None if buffers is None else buffers.append
    _ValuePickler(file := io.BytesIO(), 5, buffer_callback=keep).dump(value)
    return file.getvalue()


def encode(value: Any) -> list[Any]:
    """Return buffers, which joined are a count, that many lengths, and as many padded parts."""
    buffers: list[pickle.PickleBuffer] = []
    parts: list[Any] = [pickled(value, buffers), *(buffer.raw() for buffer in buffers)]
    parts.insert(0, struct.pack(f"{len(parts) + 1}q", len(parts), *map(len, parts)))
    return [x for part in parts for x in (part, bytes(-len(part) % _ALIGNMENT)) if len(x)]


def decode(data: memoryview) -> Any:
    """The value may keep `data`, and change it."""
    (count,) = struct.unpack_from("q", data)
    lengths = [8 * (count + 1), *struct.unpack_from(f"{count}q", data, 8)]
    starts = accumulate(length + -length % _ALIGNMENT for length in lengths)
    body, *buffers = (
        data[at : at + n] for at, (_, n) in zip(starts, pairwise(lengths), strict=False)
    )
    return pickle.loads(body, buffers=buffers)


def are_alike(first: Any, second: Any) -> bool:
    """Compare decoded values by their contents. Two pickles of equal values often differ."""
    return bool(_contents(first, ()) == _contents(second, ()))


def _contents(value: Any, around: tuple[int, ...]) -> Any:
    kind = type(value)
    if id(value) in around:
        return "cycle"
    if kind in (int, bool, str, bytes, bytearray, type(None)):
        return kind, value
    if kind in (float, complex, np.longdouble, np.clongdouble):
        return repr(value)  # so that a NaN equals itself, and padding does not count
    if isinstance(value, type) or kind.__name__.endswith(("function", "function_or_method")):
        return getattr(value, "__qualname__", None)
    around = (*around, id(value))
    if isinstance(value, torch.Tensor):
        plain = undress(value.detach()).cpu()
        plain = plain.dequantize() if plain.is_quantized else plain
        rows = [each.to_dense() for each in (plain.unbind() if plain.is_nested else [plain])]
        return [(x.dtype, x.shape, _bytes_of(x.flatten().clone()).tobytes()) for x in rows]
    if isinstance(value, np.ndarray):
        is_packed = not (value.dtype.hasobject or value.dtype.names or value.dtype.char in "gG")
        return value.shape, value.tobytes() if is_packed else _contents(value.tolist(), around)
    if kind in (list, tuple):
        return kind, [_contents(part, around) for part in value]
    if kind in (set, frozenset):
        return sorted(repr(_contents(part, around)) for part in value)
    if kind is dict:
        return {repr(_contents(k, around)): _contents(part, around) for k, part in value.items()}
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError:  # `copyreg` knows how
        return pickle.dumps(value)
    if isinstance(reduced, str):
        return reduced
    return _contents([*reduced[:3], *(list(items or ()) for items in reduced[3:5])], around)


def _bytes_of(dense: torch.Tensor) -> np.ndarray:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def _dressed(plain: torch.Tensor, kind: type[torch.Tensor], state: Any) -> torch.Tensor:
    vars(tensor := plain.as_subclass(kind)).update(state)
    return tensor


def _tensor(data: Any, dtype: torch.dtype, shape: Any, stride: Any) -> torch.Tensor:
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device="cpu")
    if tensor.numel():
        ctypes.memmove(tensor.data_ptr(), np.frombuffer(data, np.uint8).ctypes.data, tensor.nbytes)
    return tensor
