"""`mix`: draw each sample from one of several datasets."""

import math
import numbers
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, count
from typing import Any

from .. import _checks
from .inputs import input_for
from .part import Input, Part, PartWithState, Samples
from .seat import Seat

_BLOCK = 256  # draws from one generator, so that a resume repeats no more than these


def mix(datasets: Sequence[Any], weights: Iterable[float], *, seed: int = 0) -> Part[Any]:
    """Return an `IterableDataset` that draws each sample from one of `datasets`, by `weights`.

    A dataset that ends starts its next epoch, until all have ended once. One whose weight is 0 is
    never read.
    """
    if not isinstance(datasets, list | tuple):
        raise TypeError(f"datasets must be a list of datasets, not {datasets!r:.60}")
    if not datasets:
        raise ValueError("there are no datasets to mix")
    for dataset in datasets:
        if isinstance(dataset, Iterator) and not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"mix reads a dataset again when it ends, and {dataset!r:.60} can be read only "
                "once; make it an IterableDataset, such as Shards"
            )
    inputs = [input_for("each of datasets", dataset) for dataset in datasets]
    pairs = zip(datasets, inputs, strict=True)
    with_own_place = [id(x) for x, each in pairs if each.has_state and not each.is_exact]
    if len(set(with_own_place)) < len(with_own_place):
        raise ValueError("a dataset is in the list twice; list it once, with a greater weight")
    kind = MixWithState if all(each.has_state for each in inputs) else Mix
    return kind(inputs, _checked(weights, len(inputs)), _checks.whole_number("seed", seed, 0))


class Mix(Part[Any]):
    """Samples of several datasets."""

    def __init__(self, inputs: list[Input], weights: tuple[float, ...], seed: int) -> None:
        super().__init__(inputs, "mix", weights, seed)
        self._weights, self._key = weights, (seed, self._signature.count("mix"))

    def __aprefetch_open__(self, seat: Seat, position: Any) -> Samples[Any]:
        """A position is the draws so far, and each dataset's laps and position, if it is in use."""
        start: Any = 0, [(0, None) if weight else None for weight in self._weights]
        drawn, saved = position or start
        laps = {number: each[0] for number, each in enumerate(saved) if each is not None}
        # Those that have not been drawn since the load are still where that left them.
        where = {n: (lambda at=saved[n][1]: at) for n in laps}
        streams: dict[int, Samples[Any]] = {}

        def open_one(number: int, at: Any) -> Samples[Any]:
            opened = self._inputs[number].open(seat._replace(epoch=seat.epoch + laps[number]), at)
            streams[number], where[number] = opened, opened.position  # type: ignore[assignment]
            return opened

        def samples() -> Iterator[Any]:
            nonlocal drawn
            draws, choices = _draws(seat, self._key, drawn), list[int]()
            try:
                while not all(laps.values()):
                    if len(choices) != len(laps):
                        choices = list(laps)
                        edges = list(accumulate(self._weights[number] for number in choices))
                    number = choices[bisect(edges, next(draws) * edges[-1], hi=len(edges) - 1)]
                    drawn += 1
                    stream = streams.get(number) or open_one(number, saved[number][1])
                    if (sample := next(stream, stream)) is stream:
                        laps[number] += 1
                        if all(laps.values()):
                            return
                        stream = open_one(number, None)
                        if (sample := next(stream, stream)) is stream:  # this reader gets none
                            del laps[number]
                            continue
                    yield sample
            finally:
                while streams:
                    streams.popitem()[1].close()

        numbers = range(len(saved))
        return Samples(
            samples(),
            lambda: (drawn, [(laps[n], where[n]()) if n in laps else None for n in numbers]),
        )


class MixWithState(Mix, PartWithState[Any]):
    """The same, of datasets that all have a state."""


def _draws(seat: Seat, key: object, drawn: int) -> Iterator[float]:
    """The key counts the mixes within. With the seed alone, they would draw as this one does."""
    first, skipped = divmod(drawn, _BLOCK)
    for block in count(first):
        generator = seat.random("mix", key, block)
        yield from [generator.random() for _ in range(_BLOCK)][skipped:]
        skipped = 0


def _checked(weights: Any, datasets: int) -> tuple[float, ...]:
    weights = weights.tolist() if hasattr(weights, "tolist") else weights
    is_list = isinstance(weights, Iterable) and not isinstance(weights, Mapping | set)
    values: list[Any] = list(weights) if is_list else [None]
    if not all(isinstance(value, numbers.Real) for value in values):
        raise TypeError(f"weights must be a list of numbers, not {weights!r:.60}")
    if len(values) != datasets:
        raise ValueError(f"there are {len(values)} weights for {datasets} datasets")
    if not (all(value >= 0 for value in values) and 0 < sum(values) < math.inf):
        raise ValueError(f"weights must be finite, 0 or more, and not all 0, not {values!r:.60}")
    return tuple(map(float, values))
