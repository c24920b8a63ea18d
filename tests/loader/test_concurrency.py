"""Many reads in flight: on threads, on a private loop, and `own_loop`."""

import asyncio
import contextlib
import itertools
import multiprocessing
import threading

import pytest
import torch
from torch.utils import data

import aprefetch
from aprefetch import DataLoader, stream

from ..helpers import PATIENCE, Numbers, arange, collect, turns, values, wait_until_clean
from .datasets import Augmented, rows

workers = pytest.mark.parametrize("workers", [0, 1])


class Together(Augmented):
    """No sample comes until `count` are being read, and more at once are an error."""

    def __init__(self, length, count):
        super().__init__(length)
        self.barrier, self.places = threading.Barrier(count), threading.Semaphore(count)

    def __getitem__(self, index):
        assert self.places.acquire(blocking=False)
        self.barrier.wait(PATIENCE)
        self.places.release()
        return index


class Client(Augmented):
    """Async. From `stuck_from` on, a sample never comes."""

    def __init__(self, length, count=1, stuck_from=None):
        super().__init__(length)
        self.count, self.stuck_from = count, stuck_from
        self.events = {name: multiprocessing.Value("i", 0) for name in ("in", "out", "cancelled")}
        self.begun = multiprocessing.Semaphore(0)

    async def __aenter__(self):
        self.barrier, self.loop = asyncio.Barrier(self.count), asyncio.get_running_loop()
        self.events["in"].value += 1

    async def __aexit__(self, *_):
        await asyncio.sleep(0)
        self.events["out"].value += 1

    async def __getitem__(self, index):
        assert asyncio.get_running_loop() is self.loop
        self.begun.release()
        try:
            stuck = self.stuck_from is not None and index >= self.stuck_from
            await (asyncio.Event() if stuck else self.barrier).wait()
        except asyncio.CancelledError:
            self.events["cancelled"].value += 1
            raise
        return index

    def counts(self):
        return [event.value for event in self.events.values()]


def flat(batches):
    return list(itertools.chain(*rows(batches)))


@workers
@pytest.mark.parametrize("kind", [Together, Client])
@pytest.mark.fork
def test_the_window_spans_batches_and_keeps_the_order(kind, workers):
    loader = DataLoader(kind(60, 20), 3, num_workers=workers, concurrency=20, timeout=PATIENCE)
    assert flat(loader) == list(range(60))


def test_an_async_dataset_has_64_reads_by_default_also_under_pytorchs_wrappers():
    dataset = Client(200, 64)
    wrapped = data.Subset(data.ConcatDataset([dataset, dataset]), range(128))
    assert flat(DataLoader(wrapped, 8, timeout=PATIENCE)) == list(range(128))
    assert dataset.counts() == [1, 1, 0]


@workers
async def test_reads_go_on_while_a_step_blocks_the_loop_and_are_bounded(workers):
    dataset = Client(10_000)
    async with DataLoader(dataset, 2, num_workers=workers, concurrency=4) as loader:
        async for _ in loader:
            assert all(dataset.begun.acquire(timeout=PATIENCE) for _ in range(8))
            break
    assert dataset.begun.get_value() < 30


@workers
@pytest.mark.parametrize("through", [iter, lambda loader: iter(stream(loader, "cpu"))])
def test_closing_cancels_the_reads_and_exits_the_dataset(workers, through):
    dataset = Client(99, stuck_from=1)
    next(iterator := through(DataLoader(dataset, num_workers=workers, concurrency=3)))
    assert all(dataset.begun.acquire(timeout=PATIENCE) for _ in range(4))
    iterator.close()
    assert dataset.counts() == [1, 1, 3]


def test_persistent_workers_enter_the_dataset_once_and_drop_an_old_passs_reads():
    dataset = Client(40)
    with DataLoader(dataset, 2, num_workers=1, persistent_workers=True) as loader:
        next(iter(loader))
        assert flat(loader) == list(range(40))
    assert dataset.counts()[:2] == [1, 1]


