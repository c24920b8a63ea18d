"""`Cache`: a hit is what the function gave, whole, and the caller's own."""

import asyncio
import copy
import dataclasses
import inspect
import multiprocessing
import os
import pickle
import random
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder

import aprefetch
from aprefetch import Cache
from aprefetch._cache import arena
from aprefetch._cache.encoding import are_alike

from ..helpers import PATIENCE, run_python, script


class Table:
    def __init__(self, cache, factor, length=12):
        self.factor, self.length = factor, length
        self.read = cache.memoize(self.read)

    def read(self, index):
        return torch.full((2000,), index * self.factor)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index).add_(1)[0]


def column(loader):
    return torch.cat(list(loader)).tolist()


@pytest.mark.parametrize("kind", [data.DataLoader, aprefetch.DataLoader])
@pytest.mark.parametrize(
    "context", ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.slow)]
)
def test_workers_share_it_from_epoch_to_epoch(kind, context):
    with Cache(2**20) as cache:
        both = data.ConcatDataset([Table(cache, 1), Table(cache, 10)])
        workers = 1 if context == "spawn" else 2
        loader = kind(both, 4, num_workers=workers, multiprocessing_context=context)
        expected = [*range(1, 13), *range(1, 120, 10)]
        assert [column(loader), column(loader)] == [expected] * 2
        assert (cache.hits, cache.misses) == (24, 24) and 24 * 16000 < cache.nbytes < 25 * 16000
    assert cache.nbytes == 0 and both[13] == 11


@dataclasses.dataclass
class Record:
    words: set
    weight: float


VALUES = [
    None,
    b"",
    {"a": [1, 2.5, "é"], "b": (True,)},
    Record({"x", "y", "z"}, float("nan")),
    torch.arange(24).view(2, 3, 4).permute(2, 0, 1),
    torch.arange(10**6)[5:9:2],
    torch.tensor(1.5, dtype=torch.bfloat16),
    torch.empty(0, 3),
    torch.tensor([1 + 2j]).conj(),
    torch.eye(3).to_sparse(),
    np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    np.frombuffer(b"abc", np.uint8),
    np.array(["a", None], object),
    np.empty((0, 2)),
    np.arange(9, dtype=np.longdouble) / 3,
    np.arange(8, dtype=">i2")[::2],
    tv_tensors.Image(torch.ones(999, 1, 3, 3, dtype=torch.uint16)[1]),
    tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYWH", canvas_size=(9, 9)),
    Image.effect_noise((5, 4), 50).quantize(4),
    Image.effect_noise((5, 4), 50).convert("RGB"),
]


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_a_hit_equals_the_result(value):
    cache = Cache(2**12)
    _, *hits = map(cache.memoize(lambda _: value), [0] * 6)
    assert cache.hits == 5
    for hit in hits:
        assert type(hit) is type(value) and are_alike(hit, value)
        assert not any(are_alike(hit, other) for other in VALUES if other is not value)
        if isinstance(value, np.ndarray) and value.size:
            assert hit.flags.writeable and hit.strides == value.copy("K").strides
            assert hit.dtype == value.dtype
        if torch.is_tensor(value):
            assert vars(hit) == vars(value)
        if torch.is_tensor(value) and value.ndim == 3:
            assert hit.stride() == value.stride()


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGBA", "CMYK", "I;16", "F"])
def test_an_image_keeps_its_pixels_and_its_palettes_alpha(mode):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 7, 4), dtype=np.uint8))
    image = noise.quantize(16) if mode == "P" else noise.convert("RGB").convert(mode)
    *_, hit = map(Cache(2**12).memoize(lambda _: image), [0] * 3)
    assert hit is not image and hit == image and hit.convert("RGBA") == image.convert("RGBA")


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("suffix", ["gif", "png", "tiff"])
def test_an_opened_file_hits_as_a_whole_image_or_is_refused(tmp_path, suffix):
    first, second = (Image.linear_gradient("L").rotate(angle) for angle in (0, 90))
    first.save(one := tmp_path / f"one.{suffix}")
    first.save(two := tmp_path / f"two.{suffix}", save_all=True, append_images=[second])
    read = Cache(2**20).memoize(Image.open)
    with read(one) as miss, read(one) as hit, Image.open(two) as frames:
        hit.seek(0)
        assert hit.format == miss.format and hit.convert("RGB") == miss.convert("RGB")
        with pytest.raises(TypeError, match="several frames"):
            Cache(2**20).memoize(lambda: frames)()


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_pytorch_does_not_keep_a_sparse_hit():
    read = Cache(2**12).memoize(lambda: torch.eye(3).to_sparse())
    assert [each() for each in [weakref.ref(read()) for _ in range(6)]][-1] is None


