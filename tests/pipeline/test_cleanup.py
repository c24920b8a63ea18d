"""Nothing is left, however a pass ends, and a dead worker is an error."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import signal
import threading
import weakref

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from aprefetch import Batcher, Channel, packed, stream

from ..conftest import LOOPS
from ..helpers import (
    PATIENCE,
    Gated,
    collect,
    numbers,
    our_threads,
    turns,
    values,
    wait_until_clean,
)


@pytest.fixture(autouse=True)
def no_cyclic_gc():
    gc.disable()
    yield
    gc.enable()


def open_descriptors():
    wait_until_clean()
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":  # these close the index pipes
            thread.join(PATIENCE)
    return psutil.Process().num_fds()


async def test_a_bare_break_leaves_no_thread_process_descriptor_or_batch():
    made = []

    def remember(batch):
        made.append(weakref.ref(batch))
        return batch

    async def one_pass():
        async for _ in stream(numbers(99, workers=1), "cpu", transform=remember):
            break

    gc.collect()
    await one_pass()
    descriptors = open_descriptors()
    for _ in range(20):
        await one_pass()
    assert open_descriptors() == descriptors
    assert not any(batch() is not None for batch in made)


def test_a_kept_stream_holds_no_batch_after_break():
    made = []

    class Source:
        def __iter__(self):
            while True:
                made.append(weakref.ref(batch := torch.ones(2**20)))
                yield batch

    batches = stream(Source(), "cpu", snapshot=False)
    next(iter(batches))
    wait_until_clean()
    assert not any(batch() is not None for batch in made)


@pytest.mark.parametrize("wrap", [iter, enumerate])
def test_a_dropped_iterator_is_finalised_off_the_consumers_thread(wrap):
    closed_on = []

    def source():
        try:
            yield from numbers(99, workers=1)
        finally:
            closed_on.append(threading.current_thread())

    batches = stream(wrap(source()), "cpu")
    iterator = iter(batches)
    next(iterator)
    iterator.close()
    del batches, iterator
    wait_until_clean()
    assert closed_on != [threading.current_thread()]
    assert len(closed_on) == 1


def test_a_stored_exception_of_the_consumer_keeps_no_worker(run):
    async def consume():
        async for _ in stream(numbers(99, workers=2), "cpu"):
            raise KeyError

    with pytest.raises(KeyError) as caught:
        run(consume())
    wait_until_clean()
    assert caught.tb


@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: (b for b in loader)])
@pytest.mark.fork
def test_a_stored_exception_of_a_worker_keeps_no_worker(wrap):
    loader = DataLoader([1, 0, 1], num_workers=2, collate_fn=lambda samples: 1 // samples[0])
    with pytest.raises(ZeroDivisionError) as caught:
        list(stream(wrap(loader), "cpu"))
    wait_until_clean()
    assert caught.tb


async def test_a_task_cancelled_in_its_wait_keeps_no_worker():
    started = asyncio.Event()

    async def consume():
        async for _ in stream(numbers(10**6, workers=1), "cpu"):
            started.set()

    task = asyncio.create_task(consume())
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    wait_until_clean()
    assert task.cancelled()


@pytest.mark.slow
@pytest.mark.parametrize("loop_kind", LOOPS)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_loop_that_closes_mid_pass_leaves_nothing_and_allows_another(loop_kind, is_async, run):
    class Source:
        def __aiter__(self):
            return Counter()

    class Counter:
        number = -1

        async def __anext__(self):
            if self.number == 29:
                raise StopAsyncIteration
            self.number += 1
            return self.number

    batches = stream(
        Source() if is_async else numbers(30, workers=1), "cpu", transform=int, restart=True
    )
    iterator = aiter(batches)
    with contextlib.closing(LOOPS[loop_kind]()) as loop:
        loop.run_until_complete(anext(iterator))
    del iterator
    wait_until_clean()
    assert run(collect(batches)) == list(range(30))
    gc.collect()


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("depth", [0, 4])  # teardown waits for them, or a fetch does
async def test_close_ends_stuck_workers_while_the_loop_runs(depth, persistent):
    loader = numbers(99, workers=2, stuck_from=1, persistent_workers=persistent)
    batches = stream(loader, "cpu", depth=depth)
    iterator = aiter(batches)
    await anext(iterator)
    waiting = asyncio.create_task(anext(iterator)) if persistent else None
    for _ in range(2):
        await asyncio.to_thread(loader.dataset.stuck.acquire)
    if waiting:
        await asyncio.wait([waiting], timeout=0.2)
        waiting.cancel()
    closing = asyncio.create_task(batches.aclose())  # would warn if it ran out of time
    await turns()
    assert not closing.done()
    await closing
    assert not multiprocessing.active_children()
    assert not our_threads()
    loader.dataset.stuck_from, loader.dataset.length = None, 3
    assert values(await collect(batches)) == [0, 1, 2]


def test_a_stuck_source_is_abandoned_with_a_warning_and_a_new_pass_waits_for_it():
    source = Gated(2)
    source.open()
    batches = stream(source, "cpu", restart=True)
    iterator = iter(batches)
    next(iterator)
    source.wait_until_reached(2)
    with pytest.warns(RuntimeWarning, match="source reader, stuck"):
        batches.close()
    batches.close()  # neither waits nor warns again

    entered, plain_iter = [], Gated.__iter__
    source.__class__ = type(
        "Spy", (Gated,), {"__iter__": lambda s: entered.append(1) or plain_iter(s)}
    )
    with pytest.raises(TimeoutError):
        next(iter(stream(source, "cpu", timeout=0.1)))
    assert not entered
    source.open(3)
    assert list(batches) == [0, 1]


def fill_the_pipe(_):
    return [torch.ones(2**14) for _ in range(8)]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("collate_fn", [None, packed(fill_the_pipe)], ids=["usual", "mid-message"])
async def test_a_killed_worker_is_an_error_inside_the_consumers_try(collate_fn, persistent):
    list(numbers(1, workers=1))  # installs PyTorch's SIGCHLD handler, as any plain loop would
    loader = numbers(999, workers=2, collate_fn=collate_fn, persistent_workers=persistent)
    iterator = aiter(stream(loader, "cpu", depth=1))
    await anext(iterator)
    for worker in multiprocessing.active_children():
        os.kill(worker.pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        await collect(iterator)
    wait_until_clean()


def test_a_dead_worker_is_noticed_without_pytorchs_slow_poll():
    loader = numbers(9, workers=1, stuck_from=1)
    iterator = iter(stream(loader, "cpu"))
    next(iterator)
    loader.dataset.stuck.acquire()
    (worker,) = multiprocessing.active_children()
    worker.kill()
    with pytest.raises(RuntimeError, match=rf"pid {worker.pid}\) .* signal 9 .* memory"):
        next(iterator)


def test_persistent_workers_stay_the_loaders_own():
    loader = numbers(20, workers=2, persistent_workers=True)
    with stream(loader, "cpu") as batches:
        next(iter(batches))
    workers = set(multiprocessing.active_children())
    assert len(workers) == 2
    assert values(batches) == values(loader) == list(range(20))
    assert set(multiprocessing.active_children()) == workers


def test_a_newer_stream_takes_over_persistent_workers():
    loader = numbers(30, workers=1, persistent_workers=True)
    first = iter(stream(loader, "cpu"))
    seen = [next(first)]
    assert values(stream(loader, "cpu")) == list(range(30))
    with pytest.raises(RuntimeError, match="a newer stream has taken over"):
        seen.extend(first)
    assert values(seen) == list(range(len(seen)))


def test_two_live_streams_may_share_any_other_loader():
    loader = numbers(30, workers=1)
    pairs = zip(stream(loader, "cpu"), stream(loader, "cpu"), strict=True)
    assert [values(pair) for pair in pairs] == [[n, n] for n in range(30)]


def signal_self(samples):
    os.kill(os.getpid(), signal.SIGUSR1)
    return samples[0]


@pytest.mark.fork
async def test_a_signal_to_a_worker_does_not_fire_the_applications_handlers():
    loop, fired = asyncio.get_running_loop(), asyncio.Queue()
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        loop.add_signal_handler(number, fired.put_nowait, number)
    try:
        assert await collect(stream(numbers(2, 1, collate_fn=signal_self), "cpu")) == [0, 1]
        os.kill(os.getpid(), signal.SIGUSR2)  # arrives after any signal from the worker
        assert await fired.get() == signal.SIGUSR2
    finally:
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            loop.remove_signal_handler(number)


def test_a_pass_has_no_global_effects():
    loader = numbers(9, workers=1)

    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return handlers, mask, torch.get_num_threads(), torch.is_grad_enabled(), dict(vars(loader))

    before = state()
    list(stream(loader, "cpu", transform=int))
    assert state() == before


def test_dropping_an_iterator_needs_no_lock_that_another_thread_holds():
    batches = stream(numbers(99), "cpu")
    iterators = [iter(batches)]
    next(iterators[0])
    with batches._pipeline._lock:
        (dropping := threading.Thread(target=iterators.clear)).start()
        dropping.join(PATIENCE)
        assert not dropping.is_alive()
        wait_until_clean()


@pytest.mark.parametrize("where", ["fn", "collate", "transform", "source"])
async def test_an_error_that_was_handled_keeps_nothing_alive(where):
    held = []

    def fail(_):
        activations = torch.ones(1)
        held.append(weakref.ref(activations))
        raise KeyError

    channel = Channel(1)
    channel.put_sync(1)
    with contextlib.suppress(KeyError):
        if where == "fn":
            async with Batcher(fail, "cpu") as batcher:
                await batcher.submit(1)
        elif where == "collate":
            await anext(channel.batches(1, collate=fail))
        elif where == "transform":
            await collect(stream([1], "cpu", transform=fail))
        else:
            await collect(stream(map(fail, [1]), "cpu"))
    await turns()
    wait_until_clean()
    assert held[0]() is None


@pytest.mark.fork
def test_an_error_is_delivered_before_a_wrapped_loaders_workers_are_waited_for():
    go_on, started = multiprocessing.Event(), multiprocessing.Barrier(2)

    def collate(samples):
        started.wait(PATIENCE)
        return go_on.wait(PATIENCE) if samples[0] else 1 // 0

    def source():
        yield from numbers(2, workers=2, collate_fn=collate)

    with pytest.raises(ZeroDivisionError):
        list(stream(source(), "cpu"))
    assert multiprocessing.active_children()
    go_on.set()
