"""The options of a stream or fan-out, and their checking."""

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeAlias, TypedDict

from .. import _checks
from .._frameworks import accelerate
from .._sources.traits import is_async_dataset, is_stock_loader

Mode: TypeAlias = Literal["round_robin", "first_free", "broadcast", "split"]
AfterError: TypeAlias = Literal["stop", "continue"]

AWAIT_REMEDY = (
    "which a stream does not await; aprefetch.DataLoader reads an async dataset, many samples at "
    "once"
)
_MOST_COPY_STREAMS = 32  # the size of PyTorch's pool


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamOptions:
    """The keywords of `stream`, with their defaults. `stream` describes them."""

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
    after_error: AfterError = "continue"
    own_loop: bool = False
    force_overlap: bool = False
    sharded: bool = False


class StreamKeywords(TypedDict, total=False):
    """The same for type checkers, less `transform`, which changes the type of a batch."""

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
    force_overlap: bool
    sharded: bool


KEYWORDS = inspect.signature(StreamOptions).parameters


@dataclass(frozen=True, slots=True, kw_only=True)
class Options(StreamOptions):
    """With those that only a fan or a DataLoader sets."""

    mode: Mode = "round_robin"
    drop_last: bool = False
    keeps_arrays: bool = False  # on the CPU, as a DataLoader does

    def checked(self) -> "Options":
        """Refuse wrong values, and return the options in their plain types."""
        _checks.sync_function("transform", self.transform)
        _checks.one_of("after_error", self.after_error, ("stop", "continue"))
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool or (field.type == bool | None and value is not None):
                _checks.flag(field.name, value)
        max_bytes, timeout, streams = self.max_bytes, self.timeout, self.copy_streams
        return replace(
            self,
            depth=_checks.whole_number("depth", self.depth, 0),
            max_bytes=_checks.whole_number_or_none("max_bytes", max_bytes, 1),
            copy_streams=_checks.whole_number("copy_streams", streams, 1, _MOST_COPY_STREAMS),
            keep_on_host=_checks.keys("keep_on_host", self.keep_on_host),
            timeout=None if timeout is None else _checks.seconds("timeout", timeout, zero_ok=False),
        )

    def check_against(self, source: Any) -> None:
        has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        if self.checkpoint and not has_state:
            raise TypeError(
                "checkpoint=True needs a source with state_dict() and load_state_dict(), which "
                f"{type(source).__name__} lacks; aprefetch.DataLoader and torchdata's "
                "StatefulDataLoader have them, and so does an inner stream with checkpoint=True"
            )
        if is_stock_loader(source) and is_async_dataset(source.dataset):
            raise TypeError(f"the loader's dataset returns coroutines, {AWAIT_REMEDY}")
        if self.depth and accelerate.is_prepared(source):
            warnings.warn(
                "a loader prepared by Accelerate flags its last batch as it is read, so a stream "
                "reads it as with depth=0; to read ahead, use aprefetch.adopt(loader) instead",
                stacklevel=3,
            )


def options_for(caller: str, given: Mapping[str, Any], **own: Any) -> Options:
    for name in given.keys() - KEYWORDS.keys():
        raise TypeError(f"{caller}() has no option {name!r}; it takes {', '.join(KEYWORDS)}")
    return Options(**given, **own).checked()
