"""Order work across CUDA streams and threads, without making a consumer's thread wait."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .._batch.tensors import dense_parts
from .forks import protect


class Event:
    """A CUDA event that no forked child frees.

    It is a wrapper because torch 2.11 leaves weak references to its own events dangling.
    """

    __slots__ = ("_event", "__weakref__")

    def __init__(self, timed: bool) -> None:
        # Unless it is blocking, an event spins a core in synchronize().
        self._event = torch.cuda.Event(enable_timing=timed, blocking=True)
        protect(self)

    def record(self, stream: torch.cuda.Stream) -> None:
        self._event.record(stream)

    def wait(self, stream: torch.cuda.Stream) -> None:
        self._event.wait(stream)

    def query(self) -> bool:
        return bool(self._event.query())

    def synchronize(self) -> None:
        self._event.synchronize()

    def elapsed_time(self, end: "Event") -> float:
        return float(self._event.elapsed_time(end._event))


_spare: defaultdict[torch.device, deque[Event]] = defaultdict(lambda: deque(maxlen=64))


def record(stream: torch.cuda.Stream, *, timed: bool = False) -> Event:
    try:
        event = Event(timed) if timed else _spare[stream.device].pop()
    except IndexError:
        event = Event(timed)
    event.record(stream)
    return event


def recycle(event: Event, device: torch.device) -> None:
    """Take back an event that has completed, and is not timed."""
    _spare[device].append(event)


def one_per_storage(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the fewest tensors on which `record_stream` covers the CUDA memory of these."""
    found = {}
    for tensor in tensors:
        for part in dense_parts(tensor) if tensor.is_cuda else ():
            protect(storage := part.untyped_storage())
            found[storage.data_ptr()] = part
    return list(found.values())


def current_streams(tensors: Iterable[Tensor]) -> list[torch.cuda.Stream]:
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    return [torch.cuda.current_stream(device) for device in devices]


@contextlib.contextmanager
def made_current(streams: Iterable[torch.cuda.Stream]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stack.enter_context(torch.cuda.stream(stream))
        yield


class Handover:
    """CUDA tensors on their way from the current streams to those of another thread."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = one_per_storage(tensors)
        self._events = {s.device: record(s) for s in current_streams(self._tensors)}

    def accept(self) -> None:
        """Make the tensors safe to use on this thread's current streams."""
        for device, event in self._events.items():
            event.wait(torch.cuda.current_stream(device))
        for tensor in self._tensors:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


class Fence:
    """Follows one batch on the device: copied, transformed, delivered, then done with."""

    def __init__(
        self, stream: torch.cuda.Stream, tensors: list[Tensor], copied: Event | None
    ) -> None:
        """`copied` is where the copies ended, if a transform has followed them."""
        self._device = device = stream.device
        self.ready = record(stream, timed=copied is not None)
        self._copied = copied or self.ready
        self._reusable = [] if copied else [self.ready]
        self._tensors = [tensor for tensor in tensors if tensor.device == device]
        strays = len(tensors) > len(self._tensors)
        self._elsewhere = Handover(t for t in tensors if t.device != device) if strays else None

    def accept(self) -> None:
        """Make the batch safe on the current stream."""
        self._consumer = torch.cuda.current_stream(self._device)
        self.ready.wait(self._consumer)
        for tensor in self._tensors:
            tensor.record_stream(self._consumer)
        if self._elsewhere is not None:
            self._elsewhere.accept()
        self._tensors, self._elsewhere = [], None

    def release(self) -> None:
        """Mark the point at which the consumer asked for more."""
        self._used = record(self._consumer)
        self._reusable.append(self._used)

    def wait_until_copied(self) -> None:
        self._copied.synchronize()

    def wait_until_transformed(self) -> None:
        if self.ready is not self._copied:
            self.ready.synchronize()

    def wait_until_used(self) -> None:
        self._used.synchronize()

    def retire(self) -> None:
        """Give up the events, which have all completed."""
        while self._reusable:
            recycle(self._reusable.pop(), self._device)
