"""`stream`: order, options and errors."""

import asyncio
import contextvars
import io
import threading
import traceback

import anyio
import numpy as np
import pytest
import torch
import tqdm
import tqdm.asyncio
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import aprefetch
from aprefetch import stream

from ..helpers import (
    PATIENCE,
    Counted,
    Gated,
    arange,
    collect,
    numbers,
    refilled,
    turns,
    values,
)


def identity(batch):
    return batch


@pytest.mark.parametrize("transform", [None, identity])
@pytest.mark.parametrize("depth", [0, 1, 8])
async def test_every_pass_gives_each_batch_once_and_in_order(depth, transform):
    batches = stream(Counted(50), "cpu", depth=depth, transform=transform)
    assert values(await collect(batches)) == values(batches) == list(range(50))


@pytest.mark.parametrize("depth", [0, 1, 8])
async def test_an_async_source(depth):
    assert await collect(stream(arange(50), "cpu", depth=depth)) == list(range(50))


async def test_an_async_source_that_refills_a_large_buffer():
    async def source():
        for batch in refilled(20, size=2**17):
            yield batch

    batches = await collect(stream(source(), "cpu"))
    assert [batch.unique().tolist() for batch in batches] == [[n] for n in range(20)]


async def test_an_anyio_memory_stream_inside_a_task_group():
    send, receive = anyio.create_memory_object_stream(1)

    async def produce():
        with send:
            for number in range(9):
                await send.send(number)

    with receive:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(produce)
            assert await collect(stream(receive, "cpu")) == list(range(9))


def test_plain_for_refuses_an_async_only_source():
    with pytest.raises(TypeError, match="async-only"):
        iter(stream(arange(3), "cpu"))


async def test_a_source_with_both_protocols_is_read_on_one_other_thread():
    class Both(Counted):
        def __aiter__(self):
            raise AssertionError

    source = Both(20)
    await collect(stream(source, "cpu"))
    assert len(source.threads) == 1
    assert threading.get_ident() not in source.threads


def test_nothing_touches_the_source_before_a_batch_is_asked_for():
    source = Counted(3)
    with stream(source, "cpu") as batches:
        iter(batches)
    assert source.passes == 0


@pytest.mark.parametrize(
    ("options", "ahead"),
    [
        ({"depth": 0}, 0),
        ({"depth": 3}, 3),
        ({"depth": 3, "transform": identity}, 3),
        ({"max_bytes": 1600}, 2),
        ({"max_bytes": 1}, 1),
    ],
)
async def test_read_ahead_fills_its_bound_and_no_more_while_the_loop_is_blocked(options, ahead):
    source = Counted(30, size=100)
    async with stream(source, "cpu", **options) as batches:
        iterator = aiter(batches)
        for delivered in range(1, 6):
            await anext(iterator)
            source.wait_for(delivered + ahead)
            assert source.fetched == delivered + ahead
    assert source.fetched == 5 + ahead
    assert batches.stats().dropped == ahead


async def test_every_await_gives_other_tasks_a_turn():
    source, ticks = Counted(8), []
    iterator = aiter(stream(source, "cpu"))
    await anext(iterator)
    source.wait_for(8)
    for number in range(6):
        asyncio.get_running_loop().call_soon(ticks.append, number)
        await anext(iterator)
        assert ticks[-1] == number


@pytest.mark.parametrize("depth", [0, 2])
async def test_tasks_may_share_an_iterator(depth):
    iterator = aiter(stream(range(200), "cpu", depth=depth))
    shares = await asyncio.gather(*(collect(iterator) for _ in range(4)))
    assert sorted(number for share in shares for number in share) == list(range(200))


async def test_a_new_pass_ends_the_one_before():
    batches = stream(range(9), "cpu")
    first = aiter(batches)
    await anext(first)
    second = aiter(batches)
    with pytest.raises(anyio.ClosedResourceError):
        await anext(first)
    assert await collect(second) == list(range(9))


async def test_closing_wakes_a_waiting_task_and_allows_a_later_pass():
    source = Gated(2)
    batches = stream(source, "cpu", depth=0, restart=True)
    waiting = asyncio.create_task(anext(aiter(batches)))
    await turns()
    source.wait_until_reached()
    closing = asyncio.create_task(batches.aclose())
    with pytest.raises(anyio.ClosedResourceError):
        await waiting
    source.open(3)
    await closing
    assert await collect(batches) == [0, 1]


async def test_len_device_source_and_progress_bars():
    loader = numbers(6, batch_size=2)
    batches = stream(loader, "cpu")
    assert (len(batches), batches.device, batches.source) == (3, torch.device("cpu"), loader)
    assert len(list(tqdm.tqdm(batches, file=io.StringIO()))) == 3
    assert len(await collect(tqdm.asyncio.tqdm(batches, file=io.StringIO()))) == 3
    with pytest.raises(TypeError):
        len(stream(iter([]), "cpu"))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_transform_runs_without_grad_or_the_callers_autocast(device):
    def describe(batch):
        on_caller = threading.current_thread() is threading.main_thread()
        return (
            batch.device.type,
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu"),
            on_caller,
        )

    with torch.autocast("cpu"):
        seen = list(stream([torch.ones(1)], device, transform=describe))
    assert seen == [(device, False, False, device == "meta")]


