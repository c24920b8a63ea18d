"""Each way to read a source ahead on the CPU, as a function that runs one pass."""

import asyncio

import torchdata.nodes
from prefetch_generator import BackgroundGenerator
from spdl.pipeline import PipelineBuilder

import aprefetch

DEPTH = 8


def ours(source, step, **options):
    async def main():
        async for batch in aprefetch.stream(source, "cpu", depth=DEPTH, **options):
            step(batch)

    aprefetch.run(main())


def ours_sync(source, step, **options):
    plain(aprefetch.stream(source, "cpu", depth=DEPTH, **options), step)


def plain(source, step):
    for batch in source:
        step(batch)


def to_thread(source, step):
    async def main():
        iterator = iter(source)
        while (batch := await asyncio.to_thread(next, iterator, None)) is not None:
            step(batch)

    aprefetch.run(main())


def prefetch_generator(source, step):
    plain(BackgroundGenerator(iter(source), max_prefetch=DEPTH), step)


def nodes(source, step):
    wrapped = torchdata.nodes.IterableWrapper(source)
    prefetcher = torchdata.nodes.Prefetcher(wrapped, DEPTH, snapshot_frequency=0)  # as ours are off
    plain(torchdata.nodes.Loader(prefetcher), step)


def spdl(source, step):
    pipeline = PipelineBuilder().add_source(source).add_sink(DEPTH).build(num_threads=1)
    with pipeline.auto_stop():
        plain(pipeline, step)


PEERS = {
    "plain loop": plain,
    "to_thread": to_thread,
    "prefetch_generator": prefetch_generator,
    "torchdata.nodes": nodes,
    "SPDL": spdl,
}
