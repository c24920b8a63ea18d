"""Named ranges for Nsight Systems."""

import functools
import os
from collections.abc import Callable

import torch

UNDER_NSIGHT = "NVTX_INJECTION64_PATH" in os.environ


def open_range(name: str) -> Callable[[], object]:
    """Start a range, and return what ends it."""
    if torch.version.cuda is None:
        return lambda: None
    return functools.partial(torch.cuda.nvtx.range_end, torch.cuda.nvtx.range_start(name))
