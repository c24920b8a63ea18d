"""Read an image file, and leave a plain JPEG undecoded until its pixels are needed."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from .._errors import naming
from . import native
from .abilities import decodes_alike
from .deferred import DeferredImage, Loaded, Region


class Jpeg(NamedTuple):
    """A file that libjpeg has found plain and whole."""

    data: bytes
    size: tuple[int, int]
    name: str

    def region(self, left: int, top: int, width: int, height: int) -> Region:
        if found := native.jpeg.decode(self.data, self.size, left, top, width, height):
            return Region(*found)
        return Loaded(self.whole()).region(left, top, width, height)

    def whole(self) -> Image.Image:
        with _naming(self.name):
            (image := self._opened()).load()
            return image if image.mode == "RGB" else image.convert("RGB")

    def info(self) -> dict[Any, Any]:
        return self._opened().info

    def _opened(self) -> Image.Image:
        """`Image.open` would warn of the size for a second time."""
        return JpegImageFile(io.BytesIO(self.data))


def read(file: Any) -> Image.Image:
    if isinstance(file, str | os.PathLike):
        name = os.fsdecode(file)
        with open(file, "rb", buffering=0) as opened:
            data = opened.readall()
    elif isinstance(file, bytes | bytearray | memoryview):
        name, data = "the given bytes", bytes(file)
    elif hasattr(file, "read") and not isinstance(file, io.TextIOBase):
        with contextlib.suppress(AttributeError, io.UnsupportedOperation):
            file.seek(0)  # as Pillow does
        name, data = str(getattr(file, "name", "the given file")), bytes(file.read())
    else:
        raise TypeError(f"open_image takes a path, a binary file or bytes, not {file!r:.60}")
    size, is_bare = (decodes_alike() and native.jpeg.inspect(data)) or ((0, 0), False)
    if is_bare and size[0] * size[1] <= (Image.MAX_IMAGE_PIXELS or 0):
        return DeferredImage(jpeg := Jpeg(data, size, name), size, jpeg.info)
    with _naming(name):
        image = Image.open(io.BytesIO(data))
        if image.format == "JPEG" and image.size == size:
            return DeferredImage(Jpeg(data, image.size, name), image.size, lambda: image.info)
        return image.convert("RGB")


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    with naming(name):
        try:
            yield
        except UnidentifiedImageError:  # whose message names our buffer
            raise UnidentifiedImageError("cannot identify image file") from None
