"""Who reads a dataset, and in which epoch."""

import os
import random
from multiprocessing import RawValue
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from .._frameworks import accelerate
from .._sync.ranks import place


class Seat(NamedTuple):
    """One reader of one epoch."""

    epoch: int
    rank: int
    ranks: int
    worker: int
    workers: int

    def random(self, *key: object) -> random.Random:
        """Python keeps only `random()` the same from release to release, so use no other method."""
        return random.Random(repr((self.epoch, self.rank, self.worker, *key)))


class Seating:
    """A dataset's epoch, which reaches persistent workers, and its rank, for spawned ones."""

    def __init__(self, epoch: int = 0) -> None:
        self._epoch, self._pid = RawValue("q", epoch), os.getpid()
        self._spawned_by: tuple[int, int] | None = None

    def epoch(self) -> int:
        return int(self._epoch.value)

    def set_epoch(self, epoch: int) -> None:
        if self._pid != os.getpid():  # a worker's epoch must not move the others'
            self._epoch, self._pid = RawValue("q", 0), os.getpid()
        self._epoch.value = epoch

    def seat(self) -> Seat:
        if (info := get_worker_info()) is None:
            return Seat(self.epoch(), *ranks_to_split_by(), 0, 1)
        ranks = self._spawned_by or ranks_to_split_by()
        return Seat(self.epoch(), *ranks, info.id, info.num_workers)

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:  # a copy has an epoch of its own
            return Seating, (self.epoch(),)
        return Seating, (), vars(self) | {"_spawned_by": ranks_to_split_by()}


def ranks_to_split_by() -> tuple[int, int]:
    """Return the rank and how many there are, unless a framework will split by them again."""
    rank, ranks = place()
    if ranks > 1 and accelerate.is_splitting():
        raise RuntimeError(
            "this data splits itself by rank, and Accelerate would split it again, so samples "
            "would be lost; do not prepare its loader, and give that loader equal_steps=True"
        )
    return rank, ranks
