"""`fan_out`: one reading of a source, shared among several devices."""

from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from typing import Any, Generic, Literal, NoReturn, TypeVar, Unpack, overload

from .. import _checks
from .._device.resolve import DeviceLike, resolve_devices
from .._frameworks import accelerate
from .._sources.adapt import adapt
from .._torch_private.dynamo import untraced
from .handle import Handle, NotOffered, WithoutState
from .iterators import AsyncBatchIterator, BatchIterator, sync_iterator
from .options import Mode, StreamKeywords, options_for
from .pipeline import Lifetime, Pipeline
from .rounds import RoundCursor
from .router import ROUTERS
from .stream import Stream

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)


@untraced
class _Member(WithoutState, Stream[T_co]):
    """One device's share of a fan."""

    def __len__(self) -> int:
        return _count_batches(self._pipeline, self._member)

    def __reduce__(self) -> NoReturn:
        raise TypeError("one stream of a fan cannot be copied or pickled; copy the FanOut")

    def _end_pass(self) -> None:
        self._pipeline.leave(self._member)

    def _own_pipeline(self, method: str) -> Pipeline:
        raise NotOffered(f"{method} belongs to the FanOut, not to one of its streams")


@untraced
class _Lockstep(Generic[T_co]):
    """All of a fan's members, read by one loop."""

    def __init__(self, lifetime: Lifetime) -> None:
        self._lifetime = lifetime
        self._members = range(len(lifetime.pipeline.movers))

    def __len__(self) -> int:
        return _count_batches(self._lifetime.pipeline, 0)

    def __iter__(self) -> BatchIterator[tuple[T_co, ...]]:
        return sync_iterator(self._lifetime, self._members, RoundCursor)

    def __aiter__(self) -> AsyncBatchIterator[tuple[T_co, ...]]:
        return AsyncBatchIterator(self._lifetime, self._members, RoundCursor)

    def __reduce__(self) -> NoReturn:
        raise TypeError("lockstep() cannot be copied or pickled; copy the FanOut")


@untraced
class FanOut(Handle, Sequence[Stream[T_co]]):
    """A sequence of `Stream`s, one per device, that share each pass over a source."""

    def __init__(self, lifetime: Lifetime) -> None:
        super().__init__(lifetime)
        members = range(len(lifetime.pipeline.movers))
        self._members: tuple[Stream[T_co], ...] = tuple(_Member(lifetime, i) for i in members)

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
        return _Lockstep(self._lifetime)


class _FanOutWithoutState(WithoutState, FanOut[T_co]):
    """A fan made without `checkpoint=True`."""


def _count_batches(pipeline: Pipeline, member: int) -> int:
    options, total, members = pipeline.options, len(pipeline.source.value), len(pipeline.movers)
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


@untraced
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
    if "depth" in options:
        _checks.whole_number("depth", options["depth"], 1)
    if mode == "first_free" and options.get("checkpoint"):
        raise ValueError(
            "checkpoint=True cannot go with mode='first_free', which delivers out of order; "
            "use mode='round_robin'"
        )
    checked = options_for("fan_out", options, mode=mode, drop_last=drop_last)
    adapter = adapt(source, pack=checked.pack)
    if accelerate.is_prepared(source):
        raise TypeError(
            "a fan reads ahead, which would move the gradient-accumulation steps of a loader that "
            "Accelerate has prepared; give fan_out the loader from before prepare()"
        )
    checked.check_against(source)
    kind = FanOut if checked.checkpoint else _FanOutWithoutState
    return kind(Lifetime(Pipeline(adapter, resolve_devices(devices), checked)))
