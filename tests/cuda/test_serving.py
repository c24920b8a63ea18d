"""`Batcher` and `Channel` on CUDA."""

import asyncio

import pytest
import torch

import standin
from aprefetch import Batcher, Channel, stream

from ..batches import assert_same
from .gpu import DEVICE, Sink, copies, numbered, slow_copies, standin_only, work_on


def made_late(host):
    """Return a tensor whose value the current stream has yet to write."""
    tensor = torch.empty_like(host, device=DEVICE)
    work_on(tensor, 0.002)
    return tensor.copy_(host.pin_memory(), non_blocking=True)


def stack_by_copying(samples):  # torch.stack is a kernel, which the stand-in does not run
    batch = samples[0].new_empty(len(samples), *samples[0].shape)
    for row, sample in zip(batch, samples, strict=True):
        row.copy_(sample)
    return batch


@pytest.mark.parametrize("size", [8, 2**15])
async def test_a_batcher_runs_on_the_device_and_answers_on_the_host(size):
    def model(batch):
        assert (batch.device, torch.cuda.current_device()) == (DEVICE, DEVICE.index)
        work_on(batch, 0.002)
        return {"y": batch.clone()}

    slow_copies()
    samples = numbered(20, size)
    async with Batcher(model, DEVICE, max_size=4) as batcher:
        assert_same(
            await asyncio.gather(*map(batcher.submit, samples)), [{"y": s} for s in samples]
        )


@standin_only
async def test_a_batchers_copies_are_pinned_and_packed():
    async with Batcher(lambda batch: batch, DEVICE) as batcher:
        with standin.trace() as calls:
            await batcher.submit(numbered(9, 4))
    assert len(copies(calls, "pinned>device")) == len(copies(calls, "device>pinned")) == 1
    assert not [call for call in calls if "pageable" in call.detail or call.detail == "spins"]


async def test_submit_orders_a_cuda_sample_after_the_callers_stream():
    caller, previous = torch.cuda.Stream(), torch.cuda.current_stream()
    async with Batcher(torch.clone, DEVICE, collate=stack_by_copying) as batcher:
        torch.cuda.set_stream(caller)
        try:
            for sample in numbered(9, 8):
                assert_same(await batcher.submit(made_late(sample)), sample)
        finally:
            torch.cuda.set_stream(previous)


@pytest.mark.parametrize("snapshot", [True, False])
@pytest.mark.parametrize("via", ["itself", "stream", "batches"])
async def test_put_orders_a_cuda_item_after_the_callers_stream(via, snapshot):
    channel, sink = Channel(9, snapshot=snapshot), Sink(9, 8)
    with torch.cuda.stream(torch.cuda.Stream()):
        for item in numbered(9, 8):
            channel.put_sync(made_late(item))
    channel.close()
    sources = {"itself": channel, "batches": channel.batches(1, collate=stack_by_copying)}
    async for item in sources.get(via) or stream(channel):
        sink.add(item.view(8))
    assert sink.numbers() == list(range(9))
