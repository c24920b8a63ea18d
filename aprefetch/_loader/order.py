"""An epoch's order: draw it from the sampler, draw it again after a load, or guess the next.

Without `seed`, the sampler is used exactly when PyTorch uses it, since it may share the global RNGs
with the step. With `seed`, and when a saved epoch is drawn again, those RNGs are left untouched.
"""

import copy
import marshal
import warnings
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils import data

from . import rngs
from .settings import Settings
from .state import Position, own_generators
from .work import Work

_SHUFFLERS = (data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler)
_REPEATABLE = (data.SequentialSampler, data.DistributedSampler, list, tuple, range)
_MOST_AT_ONCE = 2**16  # batches drawn with the global RNGs set aside
_MOST_SPARES = 64


class Order:
    """The batches of one epoch, as `Work`."""

    def __init__(self, settings: Settings, epoch: int, batches: Iterator[Any]) -> None:
        key = None if settings.seed is None else rngs.mix(settings.seed, epoch, settings.rank())
        self._cut_short = False
        self.digest = 0  # of the batches that were skipped
        self._works = _numbered(batches, settings.recipe.batched, key, settings.skipped)
        if reach := min(settings.recipe.max_bad_samples, _MOST_SPARES):
            self._works = _with_spares(self._works, settings.recipe.batched, reach)

    def take(self) -> Work | None:
        if self._cut_short:
            raise RuntimeError("an exception interrupted the sampler; start a new pass")
        try:
            return next(self._works, None)
        except BaseException as error:  # such as Ctrl-C, after which it would seem to have run out
            self._cut_short = not isinstance(error, Exception)
            raise

    def skip_to(
        self, position: Position, settings: Settings, passed: Callable[[Work], None]
    ) -> bool:
        """Pass over what was delivered, loading nothing. Return whether any batch is left."""
        last = deque(islice(self._works, position.batch), maxlen=1)
        reached = (last[0].number + 1, last[0].digest) if last else (0, 0)
        compares = position.rank == settings.rank()  # another rank has another share
        if not position.finished and (
            reached[0] != position.batch or (compares and reached[1] != position.digest)
        ):
            raise RuntimeError(
                "the sampler's order is not the one that the state was saved in, so the epoch "
                "cannot be resumed; make the order depend only on set_epoch, or pass seed="
            )
        rest = _without(self._works, position.ahead, passed)
        self.digest = reached[1]
        first = next(rest, None)
        self._works = chain([first] if first else [], rest)
        return first is not None


def as_pytorch_draws(settings: Settings, draws: list[Any]) -> Iterator[Any]:
    """Iterate the sampler, and note in `draws` the RNG states that would repeat it."""
    generators = [*own_generators(settings), *rngs.global_generators()]
    draws.append(rngs.states_of(generators))
    batches = iter(settings.index_sampler)

    def drawn() -> Iterator[Any]:
        draws.append(rngs.states_of(generators))
        yield from batches

    return drawn()


def drawn_again(settings: Settings, position: Position, threaded: bool) -> Iterator[Any]:
    generators = [*own_generators(settings), *rngs.global_generators()]

    def drawn() -> Iterator[Any]:
        rngs.restore(generators, position.draws[0])
        batches = iter(settings.index_sampler)
        rngs.restore(generators, position.draws[-1])
        yield from batches

    return _apart_from_the_trainer(drawn(), settings, threaded)


def seeded(settings: Settings, epoch: int, threaded: bool) -> Iterator[Any]:
    """The rank is no part of the shuffle, so that ranks can take shares of one order."""
    key = rngs.mix(settings.seed, epoch, "order")
    if (sampler := _stock_copy(settings.index_sampler, key, None)) is not None:
        return chain(sampler)

    def drawn() -> Iterator[Any]:
        rngs.seed_globals(key, 0)
        yield from settings.index_sampler

    return _apart_from_the_trainer(drawn(), settings, threaded)


def guessed(settings: Settings, epoch: int) -> Iterator[Any]:
    """Return the likely order of a later epoch, if drawing it has no effect on the sampler."""
    follows = settings.sampler_epoch() == epoch - 1
    key = rngs.mix(settings.seed, epoch, "order")
    sampler = _stock_copy(settings.index_sampler, key, epoch if follows else None)
    return iter(() if sampler is None else sampler)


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


def _apart_from_the_trainer(
    batches: Iterator[Any], settings: Settings, threaded: bool
) -> Iterator[Any]:
    """Draw in large chunks, each with the global RNGs as the last chunk left them."""
    length, generators = settings.length(), rngs.global_generators()
    count = 64 if length is None else min(length + 1, _MOST_AT_ONCE)
    states = None
    while True:
        with rngs.globals_restored():
            if states is not None:
                rngs.restore(generators, states)
            chunk = [_own(indices) for indices in islice(batches, count)]
            states = rngs.states_of(generators)
        yield from chunk
        if len(chunk) < count:
            return
        if threaded:  # the trainer is running by now, so its RNGs cannot be borrowed
            break
    warnings.warn(
        "the rest of this sampler's order is drawn beside your step, so any use that it makes of "
        "the global RNGs is not repeatable; give it a __len__, or a generator of its own",
        RuntimeWarning,
        stacklevel=1,
    )
    yield from batches


def _without(
    works: Iterator[Work], numbers: tuple[int, ...], passed: Callable[[Work], None]
) -> Iterator[Work]:
    for work in works:
        if work.number in numbers:
            passed(work)
        else:
            yield work


def _numbered(
    batches: Iterator[Any], batched: bool, key: int | None, skipped: int
) -> Iterator[Work]:
    position, digest = sum(len(each) if batched else 1 for each in islice(batches, skipped)), 0
    for number, indices in enumerate(batches):
        indices = _own(indices)
        if batched and not isinstance(indices, Sized):
            indices = list(indices)
        size = len(indices) if batched else 1
        digest = zlib.crc32(_as_bytes(indices if batched else [indices]), digest)
        yield Work(number, indices, size, position, digest, key)
        position += size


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


def _with_spares(works: Iterator[Work], batched: bool, reach: int) -> Iterator[Work]:
    """Add neighbours from the order. The dataset's own may belong to another rank or split."""

    def indices_of(work: Work) -> list[Any]:
        return list(islice(work.indices, reach)) if batched else [work.indices]

    behind: deque[Any] = deque(maxlen=reach)
    ahead = deque(islice(works, 1))
    while ahead:
        while sum(w.size for w in ahead) - ahead[0].size < reach and (more := next(works, None)):
            ahead.append(more)
        work = ahead.popleft()
        following = [index for each in ahead for index in indices_of(each)][:reach]
        yield work._replace(spares=(*following, *reversed(behind)))
        behind.extend(indices_of(work))
