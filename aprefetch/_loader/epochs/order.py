"""An epoch's order: draw it from the sampler, draw it again after a load, or foresee the next.

Without `seed`, the sampler is used exactly when PyTorch uses it, since it may share the global RNGs
with the step. With `seed`, and when a saved epoch is drawn again, those RNGs are left untouched.
"""

import copy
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

from ..._batch.digest import digest_of
from ..._sources.reader import END
from ..._sources.traits import has_stock_order
from ..making.resumable import Resumable, Spacing, Stateful
from ..making.work import Progress, Snapshot, Work
from ..settings import Settings, length_of
from . import rngs
from .attributes import Attributes
from .position import Position
from .released import as_version_1_digested
from .sampling import Sampling

_SHUFFLERS = (data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler)
_REPEATABLE = (data.SequentialSampler, data.DistributedSampler, list, tuple, range)


Iterate = Callable[[bytes | None], Iterator[Any]]  # an epoch's batches, from a sampler's own state


class Tally:
    """What has been drawn in one pass. The ledger reads it, and it keeps no iterator alive."""

    def __init__(
        self,
    ) -> None:
        self.drawn = 0
        self.is_drawing = self.ran_out = False
        self.snapshots: dict[int, Snapshot] = {}  # by their batches
        self.latest = Snapshot()  # without the sampler's state
        self.on_demand: Stateful | None = None


class Order(Resumable[Work]):
    """The batches of one epoch, as `Work`."""

    _fresh_tries = 2  # a sampler that the user's code has resumed starts from 0 the second time

    def __init__(
        self, settings: Settings, origin: Position, sampling: Sampling, iterate: Iterate
    ) -> None:
        super().__init__(sampling.stateful)
        seed = settings.seed
        self._key = None if seed is None else rngs.mix(seed, *origin.seed_key(), settings.rank())
        self._settings, self._origin, self._sampling = settings, origin, sampling
        self._iterate, self._batched = iterate, settings.recipe.batched
        self._left_out: dict[int, Callable[[Work], None]] = {}
        self._spacing: Spacing | None = None
        self.tally = Tally()
        self.watch: Callable[[], AbstractContextManager[None]] = nullcontext  # goes around draws

    def open(self, saved: Snapshot | None = None) -> None:
        super().open(saved)
        self._batches: Iterator[Any] = iter(())  # the last one's clean-up comes first
        self._batches = self._iterate(saved and saved.own)
        self._to_skip = 0 if self.batches else self._settings.skipped
        self._position = saved.samples if saved and self.batches else self._origin.dealt
        self.tally.ran_out, self.tally.drawn = False, self.batches
        self.tally.latest = (saved or Snapshot())._replace(own=None)

    def length(self) -> int | None:
        return length_of(self._sampling.sampler)

    def keep_state(self, *, on_demand: bool) -> None:
        if not has_stock_order(self._sampling.sampler):
            self.tally.on_demand = self.stateful if on_demand else None
            self._spacing = None if on_demand else Spacing()

    def take(self) -> Work | None:
        with self.watch():
            while (work := self._next()) is not None and work.number in self._left_out:
                self._left_out[work.number](work)
        return work

    def skip(self, count: int) -> None:
        """Draw, loading nothing, until so many batches have been drawn."""
        while self.batches < count and self._read() is not None:
            pass

    def leave_out(self, numbers: tuple[int, ...], passed: Callable[[Work], None]) -> None:
        self._left_out = dict.fromkeys(numbers, passed)

    def go_to(self, progress: Progress) -> bool:
        """A state says nothing of the global generators, so a replay is safer if it uses them."""
        pristine = self.stateful.save() if progress.state else None
        found = super().go_to(progress._replace(state=None) if progress.ended else progress)
        batches, is_saved = self._batches, progress.state is not None
        if progress.ended and is_saved and not found:  # at its end, the state is the next epoch's
            self.follow(progress)
            self._batches, self.batches, self.digest = (
                iter(()),
                progress.batches,
                progress.digest or 0,
            )
            self.tally.ran_out = True
            return True
        if found and is_saved and isinstance(batches, _Lazily) and batches.has_drawn():
            return self._replay_all(progress, pristine) or self._go_on_with_the_users(progress)
        return found

    def _go_on_with_the_users(self, progress: Progress) -> bool:
        """One that shuffles only as it is opened keeps the generators' states from then."""
        self._replay(progress.state, progress)
        self._read()
        if self._settings.seed is None and isinstance(batches := self._batches, _Lazily):
            batches.forget_draws()
            self._read()
            self._iterate = self._sampling.iterate if batches.has_drawn() else self._iterate
        return self._replay(progress.state, progress)

    def _next(self) -> Work | None:
        work = self._read()
        if work is not None and self._spacing is not None and self.stateful.has_state():
            is_last = self.tally.ran_out
            if own := self.stateful.save() if is_last else self._spacing.save(self.stateful):
                due = self.batches + (not is_last)  # a replay of one batch shows it to be whole
                self.tally.snapshots[due] = self.tally.latest._replace(own=own)
        return work

    def _read(self) -> Work | None:
        tally = self.tally
        tally.is_drawing = True
        while (indices := next(self._batches, END)) is not END:
            indices = _own(indices)
            if self._batched and not isinstance(indices, Sized):
                indices = list(indices)
            size, position = len(indices) if self._batched else 1, self._position
            self._position += size
            if self._to_skip:
                self._to_skip -= 1
                continue
            self.digest = self._digested(indices if self._batched else [indices])
            tally.drawn = self.batches = self.batches + 1
            tally.latest = Snapshot(self.batches, self.digest, self._position)
            tally.ran_out, tally.is_drawing = self._sampling.is_last(indices), False
            return Work(self.batches - 1, indices, size, position, self.digest, self._key)
        tally.ran_out, tally.is_drawing = True, False
        return None

    def _digested(self, indices: Any) -> int:
        try:
            return zlib.crc32(array("q", indices).tobytes(), self.digest)
        except (TypeError, OverflowError):
            if self._origin.version > 1:
                return digest_of(list(indices), self.digest)
            return zlib.crc32(as_version_1_digested(indices), self.digest)


