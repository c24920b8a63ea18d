"""What lets one test run on a GPU and on the stand-in."""

import functools

import pytest
import torch

from .. import standin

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
    """On the stand-in, keep copies in flight long enough for a missing wait to show."""
    if standin.ACTIVE:
        standin.configure(bandwidth=bytes_per_second)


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
