"""`fuse` gives the original's bytes, strides, errors and draws."""

import copy
import io
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import v2

from aprefetch import fuse, open_image
from aprefetch._image import native, runs

from .pictures import MEAN, ROUNDS, STD, outcome, picture, recipe, saved

pytestmark = pytest.mark.skipif(native.pixels is None, reason="the native code is not built")
IMAGE = picture(random.Random(0), shape=(97, 61))


def training():
    steps = [T.RandomResizedCrop(32), T.RandomHorizontalFlip(), T.ToTensor()]
    return T.Compose([*steps, T.Normalize(MEAN, STD)])


def assert_same(fused, plain, image=IMAGE, seed=0):
    assert outcome(lambda: fused(image), seed) == outcome(lambda: plain(image), seed), fused


@pytest.mark.parametrize("seed", range(4 * ROUNDS))
def test_any_recipe_on_any_image(seed, monkeypatch):
    monkeypatch.setattr(native, "vectorised", bool(seed % 2))
    rng = random.Random(seed)
    for _ in range(25):
        plain, state = recipe(rng), (torch.get_rng_state(), random.getstate())
        fused = fuse(plain)
        assert torch.get_rng_state().equal(state[0]) and random.getstate() == state[1]
        assert "a trial did not" not in repr(fused)
        for number in range(4):
            image = picture(rng, rng.choice(["RGB"] * 12 + ["L", "RGBA", "P", "CMYK"]))
            if image.mode == "RGB":
                image.info.update(dpi=(72, 72), transparency=(200, 9, 9))
            before = image.tobytes()
            assert_same(fused, plain, image, number)
            assert image.tobytes() == before


@pytest.mark.parametrize("shape", [(5000, 5000), (5000, 1), (1, 5000), (1, 1), (4, 401)])
def test_extreme_sizes(shape):
    image = Image.effect_mandelbrot(shape, (-2, -1, 1, 1), 5).convert("RGB")
    plain = T.Compose([T.Resize((40, 50)), T.CenterCrop(33), T.ToTensor()])
    assert_same(fuse(plain), plain, image)


@pytest.mark.parametrize("is_training", [True, False])
def test_timms_recipes_are_fused_whole(is_training):
    fused = fuse(plain := create_transform(32, is_training=is_training))
    assert repr(fused).count("# fused\n") == len(plain.transforms)
    assert_same(fused, plain)


def test_it_follows_changes_to_the_steps():
    fused = fuse(plain := training())
    assert isinstance(fused, T.Compose)
    for change in (
        lambda: setattr(fused.transforms[0], "size", (20, 9)),
        lambda: setattr(plain.transforms[3], "mean", [0.1, 0.2, 0.3]),
        lambda: plain.transforms[3].mean.reverse(),
        lambda: fused.transforms.insert(1, T.CenterCrop(7)),
        lambda: setattr(fused, "transforms", plain.transforms[:2]),
    ):
        before = outcome(lambda: fused(IMAGE))
        change()
        assert_same(fused, plain)
        assert outcome(lambda: fused(IMAGE)) != before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_is_fused_too(clone):
    fused = clone(fuse(training()))
    assert repr(fused).count("# fused") == 4
    assert_same(fused, training())


def test_subclasses_hooks_and_other_inputs_run_as_they_are():
    class Inverting(T.Resize):
        def forward(self, image):
            return T.functional.invert(super().forward(image))

    seen, hooked = [], T.CenterCrop(9)
    hooked.register_forward_hook(lambda step, inputs, result: seen.append(type(result)))
    fused = fuse(plain := T.Compose([Inverting(20), hooked, T.ToTensor()]))
    assert "it is a subclass" in repr(fused) and "it has hooks" in repr(fused)
    assert_same(fused, plain)
    assert seen == [Image.Image] * 2

    fused = fuse(plain := v2.Compose([v2.RandomResizedCrop(9), v2.ToImage()]))
    mask = tv_tensors.Mask(torch.arange(61 * 97).view(61, 97))
    assert outcome(lambda: fused(IMAGE, mask)[1]) == outcome(lambda: plain(IMAGE, mask)[1])


def test_what_cannot_be_sped_up_comes_back_unchanged():
    for transform in (None, abs, T.ToTensor(), T.Compose([T.Grayscale()])):
        assert fuse(transform) is transform
    with pytest.raises(TypeError, match="takes a transform"):
        fuse([T.ToTensor()])


def test_a_run_that_differs_in_its_trial_is_not_fused(monkeypatch):
    enhance = T.functional.adjust_brightness
    monkeypatch.setattr(T.functional, "adjust_brightness", lambda x, by: enhance(x, by / 2))
    monkeypatch.setattr(runs, "_verdicts", {})
    state = torch.get_rng_state(), random.getstate()
    fused = fuse(plain := T.Compose([T.ColorJitter(0.4), T.ToTensor()]))
    assert torch.get_rng_state().equal(state[0]) and random.getstate() == state[1]
    assert "a trial did not" in repr(fused)
    assert_same(fused, plain)


