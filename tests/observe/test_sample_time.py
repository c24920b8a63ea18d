"""`stats()` says where a sample's time goes. The sleeps are planted work, and wait for nothing."""

import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import aprefetch
from aprefetch._image import native
from aprefetch._loader.advice import SampleTime, Setup, best_change

DECODING = "reading and decoding"


def stats_of(dataset, **options):
    list(loader := aprefetch.DataLoader(dataset, 4, **options))
    return loader.stats(), SampleTime.of(loader._aprefetch.report.costs).facts


def slow_step(image):
    time.sleep(0.1)
    return image


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(4):
        Image.effect_noise((90, 70), 50).convert("RGB").save(tmp_path / f"a/{number}.jpg")
    return tmp_path


@pytest.mark.parametrize(("kind", "workers"), [(T, 0), (v2, 1)])
def test_each_step_is_named(folder, kind, workers):
    steps = kind.Compose([kind.Compose([kind.Resize(20)]), slow_step, kind.PILToTensor()])
    stats, facts = stats_of(ImageFolder(folder, steps), num_workers=workers)
    assert list(stats.sample) == [
        DECODING,
        "Resize",
        "slow_step",
        "PILToTensor",
        "the rest",
        "collating",
    ]
    assert stats.sample["slow_step"] > 0 and stats.store_wait + stats.core_wait > 0
    assert "per sample: reading and decoding" in str(stats)
    assert (bool(facts["fusable"]), facts["Pillow's JPEGs"]) == (bool(native.pixels), 1)
    assert facts["decoded bytes"] == 90 * 70 * 4


@pytest.mark.skipif(native.jpeg is None, reason="the native code is not built")
def test_what_is_in_use_is_not_advised(folder):
    steps = aprefetch.fuse(T.Compose([T.Resize(20), T.ToTensor(), T.RandomErasing()]))
    stats, facts = stats_of(ImageFolder(folder, steps, loader=aprefetch.open_image))
    assert {DECODING, "fused steps", "RandomErasing"} < stats.sample.keys()
    assert facts["open_image"] and facts["draws"] and not facts["fusable"]


@pytest.mark.skipif(native.pixels is None, reason="the native code is not built")
@pytest.mark.parametrize(
    ("steps", "is_fusable"),
    [
        ([v2.Resize(20), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)], True),
        ([T.Resize(20, T.InterpolationMode.LANCZOS), np.array], False),
        ([lambda image: image.convert("L"), T.Resize(20), T.ToTensor()], False),
    ],
)
def test_fuse_is_advised_only_where_it_helps(folder, steps, is_fusable):
    stats, facts = stats_of(ImageFolder(folder, v2.Compose(steps)))
    assert "Resize" in stats.sample and bool(facts["fusable"]) == is_fusable


def test_a_debugger_keeps_its_hook():
    def hook(*_):
        return None

    class Seen:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return sys.gettrace() is hook

    before = sys.gettrace()
    sys.settrace(hook)
    try:
        assert next(iter(aprefetch.DataLoader(Seen(), 4))).all()
    finally:
        sys.settrace(before)


PLAIN = {DECODING: 15e-4, "RandomResizedCrop": 9e-4, "ToTensor": 3e-4, "Normalize": 3e-4}
FUSED = {DECODING: 15e-4, "fused steps": 4e-4}
PILLOWS = {"reads": 1, "draws": 1, "Pillow's JPEGs": 1, "decoded bytes": 7e5}
OURS = {"reads": 1, "draws": 1, "open_image": 1, "decoded bytes": 7e5}
AGAIN = {"is_read_again": True, "room": 1e7}
OPAQUE = {"the rest": 4e-3}


@pytest.mark.skipif(native.jpeg is None, reason="the native code is not built")
@pytest.mark.parametrize(
    ("sample", "setup", "expected"),
    [
        ((PLAIN, 0, 0, PILLOWS | {"fusable": 15e-4}), {}, "aprefetch.fuse"),
        ((PLAIN, 0, 0.6, PILLOWS | {"fusable": 15e-4}), {}, "aprefetch.fuse"),
        ((PLAIN, 0, 0, PILLOWS | {"fusable": 15e-4}), {"cores": 16}, 'num_workers="auto"'),
        ((PLAIN, 0, 0, PILLOWS), {"to_gpu": True}, "aprefetch.Normalize"),
        ((FUSED, 0, 0, PILLOWS), {}, "aprefetch.open_image"),
        ((FUSED, 0, 0, OURS), {}, None),
        ((FUSED, 0, 0, OURS), AGAIN, "aprefetch.Cache"),
        ((FUSED, 0, 0, OURS), AGAIN | {"room": 1e4}, None),
        ((FUSED, 0, 0, OURS | {"memoized": 1}), AGAIN, None),
        ((OPAQUE, 0, 0, {"reads": 1}), AGAIN, "aprefetch.Cache"),
        ((OPAQUE, 0, 0, {"reads": 1, "draws": 1}), AGAIN, None),
        (({"the rest": 1e-5}, 0, 0, {"reads": 1}), AGAIN | {"cores": 16}, None),
        ((OPAQUE, 0.9, 0, {}), {}, "concurrency=64"),
        ((OPAQUE, 0.9, 0, {}), {"is_map": False}, "async read"),
        ((OPAQUE, 0, 0.8, {}), {}, None),
        ((OPAQUE, 0, 0.8, {}), {"workers": 9}, "fewer than 9 workers"),
        ((OPAQUE, 0.1, 0.8, {}), {"workers": 0, "torch_threads": 2}, "set_num_threads(1)"),
        ((OPAQUE, 0, 0, {}), {"cores": 16, "is_auto": True}, None),
    ],
)
def test_the_advice_is_the_change_that_gains_most(sample, setup, expected):
    advice = best_change(SampleTime(*sample), Setup(**{"workers": 2, "cores": 2} | setup))
    assert advice is None if expected is None else expected in advice