def test_the_source_sees_the_callers_grad_mode_and_context_variables():
    variable = contextvars.ContextVar("variable")
    variable.set("set")
    source = ((torch.is_grad_enabled(), variable.get()) for _ in range(1))
    with torch.no_grad():
        assert list(stream(source, "cpu")) == [(False, "set")]


def test_a_refilled_buffer_is_snapshotted():
    assert [batch[0] for batch in list(stream(refilled(20), "cpu"))] == list(range(20))


def test_snapshot_is_skipped_only_where_batches_are_fresh():
    tensor = torch.ones(2)

    def is_copied(source, **options):
        return next(iter(stream(source, "cpu", **options))) is not tensor

    assert is_copied([tensor])
    assert is_copied(DataLoader([tensor], batch_size=None))
    assert is_copied(DataLoader([0], collate_fn=lambda _: tensor))
    assert not is_copied([tensor], snapshot=False)

    class Stacks(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *arguments):
            return (
                tensor
                if function is torch.stack
                else super().__torch_function__(function, *arguments)
            )

    stacking = DataLoader([torch.ones(2).as_subclass(Stacks)])
    assert not is_copied(stacking) and is_copied(stacking, snapshot=True)
    (channel := aprefetch.Channel(1, snapshot=False)).put_sync(tensor)
    assert not is_copied(channel)


class Failing:
    def __init__(self, error, where):
        self.error, self.where = error, where

    def __iter__(self):
        self.fail_in("iter")
        self.count = 0
        return Failing.Iterator(self)

    def fail_in(self, where):
        if where == self.where:
            raise self.error

    def transform(self, number):
        if number == 2:
            self.fail_in("transform")
        return number

    class Iterator:
        def __init__(self, source):
            self.source, self.numbers = source, iter(range(9))

        def __next__(self):
            if (number := next(self.numbers)) == 2:
                self.source.fail_in("next")
            return number


class Odd(BaseException):
    pass


@pytest.mark.parametrize("where", ["iter", "next", "transform"])
@pytest.mark.parametrize("kind", [ValueError, TimeoutError, KeyboardInterrupt, SystemExit, Odd])
async def test_an_error_is_raised_in_its_place_and_finishes_the_iterator(kind, where):
    source, seen = Failing(kind(), where), []
    iterator = aiter(stream(source, "cpu", transform=source.transform, after_error="stop"))
    with pytest.raises(kind) as caught:
        async for number in iterator:
            seen.append(number)
    assert caught.value is source.error
    assert traceback.extract_tb(caught.tb)[-1].name == "fail_in"
    assert seen == ([] if where == "iter" else [0, 1])
    with pytest.warns(RuntimeWarning, match="after_error"):
        assert await collect(iterator) == []


@pytest.mark.parametrize("where", ["iter", "next", "transform"])
@pytest.mark.parametrize(
    "kind", [StopIteration, StopAsyncIteration, GeneratorExit, asyncio.CancelledError]
)
async def test_no_exception_passes_for_a_normal_end(kind, where):
    source = Failing(kind(), where)
    batches = stream(source, "cpu", transform=source.transform, restart=True)
    if (kind, where) == (StopIteration, "next"):
        assert await collect(batches) == [0, 1]
        return
    with pytest.raises(RuntimeError, match=kind.__name__) as caught:
        await collect(batches)
    assert caught.value.__cause__ is source.error
    with pytest.raises(RuntimeError, match=kind.__name__):
        list(batches)


@pytest.mark.parametrize(
    ("error", "expected"), [(KeyError(), KeyError), (asyncio.CancelledError(), RuntimeError)]
)
async def test_an_async_sources_error_is_raised_in_its_place(error, expected):
    async def source():
        yield 0
        raise error

    iterator = aiter(stream(source(), "cpu"))
    assert await anext(iterator) == 0
    with pytest.raises(expected):
        await anext(iterator)


