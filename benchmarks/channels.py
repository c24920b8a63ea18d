"""`Channel` beside `asyncio.Queue`, and its senders beside `torch.multiprocessing.Queue`."""

import argparse
import asyncio
import collections
import contextlib
import resource
from functools import partial
from itertools import islice
from statistics import median
from time import perf_counter

import anyio
import torch

import aprefetch

from .loading_data import touch
from .measure import Table, interleave, ratio, report, run_sections

CAPACITY = 8


async def _share_out(actors, ours, items=20_000):
    """Return the seconds per item, and the gap between the largest share and the smallest."""
    queue = aprefetch.Channel(CAPACITY) if ours else asyncio.Queue(CAPACITY)
    get = partial(anext, queue) if ours else queue.get

    async def actor(number):
        while True:
            await queue.put(number)

    tasks = [asyncio.create_task(actor(number)) for number in range(actors)]
    await asyncio.sleep(0.05)  # until all are blocked
    shares, start = collections.Counter(), perf_counter()
    for _ in range(items):
        shares[await get()] += 1
        await asyncio.sleep(0)  # a learner that awaits something, so that actors stay blocked
    seconds = (perf_counter() - start) / items
    for task in tasks:
        task.cancel()
    return seconds, max(shares.values()) - min(shares[number] for number in range(actors))


def actors():
    def run(*case):
        return aprefetch.run(_share_out(*case))

    rows = []
    for count in (4, 1000):
        results = interleave({ours: partial(run, count, ours) for ours in (True, False)}, 7)
        (own, gaps), (peer, _) = (zip(*rounds, strict=True) for rounds in results.values())
        rows.append([count, max(gaps), f"{median(own) * 1e6:.1f}", ratio(own, peer)])
    header = ["Actors", "Widest gap in shares", "us an item", "Cost relative to asyncio.Queue"]
    yield Table("Blocked actors", header, rows)


def _act(put, shapes, dtype):
    torch.set_num_threads(1)
    with contextlib.suppress(anyio.ClosedResourceError):
        while True:
            put([torch.ones(shape, dtype=dtype) for shape in shapes])


def _receive(ours, shapes, dtype, count):
    context = torch.multiprocessing.get_context("fork")
    queue = aprefetch.Channel(CAPACITY) if ours else context.Queue(CAPACITY)
    put, get = (queue.sender().put_sync, partial(next, queue)) if ours else (queue.put, queue.get)
    processes = [context.Process(target=_act, args=(put, shapes, dtype)) for _ in range(2)]
    for process in processes:
        process.start()
    for _ in range(50):
        touch(get())
    start = perf_counter()
    for _ in range(count):
        touch(get())
    seconds = (perf_counter() - start) / count
    for process in processes:
        process.kill()
        process.join()
    queue.close()
    return seconds


def senders():
    cases = {
        "8 small tensors": ([(32, 4)] * 8, torch.float32, 500),
        "1 MiB of frames": ([(16, 256, 256)], torch.uint8, 1000),
    }
    rows = []
    for name, case in cases.items():
        times = interleave({ours: partial(_receive, ours, *case) for ours in (True, False)}, 7)
        rows.append([name, ratio(times[False], times[True])])
    title = "Two actor processes: speed relative to torch.multiprocessing.Queue"
    yield Table(title, ["Rollout", "Speed"], rows)


def _burst(sender):
    async def puts():
        await asyncio.gather(*map(sender.put, range(32)))

    asyncio.run(puts())


def crowd():
    """40 actor processes with 32 puts each, under the usual limit of descriptors."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    channel, context = aprefetch.Channel(64), torch.multiprocessing.get_context("fork")
    processes = [context.Process(target=_burst, args=(channel.sender(),)) for _ in range(40)]
    for process in processes:
        process.start()
    got = sum(1 for _ in islice(aprefetch.stream(channel, "cpu", timeout=30), 40 * 32))
    for process in processes:
        process.join()
    channel.close()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    yield Table("40 actors with 32 puts each", ["Put", "Arrived"], [[40 * 32, got]])


if __name__ == "__main__":
    torch.set_num_threads(1)
    report(run_sections([actors, senders, crowd], argparse.ArgumentParser(description=__doc__)))
