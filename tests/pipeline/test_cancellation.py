"""A wait that is given up loses nothing, and neither does leaving a source that cannot restart."""

import asyncio
import contextlib
import itertools

import anyio
import pytest

from aprefetch import Stalled, stream

from ..helpers import Counted, Gated, arange, collect, next_despite_stalls, numbers, turns, values


async def with_asyncio_timeout(iterator, seconds):
    async with asyncio.timeout(seconds):
        return await anext(iterator)


async def with_wait_for(iterator, seconds):
    return await asyncio.wait_for(anext(iterator), seconds)


async def with_anyio_scope(iterator, seconds):
    with anyio.fail_after(seconds):
        return await anext(iterator)


async def with_own_timeout(iterator, _):
    return await anext(iterator)


@pytest.mark.parametrize("depth", [0, 4])
@pytest.mark.parametrize(
    "wait", [with_asyncio_timeout, with_wait_for, with_anyio_scope, with_own_timeout]
)
async def test_waits_cancelled_again_and_again_lose_nothing(wait, depth):
    timeout = 1e-4 if wait is with_own_timeout else None
    iterator = aiter(stream(numbers(40, workers=1), "cpu", depth=depth, timeout=timeout))
    seen, timeouts = [], 0
    with contextlib.suppress(StopAsyncIteration):
        for seconds in itertools.cycle([0, 1e-5, 1e-4, 1e-3]):
            try:
                seen.append(await wait(iterator, seconds))
            except TimeoutError:
                timeouts += 1
    assert values(seen) == list(range(40))
    assert timeouts


async def test_a_wait_cancelled_with_its_batch_ready_leaves_it_for_the_next():
    source = Counted(4)
    iterator = aiter(stream(source, "cpu"))
    await anext(iterator)
    source.wait_for(4)
    task = asyncio.create_task(anext(iterator))
    await turns(1)
    assert task.cancel()
    assert values(await collect(iterator)) == [1, 2, 3]


def test_the_pass_goes_on_after_stalled():
    source = Gated(1)
    iterator = iter(stream(source, "cpu", timeout=0.01, depth=0))
    with pytest.raises(Stalled, match=r"0\.01 s"):
        next(iterator)
    source.wait_until_reached()
    source.open()
    assert next_despite_stalls(iterator) == 0


@pytest.mark.parametrize("transform", [None, int])
@pytest.mark.parametrize("make", [arange, lambda count: (n for n in range(count))])
async def test_break_over_a_generator_loses_nothing(make, transform):
    batches, seen = stream(make(100), "cpu", transform=transform), []
    for _ in range(30):
        async for number in batches:
            seen.append(number)
            if number % 3 == 0:
                break
    assert seen + await collect(batches) == list(range(100))
    assert await collect(batches) == []


def test_kept_batches_come_at_once_though_the_generator_is_blocked():
    source = Gated(3)
    source.open(2)
    batches = stream(iter(source), "cpu")
    assert next(iter(batches)) == 0
    iterator = iter(batches)
    assert next(iterator) == 1
    source.open()
    assert list(iterator) == [2]


def test_an_error_that_was_read_ahead_is_kept_too():
    batches = stream((1 // number for number in (1, 0)), "cpu")
    assert next(iter(batches)) == 1
    with pytest.raises(ZeroDivisionError):
        list(batches)


def test_a_transforms_error_costs_a_generator_that_batch_alone():
    batches = stream(iter([0, 1, 1]), "cpu", transform=lambda number: 1 // number)
    with pytest.raises(ZeroDivisionError):
        list(batches)
    assert list(batches) == [1, 1]


def test_closing_the_stream_drops_what_it_kept_and_leaves_the_generator_open():
    source = Counted(9)
    with stream(iter(source), "cpu", depth=2) as batches:
        iterator = iter(batches)
        next(iterator)
        source.wait_for(3)
        iterator.close()
        assert batches.stats().dropped == 0
    assert batches.stats().dropped == 2
    for again in (batches, stream(batches.source, "cpu"), stream(enumerate(batches.source), "cpu")):
        with pytest.raises(RuntimeError, match="restart=True"):
            list(again)
    assert values(stream(batches.source, "cpu", restart=True)) == list(range(3, 9))


async def test_closing_cancels_an_async_source_and_runs_its_clean_up():
    events = []

    class Source:
        async def __aiter__(self):
            try:
                yield 0
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0)
                events.append("closed")

    for depth in (0, 2):
        with anyio.CancelScope() as scope:
            async with stream(Source(), "cpu", depth=depth) as batches:
                async for _ in batches:
                    scope.cancel()
        assert events.pop() == "closed"


async def test_an_async_generator_that_closing_cancelled_does_not_pass_for_empty():
    async def source():
        yield 0
        await asyncio.Event().wait()

    async with stream(source(), "cpu") as batches:
        await anext(aiter(batches))
    with pytest.raises(anyio.ClosedResourceError, match="cancelled this async generator"):
        await collect(batches)


async def test_closing_after_break_does_not_cut_an_async_sources_clean_up_short():
    cleaning, go_on, cleaned = asyncio.Event(), asyncio.Event(), []

    class Source:
        async def __aiter__(self):
            try:
                yield 0
                await asyncio.Event().wait()
            finally:
                cleaning.set()
                await go_on.wait()
                cleaned.append(True)

    batches = stream(Source(), "cpu")
    await anext(aiter(batches))
    await cleaning.wait()
    closing = asyncio.create_task(batches.aclose())
    await turns()
    go_on.set()
    await closing
    assert cleaned
