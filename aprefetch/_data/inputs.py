"""Anybody's dataset, as the input of `mix` or `chunk_tokens`."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

from torch.utils.data import IterableDataset

from .._frameworks import huggingface
from .._sources.traits import has_state
from .part import Input, Nested, Samples
from .seat import Seat


def input_for(name: str, dataset: Any) -> Input:
    if (nested := Nested.of(dataset)) is not None:
        return nested
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, str | bytes | Mapping | Set) or not (
        is_indexed or isinstance(dataset, Iterable)
    ):
        raise TypeError(f"{name} must be a dataset, a sequence or an iterable, not {dataset!r:.60}")
    is_stream = isinstance(dataset, IterableDataset) or not is_indexed
    return Foreign(dataset) if is_stream else Indexed(dataset)


class Indexed:
    """A sequence or a map-style dataset. The workers take its samples in turn."""

    has_state = is_exact = True

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.signature = dataset, len(dataset)

    def open(self, seat: Seat, position: Any) -> Samples[Any]:
        given = position or 0

        def samples() -> Iterator[Any]:
            nonlocal given
            for index in range(seat.worker, len(self._dataset), seat.workers)[given:]:
                sample = self._dataset[index]
                given += 1
                yield sample

        return Samples(samples(), lambda: given)

    def epoch(self) -> int:
        return 0

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)


class Foreign:
    """An iterable that splits itself by rank and worker, as it would have to under a loader."""

    is_exact, signature = False, None

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._was_told = dataset, False
        # That of a Hugging Face stream leaves out its shuffle buffer; a replay loses nothing.
        self.has_state = has_state(dataset) and not huggingface.shuffles(dataset)

    def open(self, seat: Seat, position: Any) -> Samples[Any]:
        dataset = self._dataset
        is_one_shot = isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset)
        if is_one_shot and seat.workers > 1:
            raise TypeError(
                "each worker would read the whole of this iterator; make it an IterableDataset "
                "that splits itself by worker, such as Shards"
            )
        if huggingface.is_stream(dataset):  # which keeps an epoch or a state for every later pass
            dataset = copy.deepcopy(dataset)
        if hasattr(dataset, "set_epoch") and (seat.epoch or self._was_told):
            self._was_told = True
            dataset.set_epoch(seat.epoch)
        if position is not None:
            dataset.load_state_dict(copy.deepcopy(position[0]))
        iterator, has_begun = iter(dataset), False
        if position is not None and iterator is dataset:  # whose `__iter__` may have rewound it
            dataset.load_state_dict(copy.deepcopy(position[0]))

        def samples() -> Iterator[Any]:
            nonlocal has_begun
            has_begun = True  # until now, a generator's dataset had the state of its last pass
            yield from iterator

        def where() -> Any:
            return (copy.deepcopy(dataset.state_dict()),) if has_begun else position

        return Samples(samples(), where)

    def epoch(self) -> int:
        return int(self._dataset.epoch) if huggingface.is_stream(self._dataset) else 0

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._dataset, "set_epoch"):
            self._was_told = True
            self._dataset.set_epoch(epoch)
