"""A loader's settings as one pass sees them. Users and frameworks change them between passes."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterDataPipe, default_collate

from .. import _checks
from .._device.resolve import DeviceLike, check_device
from .._frameworks.accelerate import without_skipping
from .._sources.traits import (
    has_state,
    is_async_dataset,
    is_iterable,
    reads_batches,
    samplers_under,
)
from .._sync.ranks import place
from .._torch_private.loaders import index_sampler_of, reported_length
from .._transport.packed import Packed

_ASYNC_CONCURRENCY = 64
_MOST_AT_ONCE = 4096


class Auto(int):
    """What `num_workers="auto"` reads as. A trainer that copies it to a new loader keeps "auto"."""


@functools.cache
def most_workers() -> int:
    """Return the most that "auto" ever has."""
    return max(64, os.cpu_count() or 1)


class Extras(NamedTuple):
    """The options that we add to PyTorch's. `DataLoader` describes them."""

    device: DeviceLike = "cpu"
    transform: Callable[[Any], Any] | None = None
    keep_on_host: Collection[str | int] = ()
    concurrency: int | None = None
    seed: int | None = None
    retries: int = 0
    max_bad_samples: int = 0
    force_overlap: bool = False
    overlap_epochs: bool = False
    equal_steps: bool = False

    def checked(self, dataset: Any, *, is_auto: bool) -> "Extras":
        if is_auto and (is_iterable(dataset) or has_state(dataset)):
            raise ValueError(
                'num_workers="auto" needs a map-style dataset with no state_dict, whose batches do '
                f"not depend on the number of workers; give {type(dataset).__name__} a fixed number"
            )
        check_device(self.device)
        _checks.sync_function("transform", self.transform)
        for name in ("force_overlap", "overlap_epochs", "equal_steps"):
            _checks.flag(name, getattr(self, name))
        if self.overlap_epochs and self.seed is None and not is_auto:
            raise ValueError("overlap_epochs needs seed, which fixes the next epoch's order")
        for name in self.given() if is_iterable(dataset) else ():
            if name in ("concurrency", "max_bad_samples", "overlap_epochs"):
                raise ValueError(
                    f"{name} needs a map-style dataset, whose samples can be asked for by index, "
                    f"and {type(dataset).__name__} is iterable"
                )
            if name in ("seed", "retries") and isinstance(dataset, IterDataPipe):
                raise ValueError(f"{name} cannot apply to a DataPipe, whose workers PyTorch runs")
        whole, optional = _checks.whole_number, _checks.whole_number_or_none
        return self._replace(
            keep_on_host=_checks.keys("keep_on_host", self.keep_on_host),
            concurrency=optional("concurrency", self.concurrency, 1, _MOST_AT_ONCE),
            seed=optional("seed", self.seed, 0),
            retries=whole("retries", self.retries, 0),
            max_bad_samples=whole("max_bad_samples", self.max_bad_samples, 0),
        )

    def given(self) -> dict[str, Any]:
        """Return those that differ from their defaults."""
        triples = zip(self._fields, self, Extras(), strict=True)
        return {name: value for name, value, usual in triples if value != usual}


class EpochNote:
    """The `set_epoch` of a sampler that we made. Lightning tells only samplers the epoch."""

    epoch = 0
    was_called = False

    def __call__(self, epoch: int) -> None:
        self.epoch, self.was_called = epoch, True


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
    outlasts: bool  # the copies of the dataset that are read last from pass to pass

    @property
    def stacks(self) -> bool:
        return self.batched and self.collate_fn is default_collate


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The recipe, the order, and how far to read ahead."""

    recipe: Recipe
    extras: Extras
    index_sampler: Any  # yields what one batch is made from
    skipped: int  # of its first batches, in every epoch
    generator: torch.Generator | None
    num_workers: int  # to begin with
    is_auto: bool
    seed: int | None  # the user's, or the one that "auto" has drawn
    prefetch_factor: int
    persistent: bool
    in_order: bool
    timeout: float
    pin_memory: bool
    pin_memory_device: str
    reported_length: int | None  # of an iterable dataset
    context: Any

    @classmethod
    def of(cls, loader: Any, extras: Extras, drawn_seed: int | None) -> "Settings":
        is_auto = isinstance(loader.num_workers, Auto)
        dataset, collate = loader.dataset, loader.collate_fn
        iterable, is_async = is_iterable(dataset), is_async_dataset(dataset)
        (sampler, batched), skipped = index_sampler_of(loader), 0
        recipe = Recipe(
            dataset=dataset,
            collate_fn=collate.__wrapped__ if isinstance(collate, Packed) else collate,
            worker_init_fn=loader.worker_init_fn,
            batched=batched,
            batch_size=loader.batch_size and getattr(sampler, "batch_size", loader.batch_size),
            drop_last=loader.drop_last,
            iterable=iterable,
            is_async=is_async,
            reads_batches=batched and reads_batches(dataset),
            concurrency=extras.concurrency or _ASYNC_CONCURRENCY * (is_async and not iterable),
            retries=extras.retries,
            max_bad_samples=extras.max_bad_samples,
            outlasts=loader.persistent_workers or not loader.num_workers,
        )
        if extras.seed is not None or is_auto:
            sampler, skipped = without_skipping(sampler)
        return cls(
            recipe=recipe,
            extras=extras,
            index_sampler=sampler,
            skipped=skipped,
            generator=loader.generator,
            num_workers=int(loader.num_workers),
            is_auto=is_auto,
            seed=drawn_seed if is_auto and extras.seed is None else extras.seed,
            prefetch_factor=2 if loader.prefetch_factor is None else loader.prefetch_factor,
            persistent=loader.persistent_workers and loader.num_workers > 0,
            in_order=loader.in_order,
            timeout=loader.timeout,
            pin_memory=loader.pin_memory,
            pin_memory_device=loader.pin_memory_device,
            reported_length=reported_length(loader),
            context=loader.multiprocessing_context,
        )

    def most_workers(self) -> int:
        return most_workers() if self.is_auto else self.num_workers

    def draws_its_seed(self) -> bool:
        return self.is_auto and self.extras.seed is None

    def samplers(self) -> list[Any]:
        return samplers_under(self.index_sampler)

    def epoch_holders(self) -> list[Any]:
        """Return the samplers, or their notes, that `set_epoch` tells the epoch."""
        setters = [(each, each.set_epoch) for each in self.samplers() if hasattr(each, "set_epoch")]
        return [setter if type(setter) is EpochNote else each for each, setter in setters]

    def sampler_epoch(self) -> int | None:
        epochs = (getattr(each, "epoch", None) for each in self.epoch_holders())
        return next((epoch for epoch in epochs if type(epoch) is int), None)

    def restore_sampler_epoch(self, epoch: int) -> None:
        for holder in self.epoch_holders():
            if type(holder) is EpochNote:
                holder.epoch = epoch
            else:
                holder.set_epoch(epoch)

    def rank(self) -> int:
        for sampler in self.samplers():
            if type(rank := getattr(sampler, "rank", None)) is int:
                return rank
        return place()[0]

    def with_workers(self, count: int) -> "Settings":
        """Return those of a single pass that has another number of workers."""
        if count == self.num_workers:
            return self
        recipe = replace(self.recipe, outlasts=False)
        return replace(self, recipe=recipe, num_workers=count, persistent=False, is_auto=False)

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
