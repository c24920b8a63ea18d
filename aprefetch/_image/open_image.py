"""`open_image`. Pillow is optional, so it is imported on first use."""

import os
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image


def open_image(file: str | os.PathLike[str] | IO[bytes] | bytes) -> "Image":
    """Return `Image.open(file).convert("RGB")`, but decode a JPEG only when its pixels are needed.

    A fused crop then decodes only its region. The file is read at once, and is not kept open.
    """
    from .files import read

    return read(file)
