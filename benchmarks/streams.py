"""`Shards`, `mix`, `chunk_tokens`, `equal_steps` and `BucketSampler`."""

import contextlib
import json
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
from functools import partial
from itertools import chain, islice
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import aiohttp
import numpy as np
import torch
import torch.distributed as dist

import aprefetch

from . import store
from .apart import apart
from .loading import STEP, beside_the_steps
from .measure import Table, interleave, ratio, timed

LENGTH, ROWS = 1024, 8
WORKERS = {"num_workers": 2, "prefetch_factor": 32}  # tokens come in bursts


def _write_corpora(folder):
    """Two corpora of eight shards, made of the text of Python's own help."""
    text = " ".join(" ".join(topics.values()).split())
    noise = np.random.default_rng(0)
    corpora = [[f"{folder}/{name}{number}.jsonl" for number in range(8)] for name in "ab"]
    for file in chain(*corpora):
        starts, sizes = noise.integers(len(text), size=900), noise.lognormal(7.5, 0.7, 900)
        documents = (text[at : at + int(size)] for at, size in zip(starts, sizes, strict=True))
        Path(file).write_text("".join(json.dumps({"text": each}) + "\n" for each in documents))
    return corpora


def _texts(file):
    with open(file, encoding="utf-8") as lines:
        return [json.loads(line)["text"] for line in lines]


def _ids(tokenizer, texts):
    return tokenizer(texts, return_attention_mask=False, verbose=False).input_ids


def _tokens(tokenizer, file):
    texts = iter(_texts(file))
    while some := list(islice(texts, 64)):
        yield from _ids(tokenizer, some)


def _ours(corpora, tokenizer):
    parts = [aprefetch.Shards(each, partial(_tokens, tokenizer), shuffle=200) for each in corpora]
    chunks = aprefetch.chunk_tokens(aprefetch.mix(parts, [1, 1]), LENGTH)
    return aprefetch.DataLoader(chunks, ROWS, **WORKERS)


def _hugging_faces(corpora, tokenizer, at_once):
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    def chunks(rows):
        ids = np.fromiter(chain.from_iterable(_ids(tokenizer, rows["text"])), np.int64)
        return {"ids": list(ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH))}

    parts = [
        datasets.load_dataset("json", data_files=each, split="train", streaming=True).shuffle(
            0, buffer_size=200, max_buffer_input_shards=1
        )
        for each in corpora
    ]
    mixed = datasets.interleave_datasets(parts, [0.5, 0.5], 0, stopping_strategy="all_exhausted")
    mixed = mixed.map(chunks, batched=True, batch_size=at_once, remove_columns=["text"])
    return StatefulDataLoader(mixed, ROWS, **WORKERS, snapshot_every_n_steps=1000)


def _count_tokens(tokenizer, texts):
    return sum(
        len(x) for at in range(0, len(texts), 64) for x in _ids(tokenizer, texts[at : at + 64])
    )


@contextlib.contextmanager
def _seconds_a_token(make):
    def measure():
        start = time.perf_counter()
        count = sum((x["ids"] if isinstance(x, dict) else x).numel() for x in loader)
        return (time.perf_counter() - start) / count

    loader = make()
    yield measure


@contextlib.contextmanager
def _tokenizer_alone(corpora, tokenizer):
    """Two processes, each with half of the texts in memory."""

    def measure():
        start = time.perf_counter()
        workers = [
            multiprocessing.Process(target=_count_tokens, args=(tokenizer, x)) for x in halves
        ]
        for call in ("start", "join"):
            for worker in workers:
                getattr(worker, call)()
        return (time.perf_counter() - start) / count

    texts = [text for file in chain(*corpora) for text in _texts(file)]
    halves, count = [texts[::2], texts[1::2]], _count_tokens(tokenizer, texts)
    yield measure


