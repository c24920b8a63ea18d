"""`Batcher` under light load, under overload, and over HTTP on loopback."""

import argparse
import asyncio
import collections
import contextlib
import json
import logging
import random
import socket
import statistics
import subprocess
import sys
import threading
import time
from functools import partial
from time import perf_counter

import numpy as np
import psutil
import torch

import aprefetch

from .measure import Table, duration, interleave, percentile, ratio, report, run_sections, timed

MODEL_TIME, MAX_SIZE = 0.04, 32
CAPACITY = MAX_SIZE / MODEL_TIME


def model(batch):
    time.sleep(MODEL_TIME)
    return batch.view(len(batch), 4) + 1  # refuses a malformed batch, after taking its time


async def offer(rate, seconds, troubled=0.0):
    """Send Poisson arrivals. Return the outcomes, the latencies, and memory after each second."""
    rng, outcomes, latencies, memory = random.Random(0), collections.Counter(), [], []

    async def request(number):
        fate, start = rng.random(), perf_counter()
        malformed = fate < troubled
        try:
            async with asyncio.timeout(rng.random() if fate > 1 - troubled else None):
                answer = await batcher.submit(np.full(5 if malformed else 4, number))
        except (aprefetch.Overloaded, TimeoutError) as error:
            outcomes[type(error).__name__] += 1
        except RuntimeError:
            assert malformed
            outcomes["refused by fn"] += 1
        else:
            assert answer.tolist() == [number + 1] * 4
            outcomes["answered"] += 1
            latencies.append(perf_counter() - start)

    async with (
        aprefetch.Batcher(model, "cpu", max_size=MAX_SIZE) as batcher,
        asyncio.TaskGroup() as tasks,
    ):
        start = due = perf_counter()
        for number in range(int(rate * seconds)):
            due += rng.expovariate(rate)
            if due > perf_counter():
                await asyncio.sleep(due - perf_counter())
            tasks.create_task(request(number))
            if due - start > len(memory) + 1:
                memory.append(psutil.Process().memory_info().rss / 2**20)
        in_time = (outcomes["answered"] + outcomes["refused by fn"]) / (perf_counter() - start)
        answered = outcomes["answered"] / (perf_counter() - start)
    assert outcomes.total() == int(rate * seconds)
    return in_time, answered, latencies, memory


def _under_load():
    latencies = aprefetch.run(offer(100, 15))[2]
    median = statistics.median(latencies)
    yield "median latency at 100/s", f"{duration(median)}, {median / MODEL_TIME:.2f}x the model's"
    peak = aprefetch.run(offer(1.2 * CAPACITY, 10))[0]
    yield "peak throughput", f"{peak:.0f}/s"
    for label, troubled in {"": 0, ", a tenth cancelled and a tenth malformed": 0.1}.items():
        handled, answered, _, memory = aprefetch.run(offer(10 * CAPACITY, 15, troubled))
        yield (
            f"at 10x capacity{label}",
            f"{handled / peak:.0%} of peak through fn, {answered / peak:.0%} with good answers; "
            f"{memory[2]:.0f} MiB after 3 s, {memory[-1]:.0f} MiB at the end",
        )


def load():
    yield Table("Poisson arrivals at a 40 ms model", ["Case", "Result"], list(_under_load()))


