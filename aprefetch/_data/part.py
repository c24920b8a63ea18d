"""What `Shards`, `mix` and `chunk_tokens` share: the epoch, the state, and how they nest."""

import copy
import inspect
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

from torch.utils.data import IterableDataset

from .. import _checks
from .seat import Seat, Seating

T_co = TypeVar("T_co", covariant=True)

FORMAT, VERSION = "aprefetch.Part", 1


class Samples(Generic[T_co]):
    """One pass over a dataset. `position()` says where it stands, and keeps no file open."""

    def __init__(self, samples: Iterator[T_co], position: Callable[[], Any]) -> None:
        self.samples, self.position = samples, position

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        return next(self.samples)

    def close(self) -> None:
        if isinstance(self.samples, Generator):
            self.samples.close()


class Input(Protocol):
    """A dataset, as the part around it sees it."""

    has_state: bool
    is_exact: bool  # its position is ours: small, cheap to take, and known to be whole
    signature: Any  # of all that gives a position its meaning

    def open(self, seat: Seat, position: Any) -> Samples[Any]: ...
    def epoch(self) -> int: ...
    def set_epoch(self, epoch: int) -> None: ...


class Part(IterableDataset[T_co]):
    """A dataset that is opened for a seat, at its start or at a position."""

    def __init__(self, inputs: Sequence[Input], *settings: Any) -> None:
        self._inputs, self._seating = tuple(inputs), Seating()
        self._signature = f"({', '.join(map(str, [*settings, *(x.signature for x in inputs)]))})"

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass, also in persistent workers and in the datasets inside."""
        self._seating.set_epoch(_checks.whole_number("epoch", epoch, 0, 2**62))
        for each in self._inputs:
            each.set_epoch(epoch)

    def __iter__(self) -> Iterator[T_co]:
        return self.__aprefetch_open__(self._seat(), None)

    def __aprefetch_open__(self, seat: Seat, position: Any) -> Samples[T_co]:
        raise NotImplementedError

    @property
    def __aprefetch_exact__(self) -> str | None:
        """The signature, if the state is known to hold the whole position."""
        is_exact = _iterates_as_ours(self) and all(each.is_exact for each in self._inputs)
        return self._signature if is_exact else None

    def _epoch(self) -> int:
        return max([self._seating.epoch(), *(each.epoch() for each in self._inputs)])

    def _seat(self) -> Seat:
        return self._seating.seat()._replace(epoch=self._epoch())


class PartWithState(Part[T_co]):
    """A part whose inputs all have a state."""

    _loaded: tuple[Seat, Any] | None = None  # for the next pass
    _latest: tuple[Seat, Callable[[], Any]] | None = None
    _passes: tuple[tuple[int, weakref.ref[Any]], ...] = ()  # that may be open, with their processes

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass, also in persistent workers and in the datasets inside."""
        epoch = _checks.whole_number("epoch", epoch, 0)
        if self._loaded is not None and epoch < self._loaded[0].epoch:
            raise ValueError(
                f"set_epoch({epoch}) would discard the state that was loaded, which is from epoch "
                f"{self._loaded[0].epoch}; start your loop at state['epoch']"
            )
        super().set_epoch(epoch)
        self._loaded = self._loaded if self._loaded and self._loaded[0].epoch == epoch else None
        self._latest = self._latest if self._latest and self._latest[0].epoch == epoch else None

    def __iter__(self) -> Iterator[T_co]:
        (seat, position), self._loaded = self._loaded or (self._seat(), None), None
        _check_seat(seat, self._seat())
        opened, signature = self.__aprefetch_open__(seat, position), self._signature
        where = opened.position
        self._latest = seat, where
        self._passes = (*filter(_is_open, self._passes), (os.getpid(), weakref.ref(opened.samples)))
        return Samples(opened.samples, lambda: _state(signature, seat, where()))

    def state_dict(self) -> dict[str, Any]:
        """Return the position of this process's latest pass. A loader saves it for each worker."""
        if self._loaded is not None:
            return _state(self._signature, *self._loaded)
        if any(map(_is_open, self._passes[:-1])):
            raise RuntimeError(
                "an earlier pass over this dataset is still open, so it has no one position; drop "
                "that iterator, or make a dataset for each reader"
            )
        seat, position = self._latest or (self._seat(), lambda: None)
        return _state(self._signature, seat, position())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, in the epoch that it was saved in."""
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            raise ValueError("the state must come from this dataset's own state_dict()")
        if state.get("version") != VERSION or state.keys() != _state("", self._seat(), None).keys():
            raise ValueError("the state is damaged, or a newer release has saved it")
        if state["of"] != self._signature:
            raise ValueError(
                f"the state is from other shards or settings: {state['of']:.300}, not "
                f"{self._signature:.300}; make the dataset as it was"
            )
        seat, (position,) = Seat(*(state[key] for key in Seat._fields)), state["position"]
        if position is None:  # nothing had been read, so it serves any reader
            seat = self._seat()._replace(epoch=seat.epoch)
        _check_seat(seat, self._seat())
        self._loaded = seat, copy.deepcopy(position)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None, "_passes": ()}


class Nested:
    """A part, as the input of another."""

    def __init__(self, part: Part[Any]) -> None:
        self._part, self.signature = part, part._signature
        self.has_state = isinstance(part, PartWithState)
        self.is_exact = part.__aprefetch_exact__ is not None

    @classmethod
    def of(cls, dataset: Any) -> Self | None:
        return cls(dataset) if _iterates_as_ours(dataset) else None

    def open(self, seat: Seat, position: Any) -> Samples[Any]:
        return self._part.__aprefetch_open__(seat, position)

    def epoch(self) -> int:
        return self._part._epoch()

    def set_epoch(self, epoch: int) -> None:
        self._part.set_epoch(epoch)


def _is_open(noted: tuple[int, weakref.ref[Any]]) -> bool:
    pid, samples = noted[0], noted[1]()
    if pid != os.getpid() or samples is None:
        return False
    return inspect.getgeneratorstate(samples) != inspect.GEN_CLOSED


def _iterates_as_ours(dataset: Any) -> bool:
    return getattr(type(dataset), "__iter__", None) in (Part.__iter__, PartWithState.__iter__)


def _state(signature: str, seat: Seat, position: Any) -> dict[str, Any]:
    """What varies in shape is in a tuple, for the sake of `torch.distributed.checkpoint`."""
    fixed = {"format": FORMAT, "version": VERSION, "of": signature}
    return fixed | seat._asdict() | {"position": (position,)}


def _check_seat(saved: Seat, now: Seat) -> None:
    for one, many in (("rank", "ranks"), ("worker", "workers")):
        was, has = (f"{one} {getattr(x, one)} of {getattr(x, many)}" for x in (saved, now))
        if was != has:
            raise ValueError(
                f"the state belongs to {was} {many}, and this is {has}; save the state of the "
                "loader, on each rank, and resume on as many ranks"
            )
