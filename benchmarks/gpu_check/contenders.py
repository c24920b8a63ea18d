"""The ways to feed a GPU. To add one, write its function and give it an entry in `CONTENDERS`.

Each function takes a loader, the workload's `Normalize` or None, the device and its own settings.
It returns a function that starts a pass. A pass with `__aiter__` is read by `async for`.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

import aprefetch

from .workloads import MEAN, STD, Decode, LeftOut, require


class Contender(NamedTuple):
    name: str
    wrap: Callable
    settings: dict  # `pin_memory` goes to the loader, and the rest to `wrap`
    alternatives: tuple[dict, ...] = ()  # changes to try; worker counts are tried for everyone


def _move(batch, normalize, device):
    if isinstance(batch, dict):
        return {key: tensor.to(device, non_blocking=True) for key, tensor in batch.items()}
    moved = [tensor.to(device, non_blocking=True) for tensor in batch]
    return normalize(moved) if normalize else moved


def resident(loader, normalize, device):
    batches = [_move(batch, normalize, device) for batch in itertools.islice(loader, 2)]
    return lambda: itertools.islice(itertools.cycle(batches), len(loader))


def non_blocking(loader, normalize, device):
    return lambda: (_move(batch, normalize, device) for batch in loader)


def classic(loader, normalize, device):
    """The usual side-stream prefetcher, with the `record_stream` that makes it safe."""
    if device.type != "cuda":
        raise LeftOut("it needs CUDA streams")
    side = torch.cuda.Stream(device)  # one for all passes, or each would need a new memory pool

    def preload(batches):
        if (batch := next(batches, None)) is None:
            return None
        with torch.cuda.stream(side):
            return _move(batch, normalize, device)

    def one_pass():
        batches = iter(loader)
        waiting = preload(batches)
        while (ready := waiting) is not None:
            current = torch.cuda.current_stream(device)
            current.wait_stream(side)
            for tensor in ready.values() if isinstance(ready, dict) else ready:
                tensor.record_stream(current)
            waiting = preload(batches)
            yield ready

    return one_pass


def timm(loader, normalize, device):
    if normalize is None:
        raise LeftOut("it takes only images with labels")
    prefetcher = require("timm.data.loader").PrefetchLoader(loader, MEAN, STD, device=device)
    return lambda: prefetcher


def streamed(loader, normalize, device, **options):
    batches = aprefetch.stream(loader, device, transform=normalize, **options)
    return lambda: batches


def adopted(loader, normalize, device, **options):
    batches = aprefetch.adopt(loader, device=device, transform=normalize, **options)
    return lambda: batches


def fused(loader, normalize, device, **options):
    if not isinstance(decode := loader.dataset.load, Decode):
        raise LeftOut("it takes only image files")
    decode.fuse()  # each row has a workload of its own
    return adopted(loader, normalize, device, **options)


PINNED = {"pin_memory": True}
LIMIT = Contender("data already on the device", resident, {})
CONTENDERS = [
    LIMIT,
    Contender("pin_memory, non_blocking", non_blocking, PINNED),
    Contender("classic prefetcher", classic, PINNED),
    Contender("timm PrefetchLoader", timm, PINNED),
    Contender("aprefetch.stream", streamed, {}, ({"copy_streams": 1}, {"copy_streams": 4})),
    Contender("aprefetch.DataLoader", adopted, {}, ({"seed": 0},)),
    Contender("the same, with fuse and open_image", fused, {}),
]
