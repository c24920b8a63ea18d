"""A stand-in for an image, on which a step's own code crops, resizes and flips at no cost.

Whatever else a step does to it makes it a real image first, so the result cannot differ.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

from . import native
from .deferred import DeferredImage, Info, Loaded, PixelSource, Raw, source_of

# In ColorJitter's order, which is the native code's too.
ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
_LONGEST, _MOST_COLOURS = 2**16, 16  # the native code's limits
_MIRROR, _UPEND = Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM

PassOrder = Callable[[int, int, int, int], bool]  # from (w, h) to (W, H), is the vertical first?


class Abilities(NamedTuple):
    """What the native code does exactly as this Pillow does."""

    filters: tuple[int, ...]
    order: PassOrder
    colours: bool


class Extent(NamedTuple):
    """One axis: `size` pixels from `origin` become `scaled`, of which `kept` from `start` stay."""

    origin: int
    size: int
    scaled: int
    start: int
    kept: int
    flipped: bool = False

    @classmethod
    def whole(cls, size: int) -> "Extent":
        return cls(0, size, size, 0, size)

    def cropped(self, low: int, high: int) -> "Extent":
        start = self.start + (self.kept - high if self.flipped else low)
        return Extent(self.origin, self.size, self.scaled, start, high - low, self.flipped)

    def resized(self, scaled: int) -> "Extent":
        return Extent(self.origin + self.start, self.kept, scaled, 0, scaled)

    def mirrored(self) -> "Extent":
        return Extent(*self[:5], not self.flipped)


class Edits(NamedTuple):
    """What one native pass does: a crop, a resize, a crop, flips and colours."""

    source: PixelSource
    can: Abilities
    x: Extent
    y: Extent
    filter: int | None = None
    colours: tuple[tuple[int, float], ...] = ()

    def write(self, out: Any, table: bytes = b"", planar: bool = False) -> None:
        x, y, kind = self.x, self.y, self.filter or Image.Resampling.BILINEAR
        left, width = native.pixels.span(kind, x[1:5])
        top, height = native.pixels.span(kind, y[1:5])
        native.pixels.render(
            *self.source.region(x.origin + left, y.origin + top, width, height),
            *(kind, x[1:5], y[1:5], self.can.order(x.size, y.size, x.scaled, y.scaled)),
            *(x.flipped, y.flipped, self.colours, table, planar, out, native.vectorised),
        )

    def rendered(self) -> Raw:
        self.write(buffer := np.empty(self.x.kept * self.y.kept * 4, np.uint8))
        return Raw(buffer, (self.x.kept, self.y.kept))

    def restarted(self) -> "Edits":
        raw = self.rendered()
        return Edits(raw, self.can, Extent.whole(raw.size[0]), Extent.whole(raw.size[1]))

    def region(self, left: int, top: int, width: int, height: int) -> Any:
        return self.rendered().region(left, top, width, height)

    def whole(self) -> Image.Image:
        return self.rendered().whole()


class Sketch(DeferredImage):
    """Each method gives a new sketch where it can, and otherwise does as Pillow does."""

    _info: Info

    def __init__(self, edits: Edits, info: Info) -> None:
        super().__init__(edits, (edits.x.kept, edits.y.kept), info)

    def crop(self, box: Any = None) -> Image.Image:
        (width, height), limit = self.size, Image.MAX_IMAGE_PIXELS
        if (
            _are_ints(box, 4)
            and 0 <= box[0] < box[2] <= width
            and 0 <= box[1] < box[3] <= height
            and (limit is None or width * height <= limit)
        ):
            edits = source_of(self)
            source, can, x, y, kind, _ = edits.restarted() if edits.colours else edits
            x, y = x.cropped(box[0], box[2]), y.cropped(box[1], box[3])
            return Sketch(Edits(source, can, x, y, kind), self._info)
        return Image.Image.crop(self, box)

    def resize(self, size: Any, resample: Any = None, *args: Any, **kwargs: Any) -> Image.Image:
        edits = source_of(self)
        is_usual = not (args or kwargs) and resample in edits.can.filters and _are_ints(size, 2)
        if not (is_usual and min(size) > 0 and max(size) <= _LONGEST):
            return Image.Image.resize(self, size, resample, *args, **kwargs)
        if edits.filter or edits.colours or edits.x.flipped or edits.y.flipped:
            edits = edits.restarted()
        x, y = edits.x.resized(size[0]), edits.y.resized(size[1])
        return Sketch(Edits(edits.source, edits.can, x, y, resample), self._info)

    def transpose(self, method: Any) -> Image.Image:
        if method not in (_MIRROR, _UPEND):
            return Image.Image.transpose(self, method)
        source, can, x, y, *rest = source_of(self)
        x, y = (x.mirrored(), y) if method == _MIRROR else (x, y.mirrored())
        return Sketch(Edits(source, can, x, y, *rest), self._info)

    def enhanced(self, kind: int, factor: float) -> "Sketch | None":
        edits = source_of(self)
        if not (edits.can.colours and abs(factor) <= 1e6 and len(edits.colours) < _MOST_COLOURS):
            return None
        before = self._info

        def info() -> dict[Any, Any]:
            """Pillow drops or changes it, by the kind."""
            (dot := Image.new("RGB", (1, 1))).info = before()
            return enhance(dot, kind, factor).info

        return Sketch(edits._replace(colours=(*edits.colours, (kind, factor))), info)


def enhance(image: Image.Image, kind: int, factor: float) -> Image.Image:
    return ENHANCERS[kind](image).enhance(factor)


def is_sketchable(value: Any) -> bool:
    """Tell whether this is an RGB image of Pillow's own, or ours."""
    kind = type(value)
    return (
        isinstance(value, Image.Image)
        and (kind is DeferredImage or kind is Sketch or kind.__module__.startswith("PIL."))
        and value.mode == "RGB"
        and min(value.size) > 0
        and max(value.size) <= _LONGEST
        and not getattr(value, "tile", None)  # a file that is still to be read may fail or change
    )


def sketch_of(image: Image.Image, can: Abilities) -> Sketch:
    if type(image) is Sketch:
        return image
    width, height = image.size
    source = source_of(image) or Loaded(image)
    return Sketch(Edits(source, can, Extent.whole(width), Extent.whole(height)), lambda: image.info)


def finished(image: Any) -> Any:
    """Return a sketch as a plain image."""
    if type(image) is Sketch:
        image.load()
    return image


def _are_ints(values: Any, count: int) -> bool:
    return type(values) is tuple and len(values) == count and {*map(type, values)} == {int}
