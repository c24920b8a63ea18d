"""An epoch's order: draw it from the sampler, draw it again after a load, or foresee the next.

Without `seed`, the sampler is used exactly when PyTorch uses it, since it may share the global RNGs
with the step. With `seed`, and when a saved epoch is drawn again, those RNGs are left untouched.
"""

import copy
import marshal
import zlib
from array import array
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch.utils import data

from ..._sources.reader import END
from ..._sources.traits import has_stock_order
from ..making.work import Work
from ..settings import Settings
from . import rngs
from .position import Position
from .state import own_generators

_SHUFFLERS = (data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler)
_REPEATABLE = (data.SequentialSampler, data.DistributedSampler, list, tuple, range)


class Order:
    """The batches of one epoch, as `Work`."""

    def __init__(self, settings: Settings, key: tuple[int, ...], batches: Iterator[Any]) -> None:
        seed = settings.seed
        self._key = None if seed is None else rngs.mix(seed, *key, settings.rank())
        self._batches, self._batched = batches, settings.recipe.batched
        self._to_skip = settings.skipped
        self._number = self._position = self.digest = 0  # of what has been drawn
        self._left_out: dict[int, Callable[[Work], None]] = {}
        self.watch: Callable[[], AbstractContextManager[None]] = nullcontext  # goes around draws

    def take(self) -> Work | None:
        with self.watch():
            while (work := self._draw()) is not None and work.number in self._left_out:
                self._left_out[work.number](work)
        return work

    def skip(self, count: int | None) -> int:
        """Pass over so many batches, or all, loading nothing. Return how many have been drawn."""
        while (count is None or self._number < count) and self.take() is not None:
            pass
        return self._number

    def leave_out(self, numbers: tuple[int, ...], passed: Callable[[Work], None]) -> None:
        self._left_out = dict.fromkeys(numbers, passed)

    def _draw(self) -> Work | None:
        while (indices := next(self._batches, END)) is not END:
            indices = _own(indices)
            if self._batched and not isinstance(indices, Sized):
                indices = list(indices)
            size, position = len(indices) if self._batched else 1, self._position
            self._position += size
            if self._to_skip:
                self._to_skip -= 1
                continue
            self.digest = zlib.crc32(
                _as_bytes(indices if self._batched else [indices]), self.digest
            )
            self._number += 1
            return Work(self._number - 1, indices, size, position, self.digest, self._key)
        return None


def as_pytorch_draws(settings: Settings, draws: list[Any]) -> Iterator[Any]:
    """Iterate the sampler, and note in `draws` the RNG states that would repeat it."""
    generators = [*own_generators(settings), *rngs.global_generators()]
    draws.append(rngs.states_of(generators))
    batches = iter(settings.index_sampler)
    return _Lazily(lambda: draws.append(rngs.states_of(generators)), batches, nullcontext())


def drawn_again(settings: Settings, position: Position) -> Iterator[Any]:
    generators, apart = [*own_generators(settings), *rngs.global_generators()], rngs.Apart()
    with apart:
        rngs.restore(generators, position.draws[0])
        batches = iter(settings.index_sampler)
    before = partial(rngs.restore, generators, position.draws[-1])
    return _Lazily(before, batches, apart, once=has_stock_order(settings.index_sampler))


def seeded(settings: Settings, key: tuple[int, ...]) -> Iterator[Any]:
    """The rank is no part of the shuffle, so that ranks can take shares of one order."""
    seed = rngs.mix(settings.seed, *key, "order")
    if (sampler := _stock_copy(settings.index_sampler, seed, None)) is not None:
        return chain(sampler)
    with (apart := rngs.Apart()) as is_apart:
        if is_apart:
            rngs.seed_globals(seed, 0)
        batches = iter(settings.index_sampler)
    return _Lazily(lambda: None, batches, apart)


def following(settings: Settings, key: tuple[int, ...]) -> Order | None:
    """Return the likely order of the next epoch, if drawing it has no effect on the sampler."""
    epoch = key[0] + 1
    follows = settings.sampler_epoch() == key[0]
    seed = rngs.mix(settings.seed, epoch, "order")
    sampler = _stock_copy(settings.index_sampler, seed, epoch if follows else None)
    return None if sampler is None else Order(settings, (epoch,), chain(sampler))


class _Lazily:
    """A sampler's iterator, with something done before its first draw and around each."""

    def __init__(
        self, before: Callable[[], object], batches: Iterator[Any], around: Any, once: bool = False
    ) -> None:
        """With `once`, only the first draw needs `around`."""
        self._before: Callable[[], object] | None = before
        self._batches, self._around, self._once = batches, around, once

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._around:
            if (before := self._before) is not None:
                self._before, self._around = None, nullcontext() if self._once else self._around
                before()
            return next(self._batches)


def _stock_copy(sampler: Any, key: int, epoch: int | None) -> Any:
    """Copy one of PyTorch's samplers, to shuffle with a generator of its own."""
    kind = type(sampler)
    if kind is data.BatchSampler:
        inner = _stock_copy(sampler.sampler, key, epoch)
        return None if inner is None else kind(inner, sampler.batch_size, sampler.drop_last)
    if kind in _SHUFFLERS:
        sampler = copy.copy(sampler)
        sampler.generator = torch.Generator().manual_seed(key)
    elif kind is data.DistributedSampler and epoch is not None:
        sampler = copy.copy(sampler)
        sampler.set_epoch(epoch)
    return sampler if kind in _SHUFFLERS + _REPEATABLE else None


def _own(indices: Any) -> Any:
    """A sampler may refill one list, and pickling a tensor sends the whole of its storage."""
    if isinstance(indices, list | np.ndarray):
        return copy.copy(indices)
    return indices.clone() if isinstance(indices, torch.Tensor) else indices


def _as_bytes(indices: Any) -> bytes:
    try:
        return array("q", indices).tobytes()
    except (TypeError, OverflowError):
        try:
            return marshal.dumps(indices, 2)  # later versions depend on reference counts
        except ValueError:  # objects, whose bytes need not be the same in another process
            return b"?"
