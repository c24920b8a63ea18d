"""What can be told about a user's object without reading it."""

import array
import inspect
from collections import OrderedDict, deque
from collections.abc import AsyncIterable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from .._torch_private.loaders import makes_stock_iterators

_COLLECTIONS = {
    kind.__iter__  # type: ignore[attr-defined]
    for kind in (
        *(list, tuple, range, dict, set, frozenset, str, bytes, bytearray, deque, OrderedDict),
        *(array.array, np.ndarray, torch.Tensor, *map(type, ({}.keys(), {}.values(), {}.items()))),
    )
}
_SAMPLERS = {
    *(data.BatchSampler, data.SequentialSampler, data.DistributedSampler, data.RandomSampler),
    *(data.SubsetRandomSampler, data.WeightedRandomSampler),
}


def is_sync(value: Any) -> bool:
    if isinstance(value, Iterable):
        return True
    return hasattr(type(value), "__getitem__") and not isinstance(value, AsyncIterable)


def is_collection(value: Any) -> bool:
    """Tell whether iterating a value only hands out what it holds."""
    return getattr(type(value), "__iter__", None) in _COLLECTIONS


def is_indexed(value: Any) -> bool:
    """Tell whether iterating a value asks it for `value[0]`, `value[1]` and so on."""
    return is_sync(value) and getattr(type(value), "__iter__", None) in (None, Sequence.__iter__)


def has_stock_order(sampler: Any) -> bool:
    """Tell whether a sampler makes all its draws from the global generators at its start."""
    return all(type(each) in _SAMPLERS or is_collection(each) for each in samplers_under(sampler))


def is_stock_loader(value: Any) -> bool:
    """Tell whether a value is a DataLoader that is iterated by PyTorch's or torchdata's code."""
    stock = ("torch.", "torchdata.")
    return isinstance(value, DataLoader) and type(value).__iter__.__module__.startswith(stock)


def can_pack(loader: Any) -> bool:
    """Tell whether a loader's collated batches go straight from its workers to its consumer."""
    stock = is_stock_loader(loader) and not hasattr(loader, "__del__")
    return stock and makes_stock_iterators(loader)


def samplers_under(sampler: Any) -> list[Any]:
    """Return a sampler, and those that it wraps."""
    found: list[Any] = []
    while sampler is not None and not any(sampler is each for each in found):
        found.append(sampler)
        inner = [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]
        sampler = next((each for each in inner if each is not None), None)
    return found


def inner_datasets(dataset: Any) -> list[Any]:
    """Return the datasets under PyTorch's wrappers, such as `random_split` and `+` make."""
    if isinstance(dataset, Subset):
        return inner_datasets(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        found = (inner for part in dataset.datasets for inner in inner_datasets(part))
        return list({id(inner): inner for inner in found}.values())
    return [dataset]


def has_state(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def exact_signature(dataset: Any) -> str | None:
    """Describe one of our own datasets, if its state is known to hold its whole position."""
    is_ours = hasattr(type(dataset), "__aprefetch_exact__")
    return dataset.__aprefetch_exact__ if is_ours else None


def is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or is_async_iterable_dataset(dataset)


def is_async_dataset(dataset: Any) -> bool:
    """Tell whether a dataset's samples have to be awaited."""
    if is_async_iterable_dataset(dataset):
        return True
    kinds = map(type, [dataset, *inner_datasets(dataset)])
    methods = (getattr(k, name, None) for k in kinds for name in ("__getitem__", "__getitems__"))
    return any(map(inspect.iscoroutinefunction, methods))


def is_async_iterable_dataset(dataset: Any) -> bool:
    """One with both protocols is read as PyTorch would read it."""
    method = getattr(type(dataset), "__iter__", None)
    has_iter = method is not None and not getattr(method, "__isabstractmethod__", False)
    return isinstance(dataset, AsyncIterable) and not has_iter


def parts_of(value: Any) -> list[Any]:
    """Return the source, and the samplers and dataset that it has."""
    batch_sampler = getattr(value, "batch_sampler", None)
    parts = [
        value,
        getattr(value, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
        getattr(value, "dataset", None),
    ]
    return list({id(part): part for part in parts if part is not None}.values())


def reads_batches(dataset: Any) -> bool:
    if type(dataset) is Subset:  # its own only loops, unless the dataset under it has one
        return reads_batches(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))
