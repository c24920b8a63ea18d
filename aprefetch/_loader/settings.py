"""A loader's settings as one pass sees them. Users and frameworks change them between passes."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from .._sources.frameworks import without_skipping
from .._sources.traits import is_async_dataset, is_iterable, reads_batches, samplers_under
from .._transport.packed import Packed

_ASYNC_CONCURRENCY = 64


class EpochNote:
    """The `set_epoch` of a sampler that we made. Lightning tells only samplers the epoch."""

    epoch = 0

    def __call__(self, epoch: int) -> None:
        self.epoch = epoch


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to make a batch. Each worker gets a copy."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    batched: bool  # a batch is made from a list of indices, not from one
    batch_size: int | None
    drop_last: bool
    iterable: bool
    is_async: bool
    reads_batches: bool  # through `__getitems__`
    concurrency: int  # 0 for none
    retries: int
    max_bad_samples: int

    @property
    def stacks(self) -> bool:
        return self.batched and self.collate_fn is default_collate


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The recipe, the order, and how far to read ahead."""

    recipe: Recipe
    index_sampler: Any  # yields what one batch is made from
    skipped: int  # of its first batches, in every epoch
    generator: torch.Generator | None
    seed: int | None
    num_workers: int
    prefetch_factor: int
    persistent: bool
    in_order: bool
    timeout: float
    pin_memory: bool
    context: Any
    force_overlap: bool

    @classmethod
    def of(cls, loader: Any) -> "Settings":
        dataset, collate = loader.dataset, loader.collate_fn
        iterable, is_async = is_iterable(dataset), is_async_dataset(dataset)
        batched = loader.batch_sampler is not None
        recipe = Recipe(
            dataset=dataset,
            collate_fn=collate.__wrapped__ if isinstance(collate, Packed) else collate,
            worker_init_fn=loader.worker_init_fn,
            batched=batched,
            batch_size=loader.batch_size,
            drop_last=loader.drop_last,
            iterable=iterable,
            is_async=is_async,
            reads_batches=batched and reads_batches(dataset),
            concurrency=loader.concurrency or _ASYNC_CONCURRENCY * (is_async and not iterable),
            retries=loader.retries,
            max_bad_samples=loader.max_bad_samples,
        )
        sampler, skipped = loader.batch_sampler if batched else loader.sampler, 0
        if loader.seed is not None:
            sampler, skipped = without_skipping(sampler)
        return cls(
            recipe=recipe,
            index_sampler=sampler,
            skipped=skipped,
            generator=loader.generator,
            seed=loader.seed,
            num_workers=loader.num_workers,
            prefetch_factor=2 if loader.prefetch_factor is None else loader.prefetch_factor,
            persistent=loader.persistent_workers and loader.num_workers > 0,
            in_order=loader.in_order,
            timeout=loader.timeout,
            pin_memory=loader.pin_memory,
            force_overlap=loader.force_overlap,
            context=loader.multiprocessing_context,
        )

    def samplers(self) -> list[Any]:
        return samplers_under(self.index_sampler)

    def sampler_epoch(self) -> int | None:
        setters = [(each, each.set_epoch) for each in self.samplers() if hasattr(each, "set_epoch")]
        holders = (setter if type(setter) is EpochNote else each for each, setter in setters)
        return next((e for each in holders if type(e := getattr(each, "epoch", None)) is int), None)

    def rank(self) -> int:
        for sampler in self.samplers():
            if type(rank := getattr(sampler, "rank", None)) is int:
                return rank
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return torch.distributed.get_rank() if distributed else 0

    def length(self) -> int | None:
        """Return the batches in an epoch, where the sampler knows."""
        return None if self.recipe.iterable else length_of(self.index_sampler)

    def depth(self, samples: int) -> int:
        """Return the batches of this size to ask of one reader at once, to keep it busy."""
        spanned = math.ceil(self.recipe.concurrency / max(samples, 1))
        return max(self.prefetch_factor, spanned + 2 if spanned else 0)


def length_of(value: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError, OverflowError):
        return len(value)
    return None
