"""A forked child frees no CUDA state of ours: that would abort it."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from aprefetch import Batcher, Channel, stream, to_host
from aprefetch._batch.tree import flatten
from aprefetch._device.cuda import make_mover

from ..helpers import PATIENCE, run_python, script
from .gpu import DEVICE, numbered, slow_copies, work_on

pytestmark = [
    pytest.mark.fork,
    pytest.mark.filterwarnings("ignore:.*pin_memory.*deprecated:DeprecationWarning"),
]
LARGE = 2**16


def collect_garbage(samples):
    gc.collect()
    return samples[0]


@pytest.fixture(params=["a plain loop", "a stream"])
def validate(request):
    """Forks a worker, from the caller's thread or from ours, that runs the collector."""

    def validate():
        loader = DataLoader(range(2), num_workers=1, collate_fn=collect_garbage)
        assert list(loader if request.param == "a plain loop" else stream(loader)) == [0, 1]

    return validate


@pytest.fixture(autouse=True)
def garbage_stays():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def pinned(count=12):
    return ([batch.pin_memory(), torch.ones(2)] for batch in numbered(count, LARGE))


@pytest.mark.parametrize("transform", [None, lambda batch: [batch[0].clone()]])
def test_in_mid_pass(validate, transform):
    slow_copies(2e7)
    for step, _ in enumerate(stream(pinned(), snapshot=False, transform=transform)):
        if step == 3:
            validate()


def test_with_a_packed_buffer_in_cyclic_garbage(validate):
    mover, batch = make_mover(DEVICE, copy_streams=1, pin=True), [torch.ones(2)]
    cycle = [mover.stage(batch, flatten(batch), snapshot=False, shared=False)]
    with mover.settings_restored():
        mover.move(cycle[0])
    cycle.append(cycle)
    del cycle
    validate()


def test_after_break_behind_a_backlog(validate):
    batches = stream(list(pinned()), snapshot=False)
    for step, batch in enumerate(batches):
        work_on(batch[0], 0.2)
        if step == 3:
            break
    del batches, batch
    validate()


@pytest.mark.parametrize("what", ["batch", "iterator", "download", "channel"])
def test_with_cyclic_garbage(validate, what):
    iterator = iter(stream(pinned(), snapshot=False))
    batch, channel = next(iterator), Channel(1)
    channel.put_sync(batch)
    download = to_host(batch)
    download_state = download.cr_frame.f_locals.copy()
    download.close()
    cycle = [
        {"batch": batch, "iterator": iterator, "download": download_state, "channel": channel}[what]
    ]
    cycle.append(cycle)
    del iterator, batch, channel, download, download_state, cycle
    validate()
    gc.collect()


def test_with_a_batch_in_another_threads_locals(validate):
    local = threading.local()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: setattr(local, "batches", list(stream(pinned(2), DEVICE)))).result()
        validate()


async def test_with_to_host_busy(validate):
    (batch,) = stream(pinned(1))
    work_on(batch[0], 0.5)
    waits = [asyncio.create_task(to_host(batch)) for _ in range(3)]
    del batch
    await asyncio.sleep(0)
    validate()
    assert [got[1].tolist() for got in await asyncio.gather(*waits)] == [[1, 1]] * 3


async def test_with_a_batcher_busy(validate):
    inside, go_on = threading.Event(), threading.Event()

    def model(batch):
        inside.set()
        assert go_on.wait(PATIENCE)
        return batch

    async with Batcher(model, DEVICE, max_size=1, collate=lambda rows: rows[0][None]) as batcher:
        samples = [torch.ones(LARGE).pin_memory(), *stream(numbered(2, 4))]
        replies = [asyncio.create_task(batcher.submit(sample)) for sample in samples]
        del samples
        await asyncio.to_thread(inside.wait)
        validate()
        go_on.set()
        assert [int(reply[0]) for reply in await asyncio.gather(*replies)] == [1, 0, 1]


def test_a_child_that_drops_everything_and_exits_normally():
    code = """
    import os, sys, torch, aprefetch
    batches = aprefetch.stream([[torch.ones(2**16), torch.ones(2)]] * 20, transform=list)
    iterator = iter(batches)
    batch = [next(iterator) for _ in range(5)]
    if not (child := os.fork()):
        batches.stats()
        del batch, iterator, batches
        sys.exit()
    print(os.waitpid(child, 0)[1], len(list(iterator)))
    """
    assert run_python(*script(code)) == "0 15\n"
