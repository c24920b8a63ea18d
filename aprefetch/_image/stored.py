"""Keep an image decoded. A deferred one is made again without copying its pixels."""

import pickle
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from .deferred import DeferredImage, Raw, source_of


def reduced(image: Any) -> Any:
    """Return what `__reduce__` would, with the pixels out of band. The image keeps them too."""
    if (source := source_of(image)) is None:
        return _reduced_plainly(image)
    width, height = image.size
    buffer, offset, stride = source.region(0, 0, width, height)
    pixels = np.ascontiguousarray(
        np.ndarray((height, 4 * width), np.uint8, buffer, offset, (stride, 1))
    )
    vars(image)["_source"] = Raw(pixels.reshape(-1).data, image.size)
    return _image, (pickle.PickleBuffer(pixels.data), image.size, image.info)


def _reduced_plainly(image: Any) -> Any:
    """Pillow's own pickle drops a palette's alpha, and gives an `ImageFile` that is half there."""
    if not (type(image) is Image.Image or isinstance(image, ImageFile.ImageFile)):
        return NotImplemented
    if getattr(image, "n_frames", 1) > 1:
        raise TypeError("the image has several frames; return copies of those that you need")
    pixels, palette = image.tobytes(), None  # loading may change its size and tags
    if image.palette is not None and image.mode in ("P", "PA"):
        palette = bytes(image.getpalette(None) or ()), image.im.getpalettemode()
    return _plain_image, (image.mode, image.size, pixels, palette, image.info, image.format)


def _plain_image(
    mode: str, size: Any, pixels: bytes, palette: Any, info: Any, file_format: str | None
) -> Image.Image:
    image = Image.frombytes(mode, size, pixels)
    if palette is not None:
        image.putpalette(*palette)
    image.info, image.format = info, file_format
    return image


def _image(pixels: Any, size: tuple[int, int], info: dict[Any, Any]) -> DeferredImage:
    return DeferredImage(Raw(pixels, size), size, info.copy)
