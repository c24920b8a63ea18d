"""Who reads a dataset, and in which epoch."""

import os
import random
from collections.abc import Callable, Generator
from contextlib import closing
from multiprocessing import RawValue
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import get_worker_info

from .._frameworks import accelerate
from .._sync.ranks import is_distributed, place

T = TypeVar("T")
# Our worker is told of each sample that is skipped, since a long skip is no hang.
skip_listeners: list[Callable[[], None]] = []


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
        self._maker: int | None = self._pid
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
        return Seat(self.epoch(), *self._workers_rank(), info.id, info.num_workers)

    def _workers_rank(self) -> tuple[int, int]:
        if is_distributed():  # first, since a rank too may have been spawned with this dataset
            return ranks_to_split_by()
        if self._maker == os.getpid() and os.environ.get("WORLD_SIZE", "1") != "1":
            raise RuntimeError(
                "this dataset was made in a worker that does not know its rank, so all ranks "
                "would get the same samples; make it before the loader starts, as in __init__"
            )
        return self._spawned_by or (0, 1)

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:  # a copy has an epoch of its own
            return Seating, (self.epoch(),)
        return Seating, (), vars(self) | {"_maker": None, "_spawned_by": ranks_to_split_by()}


def as_the_only_worker(samples: Generator[T, None, None]) -> Generator[T, None, None]:
    """Hugging Face and webdataset would split by worker again, and drop the others' shares."""
    if (info := get_worker_info()) is None or info.num_workers == 1:
        return samples

    def pose(worker: int, workers: int) -> None:
        object.__setattr__(info, "id", worker)  # it is frozen
        object.__setattr__(info, "num_workers", workers)

    def posing(real: tuple[int, int]) -> Generator[T, None, None]:
        with closing(samples):
            while True:
                pose(0, 1)
                try:
                    sample = next(samples)
                except StopIteration:
                    return
                finally:
                    pose(*real)
                yield sample

    return posing((info.id, info.num_workers))


def ranks_to_split_by() -> tuple[int, int]:
    """Return the rank and how many there are, unless a framework will split by them again."""
    rank, ranks = place()
    if ranks > 1 and accelerate.is_splitting():
        raise RuntimeError(
            "this data splits itself by rank, and Accelerate would split it again, so samples "
            "would be lost; do not prepare its loader, and give that loader equal_steps=True"
        )
    return rank, ranks
