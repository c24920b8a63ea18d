"""Refuse a stream where a framework would give every rank the whole dataset."""

from typing import Any

import torch

from .._frameworks import accelerate, lightning
from .traits import is_iterable, samplers_under


def refuse_if_unsharded(source: Any) -> None:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    is_loader = isinstance(source, torch.utils.data.DataLoader)
    if distributed.get_world_size() < 2 or accelerate.is_prepared(source):
        return
    order = source.batch_sampler if is_loader and source.batch_sampler is not None else source
    if is_loader and any(hasattr(each, "num_replicas") for each in samplers_under(order)):
        return
    if is_loader and accelerate.is_in_use():
        framework, remedy = "Accelerate", "use aprefetch.adopt(accelerator.prepare(loader))"
    elif lightning.is_calling() and not (is_loader and is_iterable(source.dataset)):
        framework, remedy = "Lightning", "use aprefetch.DataLoader, or a DistributedSampler"
    else:
        return
    raise RuntimeError(
        f"{framework} does not shard a stream, so every rank would read the whole dataset; "
        f"{remedy}, or pass sharded=True if the source gives each rank what it should get"
    )