@workers
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.fork
def test_an_error_stands_in_its_batchs_place(workers, is_async):
    class Fails(Augmented):
        def __getitem__(self, index):
            return 1 // (index - 2) and index

    class FailsAsync(Fails):
        async def __getitem__(self, index):
            return super().__getitem__(index)

    batches = iter(DataLoader([Fails, FailsAsync][is_async](4), num_workers=workers, concurrency=4))
    assert values(itertools.islice(batches, 2)) == [0, 1]
    with pytest.raises(ZeroDivisionError, match="index 2"):
        next(batches)
    assert values(batches) == [3]


def test_an_error_in_entering_the_dataset_reaches_the_consumer():
    class Refused(Client):
        async def __aenter__(self):
            raise ConnectionRefusedError

    with pytest.raises(ConnectionRefusedError):
        list(DataLoader(Refused(3)))


class Lines:
    closed = 0

    async def __aiter__(self):
        task = asyncio.current_task()
        try:
            for number in range(7):
                await asyncio.sleep(0)
                yield number
        finally:
            self.closed += asyncio.current_task() is task


@workers
def test_a_dataset_with_aiter_is_an_iterable_dataset(workers):
    loader = DataLoader(dataset := Lines(), 3, num_workers=workers)
    assert loader.dataset is dataset
    assert rows(loader) == rows(loader) == [[0, 1, 2], [3, 4, 5], [6]]


def test_an_async_iterable_that_is_left_is_closed_in_its_own_task():
    next(iter(DataLoader(dataset := Lines())))
    assert dataset.closed == 1


def test_a_coroutine_from_a_plain_getitem_is_an_error():
    class Hides(Augmented):
        def __getitem__(self, index):
            return asyncio.sleep(0)

    with pytest.raises(TypeError, match="async def"):
        list(DataLoader(Hides(2), collate_fn=list))


def test_a_stream_refuses_pytorchs_loader_over_an_async_dataset():
    with pytest.raises(TypeError, match=r"aprefetch\.DataLoader"):
        stream(data.DataLoader(Client(2)))


class Waits(Augmented):
    def __getitem__(self, index):
        threading.Event().wait(0.005)
        return index


@workers
def test_stats_advise_concurrency_for_a_dataset_that_waits(workers):
    list(loader := DataLoader(Waits(40), 2, num_workers=workers))
    assert "set concurrency" in loader.stats().advice


@pytest.mark.slow
def test_tune_tries_concurrency():
    tuning = aprefetch.tune(DataLoader(Waits(9999), 8), budget=6)
    assert 8 in [trial.settings["concurrency"] for trial in tuning.trials if not trial.error]
    assert type(tuning.loader()) is DataLoader
    assert tuning.loader().concurrency == tuning.best["concurrency"]


async def test_an_async_sources_work_on_the_loop_is_not_the_consumers():
    async def busy():
        for number in range(40):
            threading.Event().wait(0.002)
            await asyncio.sleep(0)
            yield number

    await collect(batches := stream(busy(), "cpu"))
    assert batches.stats().bottleneck == "source"
    assert "own_loop=True" in batches.stats().advice


async def test_own_loop_reads_while_a_step_blocks():
    reached = threading.Event()

    async def source():
        for number in range(5):
            await asyncio.sleep(0)
            yield torch.tensor(number)
        reached.set()

    seen = []
    async for batch in stream(source(), "cpu", own_loop=True):
        assert reached.wait(PATIENCE)
        seen.append(int(batch))
    assert seen == list(range(5))


def test_own_loop_serves_plain_for_on_one_loop_for_all_passes():
    class Loops:
        async def __aiter__(self):
            yield id(asyncio.get_running_loop())

    batches = stream(Loops(), "cpu", own_loop=True, depth=0)
    assert list(batches) == list(batches)
    kept = stream(arange(20), "cpu", own_loop=True)
    assert [next(iter(kept)), *kept] == list(range(20))


def test_own_loop_finishes_a_dropped_generator_on_its_loop():
    finished = threading.Event()

    async def source():
        try:
            while True:
                yield 0
        finally:
            await asyncio.sleep(0)
            finished.set()

    next(iter(stream(source(), "cpu", own_loop=True)))
    assert finished.wait(PATIENCE)
    wait_until_clean()