@pytest.mark.parametrize("kind", ["brightness", "contrast", "saturation", "hue"])
def test_a_change_of_colour_leaves_pillows_metadata(kind):
    (image := IMAGE.copy()).info.update(dpi=(72, 72), transparency=(200, 9, 9))
    plain = T.Compose([T.Resize(20), T.ColorJitter(**{kind: 0.4}), T.CenterCrop(9)])
    assert_same(fuse(plain), plain, image)


def test_a_default_device_gets_the_original_steps():
    fused = fuse(plain := T.Compose([T.Resize(20), T.ToTensor()]))
    with torch.device("meta"):
        assert "a default device" in repr(fused)
        ours = fused(IMAGE)
    assert ours.equal(plain(IMAGE))


def test_an_unread_image_needs_no_second_trial(monkeypatch):
    monkeypatch.setattr(runs, "_verdicts", {})
    fused = fuse(plain := training())
    monkeypatch.delattr(runs, "_agrees")
    ours = outcome(lambda: fused(Image.open(io.BytesIO(saved(IMAGE)))))
    assert ours == outcome(lambda: plain(Image.open(io.BytesIO(saved(IMAGE)))))


def test_a_trial_and_another_thread_leave_each_others_draws_alone(monkeypatch):
    plain, seen = create_transform(32, is_training=True), []
    run_fused = runs.run_fused

    def draw():
        seen.append(plain(IMAGE))

    def interrupted(run, image):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(draw).result()
        return run_fused(run, image)

    monkeypatch.setattr(runs, "_verdicts", {})
    monkeypatch.setattr(runs, "run_fused", interrupted)
    torch.manual_seed(9), random.seed(9)
    assert "not fused" not in repr(fuse(plain))
    torch.manual_seed(9), random.seed(9)
    assert seen and all(each.equal(plain(IMAGE)) for each in seen)


@pytest.mark.parametrize("first", [v2.Resize(50), v2.RandomVerticalFlip(0)])
def test_a_fill_is_found_by_the_images_type(first):
    def padding(**options):
        return v2.Compose([first, v2.RandomCrop(9, 99, **options), v2.ToImage()])

    fuse(padding())
    plain = padding(fill={Image.Image: (124, 116, 104), "others": 7})
    (loaded := Image.open(io.BytesIO(saved(IMAGE)))).load()
    for image in (IMAGE, loaded, open_image(saved(IMAGE))):
        assert_same(fuse(plain), plain, image)


def test_metadata_is_shared_as_pillow_shares_it():
    (image := open_image(saved(IMAGE))).info["lock"] = lock = threading.Lock()
    assert image.copy().info["lock"] is lock
    assert fuse(T.Compose([T.Resize(9)]))(image).info["lock"] is lock


def test_threads_share_one_transform():
    plain = T.Compose([T.Resize(50), T.CenterCrop(40), T.ToTensor(), T.Normalize(MEAN, STD)])
    files = [saved(picture(random.Random(n), shape=(300 + n, 200))) for n in range(60)]
    fused = fuse(plain)
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda file: fused(open_image(file)), files))
    assert all(ours.equal(plain(open_image(f))) for ours, f in zip(results, files, strict=True))


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_the_native_code_checks_every_size(seed):
    rng, accepted = random.Random(seed), 0

    def sometimes_odd(*usual):
        odd = [-1, 0, 1, 2**16, 2**16 + 1, 2**31 - 1, -(2**31), rng.randint(1, 99)]
        return tuple(rng.choice(odd) if rng.random() < 0.05 else each for each in usual)

    for _ in range(1500):
        (w, h), (to_w, to_h) = ([rng.randint(1, 40) for _ in "xy"] for _ in "ab")
        item = rng.choice([0, 1, 2, 3, 4, 8])
        out = bytearray(to_w * to_h * (3 * item or 4))
        axes = sometimes_odd(w, to_w, 0, to_w), sometimes_odd(h, to_h, 0, to_h)
        colours = (sometimes_odd(rng.randrange(3), 1.5),) * rng.choice([0, 1, 17])
        flags = [rng.random() < 0.5 for _ in range(5)]
        try:
            native.pixels.render(
                *(rng.randbytes(w * h * 4), *sometimes_odd(0, w * 4, rng.choice([2, 3])), *axes),
                *(*flags[:3], colours, b"\1" * 768 * item, flags[3], out, flags[4]),
            )
        except ValueError:
            continue
        accepted += 1
        assert len(colours) < 17 and item != 3 and (not item or set(out) == {1})
    assert 200 < accepted < 1000
