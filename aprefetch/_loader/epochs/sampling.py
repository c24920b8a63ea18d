"""Iterate a loader's sampler: with its own state, or for the rest of an epoch on other ranks."""

import copy
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from torch.utils import data

from ..._sources.traits import has_stock_order
from ..making.resumable import Stateful
from ..settings import Settings
from .attributes import Attributes


def sampler_attributes(settings: Settings, first: dict[str, int]) -> Attributes:
    samplers = {f"sampler {n}": each for n, each in enumerate(reversed(settings.samplers()))}
    users = {name: each for name, each in samplers.items() if not _is_pytorchs(each)}
    loader = SimpleNamespace(generator=settings.generator)
    return Attributes({"loader": loader} | samplers, users, first)


def is_batcher(sampler: Any) -> bool:
    """Tell whether it only groups the indices of the sampler under it."""
    kind = type(sampler)
    is_torchdatas = kind.__module__.startswith("torchdata.") and kind.__name__ == "BatchSampler"
    return kind is data.BatchSampler or is_torchdatas


def unbatched(sampler: Any) -> Any:
    """Return the sampler whose state stands between two batches whenever one has been drawn."""
    return sampler.sampler if is_batcher(sampler) else sampler


def dealer_of(settings: Settings) -> Any:
    """Return the `DistributedSampler`, if the order is exactly its own."""
    sampler = unbatched(settings.index_sampler)
    is_batched_plainly = sampler is not settings.index_sampler or not settings.recipe.batched
    is_exact = isinstance(sampler, data.DistributedSampler) and (
        type(sampler).__iter__ is data.DistributedSampler.__iter__
        or type(sampler).__module__.startswith("torchdata.")  # which only adds a count
    )
    return sampler if is_exact and is_batched_plainly and not settings.skipped else None


class Sampling:
    """One pass's use of the sampler."""

    def __init__(self, settings: Settings, dealt: int = 0) -> None:
        """`dealt` samples of the epoch have been given already, on all ranks together."""
        self.sampler = settings.index_sampler
        if dealt:
            rest = _rest_of(dealer_of(settings), dealt)
            is_batched = settings.recipe.batched
            batching = (self.sampler.batch_size, self.sampler.drop_last) if is_batched else ()
            self.sampler = data.BatchSampler(rest, *batching) if is_batched else rest
        self.stateful = Stateful(unbatched(self.sampler))

    def iterate(self, own: bytes | None) -> Iterator[Any]:
        sampler = self.sampler
        if not is_batcher(sampler):
            return self.stateful.iterate(own)  # type: ignore[no-any-return]
        if has_stock_order(sampler):
            return iter(sampler)  # type: ignore[no-any-return]
        batching: Any = _Batching(sampler, lambda: self.stateful.iterate(own))
        return type(sampler).__iter__(batching)  # type: ignore[no-any-return]

    def is_last(self, indices: Any) -> bool:
        """Tell whether drawing this batch has run the sampler to its end."""
        return is_batcher(self.sampler) and len(indices) < self.sampler.batch_size


class _Batching:
    """A `BatchSampler` to its own `__iter__`, which would hide the iterator under it."""

    def __init__(self, real: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        self.sampler, self._real = _Iterable(iterate), real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Iterable:
    """Calls a function for its iterator."""

    def __init__(self, iterate: Callable[[], Iterator[Any]]) -> None:
        self._iterate = iterate

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()


def _is_pytorchs(sampler: Any) -> bool:
    return type(sampler).__module__.startswith(("torch.", "builtins")) or is_batcher(sampler)


def _rest_of(dealer: Any, dealt: int) -> list[int]:
    """Deal out the rest as the sampler deals a whole epoch, with its padding or dropping."""
    whole, ranks = copy.copy(dealer), dealer.num_replicas
    whole.rank, whole.num_replicas = 0, 1
    whole.num_samples = whole.total_size = len(dealer.dataset)
    order = list(data.DistributedSampler.__iter__(whole))
    rest = order[dealt:]
    if dealer.drop_last:
        rest = rest[: len(rest) - len(rest) % ranks]
    else:
        rest += [order[n % len(order)] for n in range(-len(rest) % ranks)]
    return rest[dealer.rank :: ranks]
