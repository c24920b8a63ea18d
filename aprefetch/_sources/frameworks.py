"""Notice where a training framework would silently undo what the user asked of us.

We import none of them. Accelerate rebuilds loaders as stock ones from their attributes, and neither
it nor Lightning shards anything that is not a DataLoader. Neither says so, so we look at who calls.
"""

import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from .traits import is_from_accelerate, is_iterable, samplers_under


def _callers(most: int) -> Iterator[str]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (most := most - 1):
        yield frame.f_globals.get("__name__", "")
        frame = frame.f_back


def warn_if_being_rebuilt(lost: list[str]) -> None:
    """Call this when `worker_init_fn` is read, as Accelerate does only to rebuild a loader."""
    outside = next((name for name in _callers(8) if not name.startswith("aprefetch.")), "")
    if lost and outside == "accelerate.data_loader":
        warnings.warn(
            f"Accelerate is rebuilding this loader as a stock one, without {', '.join(lost)}; call "
            "aprefetch.adopt on the loader that Accelerate returns",
            RuntimeWarning,
            stacklevel=3,
        )


def forget_loaded_state(dataset: Any) -> None:
    """A streaming Hugging Face dataset would start every later epoch from the loaded state."""
    if any(kind.__module__ == "datasets.iterable_dataset" for kind in type(dataset).__mro__):
        dataset.load_state_dict(None)


def warn_if_unsharded(source: Any) -> bool:
    """Return whether a stream over this source has now been warned of."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    if distributed.get_world_size() < 2 or not isinstance(source, torch.utils.data.DataLoader):
        return False
    samplers = samplers_under(
        source.batch_sampler if source.batch_sampler is not None else source.sampler
    )
    if is_from_accelerate(source) or any(hasattr(each, "num_replicas") for each in samplers):
        return False
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    if getattr(state, "_shared_state", None):
        framework, remedy = "Accelerate", "use aprefetch.adopt(accelerator.prepare(loader))"
    elif not is_iterable(source.dataset) and any("lightning" in name for name in _callers(12)):
        framework, remedy = "Lightning", "use aprefetch.DataLoader, or a DistributedSampler"
    else:
        return False
    warnings.warn(
        f"{framework} does not shard a stream, so every rank reads the whole dataset; {remedy}",
        RuntimeWarning,
        stacklevel=3,
    )
    return True
