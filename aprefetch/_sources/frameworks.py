"""Notice where a training framework would silently undo what the user asked of us.

We import none of them. Accelerate rebuilds loaders as stock ones from their attributes, and neither
it nor Lightning shards anything that is not a DataLoader. Neither says so, so we look at who calls.
"""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from .traits import is_from_accelerate, is_iterable, samplers_under


def _frames(most: int) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (most := most - 1):
        yield frame
        frame = frame.f_back


def _callers(most: int) -> list[str]:
    return [frame.f_globals.get("__name__", "") for frame in _frames(most)]


def state_withheld_by_lightning(loader: Any) -> Any:
    """Call this in `__iter__`. Lightning saves a state at an epoch's end, and never loads that one.

    The run would go on with its first epoch's order. These names are private to Lightning; if they
    change, we find nothing, and the loader resumes as PyTorch's does.
    """
    for frame in _frames(12):
        if frame.f_code.co_name != "setup_data" or "lightning" not in frame.f_globals["__name__"]:
            continue
        with contextlib.suppress(AttributeError, KeyError, ValueError):
            loop = frame.f_locals["self"]
            if loop._last_train_dl_reload_epoch < 0:  # or the state is long out of date
                saved = [x for x in loop._combined_loader.flattened if hasattr(x, "state_dict")]
                pairs = list(zip(saved, loop._combined_loader_states_to_load, strict=True))
                return next((state for each, state in pairs if each is loader), None)
    return None


def refuse_if_being_rebuilt(lost: list[str]) -> None:
    """Call this when `worker_init_fn` is read, as Accelerate does only to rebuild a loader."""
    outside = next((name for name in _callers(8) if not name.startswith("aprefetch.")), "")
    if lost and outside == "accelerate.data_loader":
        raise RuntimeError(
            f"Accelerate would rebuild this loader as a stock one, without {', '.join(lost)}; give "
            "Accelerate a plain loader, and call aprefetch.adopt, with those options, on the one "
            "that it returns"
        )


def warn_if_being_rebuilt(lost: list[str]) -> None:
    try:
        refuse_if_being_rebuilt(lost)
    except RuntimeError as error:
        warnings.warn(
            f"Accelerate is rebuilding this loader: {error}", RuntimeWarning, stacklevel=3
        )


def without_skipping(sampler: Any) -> tuple[Any, int]:
    """Undo Accelerate's `skip_first_batches`, so that a seed gives the whole epoch's order."""
    skipped = 0
    while type(sampler).__name__ == "SkipBatchSampler" and hasattr(sampler, "skip_batches"):
        sampler, skipped = sampler.batch_sampler, skipped + sampler.skip_batches
    return sampler, skipped


def forget_loaded_state(dataset: Any) -> None:
    """A streaming Hugging Face dataset would start every later epoch from the loaded state."""
    if any(kind.__module__ == "datasets.iterable_dataset" for kind in type(dataset).__mro__):
        dataset.load_state_dict(None)


def refuse_if_unsharded(source: Any) -> None:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    is_loader = isinstance(source, torch.utils.data.DataLoader)
    if distributed.get_world_size() < 2 or is_from_accelerate(source):
        return
    order = source.batch_sampler if is_loader and source.batch_sampler is not None else source
    if is_loader and any(hasattr(each, "num_replicas") for each in samplers_under(order)):
        return
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    if is_loader and getattr(state, "_shared_state", None):
        framework, remedy = "Accelerate", "use aprefetch.adopt(accelerator.prepare(loader))"
    elif is_called_by_lightning() and not (is_loader and is_iterable(source.dataset)):
        framework, remedy = "Lightning", "use aprefetch.DataLoader, or a DistributedSampler"
    else:
        return
    raise RuntimeError(
        f"{framework} does not shard a stream, so every rank would read the whole dataset; "
        f"{remedy}, or pass sharded=True if the source gives each rank what it should get"
    )


def is_called_by_lightning() -> bool:
    outside = (name for name in _callers(12) if not name.startswith("aprefetch."))
    return "lightning" in next(outside, "").partition(".")[0]