def test_a_result_is_the_callers_own():
    read = Cache(2**20).memoize(lambda _: [np.zeros(3), torch.zeros(3)])
    for _ in range(6):
        array, tensor = parts = read(0)
        assert not (array.any() or tensor.any())
        array += 1
        tensor += 1
        parts.clear()


def test_arguments_that_are_equal_are_still_told_apart():
    arguments = [1, 1.0, True, "1", b"1", Path("1"), (1,), ((1,),), np.int64(1), 0.0, -0.0]
    read = Cache(2**20).memoize(lambda *args, **kwargs: repr((args, kwargs)))
    for _ in range(2):
        assert [read(x) for x in arguments] == [repr(((x,), {})) for x in arguments]
        assert read(a=1) != read(b=1) != read(("b", 1))
    for wrong in ([1], None, torch.tensor(1), (1, {})):
        with pytest.raises(TypeError, match="takes numbers"):
            read(wrong)


def test_a_copy_of_an_object_has_its_own_entries():
    table = Table(cache := Cache(2**20), 2)
    assert [table[1] for _ in range(5)] == [3] * 5
    for other in (copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        other.factor = 5
        assert other[1] == 6
    assert pickle.loads(pickle.dumps(table.read))(1)[0] == 2 and cache.misses == 4


MODULES = Cache(2**12)


@MODULES.memoize
def square(number):
    return number**2


def test_a_decorated_function_pickles_and_finds_its_cache_from_another_process(tmp_path):
    assert pickle.loads(pickle.dumps(square))(3) == square(3) == 9 and MODULES.hits
    cache = Cache(2**12)
    (file := tmp_path / "read").write_bytes(pickle.dumps(cache.memoize(os.path.basename)))
    program = script(f"import pickle; print(pickle.load(open({str(file)!r}, 'rb'))('a/b'))")
    assert run_python(*program) == "b\n" and cache.misses == 1


async def test_an_async_function_stays_async_beside_tasks_that_draw():
    async def read(number):
        await asyncio.sleep(0)
        return number

    async def draw():
        while True:
            random.random()
            await asyncio.sleep(0)

    cached, drawing = (cache := Cache(2**20)).memoize(read), asyncio.create_task(draw())
    assert inspect.iscoroutinefunction(cached)
    assert [await cached(n % 30) for n in range(60)] == [*range(30)] * 2 and cache.hits == 30
    drawing.cancel()


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(())])
@pytest.mark.parametrize("shows", [False, True])
def test_a_function_that_draws_is_refused(draw, shows):
    cache, release = Cache(2**20), threading.Event()
    for beside in (None, threading.Thread(target=release.wait, args=[PATIENCE])):
        beside and beside.start()
        with pytest.raises(RuntimeError, match="draws from a global"):
            cache.memoize(lambda _: draw() * shows)(0)
    release.set()
    assert cache.nbytes == 0


def test_another_threads_draws_are_not_blamed():
    def read(number):
        (step := threading.Thread(target=lambda: turns.pop() and torch.rand(()))).start()
        step.join()
        return number

    turns, release = [False, True], threading.Event()
    threading.Thread(target=release.wait, args=[PATIENCE]).start()
    assert Cache(2**20).memoize(read)(5) == 5
    release.set()


class Concurrent(Table):
    draws = False

    def read(self, index):
        time.sleep(0.001)
        return index + 0 * (self.draws and random.random())

    def __getitem__(self, index):
        return self.read(index) + 0 * random.random()


@pytest.mark.parametrize("draws", [False, True])
def test_draws_are_told_from_those_of_concurrent_samples(draws):
    dataset = Concurrent(Cache(2**20), 1, length=64)
    dataset.draws = draws
    loader = aprefetch.DataLoader(dataset, 8, concurrency=8, num_workers=1)
    if draws:
        with pytest.raises(RuntimeError, match="draws from a global"):
            list(loader)
    else:
        assert column(loader) == [*range(64)]


def test_a_generator_of_its_own_is_caught_at_an_early_hit():
    own = random.Random(0)
    read = Cache(2**20).memoize(lambda _: own.random())
    read(0)
    for _ in range(5):
        with pytest.raises(RuntimeError, match="not deterministic"):
            read(0)


def test_a_lucky_retry_does_not_hide_a_refusal_which_stands_until_clear():
    flips = iter([0, 1, *[0] * 20])
    read = (cache := Cache(2**20)).memoize(lambda _: next(flips))
    read(0)
    for number in (0, 0, 1):
        with pytest.raises(RuntimeError, match="not deterministic"):
            read(number)
    cache.clear()
    assert read(0) == read(0) == 0


