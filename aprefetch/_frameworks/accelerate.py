"""Accelerate, and the Trainer on top of it. They rebuild loaders as stock ones, from attributes."""

import sys
from typing import Any

from .callers import callers, module_of


def is_prepared(value: Any) -> bool:
    return type(value).__module__.startswith("accelerate.")


def is_in_use() -> bool:
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    return bool(getattr(state, "_shared_state", None))


def is_rebuilding() -> bool:
    """Call this when `collate_fn` is read, as Accelerate does only to rebuild a loader."""
    return any(module_of(frame) == "accelerate.data_loader" for frame in callers(1))


def is_splitting() -> bool:
    """Tell whether a prepared loader is calling, or has forked this worker."""
    return any(module_of(frame) == "accelerate.data_loader" for frame in callers(40))


def without_skipping(sampler: Any) -> tuple[Any, int]:
    """Undo `skip_first_batches`, so that a seed gives the whole epoch's order."""
    skipped = 0
    while type(sampler).__name__ == "SkipBatchSampler" and hasattr(sampler, "skip_batches"):
        sampler, skipped = sampler.batch_sampler, skipped + sampler.skip_batches
    return sampler, skipped


class Withheld:
    """The `collate_fn` of a loader that was rebuilt without options that decide its batches.

    That loader gives no batch. `adopt` takes the real function and the options out again.
    """

    def __init__(self, collate_fn: Any, options: dict[str, Any], lost: list[str]) -> None:
        self.collate_fn, self.options, self._lost = collate_fn, options, lost

    def __call__(self, samples: Any) -> Any:
        raise RuntimeError(
            f"Accelerate has rebuilt this loader as a stock one, without {', '.join(self._lost)}; "
            "call aprefetch.adopt on the loader that Accelerate returns, or, under Hugging Face's "
            "Trainer, resume from the end of an epoch"
        )
