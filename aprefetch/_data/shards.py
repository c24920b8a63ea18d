"""`Shards`: split shards over ranks and workers, shuffle them, and resume in the middle."""

import hashlib
import os
import random
from collections.abc import AsyncIterable, Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from .. import _checks
from .._batch.digest import digest_of
from .._errors import naming
from .opening import opened
from .part import PartWithState, Samples
from .seat import Seat, as_the_only_worker, skip_listeners

T = TypeVar("T")
_FEWER = "there are fewer samples than when this was saved"


class Shards(PartWithState[T]):
    """An `IterableDataset` that gives each sample of some shards to one worker of one rank.

    Args:
        shards: A sequence of whatever `read` takes, such as paths. It is the same on all ranks.
        read: A generator function, plain or async, that gives one shard's samples, the same ones
            each time.
        shuffle: Shuffle the shards' order, and each run of this many samples, anew in each epoch.
        seed: Fixes those shuffles. It is the same on all ranks.
    """

    def __init__(
        self,
        shards: Sequence[Any],
        read: Callable[[Any], Iterable[T] | AsyncIterable[T]],
        *,
        shuffle: int = 0,
        seed: int = 0,
    ) -> None:
        if isinstance(shards, str | bytes) or not isinstance(shards, Sequence | np.ndarray):
            raise TypeError(
                "shards must be a list, in the same order on all ranks, such as "
                f"sorted(folder.glob('*.jsonl')), not {shards!r:.60}"
            )
        if not len(shards):
            raise ValueError("there are no shards; check the folder or pattern that they came from")
        if not callable(read):
            raise TypeError(f"read must be a generator function, not {read!r:.60}")
        self._shards, self._read = tuple(shards), read
        self._shuffle = _checks.whole_number("shuffle", shuffle, 0)
        self._seed = _checks.whole_number("seed", seed, 0)
        names = hashlib.sha256(repr([*map(_name_of, self._shards)]).encode()).hexdigest()[:12]
        super().__init__([], len(shards), names, self._shuffle, self._seed)

    def __aprefetch_open__(self, seat: Seat, position: Any) -> Samples[T]:
        """A position is a shard and the samples read of it, a run's number, and its samples given.

        With `shuffle`, the first two say where that run begins.
        """
        shard, offset, run, given = position or (0, 0, 0, 0)
        start = shard, offset
        order = list(self._shards)
        if self._shuffle:
            order = _shuffled(order, random.Random(repr((self._seed, seat.epoch))))
        order, first, step = _share(order, 0, 1, seat.rank, seat.ranks)
        order, first, step = _share(order, first, step, seat.worker, seat.workers)

        def in_order() -> Generator[T, None, None]:
            nonlocal shard, offset
            with closing(opened(self._read, order[shard:])) as readers:
                while shard < len(order):
                    with naming(f"the shard {order[shard]!s:.200}"):
                        samples = next(readers)
                        _skip(samples, offset)
                        for sample in samples:
                            offset += 1
                            if (offset - 1) % step == first:
                                yield sample
                    shard, offset = shard + 1, 0

        def in_runs() -> Iterator[T]:
            nonlocal start, run, given
            with closing(as_the_only_worker(in_order())) as samples:
                following = list[T]()
                while current := [*following, *islice(samples, self._shuffle - len(following))]:
                    if given >= len(current):
                        raise ValueError(_FEWER)
                    following, is_resumed = [], given > 0
                    current = _shuffled(current, seat.random(self._seed, run))[given:][::-1]
                    while current:
                        # Read the next run meanwhile, so that there is no stall between the two.
                        if len(current) == 1 or (given and not is_resumed):
                            is_first = not following
                            following += islice(samples, 1)
                            if is_first:
                                end = shard, max(offset - 1, 0)
                        given += 1
                        if len(current) == 1:
                            start, run, given = end, run + 1, 0
                        yield current.pop()

        if self._shuffle:
            return Samples(in_runs(), lambda: (*start, run, given))
        return Samples(as_the_only_worker(in_order()), lambda: (shard, offset, 0, 0))


def _skip(samples: Iterator[Any], count: int) -> None:
    for _ in islice(samples, count):
        count -= 1
        for listener in skip_listeners:
            listener()
    if count:
        raise ValueError(_FEWER)


def _share(
    shards: list[Any], first: int, step: int, reader: int, readers: int
) -> tuple[list[Any], int, int]:
    """Return a reader's shards, and which samples of each it takes: `[first::step]`."""
    if len(shards) >= readers:
        return shards[reader::readers], first, step
    turn, shard = divmod(reader, len(shards))
    sharing = len(range(shard, readers, len(shards)))
    return [shards[shard]], first + turn * step, step * sharing


def _shuffled(items: list[T], generator: random.Random) -> list[T]:
    return sorted(items, key=lambda _: generator.random())


def _name_of(shard: Any) -> Any:
    if isinstance(shard, str | os.PathLike):
        return os.fsdecode(shard)
    if isinstance(shard, slice | range):
        return repr(shard)
    return [*map(_name_of, shard)] if isinstance(shard, tuple) else digest_of(shard)
