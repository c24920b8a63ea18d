"""What lets one test run on a GPU and on the stand-in."""

import functools

import pytest
import torch

import standin
from aprefetch._device import cuda
from aprefetch._device.cuda import _copy_stream

ALL_DEVICES = [torch.device("cuda", i % max(torch.cuda.device_count(), 1)) for i in range(4)]
DEVICE = ALL_DEVICES[1]  # not GPU 0 where there is a choice, since every new thread starts there
standin_only = pytest.mark.skipif(not standin.ACTIVE, reason="needs the stand-in's probes")


def work_on(tensor, seconds):
    """Keep the current stream busy for a while, as a kernel that reads `tensor` would."""
    if standin.ACTIVE:
        standin.kernel(tensor, seconds=seconds)
    else:
        with torch.cuda.device(tensor.device):
            torch.cuda._sleep(int(seconds * _cycles_per_second()))


@functools.cache
def _cycles_per_second():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):  # the first round warms up
        start.record()
        torch.cuda._sleep(10**8)
        end.record()
        end.synchronize()
    return 10**8 / start.elapsed_time(end) * 1e3


def slow_copies(bytes_per_second=2e8):
    """Keep copies in flight long enough for a missing wait to show, until the test ends."""
    if standin.ACTIVE:
        standin.configure(bandwidth=bytes_per_second)
    elif bytes_per_second:
        delay_copy_streams(max(2**18 / bytes_per_second, 0.005))


def delay_copy_streams(seconds):
    """Queue real work ahead of each batch's copies, as a GPU's bus cannot be slowed down."""

    def busy_stream(device, number):
        chosen = _copy_stream(device, number)
        with torch.cuda.stream(chosen):
            work_on(torch.empty(0, device=device), seconds)
        return chosen

    if not standin.ACTIVE:
        _cycles_per_second()  # this waits for the device, so not on the transfer thread
    cuda._copy_stream = busy_stream


def full_speed():
    cuda._copy_stream = _copy_stream
    if standin.ACTIVE:
        standin.configure()


def synchronize_all():
    used = standin.contexts() if standin.ACTIVE else {device.index for device in ALL_DEVICES}
    for index in used:
        torch.cuda.synchronize(index)


class Sink:
    """A consumer that never synchronises: it copies batch `i` into row `i`, and reads them last."""

    def __init__(self, count, size, device=DEVICE):
        self._rows = torch.empty(count, size, device=device)
        self._count = 0

    def add(self, batch, seconds=0.001):
        assert batch.device == self._rows.device
        work_on(batch, seconds)
        self._rows[self._count].copy_(batch)
        self._count += 1

    def numbers(self):
        synchronize_all()
        rows = self._rows[: self._count].cpu()
        assert (rows == rows[:, :1]).all()
        return rows[:, 0].tolist()


def numbered(count, size):
    return [torch.full((size,), float(number)) for number in range(count)]


def copies(calls, direction):
    return [c for c in calls if c.name == "cudaMemcpyAsync" and c.detail == direction]
