"""`stream` on CUDA: ordering, threads, streams and memory."""

import asyncio
import sys
import threading
import types

import pytest
import torch
from torch.utils.data import DataLoader

import standin
from aprefetch import stream

from ..helpers import collect, numbers, our_threads, refilled, run_python, script
from .gpu import DEVICE, Sink, copies, numbered, slow_copies, standin_only, synchronize_all, work_on

SMALL, LARGE = 256, 2**16  # elements: one is packed, and one travels alone
COUNT = 24
ALL = list(range(COUNT))
sizes = pytest.mark.parametrize("size", [SMALL, LARGE])


def hide(batch):
    return types.SimpleNamespace(tensor=batch.clone())


@sizes
@pytest.mark.parametrize("pin", [True, False])
@pytest.mark.parametrize("transform", [None, torch.clone, hide])
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_consumer_that_never_synchronises_gets_the_right_data(
    on_side_stream, transform, pin, size
):
    slow_copies()
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        sink = Sink(COUNT, size)
        for batch in stream(refilled(COUNT, size), transform=transform, pin=pin):
            sink.add(getattr(batch, "tensor", batch))
    assert sink.numbers() == ALL


@sizes
def test_a_batch_used_after_later_ones_were_asked_for_is_not_reused_early(size):
    sink, kept = Sink(COUNT, size), []
    for batch in stream(numbered(COUNT, size)):
        kept.append(batch)
        if len(kept) == 6:
            while kept:
                sink.add(kept.pop(0), seconds=0.005)
    assert sink.numbers() == ALL


@sizes
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_consumer_may_keep_every_batch(is_async, size):
    async def source():
        for batch in refilled(COUNT, size):
            yield batch

    sink = Sink(COUNT, size)
    for batch in await collect(stream(source() if is_async else refilled(COUNT, size))):
        sink.add(batch)
    assert sink.numbers() == ALL


@sizes
def test_a_pinned_buffer_that_is_refilled_is_snapshotted(size):
    slow_copies()
    buffer, sink = torch.empty(size, pin_memory=True), Sink(COUNT, size)
    for batch in stream(buffer.fill_(number) for number in ALL):
        sink.add(batch)
    assert sink.numbers() == ALL


def test_fresh_pinned_memory_that_pytorch_does_not_track_is_held_until_copied():
    slow_copies()
    sink = Sink(COUNT, LARGE)
    source = (batch.pin_memory().numpy()[1:] for batch in numbered(COUNT, LARGE + 1))
    for batch in stream(source, snapshot=False):
        sink.add(batch)
    assert sink.numbers() == ALL


@pytest.mark.parametrize("snapshot", [True, False])
@pytest.mark.parametrize("source_device", sorted({0, DEVICE.index}))
def test_cuda_tensors_are_ordered_after_the_stream_that_yielded_them(source_device, snapshot):
    def source():
        with torch.cuda.stream(torch.cuda.Stream(source_device)):
            for batch in numbered(COUNT, SMALL):
                tensor = torch.empty(SMALL, device=source_device)
                work_on(tensor, 0.002)
                yield tensor.copy_(batch.pin_memory(), non_blocking=True)

    sink = Sink(COUNT, SMALL)
    for batch in stream(source(), DEVICE, snapshot=snapshot):
        sink.add(batch)
    assert sink.numbers() == ALL
    assert [int(batch[0]) for batch in stream(source(), "cpu")] == ALL


async def test_an_async_source_may_refill_a_cuda_buffer_on_its_own_stream():
    async def source():
        buffer, side = torch.empty(SMALL, device=DEVICE), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for batch in numbered(COUNT, SMALL):
                yield buffer.copy_(batch.pin_memory(), non_blocking=True)
        side.synchronize()

    slow_copies(1e6)
    batches = await collect(stream(source(), DEVICE, depth=0))
    synchronize_all()
    assert [int(batch.cpu()[0]) for batch in batches] == ALL


