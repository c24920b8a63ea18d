"""Order work across CUDA streams and threads, without making a consumer's thread wait."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .._batch.tensors import dense_parts


def record(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # any other kind spins a core in synchronize()
    event.record(stream)
    return event


def one_per_storage(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the fewest tensors on which `record_stream` covers the CUDA memory of these."""
    parts = (part for tensor in tensors if tensor.is_cuda for part in dense_parts(tensor))
    return list({part.untyped_storage().data_ptr(): part for part in parts}.values())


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
    """Follows one batch on the device: copied, then delivered, then done with."""

    def __init__(self, stream: torch.cuda.Stream, tensors: list[Tensor]) -> None:
        self._device = stream.device
        self._copied = record(stream)
        self._tensors = tensors

    def deliver(self) -> None:
        """Make the batch safe on the current stream."""
        self._consumer = torch.cuda.current_stream(self._device)
        self._copied.wait(self._consumer)
        for tensor in self._tensors:
            if tensor.device == self._device:
                tensor.record_stream(self._consumer)
        self._tensors = []

    def release(self) -> None:
        """Mark the point at which the consumer asked for more."""
        self._used = record(self._consumer)

    def wait_until_copied(self) -> None:
        self._copied.synchronize()

    def wait_until_used(self) -> None:
        self._used.synchronize()
