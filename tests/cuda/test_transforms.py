"""What a transform may read and return on CUDA, and how its time is counted."""

import functools
import threading
import types

import numpy as np
import pytest
import torch
from torch.utils.dlpack import to_dlpack

import standin
from aprefetch import Normalize, stream

from ..helpers import PATIENCE
from .gpu import (
    ALL_DEVICES,
    DEVICE,
    Sink,
    delay_copy_streams,
    numbered,
    standin_only,
    synchronize_all,
    work_on,
)

COUNT, SIZE = 24, 2**15


class Slotted:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner


def in_object_array(tensor):
    array = np.empty(1, dtype=object)
    array[0] = [tensor]
    return array


def on_another_tensor(tensor):
    carrier = torch.empty(0)
    carrier.extra = {"x": tensor}
    return carrier


def in_a_cycle(tensor):
    node = types.SimpleNamespace(held=[tensor])
    node.parent = node
    return node


WRAPPERS = {
    "nested objects": (lambda t: Slotted([{"x": Slotted(t)}]), lambda w: w.inner[0]["x"].inner),
    "closure": (lambda t: lambda: t, lambda w: w()),
    "partial": (lambda t: functools.partial(list, [t]), lambda w: w()[0]),
    "set": (lambda t: frozenset([t]), lambda w: next(iter(w))),
    "dict key": (lambda t: {t: 0}, lambda w: next(iter(w))),
    "generator": (lambda t: (each for each in [t]), next),
    "object array": (in_object_array, lambda w: w[0][0]),
    "tensor attribute": (on_another_tensor, lambda w: w.extra["x"]),
    "cycle": (in_a_cycle, lambda w: w.held.pop()),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_new_tensor_is_safe_however_it_is_wrapped(kind):
    wrap, unwrap = WRAPPERS[kind]
    sink = Sink(COUNT, SIZE)
    for batch in stream(numbered(COUNT, SIZE), transform=lambda batch: wrap(batch.clone())):
        sink.add(unwrap(batch), 0.005)
    assert sink.numbers() == list(range(COUNT))


@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_a_tensor_that_a_transform_puts_on_another_device_is_safe(device):
    target = ALL_DEVICES[2]

    def elsewhere(number):
        tensor = torch.empty(SIZE, device=target)
        work_on(tensor, 0.002)
        return tensor.copy_(torch.full((SIZE,), float(number)).pin_memory(), non_blocking=True)

    batches = stream(range(COUNT), device, transform=elsewhere)
    with torch.cuda.stream(torch.cuda.Stream(target)):
        sink = Sink(COUNT, SIZE, target)
    iterator = iter(batches)
    first = [next(iterator).cpu()[0].item()]
    with torch.cuda.stream(torch.cuda.Stream(target)):
        for batch in iterator:
            sink.add(batch, 0.005)
    assert first + sink.numbers() == list(range(COUNT))


def test_an_object_that_cannot_be_looked_into_is_refused():
    with pytest.raises(TypeError, match="holds a PyCapsule"):
        list(stream(numbered(1, SIZE), transform=to_dlpack))


def test_a_transfer_thread_that_outlives_its_pass_follows_the_consumers_later_work():
    mean, ones = torch.empty(SIZE, device=DEVICE), torch.ones(SIZE).pin_memory()
    inside, go_on = threading.Event(), threading.Event()

    def transform(number):
        if number == 1:
            inside.set()
            assert go_on.wait(PATIENCE)
        return mean.clone() if number > 1 else None

    batches = stream(iter(range(4)), transform=transform, timeout=0.01, depth=2)
    iterator = iter(batches)
    while not inside.is_set():
        try:
            next(iterator)
        except TimeoutError:
            continue
    iterator = iter(batches)
    work_on(mean, 0.1)
    mean.copy_(ones, non_blocking=True)
    seen = []
    while len(seen) < 2:
        try:
            seen += [batch for batch in [next(iterator)] if batch is not None]
        except TimeoutError:
            go_on.set()
    assert [int(batch.cpu()[0]) for batch in seen] == [1, 1]


@pytest.mark.parametrize("count", [2, 12])  # the device holds all of the first
def test_a_transforms_time_on_the_device_is_the_transforms(count):
    batches = stream(numbered(count, 4), transform=lambda batch: (work_on(batch, 0.05), batch)[1])
    list(batches)
    synchronize_all()
    stats = batches.stats()
    assert stats.transform > 0.04 * count > stats.copy
    assert count == 2 or "The transform is the slowest" in stats.advice


def test_copy_streams_are_never_a_users_stream():
    ours = set(stream(range(4), transform=lambda _: torch.cuda.current_stream(), copy_streams=4))
    theirs = {torch.cuda.Stream(priority=priority) for priority in (0, -1) for _ in range(40)}
    assert len(ours) == 4
    assert not ours & theirs


@standin_only
def test_delayed_copy_streams_hold_the_copies_back():
    delay_copy_streams(PATIENCE / 100)
    (copy_stream,) = stream(numbered(1, 4), transform=lambda _: torch.cuda.current_stream())
    assert not copy_stream.query()


@standin_only
def test_normalize_is_one_kernel_on_a_copy_stream():
    images = torch.full((2, 3, 8, 8), 255, dtype=torch.uint8)
    transform = Normalize([0.5] * 3, [0.25] * 3, channels_last=True)
    with standin.trace() as calls:
        ((got, _),) = stream([(images, 0)], transform=transform)
    assert (got.device, got.dtype, got.stride(1)) == (DEVICE, torch.float32, 1)
    (kernel,) = [call for call in calls if call.name == "kernel"]
    assert not kernel.stream.endswith("/0")
