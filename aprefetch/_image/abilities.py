"""Find out, once in a process, what the native code does exactly as this Pillow does."""

import functools
import io
import random
from collections.abc import Iterator

from PIL import Image

from . import native
from .deferred import CAN_DEFER
from .sketch import ENHANCERS, Abilities, PassOrder, enhance, finished, sketch_of

# Pillow rounds between its two passes, and their order differs by release.
_ORDERS: tuple[PassOrder, ...] = (
    lambda w, h, to_w, to_h: h > to_h and h - to_h > 2 * (w - to_w),  # 13
    lambda w, h, to_w, to_h: h > 100 * w and to_h < h,  # 12.2 and 12.3
    lambda w, h, to_w, to_h: False,
)
# With these, a fused multiply-add in Pillow's build shows.
_FACTORS = (0.0, 0.1, 0.3, 0.6, 0.7, 0.9, 1.0, 1.1, 1.3, 1.4, 1 / 3, 5 / 3, 2.7)


def noise(width: int, height: int) -> Image.Image:
    data = random.Random(width << 16 | height).randbytes(width * height * 3)
    return Image.frombytes("RGB", (width, height), data)


@functools.cache
def abilities() -> Abilities:
    filters = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)
    for order in _ORDERS:
        if _resizes_alike(can := Abilities(filters, order, True)):
            break
    else:
        can = can._replace(filters=())
    return can._replace(colours=_colours_alike(can))


@functools.cache
def decodes_alike() -> bool:
    """Tell whether regions from our libjpeg equal those from Pillow's, which is another build."""
    if native.jpeg is None or not CAN_DEFER:
        return False
    for mode, subsampling in (("L", 0), ("RGB", 0), ("RGB", 1), ("RGB", 2)):
        noise(75, 53).convert(mode).save(file := io.BytesIO(), "JPEG", subsampling=subsampling)
        whole = Image.open(file).convert("RGB")
        for left, top, width, height in ((0, 0, 75, 53), (32, 16, 16, 16), (19, 35, 56, 18)):
            if not (
                found := native.jpeg.decode(file.getvalue(), (75, 53), left, top, width, height)
            ):
                return False
            data, offset, stride = found
            ours = Image.frombytes("RGB", (width, height), data[offset:], "raw", "RGBX", stride)
            if ours.tobytes() != whole.crop((left, top, left + width, top + height)).tobytes():
                return False
    return True


def _shapes() -> Iterator[tuple[int, int, int, int]]:
    """Yield both sides of each known rule's edges, and then shapes of all sorts."""
    yield from ((30, 41, 20, 20), (30, 40, 20, 20), (20, 21, 30, 20), (20, 19, 30, 20))
    yield from ((3, 301, 5, 40), (3, 300, 5, 40), (9, 901, 4, 899), (3, 301, 5, 302))
    yield from ((300, 3, 40, 5), (320, 240, 224, 224), (240, 320, 224, 224))
    rng = random.Random(0)
    for _ in range(30):
        w, h, to_w, to_h = (rng.randint(2, rng.choice((12, 80))) for _ in range(4))
        yield w, h, to_w, to_h


def _resizes_alike(can: Abilities) -> bool:
    for w, h, *size in _shapes():
        image = noise(w, h)
        for kind in can.filters:
            ours = finished(sketch_of(image, can).resize(tuple(size), kind))
            if ours.tobytes() != image.resize(size, kind).tobytes():
                return False
    return True


def _colours_alike(can: Abilities) -> bool:
    image = noise(41, 29)
    return all(
        finished(sketch_of(image, can).enhanced(kind, factor)).tobytes()
        == enhance(image, kind, factor).tobytes()
        for kind in range(len(ENHANCERS))
        for factor in _FACTORS
    )
