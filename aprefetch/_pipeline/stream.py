"""`stream`: a fan-out to one device."""

import inspect
from collections.abc import AsyncIterable, Callable, Iterable
from dataclasses import replace
from typing import Any, Generic, TypeVar, Unpack, overload

import torch
from torch.utils.data import DataLoader

from .. import _checks
from .._device.resolve import DeviceLike, resolve_device
from .._frameworks import accelerate
from .._observe.stats import Stats, summarize
from .._sources.adapt import adapt
from .._sources.sharding import refuse_if_unsharded
from .._sources.source import Source
from .._torch_private.dynamo import untraced
from .cursor import Cursor
from .first_free import FirstFreeCursor
from .handle import Handle, WithoutState
from .iterators import AsyncBatchIterator, BatchIterator, sync_iterator
from .nested import StreamSource
from .options import KEYWORDS, StreamKeywords, options_for
from .pipeline import Lifetime, Pipeline
from .steps import OpenEpoch, Steps

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)
_LOADER_ATTRIBUTES = set(inspect.signature(DataLoader).parameters) - {"shuffle"}


@untraced
class Stream(Handle, Generic[T_co]):
    """Batches, prefetched onto a device. Each `async for`, or plain `for`, is one pass."""

    def __init__(self, lifetime: Lifetime, member: int = 0) -> None:
        super().__init__(lifetime)
        self._member = member
        self._epoch = OpenEpoch()
        self._cursor = FirstFreeCursor if self._pipeline.options.mode == "first_free" else Cursor

    @property
    def device(self) -> torch.device:
        """Where the batches are delivered."""
        return self._pipeline.movers[self._member].device

    def __len__(self) -> int:
        return len(self.source)

    def __bool__(self) -> bool:
        return True  # or `if stream:` would ask for a length that the source may not have

    def __iter__(self) -> BatchIterator[T_co]:
        self._check_sharding()
        return sync_iterator(self._lifetime, [self._member], self._cursor)

    def __aiter__(self) -> AsyncBatchIterator[T_co]:
        self._check_sharding()
        return AsyncBatchIterator(self._lifetime, [self._member], self._cursor)

    def __repr__(self) -> str:
        return f"<aprefetch.Stream of {type(self.source).__name__} to {self.device}>"

    def __getattr__(self, name: str) -> Any:
        """Offer the source's loader attributes and `set_epoch`, where it has them."""
        if name == "collate_fn" and self._pipeline.options.transform and accelerate.is_rebuilding():
            options = {"transform": self._pipeline.options.transform}
            return accelerate.Withheld(self.source.collate_fn, options, ["transform"])
        if name in _LOADER_ATTRIBUTES:
            return getattr(self._own_pipeline(name).source.value, name)
        if name == "set_epoch" and self._own_pipeline(name).has_epochs():
            return self._set_epoch
        return self.__getattribute__(name)  # which fails again, and says why

    def steps(self, stop: int | None = None) -> Steps[T_co]:
        """Give `for` or `async for` `(step, batch)` across epochs, until the step `stop`.

        It calls `set_epoch` between epochs, and counts on from a loaded state or an earlier call.
        """
        stop = None if stop is None else _checks.whole_number("stop", stop, 0)
        self._own_pipeline("steps()")
        self._check_sharding()
        return Steps(self, self._lifetime, self._epoch, stop)

    def _check_sharding(self) -> None:
        self._pipeline.source.before_pass()
        source = self.source
        if not (self._pipeline.options.sharded or self._pipeline.source.is_shared):
            source._check_sharding() if isinstance(source, Stream) else refuse_if_unsharded(source)

    def _set_epoch(self, epoch: int) -> None:
        self._pipeline.set_epoch(_checks.whole_number("epoch", epoch, 0))

    def stats(self) -> Stats:
        """Say how the current or last pass has gone, and what would make it faster."""
        pipeline = self._pipeline
        lane = pipeline.latest.lanes[self._member]
        doomed = lane.queue.held() if lane.is_dropping() else 0
        in_fan = len(pipeline.movers) > 1
        held = pipeline.latest.held_back()
        return summarize(lane.meter, pipeline.source, pipeline.options, held, in_fan, doomed)

    def __aprefetch_source__(self) -> Source:
        return StreamSource(self, self._pipeline)


@untraced
class _StreamWithoutState(WithoutState, Stream[T_co]):
    """A stream made without `checkpoint=True`."""


class _PreparedStream(_StreamWithoutState[T_co]):
    """Poses as the prepared loader that it reads, so that Accelerate can skip its first batches."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.source)

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict", "set_epoch", "collate_fn", "_pipeline"):
            return super().__getattr__(name)
        return getattr(self.source, name)


@overload
def stream(
    source: Iterable[T] | AsyncIterable[T],
    device: DeviceLike = None,
    *,
    transform: None = None,
    **options: Unpack[StreamKeywords],
) -> Stream[T]: ...


@overload
def stream(
    source: Iterable[T] | AsyncIterable[T],
    device: DeviceLike = None,
    *,
    transform: Callable[[T], U],
    **options: Unpack[StreamKeywords],
) -> Stream[U]: ...


@untraced
def stream(
    source: Iterable[Any] | AsyncIterable[Any],
    device: DeviceLike = None,
    **options: Any,
) -> Stream[Any]:
    """Read `source` ahead, off the event loop, and deliver its batches on `device`.

    Args:
        source: A DataLoader, or any other sync or async iterable.
        device: None is the current CUDA device, else the CPU.
        depth: Most batches taken from the source and not yet delivered.
        max_bytes: No fetch starts while undelivered batches hold this many bytes.
        copy_streams: CUDA streams to rotate over. Two more batches than this may be on the device.
        transform: Runs on each moved batch, on the transfer thread and copy stream, with grad off.
        keep_on_host: Top-level keys, field names or positions that stay on the CPU.
        snapshot: Copy each batch before the source advances. None does unless it is known fresh.
        pin: False uses no pinned memory.
        timeout: Seconds to wait for one batch before `Stalled`, after which the pass goes on.
        checkpoint: Follow the source's state, for `state_dict()`.
        pack: A DataLoader's workers send their batches through reusable shared memory.
        restart: After an early end, True calls `iter()` again, and False goes on with the batches
            read ahead. None does what the source is known to need, and otherwise refuses.
        after_error: "stop" ends the pass at an error of a fetch or the transform.
        own_loop: Read an async source on a private loop, which runs while a step blocks yours.
        force_overlap: Run the source and transform beside the step even if they draw from a global
            generator or call a collective.
        sharded: The source gives each rank what it should get, with no help from a framework.
    """
    checked = options_for("stream", options)
    adapter = adapt(source, pack=checked.pack)
    checked.check_against(source)
    kind: type[Stream[Any]] = Stream if checked.checkpoint else _StreamWithoutState
    if accelerate.is_prepared(source):
        checked, kind = replace(checked, depth=0), Stream if checked.checkpoint else _PreparedStream
    return kind(Lifetime(Pipeline(adapter, [resolve_device(device)], checked)))


_signature = inspect.signature(stream)
_parameters = [*list(_signature.parameters.values())[:-1], *KEYWORDS.values()]
vars(stream)["__signature__"] = _signature.replace(parameters=_parameters)  # for help()
