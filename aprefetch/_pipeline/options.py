"""The options of a stream or fan-out, and their checking."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, TypedDict

from torch.utils.data import DataLoader

from .. import _checks
from .._sources.ours import Loads, Prefetched
from .._sources.traits import is_async_dataset, is_from_accelerate

Mode: TypeAlias = Literal["round_robin", "first_free", "broadcast", "split"]
AfterError: TypeAlias = Literal["stop", "continue"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """As `stream` and `fan_out` describe them."""

    depth: int = 8
    max_bytes: int | None = 512 * 2**20
    copy_streams: int = 2
    transform: Callable[[Any], Any] | None = None
    keep_on_host: Collection[str | int] = ()
    snapshot: bool | None = None
    pin: bool = True
    timeout: float | None = None
    checkpoint: bool = False
    pack: bool = True
    restart: bool | None = None
    after_error: AfterError = "stop"
    own_loop: bool = False
    keeps_arrays: bool = False  # on the CPU, as a DataLoader does
    mode: Mode = "round_robin"
    drop_last: bool = False

    def checked(self) -> "Options":
        """Refuse wrong values, and return the options in their plain types."""
        _checks.sync_function("transform", self.transform)
        _checks.one_of("after_error", self.after_error, ("stop", "continue"))
        for name in ("pin", "checkpoint", "pack", "own_loop", "drop_last"):
            _checks.flag(name, getattr(self, name))
        for name in ("snapshot", "restart"):
            if getattr(self, name) is not None:
                _checks.flag(name, getattr(self, name))
        max_bytes, timeout = self.max_bytes, self.timeout
        return replace(
            self,
            depth=_checks.whole_number("depth", self.depth, 0),
            max_bytes=None
            if max_bytes is None
            else _checks.whole_number("max_bytes", max_bytes, 1),
            copy_streams=_checks.whole_number("copy_streams", self.copy_streams, 1),
            keep_on_host=_checks.keys("keep_on_host", self.keep_on_host),
            timeout=None if timeout is None else _checks.seconds("timeout", timeout, zero_ok=False),
        )

    def check_against(self, source: Any) -> None:
        has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        if self.checkpoint and not has_state and isinstance(source, Prefetched):
            raise TypeError("checkpoint=True needs the inner stream to have checkpoint=True too")
        if self.checkpoint and not has_state:
            raise TypeError(
                "checkpoint=True needs a source with state_dict() and load_state_dict(), which "
                f"{type(source).__name__} lacks; torchdata's StatefulDataLoader is a DataLoader "
                "that has them"
            )
        is_pytorchs = isinstance(source, DataLoader) and not isinstance(source, Loads)
        if is_pytorchs and is_async_dataset(source.dataset):
            warn_of_coroutines("the loader's dataset returns coroutines")
        if self.depth and is_from_accelerate(source):
            warnings.warn(
                "a loader prepared by Accelerate flags its last batch as it is read, so a stream "
                "reads it as with depth=0, and a fan's read-ahead moves gradient-accumulation "
                "steps; to read ahead safely, use aprefetch.adopt(loader) instead",
                stacklevel=3,
            )


def warn_of_coroutines(cause: str) -> None:
    warnings.warn(
        f"{cause}, which a stream does not await; aprefetch.DataLoader reads an async dataset, "
        "many samples at once",
        RuntimeWarning,
        stacklevel=4,
    )


class StreamKeywords(TypedDict, total=False):
    """For type checkers: the options of `stream` that do not change the type of a batch."""

    depth: int
    max_bytes: int | None
    copy_streams: int
    keep_on_host: Collection[str | int]
    snapshot: bool | None
    pin: bool
    timeout: float | None
    checkpoint: bool
    pack: bool
    restart: bool | None
    after_error: AfterError
    own_loop: bool
