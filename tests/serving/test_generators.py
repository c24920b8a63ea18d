"""A `Batcher` over async functions and generators."""

import asyncio
import itertools
import threading

import anyio
import pytest
import torch

from aprefetch import Batcher, Overloaded

from ..helpers import PATIENCE, collect, turns, values


def pairs(fn):
    """With `unbatch`, the first request does not run alone."""
    return Batcher(fn, "cpu", max_size=2, max_wait=PATIENCE, unbatch=list)


@pytest.fixture(params=["sync", "async"])
def kind(request):
    """Makes a generator function of either kind from a sync one."""

    def as_async(fn):
        async def steps(batch):
            for result in fn(batch):
                yield result

        return steps

    return as_async if request.param == "async" else lambda fn: fn


async def test_an_async_fn_runs_on_the_loop_that_entered_the_block():
    async def remote(batch):
        assert asyncio.get_running_loop() is loop
        await asyncio.sleep(0)
        return batch * 2

    loop = asyncio.get_running_loop()
    async with pairs(remote) as batcher:
        assert values(await asyncio.gather(batcher.submit(1), batcher.submit(2))) == [2, 4]


async def test_an_async_fn_that_nobody_waits_for_is_cancelled_and_serving_goes_on():
    entered = asyncio.Event()

    async def remote(batch):
        if not entered.is_set():
            entered.set()
            await asyncio.Event().wait()
        return batch

    async with Batcher(remote, "cpu") as batcher:
        first = asyncio.create_task(batcher.submit(1))
        await entered.wait()
        second = asyncio.create_task(batcher.submit(2))
        await turns()
        assert batcher.pending == 1
        first.cancel()
        assert (int(await second), batcher.pending) == (2, 0)


async def test_a_reader_that_lags_holds_up_nobody(kind):
    async with pairs(kind(lambda batch: (batch + step for step in range(500)))) as batcher:
        slow, quick = batcher.iterate(0), batcher.iterate(1000)
        assert values(await collect(quick)) == list(range(1000, 1500))
    assert values(await collect(slow)) == list(range(500))


async def test_the_generator_is_closed_once_all_its_readers_have_gone(kind):
    closed = threading.Event()

    def endless(batch):
        try:
            yield from (batch + step for step in itertools.count())
        finally:
            closed.set()

    async with pairs(kind(endless)) as batcher:
        first, second = batcher.iterate(0), batcher.iterate(0)
        await anext(first)
        await first.aclose()
        assert values([await anext(second) for _ in range(50)]) == list(range(50))
        assert not closed.is_set()
        del second
        assert await asyncio.to_thread(closed.wait, PATIENCE)


async def test_an_error_reaches_every_reader_after_the_rows_before_it(kind):
    def fails(batch):
        yield batch
        raise KeyError

    async with pairs(kind(fails)) as batcher:
        for number, reader in enumerate([batcher.iterate(0), batcher.iterate(1)]):
            assert int(await anext(reader)) == number
            with pytest.raises(RuntimeError, match="only in the log"):
                await anext(reader)


async def test_the_wrong_method_for_the_fn_names_the_right_one(kind):
    async with Batcher(kind(lambda batch: (batch for _ in "a")), "cpu") as batcher:
        with pytest.raises(TypeError, match="iterate"):
            await batcher.submit(1)
    async with Batcher(abs, "cpu") as batcher:
        with pytest.raises(TypeError, match="generator"):
            await collect(batcher.iterate(1))


async def test_iterate_is_refused_as_submit_is():
    batcher = Batcher(lambda batch: (batch for _ in itertools.count()), "cpu", max_pending=1)
    with pytest.raises(anyio.ClosedResourceError):
        batcher.iterate(0)
    async with batcher:
        await anext(running := batcher.iterate(0))
        waiting = batcher.iterate(1)
        with pytest.raises(Overloaded):
            batcher.iterate(2)
        await running.aclose()
        assert int(await anext(waiting)) == 1
        await waiting.aclose()


async def test_a_generator_stays_in_its_autocast():
    def steps(batch):
        with torch.autocast("cpu", torch.bfloat16):
            for _ in range(3):
                yield batch @ torch.ones(2, 2)

    async with Batcher(steps, "cpu") as batcher:
        rows = await collect(batcher.iterate(torch.ones(2)))
    assert [(row.dtype, row.is_inference()) for row in rows] == [(torch.bfloat16, False)] * 3


async def test_an_error_in_the_block_does_not_wait_for_its_own_reader(kind):
    def endless(batch):
        yield from itertools.repeat(batch)

    with pytest.raises(KeyError):
        async with Batcher(kind(endless), "cpu") as batcher:
            await anext(reader := batcher.iterate(1))
            raise KeyError
    with pytest.raises(anyio.ClosedResourceError):
        await collect(reader)


async def test_whatever_an_async_fn_raises_reaches_its_requests():
    class Abort(BaseException):
        pass

    async def aborts(batch):
        raise Abort

    async with Batcher(aborts, "cpu") as batcher:
        with pytest.raises(RuntimeError, match="Abort"):
            await batcher.submit(1)


async def test_an_async_fn_may_return_a_generator():
    async def steps(batch):
        yield batch

    async def connect(batch):
        return steps(batch)

    async with Batcher(connect, "cpu") as batcher:
        assert values(await collect(batcher.iterate(4))) == [4]


async def test_each_kind_of_step_is_learnt_from_the_lone_request(kind):
    def steps(batch):
        yield from ({"token": batch}, {"token": batch + 1}, {"total": batch * 2})

    async with Batcher(kind(steps), "cpu", max_size=3, max_wait=PATIENCE) as batcher:
        *_, last = await asyncio.gather(*(collect(batcher.iterate(n)) for n in (1, 2, 3)))
    assert last == [{"token": 3}, {"token": 4}, {"total": 6}]
    assert batcher.stats().batch_sizes == {1: 1, 2: 1}
