"""`packed`: a collate function whose batches cross from a worker in one message."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate, get_worker_info

from .. import _checks
from .._sync.process import exit_with_parent
from .wire import Envelope, collate_unshared


class Packed:
    """A collate function that, in a worker, packs its batch for the trip."""

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self.__wrapped__ = collate_fn

    def __call__(self, samples: Any) -> Any:
        collate = self.__wrapped__
        if get_worker_info() is None:
            return collate(samples)
        exit_with_parent()  # or an orphan would wait for ever to flush a full pipe
        return Envelope(
            collate_unshared(samples) if collate is default_collate else collate(samples)
        )

    def __repr__(self) -> str:
        name = getattr(self.__wrapped__, "__name__", None) or repr(self.__wrapped__)
        return f"aprefetch.packed({'' if self.__wrapped__ is default_collate else name})"


def packed(collate_fn: Callable[[Any], Any] | None = None) -> Callable[[Any], Any]:
    """Return a `collate_fn` that sends small tensors in one message, not one file each.

    The loader yields ordinary batches. Give the result to the loader itself: inside a worker it
    returns a wrapper, which only the trip to the main process opens.
    """
    _checks.sync_function("collate_fn", collate_fn)
    if isinstance(collate_fn, Packed):
        return collate_fn
    return Packed(default_collate if collate_fn is None else collate_fn)
