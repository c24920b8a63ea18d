"""Thousands of passes with the cyclic GC off, and how fast faults are handled."""

import argparse
import asyncio
import contextlib
import gc
import multiprocessing
import signal
import threading
from time import perf_counter

import psutil
import torch

import aprefetch

from .measure import Table, duration, report, run_sections, timed, timer_lateness
from .processes import start_python

PASSES, BATCHES = 2000, 1_000_000
STUCK = """
    import signal, threading, torch, aprefetch
    signal.signal(signal.SIGINT, signal.default_int_handler)
    inside = threading.Semaphore(0)

    def stuck(call):
        yield 0
        inside.release()
        while True:
            call()

    square = torch.ones(200, 200)
    calls = threading.Event().wait, lambda: square @ square
    kept = [iter(aprefetch.stream(stuck(call), "cpu")) for call in calls]
    for iterator in kept:
        next(iterator)
        inside.acquire()
"""


class Numbers:
    def __init__(self, length, stuck_from):
        self.length, self.stuck_from = length, stuck_from

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index >= self.stuck_from:
            threading.Event().wait()
        return index


def numbers(length, workers, stuck_from=None):
    return torch.utils.data.DataLoader(Numbers(length, stuck_from or length), num_workers=workers)


def wait_until_clean():
    while ours := [each for each in threading.enumerate() if each.name.startswith("aprefetch")]:
        ours[0].join()


def usage():
    wait_until_clean()
    process = psutil.Process()
    return (
        f"{process.memory_info().rss / 2**20:.1f} MiB",
        threading.active_count(),
        process.num_fds(),
        len(process.memory_maps(grouped=False)),
    )


async def many_batches():
    """One pass in ten has workers and ends by `break`; one in ten ends in an error."""
    batch = (torch.ones(32, 8), torch.ones(32))
    sources = [[batch] * 625] * 8 + [numbers(99, workers=1), [batch, None]]
    rows, delivered = [], 0
    for number in range(1, PASSES + 1):
        source = sources[number % 10]
        with contextlib.suppress(TypeError):
            async for _ in aprefetch.stream(source, "cpu", transform=len):
                delivered += 1
                if not isinstance(source, list):
                    break
        if number % (PASSES // 5) == 0:
            rows.append((number, delivered, *usage()))
    assert delivered >= BATCHES
    return rows


async def many_workers(make):
    """Each pass starts a worker, whose batches come in slots. Every other one ends by `break`."""
    dataset = torch.utils.data.TensorDataset(torch.ones(32, 2**14), torch.arange(32))
    loader, rows, delivered = make(dataset, 8, num_workers=1), [], 0
    for number in range(1, PASSES + 1):
        async for _ in loader:
            delivered += 1
            if number % 2:
                break
        if number % (PASSES // 5) == 0:
            rows.append((number, delivered, *usage()))
    return rows


def soak():
    def streamed(*arguments, **options):
        return aprefetch.stream(torch.utils.data.DataLoader(*arguments, **options), "cpu")

    header = ["Passes", "Batches", "Memory", "Threads", "Descriptors", "Mappings"]
    yield Table("stream", header, aprefetch.run(many_batches()))
    yield Table("stream, with slots", header, aprefetch.run(many_workers(streamed)))
    yield Table("DataLoader", header, aprefetch.run(many_workers(aprefetch.DataLoader)))


async def after_break():
    async for _ in aprefetch.stream(numbers(99, workers=2), "cpu"):
        break
    return {"clean after a bare break": timed(wait_until_clean)}


async def stuck_workers():
    async with timer_lateness() as late:
        async with aprefetch.stream(numbers(99, workers=2, stuck_from=1), "cpu") as batches:
            await anext(aiter(batches))
            start = perf_counter()
        closing = perf_counter() - start
    return {"close with stuck workers": closing, "longest stall of the loop then": max(late)}


async def killed_worker():
    iterator = aiter(aprefetch.stream(numbers(99, workers=2, stuck_from=1), "cpu"))
    await anext(iterator)
    multiprocessing.active_children()[0].kill()
    start = perf_counter()
    with contextlib.suppress(RuntimeError):
        await anext(iterator)
    seconds = perf_counter() - start
    wait_until_clean()
    return {"error after a worker is killed": seconds}


async def stuck_at_exit():
    times = {}
    wait = "    print(flush=True); threading.Event().wait()"
    for name, ending in {"main returns": "    print(flush=True)", "Ctrl-C": wait}.items():
        with start_python("-c", STUCK + ending) as process:
            process.stdout.readline()
            if name == "Ctrl-C":
                process.send_signal(signal.SIGINT)
            times[f"exit with stuck sources, {name}"] = timed(process.communicate)
    return times


def faults():
    worst = {}
    for fault in (after_break, stuck_workers, killed_worker, stuck_at_exit) * 5:
        for name, seconds in asyncio.run(fault()).items():
            worst[name] = max(seconds, worst.get(name, 0))
    yield Table("Faults", ["Fault", "Worst of 5"], [(n, duration(t)) for n, t in worst.items()])


if __name__ == "__main__":
    gc.disable()
    report(run_sections([soak, faults], argparse.ArgumentParser(description=__doc__)))
