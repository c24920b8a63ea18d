"""Code in this process runs beside the step only once that has been seen to be harmless."""

import asyncio
import datetime
import itertools
import random
import threading
from time import perf_counter
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import checkpoint, data

import aprefetch
from aprefetch import fan_out, stream
from aprefetch._sources import turns
from aprefetch._sync import overlap
from aprefetch._sync.waiting import sleep_until
from aprefetch._torch_private import dispatch

from ..helpers import PATIENCE, Counted, collect, run_python, script

DRAWS = [lambda: torch.rand(1).item(), np.random.rand, np.random.randn, random.random]
every_generator = pytest.mark.parametrize("draw", DRAWS)


class Drawing:
    def __init__(self, draw, start=0, length=12):
        self.draw, self.start, self.length = draw, start, length
        self.reads = threading.Semaphore(0)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads.release()
        return float(self.draw() if index >= self.start else index)


class AsyncDrawing(Drawing):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return super().__getitem__(index)


def run_of(make, draw):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    return [(batch.tolist(), draw()) for _ in range(2) for batch in make()]


READERS = {
    "stream": lambda d, **o: stream(data.DataLoader(d, 2, **o), "cpu"),
    "nested": lambda d, **o: stream(stream(data.DataLoader(d, 2, **o), "cpu"), "cpu"),
    "transform": lambda d, **o: aprefetch.DataLoader(d, 2, transform=torch.clone, **o),
    "threads": lambda d, **o: aprefetch.DataLoader(d, 2, concurrency=4, **o),
    "async": lambda d, **o: aprefetch.DataLoader(AsyncDrawing(d.draw, d.start), 2, **o),
    "stream of threads": lambda d, **o: stream(
        aprefetch.DataLoader(d, 2, concurrency=4, **o), "cpu"
    ),
}


@every_generator
@pytest.mark.parametrize("reader", READERS)
def test_a_dataset_that_draws_gives_the_plain_loops_run(reader, draw):
    plain = run_of(lambda: data.DataLoader(Drawing(draw), 2, shuffle=True), draw)
    assert run_of(lambda: READERS[reader](Drawing(draw), shuffle=True), draw) == plain


@pytest.mark.parametrize("reader", ["stream", "nested", "transform"])
def test_a_late_draw_from_torch_is_held_until_its_turn(reader):
    plain = run_of(lambda: data.DataLoader(Drawing(DRAWS[0], 7), 2), DRAWS[0])
    assert run_of(lambda: READERS[reader](Drawing(DRAWS[0], 7)), DRAWS[0]) == plain


@pytest.mark.parametrize("reader", ["stream", "threads"])
def test_a_draw_never_lands_between_a_checkpoints_two_forward_passes(reader):
    dataset = Drawing(DRAWS[0], start=4)

    def block(x):
        return torch.nn.functional.dropout(x, 0.5)

    for number, _ in enumerate(READERS[reader](dataset)):
        before = torch.get_rng_state()
        if number == 1:  # the first sample that draws has been begun
            assert all(dataset.reads.acquire(timeout=PATIENCE) for _ in range(5))
        assert torch.equal(before, torch.get_rng_state())
        y = checkpoint.checkpoint(block, x := torch.ones(64).requires_grad_(), use_reentrant=False)
        y.sum().backward()
        assert torch.equal(x.grad, y)


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_a_loader_that_only_shuffles_or_has_its_own_generator_is_read_ahead(generator):
    dataset = Drawing(lambda: 0 if generator is None else torch.rand(1, generator=generator))
    iterator = iter(batches := stream(data.DataLoader(dataset, shuffle=True), "cpu"))
    next(iterator), next(iterator)
    assert all(dataset.reads.acquire(timeout=PATIENCE) for _ in range(8))
    assert "runs only" not in batches.stats().advice


def test_the_default_generator_counts_when_it_is_named():
    def draw():
        return torch.rand(1, generator=torch.default_generator).item()

    plain = run_of(lambda: data.DataLoader(Drawing(draw, 7), 2), draw)
    assert run_of(lambda: READERS["stream"](Drawing(draw, 7)), draw) == plain


