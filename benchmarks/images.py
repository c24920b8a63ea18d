"""JPEGs through the usual recipes. `IMAGES=folder` takes your own."""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import timm.data
from torchvision import transforms as T

import aprefetch

from . import loaders, photos
from .loading import race
from .measure import Table, interleave, ratio, timed
from .photos import TRAINING, VALIDATION, Photos

SIZE, COUNT = 32, 24
PHOTOS = "JPEGs through the ImageNet training recipe, relative to PyTorch's DataLoader"
FUSED = "aprefetch, with fuse and open_image"


def _on(make, dataset):
    return lambda _, size: make(dataset, size)


def _ours(files, recipe, open_file=aprefetch.open_image):
    return _on(loaders.ours, Photos(files, aprefetch.fuse(recipe), open_file))


def _speeds(files, recipe, makers):
    times, _ = race({"PyTorch": loaders.pytorch} | makers, Photos(files, recipe), SIZE, COUNT)
    return times, {name: ratio(times["PyTorch"], times[name]) for name in makers}


def images():
    with tempfile.TemporaryDirectory() as scratch:
        files = photos.files(scratch)
        on_tensors = Photos(files, photos.ON_TENSORS, photos.as_a_tensor)
        peers = {
            "DALI on the CPU": photos.with_dali,
            "SPDL, 2 threads": partial(photos.with_spdl_io, threads=2),
            "SPDL, 3 threads": partial(photos.with_spdl_io, threads=3),
            "PyTorch, rewritten on uint8 tensors": _on(loaders.pytorch, on_tensors),
        }
        ours = {
            FUSED: _ours(files, TRAINING),
            "aprefetch, with fuse alone": _ours(files, TRAINING, photos.with_pillow),
            "aprefetch, with neither": loaders.ours,
        }
        times, speeds = _speeds(files, TRAINING, ours | peers)
        del speeds[min((name for name in peers if "SPDL" in name), key=lambda x: speeds[x].median)]
        rows = [[name, speed, ratio(times[name], times[FUSED])] for name, speed in speeds.items()]
        yield Table(PHOTOS, ["Loader", "Speed", "The first row's, relative to it"], rows)
        print(f"PyTorch takes {median(times['PyTorch']) / SIZE * 1e3:.2f} ms a sample\n")

        rows = []
        timms = timm.data.create_transform(224, is_training=True)
        for name, recipe in {"Validation": VALIDATION, "timm's training transform": timms}.items():
            makers = {
                "both": _ours(files, recipe),
                "fuse": _ours(files, recipe, photos.with_pillow),
            }
            rows.append([name, *_speeds(files, recipe, makers)[1].values()])
        header = ["Recipe", "With fuse and open_image", "With fuse alone"]
        yield Table("Other recipes, relative to PyTorch's DataLoader", header, rows)
        yield _nothing_to_gain(files[:16], scratch)


def _nothing_to_gain(files, scratch):
    """These run in this process, since workers vary by more than the difference."""
    pngs = [Path(scratch, f"{number}.png") for number in range(len(files))]
    for file, png in zip(files, pngs, strict=True):
        photos.with_pillow(file).save(png)
    unknown = T.Compose([T.Grayscale(), T.RandomRotation(10)])
    cases = {
        "A recipe with nothing to fuse, through fuse": (files, unknown, photos.with_pillow),
        "The same, through open_image too": (files, unknown, aprefetch.open_image),
        "PNGs through open_image": (pngs, lambda image: image, aprefetch.open_image),
    }

    def read(dataset):
        return partial(timed, lambda: [dataset[index] for index in range(len(files))])

    rows = []
    for name, (names, recipe, open_file) in cases.items():
        ours = Photos(names, aprefetch.fuse(recipe), open_file)
        times = interleave({"plain": read(Photos(names, recipe)), "ours": read(ours)}, 31)
        rows.append([name, ratio(times["plain"], times["ours"])])
    return Table("Where there is nothing to gain, relative to neither", ["Case", "Speed"], rows)
