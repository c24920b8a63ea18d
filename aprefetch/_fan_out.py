"""`fan_out`: one reading of a source, shared among several devices."""

from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from typing import Any, Generic, Literal, TypeVar, Unpack, overload

from . import _checks
from ._device.resolve import DeviceLike, resolve_devices
from ._iterators import AsyncBatchIterator, BatchIterator, require_sync
from ._passes import Passes
from ._runtime.cursor import RoundCursor
from ._runtime.feed import Feed, Keeper
from ._runtime.options import Mode, Options, StreamKeywords
from ._runtime.router import ROUTERS
from ._runtime.threads import Job
from ._stream import Stream

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)


class _Member(Stream[T_co]):
    def __len__(self) -> int:
        return _count_batches(self._keeper.feed, self._member)

    def _end_pass(self) -> list[Job]:
        return self._keeper.feed.leave_as(self._member)

    def _own_feed(self, method: str) -> Feed:
        raise RuntimeError(f"{method} belongs to the FanOut, not to one of its streams")


class _Lockstep(Generic[T_co]):
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper

    def __len__(self) -> int:
        return _count_batches(self._keeper.feed, 0)

    def __iter__(self) -> BatchIterator[tuple[T_co, ...]]:
        require_sync(self._keeper.feed.source)
        return BatchIterator(self._keeper, self._cursor())

    def __aiter__(self) -> AsyncBatchIterator[tuple[T_co, ...]]:
        return AsyncBatchIterator(self._keeper, self._cursor())

    def _cursor(self) -> RoundCursor:
        return RoundCursor(self._keeper.feed, range(len(self._keeper.feed.ports)))


class FanOut(Passes, Sequence[Stream[T_co]]):
    """A sequence of `Stream`s, one per device, that share each pass over a source."""

    def __init__(self, keeper: Keeper) -> None:
        super().__init__(keeper)
        members = range(len(keeper.feed.ports))
        self._members: tuple[Stream[T_co], ...] = tuple(_Member(keeper, i) for i in members)

    def __len__(self) -> int:
        return len(self._members)

    @overload
    def __getitem__(self, index: int) -> Stream[T_co]: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Stream[T_co]]: ...

    def __getitem__(self, index: int | slice) -> Stream[T_co] | Sequence[Stream[T_co]]:
        return self._members[index]

    def __repr__(self) -> str:
        devices = ", ".join(str(member.device) for member in self)
        return f"<aprefetch.FanOut of {type(self.source).__name__} to {devices}>"

    def lockstep(self) -> _Lockstep[T_co]:
        """Give `for` or `async for` one tuple per round, with None where a last round is short."""
        return _Lockstep(self._keeper)


def _count_batches(feed: Feed, member: int) -> int:
    options, total, members = feed.options, len(feed.source), len(feed.ports)
    if options.mode == "first_free":
        raise TypeError("with mode='first_free', a member's share is not known in advance")
    if options.mode == "round_robin":
        return total // members if options.drop_last else len(range(member, total, members))
    return total


@overload
def fan_out(
    source: Iterable[T] | AsyncIterable[T],
    devices: Sequence[DeviceLike] | Literal["all"],
    *,
    mode: Mode = ...,
    drop_last: bool = ...,
    transform: None = None,
    **options: Unpack[StreamKeywords],
) -> FanOut[T]: ...


@overload
def fan_out(
    source: Iterable[T] | AsyncIterable[T],
    devices: Sequence[DeviceLike] | Literal["all"],
    *,
    mode: Mode = ...,
    drop_last: bool = ...,
    transform: Callable[[T], U],
    **options: Unpack[StreamKeywords],
) -> FanOut[U]: ...


def fan_out(
    source: Iterable[Any] | AsyncIterable[Any],
    devices: Sequence[DeviceLike] | Literal["all"],
    *,
    mode: Mode = "round_robin",
    drop_last: bool = False,
    **options: Any,
) -> FanOut[Any]:
    """Read `source` once per pass, and feed one `Stream` per device.

    Args:
        source: A DataLoader, or any other sync or async iterable.
        devices: A list, in which a device may repeat, or "all": every CUDA device, else one CPU.
        mode: Each batch goes to the next device ("round_robin"), to one with room ("first_free"),
            to all ("broadcast"), or to all, cut into rows ("split").
        drop_last: Drop an incomplete last round, or a batch with fewer rows than devices.
        **options: Those of `stream`. `depth` and `max_bytes` hold per device.
    """
    _checks.one_of("mode", mode, ROUTERS)
    _checks.flag("drop_last", drop_last)
    known = ["transform", *StreamKeywords.__annotations__]
    for name in options.keys() - known:
        raise TypeError(f"fan_out() has no option {name!r}; it takes {', '.join(known)}")
    if "depth" in options:
        _checks.whole_number("depth", options["depth"], 1)
    if mode == "first_free" and options.get("checkpoint"):
        raise ValueError(
            "checkpoint=True cannot go with mode='first_free', which delivers out of order; "
            "use mode='round_robin'"
        )
    checked = _checks.stream_options(source, Options(mode=mode, drop_last=drop_last, **options))
    return FanOut(Keeper(Feed(source, resolve_devices(devices), checked)))
