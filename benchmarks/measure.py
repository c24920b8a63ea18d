"""Interleaved timing, ratios with their spread, and the table."""

import asyncio
import contextlib
import os
import platform
import statistics
from time import perf_counter

import torch


def timed(call):
    start = perf_counter()
    call()
    return perf_counter() - start


def interleave(contenders, rounds):
    """Call each contender once per round, after one warm-up, and collect what each returns."""
    names, results = list(contenders), {name: [] for name in contenders}
    for number in range(-1, rounds):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            result = contenders[name]()
            if number >= 0:
                results[name].append(result)
    return results


def ratio(numerators, denominators):
    """Return the median of the rounds' ratios, and their quartiles."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return f"{middle:.2f}x ({low:.2f}-{high:.2f})"


def duration(seconds):
    seconds = statistics.median(seconds) if isinstance(seconds, list) else seconds
    return f"{seconds * 1e6:.1f} us" if seconds < 2e-4 else f"{seconds * 1e3:.2f} ms"


def against(workload, results, our_name="ours"):
    """Yield a table row for each contender other than ours."""
    own = results[our_name]
    for name, times in results.items():
        if not name.startswith("ours"):
            yield workload, name, duration(own), duration(times), ratio(times, own)


def percentile(values, share):
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]


@contextlib.asynccontextmanager
async def timer_lateness():
    """Yield a list that collects how late a repeating 1 ms timer is."""
    lateness = []

    async def tick():
        while True:
            start = perf_counter()
            await asyncio.sleep(0.001)
            lateness.append(max(perf_counter() - start - 0.001, 0))

    ticker = asyncio.create_task(tick())
    try:
        yield lateness
    finally:
        ticker.cancel()


def print_table(header, rows):
    rows = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print(
        f"\n{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, "
        f"torch {torch.__version__}. A ratio is the median over rounds, with its quartiles."
    )
