"""Count the CUDA calls that PyTorch makes for each contender, on the stand-in."""

from functools import partial

import torch

import aprefetch
import standin

from .contenders import CONTENDERS, LIMIT, adopted, fused, streamed
from .workloads import MEAN, STD, LeftOut

BATCHES = 20


def count_calls():
    """Return each contender's copies to the device, and CUDA calls of any kind, per batch."""
    images = [torch.zeros(4, 3, 224, 224, dtype=torch.uint8), torch.arange(4)]
    dtypes = (torch.float32, torch.int64)
    small = [torch.ones(32, n % 8 + 1, dtype=dtypes[n % 2]) for n in range(200)]
    return {
        "images": dict(_counts(images, aprefetch.Normalize(MEAN, STD))),
        "200 small tensors": dict(_counts(small, None)),
    }


def _counts(batch, normalize):
    source = [[tensor.pin_memory() for tensor in batch]] * BATCHES
    for contender in CONTENDERS:
        if contender == LIMIT or contender.wrap in (adopted, fused):  # they copy as a stream does
            continue
        # As from a loader, whose batches are known to be fresh.
        wrap = (
            partial(contender.wrap, snapshot=False)
            if contender.wrap is streamed
            else contender.wrap
        )
        try:
            new_pass = wrap(source, normalize, torch.device("cuda", 0))
        except LeftOut:
            continue
        for _ in range(2):  # the first pass warms the allocators
            with standin.trace() as calls:
                sum(1 for _ in new_pass())
            torch.cuda.synchronize()
        copies = sum(call.name == "cudaMemcpyAsync" for call in calls)
        yield contender.name, f"{copies / BATCHES:.0f}/{len(calls) / BATCHES:.0f}"
