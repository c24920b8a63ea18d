"""`adopt`: move a loader that someone else made onto our workers."""

import inspect
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils import data

from .._frameworks import accelerate
from .._sources.traits import is_iterable
from .._torch_private.loaders import ITERATION_METHODS
from .loader import DataLoader, core_of
from .settings import Extras

_Loader = TypeVar("_Loader", bound=DataLoader[Any])
_PYTORCHS = list(inspect.signature(data.DataLoader).parameters)
_OURS = Extras._fields


def adopt(loader: Any, **options: Any) -> Any:
    """Return a loader that gives the same batches as `loader`, on aprefetch's workers.

    Args:
        loader: A PyTorch DataLoader, or one that Accelerate has prepared. It is not changed.
        **options: Those that `aprefetch.DataLoader` adds to PyTorch's, and `num_workers`.
    """
    for name in options.keys() - {*_OURS, "num_workers"}:
        raise TypeError(f"adopt() has no option {name!r}; it takes num_workers, {', '.join(_OURS)}")
    if not (accelerate.is_prepared(loader) and hasattr(loader, "base_dataloader")):
        return _rebuilt(DataLoader, loader, options)
    # Its wrapper flags the last batch as it reads it, so the read-ahead has to go beneath that.
    base, device = loader.base_dataloader, getattr(loader, "device", None)
    moves_ahead = (
        "device" not in options
        and options.get("num_workers", base.num_workers)
        and getattr(device, "type", "") == "cuda"
    )
    inner = _rebuilt(_Wrapped, base, options | ({"device": device} if moves_ahead else {}))
    wrapper = object.__new__(type(loader))
    vars(wrapper).update(vars(loader), base_dataloader=inner)
    inner._wrapper = weakref.ref(wrapper)
    return wrapper


class _Wrapped(DataLoader[Any]):
    """Has no `state_dict`, which Accelerate would call for every batch, a batch ahead."""

    _wrapper: "weakref.ref[Any] | None" = None
    _iteration = 0  # the wrapper's, at the last pass

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # The wrapper's `set_epoch` reaches no stock sampler, and its count ignores a broken pass.
        epoch = getattr(self._wrapper and self._wrapper(), "iteration", self._iteration)
        core = core_of(self)
        if not self._iteration <= epoch <= core.history.plan(core.settings(self)).key[0]:
            core.history.set_epoch(epoch)
        self._iteration = epoch
        return super().__iter__()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_wrapper": None}

    def __getattribute__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict", "dl_state_dict"):
            raise AttributeError(
                "a prepared loader has no state_dict; resume with skip_first_batches"
            )
        return super().__getattribute__(name)


def _rebuilt(kind: type[_Loader], loader: Any, options: dict[str, Any]) -> _Loader:
    model: Any = DataLoader if issubclass(type(loader), DataLoader) else data.DataLoader
    own = [
        name
        for name in ("__iter__", "__len__", "set_epoch", *ITERATION_METHODS)
        if getattr(type(loader), name, None) is not getattr(model, name, None)
    ]
    if own or not issubclass(type(loader), data.DataLoader):
        why = f"has its own {own[0]}" if isinstance(loader, data.DataLoader) else "is not one"
        raise TypeError(
            f"adopt() takes a DataLoader that is iterated as PyTorch's is, and "
            f"{type(loader).__name__} {why}; use aprefetch.stream, which takes any iterable"
        )
    arguments = {name: getattr(loader, name) for name in _PYTORCHS if name != "shuffle"}
    if model is DataLoader:
        arguments |= core_of(loader).options(loader)
    if isinstance(withheld := loader.collate_fn, accelerate.Withheld):
        arguments |= withheld.options | {"collate_fn": withheld.collate_fn}
    if not options.get("num_workers", loader.num_workers):
        arguments |= {"prefetch_factor": None, "multiprocessing_context": None}
        arguments |= {"persistent_workers": False}
    if loader.batch_size is None and loader.batch_sampler is not None:
        arguments |= {"batch_size": 1, "sampler": None}
    else:
        arguments |= {
            "batch_sampler": None,
            "sampler": None if is_iterable(loader.dataset) else loader.sampler,
        }
    adopted = kind(**arguments | options)  # a real call, since Lightning records the arguments
    vars(adopted)["batch_sampler"] = loader.batch_sampler  # which may have been changed since
    for name, value in vars(loader).items():
        if not (name.startswith("_") or name in _OURS):
            vars(adopted).setdefault(name, value)
    return adopted