def test_stats_say_what_is_held_and_force_overlap_frees_it():
    list(batches := READERS["stream"](Drawing(np.random.rand)))
    assert "The source draws from NumPy's" in batches.stats().advice
    assert "force_overlap=True" in batches.stats().advice
    dataset = Drawing(DRAWS[0])
    next(iterator := iter(stream(data.DataLoader(dataset), "cpu", force_overlap=True)))
    assert all(dataset.reads.acquire(timeout=PATIENCE) for _ in range(8))
    iterator.close()


def test_batches_are_read_ahead_behind_a_transform_that_draws():
    source, calls = Counted(20), []
    iterator = iter(batches := stream(source, "cpu", transform=lambda _: calls.append(DRAWS[0]())))
    for _ in range(3):
        next(iterator)
    source.wait_for(10)
    assert len(calls) == 3
    assert batches.stats().advice.startswith("The transform draws")


def test_two_zipped_streams_shuffle_as_their_loaders_do():
    def run(wrap):
        torch.manual_seed(0)
        loaders = [wrap(data.DataLoader(range(8), 2, shuffle=True)) for _ in range(2)]
        return torch.stack([torch.cat(pair) for pair in zip(*loaders, strict=True)]).tolist()

    assert run(lambda loader: stream(loader, "cpu")) == run(lambda loader: loader)


async def test_seed_keeps_its_promise_under_async_for_with_no_workers():
    def make():
        return aprefetch.DataLoader(Drawing(DRAWS[0]), 2, seed=1)

    assert [b.tolist() for b in await collect(make())] == [b.tolist() for b in make()]


async def test_a_source_on_its_own_loop_keeps_to_its_turn():
    async def drawn():
        for _ in range(6):
            yield torch.rand(1)

    plain = run_of(lambda: (torch.rand(1) for _ in range(6)), DRAWS[0])
    assert run_of(lambda: stream(drawn(), "cpu", own_loop=True), DRAWS[0]) == plain


@every_generator
@pytest.mark.parametrize("where", ["source", "transform"])
async def test_members_on_their_own_refuse_code_that_draws(where, draw):
    source = data.DataLoader(Drawing(draw if where == "source" else float))
    transform = (lambda _: draw()) if where == "transform" else None
    with fan_out(source, ["cpu"] * 2, transform=transform) as fan:
        outcomes = await asyncio.gather(*map(collect, fan), return_exceptions=True)
    errors = [each for each in outcomes if isinstance(each, RuntimeError)]
    assert errors
    assert all(f"the {where} draws" in str(e) and "lockstep()" in str(e) for e in errors)


async def test_members_on_their_own_take_a_loader_that_shuffles_while_they_draw():
    async def consume(member):
        return [(int(batch), torch.rand(1))[0] async for batch in member]

    with fan_out(data.DataLoader(range(20), shuffle=True), ["cpu"] * 2) as fan:
        shares = await asyncio.gather(*map(consume, fan))
    assert sorted(itertools.chain(*shares)) == list(range(20))


def test_a_held_draw_is_never_made_once_the_pass_is_closed():
    dataset = Drawing(DRAWS[0], start=3)
    with stream(data.DataLoader(dataset), "cpu") as batches:
        next(iterator := iter(batches)), next(iterator)
        assert all(dataset.reads.acquire(timeout=PATIENCE) for _ in range(4))
        before = torch.get_rng_state()
    assert torch.equal(before, torch.get_rng_state())


def train_with_a_late_collective(rank, store):
    def source():
        for number in range(8):
            total = torch.tensor([float(number)])
            if number >= 4:
                dist.all_reduce(total)
                dist.barrier()
            yield total

    dist.init_process_group("gloo", store, datetime.timedelta(seconds=PATIENCE), 2, rank)
    model, seen = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), []
    for batch in stream(source(), "cpu"):
        model(batch).sum().backward()
        seen.append(int(batch))
    assert seen == [0, 1, 2, 3, 8, 10, 12, 14]


