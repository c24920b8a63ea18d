"""Interleaved timing, ratios with their spread, and the table."""

import asyncio
import contextlib
import os
import platform
import statistics
from time import perf_counter
from typing import NamedTuple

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


class Ratio(NamedTuple):
    low: float
    median: float
    high: float

    def __str__(self):
        digits = 1 if self.median >= 3 else 2
        return f"{self.median:.{digits}f}x ({self.low:.{digits}f}-{self.high:.{digits}f})"


def ratio(numerators, denominators):
    """Return the median of the rounds' ratios, and their quartiles."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return Ratio(*statistics.quantiles(ratios, method="inclusive"))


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


class Table(NamedTuple):
    title: str
    header: list
    rows: list

    def __str__(self):
        rows = [self.header, *([str(cell) for cell in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
        return "\n".join([self.title, "", *lines, ""])


def report(tables):
    """Print each table as soon as it is measured."""
    print(
        f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, "
        f"torch {torch.__version__}. A ratio is the median over rounds, with its quartiles.\n"
    )
    for table in tables:
        print(table, flush=True, end="\n\n")


def run_sections(sections, parser):
    """Return the tables, measured as they are asked for, of the sections on the command line."""
    by_name = {section.__name__: section for section in sections}
    parser.add_argument("sections", nargs="*", metavar="|".join(by_name))
    chosen = parser.parse_intermixed_args().sections or list(by_name)
    if unknown := set(chosen) - set(by_name):
        parser.error(f"no such section: {', '.join(unknown)}")
    return (table for name in chosen for table in by_name[name]())