def test_a_worker_may_owe_thousands_of_batches():
    dataset = Numbers(3000, stuck_from=1)
    with DataLoader(dataset, num_workers=1, prefetch_factor=2000) as loader:
        assert int(next(iter(loader))) == 0
    assert len(list(DataLoader(Client(2000, 1000), num_workers=1, concurrency=1000))) == 2000


class Fickle(Client):
    """Its first context fails: as it is entered, or in a task of its own."""

    def __init__(self, later):
        super().__init__(4)
        self.later, self.visits = later, 0

    async def __aenter__(self):
        await super().__aenter__()
        self.visits += 1
        self.stuck_from = 0 if self.visits == 1 else None
        self.group = await asyncio.TaskGroup().__aenter__()
        if self.visits == 1 and self.later:
            self.group.create_task(self.fail())
        elif self.visits == 1:
            await self.fail()

    async def fail(self):
        raise ConnectionResetError

    async def __aexit__(self, *exc_info):
        await self.group.__aexit__(*exc_info)


@workers
@pytest.mark.parametrize("later", [False, True])
def test_a_context_that_fails_is_an_error_or_is_retried(workers, later):
    with pytest.raises(Exception) as caught:
        list(DataLoader(Fickle(later), num_workers=workers))
    assert "ConnectionResetError" in repr(caught.value)
    assert values(DataLoader(Fickle(later), num_workers=workers, retries=1)) == [0, 1, 2, 3]


def test_leaving_a_pass_cancels_a_persistent_workers_reads():
    dataset = Client(9, stuck_from=1)
    options = {"persistent_workers": True, "concurrency": 2, "timeout": PATIENCE}
    with DataLoader(dataset, num_workers=1, **options) as loader:
        for _ in range(3):
            next(iterator := iter(loader))
            assert all(dataset.begun.acquire(timeout=PATIENCE) for _ in range(3))
            iterator.close()


class Endless(Client):
    async def __aiter__(self):
        yield 0
        await asyncio.Event().wait()


def test_closing_exits_an_async_iterable_that_waits_in_a_worker():
    next(iterator := iter(DataLoader(dataset := Endless(0), num_workers=1)))
    iterator.close()
    assert dataset.counts()[:2] == [1, 1]


def test_each_new_failure_of_a_context_has_its_own_retries():
    class DropsOften:
        def __len__(self):
            return 6

        async def __aenter__(self):
            self.group, self.served = await asyncio.TaskGroup().__aenter__(), False

        async def __aexit__(self, *exc_info):
            await self.group.__aexit__(*exc_info)

        async def __getitem__(self, index):
            if self.served:
                await self.group.create_task(Fickle.fail(self))
            self.served = True
            return index

    with pytest.warns(RuntimeWarning, match="read again"):
        assert values(DataLoader(DropsOften(), concurrency=1, retries=1)) == list(range(6))


def test_a_stray_cancellation_does_not_stop_the_reading():
    class Careless:
        def __len__(self):
            return 20

        async def __getitem__(self, index):
            self.loop, self.task = asyncio.get_running_loop(), asyncio.current_task()
            return index

    async def cancel_once_idle():
        await turns()
        dataset.task.cancel()

    first = next(batches := iter(DataLoader(dataset := Careless(), concurrency=1)))
    asyncio.run_coroutine_threadsafe(cancel_once_idle(), dataset.loop).result(PATIENCE)
    assert values([first, *batches]) == list(range(20))


def test_two_loaders_inside_one_async_dataset_are_refused():
    class Shared(contextlib.AsyncExitStack):
        def __len__(self):
            return 2

        async def __getitem__(self, index):
            return index

    next(training := iter(DataLoader(dataset := Shared())))
    with pytest.raises(RuntimeError, match="two loaders have entered one Shared"):
        list(DataLoader(dataset))
    training.close()
    assert values(DataLoader(dataset)) == [0, 1]
