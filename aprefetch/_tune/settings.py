"""The DataLoader settings that are tuned, and copies of a loader that have them."""

import contextlib
import copy
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from .._loader.epochs.rngs import GENERATORS
from .._loader.loader import DataLoader as OurLoader
from .._loader.loader import core_of, set_extras
from .._torch_private.loaders import forget_iterator


class Candidate(NamedTuple):
    """In order of cost, so that the least of several settings is the cheapest."""

    num_workers: int
    prefetch_factor: int
    persistent_workers: bool
    pin_memory: bool
    concurrency: int = 0  # only our own loader has it

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "Candidate":
        return cls(
            int(loader.num_workers),  # even if it is "auto"
            loader.prefetch_factor or 2,
            loader.persistent_workers,
            loader.pin_memory,
            (core_of(loader).extras.concurrency or 0) if isinstance(loader, OurLoader) else 0,
        )

    def with_workers(self, count: int) -> "Candidate":
        if count:
            return self._replace(num_workers=count)
        return Candidate(0, 2, False, self.pin_memory, self.concurrency)

    def keywords(self, loader: DataLoader[Any]) -> dict[str, Any]:
        """Return DataLoader's arguments, with `collate_fn` unless that is the default."""
        keywords: dict[str, Any] = {
            "num_workers": self.num_workers,
            "prefetch_factor": self.prefetch_factor if self.num_workers else None,
            "persistent_workers": self.persistent_workers,
            "pin_memory": self.pin_memory,
        }
        if isinstance(loader, OurLoader):
            keywords["concurrency"] = self.concurrency or None
        collate = loader.collate_fn
        if collate is not (default_convert if loader.batch_sampler is None else default_collate):
            keywords["collate_fn"] = collate
        return keywords


def with_keywords(loader: DataLoader[Any], keywords: dict[str, Any]) -> DataLoader[Any]:
    """Copy a loader. Its class's constructor is not called, since a subclass's may differ."""
    changed = copy.copy(loader)
    forget_iterator(changed)
    keywords = dict(keywords)
    if isinstance(changed, OurLoader):
        core = core_of(changed)
        seed = core.settings(changed).seed  # which "auto" may have drawn
        overlaps, concurrency = (
            core.extras.overlap_epochs and seed is not None,
            keywords.pop("concurrency"),
        )
        set_extras(changed, concurrency=concurrency, seed=seed, overlap_epochs=overlaps)
    vars(changed).update(keywords)
    if not changed.num_workers:
        changed.timeout = 0
    return changed


@contextlib.contextmanager
def for_trial(loader: DataLoader[Any], settings: Candidate) -> Iterator[DataLoader[Any]]:
    """Copy a loader so that reading it advances none of the original's state."""
    trial = with_keywords(loader, settings.keywords(loader))
    dataset = loader.dataset
    with contextlib.ExitStack() as restore:
        for value in getattr(dataset, "__dict__", {}).values():
            if isinstance(value, io.IOBase) and not value.closed and value.seekable():
                restore.callback(value.seek, value.tell())  # forked workers share its offset too
        if not settings.num_workers:  # workers get copies anyway
            dataset = _copy_dataset(dataset)
        parts = {name: getattr(loader, name) for name in ("sampler", "batch_sampler", "generator")}
        vars(trial).update(copy.deepcopy(parts, {id(loader.dataset): dataset}), dataset=dataset)
        yield trial


def _copy_dataset(dataset: Any) -> Any:
    """Copy what reading may change. Files, locks and connections cannot be, and are shared."""
    if not hasattr(dataset, "__dict__"):
        return copy.deepcopy(dataset) if isinstance(dataset, IterableDataset) else dataset
    copied = copy.copy(dataset)
    memo = {id(dataset): copied}
    for name, value in vars(dataset).items():
        if isinstance(dataset, IterableDataset) or isinstance(value, GENERATORS):
            try:
                vars(copied)[name] = copy.deepcopy(value, memo)
            except TypeError:
                rewinds = isinstance(value, io.IOBase) and value.seekable()
                if isinstance(value, Iterator) and not rewinds:
                    raise TypeError(
                        f"a trial would use up the dataset's `{name}`; make that iterator in "
                        "__iter__"
                    ) from None
    return copied