def test_a_transform_may_read_what_was_computed_before_the_pass():
    mean = torch.empty(SMALL, device=DEVICE)
    work_on(mean, 0.05)
    mean.copy_(torch.ones(SMALL).pin_memory(), non_blocking=True)
    assert [int(batch.cpu()[0]) for batch in stream(ALL[:2], transform=lambda _: mean.clone())] == [
        1,
        1,
    ]


def test_the_copy_streams_catch_up_before_any_thread_could_run_the_transform():
    running = []

    def watch(frame, event, _):
        if (event, frame.f_code.co_name) == ("call", "catch_up"):
            running.append(our_threads())

    before, batches = our_threads(), stream(ALL, transform=int)
    sys.setprofile(watch)
    try:
        next(iter(batches))
    finally:
        sys.setprofile(None)
    assert running == [before]


def test_a_source_read_for_the_cpu_sees_the_callers_gpu():
    assert list(stream((torch.cuda.current_device() for _ in "x"), "cpu")) == [DEVICE.index]


def test_break_over_a_generator_loses_nothing():
    batches, sink = stream(refilled(COUNT, SMALL)), Sink(COUNT, SMALL)
    for _ in ALL:
        sink.add(next(iter(batches)))
    assert sink.numbers() == ALL


async def test_more_tasks_than_the_device_has_room_for_may_each_take_one_batch():
    iterator = aiter(stream(numbered(COUNT, SMALL)))
    batches = await asyncio.gather(*(anext(iterator) for _ in ALL))
    assert sorted(int(batch.cpu()[0]) for batch in batches) == ALL


def test_transforms_run_on_the_same_two_copy_streams_in_every_pass_and_stream():
    def where(_):
        return torch.cuda.current_stream(), threading.current_thread() is threading.main_thread()

    first, second = (stream(ALL[:5], transform=where) for _ in range(2))
    seen = {place for batches in (first, first, second) for place in batches}
    assert len(seen) == 2
    assert not any(on_main or used == torch.cuda.current_stream() for used, on_main in seen)
    assert len(set(stream(ALL, transform=where, copy_streams=3))) == 3


