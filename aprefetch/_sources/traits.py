"""What can be told about a user's object without reading it."""

import inspect
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from .._torch_private import is_loader_iterator, makes_stock_iterators


def is_sync(value: Any) -> bool:
    if isinstance(value, Iterable):
        return True
    return hasattr(type(value), "__getitem__") and not isinstance(value, AsyncIterable)


def is_from_accelerate(value: Any) -> bool:
    return type(value).__module__.startswith("accelerate.")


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


def _returns_itself(self: Any) -> Any:
    return self


def may_rewind(value: Any) -> bool:
    """Tell whether an iterator's `__iter__` or `__aiter__` does more than return itself."""
    code = getattr(_iter_method(value), "__code__", None)
    return code is not None and code.co_code != _returns_itself.__code__.co_code


def held_iterators(value: Any) -> dict[str, Any]:
    """Return, by name, the iterators that a source could draw on from one pass to the next."""
    found = {}
    for part in parts_of(value):
        if (
            part is not value
            and hasattr(part, "__getitem__")
            and not isinstance(part, IterableDataset)
        ):
            continue  # its samples are asked for by index
        names = dict(getattr(part, "__dict__", ()))
        method = _iter_method(part)
        if inspect.isfunction(method) and not method.__module__.startswith("torch"):
            names |= _outer_variables(method)
        for name, held in names.items():
            is_own = name == "_iterator" and is_loader_iterator(held)  # of persistent workers
            if isinstance(held, Iterator | AsyncIterator) and not is_own:
                found[f"{type(part).__name__}'s `{name}`"] = held
    return found


def _iter_method(value: Any) -> Any:
    return getattr(type(value), "__iter__", None) or getattr(type(value), "__aiter__", None)


def _outer_variables(function: Any) -> dict[str, Any]:
    try:
        variables = inspect.getclosurevars(function)
    except ValueError:  # one of them has been deleted
        return {}
    return {**variables.globals, **variables.nonlocals}
