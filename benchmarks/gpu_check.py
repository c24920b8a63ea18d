"""Run the CUDA tests and the GPU benchmarks, with no network, and print one table.

With no GPU: `python -m tests.standin -m benchmarks.gpu_check`. The times are then modelled.
"""

import argparse
import asyncio
import json
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from time import perf_counter

import torch
from torch import nn

import aprefetch
from tests import standin
from tests.cuda.gpu import work_on

from .measure import against, duration, interleave, print_table, ratio, timed, timer_lateness

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def classic(source, prepare):
    """The usual side-stream prefetcher, with the `record_stream` that makes it safe."""
    side, waiting = _side_stream(), None
    for batch in [*source, None]:
        current = torch.cuda.current_stream()
        current.wait_stream(side)
        ready = waiting
        for tensor in ready or ():
            tensor.record_stream(current)
        if batch is not None:
            with torch.cuda.stream(side):
                waiting = prepare([tensor.to("cuda", non_blocking=True) for tensor in batch])
        if ready is not None:
            yield ready


@cache
def _side_stream():
    return torch.cuda.Stream()  # one for all passes, or each would need a new memory pool


def image_contenders(size, count):
    """Every contender starts from pinned bytes, unless it says otherwise, and normalises."""
    pageable = [torch.randint(256, (size, 3, 224, 224), dtype=torch.uint8), torch.arange(size)]
    source = [[tensor.pin_memory() for tensor in pageable]] * count
    normalize = aprefetch.Normalize(MEAN, STD)
    stream = partial(aprefetch.stream, source, transform=normalize, snapshot=False)
    resident = normalize([tensor.cuda() for tensor in pageable])
    contenders = {
        "ours": stream,
        "data already on the device": lambda: [resident] * count,
        "plain .to()": lambda: (normalize([t.to("cuda") for t in batch]) for batch in source),
        "classic prefetcher": partial(classic, source, normalize),
        "stream, from pageable memory": partial(
            aprefetch.stream, [pageable] * count, transform=normalize
        ),
        "stream, copy_streams=1": partial(stream, copy_streams=1),
        "stream, copy_streams=4": partial(stream, copy_streams=4),
    }
    try:
        from timm.data.loader import PrefetchLoader
    except ImportError:
        print("timm is not installed, so its PrefetchLoader is left out", file=sys.stderr)
    else:
        loader = PrefetchLoader(source, MEAN, STD, device=torch.device("cuda"))
        contenders["timm PrefetchLoader"] = lambda: loader
    return contenders


def small_tensor_contenders(count):
    dtypes = (torch.float32, torch.int64)
    batch = [torch.ones(32, n % 8 + 1, dtype=dtypes[n % 2]).pin_memory() for n in range(200)]
    source = [batch] * count
    return {
        "ours": partial(aprefetch.stream, source),
        "plain .to()": lambda: ([tensor.to("cuda") for tensor in batch] for batch in source),
        "classic prefetcher": partial(classic, source, lambda tensors: tensors),
    }


def image_step():
    if standin.ACTIVE:
        return lambda batch: work_on(batch[0], 0.1)
    layers = []
    for inputs, outputs in [(3, 64), (64, 128), (128, 256), (256, 512)]:
        layers += [nn.Conv2d(inputs, outputs, 3, 2), nn.BatchNorm2d(outputs), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).cuda()

    def step(batch):
        model.zero_grad()
        with torch.autocast("cuda"):
            loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()

    return step


def step_times(contenders, step, count, rounds):
    def run(make):
        for batch in make():
            step(batch)
        torch.cuda.synchronize()

    timers = {
        n: lambda make=make: timed(partial(run, make)) / count for n, make in contenders.items()
    }
    return interleave(timers, rounds)


def images(quick):
    size, count = (4, 2) if quick else (256, 8 if standin.ACTIVE else 100)
    results = step_times(
        image_contenders(size, count), image_step(), count, 2 if standin.ACTIVE else 5
    )
    return against(f"{size} images of 224x224", results)


