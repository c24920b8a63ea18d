"""`stream`: a fan-out to one device."""

from collections.abc import AsyncIterable, Callable, Collection, Iterable
from typing import Any, Generic, TypeVar, overload

import torch

from . import _checks
from ._device.resolve import DeviceLike, resolve_device
from ._iterators import AsyncBatchIterator, BatchIterator, require_sync
from ._passes import Passes
from ._runtime.cursor import Cursor
from ._runtime.feed import Feed, Keeper
from ._runtime.options import Options
from ._stats import Stats, summarize

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)


class Stream(Passes, Generic[T_co]):
    """Batches, prefetched onto a device. Each `async for`, or plain `for`, is one pass."""

    def __init__(self, keeper: Keeper, member: int = 0) -> None:
        super().__init__(keeper)
        self._member = member

    @property
    def device(self) -> torch.device:
        return self._keeper.feed.ports[self._member].mover.device

    def __len__(self) -> int:
        return len(self.source)

    def __bool__(self) -> bool:
        return True  # or `if stream:` would ask for a length that the source may not have

    def __iter__(self) -> BatchIterator[T_co]:
        require_sync(self.source)
        return BatchIterator(self._keeper, Cursor(self._keeper.feed, [self._member]))

    def __aiter__(self) -> AsyncBatchIterator[T_co]:
        return AsyncBatchIterator(self._keeper, Cursor(self._keeper.feed, [self._member]))

    def __repr__(self) -> str:
        return f"<aprefetch.Stream of {type(self.source).__name__} to {self.device}>"

    def stats(self) -> Stats:
        """Say how the current or last pass has gone, and what would make it faster."""
        return summarize(self._keeper.feed, self._member)


@overload
def stream(
    source: Iterable[T] | AsyncIterable[T],
    device: DeviceLike = None,
    *,
    depth: int = ...,
    max_bytes: int | None = ...,
    copy_streams: int = ...,
    transform: None = None,
    keep_on_host: Collection[str | int] = ...,
    snapshot: bool | None = ...,
    pin: bool = ...,
    timeout: float | None = ...,
    checkpoint: bool = ...,
) -> Stream[T]: ...


@overload
def stream(
    source: Iterable[T] | AsyncIterable[T],
    device: DeviceLike = None,
    *,
    depth: int = ...,
    max_bytes: int | None = ...,
    copy_streams: int = ...,
    transform: Callable[[T], U],
    keep_on_host: Collection[str | int] = ...,
    snapshot: bool | None = ...,
    pin: bool = ...,
    timeout: float | None = ...,
    checkpoint: bool = ...,
) -> Stream[U]: ...


def stream(
    source: Iterable[Any] | AsyncIterable[Any],
    device: DeviceLike = None,
    *,
    depth: int = 8,
    max_bytes: int | None = 512 * 2**20,
    copy_streams: int = 2,
    transform: Callable[[Any], Any] | None = None,
    keep_on_host: Collection[str | int] = (),
    snapshot: bool | None = None,
    pin: bool = True,
    timeout: float | None = None,
    checkpoint: bool = False,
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
    """
    options = Options(
        depth=depth,
        max_bytes=max_bytes,
        copy_streams=copy_streams,
        transform=transform,
        keep_on_host=keep_on_host,
        snapshot=snapshot,
        pin=pin,
        timeout=timeout,
        checkpoint=checkpoint,
    )
    options = _checks.stream_options(source, options)
    return Stream(Keeper(Feed(source, [resolve_device(device)], options)))
