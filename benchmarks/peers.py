"""`make bench`: aprefetch beside its peers. Name some sections to run only those."""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial
from statistics import median

import torch
from torch.utils.data import DataLoader

import aprefetch
from tests import standin
from tests.standin.build import obstacle

from . import workloads
from .contenders import DEPTH, PEERS, ours, ours_sync, plain
from .gpu_check import supervisor
from .gpu_check.workloads import WORKLOADS
from .measure import against, duration, interleave, percentile, print_table, timed, timer_lateness

PAIR = (torch.zeros(32, 8), torch.zeros(32))


def nothing(_):
    pass


def per_batch(run, source, step, **options):
    return lambda: timed(partial(run, source, step, **options)) / len(source)


def hand_off():
    source = [PAIR] * 8000
    contenders = {name: per_batch(run, source, nothing) for name, run in PEERS.items()}
    contenders["SPDL"] = per_batch(PEERS["SPDL"], source[:1000], nothing)
    del contenders["plain loop"]
    contenders["ours"] = per_batch(ours, source, nothing, snapshot=False)
    contenders["ours, for"] = per_batch(ours_sync, source, nothing, snapshot=False)
    results = interleave(contenders, rounds=11)
    on_a_loop = {"ours": results["ours"], "to_thread": results.pop("to_thread")}
    yield from against("hand-off, async for", on_a_loop)
    yield from against("hand-off, for", results, "ours, for")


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
    for workload, (source, seconds) in cases.items():

        def step(_, seconds=seconds):
            time.sleep(seconds)

        contenders = {name: per_batch(run, source, step) for name, run in PEERS.items()}
        slower = (source, nothing) if seconds < 0.004 else ([PAIR] * len(source), step)
        contenders["the slower part alone"] = per_batch(plain, *slower)
        yield from against(
            workload, interleave({"ours": per_batch(ours, source, step)} | contenders, 3)
        )


def at_best(run, dataset, step, worker_counts=(0, 1, 2), **settings):
    """Return a label and a contender, with the worker count at which this one is fastest."""
    contenders = {
        workers: per_batch(run, DataLoader(dataset, 32, num_workers=workers, **settings), step)
        for workers in worker_counts
    }
    best = worker_counts[0]
    if len(contenders) > 1:
        best = min(contenders, key=lambda workers: contenders[workers]())
    return f"workers={best}", contenders[best]


def race(workload, dataset, step, our_settings=None, rounds=5, **settings):
    label, contender = at_best(ours, dataset, step, **settings | (our_settings or {}))
    contenders = {"ours": contender}
    for name, run in PEERS.items():
        peer_label, contender = at_best(run, dataset, step, **settings)
        contenders[f"{name}, {peer_label}"] = contender
    return against(f"{workload}, {label}", interleave(contenders, rounds))


def end_to_end():
    yield from race("JPEG into a CNN", workloads.Jpegs(32 * 20), workloads.cnn_step())
    yield from race(
        "text into a transformer",
        workloads.Sentences(32 * 40),
        workloads.transformer_step(),
        rounds=7,
    )


def tabular():
    step, packed = workloads.mlp_step(), {"collate_fn": aprefetch.packed()}
    short, long = workloads.Fields(32 * 60, fields=32), workloads.Fields(32 * 300, fields=32)
    yield from race("32 fields, only we pack", short, step, packed, 3, worker_counts=[1])
    yield from race("32 fields, all pack", long, step, worker_counts=[1], **packed)
    # These samples cost nothing to make, so it is faster still to have no worker at all.
    yield from race("32 fields", long, step, worker_counts=[0])


def gil():
    for workers in (0, 1):
        loader = DataLoader(workloads.Fields(32 * 50, fields=2), 32, num_workers=workers)
        runs = {"ours": ours, "plain loop": plain}
        contenders = {
            name: per_batch(run, loader, workloads.python_step) for name, run in runs.items()
        }
        yield from against(f"Python-heavy step, workers={workers}", interleave(contenders, 9))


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
    for name, source in sources.items():
        late = [aprefetch.run(p99(source)) for _ in range(5)]
        spread = f"({duration(min(late))} to {duration(max(late))})"
        yield f"p99 lateness of a 1 ms timer, {name}", "", duration(late), "", spread


def scaling():
    def run(batches=1000, tensors=4, devices=1):
        source = [[torch.zeros(8) for _ in range(tensors)]] * batches
        fan = aprefetch.fan_out(source, ["cpu"] * devices, mode="broadcast", depth=DEPTH)
        seconds = timed(partial(plain, fan.lockstep(), nothing))
        assert all(member.stats().peak_bytes <= DEPTH * tensors * 32 for member in fan)
        return seconds

    cases = {"batches": {"batches": 10_000}, "tensors": {"tensors": 40}, "devices": {"devices": 10}}
    results = interleave({"base": run} | {n: partial(run, **c) for n, c in cases.items()}, 5)
    linear = [10 * seconds for seconds in results["base"]]
    for name in cases:
        yield from against(f"10 times the {name}", {"ours": results[name], "linear growth": linear})


def gpu_rows(workload):
    """Each contender took turns with the limit, so compare their shares of it."""
    rows = {row["name"]: row for row in supervisor.rows(supervisor.jobs([workload]))}
    own = rows.pop("ours")
    label = f"{workload}, {'modelled' if standin.ACTIVE else 'on a GPU'}"

    def slowdowns(row):
        return [a / b for a, b in zip(row["seconds"], row["limit_seconds"], strict=True)]

    for name, row in rows.items():
        if missing := [r for r in (own, row) if r["status"] != "ok"]:
            yield label, name, "", "", "{name} {status}: {note}".format_map(missing[0])
        else:
            speed = f"{median(slowdowns(row)) / median(slowdowns(own)):.2f}x"
            yield label, name, duration(own["seconds"]), duration(row["seconds"]), speed


def gpu():
    if torch.cuda.is_available():
        for workload in WORKLOADS:
            yield from gpu_rows(workload)
    elif reason := obstacle():
        yield "on a GPU", "", "not measured", "", reason
    else:
        command = [sys.executable, "-m", "tests.standin", "-m", "benchmarks.gpu_check", "--counts"]
        for workload, counts in json.loads(subprocess.check_output(command)).items():
            own = counts.pop("ours")
            for peer, count in counts.items():
                yield f"{workload}, stand-in's copies/calls", peer, own, count, "not measured"


SECTIONS = [hand_off, overlap, end_to_end, tabular, gil, lateness, scaling, gpu]

if __name__ == "__main__":
    by_name = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="|".join(by_name))
    chosen = parser.parse_args().sections or list(by_name)
    if unknown := set(chosen) - set(by_name):
        parser.error(f"no such section: {', '.join(unknown)}")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)  # one core for the step, and the rest for loading
    rows = []
    for name in chosen:
        print(f"{name} ...", file=sys.stderr)
        rows += by_name[name]()
    print_table(["workload", "against", "our time", "its time", "our speed"], rows)
