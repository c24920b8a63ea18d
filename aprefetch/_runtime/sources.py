"""What can be told about a source without reading it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, default_collate

from .waiting import Bell


class Interrupted(Exception):
    """A read was called off before it took anything."""


class PushSource(ABC):
    """A source that others fill, so a read may wait for ever unless it can be called off."""

    @abstractmethod
    def _read(self, called_off: Callable[[], bool], bell: Bell | None) -> Any:
        """Return the next item, or raise StopIteration or `Interrupted`.

        Whoever calls the read off rings `bell`.
        """


def is_sync(source: Any) -> bool:
    if isinstance(source, Iterable):
        return True
    return hasattr(type(source), "__getitem__") and not isinstance(source, AsyncIterable)


def is_one_shot(source: Any) -> bool:
    """Tell whether a new pass goes on from where the last one stopped."""
    return isinstance(source, Iterator | PushSource if is_sync(source) else AsyncIterator)


def may_own_workers(source: Any) -> bool:
    """Tell whether freeing the source might have to wait for a DataLoader's workers."""
    return isinstance(source, Iterator) or getattr(source, "persistent_workers", False) is True


def is_from_accelerate(source: Any) -> bool:
    return type(source).__module__.startswith("accelerate.")


def yields_fresh_batches(source: Any) -> bool:
    """Tell whether the source is known never to write to a batch that it has yielded."""
    if isinstance(source, PushSource):
        return True  # it has taken its own snapshots, or was told that none are needed
    if not isinstance(source, DataLoader):
        return False
    if not type(source).__iter__.__module__.startswith(("torch.", "torchdata.")):
        return False
    collate = getattr(source.collate_fn, "__wrapped__", source.collate_fn)  # as packed() has it
    stacks = source.batch_sampler is not None and collate is default_collate
    return source.num_workers > 0 or stacks


def set_epoch(source: Any, epoch: int) -> None:
    batch_sampler = getattr(source, "batch_sampler", None)
    parts: list[Any] = [
        source,
        getattr(source, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
        getattr(source, "dataset", None),
    ]
    for part in {id(part): part for part in parts}.values():
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)
