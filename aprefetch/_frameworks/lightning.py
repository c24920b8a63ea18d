"""Lightning and Fabric. The names here are private to them; if one changes, we find nothing."""

import contextlib
from types import FrameType
from typing import Any

from .callers import callers, module_of

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities")


def is_calling(depth: int = 1) -> bool:
    return any(map(_is_theirs, callers(depth)))


def original_of(copy: Any) -> Any:
    """Call this in `__init__`. Return the loader that Lightning is rebuilding, if it is."""
    original = _local("_reinstantiate_wrapped_cls", "orig_object")
    return original if type(original) is type(copy) else None


def withheld_state(loader: Any) -> Any:
    """Call this in `__iter__`. Lightning saves a state at an epoch's end, and never loads that one.

    The run would go on with its first epoch's order.
    """
    with contextlib.suppress(AttributeError, ValueError):
        loop = _local("setup_data", "self")
        if loop._last_train_dl_reload_epoch < 0:  # or the state is long out of date
            saved = [x for x in loop._combined_loader.flattened if hasattr(x, "state_dict")]
            pairs = list(zip(saved, loop._combined_loader_states_to_load, strict=True))
            return next((state for each, state in pairs if each is loader), None)
    return None


def saving_trainer() -> Any:
    """Call this in `state_dict`. Return the trainer that is saving, as it does on all ranks."""
    return getattr(_local("dump_checkpoint", "self"), "trainer", None)


def held_batches(trainer: Any, loader: Any) -> int | None:
    """Return how many batches a trainer has fetched from a loader and not yet used, if any."""
    with contextlib.suppress(AttributeError):
        if any(each is loader for each in trainer.fit_loop._combined_loader.flattened):
            return len(trainer.fit_loop._data_fetcher.batches) or None
    return None


def stopped_at_an_epochs_end() -> bool:
    """Call this in `load_state_dict`. Lightning then begins the next, and tells no dataset."""
    with contextlib.suppress(AttributeError):
        loop = _local("setup_data", "self")
        progress, limit = loop.epoch_loop.batch_progress, loop.trainer.limit_train_batches
        return bool(
            progress.is_last_batch or (type(limit) is int and progress.current.ready >= limit)
        )
    return False


def _is_theirs(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] in _PACKAGES


def _local(function: str, name: str) -> Any:
    for frame in callers(12):
        if frame.f_code.co_name == function and _is_theirs(frame):
            return frame.f_locals.get(name)
    return None
