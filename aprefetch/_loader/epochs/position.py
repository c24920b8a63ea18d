"""Where a loader stands."""

from typing import Any, NamedTuple

from ..making.work import Progress


class Position(NamedTuple):
    """Enough to make an epoch's order again, and how much of it has been delivered."""

    epoch: int = 0
    batch: int = 0  # this many from the start have been delivered
    ahead: tuple[int, ...] = ()  # and these later ones, with `in_order=False`
    finished: bool = False  # that is all of them
    digest: int = 0  # of the first `batch`, on `rank`
    rank: int = 0
    sampler_epoch: int | None = None
    epoch_was_set: bool = False
    base_seed: int | None = None
    generators: Any = ()  # the samplers' `Attributes`, before the epoch
    draws: Any = ()  # those and the global generators, before `iter()` and before the first index
    global_rng: Any = None  # torch's, when the state was saved, if later epochs draw from it
    workers: tuple[Progress, ...] = ()  # of each copy of an iterable or stateful dataset
    turn: int = 0  # the worker whose batch is next
    # Seeds the epoch. Its first number counts passes, and a second is the last epoch that was set.
    key: tuple[int, ...] = ()
    latest_key: tuple[int, ...] = ()  # of the last pass to begin, if that is a later one
    is_told: bool = False  # something sets the epochs, so passes are not counted as such
    sampler: Progress | None = None  # of one with a state of its own
    drawn: int = 0  # batches that the sampler has given, with those read ahead
    dealt: int = 0  # samples that all ranks had had when the rest was dealt out anew
    layout: Any = None  # the settings that give all this its meaning
    version: int = 1  # of the state that began this epoch, which decides how indices are digested

    def seed_key(self) -> tuple[int, ...]:
        return self.key or (self.epoch,)

    def has_begun(self) -> bool:
        return bool(self.batch or self.ahead or self.finished or self.dealt or len(self.draws) == 2)
