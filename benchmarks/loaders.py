"""Each library's way to make batches from a map-style dataset, in order.

A loader here is a context manager that gives an iterable, which may be read many times.
"""

import asyncio
import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain, islice

import grain
import torch
from absl import flags
from spdl.pipeline import PipelineBuilder, SharedMemorySegmentPool, iterate_in_subprocess
from torch.utils import data
from torchdata import nodes

import aprefetch

OURS = ("aprefetch.DataLoader", "aprefetch.stream")
AHEAD = 4  # batches, as PyTorch's two workers have

flags.FLAGS.mark_as_parsed()  # Grain's processes read them


@contextlib.contextmanager
def pytorch(dataset, size, workers=2, **options):
    options.setdefault("persistent_workers", workers > 0)
    yield data.DataLoader(dataset, size, num_workers=workers, **options)


@contextlib.contextmanager
def streamed(*arguments, **options):
    with pytorch(*arguments, **options) as loader, aprefetch.stream(loader, "cpu") as batches:
        yield batches


def ours(dataset, size, workers=2, **options):
    options.setdefault("persistent_workers", workers > 0)
    return aprefetch.DataLoader(dataset, size, num_workers=workers, **options)


def _indices(dataset, size):
    return data.BatchSampler(range(len(dataset)), size, drop_last=False)


def _make(dataset, indices):
    return data.default_collate([dataset[index] for index in indices])


def _as_arrays(samples):
    """Grain sends arrays through shared memory, and would pickle tensors."""
    torch.set_num_threads(1)
    batch = data.default_collate(samples)
    if isinstance(batch, dict):
        return {key: part.numpy() for key, part in batch.items()}
    return [part.numpy() for part in batch]


@contextlib.contextmanager
def with_grain(dataset, size, threads=0, processes=0):
    samples = grain.MapDataset.source(dataset)
    if processes:
        batches = samples.batch(size, batch_fn=_as_arrays).to_iter_dataset(grain.ReadOptions(0, 0))
        yield batches.mp_prefetch(grain.MultiprocessingOptions(processes, AHEAD // processes))
    elif threads > AHEAD:  # a thread for each sample, not for each batch
        read = samples.to_iter_dataset(grain.ReadOptions(threads, threads + AHEAD * size))
        batches = read.batch(size, batch_fn=data.default_collate)
        yield grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=AHEAD)
    else:
        batches = samples.batch(size, batch_fn=data.default_collate)
        yield batches.to_iter_dataset(grain.ReadOptions(threads, AHEAD))


class _Passes:
    def __init__(self, builder, threads):
        self._builder, self._threads = builder, threads

    def __iter__(self):
        pipeline = self._builder.build(num_threads=self._threads)
        with pipeline.auto_stop():
            yield from pipeline


_inherited = []  # by SPDL's processes, so that the dataset is not pickled for each batch


def _make_in_worker(indices):
    return _make(_inherited[0], indices)


@contextlib.contextmanager
def with_spdl(dataset, size, threads=0, processes=0):
    builder, ordered = PipelineBuilder(), {"output_order": "input"}
    with contextlib.ExitStack() as stack:
        if processes:
            fork = multiprocessing.get_context("fork")
            pool = ProcessPoolExecutor(processes, fork, _inherited.append, (dataset,))
            builder.add_source(_indices(dataset, size))
            builder.pipe(_make_in_worker, concurrency=AHEAD, executor=pool, **ordered)
            stack.enter_context(pool)
        elif threads > AHEAD:
            builder.add_source(range(len(dataset)))
            builder.pipe(dataset.__getitem__, concurrency=threads, **ordered)
            builder.aggregate(size).pipe(data.default_collate)
        else:
            builder.add_source(_indices(dataset, size))
            builder.pipe(partial(_make, dataset), concurrency=threads, **ordered)
        yield _Passes(builder.add_sink(AHEAD), max(threads, 1))


@contextlib.contextmanager
def with_spdl_tasks(dataset, size, tasks):
    """For an async dataset, which is entered anew on the loop of each pass."""
    entered = set()

    async def read(index):
        if (loop := asyncio.get_running_loop()) not in entered:
            entered.add(loop)
            await dataset.__aenter__()
        return await dataset[index]

    builder = PipelineBuilder().add_source(range(len(dataset)))
    builder.pipe(read, concurrency=tasks, output_order="input")
    yield _Passes(builder.aggregate(size).pipe(data.default_collate).add_sink(AHEAD), 1)


def _share(dataset, size, first, step):
    return (_make(dataset, each) for each in islice(_indices(dataset, size), first, None, step))


@contextlib.contextmanager
def with_spdl_pools(dataset, size, processes):
    """SPDL's experimental shared-memory pool, one for each process, read in turn."""
    batch = _make(dataset, range(size))
    room = sum(part.nbytes for part in (batch.values() if isinstance(batch, dict) else batch))
    shares = [
        iterate_in_subprocess(
            partial(_share, dataset, size, first, processes),
            buffer_size=AHEAD // processes,
            mp_context="fork",
            arena=SharedMemorySegmentPool(room + 2**20, AHEAD + 1),
        )
        for first in range(processes)
    ]
    yield chain.from_iterable(zip(*shares, strict=False))


@contextlib.contextmanager
def with_nodes(dataset, size, threads=0, processes=0):
    mapper = partial(
        nodes.ParallelMapper,
        num_workers=processes or threads,
        method="process" if processes else "thread",
        snapshot_frequency=0,
    )
    if threads > AHEAD:
        node = mapper(nodes.IterableWrapper(range(len(dataset))), dataset.__getitem__)
        node = nodes.Mapper(nodes.Batcher(node, size), data.default_collate)
        node = nodes.Prefetcher(node, AHEAD, snapshot_frequency=0)
    else:
        indices = nodes.IterableWrapper(_indices(dataset, size))
        node = mapper(indices, partial(_make, dataset))
    yield nodes.Loader(node)


PEERS = {"Grain": with_grain, "SPDL": with_spdl, "torchdata.nodes": with_nodes}
