"""`BucketSampler`: batches of samples of about one length, within a budget."""

import math
import numbers
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from torch.utils.data import Sampler

from .. import _checks
from .._sync.ranks import place
from .seat import ranks_to_split_by

_JITTER = 0.04  # lengths this near may change places; half of it ends up as padding


class BucketSampler(Sampler[list[int]]):
    """A `batch_sampler` that gives each sample once an epoch, and all ranks as many batches.

    Args:
        lengths: One for each sample, such as its tokens or its seconds.
        budget: The most that a batch's rows times its longest length may be.
        shuffle: Make other batches, in another order, for each `set_epoch`.
        seed: Fixes that. It is the same on all ranks.
    """

    def __init__(self, lengths: Any, budget: float, *, shuffle: bool = True, seed: int = 0) -> None:
        _checks.flag("shuffle", shuffle)
        self._shuffle, self._seed = shuffle, _checks.whole_number("seed", seed, 0)
        self._lengths = _checked(lengths, budget)
        # However the jitter falls, the sample in each place is no longer than this. So the cuts
        # between batches, and their number, are the same in every epoch.
        longest = np.sort(self._lengths)[::-1] * (1 + _JITTER * shuffle)
        longest = np.floor(longest) if self._lengths.dtype.kind in "iu" else longest
        self._cuts = {1: _cut(np.minimum(longest, self._lengths.max()), budget)}  # by ranks
        self.epoch = 0
        len(self)  # refuses too few batches

    @property
    def rank(self) -> int:
        """This process's rank."""
        return place()[0]

    @property
    def num_replicas(self) -> int:
        """The number of ranks."""
        return place()[1]

    @property
    def sampler(self) -> Self:
        """This object. Lightning looks here for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass."""
        self.epoch = _checks.whole_number("epoch", epoch, 0)

    def __len__(self) -> int:
        return (len(self._cuts_for(self.num_replicas)) - 1) // self.num_replicas

    def __iter__(self) -> Iterator[list[int]]:
        rank, ranks = ranks_to_split_by()
        cuts, keys = self._cuts_for(ranks), -self._lengths.astype(np.float64)
        batches = np.arange(len(cuts) - 1)
        if self._shuffle:
            generator = np.random.default_rng([self._seed, self.epoch])
            keys *= 1 + _JITTER * generator.random(len(keys))
            generator.shuffle(batches)
        order = np.argsort(keys, kind="stable")
        for batch in batches[rank::ranks]:
            yield order[cuts[batch] : cuts[batch + 1]].tolist()

    def _cuts_for(self, ranks: int) -> np.ndarray:
        """Halve the largest batches until the ranks have as many each."""
        if ranks not in self._cuts:
            cuts = self._cuts[1]
            count, samples = len(cuts) - 1, len(self._lengths)
            if count < ranks or count + -count % ranks > samples:
                raise ValueError(
                    f"{samples} samples make {count} batches, which {ranks} ranks cannot share "
                    "equally; use another budget, more samples or fewer ranks"
                )
            for _ in range(-count % ranks):
                largest = np.diff(cuts).argmax()
                cuts = np.insert(cuts, largest + 1, (cuts[largest] + cuts[largest + 1]) // 2)
            self._cuts[ranks] = cuts
        return self._cuts[ranks]


def _cut(longest: np.ndarray, budget: float) -> np.ndarray:
    """Return where each batch begins, and the end. `longest` never rises."""
    rows = np.floor(budget / np.maximum(longest, budget / (len(longest) + 1)))
    rows -= rows * longest > budget  # the division has rounded up
    rows = np.maximum.accumulate(np.minimum(rows, len(rows))).astype(np.int64)
    starts, at = [], 0
    while at < len(rows):  # one turn for all the batches of one size
        starts.append(np.arange(at, np.searchsorted(rows, rows[at], "right"), rows[at]))
        at = starts[-1][-1] + rows[at]
    return np.concatenate([*starts, [len(rows)]])


def _checked(lengths: Any, budget: Any) -> np.ndarray:
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"budget must be a number, not {budget!r:.60}")
    if not 0 < float(budget) < math.inf:
        raise ValueError(f"budget must be finite and above 0, not {budget!r}")
    values = np.asarray(lengths)
    if values.ndim != 1 or values.dtype.kind not in "iuf":
        raise TypeError(f"lengths must be a list of numbers, not {lengths!r:.60}")
    if not len(values):
        raise ValueError("there are no lengths, so there is no batch to give")
    values = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
    if len(wrong := np.flatnonzero(~((values >= 0) & (values <= budget)))):
        raise ValueError(
            f"the sample at index {wrong[0]} has the length {values[wrong[0]]}, which is not from "
            f"0 to the budget of {budget}; raise the budget, or shorten or leave out such samples"
        )
    values.flags.writeable = False
    return values
