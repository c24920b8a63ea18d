"""`fan_out`, `to_host` and `synchronize` on CUDA."""

import asyncio
import threading

import pytest
import torch

import standin
from aprefetch import fan_out, synchronize, to_host

from ..batches import assert_same
from ..helpers import refilled
from .gpu import ALL_DEVICES, DEVICE, Sink, copies, numbered, slow_copies, standin_only, work_on

COUNT = 24


@pytest.mark.parametrize("size", [256, 2**17])
@pytest.mark.parametrize("mode", ["round_robin", "first_free", "broadcast", "split"])
async def test_every_mode_delivers_the_right_data_to_the_right_device(mode, size):
    async def consume(batches):
        sink = Sink(COUNT, size // 4 if mode == "split" else size, batches.device)
        async for batch in batches:
            sink.add(batch)
        return sink

    slow_copies(1e9)
    async with fan_out(refilled(COUNT, size), ALL_DEVICES, mode=mode) as fan:
        assert [batches.device for batches in fan] == ALL_DEVICES
        shares = [sink.numbers() for sink in await asyncio.gather(*map(consume, fan))]
    if mode == "first_free":
        assert sorted(number for share in shares for number in share) == list(range(COUNT))
    elif mode == "round_robin":
        assert shares == [list(range(first, COUNT, 4)) for first in range(4)]
    else:
        assert shares == [list(range(COUNT))] * 4


def test_broadcast_gives_each_member_its_own_memory_even_on_one_device():
    batch = [torch.ones(4), torch.ones(4).to(DEVICE), torch.ones(4)]
    fan = fan_out(
        [batch], [DEVICE, DEVICE, "cpu"], mode="broadcast", keep_on_host=[2], snapshot=False
    )
    (members,) = fan.lockstep()
    assert len({tensor.data_ptr() for member in (batch, *members) for tensor in member}) == 12
    assert [tensor.is_cuda for tensor in members[1] + members[2]] == [True] * 2 + [False] * 4


@standin_only
def test_broadcast_stages_each_batch_once():
    batch = torch.ones(80 * 2**20, dtype=torch.uint8)  # no cached block is so large
    with standin.trace() as calls:
        list(fan_out([batch], ALL_DEVICES, mode="broadcast").lockstep())
    assert [call.name for call in calls].count("cudaHostRegister") == 1
    assert len(copies(calls, "pinned>device")) == 4


@pytest.mark.parametrize("size", [4, 2**17])
async def test_to_host_copies_what_the_stream_held_when_it_was_called(size):
    zeros, ones, twos = (batch.to(DEVICE) for batch in numbered(3, size))
    with torch.cuda.stream(torch.cuda.Stream()):
        work_on(ones, 0.02)
        pending = to_host({"x": zeros.copy_(ones), "y": [ones], "name": "a"})
        zeros.copy_(twos)
    got = await pending
    assert_same(got, {"x": torch.ones(size), "y": [torch.ones(size)], "name": "a"})
    assert not got["x"].is_pinned()


@standin_only
async def test_to_host_packs_and_neither_blocks_the_loop_nor_spins():
    batch = [tensor.to(DEVICE) for tensor in numbered(20, 5)]
    with standin.trace() as calls:
        await to_host(batch)
        await synchronize()
    assert len(copies(calls, "device>pinned")) == 1
    waits = [call for call in calls if "Synchronize" in call.name]
    assert {wait.detail for wait in waits} == {"sleeps"}
    assert threading.get_native_id() not in {wait.thread for wait in waits}


async def test_a_slow_stream_does_not_delay_a_fast_one_and_a_wait_may_be_cancelled():
    tensor = torch.ones(4).to(DEVICE)
    await to_host(tensor)  # the first pinned allocation may wait for the whole device
    with torch.cuda.stream(torch.cuda.Stream()):
        work_on(tensor, 1.0)
        cancelled, slow = asyncio.create_task(synchronize()), asyncio.create_task(synchronize())
        busy = torch.cuda.current_stream()
    assert (await to_host(tensor)).tolist() == [1] * 4
    assert not slow.done()
    cancelled.cancel()
    await slow
    assert busy.query()