def test_a_transform_that_fails_on_the_consumers_thread_finishes_the_iterator():
    iterator = iter(
        stream([1, 0, 1], "meta", transform=lambda number: 1 // number, after_error="stop")
    )
    assert next(iterator) == 1
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    with pytest.warns(RuntimeWarning, match="after_error"):
        assert list(iterator) == []


def _generator_function():
    yield


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"depth": -1}, ValueError, "depth .* at least 0, not -1"),
        ({"depth": 1.5}, TypeError, "depth .* not 1.5"),
        ({"depth": True}, TypeError, "depth"),
        ({"max_bytes": 0}, ValueError, "max_bytes .* at least 1"),
        ({"copy_streams": 0}, ValueError, "copy_streams"),
        ({"timeout": 0}, ValueError, "timeout .* above 0"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"timeout": "1"}, TypeError, "timeout"),
        ({"transform": 3}, TypeError, "transform .* callable, not 3"),
        ({"transform": asyncio.sleep}, TypeError, "transform .* not async"),
        ({"snapshot": "no"}, TypeError, "snapshot .* True or False"),
        ({"pin": None}, TypeError, "pin"),
        ({"keep_on_host": "names"}, TypeError, r"keep_on_host .* \['names'\]"),
        ({"checkpoint": True}, TypeError, "StatefulDataLoader"),
        ({"device": "gpu"}, ValueError, "device='gpu' .* 'cuda'"),
        ({"device": -1}, ValueError, "device=-1"),
        ({"device": ["cpu"]}, TypeError, "device="),
        ({"device": "cuda:99"}, ValueError, "device='cuda:99', but"),
        ({"source": 3}, TypeError, "source must be iterable, and 3"),
        ({"source": _generator_function}, TypeError, r"call .* _generator_function\(\)"),
        ({"source": DataLoader}, TypeError, "pass an instance"),
    ],
)
def test_a_wrong_argument_fails_at_the_call(arguments, error, message):
    with pytest.raises(error, match=message):
        stream(**{"source": []} | arguments)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_with_no_gpu_the_default_is_the_cpu_and_cuda_is_refused():
    assert stream([]).device == torch.device("cpu")
    with pytest.raises(ValueError, match="no CUDA device here; use 'cpu'"):
        stream([], "cuda")


def test_trio_gets_a_clear_error():
    async def in_a_block(batches):
        async with batches:
            await collect(batches)

    for main in (collect, in_a_block):
        with pytest.raises(RuntimeError, match="trio is not supported"):
            anyio.run(main, stream([1], "cpu"), backend="trio")


def test_run_uses_uvloop_and_refuses_to_nest():
    async def main():
        with pytest.raises(RuntimeError, match="use `await`"):
            aprefetch.run(asyncio.sleep(PATIENCE))
        return type(asyncio.get_running_loop()).__module__

    assert aprefetch.run(main()) == "uvloop"
    with pytest.raises(TypeError, match=r"main\(\)"):
        aprefetch.run(main)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_seeded_run_gives_the_plain_loops_losses_exactly(workers, run):
    def start():
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(40, 8), torch.randint(2, (40,)))
        model = torch.nn.Sequential(
            torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 2)
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x, y):
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(x), y)).backward()
            optimizer.step()
            return loss.item()

        return DataLoader(data, batch_size=8, shuffle=True, num_workers=workers), step

    def train(wrap):
        loader, step = start()
        batches = wrap(loader)
        return [step(*batch) for _ in range(3) for batch in batches]

    async def train_async():
        loader, step = start()
        batches = stream(loader, "cpu")
        return [step(*batch) for _ in range(3) async for batch in batches]

    assert train(identity) == train(lambda loader: stream(loader, "cpu")) == run(train_async())


def test_depth_0_keeps_a_run_the_same_when_the_source_shares_the_rng():
    def draws(wrap):
        torch.manual_seed(0)
        source = (torch.rand(1) for _ in range(30))
        return [(float(batch), float(torch.rand(1))) for batch in wrap(source)]

    assert draws(identity) == draws(lambda source: stream(source, "cpu", depth=0))


@pytest.mark.fork
@pytest.mark.parametrize("workers", [0, 2])
def test_jpegs_into_a_checkpointed_model_give_the_plain_loops_losses(workers, run, tmp_path):
    from PIL import Image

    noise = np.random.default_rng(0)
    files = [tmp_path / f"{number}.jpg" for number in range(16)]
    for file in files:
        Image.fromarray(noise.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(file)

    class Folder:
        def __len__(self):
            return len(files)

        def __getitem__(self, index):
            pixels = torch.from_numpy(np.array(Image.open(files[index]))).permute(2, 0, 1)
            return pixels.roll(int(torch.randint(9, ())), 2) / 255, index % 2

    async def train(streamed):
        torch.manual_seed(0)
        nn, losses = torch.nn, []
        model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Dropout(), nn.Flatten(), nn.Linear(392, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(images, labels):
            optimizer.zero_grad()
            scores = checkpoint(model, images, use_reentrant=False)
            (loss := nn.functional.cross_entropy(scores, labels)).backward()
            optimizer.step()
            return loss.item()

        loader = DataLoader(Folder(), 2, shuffle=True, num_workers=workers)
        for _ in range(2):
            if streamed:
                losses += [step(*batch) async for batch in stream(loader, "cpu")]
            else:
                losses += [step(*batch) for batch in loader]
        return losses

    assert run(train(True)) == run(train(False))
