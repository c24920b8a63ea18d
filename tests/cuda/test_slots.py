"""Copies to the GPU straight from the workers' slots, and the memory that is pinned for it."""

import gc
import random
import types
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import standin
from aprefetch import fan_out, stream
from aprefetch._batch.tree import flatten
from aprefetch._device.cuda import make_mover
from aprefetch._device.pinned import Pinner
from aprefetch._transport.receiver import Receiver, for_gpu
from aprefetch._transport.sender import Sender

from ..helpers import refilled, run_python, script, wait_until_clean
from ..readers import LARGE, Filled, our_loader, through_stream
from .gpu import ALL_DEVICES, DEVICE, Sink, copies, slow_copies, standin_only, synchronize_all

GPU_READERS = pytest.mark.parametrize("read", [through_stream, our_loader])


def read_all(batches, count, size=LARGE):
    sink = Sink(count, size)
    for images, _ in batches:
        sink.add(images[0])
    return sink.numbers()


@GPU_READERS
@pytest.mark.parametrize("pin_memory", [False, True])
def test_a_slot_comes_back_only_after_its_copy(read, pin_memory):
    slow_copies(5e7)
    assert read_all(read(Filled(60), DEVICE, pin_memory=pin_memory), 60) == list(range(60))


def test_a_slot_is_leased_until_its_copy_has_ended():
    mover, sender = make_mover(DEVICE, copy_streams=1, pin=True), Sender()
    batch = Receiver(sender.pid).unpack(sender.pack([torch.ones(LARGE)]), to_gpu=True)
    lease = weakref.ref(for_gpu[batch[0].data_ptr()])
    with mover.settings_restored():
        mover.move(mover.stage(batch, flatten(batch), snapshot=False, shared=False))
    del batch
    assert lease() is not None
    mover.finish()
    assert lease() is None


@standin_only
@GPU_READERS
@pytest.mark.parametrize("pin_memory", [False, True])
def test_slots_are_registered_once_and_nothing_is_staged(read, pin_memory):
    batches = read(Filled(100), DEVICE, pin_memory=pin_memory, persistent_workers=True)
    with standin.trace() as calls:
        for _ in range(2):
            read_all(batches, 100)
    registered = [call for call in calls if call.name == "cudaHostRegister"]
    assert 0 < len(registered) <= 20
    assert not [c for c in calls if c.name == "cudaHostAlloc" and c.nbytes >= LARGE]
    assert len([c for c in copies(calls, "pinned>device") if c.nbytes == 4 * LARGE]) == 200
    assert len([call for call in calls if call.name.startswith("cudaEventCreate")]) <= 40
    assert batches.stats().pinned_bytes >= sum(call.nbytes for call in registered)
    del batches
    gc.collect()


@standin_only
@GPU_READERS
def test_batches_are_staged_if_registering_fails(read):
    standin.configure(bandwidth=2e8, registering_fails=True)
    assert read_all(read(Filled(20), DEVICE), 20) == list(range(20))


def in_a_namespace(samples):
    images, labels = default_collate(samples)
    return (images, types.SimpleNamespace(images=images + 0)) if labels[0] >= 20 else (images, None)


@pytest.mark.filterwarnings("ignore:.*on the host")
@pytest.mark.parametrize("how", ["plain loop", "cpu stream", "keep_on_host", "fan", "hidden"])
def test_a_user_never_gets_a_registered_slot(how):
    collate_fn = in_a_namespace if how == "hidden" else None
    loader = DataLoader(Filled(40), num_workers=1, persistent_workers=True, collate_fn=collate_fn)
    for _ in stream(loader, DEVICE):
        pass
    on_host = {
        "plain loop": lambda: (x for x, _ in loader),
        "cpu stream": lambda: (x for x, _ in stream(loader, "cpu")),
        "keep_on_host": lambda: (x for x, _ in stream(loader, DEVICE, keep_on_host=[0])),
        "fan": lambda: (x for _, (x, _) in fan_out(loader, [DEVICE, "cpu"]).lockstep()),
        "hidden": lambda: (box.images for _, box in stream(loader, DEVICE) if box),
    }[how]()
    slow_copies(5e7)
    sink = Sink(40, LARGE)
    for images in on_host:
        sink.add(images.to(DEVICE, non_blocking=True)[0])
    expected = {"fan": range(1, 40, 2), "hidden": range(20, 40)}.get(how, range(40))
    assert sink.numbers() == list(expected)


