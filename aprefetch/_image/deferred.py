"""PIL images whose pixels are made on first use, and the places that pixels come from.

All that we use of Pillow's private API is here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, SupportsIndex

import numpy as np
from PIL import Image

CAN_DEFER = isinstance(getattr(Image.Image, "im", None), property)  # since Pillow 11
Info = Callable[[], dict[Any, Any]]


class Region(NamedTuple):
    """RGBX pixels in a buffer."""

    buffer: Any
    offset: int
    stride: int


class PixelSource(Protocol):
    """The pixels of one RGB image."""

    def region(self, left: int, top: int, width: int, height: int) -> Region: ...
    def whole(self) -> Image.Image: ...


class _PassesForImage(type):
    """torchvision looks a `fill` up by exact type, and has to find the one for a plain image."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Image.Image

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return hash(Image.Image)


class DeferredImage(Image.Image, metaclass=_PassesForImage):
    """Turns into a plain `Image` when anything asks for its pixels.

    A subclass would never equal a plain image, and Pillow reaches pixels in too many ways to
    override them all. Every one of them goes through `_im`.
    """

    def __init__(self, source: PixelSource, size: tuple[int, int], info: Info) -> None:
        vars(self).update(_BLANK, _mode="RGB", _size=size, _source=source, _info=info)

    def __getattr__(self, name: str) -> Any:
        if name == "info" and (info := vars(self).get("_info")) is not None:
            vars(self).setdefault("info", dict(info()))
        return object.__getattribute__(self, name)

    @property
    def _im(self) -> Any:
        if (source := source_of(self)) is not None:  # or another thread has been quicker
            _settle(self, source.whole().im)
        return vars(self)["_im"]

    @_im.setter
    def _im(self, core: Any) -> None:
        _settle(self, core)

    def copy(self) -> Image.Image:
        state = vars(self).copy()  # at once, since another thread may be settling it
        if "_im" in state:
            return Image.Image.copy(self)
        info = dict(state["info"]).copy if "info" in state else state["_info"]
        return DeferredImage(state["_source"], self.size, info)

    def convert(self, *args: Any, **kwargs: Any) -> Image.Image:
        is_copy = args == ("RGB",) and not kwargs
        return self.copy() if is_copy else Image.Image.convert(self, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        for image in (self, other):
            if isinstance(image, DeferredImage):
                image.load()
        return self == other

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        self.load()
        return self.__reduce_ex__(protocol)


_BLANK = {name: value for name, value in vars(Image.Image()).items() if name not in ("_im", "info")}


def _settle(image: Any, core: Any) -> None:
    vars(image).update(info=image.info)
    vars(image).setdefault("_im", core)
    image.__class__ = Image.Image
    for name in ("_source", "_info"):
        vars(image).pop(name, None)


def source_of(image: Image.Image) -> Any:
    """Return where a deferred image's pixels will come from. For any other image, None."""
    return vars(image).get("_source") if isinstance(image, DeferredImage) else None


class Loaded(NamedTuple):
    """The pixels that Pillow holds."""

    image: Image.Image

    def region(self, left: int, top: int, width: int, height: int) -> Region:
        buffer = np.empty(width * height * 4, np.uint8)
        window = vars(Image)["core"].map_buffer(buffer, (width, height), "raw", 0, ("RGBX", 0, 1))
        image = self.image
        image.load()
        # Of Pillow's ways to give pixels out, this alone is a bare copy and works at any size.
        window.paste(image.im, (-left, -top, image.width - left, image.height - top))
        return Region(buffer, 0, width * 4)

    def whole(self) -> Image.Image:
        self.image.load()
        return self.image


class Raw(NamedTuple):
    """RGBX rows in a buffer that nobody changes."""

    buffer: Any
    size: tuple[int, int]

    def region(self, left: int, top: int, width: int, height: int) -> Region:
        return Region(self.buffer, (top * self.size[0] + left) * 4, self.size[0] * 4)

    def whole(self) -> Image.Image:
        return Image.frombytes("RGB", self.size, self.buffer, "raw", "RGBX")
