"""`Normalize`: send images as bytes, and make floats of them on the device."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _checks
from .parts import replace_part
from .tensors import dress_like, undress

T = TypeVar("T")


class Normalize:
    """A `transform` that casts and normalises `batch[key]`, or a bare tensor.

    Channels are the third dimension from the end. `mean` and `std` are on the 0-1 scale, to which
    `uint8` input is scaled.
    """

    def __init__(
        self,
        mean: float | Sequence[float] | Tensor,
        std: float | Sequence[float] | Tensor,
        *,
        key: str | int = 0,
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
    ) -> None:
        means, stds = _per_channel("mean", mean), _per_channel("std", std)
        if len(means) != len(stds) and 1 not in (len(means), len(stds)):
            raise ValueError(f"mean has {len(means)} channels but std has {len(stds)}")
        if (stds <= 0).any():
            raise ValueError(f"std must be above 0, not {std!r}")
        if not isinstance(key, str | int):
            raise TypeError(f"key must be a key, field name or position, not {key!r}")
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating type, such as torch.float16, not {dtype!r}")
        _checks.flag("channels_last", channels_last)
        self._mean, self._std = torch.broadcast_tensors(means, stds)
        self._key = key
        self._dtype = dtype
        self._channels_last = channels_last
        self._constants: dict[tuple[torch.device, bool], tuple[Tensor, ...]] = {}

    def __call__(self, batch: T) -> T:
        normalized: Any
        if isinstance(batch, Tensor):
            normalized = self._normalize(batch)
        else:
            normalized = replace_part(batch, self._key, self._normalize, "Normalize's key")
        return normalized  # type: ignore[no-any-return]

    def _normalize(self, images: Any) -> Tensor:
        if not isinstance(images, Tensor):
            raise TypeError(f"batch[{self._key!r}] is a {type(images).__name__}, not a tensor")
        channels = len(self._mean)
        if channels > 1 and (images.dim() < 3 or images.shape[-3] != channels):
            raise ValueError(
                f"Normalize has {channels} channels, so it needs the shape (..., {channels}, "
                f"height, width), not {tuple(images.shape)}"
            )
        layout = torch.preserve_format
        if self._channels_last:
            if images.dim() != 4:
                raise ValueError(f"channels_last needs 4 dimensions, not {tuple(images.shape)}")
            layout = torch.channels_last
        bare = undress(images)
        shift, scale = self._constants_for(bare)
        # One kernel casts, scales, shifts and reorders, in at least float32 whatever `dtype` is.
        result = torch.empty_like(bare, dtype=self._dtype, memory_format=layout)
        return dress_like(images)(torch.addcmul(shift, bare.detach(), scale, out=result))

    def _constants_for(self, images: Tensor) -> tuple[Tensor, ...]:
        key = (images.device, images.dtype is torch.uint8)
        if key not in self._constants:
            shape = (-1, 1, 1) if len(self._mean) > 1 else ()
            precision = torch.promote_types(self._dtype, torch.float32)
            values = (-self._mean / self._std, 1 / (self._std * (255 if key[1] else 1)))
            # A blocking copy, once, so that the constants are safe on every stream.
            made = tuple(v.to(precision).reshape(shape).to(images.device) for v in values)
            self._constants.setdefault(key, made)
        shift, scale = self._constants[key]
        # A 0-d tensor takes no part in type promotion, and half-precision input would stay so.
        return (shift, scale) if shift.dim() or not images.dim() else (shift[None], scale[None])


def _per_channel(name: str, values: Any) -> Tensor:
    message = f"{name} must be a finite number, or one per channel, not {values!r}"
    try:
        tensor = torch.as_tensor(values, dtype=torch.float64, device="cpu").flatten().clone()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(message) from None
    if not len(tensor) or not tensor.isfinite().all():
        raise ValueError(message)
    return tensor