def as_pytorch_draws(sampling: Sampling, attributes: Attributes, draws: list[Any]) -> Iterator[Any]:
    """Iterate the sampler, and note in `draws` what would repeat it."""
    draws.append(attributes.save() | rngs.save())
    batches = sampling.iterate(None)
    return _Lazily(lambda: draws.append(attributes.save() | rngs.save()), batches, nullcontext())


def again(settings: Settings, origin: Position, attributes: Attributes) -> Order:
    """Return an epoch's order, unopened, as it follows from its seed or from what was noted."""
    sampling = Sampling(settings, origin.dealt)
    if settings.seed is not None:
        iterate = partial(_seeded, settings, origin, sampling, attributes)
    elif origin.draws:
        iterate = partial(_drawn_again, origin, sampling, attributes)
    else:
        return Order(settings, origin, sampling, sampling.iterate)
    return Order(settings, origin, sampling, iterate)


def following(settings: Settings, key: tuple[int, ...]) -> Order | None:
    """Return the likely order of the next epoch, if drawing it has no effect on the sampler."""
    epoch = key[0] + 1
    follows = settings.sampler_epoch() == key[0]
    seed = rngs.mix(settings.seed, epoch, "order")
    if (sampler := _stock_copy(settings.index_sampler, seed, epoch if follows else None)) is None:
        return None
    order = Order(settings, Position(epoch), Sampling(settings), lambda _: chain(sampler))
    order.open()
    return order


def _drawn_again(
    origin: Position, sampling: Sampling, attributes: Attributes, own: bytes | None
) -> Iterator[Any]:
    def restore(saved: dict[str, Any], *, whole: bool) -> None:
        rngs.load(rngs.GLOBALS, saved)
        attributes.restore(saved if whole else {})

    with (apart := rngs.Apart()):
        restore(origin.draws[0], whole=True)
        opened_with = rngs.save()
        batches = sampling.iterate(own)
    before = partial(restore, origin.draws[-1], whole=own is None and len(origin.draws) > 1)
    lazy = _Lazily(before, batches, apart, once=has_stock_order(sampling.sampler))
    lazy.drew_in_iter = bool(apart.states and rngs.changed(opened_with, apart.states))
    return lazy


def _seeded(
    settings: Settings,
    origin: Position,
    sampling: Sampling,
    attributes: Attributes,
    own: bytes | None,
) -> Iterator[Any]:
    """The rank is no part of the shuffle, so that ranks can take shares of one order."""
    seed = rngs.mix(settings.seed, *origin.seed_key(), "order")
    if (sampler := _stock_copy(sampling.sampler, seed, None)) is not None:
        return chain(sampler)
    attributes.restore(origin.generators)
    with (apart := rngs.Apart()) as is_apart:
        if is_apart:
            rngs.seed_globals(seed, 0)
        batches = sampling.iterate(own)
    return _Lazily(lambda: None, batches, apart)


class _Lazily:
    """A sampler's iterator, with something done before its first draw and around each."""

    drew_in_iter = False

    def __init__(
        self, before: Callable[[], object], batches: Iterator[Any], around: Any, once: bool = False
    ) -> None:
        """With `once`, only the first draw needs `around`."""
        self._before: Callable[[], object] | None = before
        self._batches, self._around, self._once = batches, around, once
        self._first: dict[str, Any] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._around:
            if (before := self._before) is not None:
                self._before, self._around = None, nullcontext() if self._once else self._around
                before()
                self._first = rngs.save() if isinstance(self._around, rngs.Apart) else None
            return next(self._batches)

    def forget_draws(self) -> None:
        self._first, self.drew_in_iter = getattr(self._around, "states", None), False

    def has_drawn(self) -> bool:
        """Tell whether the sampler has used the global generators, which were kept apart."""
        now = getattr(self._around, "states", None)
        return self.drew_in_iter or bool(now and self._first and rngs.changed(self._first, now))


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