@pytest.mark.filterwarnings("ignore:.*on the host")
def test_a_tensor_hidden_in_an_object_is_never_in_a_registered_slot():
    loader = DataLoader(Filled(40), num_workers=1, collate_fn=in_a_namespace)
    boxes = (box for _, box in stream(loader, DEVICE, depth=1) if box)
    assert [box.images.is_pinned() for box in boxes] == [False] * 20


def test_registered_memory_is_not_copy_on_write():
    pinned = Pinner(DEVICE).empty(LARGE, torch.float32)
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= pinned.data_ptr() < end:
            access = line.split()[1]
    assert access == "rw-s"


@standin_only
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_of_varying_size_register_nothing_once_warm(workers):
    sizes = random.Random(0)
    dataset = Filled(200, lambda _: sizes.randrange(LARGE // 2, 6 * LARGE))
    loader = DataLoader(dataset, num_workers=workers, persistent_workers=bool(workers))
    batches = stream(loader, DEVICE, depth=2)
    with standin.trace() as calls:
        for _ in range(3):
            for _ in batches:
                pass
    assert 0 < [call.name for call in calls].count("cudaHostRegister") <= 30


def test_a_plain_loop_still_gets_pinned_batches_from_workers_that_a_stream_started():
    loader = DataLoader(Filled(6), num_workers=1, persistent_workers=True, pin_memory=True)
    read_all(stream(loader, DEVICE), 6)
    assert all(images.is_pinned() for images, _ in loader)


@standin_only
def test_slots_are_unregistered_when_their_workers_go():
    gc.collect()
    wait_until_clean()
    with standin.trace() as calls:
        read_all(through_stream(Filled(20), DEVICE), 20)
        synchronize_all()
        wait_until_clean()
    names = [call.name for call in calls]
    assert names.count("cudaHostUnregister") == names.count("cudaHostRegister") > 0


def test_a_staging_buffer_is_reused_only_after_its_copy():
    slow_copies(5e7)
    sink = Sink(40, LARGE)
    for batch in stream(refilled(40, LARGE), DEVICE, depth=2):
        sink.add(batch)
    assert sink.numbers() == list(range(40))


@pytest.mark.parametrize("snapshot", [True, False])
def test_pinned_memory_is_close_to_the_bytes_in_flight(snapshot):
    code = f"""
    import torch, aprefetch
    from tests.cuda.gpu import DEVICE, work_on
    batch = torch.zeros(2**20 + 1000)  # just over a power of two
    limit = 8 * batch.nbytes
    batches = aprefetch.stream([batch] * 60, DEVICE, max_bytes=limit, snapshot={snapshot})
    for moved in batches:
        work_on(moved, 0.005)
    stats = batches.stats()
    assert not torch.cuda.host_memory_stats()["allocated_bytes.peak"]
    being_copied = 4 * batch.nbytes  # copy_streams + 2
    print(stats.pinned_bytes / (stats.peak_bytes + being_copied))
    """
    assert 0 < float(run_python(*script(code))) <= 1.25


def test_our_loader_resolves_its_device_at_each_pass_and_follows_deliveries():
    loader = our_loader(Filled(9), "cuda", keep_on_host=[1], transform=lambda batch: batch[::-1])
    for device in ALL_DEVICES[:2]:
        with torch.cuda.device(device):
            index, image = next(iter(loader))
        assert (index.device.type, image.device) == ("cpu", device)
        assert loader.state_dict()["batch"] == 1


def test_our_loader_pins_for_the_cpu_and_feeds_a_stream():
    loader = our_loader(Filled(9), pin_memory=True, persistent_workers=True)
    assert read_all(stream(loader, DEVICE), 9) == list(range(9))
    assert [(x.is_pinned(), int(x[0, 0])) for x, _ in loader] == [(True, n) for n in range(9)]