@pytest.mark.fork
def test_a_forked_worker_makes_its_own_early_checks():
    table = Table(Cache(2**20), 1)
    assert [table[1] for _ in range(9)] == [2] * 9
    table.factor = 2
    with pytest.raises(RuntimeError, match="not deterministic"):
        list(aprefetch.DataLoader(table, sampler=[1], num_workers=1))


def test_a_closed_cache_stays_closed_in_another_process():
    with Cache(2**20) as cache:
        pass
    program = f"""
        import pickle
        cache = pickle.loads({pickle.dumps(cache)!r})
        print(cache.memoize(abs)(-1), cache.nbytes)
    """
    assert run_python(*script(program)) == "1 0\n"


def test_half_a_cache_gives_half_the_hits_in_every_epoch():
    table = Table(cache := Cache(50 * 16200), 1, length=100)
    for epoch in range(3):
        assert sorted(column(aprefetch.DataLoader(table, 10, shuffle=True))) == [*range(1, 101)]
        assert cache.hits == 50 * epoch and cache.nbytes <= 50 * 16200
    cache.clear()
    assert (cache.nbytes, cache.hits, table[3], table[3], cache.hits) == (0, 0, 4, 4, 1)


def large(number):
    return np.full(2**18, number)


def fill(read, first, started):
    for number in range(first, first + 10**6):
        read(number)
        started.set()


@pytest.mark.fork
@pytest.mark.parametrize("on_disk", [False, True])
def test_writers_that_are_killed_leave_no_lock_and_no_half_entry(tmp_path, on_disk):
    cache = Cache(2**27, directory=tmp_path if on_disk else None)
    read = cache.memoize(large)
    for turn in range(12):
        events = [multiprocessing.Event() for _ in range(2)]
        writers = [multiprocessing.Process(target=fill, args=(read, 0, each)) for each in events]
        for writer in writers:
            writer.start()
        assert all(each.wait(PATIENCE) for each in events)
        for _ in range(turn):
            assert (read(turn) == turn).all()
        if turn % 3 == 0:
            cache.clear()
        for writer in writers:
            writer.kill()
            writer.join()
        assert all((read(number) == number).all() for number in range(12))
        cache.clear()
    assert not list(tmp_path.iterdir())


def test_on_a_full_disk_it_warns_once_and_goes_on(tmp_path):
    program = f"""
        import resource, warnings, aprefetch
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        cache = aprefetch.Cache(2**24, directory={str(tmp_path)!r})
        read = cache.memoize(lambda n: bytes([n]) * 2**17)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert all(read(n % 20) == bytes([n % 20]) * 2**17 for n in range(40))
        print(cache.hits, [str(each.message)[:27] for each in caught])
    """
    assert run_python(*script(program)) == "7 ['a Cache has stopped growing']\n"


def test_near_the_memory_limit_it_warns_and_stops(monkeypatch):
    read = (cache := Cache(2**40)).memoize(large)
    monkeypatch.setattr(arena, "spare_memory", lambda: 2**24 - cache._arena._latest.nbytes)
    with pytest.warns(RuntimeWarning, match="memory is near its limit") as caught:
        assert all(read(number)[0] == number for number in range(20))
    assert len(caught) == 1 and 0 < cache.nbytes <= 2**24


@pytest.mark.parametrize("fused", [False, True])
def test_memoized_images_give_the_same_batches(tmp_path, fused):
    (tmp_path / "a").mkdir()
    for number, suffix in enumerate(["jpg", "jpg", "png", "jpg"]):
        noise = np.random.default_rng(number).integers(256, size=(37, 50 + number, 3))
        Image.fromarray(noise.astype(np.uint8)).save(tmp_path / f"a/{number}.{suffix}")
    steps = T.Compose([T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToTensor()])
    read = (cache := Cache(2**20)).memoize(aprefetch.open_image)
    cached = ImageFolder(tmp_path, aprefetch.fuse(steps) if fused else steps, loader=read)
    plain, ours = (
        aprefetch.DataLoader(each, 2, True, num_workers=2, seed=0)
        for each in (ImageFolder(tmp_path, steps), cached)
    )
    for _ in range(3):
        torch.testing.assert_close(list(ours), list(plain), rtol=0, atol=0)
    assert cache.hits == 8
    read(path := tmp_path / "a/0.jpg").paste(0, (0, 0, 9, 9))
    read(path).paste(0, (0, 0, 9, 9))
    assert read(path) == aprefetch.open_image(path)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Cache(0), "max_bytes must be"),
        (lambda: Cache("1G"), "max_bytes must be"),
        (lambda: Cache(9, directory="no such folder"), "a folder that exists"),
        (lambda: Cache(9).memoize(3), "takes a function"),
        (lambda: Cache(9).memoize(Table.read), "cannot decorate a method"),
        (lambda: Cache(999).memoize(lambda: threading.Lock())(), "cannot keep"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