@pytest.mark.parametrize("per_pass", [30, 2])
def test_device_memory_is_bounded_behind_a_slow_gpu(per_pass):
    batch_bytes = 16 * 2**20
    batches = stream([torch.empty(batch_bytes, dtype=torch.uint8)] * per_pass)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(30 // per_pass):
        for batch in batches:
            work_on(batch, 0.05)
    assert torch.cuda.memory_reserved() - before <= 6 * batch_bytes


def test_out_of_memory_is_raised_in_its_place():
    def grow(batch):
        return torch.empty(2**40, device=DEVICE) if len(batch) > SMALL else batch

    source = [*numbered(3, SMALL), torch.empty(2**24), *numbered(3, SMALL)]
    if standin.ACTIVE:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        standin.configure(memory=total - free + 2**25)
    seen = []
    with pytest.raises(torch.OutOfMemoryError):
        for batch in stream(source, transform=None if standin.ACTIVE else grow):
            seen.append(int(batch.cpu()[0]))
    assert seen == [0, 1, 2]


@standin_only
def test_the_consumers_thread_neither_copies_nor_waits_and_nothing_spins():
    with (
        standin.trace() as calls,
        stream([numbered(2, SMALL) + numbered(1, LARGE)] * 20) as batches,
    ):
        for batch in batches:
            work_on(batch[0], 0.002)
    own = {call.name for call in calls if call.thread == threading.get_native_id()}
    assert own == {"cudaEventCreateWithFlags", "cudaEventRecord", "cudaStreamWaitEvent"}
    assert {call.detail for call in calls if "Synchronize" in call.name} == {"sleeps"}
    assert len(copies(calls, "pinned>device")) == 40
    assert not any(call.stream.endswith("/0") for call in copies(calls, "pinned>device"))


@standin_only
def test_pin_false_uses_no_pinned_memory():
    with standin.trace() as calls:
        list(stream([numbered(2, SMALL) + numbered(1, LARGE)], pin=False))
    assert (len(copies(calls, "pageable>device")), copies(calls, "pinned>device")) == (2, [])


@pytest.mark.filterwarnings("ignore:.*pin_memory.*deprecated:DeprecationWarning")
def test_a_pinning_loader_works_and_its_stuck_workers_are_ended():
    sink = Sink(COUNT, LARGE)
    for batch in stream(DataLoader(numbered(COUNT, LARGE), None, num_workers=1, pin_memory=True)):
        sink.add(batch)
    assert sink.numbers() == ALL
    for depth in (0, 4):
        loader = numbers(9, workers=1, stuck_from=1, pin_memory=True)
        with stream(loader, depth=depth) as batches:
            iterator = iter(batches)
            next(iterator)
            loader.dataset.stuck.acquire()


def test_cuda_becomes_an_index_at_the_call_and_a_missing_gpu_is_refused():
    assert (
        stream([], "cuda").device == stream([]).device == stream([], DEVICE.index).device == DEVICE
    )
    count = torch.cuda.device_count()
    with pytest.raises(ValueError, match=f"'cuda:77'.* {count} CUDA .* 'cuda:{count - 1}'"):
        stream([], "cuda:77")


@pytest.mark.parametrize("device", ["cuda:128", "cuda:255", "cuda:256", "cuda:65536", 255, 256])
def test_an_index_that_torch_would_wrap_around_is_refused(device):
    with pytest.raises(ValueError, match="device="):
        stream([], device)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_source_and_the_transform_see_the_default_device(device):
    def where(before=()):
        return [*before, torch.empty(1).device]

    with torch.device("cuda"):
        assert list(stream((where() for _ in "x"), device, transform=where)) == [[DEVICE] * 2]
        assert [batch.is_cpu for batch in stream([torch.ones(2, device="cpu")], "cpu")] == [True]
    assert list(stream((where() for _ in "x"), device)) == [[torch.device("cpu")]]


@standin_only
def test_contexts_are_made_only_on_the_devices_named():
    code = """
    import asyncio, torch, aprefetch
    import standin
    from tests.helpers import arange, collect, numbers

    async def main():
        for source in (numbers(9), numbers(9, workers=1, pin_memory=True), arange(3)):
            for batch in await collect(aprefetch.stream(source, "cuda:1")):
                await aprefetch.to_host([batch])
        await aprefetch.synchronize("cuda:1")
        async with aprefetch.Batcher(torch.clone, "cuda:1") as batcher:
            await batcher.submit(torch.ones(2))
        print(standin.contexts())
        for mode in ("round_robin", "first_free", "broadcast", "split"):
            fan = aprefetch.fan_out([torch.ones(4)] * 9, ["cuda:2", "cuda:3"], mode=mode)
            await aprefetch.to_host(await collect(fan.lockstep()))
        print(standin.contexts(), torch.cuda.current_device())

    asyncio.run(main())
    """
    assert run_python(*script(code)) == "[1]\n[1, 2, 3] 0\n"


@pytest.mark.parametrize("slow", ["source", "transfer", "consumer"])
def test_the_verdict_names_the_slow_stage(slow):
    def source():
        for batch in numbered(30, LARGE):
            threading.Event().wait(0.02 * (slow == "source"))
            yield batch

    def transform(batch):
        if slow == "transfer" and not standin.ACTIVE:  # two copy streams halve the delay
            work_on(batch, 0.02)
        return batch

    slow_copies(4 * LARGE / 0.02 if slow == "transfer" else 0)
    batches = stream(source(), transform=transform)
    for batch in batches:
        work_on(batch, 0.04 * (slow == "consumer"))
    stats = batches.stats()
    synchronize_all()
    assert stats.bottleneck == slow
    assert stats.waited > stats.step  # even the consumer that is not starved
