"""`Cache`, `SharedList` and `num_workers="auto"`."""

import contextlib
import tempfile
from functools import partial
from itertools import islice
from statistics import median
from time import perf_counter

import torch
from torchvision import transforms as T

import aprefetch

from . import loaders, photos
from .apart import apart
from .loading_data import Decoded, Waits, touch
from .measure import Table, interleave, ratio, timed
from .photos import TRAINING, VALIDATION, Photos

SAMPLES, SIZE = 1024, 32


def _read(loader):
    for batch in loader:
        touch(batch)


@contextlib.contextmanager
def _epochs(make, dataset, max_bytes=0, fills=False):
    """Give a function that times one epoch, and says what share of its reads hit."""
    cache = aprefetch.Cache(max_bytes or 1)
    if max_bytes:
        dataset.read = cache.memoize(dataset.read)

    def epoch():
        if fills:
            cache.clear()
        before = cache.hits
        return timed(partial(_read, loader)), (cache.hits - before) / len(dataset)

    with make(dataset, SIZE, shuffle=True) as loader:
        yield epoch


def _race(contenders):
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(apart(each)) for name, each in contenders.items()}
        results = interleave(running, 7)
    return [{name: [pair[n] for pair in results[name]] for name in results} for n in (0, 1)]


def caching():
    with tempfile.TemporaryDirectory() as scratch:
        files = photos.files(scratch)
        pixels = sum(x.width * x.height for x in map(aprefetch.open_image, files)) / len(files)
        whole = int(4 * pixels * SAMPLES)

        def ours(recipe, open_file=aprefetch.open_image, **cache):
            dataset = Photos(files, aprefetch.fuse(recipe), open_file, SAMPLES)
            return _epochs(loaders.ours, dataset, **cache)

        def pytorchs(recipe):
            return _epochs(loaders.pytorch, Photos(files, recipe, length=SAMPLES))

        crop = aprefetch.fuse(T.Compose(VALIDATION.transforms[:2]))
        to_floats = T.Compose(photos.TO_FLOATS)
        training = {
            "PyTorch": pytorchs(TRAINING),
            "Training, no cache": ours(TRAINING),
            "Training, the epoch that fills it": ours(TRAINING, max_bytes=2 * whole, fills=True),
            "Training, later epochs": ours(TRAINING, max_bytes=2 * whole),
            "Training, later epochs, with room for half": ours(TRAINING, max_bytes=whole // 2),
        }
        validation = {
            "PyTorch": pytorchs(VALIDATION),
            "Validation, with its resize and crop memoized": ours(
                to_floats, lambda file: crop(aprefetch.open_image(file)), max_bytes=2 * whole
            ),
        }
        rows = []
        for times, hits in map(_race, (training, validation)):
            baseline = times.pop("PyTorch")
            rows += [[n, ratio(baseline, t), f"{median(hits[n]):.0%}"] for n, t in times.items()]
    yield Table("A Cache, relative to PyTorch's DataLoader", ["Epoch", "Speed", "Hits"], rows)


class _Records:
    def __init__(self, kind):
        self.records = kind((f"train/n{n % 1000:08}/{n}.JPEG", n) for n in range(3_000_000))

    def __len__(self):
        return 3000

    def __getitem__(self, index):
        return sum(len(self.records[n][0]) for n in range(1000 * index, 1000 * index + 1000))


@contextlib.contextmanager
def _growth(kind):
    def measure():
        with aprefetch.DataLoader(dataset, None, num_workers=1, persistent_workers=True) as loader:
            next(batches := iter(loader))
            before = loader.stats().worker_memory[0]
            seconds = timed(lambda: list(batches))
            return loader.stats().worker_memory[0] - before, seconds / 3e6

    dataset = _Records(kind)
    yield measure


def shared_list():
    rows = []
    for kind in (list, aprefetch.SharedList):
        with apart(_growth(kind)) as measure:
            grown, seconds = measure()
        rows.append([kind.__name__, f"{grown / 2**20:.1f} MiB", f"{seconds * 1e6:.2f} us"])
    header = ["Records in a", "Growth of its anonymous memory", "One read"]
    yield Table("A forked worker that reads 3 million records", header, rows)


def _rate(batches, seconds):
    count, start = 0, perf_counter()
    while perf_counter() < start + seconds:
        touch(next(batches))
        count += 1
    return count / (perf_counter() - start)


@contextlib.contextmanager
def _steady_rate(dataset, workers):
    """Give a function that returns the rate and the workers, with "auto" after its first 10 s."""

    def measure():
        with aprefetch.DataLoader(dataset, SIZE, num_workers=workers, seed=0) as loader:
            batches = iter(loader)
            _rate(batches, 10) if workers == "auto" else list(
                map(touch, islice(batches, 4 * workers))
            )
            count = loader.num_workers
            return _rate(batches, 3), count

    yield measure


class _WaitsInPairs(Waits):
    def __getitem__(self, index):
        return super().__getitem__(index), torch.zeros(())


def auto_workers():
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        workloads = {
            "JPEGs": (Photos(photos.files(scratch), TRAINING), [1, 2, 3, 4]),
            "Ready tensors": (Decoded(scratch, 10**8, floats=False), [1, 2, 3, 4]),
            "4 ms waits": (_WaitsInPairs(10**8, 0.004), [16, 32, 64]),
        }
        for name, (dataset, counts) in workloads.items():
            with contextlib.ExitStack() as stack:
                running = {n: stack.enter_context(apart(_steady_rate(dataset, n))) for n in counts}
                best = max(counts, key=lambda n: running[n]()[0])
                auto = stack.enter_context(apart(_steady_rate(dataset, "auto")))
                rounds = [(auto(), running[best]()[0]) for _ in range(3)]
            speed = ratio([rate for (rate, _), _ in rounds], [rate for _, rate in rounds])
            rows.append([name, best, ", ".join(str(count) for (_, count), _ in rounds), speed])
    header = ["Samples", "Best fixed count", 'Workers of "auto" in three runs', "Its speed"]
    yield Table('num_workers="auto" after 10 s, relative to the best fixed count', header, rows)
