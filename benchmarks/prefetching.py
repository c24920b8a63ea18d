"""`stream` beside other prefetchers, which hide a source's time and cannot shorten it."""

import time
from functools import partial
from statistics import median

import torch
from torch.utils.data import DataLoader

import aprefetch

from . import workloads
from .contenders import DEPTH, PEERS, ours, ours_sync, plain
from .measure import Table, interleave, percentile, ratio, timed, timer_lateness

EVERYONE = PEERS | {"async for": ours, "for": ours_sync}
PAIR = (torch.zeros(32, 8), torch.zeros(32))


def nothing(_):
    pass


def per_batch(run, source, step, **options):
    return lambda: timed(partial(run, source, step, **options)) / len(source)


def our_speeds(title, races):
    """Return a table with a row for each race, and our speed relative to each peer in it."""
    loops = {name: "async for" if name == "to_thread" else "for" for name in PEERS}
    rows = [
        [workload, *(ratio(times[name], times[loop]) for name, loop in loops.items())]
        for workload, times in races.items()
    ]
    return Table(f"{title}: the speed of stream relative to each", ["Workload", *PEERS], rows)


class Loads:
    """Takes the given times to yield its batches."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return len(self.seconds)

    def __iter__(self):
        for seconds in self.seconds:
            if seconds:
                time.sleep(seconds)
            yield PAIR


def overlap():
    cases = {
        "3 ms load, 4 ms step": (Loads([0.003] * 200), 0.004),
        "4 ms load, 3 ms step": (Loads([0.004] * 200), 0.003),
        "bursty 3 ms load, 4 ms step": (Loads([0, 0, 0, 0, 0, 0.018] * 33), 0.004),
    }
    races = {}
    for workload, (source, seconds) in cases.items():

        def step(_, seconds=seconds):
            time.sleep(seconds)

        contenders = {name: per_batch(run, source, step) for name, run in EVERYONE.items()}
        races[workload] = interleave(contenders, 3)
    yield our_speeds("Overlap", races)


def race(dataset, step, worker_counts=(0, 1, 2), rounds=9):
    """Give each contender the worker count at which it is fastest."""

    def at_best(run):
        loaders = [DataLoader(dataset, 32, num_workers=workers) for workers in worker_counts]
        contenders = [per_batch(run, loader, step) for loader in loaders]
        return min(contenders, key=lambda each: each()) if contenders[1:] else contenders[0]

    return interleave({name: at_best(run) for name, run in EVERYONE.items()}, rounds)


def end_to_end():
    races = {
        "JPEGs into a CNN": race(workloads.Jpegs(32 * 20), workloads.cnn_step()),
        "text into a transformer": race(workloads.Sentences(32 * 40), workloads.transformer_step()),
    }
    yield our_speeds("Training on the CPU", races)


def tabular():
    step = workloads.mlp_step()
    races = {
        "one worker": race(workloads.Fields(32 * 100, fields=32), step, [1], rounds=3),
        "no workers": race(workloads.Fields(32 * 300, fields=32), step, [0]),
    }
    yield our_speeds("32 small fields into an MLP", races)


def gil():
    dataset = workloads.Fields(32 * 20, fields=2)
    races = {
        name: race(dataset, workloads.python_step, [workers], rounds=15)
        for workers, name in enumerate(["no workers", "one worker"])
    }
    yield our_speeds("A step of pure Python", races)


def lateness():
    async def p99(source):
        async with timer_lateness() as late:
            async for _ in aprefetch.stream(source, "cpu"):
                pass
        return percentile(late, 0.99)

    sources = {
        "JPEGs from 1 worker": DataLoader(workloads.Jpegs(32 * 30), 32, num_workers=1),
        "ready pairs": [PAIR] * 20_000,
    }
    rows = [
        [name, f"{median(aprefetch.run(p99(source)) for _ in range(5)) * 1e3:.2f}"]
        for name, source in sources.items()
    ]
    yield Table("Lateness of a 1 ms timer beside a stream", ["Source", "p99, ms"], rows)


def scaling():
    def run(batches=1000, tensors=4, devices=1):
        source = [[torch.zeros(8) for _ in range(tensors)]] * batches
        fan = aprefetch.fan_out(source, ["cpu"] * devices, mode="broadcast", depth=DEPTH)
        seconds = timed(partial(plain, fan.lockstep(), nothing))
        assert all(member.stats().peak_bytes <= DEPTH * tensors * 32 for member in fan)
        return seconds

    cases = {"batches": {"batches": 10_000}, "tensors": {"tensors": 40}, "devices": {"devices": 10}}
    results = interleave({"base": run} | {n: partial(run, **c) for n, c in cases.items()}, 5)
    rows = [[name, ratio(results[name], results["base"])] for name in cases]
    yield Table("fan_out with ten times the work", ["Ten times the", "Time"], rows)


def hand_off():
    source = [PAIR] * 8000
    contenders = {name: per_batch(run, source, nothing) for name, run in PEERS.items()}
    contenders["SPDL"] = per_batch(PEERS["SPDL"], source[:1000], nothing)
    del contenders["plain loop"]
    contenders["async for"] = per_batch(ours, source, nothing, snapshot=False)
    contenders["for"] = per_batch(ours_sync, source, nothing, snapshot=False)
    times = interleave(contenders, rounds=15)
    pairs = [("async for", "to_thread")]
    pairs += [("for", peer) for peer in ("prefetch_generator", "torchdata.nodes", "SPDL")]
    rows = [[loop, peer, ratio(times[peer], times[loop])] for loop, peer in pairs]
    cost = ", ".join(f"{median(times[n]) * 1e6:.0f} us with {n}" for n in ("async for", "for"))
    yield Table(f"Handing over a ready batch ({cost})", ["Loop", "Against", "Our speed"], rows)
