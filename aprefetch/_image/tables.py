"""Turn a conversion to a tensor, and the maps that follow it, into one look-up for each value.

The table is what the real steps make of the 256 levels, so it has their arithmetic.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

_MOST_KEPT = 64
_PLANAR, _INTERLEAVED = (256, 16, 1), (1, 48, 3)  # the strides of a 16x16 result


class Table(NamedTuple):
    """What the first `steps` of a tail give."""

    steps: int
    entries: bytes  # by channel, and then by level
    dtype: torch.dtype
    kind: type[torch.Tensor]
    planar: bool

    def result(self, edits: Any) -> torch.Tensor:
        width, height = edits.x.kept, edits.y.kept
        strides = (width * height, width, 1) if self.planar else (1, width * 3, 3)
        out = torch.empty_strided((3, height, width), strides, dtype=self.dtype)
        edits.write(bytes_of(out), self.entries, self.planar)
        return out if self.kind is torch.Tensor else out.as_subclass(self.kind)


def bytes_of(dense: torch.Tensor) -> Any:
    """Unlike `numpy()`, this takes any dtype and leaves the storage resizable."""
    return (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())


_tables: dict[Any, Table | None] = {}


def table_for(tail: list[Any]) -> Table | None:
    """Look at the steps anew each time, since their attributes may have been changed."""
    key: list[Any] = [torch.get_default_dtype()]
    for step in tail:
        if (settings := _settings_of(step)) is None:
            break
        key.append(settings)
    if (table := _tables.get(frozen := tuple(key), ...)) is ...:
        if len(_tables) >= _MOST_KEPT:
            _tables.clear()
        table = _tables[frozen] = _build(tail[: len(key) - 1])
    return table


def _settings_of(step: Any) -> tuple[Any, ...] | None:
    """Return None unless the step treats all the pixels of a channel alike."""
    given, settings = vars(step), [type(step)]
    for name in ("mean", "std", "dtype", "scale", "inplace"):
        kind = type(value := given.get(name))
        if (
            kind is torch.Tensor and value.is_cpu and not value.requires_grad
        ) or kind is np.ndarray:
            value = value.tolist()
        if isinstance(value, list | tuple):
            if not all(isinstance(each, float | int) for each in value):
                return None
            value = tuple(value)
        elif not (value is None or isinstance(value, float | int | torch.dtype)):
            return None
        settings += (kind, value)
    return tuple(settings)


def _build(tail: list[Any]) -> Table | None:
    table = None
    value: Any = Image.frombytes("L", (16, 16), bytes(range(256))).convert("RGB")
    for count, step in enumerate(tail, 1):
        try:
            value = step(value)
        except Exception:  # it will raise for the user, when it runs as it is
            break
        is_usual = value.is_cpu and value.shape == (3, 16, 16) and value.element_size() <= 8
        if not (is_usual and value.stride() in (_PLANAR, _INTERLEAVED)):
            break
        # A float that is out of an integer's range becomes whatever the instructions make of it.
        if table and table.dtype.is_floating_point and not value.is_floating_point():
            break
        entries = bytes(bytes_of(dense := value.contiguous()))
        table = Table(count, entries, dense.dtype, type(value), value.stride() == _PLANAR)
    return table
