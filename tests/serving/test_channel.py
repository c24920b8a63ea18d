"""`Channel`."""

import asyncio
import threading

import anyio
import numpy as np
import pytest
import torch

from aprefetch import Channel, Overloaded, stream

from ..helpers import PATIENCE, collect, turns, values


def filled(items, capacity=99, error=None, **options):
    channel = Channel(capacity, **options)
    for item in items:
        channel.put_sync(item)
    channel.close(error)
    return channel


@pytest.mark.parametrize("wrap", [lambda channel: channel, lambda channel: stream(channel, "cpu")])
async def test_tasks_and_threads_may_all_produce(wrap):
    channel = Channel(2)

    async def from_task(name):
        for number in range(50):
            await channel.put((name, number))

    def from_thread(name):
        for number in range(50):
            channel.put_sync((name, number))

    consumer = asyncio.create_task(collect(wrap(channel)))
    await asyncio.gather(*map(from_task, "ab"), *(asyncio.to_thread(from_thread, n) for n in "cd"))
    channel.close()
    items = await consumer
    for name in "abcd":
        assert [number for who, number in items if who == name] == list(range(50))


def test_overflow():
    dropping = filled(range(5), capacity=2, overflow="drop_oldest")
    assert (list(dropping), dropping.dropped) == ([3, 4], 3)
    with pytest.raises(Overloaded, match="capacity of 2"):
        filled(range(3), capacity=2, overflow="raise")


@pytest.mark.parametrize("cancel_after", range(4))
async def test_a_cancelled_put_has_added_its_item_or_not(cancel_after):
    channel = Channel(1)
    put = asyncio.create_task(channel.put("item"))
    await turns(cancel_after)
    put.cancel()
    await asyncio.wait([put])
    channel.close()
    assert list(channel) == ([] if put.cancelled() else ["item"])


async def test_close_fails_blocked_and_later_puts_and_the_error_follows_the_items():
    channel, error = Channel(1), KeyError()
    await channel.put(1)
    blocked = asyncio.create_task(channel.put(2))
    await turns()
    assert not blocked.done()
    channel.close(error)
    channel.close()
    for put in (blocked, channel.put(3)):
        with pytest.raises(anyio.ClosedResourceError):
            await put
    iterator = aiter(stream(channel, "cpu"))
    assert await anext(iterator) == 1
    with pytest.raises(KeyError) as caught:
        await anext(iterator)
    assert caught.value is error


def test_an_error_never_passes_for_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(filled([], error=StopIteration()))


def test_items_are_snapshotted_and_detached():
    array, weight = np.zeros(2), torch.ones(1, requires_grad=True)
    channel = Channel(2)
    channel.put_sync({"observation": array, "value": weight * 2})
    array[:] = 1
    item = next(channel)
    assert (type(item["observation"]), item["observation"].tolist()) == (np.ndarray, [0, 0])
    assert not item["value"].requires_grad
    (kept,) = filled([(array, weight)], snapshot=False)
    assert kept[0] is array
    assert not kept[1].requires_grad


async def test_the_consumer_keeps_receiving_while_the_loop_is_blocked():
    channel = Channel(1)
    await channel.put(0)
    iterator = aiter(stream(channel, "cpu"))
    await anext(iterator)
    for number in range(1, 9):
        channel.put_sync(number)  # blocks the loop until the stream makes room
    channel.close()
    assert await collect(iterator) == list(range(1, 9))


async def test_a_closed_stream_leaves_the_channel_open_and_takes_nothing_more():
    channel = Channel(4)
    async with stream(channel.batches(2), "cpu", timeout=0.01) as batches:
        await channel.put(1)
        with pytest.raises(TimeoutError):
            await anext(aiter(batches))
    await channel.put(2)
    channel.close()
    assert list(channel) == [1, 2]


async def test_break_over_a_channel_loses_nothing():
    batches = stream(filled(range(20)), "cpu")
    assert [await anext(aiter(batches)) for _ in range(20)] == list(range(20))


async def test_batches_are_collated_off_the_loop_with_a_short_one_at_the_end():
    def collate(items):
        return items, threading.current_thread() is threading.main_thread()

    expected = [([0, 1], False), ([2], False)]
    assert await collect(filled(range(3)).batches(2, collate=collate)) == expected
    assert await collect(stream(filled(range(3)).batches(2, collate=collate), "cpu")) == expected
    assert [values(batch) for batch in filled(range(3)).batches(2)] == [[0, 1], [2]]


async def test_a_short_batch_goes_after_max_wait():
    channel = Channel(9)
    batches = channel.batches(4, max_wait=0.01)
    waiting = asyncio.create_task(anext(batches))
    await channel.put(1)
    assert values(await waiting) == [1]
    await channel.put(2)
    assert values(next(batches)) == [2]


async def test_a_wait_cancelled_during_collate_loses_nothing():
    started, go_on = threading.Event(), threading.Event()

    def collate(items):
        started.set()
        go_on.wait(PATIENCE)
        return items

    batches = filled(range(4)).batches(2, collate=collate)
    waiting = asyncio.create_task(anext(batches))
    await asyncio.to_thread(started.wait)
    waiting.cancel()
    await asyncio.wait([waiting])
    go_on.set()
    assert await collect(batches) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Channel(0), ValueError, "capacity"),
        (lambda: Channel(1, overflow="block"), ValueError, "overflow must be one of 'wait'"),
        (lambda: Channel(1).batches(2), ValueError, "size=2 .* capacity of 1"),
        (lambda: Channel(1).batches(1, max_wait=-1), ValueError, "max_wait"),
        (lambda: Channel(1).batches(1, collate=1), TypeError, "collate"),
        (lambda: Channel(1).close(KeyError), TypeError, "exception object"),
    ],
)
def test_a_wrong_argument_fails_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("actors", [4, 300])
async def test_blocked_puts_are_served_in_turn(actors):
    channel = Channel(2)

    async def act(name):
        while True:
            await channel.put(name)

    tasks = [asyncio.create_task(act(name)) for name in range(actors)]
    await turns()
    assert channel.pending == 2
    got = [await anext(channel) for _ in range(3 * actors)]
    for task in tasks:
        task.cancel()
    shares = [got.count(name) for name in range(actors)]
    assert max(shares) - min(shares) <= 2 and min(shares) >= 2


async def test_a_put_cancelled_as_its_turn_comes_passes_the_place_on():
    channel = Channel(1)
    await channel.put(0)
    first, second = (asyncio.create_task(channel.put(n)) for n in (1, 2))
    await turns()
    next(channel)
    first.cancel()
    await second
    assert (next(channel), channel.pending) == (2, 0)


async def test_a_batch_being_collated_outlasts_the_iterator_that_asked_for_it():
    def collate(items):
        started.set()
        assert may_end.wait(PATIENCE)
        return items

    channel, started, may_end = Channel(4), threading.Event(), threading.Event()
    for number in range(4):
        await channel.put(number)
    channel.close()
    waiting = asyncio.create_task(anext(channel.batches(2, collate=collate)))
    await asyncio.to_thread(started.wait, PATIENCE)
    waiting.cancel()
    may_end.set()
    assert await collect(channel.batches(2, collate=list)) == [[0, 1], [2, 3]]


def test_pythons_and_numpys_booleans_share_a_batch():
    (batch,) = filled([False, np.True_, True]).batches(3)
    assert batch.tolist() == [False, True, True]