def _tokenising():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        corpora = _write_corpora(folder)
        contenders = {
            "ours": _seconds_a_token(partial(_ours, corpora, tokenizer)),
            "The tokeniser alone": _tokenizer_alone(corpora, tokenizer),
        }
        for at_once in (64, 256):
            make = partial(_hugging_faces, corpora, tokenizer, at_once)
            contenders[f"datasets with torchdata, mapping {at_once} rows"] = _seconds_a_token(make)
        times = interleave({n: stack.enter_context(apart(x)) for n, x in contenders.items()}, 3)
    own = times.pop("ours")
    title = f"From JSON lines to blocks of tokens, at {1e-6 / median(own):.2f} million a second"
    return Table(title, ["Against", "Our speed"], [[n, ratio(t, own)] for n, t in times.items()])


def _late_resume():
    def read(shard):
        with opened.get_lock():
            opened.value += 1
        yield from range(100)

    def make():
        return aprefetch.DataLoader(
            aprefetch.Shards(range(1000), read, shuffle=500), 10, num_workers=2
        )

    opened, loader, resumed = multiprocessing.Value("i"), make(), make()
    list(islice(loader, 9990))
    resumed.load_state_dict(state := loader.state_dict())
    opened.value = 0
    list(resumed)
    header = ["Shards read by each worker", "Shards in a run", "State for each worker"]
    row = [opened.value / 2, 5, f"{len(pickle.dumps(state)) / 2048:.1f} KiB"]
    return Table("Resuming in the last of 1,000 shards", header, [row])


async def _download(port, shard):
    async with (
        aiohttp.ClientSession() as client,
        client.get(f"http://127.0.0.1:{port}/{shard}") as got,
    ):
        for sample in np.frombuffer(await got.read(), np.uint8).reshape(32, -1):
            yield sample.copy()


def _slow_shards():
    with store.running(latency=0.05) as port:
        contenders = {
            f"num_workers={workers}, {32 // size} to a shard": aprefetch.DataLoader(
                aprefetch.Shards(range(500 * size // 32), partial(_download, port)),
                size,
                num_workers=workers,
            )
            for workers, size in ((2, 32), (1, 8), (0, 8))
        }
        title = "Shards that take 50 ms to answer: speed relative to the steps alone"
        return beside_the_steps(title, contenders, 500, 1, 3)


def _rank(rank, file, results):
    def train(loader):
        for _ in loader:
            time.sleep(STEP)
            dist.all_reduce(torch.ones(1))

    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    for workers in (0, 2):
        make = partial(aprefetch.DataLoader, num_workers=workers, persistent_workers=workers > 0)
        loaders = {
            "plain": make(range(100)),
            "equal": make(range(100 + 9 * rank), equal_steps=True),
        }
        times = interleave({n: partial(timed, partial(train, x)) for n, x in loaders.items()}, 7)
        if rank == 0:
            results.put([workers, f"{ratio(times['equal'], times['plain']).median - 1:.1%}"])
    dist.barrier()


def _equal_steps():
    results = multiprocessing.Queue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"{folder}/store", results
        torch.multiprocessing.start_processes(_rank, arguments, 2, start_method="fork")
    rows = [results.get(), results.get()]
    return Table("equal_steps on two ranks, behind a 20 ms step", ["Workers", "Added time"], rows)


def _buckets():
    rows = []
    for count in (10**4, 10**7):
        lengths = np.random.default_rng(0).lognormal(5, 0.8, count).astype(int).clip(1, 4096)
        start = time.perf_counter()
        first = list(sampler := aprefetch.BucketSampler(lengths, 8192))
        seconds = time.perf_counter() - start
        padding = 1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in first)
        sampler.set_epoch(1)
        again = {hash(frozenset(x)) for x in first} & {hash(frozenset(x)) for x in sampler}
        rows.append(
            [f"{count:,}", f"{padding:.1%}", f"{len(again) / len(first):.1%}", f"{seconds:.2f} s"]
        )
    header = [
        "Log-normal lengths",
        "Padding",
        "Batches that the next epoch repeats",
        "An epoch's plan",
    ]
    return Table("BucketSampler", header, rows)


def streams():
    for measure in (_tokenising, _late_resume, _slow_shards, _equal_steps, _buckets):
        yield measure()