def small_tensors(quick):
    count = 10 if quick else 100 if standin.ACTIVE else 500
    results = step_times(small_tensor_contenders(count), lambda batch: None, count, 5)
    return against("200 small tensors", results)


def several_devices(quick):
    """A 50 ms step and `to_host` after each. One GPU is repeated, with a stream per task."""
    steps, gpus = 3 if quick else 20, torch.cuda.device_count()
    streams = [torch.cuda.Stream(index % gpus) for index in range(4)]

    async def train(batches, own_stream):
        async for batch in batches:
            own_stream.wait_stream(torch.cuda.current_stream(batches.device))
            batch.record_stream(own_stream)
            with torch.cuda.stream(own_stream):
                work_on(batch, 0.05)
                loss = aprefetch.to_host(batch[:1])
            await loss

    async def run(members):
        devices = [stream.device for stream in streams[:members]]
        source, start = [torch.ones(2**14)] * steps * members, perf_counter()
        async with timer_lateness() as late, aprefetch.fan_out(source, devices) as fan:
            await asyncio.gather(*map(train, fan, streams))
        if members > 1:
            stalls.append(max(late))
        return (perf_counter() - start) / len(source)

    stalls = []
    results = interleave({n: lambda n=n: aprefetch.run(run(n)) for n in (1, 4)}, 3)
    workload = f"fan_out to 4 members on {min(gpus, 4)} device(s), with to_host"
    yield (
        workload,
        "1 member",
        duration(results[4]),
        duration(results[1]),
        ratio(results[1], results[4]),
    )
    yield workload, "longest stall of the loop", duration(max(stalls[1:])), "", ""


def count_calls():
    """Return each contender's copies to the device, and CUDA calls of any kind, per batch."""
    counts, batches = {}, 20
    workloads = {
        "images": image_contenders(4, batches),
        "200 small tensors": small_tensor_contenders(batches),
    }
    for workload, contenders in workloads.items():
        for name in ("ours", "classic prefetcher", "timm PrefetchLoader"):
            if name in contenders:
                for _ in range(2):  # the first pass warms the allocators
                    with standin.trace() as calls:
                        sum(1 for _ in contenders[name]())
                    torch.cuda.synchronize()
                copies = sum(call.name == "cudaMemcpyAsync" for call in calls)
                text = f"{copies / batches:.0f}/{len(calls) / batches:.0f}"
                counts.setdefault(workload, {})[name] = text
    return counts


def main(arguments):
    if arguments.counts:
        return print(json.dumps(count_calls()))
    passed = True
    if not arguments.no_tests:
        command = [sys.executable, "-m", "pytest", "-q", "tests/cuda"]
        # pytest-timeout may be missing, and its setting is then an unknown one.
        command += ["-W", "ignore::pytest.PytestConfigWarning"]
        passed = not subprocess.call(command, cwd=Path(__file__).parent.parent, timeout=300)
    if standin.ACTIVE:
        standin.configure(bandwidth=12e9)
    sections = (images, small_tensors, several_devices)
    rows = [row for section in sections for row in section(arguments.quick)]
    kind = "modelled" if standin.ACTIVE else "measured"
    print_table(
        ["workload", "against", f"our time, {kind}", f"its time, {kind}", "our speed"], rows
    )
    if standin.ACTIVE:
        print("These times are modelled by the stand-in runtime, and measure no GPU.")
    else:
        print(f"GPU: {torch.cuda.get_device_name()}")
    if not passed:
        sys.exit("The CUDA tests FAILED.")
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true", help="run only the benchmarks")
    parser.add_argument("--quick", action="store_true", help="only show that they run")
    parser.add_argument("--counts", action="store_true", help="print the stand-in's call counts")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(
            "no GPU here; for modelled times: python -m tests.standin -m benchmarks.gpu_check"
        )
    main(arguments)
