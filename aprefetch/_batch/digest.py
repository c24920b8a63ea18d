"""A checksum that tells batches apart, is the same in every process, and has a bounded cost.

Saved states hold these, so the function must never change.
"""

import os
import zlib
from array import array
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

_ELEMENTS, _PARTS, _DEPTH = 1024, 64, 5  # the most of an array, of a container, and levels


def digest_of(value: Any, digest: int = 0) -> int:
    """Continue `digest` with evenly spaced parts of a value."""
    try:
        return _digest(value, digest, _DEPTH, 4096)
    except Exception:  # such as an image whose file is closed, which the user may never read
        return digest


def _digest(value: Any, crc: int, depth: int, budget: int) -> int:
    if isinstance(value, torch.Tensor):
        return zlib.crc32(_of_tensor(value), crc)
    if isinstance(value, np.ndarray | np.generic):
        spaced = np.asarray(value).flat[:: value.size // _ELEMENTS | 1]
        if not spaced.dtype.hasobject:
            return zlib.crc32(spaced.tobytes(), crc)
        value = spaced.tolist()
    if isinstance(value, os.PathLike):  # its folder may differ from run to run
        value = os.path.basename(value)
    if isinstance(value, str):
        value = value[:: len(value) // _ELEMENTS | 1].encode(errors="surrogatepass")
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value[:: len(value) // _ELEMENTS | 1], crc)
    if value is None or isinstance(value, int | float):
        return zlib.crc32(repr(hash(value) if value and value == value else 0).encode(), crc)
    if not (depth and budget):
        return crc
    if isinstance(value, set | frozenset):
        return zlib.crc32(repr(sum(_digest(x, 0, 1, 8) for x in value)).encode(), crc)
    value = list(value) if isinstance(value, deque) else value
    if isinstance(value, list | tuple | range):
        if value and type(value[0]) is int and (numbers := _of_numbers(value)) is not None:
            return zlib.crc32(numbers, crc)
        parts = value[:: len(value) // (4 * _PARTS) | 1]
    else:
        parts = _parts_of(value)
    for part in parts[:budget]:
        crc = _digest(part, crc, depth - 1, budget // len(parts))
    return crc


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping):  # its order may follow a set's
        return [value[key] for key in sorted(islice(value, 4 * _PARTS), key=str)[:_PARTS]]
    if type(value).__module__.startswith("PIL.") and all(size := getattr(value, "size", [0])):
        return [size, value.getpixel((size[0] // 2, size[1] // 2))]
    names = sorted(getattr(value, "__dict__", None) or getattr(type(value), "__slots__", ()))
    return [getattr(value, name, None) for name in names[:_PARTS] if not name.startswith("__")]


def _of_numbers(value: Any) -> bytes | None:
    try:
        return array("q", value[:: len(value) // _ELEMENTS | 1]).tobytes()
    except (TypeError, OverflowError):
        return None


def _of_tensor(tensor: torch.Tensor) -> bytes:
    try:
        return tensor.numpy().flat[:: tensor.numel() // _ELEMENTS | 1].tobytes()
    except (TypeError, RuntimeError):  # NumPy has no such dtype, device or layout
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
            return b""
        spaced = tensor.detach().reshape(-1)[:: tensor.numel() // _ELEMENTS | 1]
        return repr(spaced.tolist()).encode()
