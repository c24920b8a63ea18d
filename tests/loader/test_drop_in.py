"""With none of its own options, `aprefetch.DataLoader` is PyTorch's, bit for bit."""

import copy
import gc
import inspect
import itertools
import pickle
import random
import threading
import traceback
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data

import aprefetch
from aprefetch import DataLoader

from ..batches import Pair, assert_same
from ..helpers import collect, values
from .datasets import Augmented, Sharded, draws, rng_states, rows, seed_everything


class Mixed(Augmented):
    def __init__(self, length, form, fails):
        super().__init__(length)
        self.form, self.fails = form, fails

    def __getitem__(self, index):
        if index in self.fails:
            raise KeyError(f"no sample {index}")
        info, drawn = data.get_worker_info(), draws()
        who = (info.id, info.num_workers, info.seed, info.dataset is self) if info else ()
        image = torch.rand(70, 70, 3).permute(2, 0, 1)
        return {
            "tuple": lambda: (index, drawn, who),
            "dict": lambda: {
                "image": image,
                "name": f"#{index}",
                "more": [drawn, Pair(index, 0.5)],
            },
            "array": lambda: (np.random.rand(3000), np.float32(index)),
            "uneven": lambda: torch.rand(5000 + (index == 3)),
            "two dtypes": lambda: torch.rand(5000).to([torch.float32, torch.float64][index % 2]),
        }[self.form]()


class Batched(Mixed):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class Streamed(Sharded):
    def __init__(self, length, form, fails):
        super().__init__(length)
        self.samples = Mixed(length, form, fails)

    def __iter__(self):
        draws()
        return map(self.samples.__getitem__, self.share())


class DrawsLazily:
    def __len__(self):
        return 6

    def __iter__(self):
        draws()
        return (int(torch.randint(7, ())) for _ in range(6))


def with_arrays(samples):
    return np.random.rand(2), [samples], torch.rand(20_000)


def initialise(worker):
    np.random.seed(worker + int(torch.randint(99, ())))


def random_case(seed):
    choose = random.Random(seed).choice
    kind = choose([Mixed, Mixed, Batched, Streamed])
    form = choose(["tuple", "dict", "array", "uneven", "two dtypes"])
    dataset = kind(choose([7, 12, 17]), form, choose([(), (), (2,), (0, 5)]))
    options = {"batch_size": choose([None, 1, 3, 4]), "num_workers": choose([0, 1, 2, 3])}
    options["drop_last"] = bool(options["batch_size"]) and choose([False, True])
    options["collate_fn"] = choose([None, None, with_arrays])
    options["generator"] = choose([None, torch.Generator().manual_seed(seed)])
    if kind is not Streamed:
        weighted = data.WeightedRandomSampler([1.0] * 7, 9)
        options |= choose(
            [{}, {"shuffle": True}, {"sampler": DrawsLazily()}, {"sampler": weighted}]
        )
        if choose([False] * 5 + [True]):
            options = {"batch_sampler": [[4, 1], [0], [6, 2, 3]], "num_workers": 2}
    if options["num_workers"]:
        options["persistent_workers"] = choose([False, True])
        options["prefetch_factor"] = choose([None, 1, 3])
        options["worker_init_fn"] = choose([None, initialise])
    # Once a copy of an iterable has ended, how far PyTorch has read the others depends on timing.
    return dataset, options, [choose([1, None]) if kind is not Streamed else None, None, None]


def record(kind, seed, **extra):
    dataset, options, stops = random_case(seed)
    seed_everything(seed)
    loader, seen = kind(dataset, **options | extra), []
    for stop in stops:
        iterator = iter(loader)
        seen.append(draws())
        for _ in itertools.islice(itertools.count(), stop):
            try:
                seen.append(next(iterator))
            except StopIteration:
                break
            except Exception as error:
                seen.append((type(error).__name__, str(error).strip().splitlines()[-1]))
                # PyTorch's error holds its iterator in a cycle. The collector would close the
                # queues' pipes under their feeder threads.
                traceback.clear_frames(error.__traceback__)
            seen.append(draws())  # the step
    generator = options.get("generator")
    return seen, rng_states(), generator and generator.get_state()


def assert_identical(got, expected):
    assert type(got) is type(expected)
    if isinstance(got, torch.Tensor | np.ndarray):
        assert_same(torch.as_tensor(got), torch.as_tensor(expected))
    elif isinstance(got, dict):
        assert_identical(list(got.items()), list(expected.items()))
    elif isinstance(got, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_identical(*pair)
    else:
        assert got == expected


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 60))]
)
def test_random_loaders_give_pytorchs_batches_errors_and_draws(seed):
    expected = record(data.DataLoader, seed)
    assert_identical(record(DataLoader, seed), expected)


@pytest.mark.slow
@pytest.mark.parametrize("context", ["forkserver", "spawn"])
def test_other_start_methods_give_them_too(context):
    def read(kind, **options):
        seed_everything(1)
        loader = kind(
            Mixed(9, "dict", ()), 4, True, num_workers=1, persistent_workers=True, **options
        )
        return [*loader, *loader]

    assert_identical(read(DataLoader, multiprocessing_context=context), read(data.DataLoader))