def overhead(batches=300):
    """Enough clients that every batch is full, against the model alone on stacked batches."""
    sample, weights = torch.rand(256), torch.rand(256, 10)

    def five_ms(batch):
        time.sleep(0.005)  # as a wait for a GPU does, this leaves the GIL free
        return batch @ weights

    def directly(batch=sample.repeat(MAX_SIZE, 1)):  # noqa: B008
        for _ in range(batches):
            five_ms(batch)

    async def batched():
        async def client():
            for _ in range(batches // 3):
                await batcher.submit(sample)

        async with aprefetch.Batcher(five_ms, "cpu", max_size=MAX_SIZE) as batcher:
            await asyncio.gather(*(client() for _ in range(3 * MAX_SIZE)))

    runs = {"direct": directly, "ours": lambda: aprefetch.run(batched())}
    times = interleave({name: partial(timed, run) for name, run in runs.items()}, 5)
    rows = [["5 ms", ratio(times["direct"], times["ours"])]]
    yield Table("Batcher's throughput, relative to calling the model", ["Model", "Speed"], rows)


def grouping(count=1024):
    """Requests of 8 to 512 tokens into a small transformer, from 256 clients."""
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    embed, encode = torch.nn.Embedding(100, 64), layer.eval()
    rng = random.Random(0)
    lengths = [round(8 * 64 ** rng.random()) for _ in range(count)]

    def model(tokens):
        return encode(embed(tokens), src_key_padding_mask=tokens == 0)[:, 0]

    async def serve(group_by):
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        left, waits = iter(lengths), collections.defaultdict(float)

        async def client():
            for length in left:
                start = perf_counter()
                await batcher.submit(torch.ones(length, dtype=torch.int64))
                group = (length - 1).bit_length()
                waits[group] = max(waits[group], perf_counter() - start)

        start = perf_counter()
        async with aprefetch.Batcher(model, "cpu", collate=pad, group_by=group_by) as batcher:
            await asyncio.gather(*(client() for _ in range(256)))
        return perf_counter() - start, max(waits.values())

    keys = {"without": None, "with": lambda tokens: (len(tokens) - 1).bit_length()}
    results = interleave(
        {name: lambda key=key: aprefetch.run(serve(key)) for name, key in keys.items()}, 3
    )
    (plain, plain_worst), (grouped, worst) = (zip(*each, strict=True) for each in results.values())
    rows = [[ratio(plain, grouped), duration(list(worst)), duration(list(plain_worst))]]
    yield Table("group_by", ["Throughput", "Longest wait of any group", "Without it"], rows)


def backlog():
    async def drain(count):
        gate = threading.Event()
        async with aprefetch.Batcher(lambda x: gate.wait() and x, max_pending=count) as batcher:
            tasks = [asyncio.create_task(batcher.submit(number)) for number in range(count)]
            await asyncio.sleep(0.1)
            start = perf_counter()
            gate.set()
            for task in tasks:
                await task
        return perf_counter() - start

    times = interleave({n: lambda n=n: aprefetch.run(drain(n)) for n in (10_000, 100_000)}, 3)
    yield Table(
        "A backlog", ["100,000 requests against 10,000"], [[ratio(times[100_000], times[10_000])]]
    )


async def hammer(port, path, connections=64, seconds=3):
    body = json.dumps({"pixels": [8] * 64})
    request = (
        f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    latencies, end = [], perf_counter() + seconds

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            while (start := perf_counter()) < end:
                writer.write(request)
                answer = await reader.readuntil(b"}")
                assert answer.startswith(b"HTTP/1.1 200"), answer
                latencies.append(perf_counter() - start)

    async with asyncio.timeout(seconds + 30):
        await asyncio.gather(*(client() for _ in range(connections)))
    return len(latencies) / seconds, statistics.median(latencies), percentile(latencies, 0.99)


@contextlib.contextmanager
def server(path, *command):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *command, "--port", str(port)], **quiet) as process:
        try:
            for _ in range(120):
                with contextlib.suppress(OSError, AssertionError, EOFError):
                    aprefetch.run(hammer(port, path, connections=1, seconds=0.1))
                    break
                time.sleep(0.5)
            yield lambda: aprefetch.run(hammer(port, path))
        finally:
            process.terminate()


def over_http():
    commands = {
        "examples/serve.py": ["/predict", "examples/serve.py"],
        "the same, with no batching": ["/predict", "examples/serve.py", "--max-size", "1"],
        "mosec": ["/inference", "-m", "benchmarks.mosec_server", "--address", "127.0.0.1"],
    }
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(server(*words)) for name, words in commands.items()}
        results = interleave(servers, 5)
    own = [rate for rate, _, _ in results["examples/serve.py"]]
    rows = []
    for name, rounds in results.items():
        rates, medians, tails = map(list, zip(*rounds, strict=True))
        rate = f"{statistics.median(rates):.0f}"
        rows.append([name, rate, duration(medians), duration(tails), ratio(own, rates)])
    header = ["Server", "Requests a second", "Median", "p99", "Our speed"]
    yield Table("Over HTTP, with 64 connections", header, rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable()  # the malformed batches' errors
    report(
        run_sections(
            [overhead, grouping, backlog, load, over_http],
            argparse.ArgumentParser(description=__doc__),
        )
    )
