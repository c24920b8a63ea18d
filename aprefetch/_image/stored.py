"""Keep a deferred image decoded, and make it again without copying its pixels."""

import pickle
from typing import Any

import numpy as np

from .deferred import DeferredImage, Raw, source_of


def reduced(image: Any) -> Any:
    """Return what `__reduce__` would, with the pixels out of band. The image keeps them too."""
    if (source := source_of(image)) is None:
        return NotImplemented
    width, height = image.size
    buffer, offset, stride = source.region(0, 0, width, height)
    pixels = np.ascontiguousarray(
        np.ndarray((height, 4 * width), np.uint8, buffer, offset, (stride, 1))
    )
    vars(image)["_source"] = Raw(pixels.reshape(-1).data, image.size)
    return _image, (pickle.PickleBuffer(pixels.data), image.size, image.info)


def _image(pixels: Any, size: tuple[int, int], info: dict[Any, Any]) -> DeferredImage:
    return DeferredImage(Raw(pixels, size), size, info.copy)