@pytest.mark.slow
def test_a_collective_keeps_its_place_among_ddps(tmp_path):
    code = f"""
    import torch
    from tests.sync.test_overlap import train_with_a_late_collective as train
    torch.multiprocessing.start_processes(train, ("file://{tmp_path}/s",), 2, start_method="fork")
    """
    run_python(*script(code), env={"GLOO_SOCKET_IFNAME": "lo"})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_compiled_function_can_loop_over_each_kind():
    @torch.compile(backend="eager")
    def epoch(make):
        total = torch.zeros(())
        for batch in make():
            total = total + batch.sum()
        return total

    loader = data.DataLoader(torch.arange(8.0), 2, num_workers=1)
    makers = [
        lambda: stream(loader, "cpu"),
        lambda: stream(loader, "cpu", depth=0),
        lambda: (batch for _, batch in stream(loader, "cpu").steps(4)),
        lambda: (torch.cat(pair) for pair in fan_out(loader, ["cpu"] * 2).lockstep()),
    ]
    assert [epoch(make) for make in makers] == [28] * 4


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_call_that_fails_before_it_draws_proves_nothing(shuffled):
    trust = overlap.Trust("the source")
    guard = overlap.Guard(trust, mock.Mock(spec=overlap.Consumer))
    if shuffled:
        with guard:
            np.random.rand()
    verdict = trust.verdict
    with pytest.raises(OSError, match="bad file"), guard:
        raise OSError("bad file")
    assert trust.verdict is verdict


@pytest.mark.parametrize("train", [None, True, False])
def test_fused_dropout_is_heard_whenever_it_draws(train):
    heard, before = [], torch.get_rng_state()
    dispatch.listen_on_this_thread(heard.append)
    try:
        torch.native_dropout(torch.ones(4), 0.5, train)
    finally:
        dispatch.listen_on_this_thread(None)
    assert bool(heard) == (not torch.equal(before, torch.get_rng_state()))


def test_a_reader_that_waits_to_fork_does_not_hang_a_second_stream():
    has_left, is_inside = threading.Event(), threading.Event()

    def batches():
        yield 0
        is_inside.set()
        assert has_left.wait(PATIENCE)
        with overlap.consumer_paused():
            pass
        yield 1

    source = batches()
    with stream(source, "cpu") as first:
        for _ in first:
            assert is_inside.wait(PATIENCE)
            break
        has_left.set()
        with pytest.raises(RuntimeError, match="restart"):
            next(iter(stream(source, "cpu")))
        assert list(first) == [1]


def forked_draw():
    with torch.random.fork_rng([]):
        return torch.rand(1).item()


def test_a_late_fork_rng_does_not_rewind_the_steps_generator():
    def run(wrap):
        torch.manual_seed(0)
        dataset, drawn = Drawing(forked_draw, start=3, length=6), []
        for number, batch in enumerate(wrap(data.DataLoader(dataset))):
            if number == 1 and wrap is not iter:
                wait_until_parked(streams[0])
            drawn += [float(batch), DRAWS[0]()] if number else []
        return drawn

    def wait_until_parked(batches):
        guard = batches._pipeline.latest.producer.guard
        assert sleep_until(turns.changed, lambda: guard.is_parked, perf_counter() + PATIENCE)

    streams = []
    assert run(lambda loader: streams.append(stream(loader, "cpu")) or streams[0]) == run(iter)


@pytest.mark.parametrize("module", [random, np.random])
def test_code_that_puts_a_global_state_back_is_held_too(module):
    names = ("getstate", "setstate") if module is random else ("get_state", "set_state")

    def seeded_draw():
        saved = getattr(module, names[0])()
        module.seed(1)
        value = module.random()
        getattr(module, names[1])(saved)
        return value

    setter = getattr(module, names[1])
    list(batches := READERS["stream"](Drawing(seeded_draw)))
    assert "runs only while" in batches.stats().advice
    assert getattr(module, names[1]) is setter