def test_the_signature_starts_with_pytorchs():
    def parameters(kind):
        return [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]

    theirs = parameters(data.DataLoader)
    assert parameters(DataLoader)[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"batch_size": 0},
        {"shuffle": True, "sampler": [0]},
        {"persistent_workers": True},
        {"prefetch_factor": 2},
        {"timeout": 1},
        {"num_workers": 1, "prefetch_factor": 0},
        {"num_workers": 1, "multiprocessing_context": "threads"},
    ],
)
def test_a_wrong_argument_gets_pytorchs_error(options):
    with pytest.raises((ValueError, AssertionError)) as ours:
        iter(DataLoader(range(4), **options))
    if options.get("prefetch_factor") != 0:  # PyTorch's half-made iterator fails in its finalizer
        with pytest.raises(ours.type) as theirs:
            iter(data.DataLoader(range(4), **options))
        assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    "options",
    [
        {"device": "gpu"},
        {"transform": 3},
        {"keep_on_host": "name"},
        {"concurrency": 0},
        {"seed": -1},
        {"retries": 1.5},
        {"max_bad_samples": True},
    ],
)
def test_a_wrong_option_of_ours_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        DataLoader(range(4), **options)


@pytest.mark.parametrize("name", ["concurrency", "max_bad_samples"])
def test_options_that_need_indices_refuse_an_iterable(name):
    with pytest.raises(ValueError, match=f"{name} needs a map-style"):
        DataLoader(Sharded(4), **{name: 1})


def test_a_workers_error_names_the_sample():
    with pytest.raises(KeyError, match=r"(?s)worker process 0.*index 5.*no sample 5"):
        list(DataLoader(Mixed(9, "tuple", (5,)), 4, num_workers=1))


def test_with_no_workers_there_is_no_thread():
    before = threading.enumerate()
    assert all(threading.enumerate() == before for _ in DataLoader(range(4)))


@pytest.mark.fork
def test_out_of_order_batches_do_not_wait_for_a_slow_one():
    class Slow(Augmented):
        gate = torch.multiprocessing.Event()

        def __getitem__(self, index):
            assert index or self.gate.wait(30)
            return index

    batches = iter(DataLoader(Slow(12), num_workers=2, in_order=False))
    early = values(itertools.islice(batches, 5))
    Slow.gate.set()
    assert 0 not in early and sorted(early + values(batches)) == list(range(12))


def test_a_datapipe_is_sharded_and_shuffled_as_pytorch_does_it():
    def read(kind):
        seed_everything(0)
        pipe = data.datapipes.iter.IterableWrapper(range(12)).shuffle().sharding_filter()
        return rows(kind(pipe, 2, num_workers=2))

    assert read(DataLoader) == read(data.DataLoader)


@pytest.mark.parametrize("workers", [0, 2])
async def test_async_for_gives_the_same_batches_and_keeps_arrays(workers):
    def make(kind):
        seed_everything(0)
        return kind(Augmented(9), 2, True, num_workers=workers, collate_fn=with_arrays)

    async with make(DataLoader) as loader:
        assert_identical(await collect(loader), list(make(data.DataLoader)))
        assert loader.stats().batches == 5


def test_a_transform_and_a_device_go_through_the_pipeline():
    loader = DataLoader(Augmented(4), 2, device="meta", keep_on_host=[0], transform=lambda b: b[:2])
    assert [(x.tolist(), y.device.type) for x, y in loader] == [([0, 1], "meta"), ([2, 3], "meta")]


@pytest.mark.parametrize("options", [{}, {"transform": lambda batch: batch}])
def test_it_is_a_source_for_stream_and_fan_out(options):
    loader = DataLoader(range(6), num_workers=1, persistent_workers=True, **options)
    assert values(aprefetch.stream(loader, "cpu")) == list(range(6))
    fan = aprefetch.fan_out(loader, ["cpu"] * 2)
    assert [values(pair) for pair in fan.lockstep()] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("duplicate", [copy.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_workers_of_its_own(duplicate):
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    next(iterator := iter(loader))
    assert (values(duplicate(loader)), values(iterator)) == ([0, 1, 2, 3], [1, 2, 3])


@pytest.mark.fork
def test_large_messages_both_ways_block_neither_side():
    class Texts(Augmented):
        def __getitems__(self, indices):
            return "x" * 10 * len(indices)

    loader = DataLoader(Texts(10**6), 250_000, num_workers=1, collate_fn=str)
    assert list(map(len, loader)) == [2_500_000] * 4


def test_a_worker_never_collects_what_it_inherited():
    class Collects:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            gc.collect()
            return garbage() is not None

    gc.disable()
    try:
        cycle = Collects()
        cycle.itself, garbage = cycle, weakref.ref(cycle)
        del cycle
        assert next(iter(DataLoader(Collects(), num_workers=1, multiprocessing_context="fork")))
    finally:
        gc.enable()
