"""The frames that have called into this package."""

import sys
from collections.abc import Iterator
from types import FrameType


def callers(most: int) -> Iterator[FrameType]:
    """Yield the nearest frames that are not ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and most:
        if not module_of(frame).startswith("aprefetch."):
            most -= 1
            yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
