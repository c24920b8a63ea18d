"""The two C extensions, either of which an install may lack."""

import importlib
from typing import Any


def _load(name: str) -> Any:
    try:
        return importlib.import_module(f"{__package__}.{name}")
    except ImportError:
        return None


pixels, jpeg = _load("_pixels"), _load("_jpeg")
vectorised = True  # tests turn it off, to reach the portable path

NO_PIXELS = "the native code is not built; install a C compiler, and then aprefetch again"
NO_JPEG = (
    "open_image decodes whole files, since its decoder is not built; install libjpeg-turbo's "
    "headers (libjpeg-dev on Debian and Ubuntu), and then aprefetch again"
)
